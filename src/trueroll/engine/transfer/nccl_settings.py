"""NCCL's settings, on which the ranks of a group must agree, and what to tell a user when NCCL fails.

NCCL reads most settings once in a process, when its first group forms.
"""

import os

from trueroll.control.operations import PRIME_RL_GROUP, Rendezvous
from trueroll.host.nvidia import has_gpus_without_nvlink

_MUST_AGREE = ("NCCL_CUMEM_ENABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE")


def agree_with_trainer(where: Rendezvous) -> None:
    """Sets what the engine that this trainer expects would set. A value from the user stays."""
    settings = {}
    if not where.stateless:
        # SGLang sets both. slime and miles set the first in their trainers, to match it.
        settings = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
    elif where.name == PRIME_RL_GROUP and has_gpus_without_nvlink():
        settings = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}  # As both of prime-rl's sides do.
    # vLLM and TRL keep NCCL's defaults. SkyRL does not, but its request to join is the same as theirs.
    for name, value in settings.items():
        os.environ.setdefault(name, value)


def remedy(nccl_version: str, torch_version: str) -> str:
    ours = ", ".join(f"{name}={os.environ.get(name, '(unset)')}" for name in _MUST_AGREE)
    return (
        f"This server has NCCL {nccl_version}, from torch {torch_version}, and all ranks need one version: "
        "if the trainer's differs, install the trainer's torch here. Each rank needs a GPU of its own. "
        f"The server has {ours}: restart it with the trainer's values if they differ (SkyRL sets "
        "NCCL_CUMEM_ENABLE=0). NCCL_DEBUG=INFO makes NCCL say more."
    )
