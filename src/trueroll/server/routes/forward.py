"""A gateway's control routes. They come before the engine's own, and never unpickle a body."""

import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from trueroll.core import RequestError, TruerollError
from trueroll.core.control import ROUTES, SAFETENSORS, ControlCall, Forwarded, Gateway
from trueroll.protocols import vllm
from trueroll.protocols.wire import Json, StatusError
from trueroll.server.body import read_bytes
from trueroll.server.frame import Served, protocol_router, reply
from trueroll.server.operations import outcome
from trueroll.server.routes import status, weights
from trueroll.server.service import Service

router = protocol_router(vllm.error_body, "operator", raw=True)
status_router = protocol_router(vllm.error_body)

# What a client meets at the gateway, whatever the upstreams were started with.
_OWN_SETTINGS = (
    *("trueroll", "version", "host", "port", "served_model_name", "weight_version", "skip_tokenizer_init"),
    *("context_length", "max_req_input_len", "max_running_requests", "incremental_streaming_output"),
    *("preferred_sampling_params", "has_image_understanding", "has_audio_understanding", "internal_states"),
)
_OWN_MODEL_CONFIG = (
    *("served_model_name", "max_model_len", "logprobs_mode", "return_sampling_mask"),
    *("generation_config", "skip_tokenizer_init"),
)


def _pool(service: Service) -> Gateway:
    assert isinstance(service.backend, Gateway), "only a gateway has these routes"
    return service.backend


@status_router.get("/get_world_size")
async def pool_world_size(service: Served) -> Response:
    return reply({"world_size": sum(await _pool(service).ranks())})


@status_router.get("/server_info")
@status_router.get("/get_server_info")
async def pool_server_info(service: Served, http: HttpRequest) -> Response:
    """An upstream's settings, under the gateway's own. `num_gpus`, which slime reads, counts all ranks."""
    theirs: Json = {"tp_size": None, "num_gpus": None}
    with suppress(TruerollError):  # They are down, or do not say.
        theirs |= await _pool(service).settings()
        theirs["num_gpus"] = sum(await _pool(service).ranks())
    ours = status.own_server_info(service, http)
    our_config, their_config = ours["vllm_config"], theirs.get("vllm_config")
    if not isinstance(their_config, dict):  # An older vLLM gives it as text.
        their_config = {}
    model_config = _overlaid(our_config["model_config"], their_config.get("model_config"), _OWN_MODEL_CONFIG)
    config = our_config | their_config | {"model_config": model_config}
    return reply(_overlaid(ours, theirs, _OWN_SETTINGS) | {"vllm_config": config})


def _overlaid(ours: Json, theirs: Json | None, kept: tuple[str, ...]) -> Json:
    return ours | (theirs or {}) | {name: ours[name] for name in kept}


async def forward(http: HttpRequest, service: Served) -> Response:
    """Sent to every upstream at once. `results` has each one's outcome."""
    path, query = http.scope["route"].path, http.url.query
    if path == SAFETENSORS:
        with tempfile.NamedTemporaryFile() as file:  # It is as large as the model, and is read once for each.
            async for chunk in http.stream():
                await asyncio.to_thread(file.write, chunk)
            file.flush()
            call = ControlCall(method="POST", path=path, query=query, body=Path(file.name), fields={})
            return _report(await _pool(service).forward(call))
    body = await read_bytes(http, service.settings.limits.forwarded_bytes)
    call = ControlCall.read(http.method, path, query, body)
    joins_unsafely = ROUTES[path].joins_unpickling_group and not _pool(service).has_only_trueroll
    if (call.runs_code or joins_unsafely) and not service.settings.allow_upstream_code:
        raise StatusError(
            403,
            f"This call to {path} can run code on the upstreams, so it is off. If you trust all who can "
            "call it, restart the gateway with --allow-upstream-code.",
        )
    if path == "/update_weights" and call.fields.get("weight_dir") is not None:
        try:
            from_disk = weights.Update.model_validate(call.fields)
        except ValidationError as error:
            finding = error.errors()[0]
            raise RequestError(f"{'.'.join(map(str, finding['loc'][:1]))}: {finding['msg']:.300}.") from None
        return await weights.update_weights(from_disk, service)
    return _report(await _pool(service).forward(call))


def _report(sent: Forwarded) -> Response:
    return outcome(sent.results, sent.answer, vllm.error_body, sent.failure_status)


for _path, _route in ROUTES.items():
    for _method in _route.methods:
        router.add_api_route(_path, forward, methods=[_method], operation_id=f"forward_{_method}_{_path[1:]}")
