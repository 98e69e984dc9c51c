"""Tasks: NeMo Gym rows, rollout rows, and plain rows with a prompt or messages and an optional answer."""

import copy
import hashlib
import json
import sqlite3
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from trueroll.collect.columns import (
    NO_COLUMN,
    REQUEST,
    Cell,
    ColumnError,
    Columns,
    column_key,
    decode_cells,
    lookup,
)
from trueroll.collect.images import TaskImages, with_images
from trueroll.collect.options import TaskOptions
from trueroll.collect.tables import TableRow, given_rows, table_rows
from trueroll.core import DataError, RequestError
from trueroll.core.items import (
    ALL_TOKEN_FIELDS,
    Json,
    extra_body_of,
    json_object,
    text_of,
    to_flat_tools,
    to_items,
    to_messages,
    with_ids,
)
from trueroll.core.messages import Message, read_messages
from trueroll.core.parts import ImageReader, embedded_image, holds_image
from trueroll.rollouts.images import SPANS_KEY
from trueroll.rollouts.jsonfile import Broken
from trueroll.rollouts.rows import NewerFormatError, check_format
from trueroll.vision import ImageLimits

TaskSource = str | Path | Iterable[Mapping[str, Any]]  # A file, or its rows.
RESET_ITEMS = "reset_items"  # In a row's `trueroll` object: how many items at the input's end `reset` wrote.
_MAX_DEPTH = 100
_SURROGATE = "its text holds half of a surrogate pair, which is no character"
_TOKEN_KEYS = (*ALL_TOKEN_FIELDS, SPANS_KEY)
# What a collector or a verifier adds to a task.
_RESULT_KEYS = (
    "response",
    "reward",
    "reward_components",
    "reward_extra_info",
    "mask_sample",
    "failure_kind",
    "failure_reason",
    "trueroll",
)


class EnvironmentClassError(DataError):
    """A task shows up a fault that is to be repaired in the environment, and not in the task's row."""


@dataclass(frozen=True)
class Task:
    index: int
    place: str  # Such as "tasks.jsonl, line 3".
    row: Json  # In Gym's form: `responses_create_params`, and the environment's data with any `answer`.
    text_prompt: bool = False  # The file had the prompt as plain text, not as messages.
    reset_items: int = 0

    @property
    def request(self) -> Json:
        return self.row[REQUEST]

    @cached_property
    def options(self) -> TaskOptions:
        return TaskOptions.of(self.request)

    @property
    def messages(self) -> list[Any]:
        """A copy, since each rollout adds to its own."""
        return copy.deepcopy(list(self.options.call.messages))

    @property
    def prefill(self) -> Json | None:
        """A last assistant message, which the first reply continues. One that calls tools is complete."""
        last = (self.messages or [{}])[-1]
        return last if last.get("role") == "assistant" and not last.get("tool_calls") else None

    def with_template_variables(self, defaults: Mapping[str, Any]) -> "Task":
        """The task's own variables win."""
        if not defaults:
            return self
        variables = {**defaults, **(self.options.call.template_variables or {})}
        return replace(self, row=self.row | {REQUEST: self.request | {"chat_template_kwargs": variables}})

    def followed_by(self, messages: list[Json]) -> "Task":
        """With the messages that an environment's `reset` has written."""
        task = self
        if messages:
            given = self.request["input"]
            if isinstance(given, str):
                given = to_items([{"role": "user", "content": given}]) if given else []
            added = with_ids(to_items(_chat_messages(messages)), "reset")
            row = self.row | {REQUEST: self.request | {"input": [*given, *added]}}
            task = replace(self, row=row, text_prompt=False, reset_items=len(added))
        if _is_empty(task.messages):
            raise RequestError("The task has no prompt, and the environment's reset wrote none.")
        return task


class TaskFile:
    """Reads and checks every task before the run, into a temporary database, so memory stays flat."""

    def __init__(
        self,
        source: TaskSource,
        *,
        prompt_column: str | None = None,
        answer_column: str | None = None,
        encoding: str | None = None,
        limit: int | None = None,
        check: Callable[[Task], None] = lambda task: None,
        image_limits: ImageLimits | None = None,
        needs_prompt: bool = True,
    ) -> None:
        path = Path(source) if isinstance(source, str | Path) else None
        self.name = str(path or "`tasks`")
        self.count = 0
        self.answered = 0
        self._columns = Columns(prompt_column, answer_column, needs_prompt)
        self._needs_prompt = needs_prompt
        self._prompt_columns: Counter[str] = Counter()  # How many tasks took each.
        self._answer_columns: Counter[str] = Counter()
        self.prefilled = 0
        self.with_images = 0
        self._images = TaskImages(path or Path("tasks"), image_limits or ImageLimits())
        self._digest = hashlib.sha256()
        self._db = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._db.close)
        try:
            self._db.execute("CREATE TABLE tasks (number INTEGER UNIQUE, digest, place, row, text_prompt)")
            self._db.execute("CREATE INDEX by_digest ON tasks (digest)")
            rows = given_rows(source) if path is None else table_rows(path, self._columns, encoding)
            with closing(rows):
                for entry in rows:
                    self._add(entry, check)
                    if self.count == limit:
                        break
        except sqlite3.Error as error:
            raise DataError(f"Cannot hold the tasks in a temporary file: {error}. Check TMPDIR.") from None
        if not self.count:
            raise DataError(f'{self.name} holds no tasks. A task is a line such as {{"prompt": "Hi"}}.')
        if answer_column not in (None, NO_COLUMN) and not self.answered:
            raise DataError(f"No task in {self.name} has {answer_column!r}. Check --answer-column.")

    @property
    def digest(self) -> str:
        """A hash of the tasks as they were understood, which is the same for every way of saving them."""
        return self._digest.hexdigest()[:16]

    def describe(self) -> str:
        """Which columns were taken."""

        def listed(columns: Counter[str]) -> str:
            return " and ".join(
                f"{name!r}" + ("" if count == self.count else f" ({count:,})")
                for name, count in columns.items()
            )

        facts = [f"prompts from {listed(self._prompt_columns)}"] if self._prompt_columns else []
        if unprompted := self.count - self._prompt_columns.total():
            facts.append(f"no prompt in {unprompted:,}")
        facts.append(f"answers from {listed(self._answer_columns)}" if self.answered else "no answers")
        if self.with_images:
            facts.append(f"images in {self.with_images:,}")
        if self.prefilled:
            facts.append(f"a last assistant message is continued ({self.prefilled:,})")
        return f"{self.count:,} task{'s' * (self.count != 1)} in {self.name}: {', '.join(facts)}."

    def __iter__(self) -> Iterator[Task]:
        query = "SELECT number, place, row, text_prompt FROM tasks ORDER BY rowid"
        for index, place, row, text_prompt in self._db.execute(query):
            yield Task(index, f"{self.name}, {place}", json.loads(row), bool(text_prompt))

    def _add(self, entry: TableRow, check: Callable[[Task], None]) -> None:
        """Store the row's task, unless the row is a further rollout of a task that is already stored."""
        place, raw, header = entry
        try:
            if isinstance(raw, Broken):
                raise DataError(raw.reason)
            if not isinstance(raw, dict):
                raise DataError(f"the row is {raw!r:.40}, not an object with a prompt")
            _check_depth(raw)
            row, prompt, answer = self._gym_row(raw, header or raw)
            _check_depth(row)  # A decoded cell adds levels.
            if (index := self._index(raw, digest := _identity(row, raw))) is None:
                return
            task = Task(index, place, row, text_prompt=prompt is not None and isinstance(prompt.value, str))
            messages = task.messages
            has_images = any(map(holds_image, messages))
            if self._needs_prompt and _is_empty(messages):
                raise DataError("the prompt is empty, and no --env has a reset() that could write it")
            check(task)
            text = json.dumps(row, ensure_ascii=False, default=_as_json).encode()
        except NewerFormatError as error:
            raise DataError(f"{self.name}, {place}: {error}. Upgrade trueroll.") from None
        except (ColumnError, EnvironmentClassError) as error:
            raise DataError(f"{self.name}, {place}: {error}") from None
        except (DataError, RequestError, RecursionError, UnicodeError) as error:
            reasons = {RecursionError: "the row is nested too deeply", UnicodeEncodeError: _SURROGATE}
            reason = reasons.get(type(error)) or str(error).rstrip(".")
            raise DataError(f"{self.name}, {place}: {reason}. Repair or remove that row.") from None
        self._db.execute(
            "INSERT INTO tasks VALUES (?, ?, ?, ?, ?)", (index, digest, place, text, task.text_prompt)
        )
        self._digest.update(_digest([index, row]))
        self.count += 1
        if prompt is not None:
            self._prompt_columns[prompt.column] += 1
        self.with_images += has_images
        self.prefilled += task.prefill is not None
        if answer is not None:
            self.answered += 1
            self._answer_columns[answer.column] += 1

    def _index(self, raw: Json, digest: bytes) -> int | None:
        given = raw.get("_ng_task_index")
        if given is None and _is_rollout(raw):  # Rollouts without an index are told apart by content.
            seen = self._db.execute("SELECT 1 FROM tasks WHERE digest = ?", (digest,)).fetchone()
            return None if seen else self.count
        if isinstance(given, str) and given.isdecimal() and len(given) < 20:
            given = int(given)
        if given is not None and not (type(given) is int and 0 <= given < 2**63):
            raise DataError(f"_ng_task_index is {given!r:.40}, not a whole number from 0")
        index = self.count if given is None else given
        earlier = self._db.execute("SELECT digest, place FROM tasks WHERE number = ?", (index,)).fetchone()
        if earlier and (given is None or earlier[0] != digest):
            raise DataError(f"this task and the one on {earlier[1]} differ, but both have the index {index}")
        return None if earlier else index

    def _gym_row(self, raw: Json, header: Collection[str]) -> tuple[Json, Cell | None, Cell | None]:
        """The row, and the cells that were taken for its prompt and its answer."""
        if isinstance(ours := raw.get("trueroll"), dict):
            check_format(ours)
        dropped = _RESULT_KEYS if _is_rollout(raw) else ()
        row = {key: raw[key] for key in raw if key not in dropped and not key.startswith("_ng_")}
        if request := lookup(row, REQUEST):
            # A Gym row's other columns belong to the environment, to which an `image` is a container.
            row |= decode_cells({request.column: request.value})
        else:
            row = decode_cells(row)
        prompt, answer = self._columns.prompt(row), self._columns.answer(row, header)
        if prompt is not None:
            row.pop(prompt.column, None)
        if prompt is not None and column_key(prompt.column) == REQUEST:
            clean = _clean_request(prompt.value)
            written = ours.get(RESET_ITEMS) if isinstance(ours, dict) else None
            if isinstance(written, int) and written > 0:  # The environment will write them again.
                clean["input"] = clean["input"][:-written]
            if isinstance(clean["input"], list):
                self._images.embed(clean["input"])
        else:
            clean = _clean_request(self._take_request(row, prompt))
        for name in [name for name in row if column_key(name) in ("answer", REQUEST)]:
            del row[name]
        if answer is not None:
            row["answer"] = answer.value
        return {REQUEST: clean, **row}, prompt, answer

    def _take_request(self, row: Json, prompt: Cell | None) -> Json:
        """A plain row's request, into which its images and its tools move."""
        messages = [] if prompt is None else _prompt_messages(prompt)
        # A Gym row's other columns belong to the environment, even if --prompt-column names one of them.
        column = None if prompt is None or lookup(row, REQUEST) else self._images.take_column(row)
        if column and column[1]:
            messages = with_images(messages, *column)
        items = to_items(_chat_messages(messages, self._images.read)) if messages else []
        request: Json = {"input": with_ids(items, "task")}
        if tools := lookup(row, "tools"):
            request["tools"] = row.pop(tools.column)
        if kwargs := lookup(row, "chat_template_kwargs"):  # TRL's column. Gym's metadata holds only text.
            request["metadata"] = {"chat_template_kwargs": json.dumps(json_object(*kwargs))}
        return request


def _check_depth(row: Json) -> None:
    level: list[Any] = [row]
    for _ in range(_MAX_DEPTH):
        inside = (
            value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer)
        )
        if not (level := [value for value in inside if isinstance(value, dict | list)]):
            return
    raise DataError(f"the row is nested too deeply: more than {_MAX_DEPTH} levels")


def _is_empty(messages: list[Json]) -> bool:
    return not any(
        holds_image(said) or text_of(said["content"]) or said.get("tool_calls") for said in messages
    )


def _is_rollout(raw: Json) -> bool:
    return raw.get(REQUEST) is not None and (raw.get("response") is not None or "_ng_failure_class" in raw)


def _prompt_messages(prompt: Cell) -> list[Any]:
    if isinstance(prompt.value, list):
        return prompt.value
    if not isinstance(prompt.value, str) or not prompt.value.strip():
        raise DataError(f"{prompt.column} is {prompt.value!r:.40}, not text or a list of messages")
    return [{"role": "user", "content": prompt.value}]


def _chat_messages(given: list[Any], read_image: ImageReader = embedded_image) -> list[Message]:
    """As the chat route reads them. In a row, though, an assistant's parts join with nothing between."""
    read = read_messages(given, read_image)
    for place, (first, second) in enumerate(pairwise(read)):
        only_adds_calls = not (second.content or second.reasoning)
        if first.role == second.role == "assistant" and not only_adds_calls:
            raise DataError(
                f"messages[{place}] and the next are both the assistant's, and a rollout row would hold them "
                "as one; join them"
            )
    for place, message in enumerate(read):
        if message.role == "user" and not message.parts:  # Its text may be under another key.
            raise DataError(f"messages[{place}] has no `content`")
    return read


def _clean_request(request: object) -> Json:
    """Without nulls, and without token ids from whichever model once answered part of the input."""
    if not isinstance(request, dict) or request.get("input") is None:
        raise DataError(f"{REQUEST} is {request!r:.40}, not an object with an `input`")
    clean = {key: value for key, value in request.items() if value is not None}
    if isinstance(limit := clean.get("max_output_tokens"), float) and limit.is_integer():
        clean["max_output_tokens"] = int(limit)  # pandas makes floats of a column with gaps.
    to_messages(clean["input"])  # Refuses the kinds of item that a row cannot hold.
    if isinstance(clean["input"], list):
        clean["input"] = [
            {key: value for key, value in item.items() if value is not None and key not in _TOKEN_KEYS}
            for item in clean["input"]
        ]
    if "tools" in clean:
        clean["tools"] = to_flat_tools(clean["tools"])
    return clean


def _as_json(value: object) -> str:
    """For Parquet's dates and decimals."""
    if isinstance(value, bytes):
        raise DataError("it holds binary data outside a column named `image` or `images`")
    return str(value)


def _identity(row: Json, raw: Json) -> bytes:
    """What the rows of one task have in common. A verifier's keys differ, and so may Gym's seeds."""
    request = dict(row[REQUEST])
    unseeded = {"extra_body": extra_body_of(request) | {"seed": None}}
    request["metadata"] = json_object("metadata", request.get("metadata")) | unseeded
    return _digest([request, row.get("answer")] if _is_rollout(raw) else row | {REQUEST: request})


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_as_json).encode()).digest()
