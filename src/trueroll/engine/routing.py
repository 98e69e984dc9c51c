"""The experts that each token went through. They stay with its page, since a cache hit skips the router."""

import numpy as np

from trueroll.core import Routing
from trueroll.devices import Batch, Cache, Model, Outputs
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

    def forward(self, model: Model, cache: Cache, batch: Batch) -> Outputs:
        """`Device.forward`, which also keeps the experts that the batch's tokens chose."""
        chosen = np.empty((len(batch.token_ids), len(self._layers), self._ids.shape[-1]), np.int32)
        outputs = model.device.forward(model, cache, batch._replace(routing=chosen))
        owners = np.arange(len(batch.counts)).repeat(batch.counts)
        positions = np.arange(len(owners)) + (batch.starts + batch.counts - batch.counts.cumsum())[owners]
        numbers, places = np.divmod(positions, self._page_size)
        self._ids[batch.pages[owners, numbers][:, None], places[:, None], self._layers] = chosen
        return outputs

    def copy_page(self, source: int, target: int) -> None:
        self._ids[target] = self._ids[source]

    def update_log(self, log: bytearray, sequence: Sequence, start: int, end: int) -> None:
        """A sample's log outlasts its pages. From `start` on it is replaced, as it may hold wrong guesses."""
        size = self._page_size
        del log[start * self._ids[0, 0].nbytes :]
        for edge in range(start - start % size, end, size):
            log += self._ids[sequence.pages[edge // size], max(start - edge, 0) : end - edge].tobytes()

    def encode(self, log: bytearray, positions: int) -> str:
        ids = np.frombuffer(log, self._ids.dtype).reshape(-1, *self._ids.shape[2:])
        return str(Routing(ids[:positions]).encode("npy"))
