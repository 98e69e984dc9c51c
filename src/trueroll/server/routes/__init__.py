"""One module per protocol or concern."""

from trueroll.server.routes import adapters, episodes, sglang, status, text, tokens, vllm, weights

ROUTERS = [
    status.health,
    status.router,
    vllm.router,
    sglang.router,
    text.openai_router,
    text.anthropic_router,
    episodes.router,
    tokens.router,
    adapters.vllm_router,
    adapters.sglang_router,
    weights.vllm_router,
    weights.sglang_router,
]
