"""A weight update that is put together from buckets, while the old weights serve."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core import ModelError
from trueroll.host.resources import require_memory
from trueroll.models import NamedTensors
from trueroll.models.checkpoint import as_array, check_tensor

Arrays = dict[str, NDArray[Any]]


class StagedUpdate(AbstractContextManager["StagedUpdate"]):
    """`add` each bucket, then `commit`. As a context manager it commits unless the block raises."""

    def __init__(self, apply: Callable[[Arrays], None]) -> None:
        self._apply = apply
        self._tensors: Arrays | None = {}

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None and self._tensors is not None:
            self.commit()
        self._tensors = None

    def add(self, tensors: NamedTensors) -> None:
        """Each is copied to the host as it is yielded, so the sender may reuse its buffers."""
        staged = self._open()
        for name, tensor in tensors.items() if hasattr(tensors, "items") else tensors:
            if name in staged:
                raise ModelError(f"The update has {name} already. Send each tensor once.")
            check_tensor(name, tensor)
            array = as_array(tensor)
            require_memory(array.nbytes, "the staged weights")
            staged[name] = np.array(array, order="C")

    def commit(self) -> None:
        """Swap in the whole model. If anything is missing or wrong, the old weights go on serving."""
        tensors = self._open()
        self._tensors = None
        self._apply(tensors)

    def _open(self) -> Arrays:
        if self._tensors is None:
            raise ModelError("This update was committed or discarded. Begin another.")
        return self._tensors
