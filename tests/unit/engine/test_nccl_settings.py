"""Our NCCL settings are those that each trainer expects, and an NCCL error says what to do."""

import ctypes
import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from trueroll.control.operations import PRIME_RL_GROUP, Rendezvous
from trueroll.core import ModelError
from trueroll.engine.transfer import nccl, nccl_settings
from trueroll.engine.transfer.receiver import Receiver

MISMATCH = "Mismatched NCCL version detected : rank 0 version 23007 rank 1 version 22809"


def group(name="g", stateless=False):
    return Rendezvous(
        name=name, host="127.0.0.1", port=1, rank=1, world_size=2, backend="nccl", stateless=stateless
    )


@pytest.mark.parametrize(
    ("where", "lacks_nvlink", "before", "added"),
    [
        (group(), False, {}, {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}),
        (group(), False, {"NCCL_CUMEM_ENABLE": "1"}, {"NCCL_NVLS_ENABLE": "0"}),
        (group(stateless=True), True, {}, {}),
        (group(PRIME_RL_GROUP, True), False, {}, {}),
        (group(PRIME_RL_GROUP, True), True, {}, {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}),
    ],
)
def test_each_kind_of_group_gets_its_trainers_settings(monkeypatch, where, lacks_nvlink, before, added):
    monkeypatch.setattr(nccl_settings, "has_gpus_without_nvlink", lambda: lacks_nvlink)
    with patch.dict(os.environ, before, clear=True):
        nccl_settings.agree_with_trainer(where)
        assert dict(os.environ) == before | added


def fail_in_the_library(*_):
    nccl._call("ncclCommInitRank")


def fail_in_torch(*_):
    raise RuntimeError(
        f"NCCL error in: NCCLUtils.cpp:94, invalid usage\nncclInvalidUsage\nLast error:\n{MISMATCH}"
    )


@pytest.mark.parametrize("stateless", [True, False])
def test_an_error_has_nccls_own_words_our_version_and_the_remedy(monkeypatch, stateless):
    library = SimpleNamespace(
        ncclGetVersion=lambda out: ctypes.cast(out, ctypes.POINTER(ctypes.c_int)).__setitem__(0, 22809),
        ncclCommInitRank=lambda: 5,
        ncclGetErrorString=lambda _: b"invalid usage",
        ncclGetLastError=lambda _: MISMATCH.encode(),
    )
    monkeypatch.setattr(nccl.torch.cuda, "is_available", lambda: True)
    stand_ins = {
        "_library": lambda: library,
        "open_store": lambda *_: {"broadcast_from/0/0": b""},
        "nccl_id": lambda _: bytes(128),
        "_BareNccl": fail_in_the_library,
        "_TorchNccl": fail_in_torch,
    }
    with patch.multiple(nccl, **stand_ins), patch.dict(os.environ), pytest.raises(ModelError) as refusal:
        Receiver(None).join(group(stateless=stateless))
    for words in (MISMATCH, "invalid usage", "This server has NCCL 2.28.9", "install the trainer's torch"):
        assert words in str(refusal.value)
