"""One of two FSDP2 ranks that sync a server and an engine. As a script: MODEL URL GROUP_FILE RANK."""

import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.support.training import load, start, with_lora
from trueroll.core import BackendError, ModelError, RequestError
from trueroll.train import ExactPolicy, remote, sync


def sharded_policy(folder, dtype):
    policy = ExactPolicy(with_lora(load(folder)), dtype, threads=1)
    mesh = init_device_mesh("cpu", (2,))
    for layer in policy.model.get_base_model().model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(policy.model, mesh=mesh)
    return policy


def most_gathered_at_once(work):
    alive, counts, whole = [], [], sync.whole

    def counted(value):
        if isinstance(gathered := whole(value), torch.Tensor):
            alive.append(weakref.ref(gathered))
            counts.append(sum(tensor() is not None for tensor in alive))
        return gathered

    with mock.patch.object(sync, "whole", counted):
        work()
    return max(counts)


def main(folder, url):
    remote._BUCKET_BYTES = 1
    policy = sharded_policy(folder, "int16")
    with pytest.raises(ModelError, match="computes in int16 and the policy in float32"):
        sharded_policy(folder, "float32").sync(url)
    with pytest.raises(RequestError, match="same arguments"):
        policy.sync(url, version=str(dist.get_rank()))
    with (
        mock.patch("safetensors.torch.save", side_effect=MemoryError),
        pytest.raises(BackendError if dist.get_rank() else MemoryError),
    ):
        policy.sync(url)

    # A weight and its two LoRA factors, those of the weight before, and one tensor in the bucket.
    assert most_gathered_at_once(lambda: policy.sync(url, version="1")) <= 7
    assert policy.sync(url, version="2") == "2"
    with start(folder) as engine:
        assert policy.sync(engine, version="2") == "2"
        assert engine.info.fingerprint == remote.Server(url, timeout=60).backend["fingerprint"]


if __name__ == "__main__":
    folder, url, group_file, rank = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{group_file}", rank=int(rank), world_size=2)
    main(folder, url)
    dist.destroy_process_group()
