"""Weights that come without a disk: by a trainer's broadcasts, or as a body of safetensors."""

import asyncio
from functools import partial
from typing import Annotated, ClassVar, Literal

from fastapi import Query
from pydantic import ConfigDict
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from trueroll.core import ModelError, PauseMode, RequestError
from trueroll.core.resources import available_memory
from trueroll.core.transfer import Collective, Rendezvous
from trueroll.protocols import sglang, transfer, vllm
from trueroll.protocols.wire import Json, Name, StatusError, Wire
from trueroll.server.body import read_bytes
from trueroll.server.frame import Served, protocol_router, reply
from trueroll.server.operations import in_thread, succeeded, with_success
from trueroll.server.service import Service

sglang_router = protocol_router(with_success(sglang.error_body), "operator")
vllm_router = protocol_router(with_success(vllm.error_body), "operator")
raw_router = protocol_router(with_success(vllm.error_body), "operator", raw=True)


@raw_router.post("/update_weights_from_safetensors")
async def update_weights_from_safetensors(
    service: Served,
    http: HttpRequest,
    weight_version: Annotated[Name | None, Query()] = None,
    running: PauseMode = "recompute",
    bucket: bool = False,
) -> Response:
    """The body is a safetensors file: a whole model or, with `bucket`, one part of an update."""
    receiver = service.backend.receiver
    body = await read_bytes(http, available_memory().free_bytes // 2)  # Its tensors are copied out of it.
    read = partial(receiver.read, body, partial=bucket, version=weight_version, running=running)
    return _received(await in_thread(read))


# SGLang.


@sglang_router.post("/init_weights_update_group")
async def init_weights_update_group(body: transfer.SglangGroup, service: Served) -> Response:
    return await _join(service, body.rendezvous())


@sglang_router.post("/destroy_weights_update_group")
async def destroy_weights_update_group(body: transfer.GroupName, service: Served) -> Response:
    await in_thread(partial(service.backend.receiver.leave, body.group_name))
    return succeeded("This server is not in the group any more.")


@sglang_router.post("/begin_weight_update")
async def begin_weight_update(body: transfer.Selector, service: Served) -> Response:
    return _begin(service)


@sglang_router.post("/update_weights_from_distributed")
async def update_weights_from_distributed(body: transfer.SglangBucket, service: Served) -> Response:
    receive = partial(
        service.backend.receiver.receive,
        body.group_name,
        body.tensors(),
        concatenated_bytes=body.concatenated_bytes,
        version=None if body.weight_version is None else str(body.weight_version),
        running="abort" if body.abort_all_requests else "wait",
    )
    return _received(await in_thread(receive))


class Finish(Wire):
    weight_version: Name | int | None = None
    baseline: dict[Name, Name] | None = None  # The checksums that /weight_checker should give afterwards.


@sglang_router.post("/end_weight_update")
@vllm_router.post("/finish_weight_update")
async def finish_weight_update(body: Finish, service: Served) -> Response:
    version = None if body.weight_version is None else str(body.weight_version)
    await in_thread(partial(service.backend.receiver.finish, version))
    verdict = {} if body.baseline is None else _compare(await _checksums(service), body.baseline)
    return succeeded("The update has ended.", weight_version=service.backend.info.weight_version, **verdict)


class Check(transfer.Selector):
    action: Literal["snapshot", "reset_tensors", "compare", "checksum"] = "checksum"

    refused: ClassVar = dict.fromkeys(("skip_tensor_list", "names"), "the weights are checked as a whole")


@sglang_router.post("/weights_checker")
async def weights_checker(body: Check, service: Served) -> Response:
    fingerprint = await in_thread(partial(service.backend.receiver.check, body.action))
    rank = {"checksums": {"fingerprint": fingerprint}, "parallelism_info": [{"rank": 0}]}
    return succeeded(f"Done: {body.action}.", ranks=[rank])


@sglang_router.post("/update_weights_from_tensor", include_in_schema=False)
@sglang_router.post("/update_weights_from_ipc", include_in_schema=False)
async def no_pickles() -> Response:
    raise StatusError(
        404,
        "This route takes pickles, which could run code. Use /update_weights_from_distributed, "
        "/update_weights_from_safetensors or /update_weights_from_disk.",
    )


@sglang_router.post("/pull_weights", include_in_schema=False)
async def no_local_copies() -> Response:
    raise StatusError(
        404,
        "This server keeps no local copy of a checkpoint, and applies no deltas. Send whole weights, "
        "without --update-weight-local-checkpoint-dir.",
    )


# vLLM, and the trainers that extend it. routes/weights.py has /update_weights.


class InitInfo(Wire):
    init_info: transfer.VllmGroup


@vllm_router.post("/init_weight_transfer_engine")
async def init_weight_transfer_engine(body: InitInfo, service: Served) -> Response:
    return await _join(service, body.init_info.rendezvous(_configured_backend(service)))


@vllm_router.post("/shutdown_weight_transfer_engine")
async def shutdown_weight_transfer_engine(service: Served) -> Response:
    await in_thread(partial(service.backend.receiver.leave, transfer.VLLM_GROUP))
    return succeeded("This server is not in the group any more.")


@vllm_router.post("/init_broadcaster")
async def init_broadcaster(body: transfer.PrimeRlGroup, service: Served) -> Response:
    """prime-rl's. From now on /update_weights takes its weights from this group."""
    return await _join(service, body.rendezvous(_configured_backend(service)))


@vllm_router.post("/start_weight_update")
async def start_weight_update(service: Served) -> Response:
    return _begin(service)


async def receive_vllm_bucket(
    service: Service,
    bucket: transfer.VllmBucket,
    version: str | None = None,
    running: PauseMode = "recompute",
) -> Response:
    receive = partial(
        service.backend.receiver.receive,
        transfer.VLLM_GROUP,
        bucket.tensors(),
        source_rank=bucket.src,
        concatenated_bytes=bucket.packed_bytes,
        version=version,
        running=running,
    )
    return _received(await in_thread(receive))


@vllm_router.post("/reset_encoder_cache")
@vllm_router.post("/reset_mm_cache")
async def reset_image_caches() -> Response:
    """Trainers call these after a sync, whatever the model."""
    return succeeded("The engine takes only text, so it has no such cache.")


class VllmCheck(Wire):
    action: Literal["checksum", "reset", "compare"]
    baseline: dict[Name, Name] | None = None


@vllm_router.post("/weight_checker")
async def weight_checker(body: VllmCheck, service: Served) -> Response:
    if body.action == "reset":
        await in_thread(partial(service.backend.receiver.check, "reset_tensors"))
        return succeeded("The weights are discarded.", status="reset")
    checksums = await _checksums(service)
    if body.action == "checksum":
        return succeeded("Done: checksum.", checksums=checksums)
    if body.baseline is None:
        raise RequestError("compare needs a baseline; send what the checksum action gave.", "baseline")
    return succeeded("Done: compare.", **_compare(checksums, body.baseline))


async def _checksums(service: Service) -> dict[str, str]:
    """vLLM has a checksum for each tensor, and we have one for the whole model."""
    return {"fingerprint": await in_thread(partial(service.backend.receiver.check, "checksum"))}


def _compare(checksums: dict[str, str], baseline: dict[str, str]) -> Json:
    mismatches = sorted(name for name in checksums | baseline if checksums.get(name) != baseline.get(name))
    return {"match": not mismatches, "mismatches": mismatches}


class _RpcArguments(Wire):
    model_config = ConfigDict(extra="forbid")

    is_checkpoint_format: Literal[True] = True  # The other format is that of vLLM's kernels.
    update_info: transfer.VllmBucket | None = None
    offload_kv: bool = True  # We compute it again instead.
    tags: list[Name] | None = None


class Rpc(Wire):
    method: Literal[
        "skyrl_start_weight_update",
        "update_weights_nccl",
        "skyrl_finish_weight_update",
        "skyrl_sleep_for_weight_sync",
        "skyrl_wake_for_weight_sync",
    ]
    kwargs: _RpcArguments = _RpcArguments()

    refused: ClassVar = {"args": "use kwargs"}


@vllm_router.post("/collective_rpc")
async def collective_rpc(body: Rpc, service: Served) -> Response:
    """SkyRL's weight sync. The name only chooses among these five: no request can name code."""
    backend = service.backend
    match body.method:
        case "skyrl_start_weight_update":
            backend.receiver.begin()
        case "update_weights_nccl":
            if body.kwargs.update_info is None:
                raise RequestError("update_weights_nccl needs update_info; add it to kwargs.", "kwargs")
            await receive_vllm_bucket(service, body.kwargs.update_info)
        case "skyrl_finish_weight_update":
            await in_thread(backend.receiver.finish)
        case "skyrl_sleep_for_weight_sync":
            await in_thread(partial(backend.sleep, 2, running="recompute"))
        case "skyrl_wake_for_weight_sync":
            await in_thread(partial(backend.wake_up, body.kwargs.tags))
    return reply({"results": [None]})


def _configured_backend(service: Service) -> Collective:
    if service.settings.weight_transfer_backend is None:
        raise StatusError(
            404, """Weight transfer is off. Restart with --weight-transfer-config '{"backend": "nccl"}'."""
        )
    return service.settings.weight_transfer_backend


async def _join(service: Service, where: Rendezvous) -> Response:
    try:
        # torch's own time-outs say more, and come first. But NCCL has none while a group forms.
        async with asyncio.timeout(3 * where.timeout + 60):
            await in_thread(partial(service.backend.receiver.join, where))
    except TimeoutError:
        raise ModelError("The group did not form in time. Check that every rank joins it.") from None
    return succeeded(f"Joined the group as rank {where.rank} of {where.world_size}.")


def _begin(service: Service) -> Response:
    service.backend.receiver.begin()
    return succeeded("A weight update has begun.")


def _received(applied: bool) -> Response:
    return succeeded("The weights are updated." if applied else "Staged, until the update or the pause ends.")
