"""What the server is and how it is doing, in each protocol's words."""

import asyncio
from contextlib import suppress
from dataclasses import asdict

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from trueroll import __version__
from trueroll.control.base import GatewayControl
from trueroll.core import OverloadedError, TruerollError
from trueroll.protocols import sglang, vllm
from trueroll.protocols.wire import Json
from trueroll.server.episode_ids import EPISODE
from trueroll.server.frame import Served, protocol_router, reply
from trueroll.server.service import Service

health = protocol_router(vllm.error_body, "open")
router = protocol_router(vllm.error_body)

# A relic of OpenAI's first model cards, which vLLM still sends.
_PERMISSION: Json = {
    "id": "modelperm-trueroll",
    "object": "model_permission",
    "organization": "*",
    "group": None,
    **dict.fromkeys(("allow_sampling", "allow_logprobs", "allow_view"), True),
    **dict.fromkeys(
        ("allow_create_engine", "allow_search_indices", "allow_fine_tuning", "is_blocking"), False
    ),
}
# TRL checks its adapters against these before it loads any. The engine's only limit is memory.
_LORA_CONFIG: Json = {"max_lora_rank": 2**31 - 1, "max_loras": 2**31 - 1}
# What a client meets at a gateway, whatever the upstreams were started with.
_OWN_SETTINGS = (
    *("trueroll", "version", "host", "port", "served_model_name", "weight_version", "skip_tokenizer_init"),
    *("context_length", "max_req_input_len", "max_running_requests", "incremental_streaming_output"),
    *("preferred_sampling_params", "has_image_understanding", "has_audio_understanding", "internal_states"),
)
_OWN_MODEL_CONFIG = (
    *("served_model_name", "max_model_len", "logprobs_mode", "return_sampling_mask"),
    *("generation_config", "skip_tokenizer_init"),
)


@health.get("/health")
@health.get("/health_generate")
@health.get("/liveness")
@health.get("/ready")
async def check_health(service: Served) -> Response:
    """503 while a fault keeps it from sampling or recording. The body says if requests have to wait."""
    service.check_available()
    activity, cause = service.control.activity()
    if activity == "stalled":
        raise OverloadedError(cause)
    recorded = service.episodes if service.settings.recording else None
    if recorded is not None and (failure := await asyncio.to_thread(recorded.record_failure)):
        raise OverloadedError(failure)
    return Response() if activity == "serving" else reply({"status": activity})


@router.get("/version")
async def version() -> Response:
    return reply({"version": vllm.VERSION, "trueroll": __version__})


@router.get("/v1/models")
@router.get(EPISODE + "/v1/models", include_in_schema=False)
async def models(service: Served) -> Response:
    info = service.backend.info
    card = {
        "object": "model",
        "created": service.started,
        "owned_by": "trueroll",
        "root": info.model,
        "parent": None,
        "max_model_len": info.max_model_len,
        "permission": [_PERMISSION | {"created": service.started}],
    }
    cards = [{"id": name} | card for name in service.model_names]
    for name, path in info.adapters.items():
        cards.append({"id": name} | card | {"root": path, "parent": service.model_name})
    return reply({"object": "list", "data": cards})


@router.get("/metrics")
async def metrics(service: Served) -> Response:
    return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)


@router.get("/openapi.json", include_in_schema=False)
async def schema(http: HttpRequest) -> Response:
    return reply(http.app.openapi())


def _model_info(service: Service) -> Json:
    info = service.backend.info
    return {
        "model_path": info.model,
        "served_model_name": service.model_name,
        "tokenizer_path": None if service.tokenizer is None else service.tokenizer.name,
        "weight_version": info.weight_version,
        "is_generation": True,
        "preferred_sampling_params": None,
        "has_image_understanding": bool(service.backend.info.placeholder_ids),
        "has_audio_understanding": False,
    }


@router.get("/model_info")
@router.get("/get_model_info")
async def model_info(service: Served) -> Response:
    return reply(_model_info(service))


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(service: Served, http: HttpRequest) -> Response:
    """vLLM's nested shape and SGLang's flat one together, and our own facts under `trueroll`."""
    ours = _own_server_info(service, http)
    return reply(await _with_upstreams_settings(ours, service.gateway) if service.gateway else ours)


async def _with_upstreams_settings(ours: Json, gateway: GatewayControl) -> Json:
    """An upstream's settings, under the gateway's own. `num_gpus`, which slime reads, counts all ranks."""
    theirs: Json = {"tp_size": None, "num_gpus": None}
    with suppress(TruerollError):  # They are down, or do not say.
        theirs |= await gateway.settings()
        theirs["num_gpus"] = sum(await gateway.ranks())
    our_config, their_config = ours["vllm_config"], theirs.get("vllm_config")
    if not isinstance(their_config, dict):  # An older vLLM gives it as text.
        their_config = {}
    model_config = _overlaid(our_config["model_config"], their_config.get("model_config"), _OWN_MODEL_CONFIG)
    config = our_config | their_config | {"model_config": model_config}
    return _overlaid(ours, theirs, _OWN_SETTINGS) | {"vllm_config": config}


def _overlaid(ours: Json, theirs: Json | None, kept: tuple[str, ...]) -> Json:
    return ours | (theirs or {}) | {name: ours[name] for name in kept}


def _own_server_info(service: Service, http: HttpRequest) -> Json:
    info, stats, settings = service.backend.info, service.backend.stats(), service.settings
    shared: Json = {"dtype": info.dtype, "skip_tokenizer_init": service.tokenizer is None}
    shared["enable_return_routed_experts"] = info.returns_routed_experts
    model_config = shared | {
        "model": info.model,
        "served_model_name": service.model_name,
        "max_model_len": info.max_model_len,
        "logprobs_mode": info.logprobs_mode,
        "return_sampling_mask": settings.return_sampling_mask,
        "generation_config": "vllm",  # Its word for "generation_config.json sets no sampling default".
        "max_logprobs": -1,
        "quantization": None,  # int16 is an arithmetic: the engine takes unquantised weights.
    }
    transfer_backend = settings.weight_transfer_backend
    nested = {
        "vllm_config": {
            "model_config": model_config,
            "lora_config": _LORA_CONFIG if info.bit_exact else None,
            "parallel_config": {"data_parallel_size": 1},
            "scheduler_config": {"max_num_seqs": info.max_num_seqs},
            "weight_transfer_config": transfer_backend and {"backend": transfer_backend},
        },
        "vllm_env": {},
        "system_env": {},
    }
    flat: Json = shared | {
        "version": sglang.VERSION,
        "context_length": info.max_model_len,
        "max_req_input_len": info.max_model_len - 1,
        "max_running_requests": info.max_num_seqs,
        "max_total_num_tokens": stats.kv_tokens_total,
        "incremental_streaming_output": settings.incremental_streaming_output,
        # slime and miles compare these with their own arguments.
        **dict.fromkeys(("tp_size", "dp_size", "pp_size", "ep_size", "nnodes", "gpu_id_step"), 1),
        "node_rank": 0,
        "host": http.url.hostname,
        "port": http.url.port,
        "base_gpu_id": settings.base_gpu_id,
        "enable_memory_saver": settings.enable_memory_saver,
        "internal_states": [],
        "trueroll_architecture": info.architecture,  # Outside `trueroll`, so that a gateway passes it on.
    }
    ours = {"version": __version__, "limits": asdict(settings.limits), "stats": asdict(stats)}
    ours["instance"] = service.instance
    ours["backend"] = asdict(info) | {"bit_exact": info.bit_exact}
    return _model_info(service) | nested | flat | {"trueroll": ours}


@router.get("/weight_info")
@router.get("/get_weight_version")
async def weight_version(service: Served) -> Response:
    answer: Json = {"weight_version": service.backend.info.weight_version}
    if service.gateway:
        answer["upstreams"] = list(map(asdict, service.gateway.upstreams()))
    return reply(answer)


@router.get("/is_paused")
async def is_paused(service: Served) -> Response:
    return reply({"is_paused": service.backend.stats().paused})


@router.get("/get_world_size")
async def world_size(service: Served) -> Response:
    return reply({"world_size": sum(await service.gateway.ranks()) if service.gateway else 1})


@router.get("/v1/loads")
async def loads(service: Served) -> Response:
    stats = service.backend.stats()
    load = {
        "dp_rank": 0,
        "num_running_reqs": stats.running,
        "num_waiting_reqs": stats.waiting,
        "num_used_tokens": stats.kv_tokens_used,
        "max_total_num_tokens": stats.kv_tokens_total,
    }
    return reply({"loads": [load]})
