"""One module per protocol or concern."""

from trueroll.server.routes import status, vllm

ROUTERS = [
    status.health,
    vllm.router,
]
