"""The experts that each token went through. They stay with its page, since a cache hit skips the router."""

import numpy as np
from numpy.typing import NDArray

from trueroll.core import Routing
from trueroll.devices import Batch, Model
from trueroll.devices.base import Ints
from trueroll.engine.scheduling import Sequence
from trueroll.models import ModelConfig


def routing_shape(config: ModelConfig) -> tuple[int, int] | None:
    """(layers, k), as vLLM and SGLang report it: a layer without experts has a row of zeros."""
    specs = config.expert_layers.values()
    return next(((config.num_hidden_layers, spec.per_token) for spec in specs), None)


class RoutingPages:
    """On the host, where a page costs memory only once it is written."""

    def __init__(self, model: Model, pages: int) -> None:
        layers = model.config.expert_layers
        spec = next(iter(layers.values()))
        self._layers, self._page_size = list(layers), model.page_size
        dtype = np.uint8 if spec.count <= 256 else np.uint16
        self._ids = np.zeros((pages, model.page_size, model.config.num_hidden_layers, spec.per_token), dtype)

    def new_buffer(self, tokens: int) -> Ints:
        """For `Batch.routing`."""
        return np.empty((tokens, len(self._layers), self._ids.shape[-1]), np.int32)

    def store(self, batch: Batch) -> None:
        assert batch.routing is not None
        owners = np.arange(len(batch.counts)).repeat(batch.counts)
        positions = np.arange(len(owners)) + (batch.starts + batch.counts - batch.counts.cumsum())[owners]
        numbers, places = np.divmod(positions, self._page_size)
        self._ids[batch.pages[owners, numbers][:, None], places[:, None], self._layers] = batch.routing

    def copy_page(self, source: int, target: int) -> None:
        self._ids[target] = self._ids[source]

    def read(self, sequence: Sequence, start: int, end: int) -> bytes:
        size, parts = self._page_size, []
        for edge in range(start - start % size, end, size):
            parts.append(self._ids[sequence.pages[edge // size], max(start - edge, 0) : end - edge].tobytes())
        return b"".join(parts)

    def new_log(self) -> "RoutingLog":
        return RoutingLog(self._ids[0, 0])


class RoutingLog:
    """One sample's, which outlasts its pages."""

    def __init__(self, one_position: NDArray[np.integer]) -> None:
        self._like = one_position
        self._data = bytearray()

    def write(self, start: int, data: bytes) -> None:
        """In place of all from position `start` on, such as the routing of wrong guesses."""
        self._data[start * self._like.nbytes :] = data

    def encode(self, positions: int) -> str:
        ids = np.frombuffer(self._data, self._like.dtype).reshape(-1, *self._like.shape)
        return str(Routing(ids[:positions]).encode("npy"))
