"""An episode's rows as JSON lines, built once for the rollout file and for the reply to a close."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from trueroll.core import DataError
from trueroll.core.items import Json
from trueroll.rollouts import jsonfile
from trueroll.rollouts.rows import row_head
from trueroll.rollouts.tails import padded, tail_of
from trueroll.rollouts.writer import writing

_MEMORY_BYTES = 2**23  # Longer rows wait on disk.
_CHUNK_BYTES = 2**20


class RowTooLongError(DataError):
    """Gym's format repeats each turn's prompt, so a row grows with the square of its turns."""


def row_pieces(row: Json, *, for_file: bool = False) -> Iterator[bytes]:
    """One of `lazy_rows` as a line, whose last piece is its tail. A file takes only what readers can read."""
    tail, size = padded(tail_of(row)), 0
    for piece in row_head(row):
        size += len(piece)
        if for_file and size + len(tail) >= jsonfile.MAX_ROW_CHARS:
            raise RowTooLongError(
                f"The episode {row['trueroll']['episode']!r} makes a row of over {jsonfile.MAX_ROW_CHARS} "
                "characters, which no reader could read from a JSONL file. It stays in its store, where "
                "readers find it. Record such episodes to a .db file, and export them to Parquet."
            )
        yield piece
    yield tail


class Spool:
    def __init__(self, rows: Iterable[Json], folder: Path | None, *, for_file: bool = False) -> None:
        """Rows that are too long for memory go to a nameless file in `folder`."""
        self._place = folder or Path(tempfile.gettempdir())
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES, dir=str(self._place))  # noqa: SIM115
        self.size = 0
        self.tails: list[tuple[range, Json]] = []  # Of each row, with its place among the lines.
        try:
            with writing(self._place):
                for row in rows:
                    for piece in row_pieces(row, for_file=for_file):
                        self.size += self._file.write(piece)
                    self.tails.append((range(self.size - len(piece), self.size), tail_of(row)))
        except BaseException:
            self.close()
            raise

    def chunks(self, size: int | None = None) -> Iterator[bytes]:
        """The lines, or their first `size` bytes."""
        left = self.size if size is None else size
        with writing(self._place):
            self._file.seek(0)
            while chunk := self._file.read(min(left, _CHUNK_BYTES)):
                left -= len(chunk)
                yield chunk

    def list_entries(self) -> Iterator[bytes]:
        """The rows with commas between them, for a JSON list."""
        return (chunk.replace(b"\n", b",") for chunk in self.chunks(max(self.size - 1, 0)))

    def close(self) -> None:
        self._file.close()
