"""Reads many episodes of a store that is being written, without their ids and logprobs."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trueroll.core.items import Json
from trueroll.rollouts.jsonfile import dumps, loads
from trueroll.rollouts.reading import last_text
from trueroll.rollouts.score import Score
from trueroll.rollouts.store import Store

# Recording waits while a query runs, so each query reads about this much.
_QUERY_BYTES, _QUERY_EPISODES = 2**17, 256
_REST = 2  # While turns arrive, a scan rests so many times as long as it works.
# The result is one JSON text. For each further row SQLite would wait for the GIL, with the store locked.
_STATEMENT = """
SELECT CAST(group_concat(
    '[' || number || ',"' || hex(name) || '",' || outlived || ',' || closed || ',' || coalesce(score, 'null')
    || ',[' || (
        SELECT group_concat(
            '[' || id || ',' || kept || ',' || (kept + length(prompt_ids) / 4) || ','
            || (length(token_ids) / 4) || ',' || (mask_widths IS NOT NULL) || ',' || details || ']'
        ) FROM turns WHERE episode = number
    ) || ']]'
) AS BLOB) FROM episodes WHERE number IN ({})
"""


class ScannedTurn(NamedTuple):
    id: int
    kept: int  # How many of its parent's prompt and output ids begin its prompt.
    prompt_length: int
    output_length: int
    has_mask: bool
    details: Json  # As in the table of turns.


class ScannedEpisode(NamedTuple):
    number: int
    name: str
    outlived: bool
    closed: bool
    score: Score
    turns: list[ScannedTurn]

    @property
    def question(self) -> str:
        return last_text(self.turns[0].details["context"], "user")

    @property
    def task(self) -> str:
        """Its group, or else a digest of its first messages and their images."""
        if self.score.group is not None:
            return self.score.group
        first = self.turns[0].details
        opening = dumps([first["context"], first.get("context_images")])
        return "#" + hashlib.blake2b(opening, digest_size=6).hexdigest()

    @property
    def versions(self) -> list[str]:
        """Of the weights that sampled it, in their order."""
        spans = (span for turn in self.turns for span in turn.details["entry"]["weights"])
        return list(dict.fromkeys(span["version"] for span in spans))

    @property
    def fork_causes(self) -> list[str]:
        """As its rows give them."""
        lengths = {turn.id: turn.prompt_length + turn.output_length for turn in self.turns}
        causes = []
        for turn in self.turns:
            entry = turn.details["entry"]
            if entry["fork"] is not None:
                causes.append(entry["fork"])
            elif turn.kept < lengths.get(entry["parent"], 0):
                causes.append("prefix_mismatch")
        return causes

    @property
    def truncated(self) -> bool:
        """Whether a branch ends at the token limit, with a reply that the agent did not ask for again."""
        entries = [turn.details["entry"] for turn in self.turns]
        cut = [entry for entry in entries if entry["finish_reason"] == "length"]
        if not cut:
            return False
        parents = {entry["parent"] for entry in entries}
        last_retries = {entry["parent"]: entry["id"] for entry in entries if entry["fork"] == "retry"}
        ends = (entry for entry in cut if entry["id"] not in parents)
        return any(entry["id"] >= last_retries.get(entry["parent"], 0) for entry in ends)


def scan(store: Store, numbers: Sequence[int]) -> Iterator[ScannedEpisode]:
    """Those of these episodes that the store holds."""
    start, size, revision = 0, 8, store.activity.revision
    while batch := numbers[start : start + size]:
        started = time.thread_time()
        text = store.value(_STATEMENT.format(",".join("?" * len(batch))), *batch) or b""
        with store.checked():
            for number, name, outlived, closed, score, turns in loads(b"[%s]" % text):
                yield ScannedEpisode(
                    number,
                    bytes.fromhex(name).decode(),
                    outlived,
                    closed,
                    Score() if score is None else Score.from_json(score),
                    sorted(map(ScannedTurn._make, turns)),
                )
        if store.activity.revision != revision:  # The store is being written, and that needs the GIL more.
            time.sleep(_REST * (time.thread_time() - started))
        start += size
        size = max(1, min(4 * size, _QUERY_EPISODES, size * _QUERY_BYTES // (len(text) + 1)))
