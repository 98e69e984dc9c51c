"""JSON rows from files as people save them: JSONL or one document, in Unicode, maybe compressed."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import orjson
from xopen import xopen

from trueroll.core import DataError

MAX_ROW_CHARS = 2**30
_BLANK = " \t\r\n\ufeff\x1a"  # With the marks that joining files on Windows leaves behind.
_UNDECODED = re.compile("[\udc80-\udcff]")
_NEXT_VALUE = re.compile(f"[^{_BLANK},]")


class Broken(NamedTuple):
    """Stands for a row that cannot be parsed. `torn`: it is the last, and its line has no end."""

    reason: str
    torn: bool = False


def dumps(value: object) -> bytes:
    """One line of JSON, with its newline."""
    try:
        return orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:  # Integers past 64 bits, lone surrogates, keys that are not strings.
        return json.dumps(value, separators=(",", ":"), default=str).encode() + b"\n"


def loads(text: str | bytes) -> Any:
    """Fast, but reads integers past 64 bits as floats: right for token rows, wrong for users' own data."""
    try:
        return orjson.loads(text)
    except ValueError:  # Python's own parser also takes NaN, Infinity and lone surrogates.
        return json.loads(text)


def whole_lines(path: Path) -> Iterator[bytes]:
    """Of a file that we append to. A torn last line was never acknowledged."""
    with path.open("rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Lines keep their ends. Bytes that are not UTF-8 come as surrogates, which `undecoded` finds."""
    try:
        with (
            path.open("rb") as named,
            open(named.fileno(), "rb", closefd=False) as nameless,  # Else xopen trusts a suffix over content.
            xopen(nameless, "rb", threads=0) as unpacked,
        ):
            stream = io.BufferedReader(_Checked(unpacked), 2**16)
            encoding = encoding or json.detect_encoding(stream.peek(4))
            yield io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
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
    return f"the byte 0x{ord(found[0]) - 0xDC00:02X} is not UTF-8"


def json_rows(file: TextIO, parse: Callable[[str], Any] = loads) -> Iterator[tuple[int, Any]]:
    """Each row with its line number, one in memory at a time. A row that does not parse comes as `Broken`."""
    number, head = 1, file.readline(4096)
    while head and not head.strip(_BLANK):
        number += head[-1] in "\r\n"
        head = file.readline(4096)
    if head.lstrip(_BLANK)[:1] == "[" or head.strip(_BLANK) == "{":
        yield from _document_rows(file, head, number)
        return
    if head[-1:] not in "\r\n":
        head += file.readline(MAX_ROW_CHARS)
    for line in chain([head], iter(lambda: file.readline(MAX_ROW_CHARS), "")):
        if len(line) >= MAX_ROW_CHARS:
            yield number, Broken(f"the line is longer than {MAX_ROW_CHARS} characters")
            return
        if text := line.strip(_BLANK):
            try:
                row = Broken(reason) if (reason := undecoded(text)) else parse(text)
            except (ValueError, RecursionError) as error:
                row = Broken(_syntax(error))
            yield number, row._replace(torn=line[-1] not in "\r\n") if isinstance(row, Broken) else row
        number += 1


def _document_rows(file: TextIO, text: str, number: int) -> Iterator[tuple[int, Any]]:
    """The entries of a top-level array, or indented objects one after another. `text` is what was read.

    The standard decoder reads each entry, since ijson and its like refuse the NaN that Python writes.
    """
    decoder = json.JSONDecoder()
    end, in_array = 0, False
    while True:
        found = _NEXT_VALUE.search(text, end)
        start = found.start() if found else len(text)
        number += text.count("\n", end, start)
        if found and found[0] == ("]" if in_array else "["):
            end, in_array = start + 1, not in_array
            continue
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            held = len(text) - start
            if _ran_out(error) and held < MAX_ROW_CHARS and (more := file.read(max(2**16, held))):
                text, end = text[start:] + more, 0
                continue
            if found:
                yield number + text.count("\n", start, getattr(error, "pos", start)), Broken(_syntax(error))
            elif in_array:
                yield number, Broken("the file ends before its closing bracket")
            return
        yield number, Broken(reason) if (reason := undecoded(text[start:end])) else row
        number += text.count("\n", start, end)


def _ran_out(error: Exception) -> bool:
    """Whether more text could mend it. A cut word or escape is reported where it begins."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos < len(r"\ud83d\ude00_")
    )


def _syntax(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "the JSON is nested too deeply" if isinstance(error, RecursionError) else str(error)
