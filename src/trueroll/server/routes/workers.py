"""The routes of an SGLang router, with which slime and miles register their engines.

To them this server is a router with one worker, itself. A gateway also takes other servers into its pool.
"""

from typing import Literal

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from trueroll.core import RequestError
from trueroll.protocols import sglang
from trueroll.protocols.wire import Name, Wire
from trueroll.server.frame import Served, protocol_router, reply
from trueroll.server.routes.peers import repeat_on_peers

router = protocol_router(sglang.error_body)
operator_router = protocol_router(sglang.error_body, "operator")


def _own_url(http: HttpRequest) -> str:
    return str(http.base_url).rstrip("/")


def _is_own(url: str, http: HttpRequest) -> bool:
    """By the name under which the caller reached us, or by the address at which it did."""
    host, port = http.scope["server"]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return url.rstrip("/") in (_own_url(http), f"http://{address}")


@router.get("/workers")
async def workers(http: HttpRequest) -> Response:
    """slime aborts through this list."""
    return reply({"workers": [{"url": _own_url(http)}]})


@router.get("/list_workers")
async def list_workers(http: HttpRequest) -> Response:
    return reply({"urls": [_own_url(http)]})


class Worker(Wire):
    url: Name
    worker_type: Literal["regular"] = "regular"


@operator_router.post("/workers")
async def register_worker(body: Worker, service: Served, http: HttpRequest) -> Response:
    return await add_worker(body.url, service, http)


@operator_router.post("/add_worker")
async def add_worker(url: str, service: Served, http: HttpRequest) -> Response:
    if not _is_own(url, http):
        if service.gateway is None:
            raise RequestError(
                f"This server is an engine, and its only worker is itself, {_own_url(http)}. To route to "
                "others, start a gateway with --upstream.",
                "url",
            )
        with_key = not service.settings.trust_network  # Else anyone could have it sent to their own server.
        await service.gateway.add_upstream(url, own_instance=service.instance, with_key=with_key)
        await repeat_on_peers(service, http)
    return reply({"status": "success", "url": url})


@operator_router.delete("/workers/{url:path}")
@operator_router.post("/remove_worker")
async def remove_worker(url: str, service: Served, http: HttpRequest) -> Response:
    if not _is_own(url, http):
        if service.gateway is None:
            raise RequestError(f"This server's only worker is itself, {_own_url(http)}.", "url")
        await service.gateway.remove_upstream(url)
        await repeat_on_peers(service, http)
    return reply({"status": "success", "url": url})
