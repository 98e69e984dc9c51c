"""One module per protocol or concern."""

from trueroll.server.routes import (
    adapters,
    episodes,
    sglang,
    sleep,
    status,
    text,
    tokens,
    transfer,
    vllm,
    weights,
    workers,
)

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
    adapters.vllm_router,
    adapters.sglang_router,
    weights.vllm_router,
    weights.sglang_router,
    transfer.vllm_router,
    transfer.sglang_router,
    transfer.raw_router,
    sleep.vllm_router,
    sleep.sglang_router,
    sleep.status_router,
]
