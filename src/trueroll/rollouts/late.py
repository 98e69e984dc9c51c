"""Scores that arrive after their episode's rows were written.

The rollout file is only appended to while it is recorded, so these wait in FILE.open/late.jsonl, where
readers find them. When the recorder closes, it writes the file once more with them entered. Entering one
twice changes nothing, so a kill at any point is harmless.
"""

import json
import os
import stat
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trueroll.core import DataError
from trueroll.core.items import Json
from trueroll.rollouts.jsonfile import dumps, loads, whole_lines
from trueroll.rollouts.permissions import narrow
from trueroll.rollouts.score import Score
from trueroll.rollouts.writer import RolloutWriter, writing

_NAME = "late.jsonl"


class Written(NamedTuple):
    """An episode in a file. An id can be used again, as after a restart."""

    episode: str
    use: int  # Of that id in the file, from 1.


class _Uses:
    """Tells which episode each row of a file belongs to. It must be shown the rows in order."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def of(self, row: Any) -> Written | None:
        match row:
            case {"trueroll": {"episode": str(episode), "branch": branch, "turns": [{"fork": fork}, *_]}}:
                self.counts[episode] += branch == 0 and fork != "closed"
                return Written(episode, self.counts[episode])
        return None


class LateScores:
    """Those that wait in a folder, for one pass over the file."""

    def __init__(self, folder: Path) -> None:
        self.scores: dict[Written, Score] = {}
        self._uses = _Uses()
        try:
            for line in whole_lines(folder / _NAME):
                entry = json.loads(line)
                key = Written(entry["episode"], entry["use"])
                self.scores[key] = self.scores.get(key, Score()).updated(Score.from_json(entry))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise DataError(
                f"Cannot read the late rewards in {folder / _NAME}: {error}. Repair or remove that line."
            ) from None

    def of(self, row: Any) -> Score | None:
        written = self._uses.of(row) if self.scores else None
        return self.scores.get(written) if written else None


class LateLog:
    """The recorder's side. Thread-safe."""

    def __init__(self, writer: RolloutWriter, folder: Path) -> None:
        self.path = folder / _NAME
        self._writer, self._rollouts = writer, writer.path
        self._lock = threading.Lock()
        # What the file's first `_indexed` bytes hold. It stays empty until a score is late.
        self._uses, self._indexed = _Uses(), 0
        self._turn_counts: dict[str, int] = {}

    def turn_count(self, episode: str, size: int) -> int:
        """Of the latest episode of this id in the file's first `size` bytes; 0 if there is none."""
        with self._lock, writing(self._rollouts), self._rollouts.open("rb") as file:
            file.seek(self._indexed)
            while self._indexed < size and (line := file.readline()):
                self._indexed += len(line)
                self._index(_parsed(line))
            return self._turn_counts.get(episode, 0)

    def check_rows_exist(self, size: int) -> None:
        """Or a score whose rows were removed would go to the next episode of that id."""
        for episode, use in LateScores(self.path.parent).scores:
            self.turn_count(episode, size)
            if self._uses.counts[episode] < use:
                raise DataError(
                    f"{self.path} holds a reward for the episode {episode!r:.80}, which {self._rollouts} "
                    f"lacks. Put the file back as it was, or move {self.path.name} away."
                )

    def add(self, episode: str, score: Score) -> None:
        """For the episode that `turn_count` last found."""
        with self._lock, RolloutWriter(self.path, beside=self._writer) as log:
            log.mend()
            log.append([{"episode": episode, "use": self._uses.counts[episode], **score.to_json()}])

    def enter(self) -> None:
        """Replace the rollout file by one that holds the scores. Nobody may be appending to it."""
        late = LateScores(self.path.parent)
        with writing(self._rollouts):
            if late.scores:
                self._rewrite(self._rollouts.resolve(), late)
            self.path.unlink(missing_ok=True)

    def _index(self, row: Json) -> None:
        before = self._uses.counts.get(row.get("trueroll", {}).get("episode"), 0)
        if written := self._uses.of(row):
            earlier = self._turn_counts.get(written.episode, 0) if written.use == before else 0
            self._turn_counts[written.episode] = max(earlier, row["trueroll"]["turns"][-1]["id"] + 1)

    def _rewrite(self, path: Path, late: LateScores) -> None:
        partial = path.with_name(f".{path.name}.partial")
        try:
            partial.unlink(missing_ok=True)  # A kill may have left one with other permissions.
            partial.touch(0o600)
            with path.open("rb") as old, partial.open("wb") as new:
                for line in old:
                    if score := late.of(_parsed(line)):
                        row = json.loads(line)  # It keeps integers of any size.
                        score.apply(row)
                        line = dumps(row)
                    new.write(line)
                new.flush()
                os.fsync(new.fileno())
            record = path.stat()
            with suppress(OSError):
                os.chown(partial, -1, record.st_gid)  # Before the mode, which would open it to our own group.
            partial.chmod(stat.S_IMODE(record.st_mode))
            narrow(partial, record)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _parsed(line: bytes) -> Json:
    """Empty for a line that is no row of ours. Readers report those."""
    with suppress(ValueError, RecursionError):
        if isinstance(row := loads(line), dict) and isinstance(row.get("trueroll"), dict):
            return row
    return {}
