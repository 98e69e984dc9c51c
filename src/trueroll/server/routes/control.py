"""Every route of trueroll.control's table: read the operation, apply it, log it and answer."""

import asyncio
import logging
import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from trueroll.control import bodies, routes
from trueroll.control import operations as op
from trueroll.control.base import GatewayControl
from trueroll.host.resources import available_memory
from trueroll.protocols import sglang, vllm
from trueroll.protocols.wire import Fault, Json, StatusError, not_overflow
from trueroll.server.access import Access
from trueroll.server.body import read_bytes
from trueroll.server.frame import ErrorBody, Served, log_call, protocol_router, reply
from trueroll.server.service import Service


def _failure_body(error_body: ErrorBody, fault: Fault) -> Json:
    """Trainers read these fields from a refusal too."""
    outcome = {"success": False, "status": "error", "message": fault.message, "error_message": fault.message}
    return error_body(fault) | outcome


async def _serve(error_body: ErrorBody, http: HttpRequest, service: Service, body: bodies.Body) -> Response:
    path = http.scope["route"].path
    async with AsyncExitStack() as files:
        call = op.Call(path, method=http.method, query=http.url.query)
        if path != routes.SAFETENSORS:
            call = replace(call, fields=await http.json())
        elif service.gateway:  # The body is as large as the model, so it goes to disk.
            file = files.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
            async for chunk in http.stream():
                await asyncio.to_thread(file.write, chunk)
            file.flush()
            call = replace(call, content=Path(file.name))
        else:  # The tensors are copied out of the body, so it may take half of the memory.
            call = replace(call, content=await read_bytes(http, available_memory().free_bytes // 2))
        if service.gateway and not service.settings.allow_upstream_code:
            _refuse_code(call, service.gateway)
        operation = routes.read(call, body)
        report = await service.control.apply(operation)
    return _answer(http, service, operation, report, error_body)


def _refuse_code(call: op.Call, control: GatewayControl) -> None:
    if routes.runs_code(call, upstreams_unpickle=control.upstreams_unpickle):
        raise StatusError(
            403,
            f"This call to {call.path} can run code on the upstreams, so it is off. If you trust all who can "
            "call it, restart the gateway with --allow-upstream-code.",
        )


def _answer(
    http: HttpRequest, service: Service, operation: op.Operation, report: op.Report, error_body: ErrorBody
) -> Response:
    route, info = routes.ROUTES[http.scope["route"].path], service.backend.info
    results = [result._replace(message=not_overflow(result.message)) for result in report.results]
    failures = [result for result in results if not result.success]
    message = " ".join(f"{result.target}: {result.message}" for result in failures or results)
    fields: Json = {"status": route.status, "results": [result._asdict() for result in results]}
    if failures:
        status = report.failure_status
        log_call(http.scope, logging.WARNING, status, message)
        return reply(fields | error_body(Fault(status, message)), status)

    if isinstance(operation, op.IsSleeping):
        return reply(report.answer)
    # An update has hundreds of buckets, and only the call that ends it changes anything.
    is_routine = results[0].message == op.STAGED
    state = f"{message} The weight version is {info.weight_version!r}."
    log_call(http.scope, logging.DEBUG if is_routine else logging.INFO, 200, state)
    if route.text is not None:
        return PlainTextResponse(route.text.format(operation))
    fields |= report.answer | {"success": True, "message": message, "weight_version": info.weight_version}
    match operation:
        case op.SetVersion():
            fields["new_version"] = operation.version
        case op.LoadWeights():
            stats = service.backend.stats()
            fields["num_paused_requests"] = stats.running + stats.waiting if stats.paused else 0
        case op.LoadAdapter() | op.UnloadAdapter():
            fields |= {"loaded_adapters": info.adapters, "error_message": ""}
    return reply(fields)


def _router(path: str, route: routes.Route, protocol_error_body: ErrorBody) -> APIRouter:
    error_body = partial(_failure_body, protocol_error_body)
    body_type = Annotated[route.body, Query()] if issubclass(route.body, bodies.Query) else route.body

    async def handle(http: HttpRequest, service: Served, body: body_type) -> Response:  # type: ignore[valid-type]
        return await _serve(error_body, http, service, body)

    access: Access = "client" if isinstance(route.operation, op.IsSleeping) else "operator"
    router = protocol_router(error_body, access, raw=path == routes.SAFETENSORS)
    for method in route.methods:
        router.add_api_route(path, handle, methods=[method], operation_id=f"{method}_{path[1:]}")
    return router


ROUTERS = [
    *(_router(path, route, vllm.error_body) for path, route in routes.VLLM_ROUTES.items()),
    *(_router(path, route, sglang.error_body) for path, route in routes.SGLANG_ROUTES.items()),
]
