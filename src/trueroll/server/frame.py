"""What surrounds every route: the key, errors, event streams and disconnects."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trueroll.core import TruerollError
from trueroll.core.errors import printable
from trueroll.core.token_ids import json_with_ids
from trueroll.protocols.wire import Fault, Json, schema_refusal
from trueroll.server.access import Access, authorize
from trueroll.server.body import read_json
from trueroll.server.service import Service

logger = logging.getLogger("trueroll.server")

ErrorBody = Callable[[Fault], Json]


async def _service(http: Request) -> Service:
    return http.app.state.service


Served = Annotated[Service, Depends(_service)]


def reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """JSON from plain Python values. A float32 held in a Python float comes back bit for bit."""
    return Response(json_with_ids(content), status, headers, media_type="application/json")


def error_reply(http: Request, error: Exception, error_body: ErrorBody) -> Response:
    fault = _logged_fault(http.scope, error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(fault.status)
    return reply(error_body(fault), fault.status, headers)


def protocol_router(error_body: ErrorBody, access: Access = "client", *, raw: bool = False) -> APIRouter:
    """A router whose errors have one protocol's shape. The handlers of a `raw` one read the body themselves.

    A client's handler is cancelled when that client leaves. An operator's runs to its end.
    """

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guarded(http: Request) -> Response:
                service: Service = http.app.state.service
                settings = service.settings
                try:
                    authorize(http, access, settings)
                    limits = service.operator_limits if access == "operator" else settings.limits
                    parsed = http if raw else _ParsedRequest(http, await read_json(http, limits))
                    if access != "client":
                        return await handle(parsed)
                    async with _until_disconnect(http.receive):
                        return await handle(parsed)
                except ClientDisconnect:
                    return Response(status_code=499)
                except Exception as error:
                    return error_reply(http, error, error_body)

            return guarded

    # Naming 4XX keeps FastAPI's 422, which is never sent, out of the schema.
    return APIRouter(route_class=Route, responses={"4XX": {"description": "Refused; the body says why."}})


async def event_stream(
    events: AsyncGenerator[Json, None], error_event: ErrorBody, *, named: bool = False
) -> Response:
    """Server-sent events. An error before the first event is raised here, and so gets its HTTP status.

    A later one is sent as `error_event`. Plain streams end in [DONE]; `named` ones give each event's
    "type" as its name instead.
    """
    return _EventStream(await anext(events), events, error_event, named)


class _EventStream(Response):
    def __init__(
        self, first: Json, rest: AsyncGenerator[Json, None], error_event: ErrorBody, named: bool
    ) -> None:
        self.status_code, self.media_type, self.background = 200, "text/event-stream", None
        self.init_headers({"Cache-Control": "no-cache"})
        self._first, self._rest, self._error_event, self._named = first, rest, error_event, named

    def _encode(self, event: Json) -> bytes:
        name = f"event: {event['type']}\n".encode() if self._named else b""
        return b"%sdata: %s\n\n" % (name, json_with_ids(event))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        with suppress(ClientDisconnect):
            async with aclosing(self._rest), _until_disconnect(receive):
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                try:
                    await write(self._encode(self._first))
                    async for event in self._rest:
                        await write(self._encode(event))
                except Exception as error:
                    await write(self._encode(self._error_event(_logged_fault(scope, error))))
                await write(b"" if self._named else b"data: [DONE]\n\n", more=False)


@asynccontextmanager
async def _until_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Cancels the block, and raises ClientDisconnect, when the client leaves."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise


class _ParsedRequest(Request):
    """Hands FastAPI the body that was read within the limits, as JSON whatever its Content-Type said."""

    def __init__(self, http: Request, data: Json) -> None:
        headers = [pair for pair in http.scope["headers"] if pair[0] != b"content-type"]
        http.scope["headers"] = [*headers, (b"content-type", b"application/json")]
        super().__init__(http.scope, http.receive)
        self._data = data

    async def body(self) -> bytes:
        return b"{}"  # FastAPI only asks whether there is one.

    async def json(self) -> Json:
        return self._data


def _logged_fault(scope: Scope, error: Exception) -> Fault:
    """Each refusal and failure gets one line. Only a bug of ours has a traceback under it."""
    told = schema_refusal(error.errors(), skip=1) if isinstance(error, RequestValidationError) else error
    fault = Fault.of(told)
    bug = None if isinstance(told, TruerollError) else told
    level = logging.ERROR if fault.status == 500 else logging.WARNING
    log_call(scope, level, fault.status, fault.message, bug)
    # A traceback's frames hold the error, and with it the body and any output, until a full collection.
    error.__traceback__ = told.__traceback__ = None
    return fault


def log_call(scope: Scope, level: int, status: int, message: str, bug: Exception | None = None) -> None:
    """The query is left out, since it may hold a key. A client's text cannot start a new line."""
    line = f"{scope['method']} {scope['path']:.200} {status}: {message:.1000}"
    logger.log(level, "%s", printable(line), exc_info=bug)
