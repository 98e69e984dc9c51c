"""Weights that arrive on the GPU stay there while they fit, and give the same model either way."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from tests.support.broadcasts import as_bytes
from tests.support.engines import seeded, small_engine
from tests.support.tiny import write_tiny_model
from trueroll.control.operations import Bucket, Rendezvous, TensorSpec
from trueroll.core import ModelError
from trueroll.engine.transfer import layout, nccl
from trueroll.engine.transfer.gpu_room import GpuRoom
from trueroll.engine.transfer.receiver import Receiver
from trueroll.engine.transfer.staging import StagedUpdate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="The interpreter has no GPU memory.")
needs_nccl = pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="This torch has no NCCL.")
# NCCL refuses two ranks on one GPU, unless they claim to be on different hosts. They then use sockets.
ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none"}


@pytest.fixture(scope="module")
def update(tmp_path_factory):
    """A folder, its tensors, and the fingerprint that a CPU engine gives them."""
    folder = write_tiny_model(tmp_path_factory.mktemp("update"), seed=1)
    with small_engine(folder, device="cpu", dtype="int16") as fresh:
        return folder, dict(sorted(load_file(f"{folder}/model.safetensors").items())), fresh.fingerprint()


@pytest.fixture
def engine(tiny_model):
    with small_engine(tiny_model, device="cuda", kv_cache_tokens=256) as engine:
        yield engine


def specs_of(tensors):
    return [TensorSpec(name, str(tensor.dtype), list(tensor.shape)) for name, tensor in tensors.items()]


def on_gpu(tensors):
    return {isinstance(tensor, torch.Tensor) and tensor.is_cuda for tensor in tensors.values()}


def room_of(engine, fits):
    return GpuRoom.of(engine.model) if fits else GpuRoom(engine.model.device.torch_device, 2**50)


@pytest.mark.parametrize("fits", [True, False])
def test_staged_tensors_are_copies_on_the_gpu_if_they_fit(engine, update, fits, caplog):
    _, tensors, fingerprint = update
    committed = {}
    with StagedUpdate(committed.update, room_of(engine, fits)) as staged:
        for name, tensor in tensors.items():
            staged.add({name: (reused := tensor.cuda())})
            reused.zero_()
    assert on_gpu(committed) == {fits}
    assert caplog.text.count("--gpu-memory-utilization") == (0 if fits else 1)
    engine.update_weights(committed)
    assert engine.fingerprint() == fingerprint


class Replayed(nccl.NcclGroup):
    """Its broadcasts are the bytes that it was given."""

    def __init__(self, room, sent):
        super().__init__(room)
        self._sent = sent.cuda()

    def _broadcast(self, landings, source_rank):
        for landing in landings:
            landing.copy_(self._sent[: len(landing)])
            self._sent = self._sent[len(landing) :]
        torch.cuda.current_stream().synchronize()

    def close(self):
        pass


@pytest.mark.parametrize("fits", [True, False])
def test_a_bucket_of_unaligned_tensors_is_unpacked_where_it_fits(engine, update, fits, monkeypatch):
    _, tensors, fingerprint = update
    if not torch.distributed.is_nccl_available():  # A simulated GPU has no streams.
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    sent = {"odd": torch.ones(3, dtype=torch.uint8), **tensors}
    group = Replayed(room_of(engine, fits), as_bytes(sent))
    received = group.receive_tensors(layout.concatenated(specs_of(sent), limit=20_000))
    assert on_gpu(received) == {fits} and received.pop("odd").tolist() == [1, 1, 1]
    engine.update_weights(received)
    assert engine.fingerprint() == fingerprint


@needs_nccl
@pytest.mark.parametrize("kind", ["sglang", "vllm"])
def test_an_update_over_nccl_stays_on_the_gpu_and_a_late_one_names_our_version(engine, update, kind):
    folder, tensors, fingerprint = update
    command = [sys.executable, "-m", "tests.cuda.nccl_trainer", kind, f"{folder}/model.safetensors"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    receiver, bucket = Receiver(GpuRoom.of(engine.model)), Bucket(tensors=specs_of(tensors), group="g")
    with patch.dict(os.environ, ON_LOOPBACK):
        environment = os.environ | {"NCCL_HOSTID": "trainer"}
        trainer = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **pipes)
        try:
            port = int(trainer.stdout.readline())
            where = {"host": "127.0.0.1", "port": port, "rank": 1, "world_size": 2, "timeout": 15}
            receiver.join(Rendezvous(name="g", backend="nccl", stateless=kind == "vllm", **where))
            received = receiver.receive(bucket)
            assert on_gpu(received) == {True}
            engine.update_weights(received)
            assert engine.fingerprint() == fingerprint

            with pytest.raises(ModelError, match=r"old weights stay.*This server has NCCL 2\.\d+\.\d+"):
                receiver.receive(bucket)  # The trainer sends nothing more.
            assert receiver.groups == []
            assert len(engine.generate([[5, 6]], seeded(max_tokens=2))[0].token_ids) == 2
        finally:
            trainer.kill()
            trainer.wait()
            receiver.close()
