"""The viewer, live on the server's episodes. Its page is the same for all; the data is behind the key."""

from collections.abc import Callable
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import Depends, Path, Query
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from trueroll.protocols import vllm
from trueroll.protocols.wire import StatusError
from trueroll.server.access import authorize
from trueroll.server.frame import Served, protocol_router
from trueroll.server.service import Service
from trueroll.viewer.live import LiveView, Search
from trueroll.viewer.page import live_page

page_router = protocol_router(vllm.error_body, "open")
router = protocol_router(vllm.error_body, "viewer")

_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_Number = Annotated[int, Path(ge=0, lt=2**48)]


async def _search(
    q: Annotated[str, Query(max_length=1000)] = "", scope: Literal["all", "replies"] = "all"
) -> Search | None:
    return Search(q, scope == "replies") if q else None


_Searched = Annotated[Search | None, Depends(_search)]


@page_router.get("/view", response_class=HTMLResponse)
async def view(service: Served, http: Request) -> Response:
    """The viewer, live on this server's episodes. Without the key it is a 401, whose page asks for it."""
    status, headers = 200, _PRIVATE | {"Content-Security-Policy": "frame-ancestors 'none'"}
    try:
        authorize(http, "viewer", service.settings)
    except StatusError as refusal:
        status = refusal.status
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return HTMLResponse(await run_in_threadpool(live_page), status, headers)


@router.get("/view/opening", include_in_schema=False)
async def opening(service: Served) -> Response:
    return await _answer(service, LiveView.opening)


@router.get("/view/blocks/{block}", include_in_schema=False)
async def index_block(block: _Number, search: _Searched, service: Served) -> Response:
    return await _answer(service, lambda live: live.block(block, search))


@router.get("/view/changes", include_in_schema=False)
async def changes(since: int, search: _Searched, service: Served) -> Response:
    return await _answer(service, lambda live: live.changes(since, search))


@router.get("/view/episodes/{number}", include_in_schema=False)
async def one_episode(number: _Number, service: Served) -> Response:
    return await _answer(service, lambda live: live.episode(number))


@router.get("/view/images/{digest}", include_in_schema=False)
async def image(digest: Annotated[str, Path(pattern="^[0-9a-f]{64}$")], service: Served) -> Response:
    return await _answer(service, lambda live: live.image(digest))


async def _answer(service: Service, read: Callable[[LiveView], bytes]) -> Response:
    async with service.viewing() as live:
        body = await run_in_threadpool(read, live)
    headers = {
        "Content-Encoding": "gzip",
        "Trueroll-Instance": service.instance,
        "Trueroll-Weight-Version": quote(service.backend.info.weight_version, errors="replace"),
    }
    return Response(body, headers=_PRIVATE | headers, media_type="application/json")
