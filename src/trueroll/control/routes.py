"""The one table of control routes. The engine and the gateway both serve it."""

from dataclasses import replace
from typing import Literal, NamedTuple

import orjson

from trueroll.control import bodies
from trueroll.control import operations as op
from trueroll.protocols.wire import StatusError

SAFETENSORS = "/update_weights_from_safetensors"  # The one body that is not JSON.

_EITHER = ("GET", "POST")
_ONLY_UPSTREAMS = "Only vLLM or SGLang, behind a gateway, can do this."
_PICKLES = (
    "This route takes pickles, which could run code. Use /update_weights_from_distributed, "
    "/update_weights_from_safetensors or /update_weights_from_disk."
)
_NO_LOCAL_COPY = (
    "This server keeps no local copy of a checkpoint, and applies no deltas. Send whole weights, without "
    "--update-weight-local-checkpoint-dir."
)
_VLLM_BEGIN = op.Begin(end_call=op.Call("/finish_weight_update"))
_ADDED = "Success: LoRA adapter '{0.name}' added successfully."
_REMOVED = "Success: LoRA adapter '{0.name}' removed successfully."


class Route(NamedTuple):
    body: type[bodies.Body] = bodies.Body
    methods: tuple[str, ...] = ("POST",)
    operation: op.Operation | None = None  # For a route whose body has no say in it.
    status: str = "ok"  # The reply's field of that name.
    text: str | None = None  # The reply, where that is not JSON. It is formatted with the operation.
    engine_lacks: str | None = None  # Why the engine answers 404.
    # "always" if the upstream unpickles the body or calls what it names. "in vLLM" if that server unpickles
    # what it finds at the group's address.
    runs_code: Literal["always", "in vLLM", None] = None


VLLM_ROUTES = {
    "/pause": Route(bodies.VllmPause, status="paused"),
    "/resume": Route(operation=op.Resume(), status="resumed"),
    "/reset_prefix_cache": Route(bodies.VllmCacheReset),
    "/reset_encoder_cache": Route(),
    "/reset_mm_cache": Route(),
    "/update_weight_version": Route(bodies.NewVersion),  # SGLang has it too.
    "/init_weight_transfer_engine": Route(bodies.VllmGroup, runs_code="in vLLM"),
    "/shutdown_weight_transfer_engine": Route(operation=op.LeaveGroup(group=op.VLLM_GROUP)),
    "/start_weight_update": Route(operation=_VLLM_BEGIN),
    "/start_draft_weight_update": Route(operation=_VLLM_BEGIN, engine_lacks=_ONLY_UPSTREAMS),
    "/update_weights": Route(bodies.VllmUpdate),
    "/finish_weight_update": Route(bodies.Finish),
    "/weight_checker": Route(bodies.VllmCheck),
    "/sleep": Route(bodies.VllmSleep, status="sleeping"),
    "/wake_up": Route(bodies.VllmWake, status="awake"),
    "/is_sleeping": Route(bodies.Query, ("GET",), operation=op.IsSleeping()),
    "/collective_rpc": Route(bodies.Rpc, runs_code="always"),
    "/v1/load_lora_adapter": Route(bodies.VllmLoad, text=_ADDED),
    "/v1/unload_lora_adapter": Route(bodies.Unload, text=_REMOVED),
    # prime-rl and SkyRL add these to vLLM, and we add the last.
    "/init_broadcaster": Route(bodies.PrimeRlGroup, runs_code="in vLLM"),
    "/fetch_weights": Route(engine_lacks=_ONLY_UPSTREAMS),
    "/skyrl/v1/load_lora_adapter": Route(bodies.LoadOrReplace),
    SAFETENSORS: Route(bodies.Safetensors),
}

SGLANG_ROUTES = {
    "/pause_generation": Route(bodies.SglangPause),
    "/continue_generation": Route(operation=op.Resume()),
    "/flush_cache": Route(methods=_EITHER, operation=op.ResetCache(), text="Cache flushed.\n"),
    "/update_weights_from_disk": Route(bodies.FromDisk),
    "/init_weights_update_group": Route(bodies.SglangGroup),
    "/destroy_weights_update_group": Route(bodies.SglangGroupEnd),
    "/begin_weight_update": Route(bodies.SglangBegin),
    "/update_weights_from_distributed": Route(bodies.SglangBucket),
    "/update_weights_from_tensor": Route(bodies.SglangPickles, engine_lacks=_PICKLES, runs_code="always"),
    "/update_weights_from_ipc": Route(bodies.SglangPickles, engine_lacks=_PICKLES, runs_code="always"),
    "/end_weight_update": Route(bodies.Finish),
    "/weights_checker": Route(bodies.SglangCheck, _EITHER),
    "/release_memory_occupation": Route(bodies.SglangRelease, _EITHER),
    "/resume_memory_occupation": Route(bodies.SglangReclaim, _EITHER),
    "/load_lora_adapter": Route(bodies.LoadOrReplace),  # prime-rl has it too.
    "/load_lora_adapter_from_tensors": Route(
        bodies.LoadFromTensors, engine_lacks=_PICKLES, runs_code="always"
    ),
    "/unload_lora_adapter": Route(bodies.Unload),
    "/start_profile": Route(engine_lacks=_ONLY_UPSTREAMS),
    "/stop_profile": Route(engine_lacks=_ONLY_UPSTREAMS),
    # slime and miles add these to SGLang.
    "/pull_weights": Route(engine_lacks=_NO_LOCAL_COPY),
    "/post_process_weights": Route(engine_lacks=_ONLY_UPSTREAMS),
    "/load_lora_adapter_from_distributed": Route(bodies.LoadFromTensors, engine_lacks=_ONLY_UPSTREAMS),
}

ROUTES = VLLM_ROUTES | SGLANG_ROUTES


def read(call: op.Call, body: bodies.Body) -> op.Operation:
    """The operation that a call asks for. `body` is its fields, as the route's model has parsed them."""
    if isinstance(body, bodies.VllmCacheReset) and call.fields.get("reset_running_requests") is True:
        body.reset_running_requests = True  # SkyRL sends it in the body.
    route = ROUTES[call.path]
    engine_refusal = StatusError(404, route.engine_lacks) if route.engine_lacks else body.engine_refusal()
    return replace(route.operation or body.operation(), call=call, engine_refusal=engine_refusal)


def runs_code(call: op.Call, *, upstreams_unpickle: bool) -> bool:
    """Whether passing it on lets its sender run code on the upstreams."""
    when = ROUTES[call.path].runs_code
    # vLLM's IPC handles are pickles, or the arguments of a function that rebuilds a tensor. They count
    # wherever in the body they are, so that nothing rests on reading it as the upstream does.
    has_handles = b'"ipc_handles' in orjson.dumps(call.fields)
    return when == "always" or (when == "in vLLM" and upstreams_unpickle) or has_handles
