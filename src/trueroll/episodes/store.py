"""The episodes of one server: prompts from messages, turns into the tree, and bounded memory."""

import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from trueroll.chat import ReasoningPolicy, Tokenizer
from trueroll.chat.splice import check_policy
from trueroll.core import BackendInfo, RequestError, Sample, SamplingParams
from trueroll.core.messages import Message, Tools, read_message
from trueroll.core.params import is_integer, refusal
from trueroll.episodes.history import History
from trueroll.episodes.index import TurnIndex
from trueroll.episodes.planner import Planner
from trueroll.episodes.prompt import Prompt, TurnRef
from trueroll.episodes.tree import Episode, Node
from trueroll.rollouts import Recorder, Turn
from trueroll.rollouts.score import Score

MAX_ID_LENGTH = 256


class UnknownEpisodeError(RequestError):
    status = 404


class ClosedEpisodeError(RequestError):
    status = 409


class Episodes:
    """Thread-safe. Call `begin`, sample from its prompt, `commit` each sample, and `release` in any case.

    Past `memory_mb`, the episodes unused for longest are evicted: their rows go to the recorder as they are.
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
        self._tokenizer, self._recorder = tokenizer, recorder
        budget = int(memory_mb * 2**20)
        self._limit = budget - budget // 16
        self._index = TurnIndex(budget // 16)
        self._lock = threading.RLock()
        self._planner = Planner(tokenizer, self._index, self._lock, reasoning, recognise)
        self._episodes: OrderedDict[str, Episode] = OrderedDict()  # The least recently used first.
        self._writing: dict[str, Episode] = {}  # Their rows are being written, without the lock.
        self._written = threading.Condition(self._lock)
        self._size = 0
        self._counts: Counter[str] = Counter(turns=0, forks=0, evicted=0)
        self._numbers: list[int] = []  # One int object per token id, shared by all turns.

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
    ) -> Prompt:
        """The prompt for these messages. `peek` leaves no trace; `options` are Tokenizer.conversation's.

        `stop` lets a reply that ended at a stop string be checked against ids from before a restart.
        """
        history = History(self._tokenizer.conversation(messages, tools, **options), messages)
        if episode is not None:
            _check_id("episode", episode)
            with self._lock:
                if episode in self._episodes and not peek:
                    self._open(episode)
        return self._planner.plan(history, episode, required_prefix, stop, peek)

    def commit(
        self,
        prompt: Prompt,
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
        with self._locked_for(prompt.episode_of(sample.index)):
            episode, parent, fork = self._place(prompt, sample.index)
            context = history.messages[parent.reply_index + 1 if parent else 0 :]
            if parent is not None and prompt._addition:
                context = [Message("assistant", (prompt._addition,)), *context]
            turn = Turn.of(
                sample,
                params,
                info,
                reply=reply.to_json(),
                context=[each.to_json() for each in context],
                tools=history.template_inputs.tools,
                id=len(episode.nodes),
                parent=parent.turn.id if parent else None,
                fork=fork,
                warnings=(*prompt.warnings, *warnings),
            )
            if self._recorder is not None:
                self._recorder.add_turn(episode.id, turn)
            prompt._committed = True
            if parent is not None:
                parent.claims.add(prompt._id)  # Again, if the client left while this was under way.
            self._counts.update(turns=1, forks=fork is not None)
            if episode.closed:
                self._write(episode)
            else:
                self._remember(self._node(episode, prompt, parent, turn, reply), context)
            return TurnRef(episode.id, turn.id, fork)

    def release(self, prompt: Prompt) -> None:
        """If no sample was committed, the turn that the prompt went on from is free again.

        It takes no lock, so that an event loop can call it while a long episode is being written.
        """
        if prompt._parent is not None and not prompt._committed:
            prompt._parent.claims.discard(prompt._id)

    def reward(
        self,
        episode_id: str,
        reward: float,
        extra: Mapping[str, Any] | None = None,
        *,
        group: str | int | None = None,
        turn: int | None = None,
    ) -> None:
        """The episode's reward, or one turn's. The last counts. `extra` are further keys for the rows.

        It also reaches rows that the recorder has written, even before a restart.
        """
        if reward is None:
            raise refusal("reward", reward, "a finite number")
        change = _checked_score(reward, extra, group, turn)
        with self._locked_for(episode_id):
            if self._recorder is None or episode_id in self._episodes:
                episode = self._get(episode_id)
                _check_turn(turn, len(episode.nodes))
                self._score(episode, change)
                return
        if not (turn_count := self._recorder.written_turns(episode_id)):
            raise UnknownEpisodeError(
                f"There is no episode {episode_id!r:.80}, in memory or recorded. Check the id.", "episode"
            )
        _check_turn(turn, turn_count)
        self._recorder.score_late(episode_id, change)

    def close(
        self,
        episode_id: str,
        reward: float | None = None,
        extra: Mapping[str, Any] | None = None,
        *,
        group: str | int | None = None,
    ) -> dict[str, Any]:
        """Write the episode's rows, and return what `fetch` would. Closing it again changes nothing."""
        change = _checked_score(reward, extra, group, None)
        with self._locked_for(episode_id):
            episode = self._get(episode_id)
            if episode.score.updated(change) != episode.score:
                if episode.closed:
                    raise ClosedEpisodeError(
                        f"The episode {episode_id!r} is closed. Send a late reward to its /reward.", "episode"
                    )
                self._score(episode, change)
            if not episode.closed:
                self._retire(episode, evicted=False)
            snapshot = episode.snapshot()
        return snapshot.summary()

    def overview(self, *, group: str | None = None, closed: bool | None = None) -> list[dict[str, Any]]:
        """Of the episodes in memory, in the order of their ids."""
        with self._lock:
            snapshots = [episode.snapshot() for episode in self._episodes.values()]
        return [
            episode.overview()
            for episode in sorted(snapshots, key=lambda episode: episode.id)
            if group in (None, episode.score.group) and closed in (None, episode.closed)
        ]

    def fetch(self, episode_id: str) -> dict[str, Any]:
        with self._lock:
            snapshot = self._get(episode_id).snapshot()
        return snapshot.summary()

    def stats(self) -> dict[str, int]:
        """Like `release`, it takes no lock."""
        return {"episodes": len(self._episodes), "bytes": self._size, **self._counts}

    def record_failure(self) -> str | None:
        """Why turns cannot be recorded now. It may touch the disk."""
        return None if self._recorder is None else self._recorder.failure()

    @contextmanager
    def _locked_for(self, episode_id: str) -> Iterator[None]:
        """Holds the lock, once this episode may be changed."""
        with self._lock:
            self._written.wait_for(lambda: episode_id not in self._writing)
            yield

    @contextmanager
    def _unlocked_to_write(self, episode: Episode) -> Iterator[None]:
        """For a caller that holds the lock once. Meanwhile, only calls that change this episode wait."""
        self._writing[episode.id] = episode
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()
            del self._writing[episode.id]
            self._written.notify_all()

    def _get(self, episode_id: str) -> Episode:
        if episode_id not in self._episodes:
            raise UnknownEpisodeError(
                f"There is no episode {episode_id!r:.80}: it has no turn yet, or it was evicted. Check "
                "the id, or raise --episode-memory-mb. Under --record, its /reward still reaches its rows.",
                "episode",
            )
        self._episodes.move_to_end(episode_id)
        return self._episodes[episode_id]

    def _open(self, episode_id: str) -> Episode:
        if (episode := self._get(episode_id)).closed:
            raise ClosedEpisodeError(f"The episode {episode_id!r} is closed. Use a new id.", "episode")
        return episode

    def _score(self, episode: Episode, change: Score) -> None:
        score = episode.score.updated(change)
        if self._recorder is not None and episode.closed:
            with self._unlocked_to_write(episode):
                self._recorder.score_late(episode.id, score)
        elif self._recorder is not None:
            self._recorder.set_score(episode.id, score)
        growth = 4 * (len(repr(score)) - len(repr(episode.score)))
        episode.score = score
        episode.size += growth
        self._size += growth

    def _place(self, prompt: Prompt, sample_index: int) -> tuple[Episode, Node | None, str | None]:
        """A turn's episode, parent and fork. The episode may have been closed or evicted during sampling."""
        name, parent, history = prompt.episode_of(sample_index), prompt._parent, prompt._history
        episode = self._episodes.get(name) or Episode(name, named=prompt._scope is not None)
        if episode.closed:
            return replace(episode, nodes=[]), None, "closed"
        if parent is not None and parent.episode is not episode:
            return episode, None, "evicted"
        branch = episode.branch_reason(history.keys[-1], history.preamble_key, len(history.messages), parent)
        if prompt.fork == "unknown_history":  # The vaguest reason gives way to any other.
            return episode, parent, branch or prompt.fork
        return episode, parent, prompt.fork or branch

    def _node(
        self, episode: Episode, prompt: Prompt, parent: Node | None, turn: Turn, reply: Message
    ) -> Node:
        history = prompt._history
        index = len(history.messages)
        if history.conversation.continue_final and (begun := history.messages[-1]).role == "assistant":
            index -= 1  # The client will send the two halves back as one message.
            reply = begun.continued_by(reply)
        key, reasoning = history.extend(history.keys[index], reply)

        seen = turn.prompt_token_ids  # A chat-only upstream may have seen other ids than we spliced.
        saw_our_prompt = seen is prompt.token_ids or seen == prompt.token_ids
        if parent is not None and prompt.prefix_length and saw_our_prompt:
            base, base_length, base_index = parent, prompt.prefix_length, parent.reply_index
        else:
            base, base_length, base_index = None, 0, -1
        added = (*seen[base_length:], *turn.token_ids)
        self._numbers += range(len(self._numbers), max(added, default=0) + 1)

        template_inputs, tools = history.template_inputs, turn.tools
        if parent is not None and parent.template_inputs.digest == template_inputs.digest:
            template_inputs, tools = parent.template_inputs, parent.turn.tools  # Held once, not by each turn.
        earlier_reasoning = {place: text for place, text in history.reasoning.items() if place > base_index}
        return Node(
            episode=episode,
            turn=replace(turn, prompt_token_ids=(), tools=tools),
            base=base,
            added=tuple(map(self._numbers.__getitem__, added)),
            reply_index=index,
            question_key=history.keys[-1],
            reply_key=key,
            preamble_key=history.preamble_key,
            template_inputs=template_inputs,
            reasoning=earlier_reasoning | {index: reasoning},
            reply=reply,
        )

    def _remember(self, node: Node, context: Sequence[Message]) -> None:
        episode = node.episode
        shares_tools = any(other.template_inputs is node.template_inputs for other in episode.nodes)
        size = _size(node, context) + (0 if shares_tools else 10 * len(repr(node.template_inputs)))
        episode.nodes.append(node)
        episode.size += size
        self._size += size
        self._index.add(node)
        self._episodes[episode.id] = episode
        self._episodes.move_to_end(episode.id)
        if episode.size > self._limit:  # Evicting the others would not make room for it.
            self._episodes.move_to_end(episode.id, last=False)
        while oldest := self._next_to_evict():
            if not oldest.closed:
                self._retire(oldest, evicted=True)
                self._counts["evicted"] += 1
            del self._episodes[oldest.id]
            self._size -= oldest.size
            oldest.nodes = []  # They refer back to it, and would wait for the cycle collector.

    def _next_to_evict(self) -> Episode | None:
        if self._size - sum(episode.size for episode in self._writing.values()) <= self._limit:
            return None
        return next((episode for episode in self._episodes.values() if episode.id not in self._writing), None)

    def _retire(self, episode: Episode, evicted: bool) -> None:
        with self._unlocked_to_write(episode):  # This takes seconds for hundreds of turns.
            if self._recorder is not None:
                self._recorder.finish(episode.id)
            digests = [node.digest if evicted else None for node in episode.nodes]
        episode.closed = True
        for node, digest in zip(episode.nodes, digests, strict=True):
            self._index.remove(node, digest)

    def _write(self, episode: Episode) -> None:
        """A turn that ended after its episode was closed becomes a row of its own, with the same reward."""
        if self._recorder is not None:
            self._recorder.set_score(episode.id, episode.score)
            self._recorder.finish(episode.id)


def _size(node: Node, context: Sequence[Message]) -> int:
    turn = node.turn
    texts = (len(m.content) + len(m.reasoning) + sum(len(c.arguments) for c in m.tool_calls) for m in context)
    mask = 0 if turn.mask is None else 2 * turn.mask.nbytes  # A fetch holds a second copy.
    experts = 0 if turn.routed_experts is None else 4 * len(repr(turn.routed_experts))
    return (
        4000
        + 8 * len(node.added)
        + 100 * len(turn.token_ids)
        + sum(600 + 2 * n for n in texts)
        + mask
        + experts
    )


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
