"""Whole weights from FSDP2's shards.

FSDP2 gathers and reduces in hooks on each module's forward, which the exact policy never calls, and it casts
what it gathers. So the gather is a step of the autograd graph here, and its backward pass is the
reduce-scatter. A weight is gathered when an op reads it, is let go after that op, and is gathered again for
the op's backward pass. The graph has the same ops whatever the batch, so all ranks gather in one order.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial
from torch.utils.weak import WeakTensorKeyDictionary

from trueroll.devices.tensor_kernels import Source


class WholeSources(Mapping[str, Source]):
    """Each lookup gathers that Source's tensors, if they are sharded."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources
        self._shards = WeakTensorKeyDictionary()  # By the whole tensor.

    def __getitem__(self, name: str) -> Source:
        gathered = Source(*map(whole, self._sources[name]))
        for shard, tensor in zip(self._sources[name], gathered, strict=True):
            if isinstance(shard, DTensor):
                self._shards[tensor] = shard
        return gathered

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def keeping_shards(self) -> AbstractContextManager[Any]:
        """Inside, an op that saves a whole weight for its backward pass saves the shard in its place."""
        if not any(isinstance(value, DTensor) for source in self._sources.values() for value in source):
            return nullcontext()
        return saved_tensors_hooks(lambda tensor: self._shards.get(tensor, tensor).detach(), whole)  # type: ignore[no-any-return]


def class_name(model: nn.Module) -> str:
    """`fully_shard` gives a module a new class, which derives from its own."""
    kinds = (kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))
    return next(kinds).__name__


def reshard(model: nn.Module) -> None:
    """The model's own forward pass may leave gathered copies in place, which no optimiser holds."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def on_any_rank(flag: bool, module: nn.Module) -> bool:
    """Whether any rank that holds a shard of this module sets the flag. All of those ranks must call it."""
    shard = next((parameter for parameter in module.parameters() if isinstance(parameter, DTensor)), None)
    if shard is None:
        return flag
    flags = torch.tensor(int(flag), device=shard.device)
    for group in shard.device_mesh.get_all_groups():
        dist.all_reduce(flags, dist.ReduceOp.MAX, group)
    return bool(flags)


def whole(value: Any) -> Any:
    """A sharded tensor gathered, with the mean over ranks as its gradient. Anything else as it is."""
    if not isinstance(value, DTensor):
        return value
    mesh, shard = value.device_mesh, value.view_as(value)
    if shard.requires_grad:
        shard.register_hook(lambda gradient: gradient / mesh.size())
    return shard.full_tensor(grad_placements=[Partial()] * mesh.ndim)
