"""A line of a rollout file, parsed so that its ids, logprobs and masks are arrays.

A JSON parser makes an object of each number, and most numbers in a row are in its masks, or in prompts that
repeat the turn before. So those two are cut out of the text, and read here. Whatever is spelled in another
way, or is wrong, is left to the parser and to `parse_turn`, which give the same turn or name the fault.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core import Mask
from trueroll.core.items import Json
from trueroll.rollouts.arrays import id_array, logprob_array
from trueroll.rollouts.jsonfile import loads
from trueroll.rollouts.masks import sorted_mask

_PLACEHOLDER = secrets.token_hex(16)  # Stands where a value was cut out. It is random, so no file holds it.
_MOST_DIGITS = 8  # An id of a mask is read as one word of eight bytes.


def loads_with_arrays(line: str) -> Any:
    """As `loads`, but the row is only fit for `Rollout.from_row`, and cannot be written as JSON again."""
    row = _loads_with_cuts(line)
    for item in _output_items(row):
        for key, convert in (("generation_token_ids", id_array), ("generation_log_probs", logprob_array)):
            if isinstance(item.get(key), list) and (array := convert(item[key])) is not None:
                item[key] = array.data
    return row


def _output_items(row: Any) -> list[Json]:
    match row:
        case {"response": {"output": list(output)}}:
            return [item for item in output if isinstance(item, dict)]
    return []


def _loads_with_cuts(line: str) -> Any:
    readers: dict[str, Callable[[str], Any]] = {
        "sampling_mask": _read_mask,
        "prompt_token_ids": _Prompts().read,
    }
    rest, values = line, dict[str, Any]()
    for key, read in readers.items():
        rest = _cut(rest, key, read, values)
    with suppress(ValueError):  # The whole line is then parsed, so that the error has the right column.
        row = loads(rest)
        for item in _output_items(row):
            for key in readers:
                if isinstance(name := item.get(key), str) and name in values:
                    item[key] = values.pop(name)
        if not values:  # A value that is left over lay elsewhere, as in the task's own data.
            return row
    return loads(line)


def _cut(line: str, key: str, read: Callable[[str], Any], values: dict[str, Any]) -> str:
    """The line with a name in place of each value of `key` that `read` takes. `values` gets them by name."""
    opening = f'"{key}":'  # No string can hold this, since its quotes would be escaped there.
    pieces = []
    copied = start = 0
    while (found := line.find(opening, start)) >= 0:
        start = found + len(opening)
        # A list of numbers ends before the next key, or else with its object.
        next_key = line.find('"', start)
        limit = len(line) if next_key < 0 else next_key
        object_end = line.find("}", start, limit)
        text = line[start : limit if object_end < 0 else object_end].rstrip(", ")
        if text.endswith("]") and (value := read(text)) is not None:
            name = f"{_PLACEHOLDER}{len(values)}"
            values[name] = value
            pieces += [line[copied:start], f'"{name}"']
            copied = start = start + len(text)
    return "".join([*pieces, line[copied:]])


class _Prompts:
    """Reads one row's prompts in order. Where a prompt goes on from the last, only its new ids are parsed."""

    def __init__(self) -> None:
        self._last_text = ""  # With a comma in place of its closing bracket.
        self._last_ids = np.empty(0, np.int32)

    def read(self, text: str) -> memoryview | None:
        goes_on = bool(self._last_text) and text.startswith(self._last_text)
        try:
            listed = loads("[" + text[len(self._last_text) :] if goes_on else text)
        except ValueError:
            return None
        if not listed or (ids := id_array(listed)) is None:
            return None
        self._last_text = text[:-1] + ","
        self._last_ids = np.concatenate([self._last_ids, ids]) if goes_on else ids
        return self._last_ids.data


def _read_mask(text: str) -> Mask | None:
    """None unless the text is like `[[3,17],[5]]`: no space, no empty list, no id of over eight digits."""
    if not (text.isascii() and text.startswith("[[") and text.endswith("]]")):
        return None
    padded = np.frombuffer(text.encode() + bytes(_MOST_DIGITS), np.uint8)
    chars = padded[1 : len(text) - 1]  # Without the outer brackets.
    marks = np.flatnonzero(chars - np.uint8(ord("0")) > 9)  # Where a character is no digit.
    kinds = chars.take(marks)
    opens, closes = np.flatnonzero(kinds == ord("[")), np.flatnonzero(kinds == ord("]"))
    if len(opens) != len(closes) or np.count_nonzero(kinds == ord(",")) != len(marks) - 2 * len(opens):
        return None
    if (closes < opens).any() or (opens[1:] != closes[:-1] + 2).any():
        return None

    # An id follows each mark but the last, and but the first two of each "],[".
    starts_id = np.ones(len(marks) - 1, np.bool_)
    starts_id[closes[:-1]] = starts_id[closes[:-1] + 1] = False
    distances = np.diff(marks)
    digit_counts = distances.astype(np.uint8) - 1
    if distances.max() > _MOST_DIGITS + 1 or not np.array_equal(digit_counts > 0, starts_id):
        return None
    words = np.ndarray(len(chars), "<u8", padded, offset=2, strides=1)[marks[:-1]]  # What follows each mark.
    has_leading_zero = (words.astype(np.uint8) == ord("0")) & (digit_counts > 1)  # JSON forbids that.
    if has_leading_zero.any():
        return None
    offsets = np.concatenate([[0], np.cumsum(closes - opens)])
    return sorted_mask(offsets, _decimals(words, digit_counts)[starts_id])


def _decimals(words: NDArray[np.uint64], digit_counts: NDArray[np.uint8]) -> NDArray[np.int32]:
    """The number that each word's first bytes spell, with the first digit in the lowest byte."""
    words <<= 64 - 8 * digit_counts  # Now each has eight digits, with zeros in front.
    # Each round joins neighbours: digits into numbers of two digits, those into four, and those into eight.
    for digits, kept_bits in ((1, 0x0F0F0F0F0F0F0F0F), (2, 0x00FF00FF00FF00FF), (4, 0x0000FFFF0000FFFF)):
        words &= kept_bits
        words *= (10**digits << 8 * digits) + 1
        words >>= 8 * digits
    return words.astype(np.int32)
