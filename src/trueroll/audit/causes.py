"""Naming the cause of a gap. The pass keeps a few spans as witnesses, and each guess is tested on them.

Witnesses come from the rows that differ most, and fitted values from a grid. A guess is accepted if it
brings their mean gap within rounding and cuts it by 30% or more (by 90% for very few tokens). A single
token that is 27 times as far off as rounding allows is never rounding.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueroll.audit.checkpoints import Checkpoints, Source
from trueroll.audit.fitting import Bench, Changes, error
from trueroll.audit.report import Cause
from trueroll.audit.scorers import Logits, Scorer, Span
from trueroll.audit.settings import FILTERS_OFF, PENALTIES_OFF
from trueroll.audit.structure import Problem
from trueroll.core import SamplingParams

# The mean gap that rounding may explain at temperature 1. See docs/reference/verify.md for what was measured.
ROUNDING = 0.05
_WINDOW = 48  # Tokens of a witness.
_BENCH_TOKENS = 192
_GROUPS = 4
_WITNESSES = 32  # Of a group.


def _rounding(span: Span, tokens: float = math.inf) -> float:
    """The mean gap that rounding may explain, over this many tokens like the span's.

    Unlikely tokens feel all of the logits' rounding, a temperature scales it, and a short mean scatters more.
    """
    params = span.params
    tempered = params.logprobs_mode not in ("raw_logprobs", "raw_logits") and not params.greedy
    doubt = float(np.nan_to_num(-np.expm1(span.recorded.clip(max=0))).mean())
    scale = max(1, 2 * doubt) / (math.sqrt(min(params.temperature, 1)) if tempered else 1)
    return ROUNDING * scale * (1 + 8 / math.sqrt(tokens))


class _Witness(NamedTuple):
    span: Span
    excess: float  # Its mean gap, as a multiple of what rounding may explain.


class _Group(NamedTuple):
    """Witnesses that one change of settings could explain."""

    kind: str  # "typical": the first that differ at all. Else the worst that differ by more than rounding.
    weights: Source | None
    settings: str


class Diagnosis:
    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._known: dict[str, Cause] = {}
        self._groups: dict[_Group, list[_Witness]] = {}
        self._stale: Cause | None = None
        self._unknown_pixels = False  # Whether a span that differs has images that another server resized.
        self._spent = self._allowed = 0.0  # Sums of gaps, and of what rounding may explain.

    def observe_problem(self, problem: Problem) -> None:
        if problem.kind == "retokenised":
            self._name(Cause("retokenised", f"At {problem}."))
        elif problem.kind == "pixels":
            self._name(Cause("other_pixels", f"At {problem}."))

    def observe(self, span: Span, gaps: NDArray[np.float64], scorer: Scorer) -> None:
        recorded = span.weights.fingerprint
        ours = scorer.image_fingerprint if span.turn.images else scorer.fingerprint
        if recorded and ours and recorded != ours:
            prints = f"has the fingerprint {recorded}; the model given for it has {ours}"
            self._name(Cause("other_weights", f"Version {span.version!r} (line {span.line}) {prints}."))
            return
        if span.stale:
            where = f"From line {span.line}, turn {span.place}, token {span.weights.start} on"
            what = (
                "tokens attended to KV that earlier weights had computed. No one checkpoint gives their bits"
            )
            self._stale = self._stale or Cause("stale_kv", f"{where}, {what}.")
            return
        self._spent += error(gaps) * len(gaps)
        self._allowed += _rounding(span) * len(gaps)
        if not gaps.any():
            return
        if missing := sorted({*span.turn.logits_processors} - {*scorer.logits_processors}):
            named = ", ".join(missing)
            self._name(Cause("processors_not_loaded", f"Line {span.line} was sampled with {named}."))
            return
        self._unknown_pixels |= span.resized_elsewhere
        exact, noise = span.exact and ours is not None, _rounding(span, 1)
        # One token far out, or a filter that rules out many, counts too: a long span's mean would hide it.
        finite = np.abs(gaps[np.isfinite(gaps)])
        excess = max(error(gaps) / _rounding(span, len(gaps)), finite.max(initial=0) / (3 * noise))
        first = int(np.argmax(gaps != 0 if exact else ~(np.abs(gaps) <= noise)))
        kind = "exact" if exact else "beyond" if excess > 1 else "typical"
        start = 0 if kind == "typical" else max(min(first - _WINDOW // 4, len(gaps) - _WINDOW), 0)
        settings = replace(span.params, seed=None, max_tokens=None, min_tokens=0)
        group = _Group(kind, self._checkpoints.find(span), repr(settings))
        if group in self._groups or sum(known.kind == kind for known in self._groups) < _GROUPS:
            kept = self._groups.setdefault(group, [])
            kept.append(_Witness(span.part(start, start + _WINDOW), 0 if kind == "typical" else excess))
            kept[:] = sorted(kept, key=lambda witness: -witness.excess)[:_WITNESSES]

    def causes(self) -> list[Cause]:
        for group, witnesses in sorted(self._groups.items(), key=lambda pair: pair[0].kind):
            if group.kind == "typical" and self._known:
                break
            assert group.weights is not None
            sizes = np.cumsum([len(witness.span.token_ids) for witness in witnesses])
            spans = [witness.span for witness in witnesses[: sizes.searchsorted(_BENCH_TOKENS, "right")]]
            scorer = self._checkpoints.open(group.weights)
            found = self._explain(Bench(scorer, spans), group.kind)
            if not found and group.kind != "typical":
                worst = Bench(scorer, spans[:1])
                found = self._explain(worst, group.kind) if len(spans) > 1 else []
                found = found or [_otherwise(worst, group.kind)]
            self._name(*found)
        if self._groups and not self._known and self._spent:
            level = f"The gap is {self._spent / self._allowed:.0%} of the most that rounding explains"
            within = self._spent <= self._allowed
            name = (
                "rounding_only" if within else "unknown_pixels" if self._unknown_pixels else "other_weights"
            )
            self._name(Cause(name, f"{level}, and no other setting fits better."))
        if self._stale is not None:
            self._name(self._stale)
        return list(self._known.values())

    def _name(self, *causes: Cause) -> None:
        for cause in causes:
            self._known.setdefault(cause.name, cause)

    def _explain(self, bench: Bench, kind: str) -> list[Cause]:
        span, before = bench.spans[0], bench.error({})
        params = span.params
        if not 0 < before < math.inf:
            return []
        tokens = sum(map(len, bench.logits))
        # The fewer the tokens, the more easily a wrong guess fits their noise.
        share = 0.1 if kind == "exact" or tokens < 16 else 0.4 if tokens < 96 else 0.7
        tested = f"On {tokens} tokens (line {span.line} among them) the mean gap falls from {before:.3g}"
        if cause := _shift(bench, min(share * before, _rounding(span, 16 * tokens)), tested):
            return [cause]
        changes = bench.fit()
        fitted, after = replace(params, **changes), bench.error(changes)
        if after <= min(share * before, _rounding(span.with_settings(**changes), 16 * tokens)):
            flags = " ".join(f"--assume {name}={value}" for name, value in changes.items())
            settings = flags if kind != "exact" else flags.replace("--assume ", "")
            evidence = f"{tested} to {after:.3g} with {settings}."
            return [Cause(name, f"{what} {evidence}") for name, what in _differences(params, fitted)]
        return [cause] if kind != "typical" and (cause := self._retokenised(bench)) else []

    def _retokenised(self, bench: Bench) -> Cause | None:
        """Where a span first departs, is its logprob that of another token for the same text?"""
        if (tokenizer := self._checkpoints.tokenizer) is None:
            return None
        spelt = {tokenizer.token_bytes(token): token for token in range(bench.logits[0].shape[1])}

        def evidence(span: Span, logits: Logits, gaps: NDArray[np.float64]) -> Iterator[str]:
            noise = _rounding(span, 4)
            ids = span.turn.token_ids
            first = int(np.argmax(gaps > noise))
            # Two spellings' first tokens can be about as likely, so the departure may lie a little earlier.
            for offset in range(max(first - 2, 0), first + 1 if gaps[first] > noise else 0):
                place = span.weights.start + offset
                text = b"".join(map(tokenizer.token_bytes, ids[place : place + 8]))
                for token in {spelt.get(text[: end + 1], ids[place]) for end in range(len(text))}:
                    turn = replace(span.turn, token_ids=[*ids[:place], token, *ids[place + 1 :]], mask=None)
                    other = replace(span, turn=turn).part(offset, offset + 1)
                    logprob = bench.scorer.replay(other, [logits[offset : offset + 1]]).logprobs[0]
                    if abs(logprob - span.recorded[offset]) < min(noise, gaps[offset] / 3):
                        yield (
                            f"At line {span.line}, token {place}, the recorded logprob is that of "
                            f"{tokenizer.token_text(token)!r}, not of {tokenizer.token_text(ids[place])!r}: "
                            "the text was sampled in other tokens than the row holds."
                        )

        searches = map(evidence, bench.spans, bench.logits, map(np.abs, bench.gaps({})))
        found = [text for search in searches if (text := next(search, None))]
        return Cause("retokenised", found[0]) if 2 * len(found) > len(bench.spans) else None


def _otherwise(bench: Bench, kind: str) -> Cause:
    """The cause of one span's gap, where no guess explains it."""
    (span,) = bench.spans
    gaps = np.abs(bench.gaps({})[0]) if bench.error({}) < math.inf else np.zeros(1)
    if kind == "exact" and span.weights.fingerprint:
        follows_update = any(earlier.end <= span.weights.start for earlier in span.turn.weight_versions)
        if follows_update and (gaps != 0).mean() > 0.5:
            # Earlier releases recorded such tokens as bit-exact.
            after = f"Line {span.line} differs in most tokens after an update of the weights within a reply"
            return Cause("stale_kv", f"{after}, as it does when the update kept the KV.")
        same = "The weights are the recorded ones, and no other setting fits"
        return Cause("unexplained", f"{same}: line {span.line} has changed since it was sampled.")
    if span.resized_elsewhere:
        unknown = "Another server resized its images, so its pixels may differ, and not its weights"
        return Cause("unknown_pixels", f"No setting explains the gap of line {span.line}. {unknown}.")
    if (gaps > _rounding(span, 16)).mean() > 0.25:
        spread = f"The gap is spread over the tokens of line {span.line}, and no setting explains it"
        return Cause("other_weights", f"{spread}: the weights or the prompt were other ones.")
    return Cause("unexplained", f"Line {span.line} differs by more than rounding, in a few tokens only.")


def _shift(bench: Bench, limit: float, tested: str) -> Cause | None:
    scored = zip(bench.spans, bench.gaps({}), strict=True)
    pairs = [(span.recorded + gaps, span.recorded) for span, gaps in scored]
    shifted = {
        "before": np.concatenate([values[:-1] - recorded[1:] for values, recorded in pairs]),
        "after": np.concatenate([values[1:] - recorded[:-1] for values, recorded in pairs]),
    }
    for side, gaps in shifted.items():
        if len(gaps) > 2 and (after := error(gaps)) <= limit:
            evidence = f"{tested} to {after:.3g} when each logprob is given to the token {side} its own."
            return Cause("shifted_by_one", evidence)
    return None


def _in_effect(params: SamplingParams) -> Changes:
    """The settings that show in logprobs of this mode."""
    neutral = {"temperature": 1.0} | FILTERS_OFF | PENALTIES_OFF
    hidden = {"raw_logprobs": neutral, "unfiltered_logprobs": FILTERS_OFF}.get(params.logprobs_mode or "", {})
    return {name: getattr(params, name) for name in neutral} | hidden


def _differences(stated: SamplingParams, fitted: SamplingParams) -> Iterator[tuple[str, str]]:
    said, found = _in_effect(stated), _in_effect(fitted)
    groups = {
        "temperature_left_out": ["temperature"],
        "truncation_not_replayed": FILTERS_OFF,
        "unrecorded_penalty": PENALTIES_OFF,
    }
    named = False
    for cause, names in groups.items():
        if differing := [name for name in names if said[name] != found[name]]:
            named = True
            parts = (f"{name} {found[name]:g} where the rows say {said[name]:g}" for name in differing)
            yield cause, f"The logprobs have {' and '.join(parts)}."
    if not named:  # What is left to differ is a recorded mask, or the order of the filters and penalties.
        masked = stated.convention == fitted.convention or said | PENALTIES_OFF == said
        name = "truncation_not_replayed" if masked else "unrecorded_penalty"
        yield name, "The logprobs apply the recorded settings in another way."
