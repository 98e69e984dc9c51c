"""A store's images: each file once, the episodes that use it, and its spans in their prompts.

The first image adds these tables and makes the store format 3. Earlier releases still open a store of text.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from trueroll.core import DataError, Image, ImageSpan
from trueroll.core.items import Json
from trueroll.rollouts.database import Database
from trueroll.rollouts.images import StoredSpan, StoredUrl, encoded, held_image, placed_parts, with_parts
from trueroll.rollouts.rows import IMAGE_FORMAT

_SCHEMA = """
CREATE TABLE images (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE image_uses (episode INTEGER, digest TEXT, PRIMARY KEY (episode, digest)) WITHOUT ROWID;
CREATE INDEX image_uses_by_digest ON image_uses (digest);
-- A turn also has those spans of its parent that lie within the ids that it kept.
CREATE TABLE image_spans (
    episode INTEGER,
    turn INTEGER,
    digest TEXT NOT NULL,
    span_start INTEGER,
    span_end INTEGER NOT NULL,
    pixels_digest TEXT,
    PRIMARY KEY (episode, turn, span_start)
) WITHOUT ROWID
"""


class SpanTree:
    """Puts the spans of an episode's turns together from what each turn added."""

    def __init__(self, turns: Iterable[Any], spans: Iterable[Any]) -> None:
        self._parents = {turn_id: (parent, kept) for turn_id, parent, kept in turns}
        self._added: dict[int, list[StoredSpan]] = defaultdict(list)
        for turn_id, *span in spans:
            self._added[turn_id].append(StoredSpan(*span))

    def spans(self, turn_id: int) -> list[StoredSpan]:
        spans = list(self._added[turn_id])
        parent, kept = self._parents.get(turn_id, (None, 0))
        while parent is not None and parent < turn_id and kept:
            spans += [span for span in self._added[parent] if span.end <= kept]
            turn_id, (parent, kept_by_parent) = parent, self._parents[parent]
            kept = min(kept, kept_by_parent)
        return sorted(spans, key=lambda span: span.start)


def agreeing_length(spans: Sequence[StoredSpan], others: Sequence[StoredSpan], length: int) -> int:
    """For two prompts with `length` leading ids in common: how many of those stand for the same images."""
    return min([length, *(span.start for span in set(spans) ^ set(others))])


class ImageTables:
    """Its methods that write are for a caller that has begun a transaction."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._query, self._value = database.query, database.value

    @property
    def exist(self) -> bool:
        """This is asked each time, since a server may add them while we read, or roll them back."""
        return bool(self._value("PRAGMA user_version") >= IMAGE_FORMAT)

    def add_spans(self, number: int, turn_id: int, spans: Iterable[ImageSpan]) -> None:
        for span in spans:
            self._add(number, span.image)
            self._query(
                "INSERT INTO image_spans VALUES (?, ?, ?, ?, ?, ?)", number, turn_id, *StoredSpan.of(span)
            )

    def take_from_items(self, number: int, items: Sequence[Json]) -> tuple[list[Json], list[Any]]:
        """Stores the items' images. Returns the items without them, and references for `put_into_items`."""
        emptied, references = [], []
        for place, part in placed_parts(items):
            if isinstance(url := part.get("image_url"), str) and (image := held_image(part)):
                head = url[: url.find(",") + 1]
                if url == head + encoded(image):  # Other spellings could not be given back.
                    self._add(number, image)
                    emptied.append((place, part | {"image_url": head}))
                    references.append([*place, image.digest])
        return with_parts(items, emptied), references

    def put_into_items(self, items: Sequence[Json], references: Iterable[Any]) -> list[Json]:
        parts = dict(placed_parts(items))
        filled = []
        for item_place, key, index, digest in references:
            place = item_place, key, index
            url = StoredUrl(parts[place]["image_url"], digest, self.image)
            filled.append((place, parts[place] | {"image_url": url}))
        return with_parts(items, filled)

    def span_tree(self, number: int) -> SpanTree:
        statement = (
            "SELECT turn, digest, span_start, span_end, pixels_digest FROM image_spans WHERE episode = ?"
        )
        spans = self._query(statement, number) if self.exist else []
        turns = self._query("SELECT id, parent, kept FROM turns WHERE episode = ?", number) if spans else []
        return SpanTree(turns, spans)

    def image(self, digest: str) -> Image:
        data = self._value("SELECT data FROM images WHERE digest = ?", digest)
        if not isinstance(data, bytes) or (image := Image(data)).digest != digest:
            fault = "is missing" if data is None else "was changed"
            raise DataError(
                f"{self._database.path} is damaged: the image with the SHA-256 {digest!r:.70} {fault}. "
                "Restore it from a copy."
            )
        return image

    def bytes_used_by(self, name: str) -> int:
        if not self.exist:
            return 0
        tables = "episodes JOIN image_uses ON episode = number JOIN images USING (digest)"
        return int(self._value(f"SELECT total(length(data)) FROM {tables} WHERE name = ?", name))

    def delete_episode(self, number: int) -> None:
        """An image goes with the last episode that uses it."""
        if not self.exist:
            return
        used = self._query("SELECT digest FROM image_uses WHERE episode = ?", number)
        for table in ("image_spans", "image_uses"):
            self._query(f"DELETE FROM {table} WHERE episode = ?", number)
        for (digest,) in used:
            if not self._value("SELECT 1 FROM image_uses WHERE digest = ? LIMIT 1", digest):
                self._query("DELETE FROM images WHERE digest = ?", digest)

    def _add(self, number: int, image: Image) -> None:
        if not self.exist:
            for statement in (*_SCHEMA.split(";"), f"PRAGMA user_version = {IMAGE_FORMAT}"):
                self._query(statement)
        if not self._value("SELECT 1 FROM images WHERE digest = ?", image.digest):
            self._query("INSERT INTO images VALUES (?, ?)", image.digest, image.data)
        self._query("INSERT OR IGNORE INTO image_uses VALUES (?, ?)", number, image.digest)
