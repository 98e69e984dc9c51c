"""Rollout files of trueroll and of NeMo Gym, as typed rollouts."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

from trueroll.core import DataError, RequestError
from trueroll.core.items import ALL_TOKEN_FIELDS, TOKEN_FIELDS, Json, non_text, text_of
from trueroll.rollouts.images import SPANS_KEY, RowImages, placed_parts
from trueroll.rollouts.jsonfile import Broken
from trueroll.rollouts.records import AS_ARRAYS, AS_LISTS, Paths, StoredRow, stored_rows
from trueroll.rollouts.rows import NewerFormatError, check_format
from trueroll.rollouts.score import FORMAT_KEYS
from trueroll.rollouts.turn import Turn, parse_turn, typed

_log = logging.getLogger("trueroll")
_TURN_KEYS = (*ALL_TOKEN_FIELDS, SPANS_KEY)


@dataclass(frozen=True, kw_only=True)
class Rollout:
    row: Json  # As stored.
    line: int = 0  # In its file, from 1. The rows of a store, and of further files, are numbered on.
    turns: list[Turn]  # The model calls that have token ids. Each of them carries loss in this row.
    input: list[Json]  # Responses items.
    output: list[Json]
    reward: float | None  # None: unscored, or a reward that the row marks as no measurement.
    task_index: int | None = None
    rollout_index: int | None = None
    group: str | None = None  # Of attempts at one task: the name that a client gave, or the task's index.
    episode: str | None = None
    branch: int = 0  # An episode that forks has one row per branch, each with the episode's reward.
    branches: int = 1
    unused: bool = False  # The agent threw this reply away.
    interrupted: bool = False  # The episode had not ended: its server was killed, or is still running.
    truncated: bool = False
    failure: str | None = None  # For a row of a failures file.

    @classmethod
    def from_row(cls, row: object, line: int = 0) -> Self:
        """Raises DataError, whose message is a clause that says what is wrong."""
        if not isinstance(row, dict):
            raise DataError(f"the row is {row!r:.40}, not a JSON object")
        header = typed(row, "trueroll", dict) or {}
        if header:
            check_format(header)
        response, failure = typed(row, "response", dict), row.get("_ng_failure_class")
        if response is None and failure is None:
            raise DataError("the row has no `response`, so it is not a rollout (is this a task file?)")
        request = typed(row, "responses_create_params", dict) or {}
        given = typed(request, "input", list, str) or []
        given = [{"type": "message", "role": "user", "content": given}] if isinstance(given, str) else given
        output = typed(response or {}, "output", list) or []
        if not all(isinstance(item, dict) for item in (*given, *output)):
            raise DataError("an item of the input or the output is not a JSON object")
        reward = None if row.get("mask_sample") is True else typed(row, "reward", float, int, bool)
        details = typed(response or {}, "incomplete_details", dict) or {}
        try:
            turns = _turns(given, output, typed(request, "tools", list) or [], header)
        except RequestError as error:
            raise DataError(str(error).rstrip(".")) from None
        task = row.get("_ng_task_index")
        task_index = _index(task)
        # A label that is no index still says which rollouts are attempts at one task.
        task_name = str(task_index) if task_index is not None else _label(task)
        return cls(
            row=row,
            line=line,
            turns=turns,
            input=given,
            output=output,
            reward=float(reward) if reward is not None and abs(reward) <= sys.float_info.max else None,
            task_index=task_index,
            rollout_index=_index(row.get("_ng_rollout_index")),
            group=typed(header, "group", str) or task_name,
            episode=typed(header, "episode", str),
            branch=typed(header, "branch", int) or 0,
            branches=typed(header, "branches", int) or 1,
            unused=typed(header, "unused", bool) or False,
            interrupted=typed(header, "interrupted", bool) or False,
            truncated=details.get("reason") == "max_output_tokens",
            failure=None if failure is None else str(row.get("_ng_failure_message") or failure),
        )

    @property
    def breaks(self) -> list[int]:
        """The places in `turns` whose prompt does not extend the turn before. Our own rows have none."""
        return [place for place, (a, b) in enumerate(pairwise(self.turns), 1) if not b.extends(a)]

    @property
    def extra(self) -> Json:
        """The task's, the verifier's and the episode's own keys."""
        indices = [
            key for key in ("_ng_task_index", "_ng_rollout_index") if _index(self.row.get(key)) is not None
        ]
        ours = (*FORMAT_KEYS, "mask_sample", *indices)
        return {key: value for key, value in self.row.items() if key not in ours}

    @property
    def has_reply(self) -> bool:
        """Whether the model wrote anything, with token ids or without."""
        acted = any(item.get("type") in ("reasoning", "function_call") for item in self.output)
        return acted or any(last_text([item], "assistant") for item in self.output)

    @property
    def name(self) -> str:
        """For errors."""
        return f"the rollout on line {self.line}" if self.line else "a rollout"

    @property
    def has_unplaced_images(self) -> bool:
        """Whether a turn follows an image and has no spans, as in a row that another server wrote."""
        follows_image = False
        for turn in self.turns:
            follows_image = follows_image or any(placed_parts([*turn.context, *turn.items]))
            if follows_image and not turn.images:
                return True
        return False

    @property
    def non_text(self) -> str | None:
        """Names the first file, sound or unplaced image. The model saw it, and the turns do not hold it."""
        find = partial(non_text, skip_images=not self.has_unplaced_images)
        return find("input", self.input) or find("response.output", self.output)

    def require_whole(self) -> None:
        """Refuses a rollout whose turns do not hold all that the model saw."""
        if not (found := self.non_text):
            return
        if self.has_unplaced_images:
            raise DataError(
                f"In {self.name}, {found}, and the row does not say which token ids stand for its images. To "
                "locate them, name the model that sampled it: --model, or image_processor= for a batch."
            )
        raise DataError(
            f"In {self.name}, {found}. Only text and images are supported: the token ids do not hold all "
            "that the model saw. Remove those rows."
        )

    @property
    def text(self) -> str:
        """The text of the assistant's last message."""
        return last_text(self.output, "assistant")

    @property
    def question(self) -> str:
        """The text of the input's last user message."""
        return last_text(self.input, "user")


def last_text(items: list[Json], role: str) -> str:
    said = (item for item in reversed(items) if item.get("role") == role)
    try:
        return text_of(next(said, {}).get("content"))
    except RequestError:  # Parts that are not text.
        return ""


def _index(value: object) -> int | None:
    """pandas makes floats of a column with gaps, and a table may hold text. All else stays in `extra`."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    return value if type(value) is int and -(2**63) <= value < 2**63 else None


def _label(value: object) -> str | None:
    if type(value) not in (str, int):
        return None
    return str(value).encode(errors="backslashreplace").decode() or None  # Parquet takes no lone surrogate.


def _turns(given: list[Json], output: list[Json], tools: list[Json], header: Json) -> list[Turn]:
    ends = [place for place, item in enumerate(output) if any(item.get(key) for key in TOKEN_FIELDS)]
    entries = typed(header, "turns", list)
    if entries is None:
        entries = [{"id": place, "parent": place - 1 if place else None} for place in range(len(ends))]
    if len(entries) != len(ends) or not all(isinstance(entry, dict) for entry in entries):
        raise DataError(f"{len(ends)} items have token ids, but trueroll.turns has {len(entries)} entries")
    turns: list[Turn] = []
    images = RowImages([*given, *output])
    after = 0
    for end, entry in zip(ends, entries, strict=True):
        start = end
        while start > after and _is_reply(output[start - 1]):
            start -= 1
        context = output[after:start] if turns else given + output[:start]
        final = {key: value for key, value in output[end].items() if key not in _TURN_KEYS}
        items = [*output[start:end], final]
        spans = images.spans(output[end].get(SPANS_KEY))
        turns.append(parse_turn(output[end], entry, header, spans, context=context, items=items, tools=tools))
        after = end + 1
    return turns


def _is_reply(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")


def read_rollouts(
    path: Paths,
    *,
    on_error: Callable[[int, str], None] | None = None,
    on_note: Callable[[str], None] = _log.warning,
    on_cut_short: Callable[[str], None] | None = None,
    arrays: bool = False,
) -> Iterator[Rollout]:
    """The rollouts of a JSONL file or a store, one in memory at a time, with any episodes that are open.

    `path` may also be a list of paths, a folder or a pattern such as `run-*.db`. Lines are then numbered on
    from file to file, and `on_note` is told where each file begins.

    A bad row raises DataError, or goes to `on_error(line, reason)` and is skipped. What a kill leaves (a torn
    last line, open episodes) is no error: `on_note` is told. If no store holds the torn row, so that it is
    lost, `on_cut_short` is told instead. A newer format is always refused.

    With `arrays`, ids and logprobs may be memoryviews, in `row` too, which is then not JSON. That is faster.
    """
    rows = stored_rows(path, on_note, on_cut_short, AS_ARRAYS if arrays else AS_LISTS)
    return checked_rollouts(rows, on_error)


def checked_rollouts(
    rows: Iterable[StoredRow], on_error: Callable[[int, str], None] | None = None
) -> Iterator[Rollout]:
    for file, line_in_file, line, row, late_score in rows:
        try:
            if isinstance(row, Broken):
                raise DataError(row.reason)
            rollout = Rollout.from_row(row, line)
            if late_score is not None:
                late_score.apply(row)
                rollout = Rollout.from_row(row, line)
        except NewerFormatError as error:
            raise DataError(f"{file}, line {line_in_file}: {error}. Upgrade trueroll.") from None
        except DataError as error:
            if on_error is None:
                raise DataError(f"{file}, line {line_in_file}: {error}. Repair or remove that row.") from None
            on_error(line, str(error))
        else:
            yield rollout
