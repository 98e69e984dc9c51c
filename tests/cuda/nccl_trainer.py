"""Rank 0 of an NCCL group, of SGLang's kind or of vLLM's. It prints its port, and sends a file's tensors.

Usage: python -m tests.cuda.nccl_trainer sglang|vllm FILE
"""

import ctypes
import pickle
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors.torch import load_file

TIMEOUT = timedelta(seconds=100)


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


def send_as_for_sglang(store, tensors):
    for prefix in ("g", "g/", "cuda/"):
        store = dist.PrefixStore(prefix, store)
    group = dist.ProcessGroupNCCL(store, 0, 2, TIMEOUT)
    for tensor in tensors:
        group.broadcast(tensor, 0).wait()
    return group


def send_as_for_vllm(store, tensors):
    nccl, unique_id, communicator = ctypes.CDLL("libnccl.so.2"), UniqueId(), ctypes.c_void_p()

    def in_place(collective, tensor, dtype):
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        assert collective(data, data, count, dtype, 0, communicator, None) == 0

    assert nccl.ncclGetUniqueId(ctypes.byref(unique_id)) == 0
    store.set("broadcast_from/0/0", pickle.dumps(bytes(unique_id)))
    assert nccl.ncclCommInitRank(ctypes.byref(communicator), 2, unique_id, 0) == 0
    in_place(nccl.ncclAllReduce, zero := torch.zeros(1, device="cuda"), 7)  # A sum of float32.
    for tensor in tensors:
        in_place(nccl.ncclBroadcast, tensor, 9)  # bfloat16.
    return zero


if __name__ == "__main__":
    kind, path = sys.argv[1:]
    weights = [tensor.cuda() for _, tensor in sorted(load_file(path).items())]
    master = dist.TCPStore("127.0.0.1", 0, 2, True, TIMEOUT, wait_for_workers=False)
    print(master.port, flush=True)
    in_use = {"sglang": send_as_for_sglang, "vllm": send_as_for_vllm}[kind](master, weights)
    sys.stdin.read()  # The group lasts until the test ends this process.
