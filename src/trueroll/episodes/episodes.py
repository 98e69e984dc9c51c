"""The episodes of one server: prompts from messages, and turns and scores into the store."""

import logging
import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trueroll.chat import ReasoningPolicy, Tokenizer
from trueroll.chat.splice import check_policy
from trueroll.core import BackendInfo, RequestError, Sample, SamplingParams
from trueroll.core.items import Json
from trueroll.core.messages import Message, Tools, read_message
from trueroll.core.params import is_integer, refusal
from trueroll.episodes.history import History, vocabulary_key
from trueroll.episodes.index import TurnIndex
from trueroll.episodes.node import Node
from trueroll.episodes.planner import Planner
from trueroll.episodes.prompt import PlannedPrompt, TurnRef
from trueroll.episodes.report import Report, overview
from trueroll.rollouts import Recorder, Turn
from trueroll.rollouts.packing import INT32, Ids
from trueroll.rollouts.recorder import Rows
from trueroll.rollouts.score import Score
from trueroll.rollouts.store import NO_IDS, StoredEpisode
from trueroll.vision import ImageLimits

_log = logging.getLogger("trueroll")

MAX_ID_LENGTH = 256
_LOST_IDS_KEPT = 100_000
_MANY_OPENINGS = 3  # So many conversations under one system prompt suggest a harness, not one agent.
# Without a record, the order in which episodes are evicted: closed, then unnamed, and each oldest first.
_EVICTION_ORDER = "closed DESC, named, last_turn"
_REWRITES = ("edited", "compaction", "unknown_history")  # Forks that a dropped image may explain.


class UnknownEpisodeError(RequestError):
    status = 404


class ClosedEpisodeError(RequestError):
    status = 409


class LostEpisodeError(RequestError):
    status = 410


class Rewarded(NamedTuple):
    """What a caller should know about the episode that a reward went to."""

    replaced: float | None  # The reward that the episode, or its turn, had before.
    earlier_run: bool  # A server has stopped since the episode closed.


class Episodes:
    """Thread-safe. Call `begin`, sample from its prompt, `commit` each sample, and `release` in any case.

    The recorder's store holds the episodes, and `memory_mb` bounds a cache of it. Without a recorder the
    store is in memory too, and episodes are evicted to keep within that bound.
    With `recognise` off, a request that names no episode and carries no ids is rendered afresh.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        recorder: Recorder | None = None,
        reasoning: ReasoningPolicy = "keep",
        recognise: bool = True,
        memory_mb: float = 512,
    ) -> None:
        check_policy(reasoning)
        if not 0 < memory_mb < math.inf:
            raise refusal("episode memory", memory_mb, "a number of megabytes above 0")
        self._tokenizer, self._first_key = tokenizer, vocabulary_key(tokenizer)
        self._recorder = recorder or Recorder()
        self._store, self._lock = self._recorder.store, self._recorder.store.database.lock
        self.store = self._store  # For those who only read it: the viewer and the metrics.
        budget = int(memory_mb * 2**20)
        self._store_limit: int | None = None
        self._not_evicting: AbstractContextManager[Any] = nullcontext()  # Within it, an episode stays.
        if self._recorder.path is None:
            self._store_limit, self._not_evicting = budget * 13 // 16, self._lock
            self._index = TurnIndex(self._store, cache_bytes=budget // 8, tombstone_bytes=budget // 16)
            self._store.query(f"CREATE INDEX episodes_by_age ON episodes ({_EVICTION_ORDER})")
        else:
            self._index = TurnIndex(self._store, cache_bytes=budget // 4, tombstone_bytes=0)
        self._empty_store_bytes, self._store_bytes = self._used_bytes(), 0
        self._planner = Planner(tokenizer, self._index, self._lock, reasoning, recognise)
        self._lost: OrderedDict[str, None] = OrderedDict()  # Named episodes that were evicted while open.
        self._closing_by_messages = threading.Lock()  # So that two calls never take the same lookalike.
        self._warned_of_sharing = False
        open_count = self._store.value("SELECT count(*) FROM episodes WHERE NOT closed")
        self._counts: Counter[str] = Counter(open=open_count, turns=0, forks=0, evicted=0)

    def begin(
        self,
        messages: Sequence[Any],
        tools: Tools = None,
        *,
        episode: str | None = None,
        required_prefix: Sequence[int] | None = None,
        stop: Sequence[str] = (),
        peek: bool = False,
        **options: Any,
    ) -> PlannedPrompt:
        """The prompt for these messages. `peek` leaves no trace; `options` are Tokenizer.conversation's.

        `stop` lets a reply that ended at a stop string be checked against ids from another server.
        """
        history = History(self._tokenizer.conversation(messages, tools, **options), messages, self._first_key)
        if episode is not None:
            _check_id("episode", episode)
            self._check_not_lost(episode)
            if not peek and (stored := self._store.episode(episode)) and stored.closed:
                raise ClosedEpisodeError(f"The episode {episode!r} is closed. Use a new id.", "episode")
        return self._planner.plan(history, episode, required_prefix, stop, peek)

    def commit(
        self,
        prompt: PlannedPrompt,
        sample: Sample,
        params: SamplingParams,
        info: BackendInfo,
        message: Mapping[str, Any],
        warnings: Sequence[str] = (),
    ) -> TurnRef:
        """Record a finished sample and the message that the client gets for it. It is on disk on return.

        `warnings` are recorded after the prompt's own.
        """
        history, reply = prompt._history, read_message({**message, "role": "assistant"})
        name = prompt.episode_of(sample.index)
        seen = sample.prompt_token_ids  # A chat-only upstream may have seen other ids than we spliced.
        saw_our_prompt = seen is prompt.token_ids or tuple(seen) == prompt.token_ids
        kept = prompt.remembered if saw_our_prompt else 0
        ids = np.concatenate([prompt._parent_ids[:kept], np.array([*seen[kept:], *sample.token_ids], INT32)])
        with self._lock:
            self._check_not_lost(name)
            stored = self._store.episode(name)
            parent, fork = self._place(prompt, stored)
            context = history.messages[parent.reply_index + 1 if parent else 0 :]
            if parent is not None and prompt._addition:
                context = [Message("assistant", (prompt._addition,)), *context]
            turn = Turn.of(
                sample,
                params,
                info,
                reply=reply.to_json(),
                context=[each if each.images else each.to_json() for each in context],
                tools=history.template_inputs.tools,
                id=0 if stored is None or stored.closed else stored.turn_count,
                parent=parent.id if parent else None,
                fork=fork,
                warnings=(*prompt.warnings, *warnings),
            )
            self._add_turn(name, turn, ids, prompt, reply, base=parent if kept else None)
            self._index.claims.pop(prompt._id, None)  # The parent now has a child to show for it.
            self._counts.update(open=stored is None, turns=1, forks=fork is not None)
            if stored is not None and fork in _REWRITES and not history.reply_indices:
                self._warn_if_shared(stored, history)
            self._evict(name)
        if fork == "closed":
            self._recorder.finish(name)
        return TurnRef(name, turn.id, fork)

    def release(self, prompt: PlannedPrompt) -> None:
        """If no sample was committed, the turn that the prompt went on from is free again.

        It takes no lock, so that an event loop can call it.
        """
        self._index.claims.pop(prompt._id, None)

    def reward(
        self,
        episode_id: str,
        reward: float,
        extra: Mapping[str, Any] | None = None,
        *,
        group: str | int | None = None,
        turn: int | None = None,
        overwrite: bool = False,
    ) -> Rewarded:
        """The episode's reward, or one turn's. The last counts. `extra` are further keys for the rows.

        It also reaches rows that have been written. An earlier run's reward changes only with `overwrite`.
        """
        if reward is None:
            raise refusal("reward", reward, "a finite number")
        change = _checked_score(reward, extra, group, turn)
        with self._recorder.changing(episode_id), self._not_evicting:
            if (standing := self._recorder.standing(episode_id)) is None:
                raise self._unknown(episode_id)
            _check_turn(turn, standing.turn_count)
            before = standing.score.reward if turn is None else standing.score.turn_rewards.get(turn)
            replaced = before if before != reward else None
            if replaced is not None and standing.earlier_run and not overwrite:
                raise ClosedEpisodeError(
                    f"The episode {episode_id!r} is from an earlier run, which gave it the reward "
                    f'{replaced}. It has no turn in this run. To replace that reward, add "overwrite": true.',
                    "episode",
                )
            self._recorder.update_score(episode_id, change)
        if standing.earlier_run:
            _log.warning("A reward went to the episode %r, which is from an earlier run.", episode_id)
        return Rewarded(replaced, standing.earlier_run)

    def close_report(
        self,
        episode_id: str,
        reward: float | None = None,
        extra: Mapping[str, Any] | None = None,
        *,
        group: str | int | None = None,
        rows: bool = True,
    ) -> Report:
        """Write the episode's rows, and return what `report` would. Closing it again changes nothing."""
        change = _checked_score(reward, extra, group, None)
        with self._recorder.changing(episode_id), self._not_evicting:
            with self._lock:
                stored = self._get(episode_id)
                score = stored.score.updated(change)
                if not stored.closed:
                    with self._recorder.transaction():
                        self._store.set_score(episode_id, score)
                        self._store.close_episode(stored.number)
                    self._index.uncache(stored.number)
                    self._counts["open"] -= 1
                elif score != stored.score:
                    raise ClosedEpisodeError(
                        f"The episode {episode_id!r} is closed. Send a late reward to its /reward.", "episode"
                    )
            written = self._recorder.finish(episode_id, keep_rows=rows)
            return self._report(episode_id, rows, written)

    def close_by_messages(
        self,
        messages: Sequence[Any],
        tools: Tools = None,
        image_limits: ImageLimits | None = None,
        **closing: Any,
    ) -> tuple[str, Report]:
        """Closes the unnamed episode that had this conversation, and returns its id and `close_report`.

        It is for a harness that knows no episode's id. Each call takes one of those that read alike.
        """
        conversation = self._tokenizer.conversation(messages, tools, image_limits=image_limits)
        history = History(conversation, messages, self._first_key)
        if not history.reply_indices:
            raise RequestError("messages holds no reply. Send the whole conversation.", "messages")
        with self._closing_by_messages:
            with self._lock:
                node = self._index.ending_with(history, names_tools=tools is not None)
            if node is None:
                raise UnknownEpisodeError(
                    "No open episode ends with these messages. Send them as the model got them, with its "
                    "last reply, and only once. An episode that has a name is closed by that name.",
                    "messages",
                )
            return node.episode, self.close_report(node.episode, **closing)

    def close(self, episode_id: str, *score: Any, **options: Any) -> Json:
        """As `close_report`, with all of the result in memory."""
        return self.close_report(episode_id, *score, **options).to_json()

    def report(self, episode_id: str, *, rows: bool = True) -> Report:
        return self._report(episode_id, rows, None)

    def fetch(self, episode_id: str) -> Json:
        """As `report`, with all of the result in memory."""
        return self.report(episode_id).to_json()

    def overview(
        self, *, group: str | None = None, closed: bool | None = None, after: str = "", limit: int = -1
    ) -> list[Json]:
        """In the order of their ids. A negative `limit` is none."""
        filters = "(?1 IS NULL OR group_name = ?1) AND (?2 IS NULL OR closed = ?2) AND name > ?3"
        found = self._store.episodes(
            f"NOT outlived AND {filters} ORDER BY name LIMIT ?4", group, closed, after, limit
        )
        return list(map(overview, found))

    def stats(self) -> dict[str, int]:
        """Like `release`, it takes no lock."""
        return {"bytes": self._store_bytes + self._index.cached_bytes, **self._counts}

    def record_failure(self) -> str | None:
        """Why turns cannot be recorded now. It may touch the disk."""
        return self._recorder.failure()

    def _get(self, episode_id: str) -> StoredEpisode:
        if (stored := self._store.episode(episode_id)) is None:
            raise self._unknown(episode_id)
        return stored

    def _unknown(self, episode_id: str) -> UnknownEpisodeError:
        self._check_not_lost(episode_id)
        if self._recorder.path is None:
            other_cause = "it was evicted. Check the id, raise --episode-memory-mb, or use --record."
        else:
            other_cause = "it ended when an earlier server stopped. Check the id."
        return UnknownEpisodeError(
            f"There is no episode {episode_id!r:.80}: it has no turn yet, or {other_cause}", "episode"
        )

    def _check_not_lost(self, episode_id: str) -> None:
        if episode_id in self._lost:
            raise LostEpisodeError(
                f"The episode {episode_id!r} was evicted while it was open, and its turns are lost. Use a "
                "new id. To keep all episodes, use --record, or raise --episode-memory-mb.",
                "episode",
            )

    def _report(self, episode_id: str, with_rows: bool, written: Rows | None) -> Report:
        with self._not_evicting:
            stored = self._get(episode_id)
            if not stored.closed:
                stored = stored._replace(interrupted=False)  # A client sees no trace of a restart.
            if not with_rows:
                return Report(stored, self._store.turns(stored), None)
            turns, spool = written or self._recorder.rows(stored)
            return Report(stored, turns, spool)

    def _place(self, prompt: PlannedPrompt, stored: StoredEpisode | None) -> tuple[Node | None, str | None]:
        """A turn's parent and fork. Its episode may have been closed or evicted during sampling."""
        parent = prompt._parent
        if stored is not None and stored.closed:
            return None, "closed"
        if parent is not None and (stored is None or stored.number != parent.number):
            return None, "evicted"
        if stored is None:
            return parent, prompt.fork
        branch = self._index.branch_reason(stored, prompt._history, parent)
        is_vague = prompt.fork in (None, "unknown_history")  # The vaguest reason gives way to any other.
        fork = (branch or prompt.fork) if is_vague else prompt.fork
        if fork in _REWRITES and self._index.drops_image(stored, prompt._history):
            return parent, "image_dropped"
        return parent, fork

    def _warn_if_shared(self, stored: StoredEpisode, history: History) -> None:
        """Once for a server, since an agent's helpers can look the same in each of its episodes."""
        if not self._warned_of_sharing and self._index.openings(stored.number, history) >= _MANY_OPENINGS:
            self._warned_of_sharing = True
            _log.warning(
                "The episode %r holds several separate conversations, which will share one reward. If they "
                "are a harness's samples, point it at the plain /v1, where each gets an episode, and reward "
                "them at POST /episodes/close.",
                stored.name,
            )

    def _add_turn(
        self, name: str, turn: Turn, ids: Ids, prompt: PlannedPrompt, reply: Message, base: Node | None
    ) -> None:
        prompt_ids: Any = ids[: len(turn.prompt_token_ids)]  # An array spares converting each id again.
        with self._recorder.transaction():
            number = self._recorder.add_turn(
                name,
                replace(turn, prompt_token_ids=prompt_ids),
                named=prompt._scope is not None,
                parent_ids=NO_IDS if turn.parent is None else prompt._parent_ids,
            )
            if turn.fork == "closed":
                return
            lineage = self._index.add(number, turn, ids, prompt._history, reply, base)
        self._index.cache(number, turn.id, lineage)

    def _used_bytes(self) -> int:
        pages = self._store.value("PRAGMA page_count") - self._store.value("PRAGMA freelist_count")
        return int(pages * self._store.value("PRAGMA page_size"))

    def _evict(self, latest: str) -> None:
        """Keeps a store in memory within its limit. The episode `latest` has just had a turn."""
        while self._store_limit is not None:
            self._store_bytes = self._used_bytes() - self._empty_store_bytes
            if self._store_bytes <= self._store_limit:
                return
            # It goes last, unless evicting all the others would not make room for it.
            is_too_large = self._store.turn_bytes(latest) > self._store_limit
            statement = "SELECT number, name, named, closed FROM episodes WHERE name {} ? ORDER BY {} LIMIT 1"
            others = (
                [] if is_too_large else self._store.query(statement.format("!=", _EVICTION_ORDER), latest)
            )
            if not (found := others or self._store.query(statement.format("=", _EVICTION_ORDER), latest)):
                return
            [(number, name, named, closed)] = found
            if not closed:
                self._counts.update(open=-1, evicted=1)
                self._note_loss(number, name, named)
            self._index.uncache(number)
            with self._recorder.transaction():
                self._store.delete_episode(number)

    def _note_loss(self, number: int, name: str, named: bool) -> None:
        if not named:
            self._index.bury(number)
            return
        _log.warning("The open episode %r was evicted. Use --record, or raise --episode-memory-mb.", name)
        self._lost[name] = None
        if len(self._lost) > _LOST_IDS_KEPT:
            self._lost.popitem(last=False)


def _check_id(name: str, value: object) -> None:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_ID_LENGTH and value.isprintable()):
        raise refusal(name, value, f"an id of 1 to {MAX_ID_LENGTH} printable characters")


def _check_turn(turn: int | None, count: int) -> None:
    if turn is not None and not 0 <= turn < count:
        raise refusal("turn", turn, f"one of the episode's turns, 0 to {count - 1}")


def _checked_score(reward: Any, extra: Any, group: Any, turn: Any) -> Score:
    if reward is not None:
        if isinstance(reward, bool) or not isinstance(reward, int | float) or not abs(reward) < 1e308:
            raise refusal("reward", reward, "a finite number")
        reward = float(reward)
    if extra is not None and not isinstance(extra, Mapping):
        raise refusal("extra", extra, "an object")
    if group is not None:
        group = str(group) if is_integer(group) else group
        _check_id("group", group)
    if turn is None:
        return Score(reward, extra or {}, group)
    if not is_integer(turn):
        raise refusal("turn", turn, "a turn's number")
    return Score(None, extra or {}, group, {int(turn): reward})
