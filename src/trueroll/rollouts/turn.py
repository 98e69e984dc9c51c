"""One model call, and its two JSON halves: token fields for the output item, and the entry for a replay."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, WrapValidator

from trueroll.core import (
    BackendInfo,
    DataError,
    FinishReason,
    ImageSpan,
    LogprobsMode,
    Mask,
    Routing,
    Sample,
    SamplingParams,
    WeightSpan,
)
from trueroll.core.items import JSON_TYPES, TOKEN_FIELDS, Json, to_flat_tools, to_items
from trueroll.core.messages import Message
from trueroll.core.token_ids import TokenIds
from trueroll.rollouts.arrays import id_array
from trueroll.rollouts.images import check_spans
from trueroll.rollouts.masks import mask_from_json, mask_to_json

# These fields of SamplingParams are recorded under keys of their own, or have no effect on what was drawn.
_NOT_SETTINGS = (
    "n",
    "seed",
    "logprobs_mode",
    "logprobs",
    "prompt_logprobs",
    "prompt_logprobs_start",
    "logprob_token_ids",
    "return_mask_logprobs",
)


@dataclass(frozen=True, kw_only=True)
class Turn:
    """What a file does not say is None: a row that NeMo Gym wrote has the tokens and the items only."""

    # A tuple and two lists, or memoryviews of arrays, as where a reader was given `arrays=True`.
    prompt_token_ids: Sequence[int]
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    images: tuple[ImageSpan, ...] = ()  # All those of the prompt.
    mask: Mask | None = None
    routed_experts: Any = None  # In the upstream's own encoding. `routing` decodes it.
    routing_shape: tuple[int, int] | None = None  # As in Sample.

    # As Responses items: what came since the parent's reply (without a parent, all), and this reply.
    context: Sequence[Json] = ()
    items: Sequence[Json] = ()
    tools: Sequence[Json] = ()

    # The turn's place in the episode. A parent's id is lower than its child's.
    id: int = 0
    parent: int | None = None  # The turn whose reply this conversation goes on from.
    fork: str | None = None  # Why this turn starts a new branch.
    warnings: Sequence[str] = ()
    reward: float | None = None  # The turn's own reward, beside the episode's.

    # For a replay.
    params: SamplingParams | None = None  # With the turn's `seed` and `logprobs_mode`, and n = 1.
    sample_index: int = 0
    output_start: int | None = None  # As in Request, for a sample that was resumed.
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    weight_versions: Sequence[WeightSpan] = ()
    lora_name: str | None = None  # The adapter on top of those weights.
    stale_kv_start: int | None = None  # As in Sample.
    bit_exact: bool = False  # Whether a replay must give every token's very bits.
    dtype: str | None = None
    logits_processors: Sequence[str] = ()  # For information: a file never names code to run.
    model: str | None = None
    backend: str | None = None
    arithmetic: int | None = None

    def __post_init__(self) -> None:
        for name, values in (("logprobs", self.logprobs), ("sampling masks", self.mask)):
            if values is not None and len(values) != len(self.token_ids):
                raise DataError(f"a turn has {len(self.token_ids)} token ids but {len(values)} {name}")
        if self.stale_kv_start is not None and not 0 <= self.stale_kv_start <= len(self.token_ids):
            raise DataError(f"stale_kv_start is {self.stale_kv_start}, outside the turn's output")
        if self.images:
            check_spans(self.images, len(self.prompt_token_ids))

    @classmethod
    def of(
        cls,
        sample: Sample,
        params: SamplingParams,
        info: BackendInfo,
        *,
        reply: Mapping[str, Any] | None = None,
        context: Sequence[Message | Mapping[str, Any]] = (),
        tools: Sequence[Mapping[str, Any]] | None = None,
        **place: Any,
    ) -> Self:
        """A finished sample as a turn, with the logprobs of the distribution drawn from where they are known.

        `reply` and `context` are chat messages; without a `reply`, the sample's text is the reply.
        `place` takes id, parent, fork, warnings and output_start.
        """
        prompt, drawn = sample.prompt_token_ids, sample.drawn_logprobs
        if sample.prompt_images:
            params = params.banning(info.placeholder_ids)  # As the backend did.
        kept: Json = {name: getattr(_NEUTRAL, name) for name in _NOT_SETTINGS} | {
            "seed": params.seed if sample.seed is None else sample.seed,
            "logprobs_mode": sample.logprobs_mode if drawn is None else "processed_logprobs",
        }
        return cls(
            prompt_token_ids=prompt if isinstance(prompt, TokenIds) else tuple(prompt),
            token_ids=sample.token_ids,
            logprobs=sample.logprobs if drawn is None else drawn,
            images=tuple(sample.prompt_images),
            mask=sample.mask if params.has_filter(info.vocab_size) else None,
            routed_experts=sample.routed_experts,
            routing_shape=sample.routing_shape,
            context=to_items(context),
            items=to_items([{"role": "assistant", **(reply or {"content": sample.text})}]),
            tools=to_flat_tools(tools),
            params=replace(params, **kept),
            sample_index=sample.index,
            finish_reason=sample.finish_reason,
            stop_reason=sample.stop_reason,
            weight_versions=tuple(sample.weight_versions),
            lora_name=sample.lora_name,
            stale_kv_start=sample.stale_kv_start,
            bit_exact=info.bit_exact and sample.stale_kv_start is None,
            dtype=info.dtype,
            logits_processors=info.logits_processors,
            model=info.model,
            backend=info.kind,
            arithmetic=info.arithmetic,
            **place,
        )

    @property
    def logprobs_mode(self) -> LogprobsMode | None:
        return None if self.params is None else self.params.logprobs_mode

    @property
    def from_engine(self) -> bool:
        """Whether trueroll's engine sampled it, so that the tokens before any stale KV are bit-exact."""
        return self.bit_exact or (self.stale_kv_start is not None and self.arithmetic is not None)

    @property
    def routing(self) -> Routing | None:
        """None if there are no routed experts, or none that can be decoded and end where the tokens do."""
        routing = Routing.decode(self.routed_experts, self.routing_shape)
        fed = len(self.prompt_token_ids) + len(self.token_ids) - 1
        if routing is None or routing.end < fed:
            return None
        has_filler = routing.end == fed + 1  # NeMo RL's, for the last token, which the model was never fed.
        ran_past_stop = isinstance(self.stop_reason, str)  # Stored rows may keep the routing of cut tokens.
        return routing.until(fed) if routing.end == fed or has_filler or ran_past_stop else None

    def extends(self, earlier: "Turn") -> bool:
        """Whether this prompt begins with the earlier turn's prompt and output, and with the same images."""
        start = len(earlier.prompt_token_ids)
        end = start + len(earlier.token_ids)
        if tuple(span for span in self.images if span.start < end) != earlier.images:
            return False
        prompt = self.prompt_token_ids
        return _same(prompt[:start], earlier.prompt_token_ids) and _same(prompt[start:end], earlier.token_ids)


def _same(ids: Sequence[int], others: Sequence[int]) -> bool:
    if isinstance(ids, memoryview) and isinstance(others, memoryview):
        return ids.tobytes() == others.tobytes() if ids.format == others.format else ids == others
    return tuple(ids) == tuple(others)


_NEUTRAL = SamplingParams()
_KNOWN_SETTINGS = frozenset(vars(_NEUTRAL))


def token_fields(turn: Turn) -> Json:
    fields = dict(
        zip(TOKEN_FIELDS, (list(turn.prompt_token_ids), turn.token_ids, turn.logprobs), strict=True)
    )
    routed = {} if turn.routed_experts is None else {"routed_experts": turn.routed_experts}
    return {**fields, "sampling_mask": mask_to_json(turn.mask), **routed}


def replay_entry(turn: Turn) -> Json:
    settings = None if turn.params is None else turn.params.to_json()
    optional = {
        "reward": turn.reward,
        "lora_name": turn.lora_name,
        "stale_kv_start": turn.stale_kv_start,
        "routing_shape": turn.routing_shape and list(turn.routing_shape),
        "image_count": len(turn.images) or None,
    }
    return {
        "id": turn.id,
        "parent": turn.parent,
        "fork": turn.fork,
        "settings": settings and {key: settings[key] for key in settings if key not in _NOT_SETTINGS},
        "seed": None if turn.params is None or turn.params.seed is None else str(turn.params.seed),
        "sample_index": turn.sample_index,
        "output_start": turn.output_start,
        "logprobs_mode": turn.logprobs_mode,
        "finish_reason": turn.finish_reason,
        "stop_reason": turn.stop_reason,
        "weights": [span._asdict() for span in turn.weight_versions],
        "dtype": turn.dtype,
        "logits_processors": list(turn.logits_processors),
        "bit_exact": turn.bit_exact,
        "warnings": list(turn.warnings),
        **{key: value for key, value in optional.items() if value is not None},
    }


def origin(turn: Turn) -> Json:
    """What all the turns of a row have in common."""
    return {"arithmetic": turn.arithmetic, "model": turn.model, "backend": turn.backend}


class _Stored(BaseModel):
    """Part of a stored row. No value is coerced, a null is an absent key, and unknown keys are ignored."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @classmethod
    def read(cls, data: Json) -> Self:
        try:
            return cls.model_validate({key: value for key, value in data.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise DataError(f"a turn has no {place}")
        raise DataError(f"{place} is {first['input']!r:.60} ({first['msg']})")


def _token_ids(values: Any, check_each: Callable[[Any], list[int]]) -> Sequence[int]:
    """Ids are checked as an array. Only if that fails are they checked one by one, to name the fault."""
    if not isinstance(values, list | memoryview) or id_array(values) is None:
        return check_each(values)
    return values[:]


def _logprobs(values: Any, check_each: Callable[[Any], list[float]]) -> Sequence[float]:
    return values if isinstance(values, memoryview) and values.format in ("f", "d") else check_each(values)


_TokenId = Annotated[int, Field(ge=0, lt=2**31)]
_TokenIds = Annotated[list[_TokenId], Field(strict=False, fail_fast=True), WrapValidator(_token_ids)]


class _TokenFields(_Stored):
    prompt_token_ids: _TokenIds
    generation_token_ids: _TokenIds
    generation_log_probs: Annotated[list[float], Field(fail_fast=True), WrapValidator(_logprobs)]


class _Span(_Stored):
    version: str
    start: NonNegativeInt
    end: int
    fingerprint: str | None = None


class _Entry(_Stored):
    """These keys of a turn's entry have the names of their fields in Turn."""

    id: int = 0
    parent: int | None = None
    fork: str | None = None
    warnings: tuple[str, ...] = Field((), strict=False)
    reward: float | None = None
    sample_index: int = 0
    output_start: int | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    lora_name: str | None = None
    stale_kv_start: int | None = None
    bit_exact: bool = False
    dtype: str | None = None
    logits_processors: tuple[str, ...] = Field((), strict=False)
    routing_shape: Annotated[tuple[PositiveInt, PositiveInt], Field(strict=False)] | None = None
    weight_versions: list[_Span] = Field([], alias="weights")


class _Origin(_Stored):
    arithmetic: int | None = None
    model: str | None = None
    backend: str | None = None


def parse_turn(
    tokens: Json, entry: Json, common: Json, images: tuple[ImageSpan, ...] = (), **items: Any
) -> Turn:
    """The inverse of `token_fields`, `replay_entry` and `origin`. Raises DataError or RequestError."""
    sampled = _TokenFields.read(tokens)
    fields = dict(_Entry.read(entry)) | dict(_Origin.read(common))
    spans = tuple(WeightSpan(**dict(span)) for span in fields.pop("weight_versions"))
    if any(span.end < span.start for span in spans):
        raise DataError("a span of weights ends before it starts")
    if (image_count := typed(entry, "image_count", int) or 0) > len(images):
        raise DataError(f"an image is missing: a turn's prompt had {image_count}, and {len(images)} are left")
    prompt: Sequence[int] = sampled.prompt_token_ids
    return Turn(
        prompt_token_ids=prompt if isinstance(prompt, memoryview) else tuple(prompt),
        token_ids=sampled.generation_token_ids,
        logprobs=sampled.generation_log_probs,
        images=images,
        mask=mask_from_json(tokens.get("sampling_mask")),
        routed_experts=tokens.get("routed_experts"),
        params=_parse_params(entry),
        weight_versions=spans,
        **fields,
        **items,
    )


def _parse_params(entry: Json) -> SamplingParams | None:
    if (settings := typed(entry, "settings", dict)) is None:
        return None
    seed = entry.get("seed")  # Written as text, since many JSON readers round whole numbers past 2**53.
    if isinstance(seed, str) and re.fullmatch(r"-?[0-9]{1,20}", seed):
        seed = int(seed)
    if unknown := sorted(settings.keys() - _KNOWN_SETTINGS):  # Ignoring it would make every replay wrong.
        raise DataError(f"this release does not know the sampling setting {unknown[0]!r:.60}")
    return SamplingParams.from_json(settings | {"seed": seed, "logprobs_mode": entry.get("logprobs_mode")})


def typed(data: Json, key: str, *kinds: type) -> Any:
    """`data[key]`, which must be absent, null or of one of these types."""
    if (value := data.get(key)) is not None and type(value) not in kinds:
        raise DataError(f"{key} is {value!r:.60}, where the format has the type {JSON_TYPES[kinds[0]]}")
    return value
