"""One module per protocol or concern."""

from trueroll.server.routes import control, episodes, sglang, status, text, tokens, vllm, workers

ROUTERS = [
    status.health,
    status.router,
    vllm.router,
    sglang.router,
    text.openai_router,
    text.anthropic_router,
    episodes.router,
    tokens.router,
    workers.router,
    workers.operator_router,
    *control.ROUTERS,
]
