"""What can be said of a rollout without a model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trueroll.chat import Tokenizer
from trueroll.core import Routing
from trueroll.rollouts import Rollout, Turn
from trueroll.rollouts.compare import shared_length

NULL_MASK = "the mask is null, but a filter was on"
STRAY_MASK = "there is a mask, but no filter was on"
_MISSING = -9999.0  # What vLLM sends for a logprob that is absent, NaN or minus infinity.
_NO_LIMIT = 2**31  # Stands for the vocabulary's size when no model says it.


class Problem(NamedTuple):
    """`line` counts from 1. `turn` and `token` count from 0, as the row's own lists do."""

    kind: str
    detail: str
    line: int | None = None
    turn: int | None = None
    token: int | None = None

    def order(self) -> tuple[int, int, int]:
        return self.line or 0, self.turn or 0, self.token or 0

    def __str__(self) -> str:
        places = [
            f"{name} {getattr(self, name)}" for name in self._fields[2:] if getattr(self, name) is not None
        ]
        return f"{', '.join(places)}: {self.detail}" if places else self.detail


def around(ids: Sequence[int], position: int, tokenizer: Tokenizer | None = None) -> str:
    """The few tokens on either side of `position`, with a bar before it."""

    def shown(tokens: Sequence[int]) -> list[str]:
        return [f"{token} {tokenizer.token_text(token)!r}" if tokenizer else str(token) for token in tokens]

    before, after = shown(ids[max(position - 2, 0) : position]), shown(ids[position : position + 3])
    return f"[{', '.join(before)} | {', '.join(after)}]"


def structure_problems(rollout: Rollout, tokenizer: Tokenizer | None, *, replayed: bool) -> Iterator[Problem]:
    """`replayed` leaves out what a replay with the model checks better."""
    if not rollout.turns:
        yield Problem(
            "no_token_ids", "the row has no token ids, so nothing in it can be checked", rollout.line
        )
    for place, turn in enumerate(rollout.turns):
        if place and not turn.extends(rollout.turns[place - 1]):
            yield _break(rollout.turns[place - 1], turn, tokenizer)._replace(line=rollout.line, turn=place)
        for kind, detail, token in _turn_problems(turn, replayed):
            yield Problem(kind, detail, rollout.line, place, token)


def _break(earlier: Turn, turn: Turn, tokenizer: Tokenizer | None) -> Problem:
    before, after = [*earlier.prompt_token_ids, *earlier.token_ids], turn.prompt_token_ids
    position = shared_length(before, after)
    changed = [span.start for span in set(earlier.images) ^ set(turn.images) if span.start < position]
    if changed:
        detail = f"the image at position {min(changed)}, or its pixels, are not those of the turn before"
        return Problem("not_contiguous", detail)
    detail = (
        f"the prompt leaves the ids of the turn before at position {position}: "
        f"{around(before, position, tokenizer)} became {around(after, position, tokenizer)}"
    )
    if tokenizer is not None:
        # Only as far as the next few tokens: a template may change the history further on as well.
        old, new = (b"".join(map(tokenizer.token_bytes, ids[position:][:4])) for ids in (before, after))
        if old and new and (old.startswith(new) or new.startswith(old)):
            return Problem("retokenised", f"{detail}, the same text in other tokens")
    return Problem("not_contiguous", detail)


def _turn_problems(turn: Turn, replayed: bool) -> Iterator[tuple[str, str, int | None]]:
    if not turn.prompt_token_ids:
        yield "no_prompt", "prompt_token_ids is empty", None
    logits = turn.logprobs_mode in ("raw_logits", "processed_logits")
    for position, value in enumerate(turn.logprobs):
        if value == _MISSING or not -1e30 < value < (1e30 if logits else 1e-5):
            yield "not_a_logprob", f"{value!r} is not the logprob of a sampled token", position
            break
    if turn.mask is not None and not (occurrences := turn.mask.occurrences(turn.token_ids)).all():
        position = int(occurrences.argmin())
        yield "mask", f"the mask lacks the sampled id {turn.token_ids[position]}", position
    edges = [0, *(edge for span in turn.weight_versions for edge in span[1:3]), len(turn.token_ids)]
    if turn.weight_versions and edges[::2] != edges[1::2]:
        yield "weight_spans", f"the spans of weights do not cover the {edges[-1]} tokens once each", None
    length = len(turn.prompt_token_ids) + len(turn.token_ids)
    routing = Routing.decode(turn.routed_experts, turn.routing_shape)
    if routing is not None and turn.routing is None:
        yield "routed_experts", f"the routed experts cover {routing.end} positions of {length} tokens", None
    if not replayed and turn.from_engine and turn.token_ids and (params := turn.params) is not None:
        # Only the model knows whether a top_k is below the vocabulary's size, and so a filter.
        certain = params.has_filter(max(turn.token_ids) + 1)
        if turn.mask is None and certain and params.return_sampling_mask:
            yield "mask", NULL_MASK, 0
        if turn.mask is not None and not params.has_filter(_NO_LIMIT):
            yield "mask", STRAY_MASK, 0
