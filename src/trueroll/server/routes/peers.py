"""What one gateway asks of the others that serve the same pool."""

from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from trueroll.control.base import PEER_ROUTE
from trueroll.control.operations import Call
from trueroll.core import RequestError
from trueroll.protocols import vllm
from trueroll.server.frame import Served, protocol_router, reply
from trueroll.server.service import Service

router = protocol_router(vllm.error_body, "operator")


@router.post(PEER_ROUTE, include_in_schema=False)
async def peer_message(service: Served, http: HttpRequest) -> Response:
    if service.gateway is None:
        raise RequestError("This server is an engine, and only gateways have peers.")
    return reply(await service.gateway.answer_peer(await http.json()))


async def repeat_on_peers(service: Service, http: HttpRequest) -> list[Any]:
    """Each gateway has its own requests to abort, and its own list of upstreams. Returns their answers."""
    if service.gateway is None or "from_peer" in http.query_params:
        return []
    path = http.scope["raw_path"].decode("latin-1")
    fields = await http.json() if await http.body() else {}
    return await service.gateway.repeat_on_peers(Call(path, fields, http.method, http.url.query))
