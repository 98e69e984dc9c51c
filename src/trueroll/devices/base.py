"""What the engine asks of a device."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trueroll.core import ModelError
from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.draws import DrawBatch, Drawing
from trueroll.devices.edits import Array
from trueroll.devices.sampler import Sampler
from trueroll.host.model_files import ModelFiles
from trueroll.host.resources import Room, available_memory
from trueroll.models import Adapters, Checkpoint, ModelConfig, NamedTensors
from trueroll.models.adapter import Adapter
from trueroll.models.base import BaseWeights
from trueroll.models.fingerprint import image_fingerprint
from trueroll.models.views import View

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
# A forward pass's last hidden states, as the device's own array with a row per output. Only it looks inside.
Outputs = Any
# The KV of full-attention layers, the KV of layers with a sliding window, and linear-attention states.
Store = Literal["pages", "window_pages", "slots"]
FEATURE_CACHE_BYTES = 256 * 2**20  # Of the device's memory, for what its tower has made of recent images.


class Batch(NamedTuple):
    """One step's input. Attention reads the shared leading pages of adjacent sequences once."""

    token_ids: Ints  # Every sequence's, end to end.
    starts: Ints  # Per sequence: the position of its first token here,
    counts: Ints  # how many it feeds,
    outputs: Ints  # how many of the last of those need logits,
    pages: Ints  # and its page table, as a row. Padding is ignored.
    # The same for the layers with a sliding window; without it, they use the numbers in `pages`. An entry
    # that lies wholly behind the window of the sequence's first token here may name any page: it is masked.
    window_pages: Ints | None = None
    # Per sequence: its state slot, which linear-attention layers read and then overwrite. A sequence that
    # starts at position 0 starts from zeros, whatever its slot holds.
    slots: Ints | None = None
    # If given, the device writes the chosen experts to it: [tokens, layers with experts, k].
    routing: Ints | None = None
    # M-RoPE's time, row and column for each token: [tokens, 3]. They only turn queries and keys; a token's
    # place in the pages is still its index. Without them, that index is its position on every axis.
    positions: Ints | None = None
    feature_rows: Ints | None = (
        None  # The tokens that stand for a part of an image, as indices of `token_ids`,
    )
    features: Outputs | None = None  # and the row of `Device.encode` for each.


def with_drawn_ids(xp: Any, token_ids: Array, drawn_ids: Array) -> Array:
    """See `Device.forward`."""
    return xp.where(token_ids < 0, drawn_ids[token_ids.clip(max=-1)], token_ids)


class Cache(Protocol):
    """What layers keep of earlier tokens, in three stores that are numbered apart. It outlasts updates."""

    def copy(self, store: Store, source: int, target: int) -> None:
        """Copy a page or a slot, in every layer that uses the store."""


class Device(ABC):
    name = "cpu"  # As `--device` gives it.
    sampler: Sampler
    default_batched_tokens = 1024
    commits_kv_on_use = True  # A page costs memory only once it is written.
    runs_ahead = (
        False  # Its calls return before their work is done, so a step can start before the last has ended.
    )
    torch_device: Any = "cpu"  # Where its logits are, for those who use torch.

    @property
    def runs_towers(self) -> bool:
        """A device that does overrides `load_tower` and `encode`. Any other runs only the text of a model."""
        return type(self).load_tower is not Device.load_tower

    @abstractmethod
    def load(
        self, config: ModelConfig, arithmetic: Arithmetic, base: BaseWeights, adapter: Adapter
    ) -> "Model":
        """Pack the base, with the adapter merged. Weights that are not finite are refused."""

    def load_tower(
        self, config: ModelConfig, arithmetic: Arithmetic, base: BaseWeights, adapter: Adapter
    ) -> "Tower":
        """As `load`, for the config's tower."""
        raise NotImplementedError(f"{self.name} runs no towers")

    def encode(self, model: "Model", view: View) -> Outputs:
        """The features of the view's tokens, [tokens, feature_width], in a new array."""
        raise NotImplementedError(f"{self.name} runs no towers")

    def kv_room(self, model: "Model", batched_tokens: int) -> Room:
        """The most that a KV cache may take, beside steps of this many tokens."""
        return available_memory()

    @abstractmethod
    def new_cache(self, model: "Model", pages: int, window_pages: int, slots: int) -> Cache:
        """A store that no layer uses takes no memory."""

    def return_memory(self) -> None:  # noqa: B027 (the host's goes back by itself)
        """Let others have the memory of the caches that were dropped."""

    def move_weights(self, model: "Model", *, to_host: bool) -> None:  # noqa: B027 (a CPU's are there)
        """For a sleep, and back. In place, since models share matrices. No cache may exist meanwhile."""

    def keep_graphs(self, cache: Cache, successors: dict["Model", "Model"]) -> None:  # noqa: B027 (a CPU has none)
        """Before an update's swap: let what was recorded for each old model serve its successor."""

    @abstractmethod
    def forward(self, model: "Model", cache: Cache, batch: Batch, drawn_ids: Array | None = None) -> Outputs:
        """Stores the batch's KV and states.

        Each layer stores all of its KV before it attends, so a sequence may read pages that another
        sequence of the batch writes. A negative token id is an index into `drawn_ids`, from their end: tokens
        that the device has drawn, and the host has yet to read.
        """

    @abstractmethod
    def logits(self, model: "Model", outputs: Outputs, out: Array | None = None) -> Array: ...

    def draw(self, model: "Model", outputs: Outputs, batch: DrawBatch) -> Drawing:
        """Logits are computed only for the rows that the batch names, and stay on the device."""
        distinct, row_of_draw = batch.settings["row"], np.arange(len(batch.settings))
        if (distinct[1:] <= distinct[:-1]).any():  # Forks share a row.
            distinct, row_of_draw = np.unique(distinct, return_inverse=True)
        out = self.sampler.buffer("logits", len(distinct), model.config.vocab_size)
        if distinct[-1] - distinct[0] + 1 == len(distinct):  # As in decode: there is nothing to gather.
            logits = self.logits(model, outputs[distinct[0] : distinct[-1] + 1], out)
        else:
            logits = self.logits(model, outputs[self.sampler.upload(distinct)], out)
        return self.sampler.start(logits, row_of_draw, batch)

    def keep(self, outputs: Outputs, row: int) -> Outputs:
        """A copy of one row, to draw from in a later step."""
        return self.join([outputs[row : row + 1]])

    def join(self, parts: list[Outputs]) -> Outputs:
        return self.sampler.xp.concat(parts)


@dataclass(frozen=True, kw_only=True, eq=False)
class Tower:
    """One version of a vision tower's weights, on a device."""

    fingerprint: str
    packed: Any = field(repr=False)  # Only its device looks inside.
    base: BaseWeights = field(repr=False)  # Older than its model's, if an update has left the tower out.


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """One version of the weights, on a device. An update builds another, so a failed one harms nothing."""

    config: ModelConfig
    arithmetic: Arithmetic
    device: Device
    fingerprint: str  # Of the decoder, which is all that text goes through.
    page_size: int  # Tokens per KV page.
    kv_bytes_per_token: int  # In the full-attention layers; 0 without any.
    window_bytes_per_token: int = 0  # In the layers with a sliding window.
    state_bytes: int = 0  # Of one slot.
    packed: Any = field(repr=False)  # Only its device looks inside.
    base: BaseWeights | None = field(repr=False)
    # A trainer's `named_parameters()` leaves these weights out, so an update from memory falls back on them.
    buffers: NamedTensors = field(repr=False)
    tower: Tower | None = None  # Without one, it takes no images.

    @property
    def dtype(self) -> str:
        return self.arithmetic.dtype

    @property
    def image_fingerprint(self) -> str | None:
        """Of the decoder and the tower. A sample whose prompt has images carries this one."""
        return image_fingerprint(self.fingerprint, self.tower.fingerprint) if self.tower else None

    @staticmethod
    def load(model: str | Path, arithmetic: Arithmetic, device: Device) -> "Model":
        """`model` may be a PEFT adapter, which is merged into the base that it names."""
        config = ModelConfig.load(model)
        return Model.pack(device, config, arithmetic, *_open(ModelFiles(model), config))

    @staticmethod
    def pack(
        device: Device,
        config: ModelConfig,
        arithmetic: Arithmetic,
        base: BaseWeights,
        adapter: Adapter,
        kept: Tower | None = None,
    ) -> "Model":
        """The decoder, and any tower. `kept` is the tower to go on with if the base has none."""
        model, tower = device.load(config, arithmetic, base, adapter), kept
        if config.tower and device.runs_towers and base.checkpoint().has_tower:
            tower = device.load_tower(config, arithmetic, base.of_tower, adapter)
        elif kept and adapter.part(tower=True):
            tower = device.load_tower(config, arithmetic, kept.base, adapter)
        return replace(model, tower=tower)

    def with_weights(self, source: str | Path | NamedTensors, adapters: Adapters | None = None) -> "Model":
        """The same architecture with a folder's weights, or with named arrays or torch tensors.

        If they have none of the tower's tensors, it keeps its tower.
        """
        if isinstance(source, str | os.PathLike):
            files = ModelFiles(source)
            if config := files.of_base().read_json("config.json"):
                self.config.check_same(ModelConfig.from_dict(config, name=files.name), files.name)
            base, adapter = _open(files, self.config)
        else:
            checkpoint = Checkpoint.from_memory(self.buffers).with_tensors(source)
            base, adapter = BaseWeights(checkpoint), Adapter()
        if adapters and adapter:
            raise ModelError(f"{source} is an adapter already. Leave out `adapters`, or give its base.")
        adapter = Adapter(adapters) if adapters else adapter
        return Model.pack(self.device, self.config, self.arithmetic, base, adapter, kept=self.tower)

    def with_adapter(self, adapter: Adapter) -> "Model":
        """Its base with this adapter, in place of any that it has. The two share what neither changes."""
        assert self.base
        return Model.pack(self.device, self.config, self.arithmetic, self.base, adapter, kept=self.tower)


def _open(files: ModelFiles, config: ModelConfig) -> tuple[BaseWeights, Adapter]:
    return BaseWeights(files.of_base()), Adapter.load(files, config) if files.is_adapter else Adapter()
