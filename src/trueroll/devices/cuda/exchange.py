"""Moves new weights to where the old ones lie, so that the graphs which point there need no new recording.

The old weights move the other way. Each tensor keeps its values, so every model that holds one stays whole.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from trueroll.devices.base import Model
from trueroll.devices.cuda.packing import tensors_of

_SCRATCH_BYTES = 2**26


def exchange_places(updates: Iterable[tuple[Model, Model]]) -> None:
    """For each old and new model. It allocates once, so a lack of memory leaves all as it was."""
    pairs = _pairs(updates)
    if not pairs:
        return
    size = min(max(old.nbytes for old, _ in pairs), _SCRATCH_BYTES)
    scratch = torch.empty(size, dtype=torch.uint8, device=pairs[0][0].device)
    for old, new in pairs:
        for ours, theirs in zip(_bytes(old).split(size), _bytes(new).split(size), strict=True):
            kept = scratch[: len(ours)].copy_(ours)
            ours.copy_(theirs)
            theirs.copy_(kept)
        old.data, new.data = new.data, old.data


def _pairs(updates: Iterable[tuple[Model, Model]]) -> list[tuple[Tensor, Tensor]]:
    """A base and its adapters share tensors, and each moves once."""
    pairs, paired = [], set[int]()
    for old_model, new_model in updates:
        for old, new in zip(tensors_of(old_model.packed), tensors_of(new_model.packed), strict=True):
            if old is not new and paired.isdisjoint((id(old), id(new))):
                paired |= {id(old), id(new)}
                pairs.append((old, new))
    return pairs


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
