"""The program of the worker process that is a gloo group's member for the server. See gloo.py."""

import mmap
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from trueroll.engine.transfer.store import open_store

_group: Any = None


def answer(*question: Any) -> None:
    global _group
    try:
        match question:
            case "join", where:
                timeout = timedelta(seconds=where.timeout)
                _group = dist.ProcessGroupGloo(
                    open_store(where, "cpu"), where.rank, where.world_size, timeout
                )
            case "receive", descriptor, shared_bytes, size, source_rank:
                _group.broadcast(_shared_memory(descriptor, shared_bytes)[:size], source_rank).wait()
    except RuntimeError as error:
        raise RuntimeError(str(error)) from None  # The server would import torch to read torch's own error.


@lru_cache(maxsize=1)
def _shared_memory(descriptor: int, size: int) -> torch.Tensor:
    if size == 0:  # Nothing so small can be mapped.
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
