"""One upstream's answer for one sample, checked as it arrives. Nothing in it is repaired or filled in."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, chain
from math import inf
from operator import attrgetter
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core import (
    Alternatives,
    Candidate,
    FinishReason,
    ImageSpan,
    LogprobsMode,
    Mask,
    Request,
    Sample,
    WeightSpan,
)
from trueroll.core.mask import PackedRow, pack_rows, row_width
from trueroll.core.result import ChosenOnly
from trueroll.protocols.wire import EXCLUDED_LOGPROB  # Dynamo's stand-in for -inf, -1e30, lies below it.

FLOAT32_MAX = 3.4e38
OTHER_IMAGE_SETTINGS = (
    "it reads images otherwise than the model's preprocessor_config.json says. Give it and the gateway the "
    "same model folder, and no image settings by flag"
)
_LOGPROB = attrgetter("logprob")
_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos", "tool_calls", "function_call", "repetition"), "stop"),
    **dict.fromkeys(("abort", "cancelled"), "abort"),
    "length": "length",
}


class MalformedError(Exception):
    """What is wrong with a reply, worded to follow "its reply"."""


def token_ids(name: str, values: Any, vocab_size: int) -> list[int]:
    if type(values) is not list:
        raise MalformedError(f"has no list of {name}")
    if values and (set(map(type, values)) != {int} or min(values) < 0 or max(values) >= vocab_size):
        wrong = next(value for value in values if type(value) is not int or not 0 <= value < vocab_size)
        raise MalformedError(f"holds {wrong!r:.40} among its {name}, which is no id of this model")
    return values


def _id_array(name: str, values: list[Any], vocab_size: int) -> NDArray[np.int32]:
    """As `token_ids`, for many. struct reads a list of ints thrice as fast as NumPy does."""
    if set(map(type, values)) == {int}:
        with suppress(struct.error):  # An id is negative, or too large for 32 bits.
            ids = np.frombuffer(struct.pack(f"{len(values)}I", *values), np.uint32)
            if ids.max() < vocab_size:
                return ids.view(np.int32)
    return np.array(token_ids(name, values, vocab_size), np.int32)


def named_id(token: str) -> int:
    """The id in "token_id:N"."""
    if not token.startswith("token_id:"):
        raise MalformedError(f"names a token by its text, {token!r:.40}, and not by its id")
    return int(token[9:])


def candidate(token_id: Any, logprob: Any, rank: Any = None) -> Candidate:
    if not (
        _is_count(token_id)
        and (logprob is None or (type(logprob) in (float, int) and logprob <= FLOAT32_MAX))
        and (rank is None or _is_count(rank))
    ):
        raise MalformedError("has an alternative whose id, logprob or rank is not a number of that kind")
    return checked_candidate(token_id, logprob, rank)


def checked_candidate(token_id: int, logprob: float | None, rank: int | None) -> Candidate:
    """For values that are known to be numbers of their kind."""
    value = -inf if logprob is None or logprob <= EXCLUDED_LOGPROB else float(logprob)
    return tuple.__new__(Candidate, (token_id, value, rank))  # A NamedTuple's own constructor is slow.


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _spans_cover(spans: Sequence[WeightSpan], num_tokens: int) -> bool:
    position = 0
    for _, start, end, _ in spans:
        if not (_is_count(start) and _is_count(end) and position == start <= end):
            return False
        position = end
    return position == num_tokens


def ranked(
    chosen: Candidate, others: Iterable[Candidate], count: int, named_ids: Sequence[int] = ()
) -> Alternatives:
    """Servers list the chosen token and the named ones among the best, whether they belong there or not."""
    by_id = {other.token_id: other for other in others}
    named = tuple([by_id[token] for token in named_ids])
    best = [other for other in by_id.values() if other.logprob > -inf or other.token_id not in named_ids]
    best.sort()  # By id, which the stable sort below keeps among ties.
    best.sort(key=_LOGPROB, reverse=True)
    return Alternatives(chosen, tuple(best if count < 0 else best[:count]), named)


@dataclass
class UpstreamReply:
    """A client adds each event to it; `take` hands out what has not been handed out yet."""

    request: Request
    vocab_size: int
    limit: int  # The most tokens that were asked for.
    logprobs_mode: LogprobsMode
    is_drawn: bool  # Whether `logprobs` are those of the distribution drawn from.
    masked: bool  # Whether each token must come with its mask.
    stream_interval: int = 1  # The upstream is asked to send this many tokens in each event.
    weights_label: str = ""  # The pool's, when the request was sent.

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    rows: list[PackedRow] = field(default_factory=list)
    drawn: list[float] = field(default_factory=list)
    row_logprobs: list[NDArray[np.float32]] = field(default_factory=list)
    # For each event since the last `take`, its masks' ids in order of probability.
    likeliest_first: list[NDArray[np.int32]] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)  # Only if it `wants_other_ids`.
    ranks: list[int | None] = field(default_factory=list)  # Of the sampled ids, if the upstream tells them.
    unscored: list[int] = field(default_factory=list)  # Ids whose logprobs are still to come.
    has_text: bool = False  # Then there were tokens, whether or not their ids have come.
    prompt_ids: Sequence[int] | None = None  # Where the upstream makes the prompt.
    # The images' places in the prompt. None until the upstream has shown the ids that it made of them.
    image_spans: tuple[ImageSpan, ...] | None = None
    prompt_logprobs: list[Alternatives | None] | None = None
    spans: list[WeightSpan] | None = None  # Over the whole output, as the upstream reports them.
    event_spans: list[dict[str, Any]] = field(default_factory=list)  # By the version that each event named.
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    routed_experts: Any = None
    cached_tokens: int = 0
    num_arrivals: int = 0  # Events that held tokens.
    taken: int = 0

    @property
    def wants_other_ids(self) -> bool:
        """Whether the logprobs of other ids than the sampled ones were asked for."""
        params = self.request.params
        return params.logprobs is not None and bool(params.logprobs or params.logprob_token_ids)

    def add(self, ids: Any, logprobs: Any, rows: Any = None, *, by_probability: bool = False) -> None:
        """Append tokens: all of them, or none if anything is wrong. `by_probability` is each row's order."""
        if not token_ids("output ids", ids, self.vocab_size) and not logprobs:
            return
        if type(logprobs) is not list or not logprobs:
            raise MalformedError("has token ids but no logprobs")
        if len(logprobs) != len(ids):
            raise MalformedError(f"has {len(ids)} token ids but {len(logprobs)} logprobs")
        if self.finish_reason or len(self.ids) + len(ids) > self.limit:
            raise MalformedError("goes on past its end, or past the number of tokens that was asked for")
        if self.request.images and self.image_spans is None:
            raise MalformedError("lacks the prompt's ids, which alone show how it has read the images")
        if (banned := self.request.params.banned_token_ids) and (drawn := set(ids).intersection(banned)):
            raise MalformedError(f"holds the id {min(drawn)}, which it was told never to sample")
        self.check_logprobs(logprobs)
        if self.masked:
            self._add_masks(ids, rows, by_probability)
        self.ids += ids
        self.logprobs += map(float, logprobs)
        self.num_arrivals += 1

    def _add_masks(self, ids: list[int], rows: Any, by_probability: bool) -> None:
        if type(rows) is not list or len(rows) != len(ids):
            raise MalformedError("does not have one sampling mask for each token")
        if set(map(type, rows)) != {list}:
            raise MalformedError("has no list of mask ids")
        widths = list(map(len, rows))
        flat = _id_array("mask ids", list(chain.from_iterable(rows)), self.vocab_size)
        # With its row's number above each id, one sort puts every row in order.
        row_keys = np.arange(len(ids), dtype=np.int64) << 32
        keys = np.repeat(row_keys, widths) | flat
        keys.sort()
        if (keys[1:] == keys[:-1]).any():
            raise MalformedError("has a sampling mask that holds an id twice")
        sampled = row_keys | ids
        if not (is_in_mask := keys.searchsorted(sampled, "right") > keys.searchsorted(sampled)).all():
            raise MalformedError(f"has a sampling mask that lacks the sampled id, {ids[is_in_mask.argmin()]}")
        self.rows += pack_rows(keys.astype(np.int32), [0, *accumulate(widths)])
        if by_probability and self.request.keep_mask_order:
            self.likeliest_first.append(flat)

    def add_mask_logprobs(self, rows: Any, logprobs: Any) -> None:
        """The logprob of every id of these masks. They are kept in order of id, as the masks are."""
        for row, scores in zip(rows, logprobs, strict=True):
            candidates = sorted(candidate(token, score) for token, score in zip(row, scores, strict=True))
            self.row_logprobs.append(np.array([scored.logprob for scored in candidates], np.float32))

    def check_logprobs(self, values: Iterable[Any]) -> None:
        highest = FLOAT32_MAX if self.logprobs_mode.endswith("logits") else 1e-3  # Rounding can pass 0.
        for value in values:
            if type(value) not in (float, int) or not EXCLUDED_LOGPROB < value <= highest:
                raise MalformedError(f"gives a sampled token the logprob {value!r:.40}, which it cannot have")

    def check_prompt(self, echoed: Any) -> None:
        """An echo must be the prompt that was sent. It is optional, unless the prompt has images."""
        if echoed is None:
            return
        ours, images = self.request.prompt_ids, self.request.images
        if tuple(echoed) == ours:
            self.image_spans = images
        elif images:
            place = len(commonprefix([list(echoed), list(ours)]))  # noqa: RUF071 (ids)
            raise MalformedError(
                f"has {len(echoed)} prompt ids where we have {len(ours)}, and they differ from position "
                f"{place}: {OTHER_IMAGE_SETTINGS}"
            )
        else:
            raise MalformedError("is for another prompt than the one that was sent")

    def check_usage(self, usage: Mapping[str, Any] | None) -> None:
        """At the end, the upstream's own counts show a token that it left out or a prompt that it cut."""
        if not usage or not self.finish_reason or self.finish_reason == "abort":
            return
        prompt = self.prompt_ids or self.request.prompt_ids
        for name, count in (("completion_tokens", len(self.ids)), ("prompt_tokens", len(prompt))):
            if usage.get(name, count) != count:
                raise MalformedError(f"counts {usage[name]!r:.40} {name} where there are {count} ids")
        cached = (usage.get("prompt_tokens_details") or usage).get("cached_tokens") or 0
        if not _is_count(cached):
            raise MalformedError("has a count of cached tokens that is not a whole number")
        self.cached_tokens = cached

    def set_spans(self, spans: Iterable[Mapping[str, Any]] | None) -> None:
        if not spans:
            return
        found = [WeightSpan(span["version"], span["start"], span["end"]) for span in spans]
        if not _spans_cover(found, len(self.ids)):
            raise MalformedError("has weight versions that do not cover its tokens")
        if not all(type(span.version) in (str, int) for span in found):
            raise MalformedError("has a weight version that is not a name")
        self.spans = [span._replace(version=str(span.version)) for span in found]

    def finish(self, reason: Any, stop_reason: Any = None) -> None:
        if reason not in _FINISH_REASONS:
            raise MalformedError(f"ends for the reason {reason!r:.80}")
        self.finish_reason = _FINISH_REASONS[reason]
        self.stop_reason = stop_reason if type(stop_reason) in (int, str) else None

    def truncate(self, count: int) -> None:
        """Forget all but the first `count` tokens, and with them how the reply ended, unless by an abort."""
        assert self.taken <= count
        for values in (
            self.ids,
            self.logprobs,
            self.drawn,
            self.ranks,
            self.alternatives,
            self.rows,
            self.row_logprobs,
        ):
            del values[count:]
        self.spans = self.stop_reason = self.routed_experts = None
        if self.finish_reason != "abort":
            self.finish_reason = None

    def take(self) -> Sample:
        """The tokens since the last call. The caller adds the weight versions."""
        start, self.taken = self.taken, len(self.ids)
        logprobs = self.logprobs[start:]
        drawn = logprobs if self.is_drawn else None
        if drawn is None and (self.masked or self.drawn) and len(self.drawn) == len(self.ids):
            drawn = self.drawn[start:]
        return Sample(
            index=self.request.sample_index,
            prompt_token_ids=self.prompt_ids or self.request.prompt_ids,
            prompt_images=self.request.images if self.image_spans is None else self.image_spans,
            token_ids=self.ids[start:],
            logprobs=logprobs,
            logprobs_mode=self.logprobs_mode,
            drawn_logprobs=drawn,
            mask=self._mask_from(start) if self.masked else None,
            alternatives=self._alternatives_from(start),
            prompt_logprobs=None if start else self.prompt_logprobs,
            cached_tokens=self.cached_tokens,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            routed_experts=self.routed_experts,
        )

    def _alternatives_from(self, start: int) -> Sequence[Alternatives] | None:
        if self.request.params.logprobs is None:
            return None
        if self.wants_other_ids:
            return self.alternatives[start:]
        ids = self.ids[start:]
        ranks = self.ranks[start:] if len(self.ranks) == len(self.ids) else [None] * len(ids)
        return ChosenOnly(ids, self.logprobs[start:], ranks)  # type: ignore[arg-type]

    def _mask_from(self, start: int) -> Mask:
        scored = ordered = None
        if self.request.params.return_mask_logprobs:
            scored = np.concatenate([np.empty(0, np.float32), *self.row_logprobs[start:]])
        if self.likeliest_first:  # It may go on past a `truncate`.
            ordered = np.concatenate(self.likeliest_first)[: sum(map(row_width, self.rows[start:]))]
            self.likeliest_first.clear()
        return Mask.from_packed(self.rows[start:], scored, ordered)
