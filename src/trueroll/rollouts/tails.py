"""A row's tail: all that follows its `response`, which is all that a score changes.

A server ends each tail with spaces, so that a late reward can be written over it in place:

    {"responses_create_params":{...},"response":{...},"trueroll":{...},"reward":null,"mask_sample":true      }
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from trueroll.core.items import Json
from trueroll.rollouts.jsonfile import dumps
from trueroll.rollouts.score import Score

_HEAD_KEYS = ("responses_create_params", "response")
_RESPONSE_END = re.compile(rb'"total_tokens":\d+\}\}(?=,)')
_REWARD_BYTES = 36  # The key, and the longest float.
_SPARE_BYTES = 256  # For a late group, and late extra keys.


def tail_of(row: Json) -> Json:
    return {key: value for key, value in row.items() if key not in _HEAD_KEYS}


def tail_json(tail: Json) -> bytes:
    """Without the row's closing brace. What a score changes comes last, so that few bytes move."""
    header = dict(tail["trueroll"])
    header |= {key: header.pop(key) for key in ("scored", "group") if key in header}
    return b"," + dumps({"trueroll": None} | tail | {"trueroll": header})[1:-2]


def reward_room(tail: Json) -> int:
    """The most bytes that rewards for the episode and for each of its turns could add."""
    return _REWARD_BYTES * (1 + len(tail["trueroll"]["turns"]))


def padded(tail: Json, size: int | None = None) -> bytes:
    """The end of a line, in `size` bytes if it fits, and by default with room for a late score."""
    text = tail_json(tail)
    width = len(text) + reward_room(tail) + _SPARE_BYTES if size is None else size - 2
    return text.ljust(width) + b"}\n"


class SplitRow(NamedTuple):
    head: bytes | memoryview
    tail: Json
    is_verbatim: bool  # The line begins with `head`. It does not if another program has saved the row.


def split_row(line: bytes) -> SplitRow | None:
    """None for a line that is no row of ours. Python's parser is used, as it keeps integers of any size."""
    with suppress(ValueError, RecursionError):
        if found := _RESPONSE_END.match(line, max(line.rfind(b'"total_tokens":'), 0)):
            tail = json.loads(b"{" + line[found.end() + 1 :])
            if "reward" in tail and "response" not in tail and _episode_of(tail) is not None:
                return SplitRow(memoryview(line)[: found.end()], tail, is_verbatim=True)
    with suppress(ValueError, RecursionError, KeyError):
        if _episode_of(row := json.loads(line)) is not None:
            head = dumps({key: row[key] for key in _HEAD_KEYS})[:-2]
            return SplitRow(head, tail_of(row), line.startswith(head))
    return None


class Written(NamedTuple):
    """An episode in a file. An id can be used again once its server has stopped."""

    episode: str
    use: int  # Of that id in the file, from 1.


def opens_use(row: Json) -> bool:
    header = row["trueroll"]
    return bool(header["branch"] == 0 and header["turns"][0]["fork"] != "closed")


def _episode_of(row: Any) -> str | None:
    match row:
        case {"trueroll": {"episode": str(episode), "branch": _, "turns": [_, *_] as turns}}:
            is_sound = all(
                isinstance(turn, dict) and type(turn.get("id")) is int and "fork" in turn for turn in turns
            )
            return episode if is_sound and episode.isprintable() else None
    return None


class Uses:
    """Tells which episode each row of a file belongs to. It must be shown the rows in order."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def of(self, row: Any) -> Written | None:
        if (episode := _episode_of(row)) is None:
            return None
        self._counts[episode] += opens_use(row)
        return Written(episode, self._counts[episode])


class LateScores:
    """Scores that are not in a file's rows yet, for one pass over the file."""

    def __init__(self, scores: Mapping[Written, Score]) -> None:
        self._scores, self._uses = scores, Uses()

    def of(self, row: Any) -> Score | None:
        written = self._uses.of(row) if self._scores else None
        return self._scores.get(written) if written else None
