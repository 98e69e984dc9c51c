"""Whether the engine's GPU has room for the tensors of an update, until the update is committed."""

import logging
import math
import sys
from typing import Any, Self

from trueroll.devices import Model
from trueroll.host.resources import megabytes
from trueroll.models.weights import weight_shapes

logger = logging.getLogger(__name__)

_HEADROOM = 0.1  # Of the GPU's memory. Steps go on during an update, and one that runs out stops the engine.


class GpuRoom:
    """Staged tensors may take what the commit does not need for the new packed weights.

    Those that do not fit are staged on the host, which is slower and gives the same bits.
    """

    def __init__(self, gpu: Any, packed_bytes: int) -> None:
        self.gpu, self._packed_bytes = gpu, packed_bytes
        self._has_warned = False

    @classmethod
    def of(cls, model: Model) -> Self | None:
        """None for a model on the host."""
        if str(model.device.torch_device) == "cpu":
            return None
        return cls(model.device.torch_device, 2 * sum(map(math.prod, weight_shapes(model.config).values())))

    def fits(self, size: int) -> bool:
        cuda = sys.modules["torch"].cuda
        free, total = cuda.mem_get_info(self.gpu)
        free += cuda.memory_reserved(self.gpu) - cuda.memory_allocated(self.gpu)  # torch's cache of blocks.
        if size + self._packed_bytes + _HEADROOM * total <= free:
            return True
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The GPU has %s free, too little to hold a weight update beside the new weights, so part of "
                "the update goes through the host. Lower --gpu-memory-utilization to make updates faster.",
                megabytes(free),
            )
        return False

    def copy(self, tensor: Any) -> Any | None:
        """A copy that the engine's stream may read. None if the tensor is elsewhere, or does not fit."""
        if getattr(tensor, "device", None) != self.gpu or not self.fits(tensor.nbytes):
            return None
        cuda = sys.modules["torch"].cuda
        copy = tensor.detach().clone()
        senders, engines = cuda.current_stream(self.gpu), cuda.default_stream(self.gpu)
        if senders != engines:
            engines.wait_stream(senders)
            copy.record_stream(engines)
        return copy
