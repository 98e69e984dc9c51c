"""An episode's turns as NeMo Gym rollout rows.

Each row is contiguous, and each sampled token is in exactly one row. A turn that another row trains on
appears as plain items, without token fields, so a trainer that knows only Gym's format cannot count it twice.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from trueroll.core import DataError, Image, RequestError
from trueroll.core.items import Json, text_of, with_ids
from trueroll.rollouts.images import SPANS_KEY, StoredSpan, encoded, held_digests, with_data_urls
from trueroll.rollouts.jsonfile import dumps, loads
from trueroll.rollouts.score import Score
from trueroll.rollouts.turn import Turn, origin, replay_entry, token_fields

FORMAT = 1  # Of a row. A store has a format of its own.
IMAGE_FORMAT = 3  # Of a row, an export or a store with images, which earlier readers must not take for text.


def check_format(header: Json) -> None:
    version = header.get("format")
    if type(version) is not int or version < 1:
        raise DataError(f"the format version is {version!r:.40}, not a whole number from 1")
    if version > IMAGE_FORMAT:
        raise NewerFormatError(f"the row has format {version}, and this release reads up to {IMAGE_FORMAT}")


class NewerFormatError(DataError):
    """A later release wrote the row, so no reader may skip it as damaged."""


def is_torn_row(line: bytes) -> bool:
    """Whether a line is the beginning of a row of ours, as a kill leaves it, and not someone else's data."""
    opening = b'{"responses_create_params":'
    if line.endswith(b"\n") or not opening.startswith(line[: len(opening)].rstrip(b"\0")):
        return False
    try:
        loads(line)
    except (ValueError, RecursionError):
        return True
    return False


@dataclass(frozen=True, kw_only=True)
class RowTurn:
    """What rows are made from. A long episode's token fields do not fit in memory, so they come on demand."""

    entry: Json  # As in `trueroll.turns`.
    origin: Json
    context: Sequence[Json]
    items: Sequence[Json]
    tools: Sequence[Json]
    prompt_length: int
    output_length: int
    extends_parent: bool  # Its prompt begins with the parent's prompt and output.
    prompt_key: Callable[[], Hashable]  # Equal for equal ids.
    token_fields: Callable[[], Json]
    spans: Callable[[], Sequence[StoredSpan]]  # Of the prompt's images.
    image: Callable[[str], Image]  # One of those, by its digest.

    @classmethod
    def of(cls, turn: Turn, parent: Turn | None = None) -> Self:
        return cls(
            entry=replay_entry(turn),
            origin=origin(turn),
            context=turn.context,
            items=turn.items,
            tools=turn.tools,
            prompt_length=len(turn.prompt_token_ids),
            output_length=len(turn.token_ids),
            extends_parent=parent is not None and turn.extends(parent),
            prompt_key=partial(tuple, turn.prompt_token_ids),
            token_fields=partial(token_fields, turn),
            spans=lambda: list(map(StoredSpan.of, turn.images)),
            image={span.image.digest: span.image for span in turn.images}.__getitem__,
        )

    @property
    def id(self) -> int:
        return int(self.entry["id"])

    @property
    def parent(self) -> int | None:
        parent: int | None = self.entry["parent"]
        return parent


def episode_rows(
    turns: Sequence[Turn],
    *,
    episode: str,
    reward: float | None = None,
    extra: Mapping[str, Any] | None = None,
    request: Json | None = None,
    tail: Sequence[Json] = (),
    out_of_context: bool = False,
    notes: Mapping[str, Any] | None = None,
    group: str | None = None,
    turn_rewards: Mapping[int, float] | None = None,
) -> list[Json]:
    """One row per branch of the tree. A reward of None marks the rows as unscored.

    `extra` are further keys for each row, and `notes` for its `trueroll` object. `request` is the task's own
    `responses_create_params`, in place of the first turn's context. `tail` are items after the last turn,
    and `out_of_context` says that they left no room for another.
    """
    by_id: dict[int | None, Turn] = {turn.id: turn for turn in turns}
    rows = lazy_rows(
        [RowTurn.of(turn, by_id.get(turn.parent)) for turn in turns],
        episode,
        Score(reward, extra or {}, group, turn_rewards or {}),
        request=request,
        tail=tail,
        out_of_context=out_of_context,
        notes=notes,
    )
    return list(map(_filled, rows))


def gym_row(path: Sequence[Turn], name: str, request: Json | None = None, **ending: Any) -> Json:
    """The request and the response of one conversation. `ending` is as in `episode_rows`."""
    return _filled(_conversation(list(map(RowTurn.of, path)), name, request, **ending))


def _filled(row: Json) -> Json:
    row["response"]["output"] = list(row["response"]["output"])
    return row


def lazy_rows(
    turns: Sequence[RowTurn],
    episode: str,
    score: Score,
    *,
    request: Json | None = None,
    tail: Sequence[Json] = (),
    out_of_context: bool = False,
    notes: Mapping[str, Any] | None = None,
) -> Iterator[Json]:
    """As `episode_rows`, but each row's `response.output` is an iterator, for `row_head` to write."""
    by_id = {turn.id: turn for turn in sorted(turns, key=lambda turn: turn.id)}
    joined = {key for key, turn in by_id.items() if turn.extends_parent}
    for key, turn in by_id.items():
        if turn.parent in by_id and key not in joined and turn.entry["fork"] is None:
            by_id[key] = replace(turn, entry=turn.entry | {"fork": "prefix_mismatch"})
    unused = _unused(list(by_id.values()))
    inner = {by_id[key].parent for key in joined - unused}  # An unused row must train on no other turn.
    ends = sorted((key for key in by_id if key not in inner), key=lambda key: key in unused)

    claimed: set[int] = set()
    for branch, end in enumerate(ends):
        path = [by_id[end]]
        while (parent := path[-1].parent) is not None and parent in by_id and parent < path[-1].id:
            path.append(by_id[parent])
        trained = 1
        while trained < len(path) and path[trained - 1].id in joined and path[trained].id not in claimed:
            trained += 1
        claimed.update(turn.id for turn in path[:trained])
        path.reverse()
        ending: Json = {"tail": tail, "out_of_context": out_of_context} if end == max(by_id) else {}
        row = _conversation(path, f"{episode}/{branch}", request, shared=len(path) - trained, **ending)
        has_images = any("image_count" in turn.entry for turn in path[-trained:])
        row["trueroll"] = {
            "format": IMAGE_FORMAT if has_images else FORMAT,
            **path[-1].origin,
            "episode": episode,
            "branch": branch,
            "branches": len(ends),
            "unused": end in unused,
            "scored": False,
            **(notes or {}),
            "turns": [dict(turn.entry) for turn in path[-trained:]],
        }
        score.apply(row)
        yield row


def row_head(row: Json) -> Iterator[bytes]:
    """A row's JSON up to the end of its `response`, an item at a time. tails.py writes the rest."""
    response = dict(row["response"])
    output, usage = response.pop("output"), response.pop("usage")
    opening = dumps({"responses_create_params": row["responses_create_params"], "response": response})
    yield opening.removesuffix(b"}}\n") + b',"output":['
    for place, item in enumerate(output):
        yield (b"," if place else b"") + dumps(item)[:-1]
    yield b'],"usage":' + dumps(usage)[:-1] + b"}"


def _unused(turns: Sequence[RowTurn]) -> set[int]:
    """Replies that the agent threw away: it asked again, or went on from another reply or from none.

    The n samples of one request differ in their sample index, so none is the retry of another.
    """
    parents = {turn.parent for turn in turns}
    ends = [turn for turn in turns if turn.id not in parents]
    if len(ends) < 2:
        return set()
    prompts = {turn.id: (turn.prompt_key(), *turn.spans()) for turn in turns}
    followed = {prompts[turn.id] for turn in turns if turn.id in parents}
    last_tries = set({(prompts[turn.id], turn.entry["sample_index"]): turn.id for turn in turns}.values())
    siblings = defaultdict(list)
    for turn in turns:
        siblings[turn.parent].append((turn.id, _said(turn.context)))
    return {
        turn.id
        for turn in ends
        if prompts[turn.id] in followed
        or turn.id not in last_tries
        or _passed_over(turn, siblings[turn.parent])
    }


def _passed_over(turn: RowTurn, siblings: Sequence[tuple[int, list[tuple[str, str]]]]) -> bool:
    """Whether a later turn has this one's context and then more, as an error, in place of its reply."""
    own = _said(turn.context)
    additions = (
        said[len(own) :] for other_id, said in siblings if other_id > turn.id and said[: len(own)] == own
    )
    return bool(own) and any(
        added and added[0][0] != "assistant" and not _quotes(added, turn) for added in additions
    )


def _quotes(said: Sequence[tuple[str, str]], turn: RowTurn) -> bool:
    """Some agents go on from a reply by pasting it into one growing prompt, after a label at most."""
    messages = (item for item in turn.items if item.get("role") == "assistant")
    try:
        reply = "".join(text_of(item.get("content")) for item in messages).strip()
    except RequestError:  # Parts that are not text.
        return False
    text = "".join(f"\n{line}" for _, line in said) + "\n"
    return bool(reply) and any(f"{space}{reply}\n" in text for space in " \n")


def _said(items: Sequence[Json]) -> list[tuple[str, str]]:
    """Each line with its speaker, since some protocols join a speaker's messages."""
    said = []
    for item in items:
        speaker = "tool" if item.get("type") == "function_call_output" else item.get("role", "assistant")
        text = item.get("content", item.get("output"))
        said += [(speaker, line) for line in str(text).split("\n")]
    return said


def _conversation(
    path: Sequence[RowTurn],
    name: str,
    request: Json | None = None,
    *,
    tail: Sequence[Json] = (),
    out_of_context: bool = False,
    shared: int = 0,
) -> Json:
    """The request and the response of one conversation. Its first `shared` turns get no token fields."""
    stem = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]
    last, trained = path[-1], path[shared:]
    output: list[Json] = []
    token_holders: dict[int, RowTurn] = {}  # By the place of the turn's last item.
    for place, turn in enumerate(path):
        output += [*(turn.context if place else ()), *turn.items]
        if place >= shared:
            token_holders[len(output) - 1] = turn
    output += tail
    given = path[0].context if request is None else request.get("input")
    held: set[str] = set()
    if any("image_count" in turn.entry for turn in trained):
        held = held_digests([*given, *output] if isinstance(given, list | tuple) else output)
    if request is None:
        request = {
            "input": with_data_urls(with_ids(path[0].context, f"{stem}_in")),
            "tools": list(last.tools),
        }
    truncated = out_of_context or last.entry["finish_reason"] == "length"
    read = sum(turn.prompt_length for turn in trained)
    written = sum(turn.output_length for turn in trained)
    response = {
        "id": f"resp_{stem}",
        "object": "response",
        "created_at": 0,  # No clock: two runs with one seed give the same rows.
        "model": last.entry.get("lora_name") or last.origin["model"] or "",
        "status": "incomplete" if truncated or last.entry["finish_reason"] == "abort" else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
        "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
        "tool_choice": request.get("tool_choice") or "auto",
        "tools": request.get("tools") or [],
        "output": _output_items(with_ids(output, stem), token_holders, held),
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        },
    }
    return {"responses_create_params": request, "response": response}


def _output_items(
    items: Sequence[Json], token_holders: Mapping[int, RowTurn], held: set[str]
) -> Iterator[Json]:
    """`held` are the digests of the images that the row's items hold. A span brings any other, once."""
    for place, stored in enumerate(items):
        [item] = with_data_urls([stored])
        if turn := token_holders.get(place):
            item = item | turn.token_fields()
            for span in turn.spans():
                entry = span.to_json()
                if span.digest not in held:
                    entry["data"] = encoded(turn.image(span.digest))
                    held.add(span.digest)
                item.setdefault(SPANS_KEY, []).append(entry)
        yield item
