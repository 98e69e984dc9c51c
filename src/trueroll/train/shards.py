"""Whole weights from FSDP2's shards.

FSDP2 gathers and reduces in hooks on each module's forward, which the exact policy never calls. So the
gather is a step of the autograd graph here, and its backward pass is the reduce-scatter. These steps come
first in the graph and so run last, in the same order on every rank, whatever each rank's batch is.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial


def class_name(model: nn.Module) -> str:
    """`fully_shard` gives a module a new class, which derives from its own."""
    kinds = (kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))
    return next(kinds).__name__


def reshard(model: nn.Module) -> None:
    """The model's own forward pass may leave gathered copies in place, which no optimiser holds."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def whole(value: Any) -> Any:
    """A sharded tensor gathered, with the mean over ranks as its gradient. Anything else as it is."""
    if not isinstance(value, DTensor):
        return value
    mesh = value.device_mesh
    gathered: Tensor = value.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    if gathered.requires_grad:
        gathered.register_hook(lambda gradient: gradient / mesh.size())
    return gathered
