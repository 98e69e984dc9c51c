"""Pauses, weight updates, weight versions and the prefix cache, in vLLM's, prime-rl's and SGLang's forms."""

from functools import partial
from pathlib import PurePath
from typing import Literal

from starlette.responses import PlainTextResponse, Response

from trueroll.core import PauseMode, RequestError, UpdateResult
from trueroll.protocols import sglang, vllm
from trueroll.protocols.transfer import PRIME_RL_GROUP, VllmBucket
from trueroll.protocols.wire import Name, Wire
from trueroll.server.frame import Served, protocol_router, reply
from trueroll.server.operations import in_thread, outcome, succeeded
from trueroll.server.routes.transfer import receive_vllm_bucket
from trueroll.server.service import Service

vllm_router = protocol_router(vllm.error_body, "operator")
sglang_router = protocol_router(sglang.error_body, "operator")


@vllm_router.post("/pause")
async def pause(
    service: Served, mode: Literal["abort", "wait", "keep"] = "abort", clear_cache: bool = True
) -> Response:
    results = await service.backend.pause("recompute" if mode == "keep" and clear_cache else mode)
    if clear_cache:
        await service.backend.reset_prefix_cache()
    return outcome(results, {"status": "paused"}, vllm.error_body)


@vllm_router.post("/resume")
async def resume(service: Served) -> Response:
    return outcome(await service.backend.resume(), {"status": "resumed"}, vllm.error_body)


class CacheReset(Wire):
    reset_running_requests: bool = False


@vllm_router.post("/reset_prefix_cache")
async def reset_prefix_cache(
    body: CacheReset, service: Served, reset_running_requests: bool = False, reset_external: bool = False
) -> Response:
    """vLLM reads `reset_running_requests` in the query, and SkyRL's server in the body."""
    running = reset_running_requests or body.reset_running_requests
    success = await service.backend.reset_prefix_cache(running=running, external=reset_external)
    return reply({"success": success})


class NewVersion(Wire):
    new_version: Name | int
    abort_all_requests: bool = False
    upstreams: list[Name] | None = None  # Ours. Those that the caller has given these weights.


@vllm_router.post("/update_weight_version")
async def update_weight_version(body: NewVersion, service: Served) -> Response:
    """Both protocols have this route. It aborts only when asked to."""
    if body.abort_all_requests:
        await service.backend.abort()
    version = str(body.new_version)
    fields = {"success": True, "message": f"The weight version is {version}.", "new_version": version}
    if body.upstreams:
        return outcome(await service.backend.vouch_for(body.upstreams, version), fields, vllm.error_body)
    return outcome(await service.backend.set_weight_version(version), fields, vllm.error_body)


class Update(Wire):
    weight_dir: Name | None = None  # prime-rl's.
    update_info: VllmBucket | None = None  # vLLM's.
    weight_version: Name | int | None = None
    running: PauseMode = "recompute"


@vllm_router.post("/update_weights")
async def update_weights(body: Update, service: Served) -> Response:
    """vLLM's route for a bucket, and prime-rl's for a folder, whose name stands in for a version."""
    version = None if body.weight_version is None else str(body.weight_version)
    if body.update_info is not None and body.weight_dir is None:
        return await receive_vllm_bucket(service, body.update_info, version, body.running)
    if body.update_info is not None or body.weight_dir is None:
        raise RequestError("Give either weight_dir or update_info.", "weight_dir")
    version = PurePath(body.weight_dir).name if version is None else version
    if PRIME_RL_GROUP in service.backend.trainer_groups:  # The folder then holds no weights.
        await in_thread(
            partial(service.backend.receiver.receive_layers, PRIME_RL_GROUP, version, body.running)
        )
        return succeeded("The weights are updated.", status="ok")
    results = await _update(service, body.weight_dir, version, body.running)
    return outcome(results, {"status": "ok"}, vllm.error_body)


class PauseGeneration(Wire):
    mode: Literal["abort", "retract", "in_place"] = "abort"


@sglang_router.post("/pause_generation")
async def pause_generation(body: PauseGeneration, service: Served) -> Response:
    modes: dict[str, PauseMode] = {"abort": "abort", "retract": "recompute", "in_place": "keep"}
    results = await service.backend.pause(modes[body.mode])
    return outcome(results, {"message": "Generation is paused.", "status": "ok"}, sglang.error_body)


@sglang_router.post("/continue_generation")
async def continue_generation(service: Served) -> Response:
    results = await service.backend.resume()
    return outcome(results, {"message": "Generation continues.", "status": "ok"}, sglang.error_body)


@sglang_router.get("/flush_cache")
@sglang_router.post("/flush_cache")
async def flush_cache(service: Served) -> Response:
    if await service.backend.reset_prefix_cache():
        return PlainTextResponse("Cache flushed.\n")
    return PlainTextResponse("The cache is in use; flush it again when no request is running.\n", 400)


class FromDisk(Wire):
    model_path: Name
    weight_version: Name | int | None = None
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False
    keep_pause: bool = False
    running: PauseMode | None = None  # Ours. By default running requests finish first, as in SGLang.


@sglang_router.post("/update_weights_from_disk")
async def update_weights_from_disk(body: FromDisk, service: Served) -> Response:
    running = "abort" if body.abort_all_requests else body.running or "wait"
    pausing = body.keep_pause and not service.backend.stats().paused
    if pausing:
        await service.backend.pause(running)
    results: list[UpdateResult] = []
    try:
        results = await _update(service, body.model_path, body.weight_version, running)
    finally:
        if pausing and not any(one.success for one in results):  # The old weights go on serving.
            await service.backend.resume()
    stats = service.backend.stats()
    paused = stats.running + stats.waiting if stats.paused else 0
    return outcome(results, {"num_paused_requests": paused}, sglang.error_body)


async def _update(
    service: Service, path: str, version: str | int | None, running: PauseMode
) -> list[UpdateResult]:
    if not service.backend.upstreams():  # An update is what mends a pool whose weights are all wrong.
        service.check_available()
    if not path or "\0" in path:
        raise RequestError("The checkpoint's path is empty or holds a NUL; name its folder.")
    return await service.backend.load_weights(path, None if version is None else str(version), running)
