"""What the server is and how it is doing."""

from starlette.responses import Response

from trueroll.protocols import vllm
from trueroll.server.frame import Served, protocol_router

health = protocol_router(vllm.error_body, "open")


@health.get("/health")
async def check_health(service: Served) -> Response:
    service.check_available()
    return Response()
