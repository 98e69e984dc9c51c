"""Tasks: NeMo Gym rows, rollout rows, and plain rows with a prompt or messages and an optional answer."""

import hashlib
import json
import math
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from trueroll.collect.options import TaskOptions, json_object
from trueroll.collect.tables import column_key, table_rows
from trueroll.core import DataError, RequestError
from trueroll.core.items import TOKEN_FIELDS, Json, to_flat_tools, to_items, to_messages, with_ids
from trueroll.rollouts.jsonfile import Broken
from trueroll.rollouts.rows import NewerFormatError, check_format

REQUEST = "responses_create_params"
_MAX_DEPTH = 100
_SURROGATE = "its text holds half of a surrogate pair, which is no character"
_PROMPT_COLUMNS = (REQUEST, "messages", "prompt")
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
# What a collector or a verifier adds to a task.
_RESULT_KEYS = (
    "response",
    "reward",
    "reward_components",
    "mask_sample",
    "failure_kind",
    "failure_reason",
    "trueroll",
)


@dataclass(frozen=True)
class Task:
    index: int
    place: str  # Such as "tasks.jsonl, line 3".
    row: Json  # In Gym's form: `responses_create_params`, and the environment's data with any `answer`.

    @property
    def request(self) -> Json:
        return self.row[REQUEST]

    @property
    def messages(self) -> list[Json]:
        return to_messages(self.request["input"], self.request.get("instructions"))


class TaskFile:
    """Reads and checks every task before the run, into a temporary database, so memory stays flat."""

    def __init__(
        self,
        path: str | Path,
        *,
        prompt_column: str | None = None,
        answer_column: str | None = None,
        encoding: str | None = None,
        limit: int | None = None,
        check: Callable[[Task], None] = lambda task: None,
    ) -> None:
        self.path = Path(path)
        self.count = 0
        self.answered = 0
        self._prompt_columns = _PROMPT_COLUMNS if prompt_column is None else (prompt_column,)
        self._answer_column = answer_column or "answer"
        self._digest = hashlib.sha256()
        self._db = sqlite3.connect("", check_same_thread=False)
        try:
            self._db.execute("CREATE TABLE tasks (number INTEGER UNIQUE, digest, place, row)")
            self._db.execute("CREATE INDEX by_digest ON tasks (digest)")
            with closing(table_rows(self.path, self._prompt_columns, self._answer_column, encoding)) as rows:
                for _ in islice(filter(None, (self._add(*entry, check) for entry in rows)), limit):
                    self.count += 1
            if not self.count:
                raise DataError(f'{self.path} holds no tasks. A task is a line such as {{"prompt": "Hi"}}.')
            if answer_column is not None and not self.answered:
                raise DataError(f"No task in {self.path} has {answer_column!r}. Check --answer-column.")
        except sqlite3.Error as error:
            self.close()
            raise DataError(f"Cannot hold the tasks in a temporary file: {error}. Check TMPDIR.") from None
        except BaseException:
            self.close()
            raise

    @property
    def digest(self) -> str:
        """Of the tasks as they were understood: the same for every way of saving them."""
        return self._digest.hexdigest()[:16]

    def __iter__(self) -> Iterator[Task]:
        for index, place, row in self._db.execute("SELECT number, place, row FROM tasks ORDER BY rowid"):
            yield Task(index, f"{self.path}, {place}", json.loads(row))

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add(self, place: str, raw: Any, check: Callable[[Task], None]) -> bool:
        """False for a further rollout of a task that is already there."""
        try:
            if isinstance(raw, Broken):
                raise DataError(raw.reason)
            if not isinstance(raw, dict):
                raise DataError(f"the row is {raw!r:.40}, not an object with a prompt")
            _check_depth(raw)
            row = self._gym_row(raw)
            if (index := self._index(raw, digest := _identity(row, raw))) is None:
                return False
            task = Task(index, place, row)
            if not task.messages:
                raise DataError("the prompt is empty (an environment that writes its own needs Gym's agent)")
            TaskOptions.of(task.request)
            check(task)
            text = json.dumps(row, ensure_ascii=False, default=_as_json).encode()
        except NewerFormatError as error:
            raise DataError(f"{self.path}, {place}: {error}. Upgrade trueroll.") from None
        except (DataError, RequestError, RecursionError, UnicodeError) as error:
            reasons = {RecursionError: "the row is nested too deeply", UnicodeEncodeError: _SURROGATE}
            reason = reasons.get(type(error)) or str(error).rstrip(".")
            raise DataError(f"{self.path}, {place}: {reason}. Repair or remove that row.") from None
        self._db.execute("INSERT INTO tasks VALUES (?, ?, ?, ?)", (index, digest, place, text))
        self._digest.update(_digest([index, row]))
        self.answered += "answer" in row
        return True

    def _index(self, raw: Json, digest: bytes) -> int | None:
        given = raw.get("_ng_task_index")
        if given is None and _is_rollout(raw):  # Older rollout files number nothing.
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

    def _gym_row(self, raw: Json) -> Json:
        if isinstance(header := raw.get("trueroll"), dict):
            check_format(header)
        dropped = _RESULT_KEYS if _is_rollout(raw) else ()
        row = {key: raw[key] for key in raw if key not in dropped and not key.startswith("_ng_")}
        media = next((key for key in row if column_key(key) in _MEDIA_COLUMNS and row[key]), None)
        if media and row.get(REQUEST) is None:  # In a Gym row it is the environment's: a container, say.
            raise DataError(f"it has {media!r}, and multimodal tasks are not supported")
        key, prompt = next(filter(None, (_lookup(row, name) for name in self._prompt_columns)), (None, None))
        if key is None:
            filled = ", ".join(key for key in row if row[key] is not None)[:200] or "nothing"
            raise DataError(
                f"it has no value for {' or '.join(reversed(self._prompt_columns))}, only for {filled} "
                "(--prompt-column names the prompt's column)"
            )
        answer = _lookup(row, self._answer_column)
        if column_key(key) == REQUEST:
            request = _clean_request(row.pop(key))
        else:
            row.pop(key, None)
            tools = _lookup(row, "tools")
            request = _clean_request({"input": _input(key, prompt), "tools": tools and row.pop(tools[0])})
        for name in [name for name in row if column_key(name) == "answer"]:
            del row[name]
        if answer is not None and not _is_missing(answer[1]):
            row["answer"] = answer[1]
        row.pop(REQUEST, None)
        return {REQUEST: request, **row}


def _check_depth(row: Json) -> None:
    level: list[Any] = [row]
    for _ in range(_MAX_DEPTH):
        inside = (
            value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer)
        )
        if not (level := [value for value in inside if isinstance(value, dict | list)]):
            return
    raise DataError(f"the row is nested too deeply: more than {_MAX_DEPTH} levels")


def _is_missing(value: object) -> bool:
    """An empty cell, or what pandas makes of one."""
    return value == "" or (isinstance(value, float) and math.isnan(value))


def _is_rollout(raw: Json) -> bool:
    return raw.get(REQUEST) is not None and (raw.get("response") is not None or "_ng_failure_class" in raw)


def _lookup(row: Mapping[str, Any], name: str) -> tuple[str, Any] | None:
    """The key and value of a column that is not null. A dotted name reaches into objects."""
    keys = [name] if name in row else [key for key in row if column_key(key) == column_key(name)]
    if len(keys) > 1:
        raise DataError(f"both {keys[0]!r} and {keys[1]!r} could be the column {name!r}")
    if keys:
        return None if row[keys[0]] is None else (keys[0], row[keys[0]])
    outer, dot, inner = name.partition(".")
    if dot and (found := _lookup(row, outer)) and isinstance(found[1], Mapping):
        return (value := _lookup(found[1], inner)) and (name, value[1])
    return None


def _input(column: str, prompt: object) -> list[Json]:
    if isinstance(prompt, list):
        return with_ids(to_items(prompt), "task")
    if not isinstance(prompt, str) or not prompt.strip():
        raise DataError(f"{column} is {prompt!r:.40}, not text or a list of messages")
    return [{"type": "message", "role": "user", "content": prompt}]


def _clean_request(request: object) -> Json:
    """Without nulls, and without token ids from whichever model once answered part of the input."""
    if not isinstance(request, dict) or request.get("input") is None:
        raise DataError(f"{REQUEST} is {request!r:.40}, not an object with an `input`")
    clean = {key: value for key, value in request.items() if value is not None}
    to_messages(clean["input"])
    if isinstance(clean["input"], list):
        stale = (*TOKEN_FIELDS, "sampling_mask", "routed_experts")
        clean["input"] = [
            {key: value for key, value in item.items() if value is not None and key not in stale}
            for item in clean["input"]
        ]
    if "tools" in clean:
        clean["tools"] = to_flat_tools(clean["tools"])
    return clean


def _as_json(value: object) -> str:
    """For Parquet's dates and decimals."""
    if isinstance(value, bytes):
        raise DataError("it holds binary data, and multimodal tasks are not supported")
    return str(value)


def _identity(row: Json, raw: Json) -> bytes:
    """What the rows of one task have in common. A verifier's keys differ, and so may Gym's seeds."""
    request = dict(row[REQUEST])
    metadata = json_object("metadata", request.get("metadata"))
    body = json_object("metadata.extra_body", metadata.get("extra_body"))
    request["metadata"] = metadata | {"extra_body": body | {"seed": None}}
    return _digest(request if _is_rollout(raw) else row | {REQUEST: request})


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_as_json).encode()).digest()
