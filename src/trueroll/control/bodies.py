"""The body or query of each control route, and the operation that it asks for.

A gateway passes on more than our engine can do. So a model here takes whatever vLLM or SGLang would, and
what only they can do becomes the operation's `engine_refusal`.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, ConfigDict, Field

from trueroll.control import operations as op
from trueroll.core import PauseMode, RequestError
from trueroll.core.params import refusal
from trueroll.protocols.wire import Name, Wire

NO_PICKLES = "it is a pickle, which could run code. Broadcast the tensors, or send safetensors"


def _check_path(path: str) -> str:
    if not path or "\0" in path:
        raise RequestError("The path is empty or holds a NUL; name the folder.")
    return path


_Path = Annotated[Name, AfterValidator(_check_path)]
_Version = Annotated[Name | int, AfterValidator(str)]
_Port = Annotated[int, Field(ge=1, le=65535)]
_Count = Annotated[int, Field(ge=0, le=2**16)]
_Seconds = Annotated[float, Field(gt=0, le=2**20)]
_Shape = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=8)]
_Checksums = dict[Name, Name]
_VllmMode = Literal["abort", "wait", "keep"]


class Body(Wire):
    model_config = ConfigDict(extra="allow")

    # Fields that our engine refuses unless they are empty, each with the way out.
    engine_lacks: ClassVar[Mapping[str, str]] = {}

    def operation(self) -> op.Operation:
        return op.PassOn()

    def engine_refusal(self) -> RequestError | None:
        for name, remedy in self.engine_lacks.items():
            if (self.model_extra or {}).get(name):
                return RequestError(f"{name} is not supported; {remedy}.", name)
        return None


class Query(Body):
    """Its fields come in the URL, as text."""

    model_config = ConfigDict(strict=False)


# Pauses, caches, versions and checkpoints.


class VllmPause(Query):
    mode: _VllmMode = "abort"
    clear_cache: bool = True

    def operation(self) -> op.Pause:
        mode = "recompute" if self.mode == "keep" and self.clear_cache else self.mode
        return op.Pause(mode=mode, clear_cache=self.clear_cache)


class SglangPause(Body):
    mode: Literal["abort", "retract", "in_place"] = "abort"

    def operation(self) -> op.Pause:
        modes: dict[str, PauseMode] = {"abort": "abort", "retract": "recompute", "in_place": "keep"}
        return op.Pause(mode=modes[self.mode])


class VllmCacheReset(Query):
    reset_running_requests: bool = False
    reset_external: bool = False

    def operation(self) -> op.ResetCache:
        return op.ResetCache(running=self.reset_running_requests, external=self.reset_external, may_fail=True)


class NewVersion(Body):
    new_version: _Version
    abort_all_requests: bool = False  # SGLang's default is true.
    upstreams: list[Name] = []  # Ours.

    def operation(self) -> op.SetVersion:
        version, vouched = str(self.new_version), tuple(self.upstreams)
        return op.SetVersion(version=version, abort_running=self.abort_all_requests, vouched=vouched)


class _Versioned(Body):
    weight_version: _Version | None = None

    @property
    def version(self) -> str | None:
        return None if self.weight_version is None else str(self.weight_version)


class FromDisk(_Versioned):
    model_path: _Path
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False
    keep_pause: bool = False
    running: PauseMode = "wait"  # Ours. By default running requests finish first, as in SGLang.

    def operation(self) -> op.LoadWeights:
        running = "abort" if self.abort_all_requests else self.running
        return op.LoadWeights(
            path=self.model_path, version=self.version, running=running, keep_pause=self.keep_pause
        )


# Groups.


class _Group(Body):
    master_address: Name | None = None  # A group that shares memory has no address.
    master_port: _Port | None = None
    rank_offset: _Count = 0
    world_size: _Count = 0
    timeout: _Seconds = op.Rendezvous.timeout  # Ours.

    def engine_refusal(self) -> RequestError | None:
        if self.master_address is None or self.master_port is None:
            return RequestError(
                "The group has no address; send master_address and master_port.", "master_port"
            )
        if not 0 < self.rank_offset < self.world_size:
            return refusal("rank_offset", self.rank_offset, "a rank of the group other than the trainer's, 0")
        return super().engine_refusal()

    def _join(self, name: str, **options: Any) -> op.JoinGroup:
        host, port = (self.master_address or "").strip("[]"), self.master_port or 0
        where = op.Rendezvous(
            name=name, host=host, port=port, rank=self.rank_offset, world_size=self.world_size, **options
        )
        return op.JoinGroup(rendezvous=replace(where, timeout=self.timeout))


class _InNamedGroup(Body):
    group_name: Name = "weight_update_group"


class SglangGroup(_Group, _InNamedGroup):
    backend: Name = "nccl"

    def operation(self) -> op.JoinGroup:
        return self._join(self.group_name, backend=self.backend)

    def engine_refusal(self) -> RequestError | None:
        if self.backend not in get_args(op.Collective):
            return refusal("backend", self.backend, "gloo or nccl")
        return super().engine_refusal()


class SglangGroupEnd(_InNamedGroup):
    def operation(self) -> op.LeaveGroup:
        return op.LeaveGroup(group=self.group_name)


class _Packing(Body):
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Field(ge=2**10, le=2**40)] = 2**30

    @property
    def packed_bytes(self) -> int | None:
        return self.packed_buffer_size_bytes if self.packed else None


class _VllmGroup(_Group, _Packing):
    engine_lacks: ClassVar = {"nccl_unique_id_b64": "send master_address and master_port"}

    def operation(self) -> op.JoinGroup:
        return self._join(op.VLLM_GROUP, stateless=True, chunk_bytes=self.packed_bytes)


class VllmGroup(Body):
    init_info: _VllmGroup

    def operation(self) -> op.JoinGroup:
        return self.init_info.operation()

    def engine_refusal(self) -> RequestError | None:
        return self.init_info.engine_refusal()


class PrimeRlGroup(Body):
    """Once it is made, /update_weights takes its weights from this group."""

    host: Name
    port: _Port
    rank_offset: _Count  # Both leave out the trainer.
    inference_world_size: _Count
    timeout: _Seconds = op.Rendezvous.timeout

    engine_lacks: ClassVar = {"quantize_in_weight_transfer": "send bfloat16, float16 or float32"}

    def operation(self) -> op.JoinGroup:
        if self.rank_offset >= self.inference_world_size:
            raise refusal("rank_offset", self.rank_offset, "less than inference_world_size")
        where = op.Rendezvous(
            name=op.PRIME_RL_GROUP,
            host=self.host,
            port=self.port,
            rank=self.rank_offset + 1,
            world_size=self.inference_world_size + 1,
            timeout=self.timeout,
            stateless=True,
        )
        return op.JoinGroup(rendezvous=where)


# Updates of several calls.


class _Selecting(Body):
    selector: Name = "all"

    def engine_refusal(self) -> RequestError | None:
        if self.selector not in ("all", "target"):
            return refusal("selector", self.selector, "all or target, since there is no draft model")
        return super().engine_refusal()


class SglangBegin(_Selecting):
    def operation(self) -> op.Begin:
        return op.Begin(end_call=op.Call("/end_weight_update"))


class Finish(_Versioned):
    baseline: _Checksums | None = None

    def operation(self) -> op.End:
        return op.End(version=self.version, baseline=self.baseline)


def _tensors(names: list[str], dtypes: list[str], shapes: list[list[int]]) -> list[op.TensorSpec]:
    if not len(names) == len(dtypes) == len(shapes):
        raise RequestError("The bucket needs one dtype and one shape for each name.", "names")
    return list(map(op.TensorSpec, names, dtypes, shapes))


class SglangPickles(_Versioned, _Selecting):
    """A bucket whose tensors are pickled, names and all."""

    flush_cache: bool = True
    abort_all_requests: bool = False

    def operation(self) -> op.Bucket:
        running: PauseMode = "abort" if self.abort_all_requests else "wait"
        return op.Bucket(version=self.version, running=running, more_follows=not self.flush_cache)


class SglangBucket(SglangPickles, _InNamedGroup):
    names: Annotated[list[Name], Field(min_length=1)]
    dtypes: list[Name]
    shapes: list[_Shape]
    load_format: Literal["flattened_bucket"] | None = None

    def operation(self) -> op.Bucket:
        return replace(
            super().operation(),
            group=self.group_name,
            tensors=_tensors(self.names, self.dtypes, self.shapes),
            concatenated_bytes=2**63 if self.load_format else None,
        )


class _VllmBucket(_Packing):
    names: list[Name] = []
    dtype_names: list[Name] = []
    shapes: list[_Shape] = []
    src: _Count = 0

    engine_lacks: ClassVar = {
        "num_updates_list": "send whole tensors, not sparse patches",
        **dict.fromkeys(("ipc_handles", "ipc_handles_pickled"), NO_PICKLES),
    }


class _WithUpdateInfo(Body):
    update_info: _VllmBucket | list[_VllmBucket] | None = None  # A list has an entry for each rank.

    def bucket(self) -> op.Bucket:
        infos = self.update_info if isinstance(self.update_info, list) else [self.update_info]
        if not infos or infos[0] is None:
            return op.Bucket()
        tensors = {
            tensor.name: tensor
            for info in infos
            if info is not None
            for tensor in _tensors(info.names, info.dtype_names, info.shapes)
        }
        return op.Bucket(
            group=op.VLLM_GROUP,
            tensors=list(tensors.values()),
            source_rank=infos[0].src,
            concatenated_bytes=infos[0].packed_bytes,
        )

    def engine_refusal(self) -> RequestError | None:
        if isinstance(self.update_info, list):
            return RequestError(
                "update_info is a list; send one object, as the engine is one rank.", "update_info"
            )
        return self.update_info.engine_refusal() if self.update_info else None


class VllmUpdate(_Versioned, _WithUpdateInfo):
    """vLLM's body for a bucket, or prime-rl's for a folder, whose name stands in for a version."""

    weight_dir: _Path | None = None
    running: PauseMode = "recompute"  # Ours.

    def operation(self) -> op.Bucket | op.LoadWeights:
        if (self.update_info is None) == (self.weight_dir is None):
            raise RequestError("Give either weight_dir or update_info.", "weight_dir")
        if self.weight_dir is None:
            return replace(self.bucket(), version=self.version, running=self.running)
        version = PurePath(self.weight_dir).name if self.version is None else self.version
        return op.LoadWeights(path=self.weight_dir, version=version, running=self.running)


class Safetensors(_Versioned, Query):
    """The body is a safetensors file: a whole model or, with `bucket`, one part of an update."""

    running: PauseMode = "recompute"
    bucket: bool = False

    def operation(self) -> op.Bucket:
        return op.Bucket(version=self.version, running=self.running, is_whole_model=not self.bucket)


class _RpcArguments(_WithUpdateInfo):
    tags: list[Name] | None = None
    is_checkpoint_format: bool = True  # The other format is that of vLLM's kernels.
    offload_kv: bool = True  # The engine computes it again instead.


_SKYRL_METHODS = (
    *("skyrl_start_weight_update", "update_weights_nccl", "skyrl_finish_weight_update"),
    *("skyrl_sleep_for_weight_sync", "skyrl_wake_for_weight_sync"),
)


class Rpc(Body):
    """A method of vLLM's workers, or of a trainer's extension of them. Its name tells what it does."""

    method: Name
    kwargs: _RpcArguments = _RpcArguments()

    engine_lacks: ClassVar = {"args": "use kwargs"}

    def operation(self) -> op.Operation:
        if begin := re.search(r"start_(draft_)?weight_update", self.method):
            finish = self.method.replace(begin[0], "finish_weight_update")
            return op.Begin(end_call=op.Call("/collective_rpc", {"method": finish}))
        if "finish_weight_update" in self.method:
            return op.End()
        if "reset_weights" in self.method:
            return op.CheckWeights(action="reset")
        if re.search(r"(update|load)_(weights?|named_param)", self.method):
            return self.kwargs.bucket()
        if self.method == "skyrl_sleep_for_weight_sync":
            return op.Sleep(level=2, running="recompute")
        if self.method == "skyrl_wake_for_weight_sync":
            return op.Wake(tags=frozenset(self.kwargs.tags or ()) or None)
        return op.PassOn()

    def engine_refusal(self) -> RequestError | None:
        """The engine knows SkyRL's five methods, so no request can name code for it to run."""
        if self.method not in _SKYRL_METHODS:
            return refusal("method", self.method, f"one of {', '.join(_SKYRL_METHODS)}")
        if self.kwargs.model_extra or not self.kwargs.is_checkpoint_format:
            return refusal("kwargs", self.kwargs.model_fields_set, "update_info in the checkpoint's format")
        if self.method == "update_weights_nccl" and self.kwargs.update_info is None:
            return RequestError("update_weights_nccl needs update_info; add it to kwargs.", "kwargs")
        return self.kwargs.engine_refusal() or super().engine_refusal()


# Checks, sleep and adapters.


class VllmCheck(Body):
    action: Literal["checksum", "reset", "compare"]
    baseline: _Checksums | None = None

    def operation(self) -> op.CheckWeights:
        if self.action == "compare" and self.baseline is None:
            raise RequestError("compare needs a baseline; send what the checksum action gave.", "baseline")
        return op.CheckWeights(action=self.action, baseline=self.baseline)


class SglangCheck(_Selecting):
    action: Literal["snapshot", "reset_tensors", "compare", "checksum"] = "checksum"

    engine_lacks: ClassVar = dict.fromkeys(
        ("skip_tensor_list", "names"), "the weights are checked as a whole"
    )

    def operation(self) -> op.CheckWeights:
        return op.CheckWeights(action="reset" if self.action == "reset_tensors" else self.action)


class VllmSleep(Query):
    level: Annotated[int, Field(ge=0, le=2)] = 1
    mode: _VllmMode = "abort"
    tags: list[op.SleepTag] = []  # Ours.

    def operation(self) -> op.Sleep:
        tags = frozenset(self.tags or op.MEMORY_TAGS) if self.level else frozenset({"scheduling"})
        return op.Sleep(
            level=self.level, tags=tags, running="recompute" if self.mode == "keep" else self.mode
        )


class VllmWake(Query):
    tags: list[op.SleepTag] = []

    def operation(self) -> op.Wake:
        return op.Wake(tags=frozenset(self.tags) or None)


class SglangRelease(Body):
    """As in SGLang, released weights are gone, and an update must follow."""

    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] = []

    def named_tags(self) -> frozenset[str]:
        return frozenset(self.tags or (*op.MEMORY_TAGS, "cuda_graph"))

    def operation(self) -> op.Operation:
        return op.Sleep(level=2, tags=self.named_tags(), running="wait")


class SglangReclaim(SglangRelease):
    def operation(self) -> op.Wake:
        return op.Wake(tags=self.named_tags())


class Unload(Body):
    lora_name: Name

    def operation(self) -> op.Operation:
        return op.UnloadAdapter(name=self.lora_name)


class VllmLoad(Unload):
    lora_path: _Path
    load_inplace: bool = False

    def operation(self) -> op.LoadAdapter:
        return op.LoadAdapter(name=self.lora_name, path=self.lora_path, replace=self.load_inplace)


class LoadOrReplace(VllmLoad):
    """prime-rl and SkyRL load one name again at each step."""

    load_inplace: bool = True


class LoadFromTensors(Unload):
    def operation(self) -> op.LoadAdapter:
        return op.LoadAdapter(name=self.lora_name)
