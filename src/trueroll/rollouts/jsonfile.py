"""JSON rows from files as people save them: JSONL or one JSON document, perhaps compressed."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import numpy as np
import orjson
from xopen import xopen

from trueroll.core import DataError

MAX_ROW_CHARS = 2**30
_BLANK = " \t\r\n\ufeff\x1a"  # With the marks that joining files on Windows leaves behind.
_UNDECODED = re.compile("[\udc80-\udcff]")


class Broken(NamedTuple):
    """Stands for a row that cannot be parsed."""

    reason: str
    torn: bool = False  # The row is the file's last, and its line has no end.


def dumps(value: object) -> bytes:
    """One line of JSON, with its newline."""
    try:
        return orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:  # Integers past 64 bits, lone surrogates, keys that are not strings.
        return json.dumps(value, separators=(",", ":"), default=_plain).encode() + b"\n"


def _plain(value: object) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def loads(text: str | bytes) -> Any:
    """Fast, but reads integers past 64 bits as floats: right for token rows, wrong for users' own data."""
    try:
        return orjson.loads(text)
    except ValueError:  # Python's own parser also takes NaN, Infinity and lone surrogates.
        return json.loads(text)


@contextmanager
def open_text(path: Path, encoding: str | None = None, newline: str | None = "") -> Iterator[TextIO]:
    """Bytes that cannot be decoded come as surrogates, which `undecoded` finds.

    Lines keep their ends. With `newline=None` each ends in a plain newline, and long lines are read faster.
    """
    try:
        with (
            path.open("rb") as named,
            open(named.fileno(), "rb", closefd=False) as nameless,  # Else xopen trusts a suffix over content.
            xopen(nameless, "rb", threads=0) as unpacked,
        ):
            stream = io.BufferedReader(_Checked(unpacked), 2**16)
            file = io.TextIOWrapper(stream, encoding or "utf-8-sig", "surrogateescape", newline)
            file._CHUNK_SIZE = 2**16  # type: ignore[attr-defined]  # Else it reads 8 kB at a time.
            yield file
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read {path}: {reason}. Check the path and the file.") from None


class _Checked(io.RawIOBase):
    """Raises OSError for damaged data, where each decompressor has an exception of its own."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream: Any = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto1(buffer)
        except Exception as error:
            raise OSError(str(error)) from None


def undecoded(text: str) -> str | None:
    """Describes the first byte of `text` that its encoding could not read."""
    if text.isascii() or (found := _UNDECODED.search(text)) is None:
        return None
    return f"the byte 0x{ord(found[0]) - 0xDC00:02X} is not UTF-8; save the file as UTF-8"


def json_rows(file: TextIO, parse: Callable[[str], Any] = loads) -> Iterator[tuple[int, Any]]:
    """Each row with its line number, or with its place in a JSON array. JSONL is read a line at a time.

    A row that does not parse comes as `Broken`.
    """
    is_first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS), ""), 1):
        if len(line) >= MAX_ROW_CHARS:
            yield number, Broken(f"the line is longer than {MAX_ROW_CHARS} characters")
            rest = line[-1:]
            while rest and not rest.endswith(("\r", "\n")):
                rest = file.readline(2**20)
            is_first = False
            continue
        if not (text := line.strip(_BLANK)):
            continue
        if is_first and (text.startswith("[") or text == "{"):
            yield from _document_rows(line + file.read(MAX_ROW_CHARS - len(line)), number)
            return
        is_first = False
        torn = not line.endswith(("\r", "\n"))
        try:
            row = Broken(reason, torn) if (reason := undecoded(text)) else parse(text)
        except (ValueError, RecursionError) as error:
            row = Broken(_syntax(error), torn)
        yield number, row


def _document_rows(text: str, first_line: int) -> Iterable[tuple[int, Any]]:
    """The entries of an array, or one indented object."""
    if len(text) >= MAX_ROW_CHARS:
        return [(first_line, Broken(f"the JSON is longer than {MAX_ROW_CHARS} characters; save it as JSONL"))]
    for number, line in enumerate(io.StringIO(text), first_line):
        if reason := undecoded(line):
            return [(number, Broken(reason))]
    try:
        document = json.loads(text.strip(_BLANK))
    except (ValueError, RecursionError) as error:
        return [(first_line + getattr(error, "lineno", 1) - 1, Broken(_syntax(error)))]
    return enumerate(document if isinstance(document, list) else [document], 1)


def _syntax(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "the JSON is nested too deeply" if isinstance(error, RecursionError) else str(error)
    remedy = ""
    if error.msg == "Extra data":
        remedy = "; give each row one line, or put all rows in one array"
    elif error.doc[: error.pos].rstrip().endswith(",") and error.doc.startswith(("]", "}"), error.pos):
        remedy = "; remove the comma before the closing bracket"
    return f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}){remedy}"
