r"""Whether the quotes around several lines of a CSV file make one cell, or are stray marks in two rows.

    "Hi,1
    plain,2
    He is 5",3

This is valid CSV for one task, and far more likely three tasks. No parser can tell, so the evidence is
weighed: whether the lines look like rows, and whether the file's writer escapes quotes.
"""

import re
from collections.abc import Sequence

_REMEDY = (
    "If they are rows, put each cell that holds a quote inside quotes, and write its quote as two. If they "
    "are one task, put the header's names in quotes"
)
# Commas that belong to a cell's own text: in brackets, between thousands, and before a space.
_BRACKETS = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b(?!\s*$|,))")
_NAMED_SPANS = 10


class QuoteCheck:
    """Checks a file's records, in order. A header in quotes says that the file's quotes are meant."""

    def __init__(self, header: str, delimiter: str, width: int) -> None:
        self._delimiter, self._width = delimiter, width
        self._header_is_quoted = '"' in header
        self._header_is_padded = f"{delimiter} " in header
        self._ends_in_crlf = header.endswith("\r\n")
        self._escaped_quote = re.compile(f'[^{delimiter}"\r\n]""|""[^{delimiter}"\r\n]')
        self._doubtful: list[range] = []  # The lines of records that could also be rows.
        self._unescaped_line: int | None = None

    def problem(self, line: int, source: Sequence[str], written: Sequence[str]) -> str | None:
        """`source` are the record's lines, and `written` its cells with their quotes."""
        if has_unescaped_quote(written):
            self._unescaped_line = line
        if len(source) > 1 and not self._is_meant(source):
            lines = range(line, line + len(source))
            rows = [text.strip("\r\n") for text in source if text.strip()]
            is_padded = self._header_is_padded or any(cell.startswith(" ") for cell in written)
            bare_rows = [self._without_prose(row, is_padded) for row in rows]
            if self._width > 1 and self._look_like_rows(bare_rows):
                return (
                    f"quotes join lines {_span(lines)} into one task, though they look like rows. {_REMEDY}"
                )
            if self._width == 1 or self._look_like_rows(rows):
                self._doubtful.append(lines)
        if self._doubtful and self._unescaped_line is not None:
            return (
                f"quotes join lines {_span(self._doubtful[0])} into one task, but line "
                f"{self._unescaped_line} shows that this file does not escape its quotes. {_REMEDY}"
            )
        return None

    def doubt(self) -> str | None:
        """Names the records that were read as pandas reads them, with no evidence either way."""
        if not self._doubtful:
            return None
        longest = sorted(self._doubtful, key=len, reverse=True)[:_NAMED_SPANS]
        spans = ", ".join(map(_span, sorted(longest, key=lambda lines: lines.start)))
        more = (
            f" and {len(self._doubtful) - len(longest):,} more" if len(self._doubtful) > len(longest) else ""
        )
        return f"quotes join lines {spans}{more} into one task each. {_REMEDY}"

    def _is_meant(self, source: Sequence[str]) -> bool:
        # Excel ends a row with CRLF, and a line inside a cell with LF.
        breaks_differ = self._ends_in_crlf and not source[0].endswith("\r\n")
        return self._header_is_quoted or breaks_differ or any(map(self._escaped_quote.search, source))

    def _without_prose(self, row: str, is_padded: bool) -> str:
        if self._delimiter == "\t":
            return row
        row = _THOUSANDS.sub("", _BRACKETS.sub("()", row))
        return row if is_padded else row.replace(f"{self._delimiter} ", " ")

    def _look_like_rows(self, rows: Sequence[str]) -> bool:
        """Both lines with a quote have every column, and so have most lines."""
        whole = [self._is_row(row.split(self._delimiter)) for row in rows]
        return whole[0] and whole[-1] and sum(whole) > len(whole) / 2

    def _is_row(self, cells: Sequence[str]) -> bool:
        is_indented_code = self._delimiter == "\t" and not cells[0]
        return len(cells) >= self._width and not any(cells[self._width :]) and not is_indented_code


def has_unescaped_quote(written: Sequence[str]) -> bool:
    """A CSV writer puts every cell that holds a quote inside quotes."""
    return any('"' in cell and not is_quoted(cell) for cell in written)


def is_quoted(written: str) -> bool:
    return written.lstrip(" ").startswith('"')


def _span(lines: range) -> str:
    return f"{lines[0]} to {lines[-1]}"
