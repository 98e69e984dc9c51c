"""Which of a row's columns hold its prompt and its answer, and the cells that hold JSON as text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from trueroll.core import DataError
from trueroll.core.items import Json

REQUEST = "responses_create_params"
NO_COLUMN = "none"  # For --prompt-column and --answer-column.
_QUESTIONS = ("question", "problem")  # A bare question: a `prompt` or `messages` beside it was made from it.
_PROMPTS = (REQUEST, "messages", "prompt", *_QUESTIONS)
_FINAL_ANSWERS = ("answer", "reward_model.ground_truth", "ground_truth", "final_answer")
_SOLUTION = "solution"  # Often worked out at length, so it counts only in a file with no other answer.
_REST_OF_QUESTION = ("choices", "options", "context", "passage")

_JSON_COLUMNS = (REQUEST, "messages", "tools", "chat_template_kwargs", "reward_model", "extra_info")
_OPENS_JSON = re.compile(r"""\s*(\{\s*["'}]|\[\s*["'{\]])""")
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content)\1\s*:""")


class ColumnError(DataError):
    """A flag is the way out, not a change to the row. The message is a whole sentence."""


class Cell(NamedTuple):
    column: str
    value: Any


@lru_cache(256)  # Each row asks for the same few names many times.
def column_key(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_missing(value: object) -> bool:
    """An empty cell, or what pandas makes of one."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def lookup(row: Mapping[str, Any], name: str) -> Cell | None:
    """The column's cell, unless it is empty. A dotted name reaches into objects."""
    wanted = column_key(name)
    keys = [name] if name in row else [key for key in row if column_key(key) == wanted]
    if len(keys) > 1:
        raise DataError(f"both {keys[0]!r} and {keys[1]!r} could be the column {name!r}")
    if keys:
        return None if is_missing(row[keys[0]]) else Cell(keys[0], row[keys[0]])
    outer, dot, inner = name.partition(".")
    holder = lookup(row, outer) if dot else None
    if holder is None:
        return None
    inside = decoded(holder) if isinstance(holder.value, str) else holder.value
    found = lookup(inside, inner) if isinstance(inside, Mapping) else None
    return found and Cell(name, found.value)


def decode_cells(row: Json) -> Json:
    """Only the columns whose meaning we know: an answer such as [2, 5] is text, and so may other data be."""
    return {
        name: decoded(Cell(name, value)) if column_key(name) in _JSON_COLUMNS else value
        for name, value in row.items()
    }


def decoded(cell: Cell) -> Any:
    """Takes JSON, and Python's notation, in which pandas saves a list to CSV."""
    if isinstance(cell.value, list):  # The datasets library stores a list of objects as one text for each.
        return [
            decoded(Cell(cell.column, entry)) if isinstance(entry, str) else entry for entry in cell.value
        ]
    if not isinstance(cell.value, str) or not _OPENS_JSON.match(cell.value):
        return cell.value
    try:
        return json.loads(cell.value)
    except ValueError as error:
        reason = error
    try:
        with warnings.catch_warnings(action="error"):  # An unknown escape: not what repr wrote.
            return json.loads(json.dumps(ast.literal_eval(cell.value.strip())))
    except (ValueError, SyntaxError, TypeError, MemoryError):
        if column_key(cell.column) == "extra_info":  # Only a reward reads it, and it may be a note.
            return cell.value
        raise DataError(f"the column {cell.column!r} does not hold valid JSON ({reason})") from None


class Columns:
    """`prompt` and `answer` are the names that the user gave, if any."""

    def __init__(
        self, prompt: str | None = None, answer: str | None = None, needs_prompt: bool = True
    ) -> None:
        if needs_prompt and prompt == NO_COLUMN:
            raise DataError("--prompt-column none needs an --env whose reset writes the first messages.")
        self.needs_prompt = needs_prompt or prompt not in (None, NO_COLUMN)
        self._named_prompt, self._named_answer = prompt, answer
        self.prompts = _PROMPTS if prompt is None else (prompt,)
        self.answers = (answer,) if answer else (*_FINAL_ANSWERS, _SOLUTION)

    def prompt(self, row: Json) -> Cell | None:
        """Text, a list of messages, or a Gym request. None leaves the first messages to the environment."""
        if self._named_prompt == NO_COLUMN:
            return None
        if self._named_prompt is None and (request := lookup(row, REQUEST)):
            return request  # All else in a Gym row is the environment's.
        found = [_with_messages(cell) for name in self.prompts if (cell := lookup(row, name))]
        if not found and not self.needs_prompt:
            return None
        if not found:
            filled = ", ".join(key for key in row if not is_missing(row[key]))[:200] or "nothing"
            raise ColumnError(
                f"it has no value for {' or '.join(reversed(self.prompts))}, only for {filled} "
                "(--prompt-column names the prompt's column). Name that column, or repair the row."
            )
        taken, *others = found
        for other in others:
            if _are_rivals(taken, other):
                raise _ambiguous("prompt", taken, other)
        if self._named_prompt is None and column_key(taken.column) in _QUESTIONS:
            _check_whole(taken, row)
        return taken

    def answer(self, row: Json, header: Collection[str]) -> Cell | None:
        """The cell as it was published. `header` also names the columns that are empty in this row."""
        if self._named_answer == NO_COLUMN:
            return None
        if self._named_answer:
            return lookup(row, self._named_answer)
        if lookup(row, REQUEST):
            return lookup(row, "answer")
        found = [cell for name in _FINAL_ANSWERS if (cell := lookup(row, name))]
        style = lookup(row, "reward_model.style")
        if style and style.value == "model":  # verl's mark for a sample reply that no rule can check.
            found = [cell for cell in found if not cell.column.startswith("reward_model.")]
        if not found:
            has_final_column = any(column_key(name) in _FINAL_ANSWERS for name in header)
            return None if has_final_column else lookup(row, _SOLUTION)
        taken, *others = found
        for other in others:
            if _final_text(taken.value) != _final_text(other.value):
                raise _ambiguous("answer", taken, other)
        return taken


def _with_messages(cell: Cell) -> Cell:
    """Decodes a prompt that spells a list of messages. Other JSON in a prompt is meant for the model."""
    if isinstance(cell.value, list) or (isinstance(cell.value, str) and _OPENS_MESSAGES.match(cell.value)):
        entries = decoded(cell)
        if any(isinstance(entry, dict) and "role" in entry for entry in entries):
            return Cell(cell.column, entries)
    return cell


def _are_rivals(taken: Cell, other: Cell) -> bool:
    if taken.value == other.value:
        return False
    last = taken.value[-1] if isinstance(taken.value, list) and taken.value else None
    last = last if isinstance(last, dict) else {}
    if column_key(taken.column) == "messages" and last.get("role") == "assistant":
        return True  # A transcript for fine-tuning, which would show the model the solution.
    if column_key(other.column) in _QUESTIONS:
        return column_key(taken.column) in _QUESTIONS
    content = last.get("content")
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], dict):
        content = content[0].get("text")
    return content != other.value


def _check_whole(question: Cell, row: Json) -> None:
    for name in _REST_OF_QUESTION:
        if (rest := lookup(row, name)) and rest.value and str(rest.value) not in str(question.value):
            raise ColumnError(
                f"{question.column!r} may make no sense without {rest.column!r}, which the model would not "
                f"see. Join them in a `prompt` column, or give --prompt-column {question.column}."
            )


def _final_text(answer: object) -> str:
    """Enough to see that two columns say the same: 18, "18", ["18"] and GSM8K's "... #### 18"."""
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    return str(answer).rpartition("####")[2].strip()


def _ambiguous(role: str, first: Cell, second: Cell) -> ColumnError:
    flag = f"--{role}-column"
    return ColumnError(
        f"{first.column!r} and {second.column!r} differ, and either could be the {role}. "
        f"Give {flag} {first.column!r} or {flag} {second.column!r}."
    )
