"""The weights that the command line names, and which of them sampled a span."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from trueroll.audit.scorers import EngineScorer, Scorer, Span, TransformersScorer
from trueroll.chat import Tokenizer
from trueroll.control.labels import base_label
from trueroll.core import ModelError, RequestError
from trueroll.core.arithmetic import DTYPES, INT16
from trueroll.core.params import refusal
from trueroll.host.model_files import ADAPTER_CONFIG, ModelFiles
from trueroll.models import ModelConfig
from trueroll.vision import ImageProcessor

_KEPT_OPEN = 2  # A file may span any number of checkpoints, but neighbouring rows seldom span more.


class Source(NamedTuple):
    model: str
    dtype: str | None
    adapter: str | None = None  # On the model's base.


class Checkpoints:
    """`models` are MODEL or VERSION=MODEL, and `adapters` (name, path). Each is loaded when first needed."""

    def __init__(
        self,
        models: Iterable[str] = (),
        *,
        adapters: Iterable[tuple[str, str]] = (),
        dtype: str | None = None,
        scorer: str = "auto",
        device: str = "cpu",
        threads: int | None = None,
        logits_processors: Sequence[str] = (),
    ) -> None:
        if dtype not in (None, *DTYPES):
            raise refusal("--dtype", dtype, f"one of {', '.join(DTYPES)}")
        self._scorer = scorer
        self._dtype, self._device, self._threads = dtype, device, threads
        self._processors = list(logits_processors)
        self._plain: list[str] = []
        self._named: dict[str, str] = {}
        for given in models:
            version, named, model = given.partition("=")
            if not named or Path(given).is_dir():  # Trainers name folders like "step=100".
                self._plain.append(given)
            elif self._named.setdefault(version, model) != model:
                raise RequestError(f"--model gives two models for the version {version!r}. Keep one.")
        self.models = [*self._plain, *self._named.values()]
        for model in self.models:
            ModelFiles(model).of_base().require("config.json")
        self._adapters = list(adapters)
        if self._adapters and not self.models:
            raise RequestError("--lora-modules needs the base that the adapters ran on. Add --model.")
        for _, adapter in self._adapters:
            ModelFiles(adapter).require(ADAPTER_CONFIG)
        self._open: dict[Source, Scorer] = {}
        self._fingerprints: dict[Source, tuple[str | None, str | None]] = {}  # For text, and with images.
        self._image_processors: dict[str, ImageProcessor | None] = {}
        # The file's first weights, by adapter and base.
        self._first_versions: dict[object, str] = {}
        self._first_prints: dict[object, str | None] = {}  # Also by whether the turn has images.

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        model = next(filter(_has_tokenizer, self.models), None)
        return Tokenizer.load(model) if model else None

    def image_processor(self, model: str) -> ImageProcessor | None:
        if model not in self._image_processors:
            self._image_processors[model] = ImageProcessor.load(ModelFiles(model))
        return self._image_processors[model]

    def find(self, span: Span) -> Source | None:
        """None if the span's weights were not given."""
        name, (version, _, _, fingerprint) = span.turn.lora_name, span.weights
        dtype = span.turn.dtype if span.turn.from_engine and span.turn.dtype in DTYPES else self._dtype
        if span.version in self._named:
            return Source(self._named[span.version], dtype)
        candidates = whole = [Source(model, dtype) for model in self._plain]
        base_version = version if name is None else base_label(version)
        if name is not None:  # Only a fingerprint can show that a whole model has this adapter merged in.
            bases = [self._named[base_version]] if base_version in self._named else self._plain
            paths = [path for given, path in self._adapters if given == name]
            candidates = [Source(base, dtype, path) for path in paths for base in bases]
        key = (name, base_version if base_version in self._named else None)
        is_first = version == self._first_versions.setdefault(key, version)
        if is_first:
            first_print = self._first_prints.setdefault((key, bool(span.turn.images)), fingerprint)
            is_first = fingerprint in (None, first_print)
        for source in dict.fromkeys(candidates + whole) if fingerprint else ():
            if source not in self._fingerprints:
                self.open(source)
            if fingerprint in self._fingerprints[source]:
                return source
        # Failing that, a single candidate stands for the first weights in the file, and for no others.
        return candidates[0] if len(candidates) == 1 and is_first else None

    def open(self, key: Source) -> Scorer:
        """Valid until the next call."""
        if (scorer := self._open.pop(key, None)) is None:
            if len(self._open) == _KEPT_OPEN:
                self._open.pop(next(iter(self._open))).close()
            scorer = self._load(*key)
            self._fingerprints[key] = scorer.fingerprint, scorer.image_fingerprint
        self._open[key] = scorer
        return scorer

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _load(self, model: str, dtype: str | None, adapter: str | None) -> Scorer:
        device_runs = dtype == INT16.dtype or not self._device.startswith("cuda")
        if self._scorer == "engine" or (
            self._scorer == "auto" and device_runs and _engine_runs(model, dtype)
        ):
            return EngineScorer(
                model,
                adapter,
                device=self._device,
                dtype=dtype,
                gpu_memory_utilization=0.9 / min(len(self.models) + len(self._adapters), _KEPT_OPEN),
                threads=self._threads,
                logits_processors=self._processors,
                skip_tokenizer_init=not _has_tokenizer(model),
            )
        if self._processors:
            raise RequestError(
                f"Only the engine replays --logits-processors, and it does not score {model!r}."
            )
        if self._dtype == INT16.dtype:
            raise refusal("--dtype", self._dtype, f"bfloat16 or float32, since transformers scores {model!r}")
        return TransformersScorer(model, self._dtype, self._device, self._threads, adapter)


def _has_tokenizer(model: str) -> bool:
    return ModelFiles(model).of_tokenizer().find("tokenizer.json") is not None


def _engine_runs(model: str, dtype: str | None) -> bool:
    ModelFiles(model).of_base().read_json("config.json", required=True)
    try:
        ModelConfig.load(model).arithmetic(dtype)
    except (ModelError, RequestError):
        return False
    return True
