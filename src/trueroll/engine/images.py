"""Images in the engine: resizing them on other threads, and giving each step its features and positions."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from trueroll.core import BackendError, OverloadedError, Prompt, Request, RequestError, TruerollError
from trueroll.devices import Batch, Model, Outputs
from trueroll.devices.base import FEATURE_CACHE_BYTES, Ints
from trueroll.engine.group import SampleSequence, SequenceGroup
from trueroll.engine.scheduling import Plan
from trueroll.host.model_files import ModelFiles
from trueroll.models.prompt_images import PlacedView, PromptImages
from trueroll.vision import ImageLimits, ImageProcessor, wait_for_images
from trueroll.vision.cache import BoundedCache

_RESIZING_THREADS = 4


class ImageIntake:
    """Decides whether the engine takes images, and prepares a request's. Any thread may call it."""

    def __init__(self, name: str | Path, model: Model, limits: ImageLimits | None) -> None:
        """Without `limits`, a request's images are left to whoever read them, such as a server."""
        self._name, self._spec, self._limits = str(name), model.config.tower, limits
        self._processor = ImageProcessor.load(ModelFiles(name)) if self._spec else None
        self._threads = ThreadPoolExecutor(_RESIZING_THREADS, "trueroll-images")  # They start on first use.

    def placeholder_ids(self, model: Model) -> tuple[int, ...]:
        """Empty if this model takes no images."""
        if not (self._processor and model.tower):
            return ()
        return tuple(token for token in self._processor.placeholder_ids if token < model.config.vocab_size)

    def check(self, model: Model) -> None:
        """Refuse images unless this model takes them."""
        if self.placeholder_ids(model):
            return
        if model.config.tower_refusal:
            raise RequestError(
                f"This engine runs only the text model. {model.config.tower_refusal}", "images"
            )
        if self._processor is None:
            raise RequestError(
                f"The engine takes no images for {self._name!r}. It runs the vision towers of SmolVLM, "
                "Idefics3, Qwen3-VL and Qwen3.5. Send only text, or run the model on vLLM or SGLang and pass "
                "--upstream.",
                "images",
            )
        raise RequestError(
            f"The engine holds no vision tower for {self._name!r}: the checkpoint has none, or the device "
            f"{model.device.name} has no kernels for one. Load the whole model with --device cpu, or "
            "send only text.",
            "images",
        )

    def prepare(self, request: Request) -> PromptImages:
        """This decodes and resizes, so neither the engine thread nor an event loop may call it."""
        assert self._spec and self._processor
        if self._limits:
            sources = [(span.image, f"images[{number}]") for number, span in enumerate(request.images)]
            wait_for_images(sources, self._limits)
        try:
            return PromptImages(self._spec, self._processor, Prompt(request.prompt_ids, request.images))
        except TruerollError:
            raise
        except MemoryError:
            raise _out_of_memory() from None
        except Exception as error:  # Whatever Pillow or transformers may raise must fail only this request.
            raise BackendError(f"An image could not be resized ({type(error).__name__}: {error}).") from error

    def submit(self, request: Request) -> Future[PromptImages]:
        return self._threads.submit(self.prepare, request)


class ImageFeatures:
    """Runs the tower for the tokens that a step feeds. What the prefix cache serves needs no features."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._cache: BoundedCache[Outputs] = BoundedCache(
            FEATURE_CACHE_BYTES, lambda features: features.nbytes
        )

    def add_to(self, batch: Batch, model: Model, plan: Plan[SampleSequence]) -> Batch:
        """The batch with its features and positions. A sequence whose tower pass fails gets an `error`."""
        inputs = ImageInputs(batch)
        for number, sequence in enumerate(plan.sequences):
            if images := sequence.group.images:
                try:
                    inputs.add(number, images, partial(self._features, model, sequence.group))
                except MemoryError:
                    sequence.state.error = _out_of_memory()
                if plan.starts[number] + plan.counts[number] >= images.end:
                    sequence.group.last_features = None
        return inputs.batch(model)

    def _features(self, model: Model, group: SequenceGroup, placed: PlacedView) -> Outputs:
        """The group holds its last view's too, as the cache may drop them before the next chunk."""
        assert model.tower
        # As with KV, the salt keeps one client from timing what another has sent.
        key = (model.tower.fingerprint, group.request.cache_salt, placed.key)
        if group.last_features is None or group.last_features[0] != key:
            group.last_features = key, self._cache.get(key, partial(_encode, model, placed))
        return group.last_features[1]


def last_features(model: Model) -> Callable[[PlacedView], Outputs]:
    """For one prompt that is fed in order, off the engine thread: it keeps only the last view's features."""
    return lru_cache(1)(partial(_encode, model))


def _encode(model: Model, placed: PlacedView) -> Outputs:
    assert model.config.tower
    return model.device.encode(model, placed.view(model.config.tower))


class ImageInputs:
    """Gathers the image fields of a `Batch`, sequence by sequence."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._first_rows = batch.counts.cumsum() - batch.counts
        self._lags = np.zeros(len(batch.counts), np.int32)
        self._positions: dict[int, Ints] = {}  # By first row, for the chunks that begin among images.
        self._rows: list[Ints] = []
        self._features: list[Outputs] = []

    def add(self, number: int, images: PromptImages, features_of: Callable[[PlacedView], Outputs]) -> None:
        start = int(self._batch.starts[number])
        self._lags[number] = images.position_lag
        if start >= images.end:
            return
        end, first_row = start + int(self._batch.counts[number]), int(self._first_rows[number])
        self._positions[first_row] = images.positions(start, end)
        for placed in images.views_within(start, end):
            low, high = placed.tokens.searchsorted([start, end]).tolist()
            self._features.append(features_of(placed)[low:high])
            self._rows.append(placed.tokens[low:high] + (first_row - start))

    def batch(self, model: Model) -> Batch:
        batch, spec = self._batch, model.config.tower
        if self._rows:
            batch = batch._replace(
                feature_rows=np.concatenate(self._rows), features=model.device.join(self._features)
            )
        if spec and spec.decoder_rope_axes and (self._positions or self._lags.any()):
            offsets = (batch.starts - self._lags - self._first_rows).repeat(batch.counts)
            positions = (np.arange(len(offsets)) + offsets).astype(np.int32)[:, None].repeat(3, axis=1)
            for first_row, own in self._positions.items():
                positions[first_row : first_row + len(own)] = own
            batch = batch._replace(positions=positions)
        return batch


def _out_of_memory() -> OverloadedError:
    return OverloadedError(
        "Memory ran out while reading an image. Send a smaller one, or fewer requests at once."
    )
