"""One episode as the page's script reads it."""

import json
import math
from collections.abc import Sequence

import numpy as np

from trueroll.core.items import Json
from trueroll.core.parts import image_source, is_image_part
from trueroll.rollouts import Rollout, Turn
from trueroll.rollouts.images import held_image, placed_parts
from trueroll.viewer.gallery import Gallery
from trueroll.viewer.tree import Tree

# For each turn of a rollout: each token's recomputed logprob less the recorded one, or None if unscored.
Gaps = Sequence[Sequence[float | None]]

_OUTSIDE = 1e30  # The gap of a token that the replay could not have drawn. JSON has no infinity.
_FIELDS, _FIELD_CHARS = 12, 160
_FOLDED, _FIRST_IMAGE = -1, -2  # As in images.js.
# Its label, its text, whether the model wrote it, and if it has images, its texts and their numbers in order.
_Message = tuple[str, str, bool] | tuple[str, str, bool, tuple[str | int, ...]]


def episode(rows: Sequence[tuple[Rollout, Gaps | None]], gallery: Gallery) -> Json:
    """From the rows of its branches. The trees' `turn`s are places in `turns`."""
    first = rows[0][0]
    found = [(turn, row, gaps, place) for row, gaps in rows for place, turn in enumerate(row.turns)]
    found.sort(key=lambda entry: entry[0].id)
    numbers = {turn.id: number for number, (turn, *_) in enumerate(found)}
    tokens, messages = Tree(), Tree()
    conversations = {id(row): _conversation(row, gallery) for row, _ in rows}
    for number, (turn, row, _, place) in enumerate(found):
        fork = turn.fork and turn.fork.replace("_", " ")
        parent = None if turn.parent is None else numbers.get(turn.parent)
        tokens.add(number, _prompt(turn, gallery), turn.token_ids, fork, parent)
        conversation = conversations[id(row)]
        end = len(_instructions(row)) + sum(len(t.context) + len(t.items) for t in row.turns[: place + 1])
        reply = conversation[end - len(turn.items) : None if place == len(row.turns) - 1 else end]
        messages.add(number, conversation[: end - len(turn.items)], reply, fork, parent)
    if not found:
        inputs = len(_instructions(first)) + len(first.input)
        messages.add(0, conversations[id(first)][:inputs], conversations[id(first)][inputs:], None, None)
    return {
        "name": first.episode if first.rollout_index is None else None,  # Else it only repeats the numbers.
        "line": first.line,
        "interrupted": first.interrupted,
        "tokens": tokens.outline(),
        "messages": messages.outline(),
        "turns": [_turn(turn, row, gaps[place] if gaps else None) for turn, row, gaps, place in found],
        "fields": _fields(first),
        "settings": list(dict.fromkeys(_settings(turn) for turn, *_ in found)),
    }


def _prompt(turn: Turn, gallery: Gallery) -> Sequence[int]:
    """Each image's ids give way to its number, so that equal ids with other images are another branch."""
    atoms = list(turn.prompt_token_ids)
    for image, start, end, _ in turn.images:
        atoms[start:end] = [_FIRST_IMAGE - gallery.number(image), *[_FOLDED] * (end - start - 1)]
    return atoms


def _instructions(row: Rollout) -> list[_Message]:
    instructions = (row.row.get("responses_create_params") or {}).get("instructions")
    return [("system", _text(instructions), False)] if instructions else []


def _conversation(row: Rollout, gallery: Gallery) -> list[_Message]:
    conversation = [*_instructions(row), *(_message(item, gallery) for item in (*row.input, *row.output))]
    if row.failure:
        conversation.append(("failure", row.failure, False))
    if body := row.row.get("_ng_failure_response_body"):
        conversation.append(("failure's response", _text(body), False))
    return conversation


def _fields(rollout: Rollout) -> list[str]:
    """The task's data and the verifier's further keys: what a reader needs to judge a reward."""
    own = rollout.extra
    keys = [key for key in own if key != "agent_ref" and key[:4] != "_ng_" and own[key] is not None]
    texts = (f"{key}: {json.dumps(own[key], ensure_ascii=False)}" for key in keys[:_FIELDS])
    return [text if len(text) <= _FIELD_CHARS else text[:_FIELD_CHARS] + "…" for text in texts]


def _turn(turn: Turn, row: Rollout, gaps: Sequence[float | None] | None) -> Json:
    seed = None if turn.params is None else turn.params.seed
    return {
        "id": turn.id,
        "seed": None if seed is None else f"{seed}/{turn.sample_index}",
        "reward": turn.reward,
        "unused": row.unused,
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


def _message(item: Json, gallery: Gallery) -> _Message:
    """Any item can be shown."""
    if found := next(placed_parts([item]), None):
        (_, key, _), _ = found
        parts = tuple(
            _part(part, gallery) for part in (item[key] if isinstance(item[key], list) else [item[key]])
        )
        label = _text(item.get("role")) if key == "content" else "tool result"
        return label, "".join(part for part in parts if isinstance(part, str)), label == "assistant", parts
    match item.get("type") or "message":
        case "message":
            role = _text(item.get("role"))
            return role, _text(item.get("content")), role == "assistant"
        case "reasoning":
            return "reasoning", _text(item.get("content") or item.get("summary")), True
        case "function_call":
            return "tool call", f"{_text(item.get('name'))}({_text(item.get('arguments'))})", True
        case "function_call_output":
            return "tool result", _text(item.get("output")), False
        case other:
            return _text(other), _text(item), False


def _part(part: Json, gallery: Gallery) -> str | int:
    if not is_image_part(part):
        return _text(part, 1)
    if image := held_image(part):
        return gallery.number(image)
    source = str(image_source(part) or part.get("file_id"))
    return f"[an image that the row does not hold: {source[:_FIELD_CHARS]}]"


def _text(content: object, depth: int = 0) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and not depth:
        return "".join(_text(part, 1) for part in content)
    if isinstance(content, dict) and depth:
        text = content.get("text", content.get("refusal"))
        return text if isinstance(text, str) else f"[{content.get('type')}]"
    return json.dumps(content, ensure_ascii=False)
