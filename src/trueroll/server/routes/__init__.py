"""One module per protocol or concern."""

from trueroll.server.routes import control, episodes, peers, sglang, status, text, tokens, view, vllm, workers

ROUTERS = [
    # A request is matched against each in turn, so those that sample come first.
    text.openai_router,
    vllm.router,
    sglang.router,
    text.anthropic_router,
    status.health,
    status.router,
    episodes.router,
    view.page_router,
    view.router,
    tokens.router,
    workers.router,
    workers.operator_router,
    peers.router,
    *control.ROUTERS,
]
