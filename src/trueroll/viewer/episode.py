"""One episode as the page's script reads it."""

import json
import math
from collections.abc import Sequence

import numpy as np

from trueroll.core.items import Json
from trueroll.rollouts import Rollout, Turn
from trueroll.viewer.gallery import Numbering
from trueroll.viewer.messages import Message, messages, plain_text, shortened
from trueroll.viewer.tree import Place, Tree

# For each turn of a rollout: each token's recomputed logprob less the recorded one, or None if unscored.
Gaps = Sequence[Sequence[float | None]]

_OUTSIDE = 1e30  # The gap of a token that the replay could not have drawn. JSON has no infinity.
_FIELDS, _FIELD_CHARS = 12, 160
_FOLDED, _FIRST_IMAGE = -1, -2  # As in images.js.


def episode(rows: Sequence[tuple[Rollout, Gaps | None]], number_of: Numbering) -> Json:
    """From the rows of its branches. The trees' `turn`s are places in `turns`."""
    first = rows[0][0]
    found = [(turn, row, gaps, place) for row, gaps in rows for place, turn in enumerate(row.turns)]
    found.sort(key=lambda entry: entry[0].id)
    numbers = {turn.id: number for number, (turn, *_) in enumerate(found)}
    token_tree, message_tree = Tree(), Tree()
    conversations = {id(row): _conversation(row, number_of) for row, _ in rows}
    for number, (turn, row, _, place) in enumerate(found):
        parent = None if turn.parent is None else numbers.get(turn.parent)
        position = Place(number, parent, turn.fork, row.unused)
        token_tree.add(position, _prompt(turn, number_of), turn.token_ids)
        conversation = conversations[id(row)]
        end = len(_instructions(row)) + sum(len(t.context) + len(t.items) for t in row.turns[: place + 1])
        reply = conversation[end - len(turn.items) : None if place == len(row.turns) - 1 else end]
        message_tree.add(position, conversation[: end - len(turn.items)], reply)
    if not found:
        inputs = len(_instructions(first)) + len(first.input)
        message_tree.add(Place(0), conversations[id(first)][:inputs], conversations[id(first)][inputs:])
    return {
        "name": first.episode if first.rollout_index is None else None,  # Else it only repeats the numbers.
        "line": first.line,
        "interrupted": first.interrupted,
        "tokens": token_tree.outline(),
        "messages": message_tree.outline(),
        "turns": [_turn(turn, row, gaps[place] if gaps else None) for turn, row, gaps, place in found],
        "fields": _fields(first),
        "settings": list(dict.fromkeys(_settings(turn) for turn, *_ in found)),
    }


def _prompt(turn: Turn, number_of: Numbering) -> Sequence[int]:
    """Each image's ids give way to its number, so that equal ids with other images are another branch."""
    atoms = list(turn.prompt_token_ids)
    for image, start, end, _ in turn.images:
        atoms[start:end] = [_FIRST_IMAGE - number_of(image), *[_FOLDED] * (end - start - 1)]
    return atoms


def _instructions(row: Rollout) -> list[Message]:
    instructions = (row.row.get("responses_create_params") or {}).get("instructions")
    return [("system", plain_text(instructions), False)] if instructions else []


def _conversation(row: Rollout, number_of: Numbering) -> list[Message]:
    conversation = [*_instructions(row), *messages([*row.input, *row.output], number_of)]
    if row.failure:
        conversation.append(("failure", row.failure, False))
    if body := row.row.get("_ng_failure_response_body"):
        conversation.append(("failure's response", plain_text(body), False))
    return conversation


def _fields(rollout: Rollout) -> list[str]:
    """The task's data and the verifier's further keys: what a reader needs to judge a reward."""
    own = rollout.extra
    keys = [key for key in own if key != "agent_ref" and key[:4] != "_ng_" and own[key] is not None]
    texts = (f"{key}: {json.dumps(own[key], ensure_ascii=False)}" for key in keys[:_FIELDS])
    return [shortened(text, _FIELD_CHARS) for text in texts]


def _turn(turn: Turn, row: Rollout, gaps: Sequence[float | None] | None) -> Json:
    ends_truncated_row = row.truncated and turn is row.turns[-1]  # Gym's own rows say no more than this.
    seed = None if turn.params is None else turn.params.seed
    return {
        "id": turn.id,
        "seed": None if seed is None else f"{seed}/{turn.sample_index}",
        "reward": turn.reward,
        "unused": row.unused,
        "finish": turn.finish_reason or ("length" if ends_truncated_row else None),
        "logprobs": np.array(turn.logprobs).clip(-1e30, 1e30).astype(np.float32),
        "widths": None if turn.mask is None else np.diff(turn.mask.offsets),
        "gaps": gaps and [gap if gap is None or math.isfinite(gap) else _OUTSIDE for gap in gaps],
        "versions": [list(span[:3]) for span in turn.weight_versions],
    }


def _settings(turn: Turn) -> str:
    if (params := turn.params) is None:
        return "settings not recorded"
    names = ("top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
    used = [f"{name} {value:g}" for name, value in params.to_json().items() if name in names]
    used += [] if turn.lora_name is None else [f"adapter {turn.lora_name}"]
    return " · ".join([f"temperature {params.temperature:g}", *used, params.logprobs_mode or "unlabelled"])
