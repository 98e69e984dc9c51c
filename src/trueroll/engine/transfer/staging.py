"""A weight update that is put together from buckets, while the old weights serve."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from trueroll.core import ModelError
from trueroll.engine.transfer.gpu_room import GpuRoom
from trueroll.host.resources import require_memory
from trueroll.models import NamedTensors
from trueroll.models.checkpoint import as_array, check_tensor

Arrays = dict[str, Any]  # NumPy arrays, or torch tensors on the engine's GPU.


class StagedUpdate(AbstractContextManager["StagedUpdate"]):
    """`add` each bucket, then `commit`. As a context manager it commits unless the block raises."""

    def __init__(self, apply: Callable[[Arrays], None], room: GpuRoom | None = None) -> None:
        self._apply, self._room = apply, room
        self._tensors: Arrays | None = {}

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None and self._tensors is not None:
            self.commit()
        self._tensors = None

    def add(self, tensors: NamedTensors) -> None:
        """Each is copied as it is yielded, so the sender may reuse its buffers."""
        staged = self._open()
        for name, tensor in tensors.items() if hasattr(tensors, "items") else tensors:
            if name in staged:
                raise ModelError(f"The update has {name} already. Send each tensor once.")
            check_tensor(name, tensor)
            staged[name] = self._copy(tensor)

    def commit(self) -> None:
        """Swap in the whole model. If anything is missing or wrong, the old weights go on serving."""
        tensors = self._open()
        self._tensors = None
        self._apply(tensors)

    def _copy(self, tensor: Any) -> Any:
        if self._room and (on_gpu := self._room.copy(tensor)) is not None:
            return on_gpu
        array = as_array(tensor)
        require_memory(array.nbytes, "the staged weights")
        return np.array(array, order="C")

    def _open(self) -> Arrays:
        if self._tensors is None:
            raise ModelError("This update was committed or discarded. Begin another.")
        return self._tensors
