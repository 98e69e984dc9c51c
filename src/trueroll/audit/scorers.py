"""Recomputing a span of sampled tokens: with our engine, or with transformers where it cannot run a model."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trueroll.audit.settings import FILTERS_OFF
from trueroll.audit.structure import Problem
from trueroll.core import (
    BackendError,
    Mask,
    ModelError,
    OverloadedError,
    Prompt,
    Request,
    RequestError,
    Sample,
    SamplingParams,
    WeightSpan,
)
from trueroll.core.arithmetic import ARITHMETICS
from trueroll.core.errors import needs_extra
from trueroll.core.request import check_vocabulary
from trueroll.devices.cpu import Kernels
from trueroll.engine import Engine
from trueroll.host.model_files import ADAPTER_CONFIG, ModelFiles
from trueroll.models import ModelConfig
from trueroll.models.checkpoint import check_no_adapter_beside
from trueroll.models.expert_lora import config_transposes, version_transposes
from trueroll.rollouts import Turn
from trueroll.sampling import score_logits
from trueroll.vision import ImageProcessor

Logits = NDArray[np.float32]
# The ways in which a model's files could make transformers run code: modules, pickles and the Hub's kernels.
_NO_CODE = {
    "trust_remote_code": False,
    "use_safetensors": True,
    "attn_implementation": None,
    "experts_implementation": None,
}


@dataclass(frozen=True)
class Span:
    """Tokens of one turn that one set of weights sampled."""

    line: int
    place: int  # Of the turn in its row.
    turn: Turn
    params: SamplingParams
    weights: WeightSpan

    @property
    def exact(self) -> bool:
        """Whether the row promises the very bits that this release computes."""
        turn = self.turn
        known = (turn.dtype, turn.arithmetic) in ARITHMETICS
        return turn.from_engine and known and not self.stale and turn.params is not None

    @property
    def stale(self) -> bool:
        """Whether its tokens attended to KV of other weights."""
        return self.turn.stale_kv_start is not None and self.weights.start >= self.turn.stale_kv_start

    @property
    def resized_elsewhere(self) -> bool:
        """Whether it has an image whose pixels were not recorded."""
        return any(span.pixels_digest is None for span in self.turn.images)

    @property
    def version(self) -> str:
        """The name by which `--model VERSION=MODEL` gives its weights."""
        adapter = self.turn.lora_name
        return self.weights.version if adapter is None else f"{adapter}@{self.weights.version}"

    @property
    def token_ids(self) -> list[int]:
        return list(self.turn.token_ids[self.weights.start : self.weights.end])

    @property
    def recorded(self) -> NDArray[np.float64]:
        return np.array(self.turn.logprobs[self.weights.start : self.weights.end], np.float64)

    @property
    def request(self) -> Request:
        prompt = self.turn.prompt_token_ids
        return Request(
            [*prompt, *self.turn.token_ids[: self.weights.start]],
            self.params,
            sample_index=self.turn.sample_index,
            output_start=self.turn.output_start or len(prompt) or None,
            images=self.turn.images,
        )

    @property
    def prompt(self) -> Prompt | Sequence[int]:
        ids = self.request.prompt_ids
        return Prompt(ids, self.turn.images) if self.turn.images else ids

    @property
    def given_mask(self) -> Mask | None:
        """Another server's mask. Its rounding moves the filters' edges, so its mask is used, not checked."""
        processed = self.params.logprobs_mode == "processed_logprobs"
        return self.turn.mask if processed and not self.exact else None

    def part(self, start: int, end: int) -> Self:
        first = self.weights.start
        weights = self.weights._replace(start=first + start, end=min(first + end, self.weights.end))
        return replace(self, weights=weights)

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, params=replace(self.params, **changes))

    def gaps(self, scored: Sample) -> NDArray[np.float64]:
        """In float64, so that 0 means the very number that the file holds."""
        with np.errstate(invalid="ignore"):
            return np.array(scored.logprobs, np.float64) - self.recorded

    def problem(self, kind: str, detail: str, token: int | None = None) -> Problem:
        return Problem(kind, detail, self.line, self.place, token)


class Scorer(ABC):
    name: str
    kernels: Kernels
    eos_token_ids: tuple[int, ...]
    fingerprint: str | None = None
    image_fingerprint: str | None = None  # That of turns with images, which covers the vision tower too.
    logits_processors: tuple[str, ...] = ()

    @abstractmethod
    def logits(self, span: Span) -> Iterator[Logits]:
        """The model's own logits, one row for each of the span's tokens, in chunks."""

    def close(self) -> None:  # noqa: B027 (optional: a scorer may hold no threads)
        """Release threads."""

    def score(self, spans: Sequence[Span]) -> list[Sample | Problem]:
        """For each span its scores, or why it has none."""
        try:
            return [*self._score_all(spans)]
        except (RequestError, BackendError) as error:
            if len(spans) > 1:
                return [self.score([span])[0] for span in spans]
            if isinstance(error, OverloadedError) or self.has_stopped():  # The row is not at fault.
                raise
            return [spans[0].problem("unscorable", str(error))]

    def has_stopped(self) -> bool:
        return False

    def _score_all(self, spans: Sequence[Span]) -> list[Sample]:
        return [self.replay(span, self.logits(span)) for span in spans]

    def replay(self, span: Span, chunks: Iterable[Logits]) -> Sample:
        """The span's scores under its settings, from these logits."""
        if (mask := span.given_mask) is not None:
            chunks = _within(mask, span.weights.start, chunks)
            span = span.with_settings(grammar=None, **FILTERS_OFF)
        elif span.params.grammar is not None:
            raise RequestError("Only the engine can replay a grammar whose masks were not recorded.")
        span = span.with_settings(seed=None, return_sampling_mask=False)
        return score_logits(self.kernels, chunks, span.request, span.token_ids, self.eos_token_ids)


def _within(mask: Mask, position: int, chunks: Iterable[Logits]) -> Iterator[Logits]:
    for logits in chunks:
        kept = np.full_like(logits, -np.inf)
        for row in range(len(logits)):
            ids = mask.row(position + row)
            check_vocabulary("sampling_mask", int(ids.max(initial=0)), logits.shape[1])
            kept[row, ids] = logits[row, ids]
        position += len(logits)
        yield kept


class EngineScorer(Scorer):
    def __init__(self, model: str, adapter: str | None = None, **flags: Any) -> None:
        self._routes = bool(ModelConfig.load(model).expert_layers)
        adapters = {adapter: adapter} if adapter else None
        self._engine = Engine(
            model, lora_modules=adapters, enable_return_routed_experts=self._routes, **flags
        )
        self._adapter = adapter
        info = self._engine.info
        self.name = f"the engine in {info.dtype}"
        self.kernels = self._engine.kernels
        self.eos_token_ids = info.eos_token_ids
        self.fingerprint = self._engine.fingerprint(adapter)
        if info.image_fingerprint is not None:
            self.image_fingerprint = self._engine.fingerprint(adapter, images=True)
        self.logits_processors = info.logits_processors

    def close(self) -> None:
        self._engine.close()

    def has_stopped(self) -> bool:
        return self._engine.failure() is not None

    def logits(self, span: Span) -> Iterator[Logits]:
        return self._engine.logits(span.prompt, span.token_ids, lora_name=self._adapter)

    def _score_all(self, spans: Sequence[Span]) -> list[Sample]:
        whole = [(self._request(span), span.token_ids) for span in spans if span.given_mask is None]
        # A turn that was sampled with a ban on placeholders has it among its settings.
        scored = iter(self._engine.score_batch(whole, ban_placeholders=False) if whole else ())
        return [next(scored) if span.given_mask is None else self._within_given_mask(span) for span in spans]

    def _within_given_mask(self, span: Span) -> Sample:
        scored = self.replay(span, self.logits(span))
        if not self._routes or span.turn.routed_experts is None:
            return scored
        routed = self._engine.score(span.prompt, span.token_ids, lora_name=self._adapter)
        return replace(scored, routed_experts=routed.routed_experts)

    def _request(self, span: Span) -> Request:
        # Without the processors the bits differ, and the diagnosis asks for them.
        extra_args = span.params.extra_args if self.logits_processors else None
        checks_mask = span.exact and (span.params.return_sampling_mask or span.turn.mask is not None)
        replayed = span.with_settings(stop=(), extra_args=extra_args, return_sampling_mask=checks_mask)
        return replace(replayed.request, lora_name=self._adapter)


class TransformersScorer(Scorer):
    _WINDOW = 512  # Rows of logits in memory at once.

    def __init__(
        self, model: str, dtype: str | None, device: str, threads: int | None, adapter: str | None = None
    ) -> None:
        with needs_extra(f"Scoring {model!r} with transformers", "train"):
            import torch
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        from transformers.utils import logging

        logging.disable_progress_bar()
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = dtype or ("float32" if device == "cpu" else "bfloat16")
        if threads:
            torch.set_num_threads(threads)
        files = ModelFiles(model)
        check_no_adapter_beside(files.of_base())
        self._load = cache(
            partial(_load, model, adapter or (model if files.is_adapter else None), dtype, device)
        )
        self._processor = ImageProcessor.load(files)
        has_text_model = (
            files.of_base().read_json("config.json").get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        )
        self._model = self._load(with_tower=self._processor is not None and not has_text_model)
        eos = self._model.generation_config.eos_token_id
        self.name = f"transformers in {dtype} on {device}"
        self.kernels = Kernels(threads=threads)
        self.eos_token_ids = tuple(eos) if isinstance(eos, list) else () if eos is None else (eos,)

    def logits(self, span: Span) -> Iterator[Logits]:
        import torch

        request, model = span.request, self._load(with_tower=True) if span.turn.images else self._model
        ids = [*request.prompt_ids, *span.token_ids]
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or len(ids)
        replace(request, prompt_ids=ids).check_fits(model.get_input_embeddings().num_embeddings, limit + 1)
        can_cut = "logits_to_keep" in inspect.signature(model.forward).parameters
        for start in range(len(request.prompt_ids), len(ids), self._WINDOW):
            rows = min(self._WINDOW, len(ids) - start)
            fed = Prompt(ids[: start + rows - 1], request.images)
            arrays = {"input_ids": np.array([fed.token_ids])}
            arrays |= self._processor.model_inputs([fed]) if self._processor else {}
            inputs = {name: torch.from_numpy(array).to(model.device) for name, array in arrays.items()}
            with torch.inference_mode():
                logits = model(
                    **inputs, use_cache=False, **({"logits_to_keep": rows} if can_cut else {})
                ).logits
            yield np.ascontiguousarray(logits[0, -rows:].float().cpu().numpy())


def _load(model: str, adapter: str | None, dtype: str, device: str, with_tower: bool) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    auto_class: Any = AutoModelForImageTextToText if with_tower else AutoModelForCausalLM
    base = ModelFiles(model).of_base().name
    try:
        loaded, found = auto_class.from_pretrained(base, dtype=dtype, output_loading_info=True, **_NO_CODE)
        loaded = loaded.to(device).eval()
    except Exception as error:  # transformers and torch raise many kinds, AssertionError among them.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"transformers cannot run {model!r} on {device}: {reason}") from None
    if missing := sorted(found["missing_keys"]):  # transformers would fill them at random.
        raise ModelError(f"The checkpoint {model!r} lacks the tensor {missing[0]}. Save it again.")
    return _with_adapter(loaded, adapter) if adapter else loaded


def _with_adapter(model: Any, adapter: str) -> Any:
    try:
        import peft
    except ImportError:
        raise ModelError(f"Scoring {adapter!r} with transformers needs PEFT: pip install peft") from None

    files = ModelFiles(adapter)
    folder = files.require("adapter_model.safetensors").parent  # Without it, PEFT loads a pickle.
    settings = files.read_json(ADAPTER_CONFIG, required=True)
    if settings.get("megatron_config"):
        raise ModelError(f"The adapter {adapter!r} sets megatron_config, which names code to run. Remove it.")
    try:
        adapted = peft.PeftModel.from_pretrained(model, str(folder)).eval()
    except Exception as error:  # PEFT and torch raise many kinds.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"PEFT cannot load the adapter {adapter!r}: {reason}") from None
    # PEFT reads LoRA on experts in its own layout. Unless they are square, the other layout fails to load.
    shapes = [module.get_param().shape for module in adapted.modules() if hasattr(module, "get_param")]
    are_square = {shape[1] == shape[2] for shape in shapes if len(shape) == 3}
    if are_square == {True} and config_transposes(settings) != version_transposes(peft.__version__):
        raise ModelError(
            f"PEFT {peft.__version__} may read the experts' LoRA in {adapter!r} transposed, since its "
            f"peft_version is {settings.get('peft_version')!r:.80}. Install the PEFT that trained it."
        )
    return adapted
