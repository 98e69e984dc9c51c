"""One rollout: NeMo Gym's simple agent loop, for a Python environment, a resources server or neither."""

import copy
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trueroll.chat import Tokenizer
from trueroll.collect.answers.statements import open_mark
from trueroll.collect.calls import RolloutCalls, without_signals
from trueroll.collect.conventions import Attempt, Verdict, verdict
from trueroll.collect.environment import Environment, invalid_arguments
from trueroll.collect.images import content_with_images, shows_images
from trueroll.collect.options import REQUEST_SETTINGS, RunOptions
from trueroll.collect.policy import Policy, Reply
from trueroll.collect.rewards import Rule
from trueroll.collect.tasks import Task
from trueroll.collect.timeouts import StalledError
from trueroll.collect.world import World
from trueroll.core import ContextLengthError, DataError
from trueroll.core.items import Json, text_of, to_flat_tools, to_items
from trueroll.core.parts import holds_image
from trueroll.rollouts import Turn, episode_rows
from trueroll.rollouts.rows import gym_row

RULES = 3  # Raised when the same task gives another prompt, or the same reply another built-in reward.
_UNKNOWN_TOOL = '{"detail":"Not Found"}'  # What a resources server says, so the model sees the same tokens.


class Agent:
    """One rollout, from its first reply on. Each call of `rows` is a new attempt, in a new environment."""

    def __init__(
        self, world: World, run: RunOptions, task: Task, repeat: int, policy: Policy, tokenizer: Tokenizer
    ) -> None:
        self._world, self._run, self._task, self._repeat, self._policy = world, run, task, repeat, policy
        self._tokenizer = tokenizer
        self._calls = RolloutCalls(run.timeout)
        self._stamps = stamps(task, repeat)
        self._episode = f"{run.seed}/{task.index}/{repeat}"
        self._request = dict(task.request)
        for theirs, ours in REQUEST_SETTINGS.items():
            if theirs in self._request and ours in run.sampling:
                self._request[theirs] = run.sampling[ours]
        if world.tools:
            self._request["tools"] = to_flat_tools(list(policy.tools.values()))

    async def rows(self, first: Reply, notes: Json) -> list[Json]:
        while True:  # This ends, since each stall uses up an attempt of the rollout that caused it.
            with suppress(StalledError):
                return await self._play(first, notes)

    async def _play(self, first: Reply, notes: Json) -> list[Json]:
        self._env: Any = None
        self._messages = self._task.messages
        self._turns: list[Turn] = []
        self._tail: list[Json] = []  # The messages after the last reply.
        try:
            await self._open()
            end = await self._converse(first)
            ending: Json = {
                "request": self._request,
                "tail": to_items(self._tail),
                "out_of_context": end == "context",
            }
            reward, extra = await self._score(ending)
        except BaseException:
            with suppress(Exception):
                await self._close()
            raise
        await self._close()
        return episode_rows(
            self._turns,
            episode=self._episode,
            reward=reward,
            extra=self._task.row | extra | self._stamps,
            notes={"end": end, "rules": RULES, **notes},
            **ending,
        )

    async def _open(self) -> None:
        if self._world.server is not None:
            self._env = self._world.server.session(self._task.row | self._stamps)
        elif self._world.environment is not None:
            self._env = await self._calls.call(self._world.environment, self._own_task())
        if self._env is not None:
            await self._calls.call(self._env.start)

    async def _close(self) -> None:
        try:
            if isinstance(self._env, Environment):
                with suppress(StalledError):  # The row does not depend on this call.
                    await self._calls.call(self._env.close)
        finally:
            self._calls.release_thread()

    async def _converse(self, reply: Reply) -> str:
        """Returns why the conversation ended."""
        while True:
            self._turns.append(reply.turn)
            self._messages.append(reply.message)
            self._tail = []
            if reply.turn.finish_reason == "length":
                return "length"  # The calls of a reply that was cut are not run.
            self._tail = await self._respond(reply.message)
            if not self._tail:
                return "done"
            self._messages += self._tail
            if len(self._turns) == self._run.max_turns:
                return "max_turns"
            try:
                repeat = range(self._repeat, self._repeat + 1)
                [reply] = await self._policy.reply(self._messages, repeat, reply.turn, len(self._tail))
            except ContextLengthError:
                return "context"

    async def _respond(self, message: Json) -> list[Json]:
        if self._env is None:
            return []
        if calls := message.get("tool_calls"):
            return [
                {"role": "tool", "tool_call_id": call["id"], "content": await self._call(**call["function"])}
                for call in calls
            ]
        said = await self._ask(self._env.step) if isinstance(self._env, Environment) else None
        said = (
            [{"role": "user", "content": said}] if isinstance(said, str) or shows_images(said) else said or []
        )
        if not isinstance(said, list) or not all(isinstance(entry, dict) for entry in said):
            raise DataError(f"step returned {said!r:.60}; return text, images, a list of messages or None")
        if any(entry.get("role") == "assistant" for entry in said):
            raise DataError("step returned an assistant message; only the model writes those")
        return [await self._with_images_read(entry) for entry in said]

    async def _with_images_read(self, message: Json) -> Json:
        content = message.get("content")
        if not (holds_image(message) or shows_images(content)):
            return message
        parts = await content_with_images(content, self._run.image_limits, "what step returned")
        return message | {"content": parts}

    async def _call(self, name: str, arguments: str) -> str | list[Json]:
        try:
            parsed = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            return invalid_arguments(error)
        if name not in self._policy.tools:
            return _UNKNOWN_TOOL
        result = await self._calls.call(self._env.call, name, parsed)
        if shows_images(result):
            return await content_with_images(result, self._run.image_limits, f"the result of {name}")
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)

    async def _score(self, ending: Json) -> Verdict:
        if self._world.scored_by_environment:
            if not isinstance(self._env, Environment):
                row = gym_row(self._turns, self._episode, **ending)
                return verdict(await self._calls.call(self._env.verify, row))
            method = self._env.reward
            if not inspect.iscoroutinefunction(method):
                method = without_signals(method, f"{type(self._env).__name__}.reward")
            return verdict(await self._ask(method))
        reward = self._world.reward
        reply = text_of(self._messages[-1 - len(self._tail)].get("content"))
        if isinstance(reward, Rule):
            if self._task.prefill is not None and len(self._turns) == 1 and reward.finds_marks:
                reply = open_mark(text_of(self._task.prefill.get("content"))) + reply
            return await reward.score(reply, self._task.row, self._run.timeout)
        return await reward.score(self._attempt(reply), self._calls)

    def _attempt(self, reply: str) -> Attempt:
        first, last = self._turns[0], self._turns[-1]
        if any(turn.fork for turn in self._turns):  # No one sequence holds every turn.
            ids = [token for turn in self._turns for token in turn.token_ids]
        else:
            ids = [*last.prompt_token_ids[len(first.prompt_token_ids) :], *last.token_ids]
        prompt = self._task.messages
        completion = copy.deepcopy(self._messages[len(prompt) :])
        replies = [message for message in completion if message["role"] == "assistant"]
        for message, turn in zip(replies, self._turns, strict=True):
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
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    async def _ask(self, method: Callable[..., Any]) -> Any:
        return await self._calls.call(method, copy.deepcopy(self._messages))

    def _own_task(self) -> Json:
        """A copy, since the user's code may change what it is given."""
        return copy.deepcopy(self._task.row) | self._stamps


def stamps(task: Task, repeat: int) -> Json:
    agent = task.row.get("agent_ref") or {"name": "trueroll"}
    return {"_ng_task_index": task.index, "_ng_rollout_index": repeat, "agent_ref": agent}
