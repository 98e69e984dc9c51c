"""What the page asks of a running server, which live.js describes. Each answer is JSON, in gzip."""

import gzip
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from trueroll.chat import Tokenizer
from trueroll.chat.local import local_tokenizer
from trueroll.core import DataError, Image
from trueroll.core.items import Json
from trueroll.rollouts import Rollout
from trueroll.rollouts.images import encoded
from trueroll.rollouts.jsonfile import dumps
from trueroll.rollouts.records import AS_ARRAYS, parsed_row
from trueroll.rollouts.rowfile import STORE_SUFFIX
from trueroll.rollouts.store import Store
from trueroll.viewer.episode import episode
from trueroll.viewer.gallery import raster_type
from trueroll.viewer.index import titles
from trueroll.viewer.messages import messages
from trueroll.viewer.page import vocabulary
from trueroll.viewer.scan import ScannedEpisode, scan

BLOCK = 1024  # The page fetches the index in blocks of so many episode numbers.
_COMPARED = 512  # A title shows where a question differs from others, within so many characters.
_RECENT_QUESTIONS = 32


class Search(NamedTuple):
    text: str
    replies_only: bool


class LiveView:
    """For one thread at a time, and not an event loop's. It only reads the store."""

    def __init__(self, store: Store, tokenizer: Tokenizer, model: str) -> None:
        self._store, self._tokenizer, self._model = store, tokenizer, model
        self._local_tokenizer = cache(local_tokenizer)
        self._blocks: dict[int, bytes] = {}  # They were up to date at this revision:
        self._revision = store.activity.revision
        self._recent_questions: deque[str] = deque(maxlen=_RECENT_QUESTIONS)

    def opening(self) -> bytes:
        revision = self._store.activity.revision
        first, last = (self._store.value(f"SELECT {end}(number) FROM episodes") for end in ("min", "max"))
        blocks = [] if first is None or last is None else range(last // BLOCK, first // BLOCK - 1, -1)
        found = {"revision": revision, "blocks": list(blocks)}
        return _packed(found | {"model": self._model, "subtitle": _subtitle(self._store.database.path)})

    def block(self, block: int, search: Search | None = None) -> bytes:
        """Its episodes' entries, or the numbers of those that a search finds."""
        numbers = range(block * BLOCK, (block + 1) * BLOCK)
        if search:
            return _packed(self._found(numbers, search))
        self._revision, changed = self._store.activity.changed_since(self._revision)
        for stale in list(self._blocks) if changed is None else {number // BLOCK for number in changed}:
            self._blocks.pop(stale, None)
        if block in self._blocks:
            return self._blocks[block]
        entries = self._entries(numbers)
        packed = _packed(entries)
        if entries:
            self._blocks[block] = packed
        return packed

    def changes(self, since: int, search: Search | None = None) -> bytes:
        """Null for a page that is too far behind. An episode in `changed` that has no entry is gone."""
        revision, changed = self._store.activity.changed_since(since)
        if changed is None:
            return _packed(None)
        numbers = sorted(changed)
        news = {"revision": revision, "changed": numbers, "entries": self._entries(numbers)}
        return _packed(news | {"found": search and self._found(numbers, search)})

    def episode(self, number: int) -> bytes:
        """As in a written page, with its own vocabulary and its images' digests. Null if it is gone."""
        rows = self._rows(number)
        if not rows:
            return _packed(None)
        digests: dict[str, str] = {}

        def number_of(image: Image) -> int:
            image_number = int(
                image.digest[:12], 16
            )  # It is the same in all episodes, and a double holds it.
            digests[str(image_number)] = image.digest
            return image_number

        shown = episode([(row, None) for row in rows], number_of)
        model = rows[0].turns[0].model
        is_served = model == self._model or self._store.activity.began_here(number)
        tokenizer = self._tokenizer if is_served else self._local_tokenizer(model)
        texts = vocabulary(tokenizer, set(_token_ids(shown["tokens"])))
        return _packed(shown | {"line": None, "run": 0, "vocabulary": texts, "images": digests})

    def image(self, digest: str) -> bytes:
        """Null for one that is gone, or is no raster image."""
        image = self._store.image(digest)
        kind = image and raster_type(image)
        return _packed({"type": kind, "data": encoded(image)} if image and kind else None)

    def _rows(self, number: int) -> list[Rollout]:
        store = self._store
        try:
            return [
                Rollout.from_row(parsed_row(row, AS_ARRAYS))
                for stored in store.episodes("number = ?", number)
                for row in store.rows(stored, store.turns(stored, with_routing=False))
            ]
        except (DataError, ValueError):
            if store.episodes("number = ?", number):
                raise
            return []  # It was evicted while it was being read.

    def _entries(self, numbers: Sequence[int]) -> list[Sequence[object]]:
        """The values are those that ENTRY names in live.js."""
        entries, questions = [], []
        for found in scan(self._store, numbers):
            questions.append(found.question[:_COMPARED])
            entries.append(
                (
                    found.number,
                    found.task,
                    found.score.measured_reward,
                    int(not found.outlived),
                    int(not found.closed),
                    sum(turn.output_length for turn in found.turns),
                    int(found.truncated),
                    found.fork_causes,
                    next(iter(found.versions), None),
                    int(any(turn.has_mask for turn in found.turns)),
                )
            )
        own_titles = titles([*questions, *self._recent_questions])
        self._recent_questions.extend(dict.fromkeys(questions))
        return [(*entry, title) for entry, title in zip(entries, own_titles, strict=False)]

    def _found(self, numbers: Sequence[int], search: Search) -> list[int]:
        pattern = re.compile(re.escape(search.text), re.IGNORECASE)
        episodes = scan(self._store, numbers)
        return [
            found.number for found in episodes if any(map(pattern.search, _texts(found, search.replies_only)))
        ]


def _subtitle(path: Path | None) -> str:
    if path is None:
        return "Episodes in memory"
    if path.suffix == STORE_SUFFIX:
        return f"This run's episodes, recorded to {path.stem}"
    return f"Episodes in {path.name}"


def _texts(found: ScannedEpisode, replies_only: bool) -> Iterator[str]:
    if not replies_only:
        yield found.name
    for turn in found.turns:
        items = turn.details["items"] if replies_only else [*turn.details["context"], *turn.details["items"]]
        yield from (message[1] for message in messages(items, lambda image: 0))


def _token_ids(outline: Iterable[Json]) -> Iterator[int]:
    for part in outline:
        yield from _token_ids(part["branch"]) if "branch" in part else (a for a in part["atoms"] if a >= 0)


def _packed(value: object) -> bytes:
    return gzip.compress(dumps(value), 1)
