"""Tells whether weights have changed. torch's version counters miss a write through `.data`."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from trueroll.devices.tensor_kernels import Source

_SUMMED_AT_ONCE = 2**20  # Entries of a weight. torch sums a copy of them, in int64.


@torch.no_grad()
def checksum(sources: Iterable[Source]) -> bytes:
    """Of this rank's shards and their adapters: the sums of each row's bits, and of each column's.

    The sums must not wrap around. Negating or doubling a weight moves all its entries by one power of two.
    """
    digest = hashlib.sha256()
    for source in sources:
        for value in source:
            if not isinstance(value, Tensor):
                digest.update(repr(value).encode())
                continue
            shard = value.to_local() if isinstance(value, DTensor) else value
            integers = torch.int16 if shard.element_size() == 2 else torch.int32
            bits = torch.atleast_2d(shard.detach()).flatten(1).view(integers)
            for rows in bits.split(1 + _SUMMED_AT_ONCE // max(bits.shape[1], 1)):
                wide = rows.long()
                digest.update(torch.cat([wide.sum(0), wide.sum(1)]).cpu().numpy().tobytes())
    return digest.digest()
