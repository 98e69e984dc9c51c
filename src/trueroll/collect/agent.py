"""One rollout: NeMo Gym's simple agent loop, for a Python environment, a server or neither."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from trueroll.collect.answers.statements import open_mark
from trueroll.collect.conventions import Attempt, Verdict, verdict
from trueroll.collect.options import REQUEST_SETTINGS
from trueroll.collect.policy import Policy, Reply
from trueroll.collect.rewards import Rule
from trueroll.collect.session import Exchange, Session
from trueroll.collect.tasks import RESET_ITEMS, Task
from trueroll.collect.timeouts import StalledError
from trueroll.collect.world import World
from trueroll.core import ContextLengthError
from trueroll.core.items import Json, text_of, to_flat_tools, to_items
from trueroll.rollouts import Turn, episode_rows
from trueroll.rollouts.rows import gym_row

RULES = 3  # Raised when the same task gives another prompt, or the same reply another built-in reward.


@dataclass(frozen=True)
class Played:
    """A finished rollout."""

    prompt: list[Json]  # The task's messages, and those that `reset` wrote.
    completion: list[Json]  # The messages after them.
    replies: list[Reply]
    reward: float | None
    rows: Callable[[Json], list[Json]]  # Takes further keys for the rows' `trueroll` object.


class Agent:
    """Each call of `play` is a new attempt, in a new environment."""

    def __init__(self, world: World, policy: Policy, repeat: int) -> None:
        self._world, self._task_policy, self._repeat = world, policy, repeat
        self._run = policy.run
        self._stamps = stamps(policy.task, repeat)
        self._episode = f"{policy.run.seed}/{policy.task.index}/{repeat}"

    async def play(self, first: Reply | None = None) -> Played:
        """`first` is the first reply, where a task's rollouts have sampled theirs together."""
        while True:  # This ends, since each stall uses up an attempt of the rollout that caused it.
            with suppress(StalledError):
                return await self._attempt_once(first)

    @property
    def _task(self) -> Task:
        """With what `reset` has written."""
        return self._policy.task

    @property
    def _turns(self) -> list[Turn]:
        return [reply.turn for reply in self._replies]

    async def _attempt_once(self, first: Reply | None) -> Played:
        self._policy = self._task_policy
        self._replies: list[Reply] = []
        self._tail: list[Json] = []  # The messages after the last reply.
        self._end = ""
        session = self._world.session(self._own_task(), self._run)
        try:
            await session.start()
            if self._world.resets(self._task):
                self._policy = self._policy.on(self._task.followed_by(await session.reset()))
            self._messages = self._task.messages
            self._end = await self._converse(session, first or await self._next_reply())
            reward, extra = await self._score(session)
        except BaseException:
            with suppress(Exception):
                await _close(session)
            raise
        await _close(session)
        prompt = self._task.messages
        rows = partial(self._rows, reward, extra)
        return Played(prompt, self._messages[len(prompt) :], self._replies, reward, rows)

    async def _converse(self, session: Session, reply: Reply) -> str:
        """Returns why the conversation ended."""
        while True:
            self._replies.append(reply)
            self._messages.append(reply.message)
            self._tail = []
            was_cut = reply.turn.finish_reason == "length"
            if was_cut and not session.takes_cut_replies:
                return "length"  # Its calls are not run.
            if (said := await session.respond(self._exchange())) is None:
                return "length" if was_cut else "done"
            self._tail = said
            self._messages += said
            if len(self._replies) == self._run.max_turns:
                return "max_turns"
            try:
                reply = await self._next_reply()
            except ContextLengthError:
                return "context"

    async def _next_reply(self) -> Reply:
        parent = self._replies[-1].turn if self._replies else None
        repeat = range(self._repeat, self._repeat + 1)
        [reply] = await self._policy.reply(self._messages, repeat, parent, len(self._tail))
        return reply

    def _exchange(self) -> Exchange:
        return Exchange(
            self._messages,
            self._policy.tools,
            row=lambda: gym_row(self._turns, self._episode, **self._ending()),
            last_response=self._last_response,
        )

    def _last_response(self) -> Json:
        turn = self._replies[-1].turn
        response: Json = gym_row([turn], f"{self._episode}/{turn.id}", self._request())["response"]
        return response

    def _request(self) -> Json:
        """The task's, with the settings and tools that were sampled with."""
        request = dict(self._task.request)
        for theirs, ours in REQUEST_SETTINGS.items():
            if theirs in request and ours in self._run.sampling:
                request[theirs] = self._run.sampling[ours]
        if self._world.tools:
            request["tools"] = to_flat_tools(list(self._policy.tools.values()))
        return request

    def _ending(self) -> Json:
        out_of_context = self._end == "context"
        return {"request": self._request(), "tail": to_items(self._tail), "out_of_context": out_of_context}

    def _rows(self, reward: float | None, extra: Json, notes: Json) -> list[Json]:
        if self._task.reset_items:
            notes = notes | {RESET_ITEMS: self._task.reset_items}
        return episode_rows(
            self._turns,
            episode=self._episode,
            reward=reward,
            extra=self._task.row | extra | self._stamps,
            notes={"end": self._end, "rules": RULES, **notes},
            **self._ending(),
        )

    async def _score(self, session: Session) -> Verdict:
        if self._world.scored_by_environment:
            return verdict(await session.reward(self._exchange()))
        reward = self._world.reward
        reply = text_of(self._replies[-1].message.get("content"))
        if isinstance(reward, Rule):
            if self._task.prefill is not None and len(self._replies) == 1 and reward.finds_marks:
                reply = open_mark(text_of(self._task.prefill.get("content"))) + reply
            return await reward.score(reply, self._task.row, self._run.timeout)
        return await reward.score(self._attempt(reply), session.calls)

    def _attempt(self, reply: str) -> Attempt:
        turns = self._turns
        first, last = turns[0], turns[-1]
        if any(turn.fork for turn in turns):  # No one sequence holds every turn.
            ids = [token for turn in turns for token in turn.token_ids]
        else:
            ids = [*last.prompt_token_ids[len(first.prompt_token_ids) :], *last.token_ids]
        prompt = self._task.messages
        completion = copy.deepcopy(self._messages[len(prompt) :])
        replies = [message for message in completion if message["role"] == "assistant"]
        for message, turn in zip(replies, turns, strict=True):
            if not message.get("tool_calls"):
                message["content"] = self._decode(list(turn.token_ids))
        return Attempt(
            task=self._own_task(),
            prompt=text_of(prompt[-1]["content"]) if self._task.text_prompt else prompt,
            reply=reply,
            completion=completion,
            completion_text=self._decode(ids),
            completion_ids=ids,
        )

    def _decode(self, ids: list[int]) -> str:
        return self._policy.tokenizer.decode(ids, skip_special_tokens=True)

    def _own_task(self) -> Json:
        """A copy, since the user's code may change what it is given."""
        return copy.deepcopy(self._task.row) | self._stamps


async def _close(session: Session) -> None:
    try:
        await session.close()
    finally:
        session.calls.release_thread()


def stamps(task: Task, repeat: int) -> Json:
    agent = task.row.get("agent_ref") or {"name": "trueroll"}
    return {"_ng_task_index": task.index, "_ng_rollout_index": repeat, "agent_ref": agent}
