"""Trainable parameters are held in float32, because 16 bits round an optimiser's small steps away.

transformers loads a model in its checkpoint's dtype, which is usually bfloat16. There, a weight of 0.02 has
neighbours 0.0001 away, so a step of 0.000001 leaves it where it was.
"""

from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from trueroll.core import ModelError


def widen_trainable(model: nn.Module) -> None:
    """No value changes. Each parameter stays the same object, so an optimiser that holds it still does."""
    for _, parameter in _narrow_trainable(model):
        if not isinstance(parameter, DTensor):  # FSDP2 keeps its own references to a shard's storage.
            parameter.data = parameter.data.float()
            parameter.grad = None if parameter.grad is None else parameter.grad.float()


def check_trainable(model: nn.Module) -> None:
    """Refuses parameters that were sharded before `widen_trainable`, or cast or unfrozen after it."""
    for name, parameter in _narrow_trainable(model):
        raise ModelError(
            f"The model trains {name} in {parameter.dtype}, which rounds small optimiser steps away. Load "
            "it with dtype=torch.float32 and do not cast it, or score under torch.no_grad()."
        )


def _narrow_trainable(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype in (torch.bfloat16, torch.float16):
            yield name, parameter
