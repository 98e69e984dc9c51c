"""Episodes and their turns in SQLite. This is format 2, or 3 with images (docs/reference/records.md).

A turn is stored as what it adds to its parent, so a store grows with the tokens. Turns never change.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from trueroll.core import DataError, Image, Routing
from trueroll.core.items import TOKEN_FIELDS, Json
from trueroll.rollouts.activity import Activity
from trueroll.rollouts.database import Database, DatabaseReader
from trueroll.rollouts.image_tables import ImageTables, agreeing_length
from trueroll.rollouts.images import StoredSpan
from trueroll.rollouts.jsonfile import dumps
from trueroll.rollouts.masks import mask_to_json
from trueroll.rollouts.packing import (
    FLOAT64,
    INT32,
    Ids,
    RoutingPatch,
    common_length,
    pack_mask,
    pack_routing,
    unpack_mask,
    unpack_routing,
)
from trueroll.rollouts.rows import IMAGE_FORMAT, NewerFormatError, RowTurn, lazy_rows
from trueroll.rollouts.score import Score
from trueroll.rollouts.turn import Turn, origin, replay_entry

STORE_FORMAT = 2  # Until it gets an image.
_APPLICATION_ID = int.from_bytes(b"trol")
# From 2,048 bytes on, hashlib gives up the GIL, and the switch of threads costs more than the hash.
_HASHED_AT_ONCE = 1984
NO_IDS: Ids = np.empty(0, INT32)

_SCHEMA = """
CREATE TABLE episodes (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    outlived INTEGER NOT NULL,  -- It is one turn that ended after the episode of this name had closed.
    named INTEGER NOT NULL,  -- The client chose the name.
    closed INTEGER NOT NULL DEFAULT 0,
    interrupted INTEGER NOT NULL DEFAULT 0,  -- Its server was killed, and its client has not come back.
    earlier_run INTEGER NOT NULL DEFAULT 0,  -- A server has stopped since it closed.
    turn_count INTEGER NOT NULL DEFAULT 0,
    fork_count INTEGER NOT NULL DEFAULT 0,
    last_turn INTEGER,  -- The rowid of its latest turn.
    file_start INTEGER,  -- Where its rows lie in the JSONL file, once they are all there.
    file_end INTEGER,
    group_name TEXT,
    score BLOB  -- JSON.
);
CREATE INDEX episodes_by_name ON episodes (name);
CREATE TABLE turns (
    episode INTEGER NOT NULL,
    id INTEGER NOT NULL,
    parent INTEGER,
    kept INTEGER NOT NULL,  -- The prompt begins with so many of the parent's prompt and output ids,
    prompt_ids BLOB NOT NULL,  -- and goes on with these, as int32.
    token_ids BLOB NOT NULL,  -- int32.
    tools BLOB NOT NULL,  -- A digest in `texts`.
    details BLOB NOT NULL,  -- JSON: `entry`, `origin`, `context` and `items`.
    logprobs BLOB NOT NULL,  -- float64.
    other_fields BLOB,  -- JSON: wide masks, and routed experts in an encoding that is not known.
    mask_widths BLOB,  -- int32.
    mask_ids BLOB,  -- int32.
    routing_layout BLOB,  -- JSON.
    routing_positions BLOB,  -- int32: the positions that are new, or differ from the parent's.
    routing_experts BLOB,
    PRIMARY KEY (episode, id)
);
CREATE TABLE texts (episode INTEGER, digest BLOB, json BLOB NOT NULL, PRIMARY KEY (episode, digest));
-- The turns of open episodes, by the messages that they answer. See episodes/index.py.
CREATE TABLE open_turns (
    episode INTEGER NOT NULL,
    id INTEGER NOT NULL,
    parent INTEGER,
    question_key BLOB NOT NULL,
    reply_key BLOB NOT NULL,
    preamble_key BLOB NOT NULL,
    reply_index INTEGER NOT NULL,
    ids_digest BLOB NOT NULL,
    template_digest BLOB NOT NULL,
    template_inputs BLOB NOT NULL,  -- A digest in `texts`.
    reasoning BLOB NOT NULL,  -- JSON.
    reply BLOB NOT NULL,  -- JSON.
    PRIMARY KEY (episode, id)
);
CREATE INDEX open_turns_by_question ON open_turns (question_key, episode);
CREATE INDEX open_turns_by_reply ON open_turns (reply_key, episode);
-- The rest is used only beside a JSONL file. See rollouts/rowfile.py.
CREATE TABLE tails (name TEXT, use INTEGER, file_start INTEGER, file_end INTEGER, json BLOB);
CREATE INDEX tails_by_name ON tails (name, use);
CREATE TABLE late_scores (name TEXT, use INTEGER, score BLOB, PRIMARY KEY (name, use));
CREATE TABLE notes (key TEXT PRIMARY KEY, value)
"""


class StoredEpisode(NamedTuple):
    number: int
    name: str
    closed: bool
    interrupted: bool
    earlier_run: bool
    turn_count: int
    fork_count: int
    file_start: int | None
    file_end: int | None
    score: Score


_EPISODE_COLUMNS = ", ".join(StoredEpisode._fields)


def digest(data: bytes | memoryview) -> bytes:
    view, hashed = memoryview(data).cast("B") if len(data) else b"", hashlib.sha256()
    for start in range(0, len(view), _HASHED_AT_ONCE):
        hashed.update(view[start : start + _HASHED_AT_ONCE])
    return hashed.digest()[:16]


class Store:
    """Its methods that write are for a caller that has begun a transaction."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.query, self.value = database.query, database.value
        self.activity = Activity()
        self._images = ImageTables(database)

    @classmethod
    @contextmanager
    def reading(cls, path: Path) -> Iterator[Self]:
        store = cls(DatabaseReader(path))
        try:
            if store.is_blank():  # Its server was killed as it began.
                store.database.close()
                store = cls(Database())
                store.create_tables()
            yield store
        finally:
            store.database.close()

    def is_blank(self) -> bool:
        """Refuses a database that is no store, or a store of a later format."""
        path, version = self.database.path, self.value("PRAGMA user_version")
        if not self.value("SELECT count(*) FROM sqlite_master"):
            return True
        if self.value("PRAGMA application_id") != _APPLICATION_ID:
            raise DataError(f"{path} exists and holds no rollouts. Name another file.")
        if version > IMAGE_FORMAT:
            raise NewerFormatError(
                f"{path} has format {version}, and this release reads up to {IMAGE_FORMAT}. Upgrade trueroll."
            )
        return False

    def create_tables(self) -> None:
        marks = [f"PRAGMA application_id = {_APPLICATION_ID}", f"PRAGMA user_version = {STORE_FORMAT}"]
        with self.database.transaction():
            for statement in (*_SCHEMA.split(";"), *marks):
                self.query(statement)

    def episodes(self, condition: str, *values: Any) -> list[StoredEpisode]:
        """`condition` is the SQL that follows WHERE."""
        rows = self.query(f"SELECT {_EPISODE_COLUMNS} FROM episodes WHERE {condition}", *values)
        with self.checked():
            return [StoredEpisode._make((*row[:-1], read_score(row[-1]))) for row in rows]

    def episode(self, name: str) -> StoredEpisode | None:
        if not name.isprintable():  # No episode has such a name, and SQLite takes no lone surrogate.
            return None
        return next(iter(self.episodes("name = ? AND NOT outlived", name)), None)

    def add_episode(self, name: str, named: bool = True, outlived: bool = False) -> int:
        statement = "INSERT INTO episodes (name, named, outlived, closed) VALUES (?, ?, ?, ?)"
        self.query(statement, name, named, outlived, outlived)
        number = int(self.value("SELECT last_insert_rowid()"))
        self.database.after_commit(self.activity.episode_started, number, outlived)
        return number

    def set_score(self, name: str, score: Score) -> None:
        """A score shows that the client of an open episode has come back."""
        parts = self.query("SELECT number, outlived, score FROM episodes WHERE name = ?", name)
        for number, outlived, earlier_score in parts:
            if outlived:
                self.database.after_commit(self.activity.episode_changed, number)
            else:
                rewards = read_score(earlier_score).measured_reward, score.measured_reward
                self.database.after_commit(self.activity.reward_changed, number, *rewards)
        changes = "score = ?, group_name = ?, interrupted = interrupted AND closed"
        statement = f"UPDATE episodes SET {changes} WHERE name = ?"
        self.query(statement, dumps(score.to_json()), score.group, name)

    def close_episode(self, number: int) -> None:
        self.query("UPDATE episodes SET closed = 1, interrupted = 0 WHERE number = ?", number)
        self.query("DELETE FROM open_turns WHERE episode = ?", number)
        self.database.after_commit(self.activity.episode_closed, number)

    def delete_episode(self, number: int) -> None:
        self._images.delete_episode(number)
        for table in ("turns", "texts", "open_turns"):
            self.query(f"DELETE FROM {table} WHERE episode = ?", number)
        self.query("DELETE FROM episodes WHERE number = ?", number)
        self.database.after_commit(self.activity.episode_changed, number)

    def add_turn(self, number: int, turn: Turn, parent_ids: Ids | None = None) -> None:
        """`parent_ids` spares reading the parent's prompt and output ids from the store."""
        if parent_ids is None:
            parent_ids = NO_IDS if turn.parent is None else self.ids(number, turn.parent)
        prompt = np.asarray(turn.prompt_token_ids, INT32)
        kept = common_length(prompt, parent_ids)
        if turn.parent is not None:
            parent_spans = self._images.span_tree(number).spans(turn.parent)
            kept = agreeing_length(list(map(StoredSpan.of, turn.images)), parent_spans, kept)
        self._images.add_spans(number, turn.id, (span for span in turn.images if span.end > kept))
        context, references = self._images.take_from_items(number, turn.context)
        details = {
            "entry": replay_entry(turn),
            "origin": origin(turn),
            "context": context,
            "items": turn.items,
            **({"context_images": references} if references else {}),
        }
        other_fields = {}
        mask = None if turn.mask is None else pack_mask(turn.mask)
        if turn.mask is not None and mask is None:
            other_fields["sampling_mask"] = mask_to_json(turn.mask)
        routing = None
        if turn.routed_experts is not None:
            routing = pack_routing(
                turn.routed_experts, turn.routing_shape, self._routing(number, turn.parent)
            )
            if routing is None:
                other_fields["routed_experts"] = turn.routed_experts
        self.query(
            "INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(number, turn.id, turn.parent, kept),
            prompt[kept:].tobytes(),
            np.asarray(turn.token_ids, INT32).tobytes(),
            self.add_text(number, dumps(turn.tools)),
            dumps(details),
            np.asarray(turn.logprobs, FLOAT64).tobytes(),
            dumps(other_fields) if other_fields else None,
            *(mask or (None, None)),
            *((dumps(routing.layout), routing.positions, routing.experts) if routing else (None, None, None)),
        )
        self.query(
            "UPDATE episodes SET turn_count = turn_count + 1, fork_count = fork_count + ?, interrupted = 0, "
            "last_turn = (SELECT max(rowid) FROM turns) WHERE number = ?",
            turn.fork is not None,
            number,
        )
        fork = turn.fork or ("prefix_mismatch" if kept < len(parent_ids) else None)  # As its row will say.
        self.database.after_commit(self.activity.turn_added, number, turn.finish_reason, fork)

    def turn_bytes(self, name: str) -> int:
        """About how much room the turns of an episode take."""
        columns = ("prompt_ids", "details", "logprobs", "other_fields", "mask_ids", "routing_experts")
        sizes = " + ".join(f"total(length({column}))" for column in columns)
        statement = f"SELECT {sizes} FROM episodes JOIN turns ON episode = number WHERE name = ?"
        return int(self.value(statement, name)) + self._images.bytes_used_by(name)

    def add_text(self, number: int, text: bytes) -> bytes:
        """Stores JSON that many turns of an episode share, such as its tools. Returns its digest."""
        key = digest(text)
        self.query("INSERT OR IGNORE INTO texts VALUES (?, ?, ?)", number, key, text)
        return key

    def text(self, number: int, key: bytes) -> Any:
        return json.loads(self.value("SELECT json FROM texts WHERE episode = ? AND digest = ?", number, key))

    def image(self, key: str) -> Image | None:
        """By its SHA-256."""
        is_held = self._images.exist and self.value("SELECT 1 FROM images WHERE digest = ?", key)
        return self._images.image(key) if is_held else None

    def note(self, key: str) -> Any:
        return self.value("SELECT value FROM notes WHERE key = ?", key)

    def set_note(self, key: str, value: Any) -> None:
        self.query("INSERT OR REPLACE INTO notes VALUES (?, ?)", key, value)

    def ids(self, number: int, turn_id: int) -> Ids:
        """A turn's prompt and output."""
        statement = "SELECT id, parent, kept, prompt_ids, token_ids FROM turns WHERE episode = ? AND id <= ?"
        return _IdTree(self.query(statement, number, turn_id)).ids(turn_id)

    def turns(self, episode: StoredEpisode, *, with_routing: bool = True) -> list[RowTurn]:
        """Each reads its arrays only when a row asks for its token fields."""
        rows = self.query(
            "SELECT id, parent, kept, prompt_ids, token_ids, tools, details FROM turns "
            "WHERE episode = ? AND id < ? ORDER BY id",
            episode.number,
            episode.turn_count,
        )
        with self.checked():
            if len(rows) != episode.turn_count:
                raise DataError(f"the episode {episode.name!r} lacks some of its turns")
            tree = _IdTree([row[:5] for row in rows])
            span_tree = self._images.span_tree(episode.number)
            tools = {key: self.text(episode.number, key) for key in {row[5] for row in rows}}
            return [
                RowTurn(
                    **self._details(details),
                    tools=tools[tools_key],
                    prompt_length=tree.prompt_length(turn_id),
                    output_length=len(tree.output(turn_id)),
                    extends_parent=tree.extends_parent(turn_id),
                    prompt_key=partial(tree.prompt_digest, turn_id),
                    token_fields=partial(self._token_fields, episode.number, tree, turn_id, with_routing),
                    spans=partial(span_tree.spans, turn_id),
                    image=self._images.image,
                )
                for turn_id, *_, tools_key, details in rows
            ]

    def rows(self, episode: StoredEpisode, turns: list[RowTurn] | None = None) -> Iterator[Json]:
        """As `lazy_rows` gives them."""
        notes = {"interrupted": True} if episode.interrupted else None
        turns = self.turns(episode) if turns is None else turns
        with self.checked():
            yield from lazy_rows(turns, episode.name, episode.score, notes=notes)

    def _details(self, stored: bytes) -> Json:
        details: Json = json.loads(stored)
        if references := details.pop("context_images", None):
            details["context"] = self._images.put_into_items(details["context"], references)
        return details

    def _routing(self, number: int, turn_id: int | None) -> Routing | None:
        """None if the turn has none that could be packed."""
        patches = []
        while turn_id is not None:
            [(parent, layout, positions, experts)] = self.query(
                "SELECT parent, routing_layout, routing_positions, routing_experts FROM turns "
                "WHERE episode = ? AND id = ?",
                number,
                turn_id,
            )
            if layout is None:
                break
            patches.append(RoutingPatch(json.loads(layout), positions, experts))
            turn_id = parent if patches[-1].layout["inherits"] and parent < turn_id else None
        return unpack_routing(patches[::-1]) if patches else None

    def _token_fields(self, number: int, tree: "_IdTree", turn_id: int, with_routing: bool) -> Json:
        [(logprobs, other_fields, mask_widths, mask_ids, has_routing)] = self.query(
            "SELECT logprobs, other_fields, mask_widths, mask_ids, routing_layout IS NOT NULL FROM turns "
            "WHERE episode = ? AND id = ?",
            number,
            turn_id,
        )
        with self.checked():
            arrays = tree.prompt(turn_id), tree.output(turn_id), np.frombuffer(logprobs, FLOAT64)
            fields: Json = dict(zip(TOKEN_FIELDS, arrays, strict=True))
            fields["sampling_mask"] = None if mask_widths is None else unpack_mask(mask_widths, mask_ids)
            if with_routing and has_routing and (routing := self._routing(number, turn_id)):
                fields["routed_experts"] = routing.encode()
            return fields | json.loads(other_fields or "{}")

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Around code that trusts what it has read."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(f"{self.database.path} is damaged: {error}. Restore it from a copy.") from None


def read_score(stored: bytes | None) -> Score:
    return Score() if stored is None else Score.from_json(json.loads(stored))


class _Addition(NamedTuple):
    parent: int | None
    kept: int
    prompt_ids: Ids
    token_ids: Ids


class _IdTree:
    """Puts the ids of an episode's turns together from what each turn added."""

    def __init__(self, rows: list[Any]) -> None:
        self._turns = {
            turn_id: _Addition(parent, kept, np.frombuffer(prompt, INT32), np.frombuffer(output, INT32))
            for turn_id, parent, kept, prompt, output in rows
        }
        self._latest_id: int | None = None  # Turns are mostly asked for in order, so the last is kept.
        self._latest_ids = NO_IDS

    def prompt_length(self, turn_id: int) -> int:
        return self._turns[turn_id].kept + len(self._turns[turn_id].prompt_ids)

    def output(self, turn_id: int) -> Ids:
        return self._turns[turn_id].token_ids

    def extends_parent(self, turn_id: int) -> bool:
        parent, kept, _, _ = self._turns[turn_id]
        return parent is not None and kept == self.prompt_length(parent) + len(self.output(parent))

    def prompt(self, turn_id: int) -> Ids:
        return self.ids(turn_id)[: self.prompt_length(turn_id)]

    def prompt_digest(self, turn_id: int) -> bytes:
        return digest(self.prompt(turn_id).data)

    def ids(self, turn_id: int) -> Ids:
        ids = np.empty(self.prompt_length(turn_id) + len(self.output(turn_id)), INT32)
        missing, source = len(ids), turn_id  # The first `missing` ids are those of the turn `source`.
        while missing and source != self._latest_id:
            parent, kept, prompt_ids, token_ids = self._turns[source]
            if missing > kept:
                ids[kept:missing] = np.concatenate([prompt_ids, token_ids])[: missing - kept]
                missing = kept
            if missing:
                if parent is None or parent >= source:
                    raise DataError(f"turn {source} does not come after its parent")
                source = parent
        ids[:missing] = self._latest_ids[:missing]
        self._latest_id, self._latest_ids = turn_id, ids
        return ids
