"""A trainer's store, and NCCL groups. None of it touches torch.distributed's global state.

torch's TCPStore carries plain bytes, and no object collective is used, so nothing here unpickles.
"""

import ctypes
import os
import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from trueroll.control.operations import Rendezvous
from trueroll.core import RequestError
from trueroll.engine.transfer.literals import NCCL_ID_BYTES, nccl_id


def open_store(where: Rendezvous, device_type: str) -> Any:
    """Where the trainer's group keeps its keys."""
    timeout = timedelta(seconds=where.timeout)
    store: Any = dist.TCPStore(where.host, where.port, where.world_size, is_master=False, timeout=timeout)
    if not where.stateless:
        # SGLang's clients add the first prefix, and torch adds the rest.
        for prefix in (where.name, f"{where.name}/", f"{device_type}/"):
            store = dist.PrefixStore(prefix, store)
    return store


def join_nccl(where: Rendezvous, engine_device: Any) -> "_BareNccl | _TorchNccl":
    # Before the store hears of us: a trainer waits at its store for a time, but inside NCCL for ever.
    if not torch.cuda.is_available():
        raise RequestError(
            "NCCL needs a GPU, and this server's torch sees none. Make the group with gloo, or post the "
            "weights to /update_weights_from_safetensors.",
            "backend",
        )
    store = open_store(where, "cuda")
    gpu = torch.device("cuda", torch.device(engine_device).index or 0)
    if where.stateless:
        return _BareNccl(nccl_id(store.get("broadcast_from/0/0")), where, gpu)
    return _TorchNccl(store, where, gpu)


class _TorchNccl:
    def __init__(self, store: Any, where: Rendezvous, gpu: Any) -> None:
        # Without this, torch's watchdog ends this process when a trainer is late.
        os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
        self._gpu, self._timeout = gpu, timedelta(seconds=where.timeout)
        self._group = dist.ProcessGroupNCCL(store, where.rank, where.world_size, self._timeout)

    def receive(self, out: NDArray[np.uint8], source_rank: int = 0) -> None:
        with torch.cuda.device(self._gpu):
            landing = torch.empty(len(out), dtype=torch.uint8, device=self._gpu)
            self._group.broadcast(landing, source_rank).wait(self._timeout)
            torch.from_numpy(out).copy_(landing)

    def close(self) -> None:
        self._group.abort()


class _NcclId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * NCCL_ID_BYTES)]


class _BareNccl:
    """The peer of vLLM's PyNcclCommunicator, which calls the library itself. torch has loaded it."""

    _UINT8, _FLOAT32, _SUM = 1, 7, 0  # From nccl.h.

    def __init__(self, unique_id: bytes, where: Rendezvous, gpu: Any) -> None:
        self._nccl, self._communicator = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p()
        self._gpu, self._timeout, self._stream = gpu, where.timeout, torch.cuda.Stream(gpu)
        with torch.cuda.device(gpu), torch.cuda.stream(self._stream):
            zero = torch.zeros(1, dtype=torch.float32, device=gpu)
            name = _NcclId.from_buffer_copy(unique_id)
            self._call(
                "ncclCommInitRank", ctypes.byref(self._communicator), where.world_size, name, where.rank
            )
            self._in_place("ncclAllReduce", zero, self._FLOAT32, self._SUM)  # vLLM warms a new group up so.

    def receive(self, out: NDArray[np.uint8], source_rank: int = 0) -> None:
        with torch.cuda.device(self._gpu), torch.cuda.stream(self._stream):
            landing = torch.empty(len(out), dtype=torch.uint8, device=self._gpu)
            self._in_place("ncclBroadcast", landing, self._UINT8, source_rank)
            torch.from_numpy(out).copy_(landing)

    def close(self) -> None:
        self._nccl.ncclCommAbort(self._communicator)

    def _in_place(self, collective: str, tensor: Any, dtype: int, operation_or_root: int) -> None:
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        self._call(collective, data, data, count, dtype, operation_or_root, self._communicator, stream)
        deadline = time.monotonic() + self._timeout
        while not self._stream.query():  # NCCL has no time-out of its own.
            if time.monotonic() > deadline:
                raise RuntimeError(f"{collective} took over {self._timeout} s")
            time.sleep(0.0002)

    def _call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._nccl, function)(*arguments):
            raise RuntimeError(f"{function} returned error {code}")
