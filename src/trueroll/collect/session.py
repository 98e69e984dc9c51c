"""One rollout's side of an environment, whether that is Python or a server. The agent sees only this."""

import copy
import inspect
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

from trueroll.collect.calls import RolloutCalls, without_signals
from trueroll.collect.environment import Environment, invalid_arguments
from trueroll.collect.images import content_with_images, shows_images
from trueroll.collect.timeouts import StalledError
from trueroll.core import DataError
from trueroll.core.items import Json
from trueroll.core.parts import holds_image
from trueroll.vision import ImageLimits

_UNKNOWN_TOOL = '{"detail":"Not Found"}'  # What a resources server says, so the model sees the same tokens.


class Exchange(NamedTuple):
    """The conversation so far. It ends with a reply, or with what answered the last one."""

    messages: list[Json]
    tools: Collection[str]  # The names of those that the model was shown.
    row: Callable[[], Json]  # The conversation as NeMo Gym's request and response.
    last_response: Callable[[], Json]  # The latest model call alone, as NeMo Gym's response.


class Session:
    """This class is the absence of an environment. `calls` runs whatever has a time limit."""

    takes_cut_replies = False

    def __init__(self, timeout: float) -> None:
        self.calls = RolloutCalls(timeout)

    async def start(self) -> None:
        pass

    async def reset(self) -> list[Json]:
        """The messages that follow the task's own."""
        return []

    async def respond(self, exchange: Exchange) -> list[Json] | None:
        """The messages that answer the last reply. None ends the rollout."""
        return None

    async def reward(self, exchange: Exchange) -> Any:
        """As a reward function returns it."""

    async def close(self) -> None:
        """Called whatever happened, even if `start` failed."""


class ToolSession(Session):
    """Runs a reply's tool calls in order."""

    async def respond(self, exchange: Exchange) -> list[Json] | None:
        results = []
        for call in exchange.messages[-1].get("tool_calls") or ():
            content = await self._checked_call(exchange.tools, **call["function"])
            results.append({"role": "tool", "tool_call_id": call["id"], "content": content})
        return results or None

    async def call(self, name: str, arguments: Any) -> str | list[Json]:
        raise NotImplementedError

    async def _checked_call(self, declared: Collection[str], name: str, arguments: str) -> str | list[Json]:
        try:
            parsed = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            return invalid_arguments(error)
        return await self.call(name, parsed) if name in declared else _UNKNOWN_TOOL


class PythonSession(ToolSession):
    def __init__(self, kind: type[Environment], task: Json, timeout: float, limits: ImageLimits) -> None:
        super().__init__(timeout)
        self._kind, self._task, self._limits = kind, task, limits
        self._env: Any = None

    async def start(self) -> None:
        self._env = await self.calls.call(self._kind, self._task)
        self.takes_cut_replies = self._env.takes_cut_replies
        await self.calls.call(self._env.start)

    async def reset(self) -> list[Json]:
        return await self._messages(await self.calls.call(self._env.reset), "reset")

    async def respond(self, exchange: Exchange) -> list[Json] | None:
        if results := await super().respond(exchange):
            return results
        messages = await self._messages(await self._ask(self._env.step, exchange), "step")
        if any(message.get("role") == "assistant" for message in messages):
            raise DataError("step returned an assistant message; only the model writes those")
        return messages or None

    async def call(self, name: str, arguments: Any) -> str | list[Json]:
        result = await self.calls.call(self._env.call, name, arguments)
        if shows_images(result):
            return await content_with_images(result, self._limits, f"the result of {name}")
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)

    async def reward(self, exchange: Exchange) -> Any:
        method = self._env.reward
        if not inspect.iscoroutinefunction(method):
            method = without_signals(method, f"{self._kind.__name__}.reward")
        return await self._ask(method, exchange)

    async def close(self) -> None:
        if self._env is not None:
            with suppress(StalledError):  # The row does not depend on this call.
                await self.calls.call(self._env.close)

    async def _ask(self, method: Callable[..., Any], exchange: Exchange) -> Any:
        return await self.calls.call(method, copy.deepcopy(exchange.messages))

    async def _messages(self, said: Any, method: str) -> list[Json]:
        if isinstance(said, str) or shows_images(said):
            said = [{"role": "user", "content": said}]
        said = said or []
        if not isinstance(said, list) or not all(isinstance(entry, dict) for entry in said):
            raise DataError(
                f"{method} returned {said!r:.60}; return text, images, a list of messages or None"
            )
        return [await self._with_images_read(message, f"what {method} returned") for message in said]

    async def _with_images_read(self, message: Json, where: str) -> Json:
        content = message.get("content")
        if not (holds_image(message) or shows_images(content)):
            return message
        return message | {"content": await content_with_images(content, self._limits, where)}
