"""The sizes of the broadcasts into which vLLM packs some buckets, and the pickle of its NCCL id."""

import json
import pickle
import sys
from importlib import import_module
from types import SimpleNamespace

import stand_ins
import torch

version, cases = sys.argv[1], json.loads(sys.argv[2])
stand_ins.vllm(version)
produce = import_module("vllm.distributed.weight_transfer.packed_tensor").packed_nccl_broadcast_producer
unique_id = import_module("vllm.distributed.device_communicators.pynccl_wrapper").ncclUniqueId


def broadcast_sizes(lengths, limit):
    sizes = []
    group = SimpleNamespace(device=torch.device("cpu"), broadcast=lambda sent, src: sizes.append(sent.nbytes))
    tensors = (("name", torch.zeros(length, dtype=torch.bfloat16)) for length in lengths)
    produce(tensors, group, 0, lambda named: named[1], buffer_size_bytes=limit)
    return sizes


pickled = pickle.dumps(unique_id.from_buffer_copy(bytes(range(128))))
stand_ins.report(sizes=[broadcast_sizes(*case) for case in cases], pickled_id=pickled.hex())
