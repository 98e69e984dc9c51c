"""The one result type. A stream is made of the same type: each piece holds only its own tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple, Self, overload

from trueroll.core.errors import BackendError
from trueroll.core.frozen import replace
from trueroll.core.images import ImageSpan
from trueroll.core.mask import Mask
from trueroll.core.params import LogprobsMode
from trueroll.core.routing import Routing, RoutingEncoding

FinishReason = Literal["stop", "length", "abort"]


class Candidate(NamedTuple):
    token_id: int
    logprob: float  # -inf for an id that the distribution excludes.
    rank: int | None = None  # How many ids score at least as high; None if the backend does not say.


class Alternatives(NamedTuple):
    """One position's scores."""

    chosen: Candidate
    top: tuple[Candidate, ...] = ()  # Best first, ties to the lower id. May hold the chosen id.
    named: tuple[Candidate, ...] = ()  # For `logprob_token_ids`, in that order.


@dataclass(frozen=True, eq=False)
class ChosenOnly(Sequence[Alternatives]):
    """The alternatives of a request for none but the chosen ids, as columns. It reads as a list does.

    Most trainers ask a gateway for just that, and two objects for each token would take a third of its time.
    """

    token_ids: list[int]
    logprobs: list[float]
    ranks: list[int | None]

    def __len__(self) -> int:
        return len(self.token_ids)

    def __iter__(self) -> Iterator[Alternatives]:
        return map(Alternatives, map(Candidate, self.token_ids, self.logprobs, self.ranks))

    @overload
    def __getitem__(self, index: int) -> Alternatives: ...
    @overload
    def __getitem__(self, index: slice) -> "ChosenOnly": ...
    def __getitem__(self, index: int | slice) -> "Alternatives | ChosenOnly":
        if isinstance(index, slice):
            return ChosenOnly(self.token_ids[index], self.logprobs[index], self.ranks[index])
        return Alternatives(Candidate(self.token_ids[index], self.logprobs[index], self.ranks[index]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | ChosenOnly) and list(self) == list(other)


class WeightSpan(NamedTuple):
    """Output positions [start, end) were sampled from these weights."""

    version: str
    start: int
    end: int
    fingerprint: str | None = None


@dataclass(frozen=True, kw_only=True)
class Sample:
    index: int = 0  # The sample index: Request.sample_index + its place in the group.
    prompt_token_ids: Sequence[int]  # What the model saw.
    prompt_images: tuple[ImageSpan, ...] = ()
    banned_placeholder_ids: tuple[int, ...] = ()  # What the backend banned because the prompt has images.
    token_ids: list[int]  # The stop token included.
    logprobs: list[float]  # float32 values, of the kind that logprobs_mode names.
    logprobs_mode: LogprobsMode
    drawn_logprobs: list[float] | None = None  # Of the distribution drawn from, where it is known.
    mask: Mask | None = None
    alternatives: Sequence[Alternatives] | None = None  # When params.logprobs is not None.
    # Over this piece's own tokens. An upstream names versions only at the end: its last piece's spans reach
    # back over earlier pieces, from a negative start.
    weight_versions: list[WeightSpan] = field(default_factory=list)
    # The first of this piece's tokens that attended to KV which other weights had computed, as after a `keep`
    # update. No single checkpoint gives the logprobs from there on.
    stale_kv_start: int | None = None
    lora_name: str | None = None  # The adapter that sampled it.
    # As in the engine's BackendInfo, so that a trainer can tell whether it can replay the sample.
    dtype: str | None = field(default=None, compare=False)
    logits_processors: tuple[str, ...] = field(default=(), compare=False)
    text: str | None = None  # A view of the ids, added by trueroll.chat; backends leave it out.
    # From scoring with a seed: the id that the seed draws at each position, given the ids before it.
    redrawn_ids: list[int] | None = None

    # In a stream's first piece, or in any.
    prompt_logprobs: list[Alternatives | None] | None = None  # One per prompt token; None if unscored.
    seed: int | None = None
    cached_tokens: int = 0

    # In a stream's last piece.
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # The stop id or string; None for the tokenizer's own EOS.
    # For the prompt and all of the output, in the upstream's own encoding. `routing` decodes it.
    routed_experts: Any = None
    routing_shape: tuple[int, int] | None = None  # (layers, k), where that encoding does not say them.

    def __post_init__(self) -> None:
        for name in ("logprobs", "drawn_logprobs", "mask", "alternatives"):
            values = getattr(self, name)
            if values is not None and len(values) != len(self.token_ids):
                raise BackendError(
                    f"A result has {len(self.token_ids)} token ids but {len(values)} entries in {name}; "
                    "the backend must report one per token."
                )

    @property
    def sampling_mask(self) -> list[list[int]] | None:
        return None if self.mask is None else self.mask.tolist()

    @property
    def routing(self) -> Routing | None:
        """None if there are no routed experts, or none that can be decoded and reach the sample's end."""
        if self.routed_experts is None:
            return None
        routing = Routing.decode(self.routed_experts, self.routing_shape)
        fed = len(self.prompt_token_ids) + len(self.token_ids) - 1
        return routing if routing is not None and routing.end >= fed else None

    def routed_experts_as(self, wanted: RoutingEncoding, *also_read: RoutingEncoding) -> Any:
        """For a client that reads these encodings. What cannot be converted is passed on as it came."""
        if Routing.evident_encoding(self.routed_experts) in (wanted, *also_read):
            return self.routed_experts  # To decode megabytes of them would change nothing.
        routing = self.routing
        if routing is None or routing.encoding in (wanted, *also_read) or routing.start:
            return self.routed_experts
        return routing.encode(wanted)

    def head(self, count: int) -> Self:
        """The first `count` tokens, with everything that is aligned to them.

        Routed experts that cannot be decoded cannot be cut either, so that raises BackendError.
        """
        kept = len(self.token_ids[:count])
        experts = self.routed_experts
        if dropped := len(self.token_ids) - kept:
            routing = self.routing
            experts = None if routing is None else routing.until(routing.end - dropped).encode()
            if kept and routing is None and self.routed_experts is not None:
                raise _unaligned_experts("cut short, as at a stop string")
        stale = self.stale_kv_start
        return replace(
            self,
            token_ids=self.token_ids[:count],
            logprobs=self.logprobs[:count],
            drawn_logprobs=None if self.drawn_logprobs is None else self.drawn_logprobs[:count],
            mask=None if self.mask is None else self.mask.head(count),
            alternatives=None if self.alternatives is None else self.alternatives[:count],
            redrawn_ids=None if self.redrawn_ids is None else self.redrawn_ids[:count],
            weight_versions=[
                span._replace(end=min(span.end, count)) for span in self.weight_versions if span.start < count
            ],
            stale_kv_start=stale if stale is not None and stale < kept else None,
            routed_experts=experts,
        )

    @classmethod
    def join(cls, pieces: Sequence[Self]) -> Self:
        """One sample's streamed pieces as a whole."""
        first, last = pieces[0], pieces[-1]
        if len(pieces) == 1:
            return first

        def present(name: str) -> list[Any]:
            return [value for piece in pieces if (value := getattr(piece, name)) is not None]

        def flat(name: str) -> Any:
            parts = present(name)
            return list(chain.from_iterable(parts)) if parts else None

        masks, texts = present("mask"), present("text")
        return replace(
            last,
            prompt_token_ids=first.prompt_token_ids,
            prompt_images=first.prompt_images,
            banned_placeholder_ids=first.banned_placeholder_ids,
            token_ids=flat("token_ids"),
            logprobs=flat("logprobs"),
            drawn_logprobs=flat("drawn_logprobs"),
            mask=Mask.join(masks) if masks else None,
            alternatives=_join_alternatives(present("alternatives")),
            redrawn_ids=flat("redrawn_ids"),
            weight_versions=_join_spans(pieces),
            stale_kv_start=_join_stale(pieces),
            lora_name=next(iter(present("lora_name")), None),
            routed_experts=_join_experts(pieces),
            routing_shape=next(iter(present("routing_shape")), None),
            text="".join(texts) if texts else None,
            prompt_logprobs=next(iter(present("prompt_logprobs")), None),
            seed=next(iter(present("seed")), None),
            cached_tokens=max(piece.cached_tokens for piece in pieces),
        )

    @classmethod
    def gather(cls, pieces: Iterable[Self]) -> list[Self]:
        """A request's interleaved pieces as whole samples, by index."""
        by_index: dict[int, list[Self]] = {}
        for piece in pieces:
            by_index.setdefault(piece.index, []).append(piece)
        return [cls.join(by_index[index]) for index in sorted(by_index)]


def _unaligned_experts(change: str) -> BackendError:
    return BackendError(
        f"A sample was {change}, and its routed experts cannot be aligned with its tokens: they are in no "
        "known encoding, lack their shape or leave positions out. Give the gateway a model whose config has "
        "num_hidden_layers and num_experts_per_tok, or sample without routed experts."
    )


def _join_alternatives(parts: Sequence[Sequence[Alternatives]]) -> Sequence[Alternatives] | None:
    columns = [part for part in parts if isinstance(part, ChosenOnly)]
    if not columns or len(columns) < len(parts):
        return list(chain.from_iterable(parts)) if parts else None
    return ChosenOnly(
        list(chain.from_iterable(part.token_ids for part in columns)),
        list(chain.from_iterable(part.logprobs for part in columns)),
        list(chain.from_iterable(part.ranks for part in columns)),
    )


def _join_stale(pieces: Sequence[Sample]) -> int | None:
    offset = 0
    for piece in pieces:
        if piece.stale_kv_start is not None:
            return offset + piece.stale_kv_start
        offset += len(piece.token_ids)
    return None


def _join_experts(pieces: Sequence[Sample]) -> Any:
    """Each part of a resumed sample reports the routing of all tokens so far, recomputed by its own weights.

    A position is taken from the first part that has it, since that pass sampled the token after it.
    """
    places = [place for place, piece in enumerate(pieces) if piece.routed_experts is not None]
    if not places or any(piece.token_ids for piece in pieces[places[-1] + 1 :]):
        return None
    if len(places) == 1:
        return pieces[places[0]].routed_experts
    joined, *rest = (pieces[place].routing for place in places)
    for later in rest:
        joined = None if joined is None or later is None else joined.continued_by(later)
    if joined is not None:
        return joined.encode()
    # The last part covers the whole sample, but it has routed the earlier tokens with its own weights.
    weights = {(span.version, span.fingerprint) for piece in pieces for span in piece.weight_versions}
    if len(weights) > 1:
        raise _unaligned_experts("resumed on other weights")
    return pieces[places[-1]].routed_experts


def add_span(spans: list[WeightSpan], span: WeightSpan) -> None:
    """If the last of `spans` has the same weights and ends where this one starts, the two become one."""
    if spans and spans[-1] == (span.version, spans[-1].start, span.start, span.fingerprint):
        span = spans.pop()._replace(end=span.end)
    spans.append(span)


def _join_spans(pieces: Sequence[Sample]) -> list[WeightSpan]:
    spans: list[WeightSpan] = []
    offset = 0
    for piece in pieces:
        for version, start, end, fingerprint in piece.weight_versions:
            add_span(spans, WeightSpan(version, offset + start, offset + end, fingerprint))
        offset += len(piece.token_ids)
    return spans
