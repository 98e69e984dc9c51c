"""The bodies with which trainers make a group and announce a bucket: SGLang's, vLLM's and prime-rl's."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from trueroll.core import RequestError
from trueroll.core.params import refusal
from trueroll.core.transfer import Collective, Rendezvous, TensorSpec
from trueroll.protocols.wire import Name, Wire

# vLLM and prime-rl have one group each, and no name for it.
VLLM_GROUP, PRIME_RL_GROUP = "vLLM's", "prime-rl's"
NO_PICKLES = "it is a pickle, which could run code. Broadcast the tensors, or send safetensors"

_Port = Annotated[int, Field(ge=1, le=65535)]
_Count = Annotated[int, Field(ge=0, le=2**16)]
_Seconds = Annotated[float, Field(gt=0, le=2**20)]
_Shape = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=8)]
_BufferBytes = Annotated[int, Field(ge=2**10, le=2**40)]
_VLLM_BUFFER_BYTES = 2**30


class _Group(Wire):
    master_address: Name
    master_port: _Port
    rank_offset: _Count
    world_size: _Count
    timeout: _Seconds = Rendezvous.timeout  # Ours.

    def _rendezvous(
        self, name: str, backend: Collective, stateless: bool = False, chunk_bytes: int | None = None
    ) -> Rendezvous:
        if not 0 < self.rank_offset < self.world_size:
            raise refusal("rank_offset", self.rank_offset, "a rank of the group other than the trainer's, 0")
        return Rendezvous(
            name=name,
            host=self.master_address.strip("[]"),
            port=self.master_port,
            rank=self.rank_offset,
            world_size=self.world_size,
            backend=backend,
            timeout=self.timeout,
            stateless=stateless,
            chunk_bytes=chunk_bytes,
        )


class _Bucket(Wire):
    names: list[Name]
    shapes: list[_Shape]

    def _tensors(self, dtypes: list[str]) -> list[TensorSpec]:
        if not len(self.names) == len(dtypes) == len(self.shapes):
            raise RequestError("The bucket needs one dtype and one shape for each name.", "names")
        return list(map(TensorSpec, self.names, dtypes, self.shapes))


class GroupName(Wire):
    group_name: Name = "weight_update_group"


class SglangGroup(_Group, GroupName):
    backend: Collective = "nccl"

    def rendezvous(self) -> Rendezvous:
        return self._rendezvous(self.group_name, self.backend)


class Selector(Wire):
    selector: Literal["all", "target"] = "all"  # There is no draft model.


class SglangBucket(_Bucket, GroupName, Selector):
    names: Annotated[list[Name], Field(min_length=1)]
    dtypes: list[Name]
    weight_version: Name | int | None = None
    abort_all_requests: bool = False
    load_format: Literal["flattened_bucket"] | None = None

    def tensors(self) -> list[TensorSpec]:
        return self._tensors(self.dtypes)

    @property
    def concatenated_bytes(self) -> int | None:
        return 2**63 if self.load_format else None


class _Packing(Wire):
    packed: bool = False
    packed_buffer_size_bytes: _BufferBytes = _VLLM_BUFFER_BYTES

    @property
    def packed_bytes(self) -> int | None:
        return self.packed_buffer_size_bytes if self.packed else None


class VllmGroup(_Group, _Packing):
    refused: ClassVar = {"nccl_unique_id_b64": "send master_address and master_port"}

    def rendezvous(self, backend: Collective) -> Rendezvous:
        return self._rendezvous(VLLM_GROUP, backend, stateless=True, chunk_bytes=self.packed_bytes)


class VllmBucket(_Bucket, _Packing):
    """Empty lists stand for those of the last bucket that `src` sent."""

    dtype_names: list[Name]
    src: _Count = 0  # The trainer's rank that broadcasts it.

    refused: ClassVar = {
        "num_updates_list": "send whole tensors, not sparse patches",
        **dict.fromkeys(("ipc_handles", "ipc_handles_pickled"), NO_PICKLES),
    }

    def tensors(self) -> list[TensorSpec]:
        return self._tensors(self.dtype_names)


class PrimeRlGroup(Wire):
    host: Name
    port: _Port
    rank_offset: _Count  # Both leave out the trainer.
    inference_world_size: _Count
    timeout: _Seconds = Rendezvous.timeout

    refused: ClassVar = {"quantize_in_weight_transfer": "send bfloat16, float16 or float32"}

    def rendezvous(self, backend: Collective) -> Rendezvous:
        if self.rank_offset >= self.inference_world_size:
            raise refusal("rank_offset", self.rank_offset, "less than inference_world_size")
        return Rendezvous(
            name=PRIME_RL_GROUP,
            host=self.host,
            port=self.port,
            rank=self.rank_offset + 1,
            world_size=self.inference_world_size + 1,
            backend=backend,
            timeout=self.timeout,
            stateless=True,
        )
