"""One module per protocol or concern."""

from trueroll.server.routes import sglang, status, tokens, vllm, weights

ROUTERS = [
    status.health,
    status.router,
    vllm.router,
    sglang.router,
    tokens.router,
    weights.vllm_router,
    weights.sglang_router,
]
