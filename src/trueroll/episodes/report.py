"""What a client is told about an episode."""

import json
from collections.abc import Iterator
from contextlib import ExitStack

from trueroll.core.items import Json
from trueroll.rollouts.jsonfile import dumps
from trueroll.rollouts.rows import RowTurn
from trueroll.rollouts.spool import Spool
from trueroll.rollouts.store import StoredEpisode


def overview(episode: StoredEpisode) -> Json:
    return {
        "id": episode.name,
        "group": episode.score.group,
        "closed": bool(episode.closed),
        "reward": episode.score.reward,
        "turn_count": episode.turn_count,
        "fork_count": episode.fork_count,
    }


class Report:
    """An episode's tree of turns, and its rows unless they were left out. It can be read once."""

    def __init__(self, episode: StoredEpisode, turns: list[RowTurn], rows: Spool | None) -> None:
        outline = [
            {
                "id": turn.id,
                "parent": turn.parent,
                "fork": turn.entry["fork"],
                "contiguous": turn.extends_parent,
                "warnings": turn.entry["warnings"],
                "reward": episode.score.turn_rewards.get(turn.id),
                "finish_reason": turn.entry["finish_reason"],
                "prompt_tokens": turn.prompt_length,
                "completion_tokens": turn.output_length,
            }
            for turn in turns
        ]
        self._summary, self._rows = dumps(overview(episode) | {"turns": outline})[:-1], rows

    def chunks(self) -> Iterator[bytes]:
        """One JSON object. The rows of a long episode would not fit in memory at once."""
        if self._rows is None:
            yield self._summary
            return
        with ExitStack() as stack:
            stack.callback(self._rows.close)
            yield self._summary[:-1] + b',"rows":['
            yield from self._rows.list_entries()
            yield b"]}"

    def to_json(self) -> Json:
        whole: Json = json.loads(b"".join(self.chunks()))
        return whole
