"""The base and its adapters. Each adapter is merged into a model of its own, as the trainer merges it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trueroll.control.labels import adapter_label
from trueroll.core import ModelError, RequestError
from trueroll.core.errors import UnknownAdapterError
from trueroll.core.params import refusal
from trueroll.devices import Model
from trueroll.engine.group import Weights, WeightsLabel
from trueroll.host.model_files import ModelFiles
from trueroll.models.adapter import Adapter

Swap = Callable[[Mapping[Weights, Model]], None]


class _Live(NamedTuple):
    path: str
    adapter: Adapter
    weights: Weights


class ServedWeights:
    """Any thread may read it. One at a time may change it."""

    def __init__(self, model: Model, version: str, paths: Mapping[str, str | Path]) -> None:
        self.base = Weights(model, WeightsLabel.of(version, model))
        self._live: dict[str, _Live] = {}  # Replaced whole, so that a reader never sees it change.
        self._loads: Counter[str] = Counter()
        if not isinstance(paths, Mapping):
            raise refusal("lora_modules", paths, "a mapping from names to folders")
        for name, path in paths.items():
            self.add(name, path)

    @property
    def paths(self) -> dict[str, str]:
        return {name: live.path for name, live in self._live.items()}

    def __iter__(self) -> Iterator[Weights]:
        return iter([self.base, *(live.weights for live in self._live.values())])

    def __getitem__(self, name: str | None) -> Weights:
        if name is None:
            return self.base
        live = self._live
        if not isinstance(name, str) or name not in live:
            raise UnknownAdapterError(name, live)
        return live[name].weights

    def add(self, name: str, path: str | Path, swap: Swap | None = None) -> None:
        """Without `swap`, a name in use is refused."""
        if not isinstance(name, str) or not name:
            raise refusal("lora_name", name, "a name")
        old = self._live.get(name)
        if old and swap is None:
            raise RequestError(
                f"The lora adapter {name!r} has already been loaded. Unload it, or replace it "
                "(load_inplace; from Python, replace=True).",
                "lora_name",
            )
        adapter = Adapter.load(ModelFiles(path), self.base.model.config)
        model = self.base.model.with_adapter(adapter)
        self._loads[name] += 1
        if old and swap:
            weights = old.weights
            weights.loads = self._loads[name]
            swap({weights: model})
        else:
            label = WeightsLabel.of(adapter_label(self.base.label.version, self._loads[name]), model)
            weights = Weights(model, label, self._loads[name])
        self._live = self._live | {name: _Live(str(path), adapter, weights)}

    def remove(self, name: str) -> None:
        if self[name] is self.base:
            raise refusal("lora_name", name, "a name")
        self._live = {key: live for key, live in self._live.items() if key != name}

    def merged_into(self, base: Model) -> dict[Weights, Model]:
        """The new base, and each adapter's model on it. Its sender may then have its tensors back."""
        models = {self.base: base}
        for name, live in self._live.items():
            try:
                models[live.weights] = self._merged(base, live)
            except ModelError as error:
                raise ModelError(f"The adapter {name!r} does not merge into these weights. {error}") from None
        assert base.base
        base.base.drop_tensors()
        return models

    def _merged(self, base: Model, live: _Live) -> Model:
        if base.tower is not self.base.model.tower:
            return base.with_adapter(live.adapter)
        # The update has kept the tower, whose tensors may be gone. The adapter's own is still right.
        return replace(base.with_adapter(live.adapter.part(tower=False)), tower=live.weights.model.tower)
