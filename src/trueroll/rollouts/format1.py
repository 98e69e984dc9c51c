"""The folder FILE.open, in which a server of format 1 kept open episodes and late scores.

It holds a journal for each open episode, and late.jsonl. A journal's last line may note the span of FILE that
its rows were about to take. Readers include the folder, and the next server moves it into its store.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from trueroll.core import DataError
from trueroll.core.items import Json
from trueroll.rollouts.jsonfile import dumps, loads
from trueroll.rollouts.rowfile import RowFile
from trueroll.rollouts.rows import check_format, episode_rows
from trueroll.rollouts.score import Score
from trueroll.rollouts.store import Store, digest
from trueroll.rollouts.tails import Written
from trueroll.rollouts.turn import Turn, parse_turn, token_fields
from trueroll.rollouts.writer import RolloutWriter, writing

_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


class OpenFolder:
    def __init__(self, record: Path) -> None:
        self.path = record.with_name(record.name + ".open")
        self.late_log = self.path / "late.jsonl"
        self._spans = {path: _written_span(path) for path in sorted(self.path.glob("*.journal"))}

    def whole_size(self, size: int) -> int:
        """How many of the record's `size` bytes hold whole episodes."""
        return min([size, *(span.start for span in self._spans.values() if span and span.stop > size)])

    def journals(self, size: int) -> Iterator["Journal"]:
        """Of the episodes that are not in the record's first `size` bytes."""
        for path, span in self._spans.items():
            if (span is None or span.stop > size) and (journal := Journal.read(path)).turns:
                yield journal

    def move_journals(self, store: Store, record: RolloutWriter) -> None:
        """Their episodes stay open, so that they can still be rewarded and closed."""
        size = self.whole_size(record.size)
        for journal in self.journals(size):
            if store.note(journal.key):
                continue
            if not journal.outlived and store.episode(journal.episode):
                raise DataError(
                    f"Both {self.path} and {store.database.path} hold an episode {journal.episode!r}. "
                    "Move one of the two away."
                )
            journal.add_to(store)
        if size < record.size:
            record.truncate(size)
        with writing(self.path):
            for path in self._spans:
                path.unlink()

    def move_late_scores(self, file: RowFile) -> None:
        """Removes the folder too. Entering a score twice changes nothing, so a kill does no harm."""
        scores = self.late_scores()
        for written in scores:
            if not (written.episode.isprintable() and 0 <= written.use < 2**31 and file.tails(written)):
                raise DataError(
                    f"{self.late_log} holds a reward for the episode {written.episode!r:.80}, which "
                    f"{file.path} lacks. Put the file back as it was, or move {self.late_log.name} away."
                )
        for written, score in scores.items():
            file.change_score(written, score)
        if self.path.is_dir():
            with writing(self.path):
                self.late_log.unlink(missing_ok=True)
            with suppress(OSError):  # Someone else's file may be in it.
                self.path.rmdir()

    def late_scores(self) -> dict[Written, Score]:
        scores: dict[Written, Score] = {}
        try:
            for line in _whole_lines(self.late_log):
                entry = json.loads(line)
                written = Written(str(entry["episode"]), int(entry["use"]))
                scores[written] = scores.get(written, Score()).updated(Score.from_json(entry))
        except _DAMAGE as error:
            raise DataError(
                f"Cannot read the late rewards in {self.late_log}: {error}. Repair or remove that line."
            ) from None
        return scores


@dataclass
class Journal:
    episode: str = ""
    turns: list[Turn] = field(default_factory=list)
    score: Score = field(default_factory=Score)

    @classmethod
    def read(cls, path: Path) -> Self:
        journal = cls()
        try:
            for line in _whole_lines(path):
                if "span" in (entry := loads(line)):
                    break
                if "turn" in entry:
                    check_format(entry)
                    journal.episode = str(entry["episode"])
                    journal.turns.append(_checked(parse_turn(**entry["turn"]), len(journal.turns)))
                else:
                    journal.score = Score.from_json(json.loads(line))
            if not (journal.episode + (journal.score.group or "")).isprintable():
                raise DataError("its id or its group is not printable")
        except _DAMAGE as error:
            raise DataError(
                f"Cannot read the open episode in {path}: {error}. Move that file away."
            ) from None
        return journal

    @property
    def outlived(self) -> bool:
        """Whether it holds a turn that ended after its episode had closed."""
        return self.turns[0].fork == "closed"

    @property
    def key(self) -> str:
        """A store that has taken the journal notes this, in case of a kill before the journal is removed."""
        return f"journal {digest(dumps([self.episode, token_fields(self.turns[-1])])).hex()}"

    def add_to(self, store: Store) -> None:
        with store.database.transaction():
            number = store.add_episode(self.episode, outlived=self.outlived)
            for turn in self.turns:
                store.add_turn(number, turn)
            store.set_score(self.episode, self.score)
            store.query("UPDATE episodes SET interrupted = 1 WHERE number = ?", number)
            store.set_note(self.key, True)

    def rows(self) -> list[Json]:
        return episode_rows(self.turns, episode=self.episode, notes={"interrupted": True}, **vars(self.score))


def _checked(turn: Turn, place: int) -> Turn:
    lists = (turn.context, turn.items, turn.tools)
    if not turn.items or not all(type(items) is list and set(map(type, items)) <= {dict} for items in lists):
        raise DataError("a turn's items are not lists of objects")
    if not all(isinstance(item.get("type"), str) for item in (*turn.context, *turn.items)):
        raise DataError("an item has no type")
    if turn.id != place:
        raise DataError(f"turn {turn.id} stands where turn {place} belongs")
    if turn.parent is not None and not 0 <= turn.parent < turn.id:
        raise DataError(f"turn {turn.id} does not come after its parent")
    return turn


def _whole_lines(path: Path) -> Iterator[bytes]:
    """A torn last line was never acknowledged. A file that is gone has been moved into a store."""
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))


def _written_span(path: Path) -> range | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - 80, 0))
        if found := re.search(rb'(?:^|\n)\{"span":\[(\d+),(\d+)\]\}\n$', file.read()):
            return range(int(found[1]), int(found[2]))
    return None
