"""The one result type. A stream is made of the same type: each piece holds only its own tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trueroll.core.errors import BackendError
from trueroll.core.params import LogprobsMode

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, eq=False)
class Mask:
    """The ids that each token was drawn from, as CSR: row t is ids[offsets[t]:offsets[t + 1]], ascending."""

    offsets: NDArray[np.int64]
    ids: NDArray[np.int32]
    logprobs: NDArray[np.float32] | None = None  # Of the distribution drawn from, aligned with `ids`.

    @classmethod
    def from_rows(cls, rows: Sequence[Any], logprobs: Sequence[Any] | None = None) -> Self:
        """From one list or array of ids per token."""
        offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)

        def flat(parts: Sequence[Any], dtype: Any) -> NDArray[Any]:
            return np.concatenate([np.empty(0, dtype), *parts], dtype=dtype, casting="unsafe")

        return cls(offsets, flat(rows, np.int32), None if logprobs is None else flat(logprobs, np.float32))

    @classmethod
    def join(cls, masks: Sequence[Self]) -> Self:
        widths = np.concatenate([[0], *(np.diff(mask.offsets) for mask in masks)])
        scored = [mask.logprobs for mask in masks if mask.logprobs is not None]
        return cls(
            np.cumsum(widths, dtype=np.int64),
            np.concatenate([mask.ids for mask in masks]),
            np.concatenate(scored) if len(scored) == len(masks) else None,
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Mask)
            and np.array_equal(self.offsets, other.offsets)
            and np.array_equal(self.ids, other.ids)
        )

    def row(self, position: int) -> NDArray[np.int32]:
        return self.ids[self.offsets[position] : self.offsets[position + 1]]

    def head(self, count: int) -> Self:
        offsets = self.offsets[: count + 1]
        logprobs = None if self.logprobs is None else self.logprobs[: offsets[-1]]
        return type(self)(offsets, self.ids[: offsets[-1]], logprobs)

    def tolist(self) -> list[list[int]]:
        ids = self.ids.tolist()
        return [ids[start:end] for start, end in pairwise(self.offsets.tolist())]


class Candidate(NamedTuple):
    token_id: int
    logprob: float  # -inf for an id that the distribution excludes.
    rank: int | None = None  # How many ids score at least as high; None if the backend does not say.


class Alternatives(NamedTuple):
    """One position's scores."""

    chosen: Candidate
    top: tuple[Candidate, ...] = ()  # Best first, ties to the lower id. May hold the chosen id.
    named: tuple[Candidate, ...] = ()  # For `logprob_token_ids`, in that order.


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
    token_ids: list[int]  # The stop token included.
    logprobs: list[float]  # float32 values, of the kind that logprobs_mode names.
    logprobs_mode: LogprobsMode
    drawn_logprobs: list[float] | None = None  # Of the distribution drawn from, where it is known.
    mask: Mask | None = None
    alternatives: list[Alternatives] | None = None  # When params.logprobs is not None.
    # Over this piece's own tokens. An upstream names versions only at the end: its last piece's spans reach
    # back over earlier pieces, from a negative start.
    weight_versions: list[WeightSpan] = field(default_factory=list)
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
    routed_experts: Any = None  # An upstream's, untouched.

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

    def head(self, count: int) -> Self:
        """The first `count` tokens, with everything that is aligned to them."""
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
            token_ids=flat("token_ids"),
            logprobs=flat("logprobs"),
            drawn_logprobs=flat("drawn_logprobs"),
            mask=Mask.join(masks) if masks else None,
            alternatives=flat("alternatives"),
            redrawn_ids=flat("redrawn_ids"),
            weight_versions=_join_spans(pieces),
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


def _join_spans(pieces: Sequence[Sample]) -> list[WeightSpan]:
    spans: list[WeightSpan] = []
    offset = 0
    for piece in pieces:
        for version, start, end, fingerprint in piece.weight_versions:
            if spans and spans[-1] == (version, spans[-1].start, offset + start, fingerprint):
                spans[-1] = spans[-1]._replace(end=offset + end)
            else:
                spans.append(WeightSpan(version, offset + start, offset + end, fingerprint))
        offset += len(piece.token_ids)
    return spans
