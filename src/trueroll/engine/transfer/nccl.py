"""NCCL groups. A bucket stays on the engine's GPU if it fits, and the engine's stream never waits for it.

Broadcasts run on a stream of their own. The thread that receives a bucket starts them all, and then polls
until the last has ended: NCCL has no time-out, and the reply must say whether the bucket came.
"""

import ctypes
import os
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from trueroll.control.operations import Rendezvous, TensorSpec
from trueroll.core import RequestError
from trueroll.engine.transfer import nccl_settings
from trueroll.engine.transfer.gpu_room import GpuRoom
from trueroll.engine.transfer.group import Group, GroupError
from trueroll.engine.transfer.layout import Layout
from trueroll.engine.transfer.literals import NCCL_ID_BYTES, nccl_id
from trueroll.engine.transfer.staging import Arrays
from trueroll.engine.transfer.store import open_store

# Once CUDA's queue of launches is full, a launch blocks with no time-out. So only this many start at once.
_IN_FLIGHT = 256
# torch hands out streams from a pool for each priority. Graphs are recorded on streams of the other pool.
_HIGH_PRIORITY = -1


def join_nccl(where: Rendezvous, room: GpuRoom | None) -> Group:
    """Without a `room`, the engine is on the CPU, and the broadcasts pass through the first GPU."""
    # Before the store hears of us: a trainer waits at its store for a time, but inside NCCL for ever.
    if not torch.cuda.is_available():
        raise RequestError(
            "NCCL needs a GPU, and this server's torch sees none. Make the group with gloo, or post the "
            "weights to /update_weights_from_safetensors.",
            "backend",
        )
    store = open_store(where, "cuda")
    unique_id = nccl_id(store.get("broadcast_from/0/0")) if where.stateless else None
    nccl_settings.agree_with_trainer(where)
    with _explained():
        return _BareNccl(unique_id, where, room) if unique_id else _TorchNccl(store, where, room)


class NcclGroup(Group):
    def __init__(self, room: GpuRoom | None) -> None:
        self._room, self._gpu = room, room.gpu if room else torch.device("cuda", 0)
        self._stream = torch.cuda.Stream(self._gpu, _HIGH_PRIORITY)

    def receive(self, out: NDArray[np.uint8], source_rank: int = 0) -> None:
        with self._on_own_stream():
            landing = torch.empty(len(out), dtype=torch.uint8, device=self._gpu)
            with _explained():
                self._broadcast([landing], source_rank)
            torch.from_numpy(out).copy_(landing)

    def receive_tensors(self, planned: Layout, source_rank: int = 0) -> Arrays:
        if not (self._room and self._room.fits(planned.size)):
            return super().receive_tensors(planned, source_rank)
        with self._on_own_stream():
            # torch keeps each stream's blocks apart, so a failed broadcast cannot write into the engine's.
            buffer = torch.empty(planned.size, dtype=torch.uint8, device=self._gpu)
            landings = [buffer[start:end] for start, end in planned.broadcasts]
            with _explained():
                for first in range(0, len(landings), _IN_FLIGHT):
                    self._broadcast(landings[first : first + _IN_FLIGHT], source_rank)
        # No later bucket may get this memory before the engine's stream has read it.
        buffer.record_stream(torch.cuda.default_stream(self._gpu))
        return planned.unpack(buffer, _as_tensor)

    @abstractmethod
    def _broadcast(self, landings: Sequence[Tensor], source_rank: int) -> None:
        """Returns when each has been filled by one broadcast."""

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        with torch.cuda.device(self._gpu), torch.cuda.stream(self._stream):
            yield


class _TorchNccl(NcclGroup):
    """The peer of a torch.distributed group, which SGLang's trainers make."""

    def __init__(self, store: Any, where: Rendezvous, room: GpuRoom | None) -> None:
        super().__init__(room)
        # Without this, torch's watchdog ends this process when a trainer is late.
        os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
        self._timeout = timedelta(seconds=where.timeout)
        self._group = dist.ProcessGroupNCCL(store, where.rank, where.world_size, self._timeout)

    def close(self) -> None:
        self._group.abort()

    def _broadcast(self, landings: Sequence[Tensor], source_rank: int) -> None:
        started = [self._group.broadcast(landing, source_rank) for landing in landings]
        for work in reversed(started):  # They end in order, so only the first wait takes time.
            work.wait(self._timeout)


class _NcclId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * NCCL_ID_BYTES)]


class _BareNccl(NcclGroup):
    """The peer of vLLM's PyNcclCommunicator, which calls the library itself."""

    _UINT8, _FLOAT32, _SUM = 1, 7, 0  # From nccl.h.

    def __init__(self, unique_id: bytes, where: Rendezvous, room: GpuRoom | None) -> None:
        super().__init__(room)
        self._communicator, self._timeout = ctypes.c_void_p(), where.timeout
        with self._on_own_stream():
            zero = torch.zeros(1, dtype=torch.float32, device=self._gpu)
            name = _NcclId.from_buffer_copy(unique_id)
            _call("ncclCommInitRank", ctypes.byref(self._communicator), where.world_size, name, where.rank)
            try:
                self._in_place("ncclAllReduce", [zero], self._FLOAT32, self._SUM)  # vLLM warms a group up so.
            except RuntimeError:
                self.close()
                raise

    def close(self) -> None:
        _library().ncclCommAbort(self._communicator)

    def _broadcast(self, landings: Sequence[Tensor], source_rank: int) -> None:
        self._in_place("ncclBroadcast", landings, self._UINT8, source_rank)

    def _in_place(
        self, collective: str, tensors: Sequence[Tensor], dtype: int, operation_or_root: int
    ) -> None:
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        for tensor in tensors:
            data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
            _call(collective, data, data, count, dtype, operation_or_root, self._communicator, stream)
        deadline, failure = time.monotonic() + self._timeout, ctypes.c_int()
        while True:
            has_ended = self._stream.query()
            _call("ncclCommGetAsyncError", self._communicator, ctypes.byref(failure))
            _check(collective, failure.value)
            if has_ended:
                return
            if time.monotonic() > deadline:
                raise RuntimeError(f"{collective} took over {self._timeout} s")
            time.sleep(0.0002)


def _as_tensor(raw: Tensor, spec: TensorSpec) -> Tensor:
    dtype = getattr(torch, spec.dtype.removeprefix("torch."))
    if raw.storage_offset() % dtype.itemsize:  # It follows a tensor of a narrower dtype, with no padding.
        raw = raw.clone()
    return raw.view(dtype).reshape(tuple(spec.shape))


@cache
def _library() -> ctypes.CDLL:
    """torch has loaded it."""
    library = ctypes.CDLL("libnccl.so.2")
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: Any) -> None:
    _check(function, getattr(_library(), function)(*arguments))


def _check(function: str, code: int) -> None:
    if code:
        kind, detail = _library().ncclGetErrorString(code), _library().ncclGetLastError(None)
        raise RuntimeError(f"{function}: {kind.decode()}. {detail.decode(errors='replace')}")


def _version() -> str:
    """That of the library in use, which may be newer than the one that torch was built with."""
    code = ctypes.c_int()
    try:
        _call("ncclGetVersion", ctypes.byref(code))
    except OSError:  # This torch has NCCL built in.
        return ".".join(map(str, torch.cuda.nccl.version()))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        summary = str(error).strip().partition("\n")[0]
        detail = str(error).partition("Last error:")[2].strip().partition("\n")[0]  # torch puts NCCL's there.
        remedy = nccl_settings.remedy(_version(), torch.__version__)
        raise GroupError(f"{detail} {summary}".strip(), remedy) from None
