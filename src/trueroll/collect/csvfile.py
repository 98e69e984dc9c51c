"""The rows of a CSV or TSV file as spreadsheets, pandas and people write one."""

import csv
import logging
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from pathlib import Path
from typing import NamedTuple, TextIO

from trueroll.collect.columns import Columns, column_key
from trueroll.collect.quotes import QuoteCheck, has_unescaped_quote, is_quoted
from trueroll.core import DataError
from trueroll.rollouts.jsonfile import MAX_ROW_CHARS, undecoded

_log = logging.getLogger("trueroll")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # Lines.
_LOCAL_NUMBER = re.compile(r"[-+]?(?:\d[\d. ]*,\d+|[1-9]\d{0,2}\.\d{3})")  # 3,5 and 1.234
_TOTAL = re.compile(r"(?:(?:grand |sub-?)?totals?|sum):?", re.IGNORECASE)
_FIGURE = re.compile(r"[-+($€£]*\d[\d.,' ]*[%)$€£]?|=[A-Z]+\(.*\)")  # A number or a formula.
_TASK_OR_TOTALS = (
    "this may be a task or a row of totals, though it does not add up the rows above; if it is a task, save "
    "the file as JSONL"
)
_ESCAPE_QUOTES = "inside quotes, write a quote as two"

Record = tuple[int, list[str]]  # Its first line's number, and its cells.


class _Header(NamedTuple):
    line: int  # From 1.
    delimiter: str
    names: list[str]  # Up to the last column that has one.
    text: str


class CsvFile:
    def __init__(self, path: Path, file: TextIO, columns: Columns) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
        self._path = path
        self._answers = {*map(column_key, columns.answers)}
        # A dotted name may be a column's, or reach into the JSON in one.
        self._prompts = {column_key(name) for full in columns.prompts for name in (full, full.split(".")[0])}
        self._needs_prompt = columns.needs_prompt
        lines = (line.lstrip("\ufeff").rstrip("\x1a") for line in file)
        head = list(islice(lines, _HEADER_WITHIN))
        self._header = self._find_header(head)
        self._body = chain(head[self._header.line :], lines)
        self.names = self._header.names
        self._keys = [*map(column_key, self.names)]
        # pandas and spreadsheets save a cell's outer spaces without quotes. A person who pads cells with
        # spaces pads the header too.
        names = self._header.text.rstrip("\r\n").split(self._header.delimiter)
        self._is_padded = any(name != name.strip() for name in names)
        self._sums = [0.0] * len(self._keys)  # Of each column's numbers so far.
        if twice := [key for key, count in Counter(self._keys).items() if key and count > 1]:
            raise self._refusal(self._header.line, f"two columns are named {twice[0]!r}; rename one")

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row with its line number, without its empty cells."""
        records = self._tsv_records() if self._header.delimiter == "\t" else self._records(self._body)
        for line, cells in records:
            if not any(cells) or _trim_end([*map(column_key, cells)]) == self._keys:
                continue  # Joined files repeat their header.
            if not self._is_total(cells):
                self._add_to_sums(cells)
                yield line, self._row(line, cells)
            elif self._could_be_task(cells):
                raise self._refusal(line, _TASK_OR_TOTALS)
            else:
                _log.warning("%s, line %d: skipped a row of totals.", self._path, line)

    def _find_header(self, head: list[str]) -> _Header:
        """The first line that names a prompt column, unless it is a title above another that does.

        Where tasks need no prompt, it is the first line that is not blank.
        """
        for number, line in enumerate(() if self._needs_prompt else head, 1):
            if line.strip() and (first_line := _as_header(number, line, None)):
                return first_line
        headers = filter(None, (_as_header(*entry, self._prompts) for entry in enumerate(head, 1)))
        header = next(headers, None)
        if header is None:
            first = next((line.strip() for line in head if line.strip()), None)
            if first is None:
                return _Header(len(head), ",", [], "")
            raise DataError(
                f"{self._path} is not JSON, and none of its first {_HEADER_WITHIN} lines is a CSV header "
                f"with a column named {' or '.join(sorted(self._prompts))}; it begins {first!r:.120}. "
                "Name the prompt's column with --prompt-column."
            )
        return next((later for later in headers if _is_title(header, later, head)), header)

    def _records(self, lines: Iterable[str]) -> Iterator[Record]:
        quotes = QuoteCheck(self._header.text, self._header.delimiter, len(self._keys))
        try:
            for line, source, written in self._as_written(lines):
                cells = [self._cell(*entry) for entry in enumerate(written)]
                if problem := quotes.problem(line, source, written):
                    raise self._refusal(line, problem)
                if len(source) > 1 and not self._fits(cells):
                    joined = f"quotes join lines {line} to {line + len(source) - 1} into one row"
                    raise self._refusal(line, f"{joined} with the wrong number of cells; {_ESCAPE_QUOTES}")
                yield line, cells
        finally:  # --limit stops the reading early.
            if doubt := quotes.doubt():
                _log.warning("%s: %s.", self._path, doubt)

    def _as_written(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each record's line number, its lines, and its cells with the quotes and spaces that `csv` drops."""
        delimiter, above = self._header.delimiter, self._header.line
        written_cell = re.compile(f'[{delimiter}]( *"(?:[^"]++|"")*+"|[^{delimiter}]*)')
        parsed, unparsed = tee(lines)
        reader = csv.reader(parsed, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = above + 1
        try:
            for _ in reader:
                source = list(islice(unparsed, above + reader.line_num - line + 1))
                yield line, source, written_cell.findall(delimiter + "".join(source).rstrip("\r\n"))
                line += len(source)
        except csv.Error as error:
            problem = f"the quotes do not pair up by line {above + reader.line_num} ({error})"
            raise self._refusal(line, f"{problem}; {_ESCAPE_QUOTES}") from None

    def _cell(self, place: int, written: str) -> str:
        if not is_quoted(written):
            return self._unquoted_cell(place, written)
        text = written.lstrip(" ")[1:-1].replace('""', '"')
        return re.sub(r"\r\n?", "\n", text) if text.strip() else ""

    def _unquoted_cell(self, place: int, written: str) -> str:
        text = written.strip()
        is_answer = place < len(self._keys) and self._keys[place] in self._answers
        return text if self._is_padded or is_answer or not text else written

    def _tsv_records(self) -> Iterator[Record]:
        """Spreadsheets and pandas quote TSV as they quote CSV. To other programs a quote is only text.

        A file is of the second kind if each of its lines is a whole row, and it cannot be of the first.
        """
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogatepass", newline="") as copy:
            all_whole = True
            for text in self._body:
                copy.write(text)
                cells = [cell.strip() for cell in text.split("\t")]
                if any(cells) and not self._is_total(cells):
                    # The leading tab of code inside a quoted cell looks like an empty first column.
                    is_indented = not cells[0] and bool(self._keys[0])
                    all_whole &= self._fits(cells) and not is_indented
            copy.seek(0)
            quotes_are_text = all_whole and '"' not in self._header.text and not self._escapes_quotes(copy)
            copy.seek(0)
            if not quotes_are_text:
                yield from self._records(copy)
                return
            for line, text in enumerate(copy, self._header.line + 1):
                cells = text.rstrip("\r\n").split("\t")
                yield line, [self._unquoted_cell(*entry) for entry in enumerate(cells)]

    def _escapes_quotes(self, lines: Iterable[str]) -> bool:
        try:
            records = (written for *_, written in self._as_written(lines) if "".join(written).strip())
            return all(
                not has_unescaped_quote(written) and (self._fits(written) or self._is_total(written))
                for written in records
            )
        except DataError:
            return False

    def _fits(self, cells: list[str]) -> bool:
        width = len(self._keys)
        return len(cells) >= width and not any(cells[width:])

    def _is_total(self, cells: list[str]) -> bool:
        label, *rest = filter(None, (cell.strip() for cell in cells))
        return bool(_TOTAL.fullmatch(label)) and all(map(_FIGURE.fullmatch, rest))

    def _could_be_task(self, total: list[str]) -> bool:
        """Whether a row that looks like totals has a prompt, and no figure that adds up its column."""
        has_prompt = any(cell and key in self._prompts for key, cell in zip(self._keys, total, strict=False))
        for cell, column_sum in zip(total, self._sums, strict=False):
            if cell.startswith("=") or math.isclose(_number(cell), column_sum):
                return False
        return has_prompt

    def _add_to_sums(self, cells: list[str]) -> None:
        for place, number in enumerate(map(_number, cells[: len(self._sums)])):
            if math.isfinite(number):
                self._sums[place] += number

    def _row(self, line: int, cells: list[str]) -> dict[str, str]:
        delimiter = self._header.delimiter
        if reason := undecoded("".join(cells)):
            raise self._refusal(line, f"{reason}, or name its encoding, as in --encoding cp1252")
        if not self._fits(cells):
            raise self._refusal(
                line,
                f"the row has {len(cells)} cells and the header has {len(self._keys)}; give each row every "
                f"column, and put quotes around a cell that holds {delimiter!r}",
            )
        for key, cell in zip(self._keys, cells, strict=False):
            if delimiter == ";" and key in self._answers and _LOCAL_NUMBER.fullmatch(cell.strip()):
                raise self._refusal(
                    line,
                    f"in a file with semicolons, the mark in the answer {cell!r} may be a decimal mark or a "
                    "thousands separator; write numbers as in 1234.5, or save the file with commas",
                )
        return {name: cell for name, cell in zip(self.names, cells, strict=False) if name and cell}

    def _refusal(self, line: int, reason: str) -> DataError:
        return DataError(f"{self._path}, line {line}: {reason}.")


def _as_header(number: int, line: str, prompts: set[str] | None) -> _Header | None:
    """None if there are `prompts`, and none of the line's cells names one."""
    for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if prompts is None or not prompts.isdisjoint(map(column_key, cells)):
            return _Header(number, delimiter, _trim_end([cell.strip() for cell in cells]), line)
    return None


def _is_title(first: _Header, later: _Header, head: list[str]) -> bool:
    """Whether `later` is the real header, and not a task that happens to hold a word such as "prompt"."""
    between = head[first.line : later.line - 1]
    too_wide_for_a_row = len(later.names) > len(first.names)
    if len(first.names) > 1:
        return too_wide_for_a_row and not between
    set_apart = bool(between) and not "".join(between).strip()
    return too_wide_for_a_row or set_apart


def _number(cell: str) -> float:
    """NaN for text."""
    with suppress(ValueError):
        return float(cell.replace(",", ""))
    return math.nan


def _trim_end(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells
