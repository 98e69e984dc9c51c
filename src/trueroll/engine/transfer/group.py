"""The engine's rank in a trainer's group, over gloo or NCCL."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from trueroll.engine.transfer.layout import Layout
from trueroll.engine.transfer.staging import Arrays


class GroupError(RuntimeError):
    """A failure for which the back end has a remedy of its own."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy


class Group(ABC):
    """Raises RuntimeError when the trainer leaves or is late, and is then good only for `close`."""

    @abstractmethod
    def receive(self, out: NDArray[np.uint8], source_rank: int = 0) -> None:
        """Fill `out`, in host memory, from that rank's next broadcast."""

    def receive_tensors(self, planned: Layout, source_rank: int = 0) -> Arrays:
        """A bucket's tensors, as views of one buffer."""
        buffer = np.empty(planned.size, np.uint8)
        for start, end in planned.broadcasts:
            self.receive(buffer[start:end], source_rank)
        return planned.unpack(buffer)

    @abstractmethod
    def close(self) -> None: ...
