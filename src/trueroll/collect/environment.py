"""What a rollout talks to between model calls."""

import inspect
import json
from collections.abc import Sequence
from typing import Any, ClassVar

from trueroll.core.items import Json, to_flat_tools


class Environment:
    """One instance serves one rollout. Override what you need; any method may be `async`.

    Plain methods run on a thread of the rollout's own, so they may block. An exception fails the rollout,
    which is tried again in a new instance. To tell the model about a mistake of its own, return a message.
    """

    tools: ClassVar[Sequence[Json]] = ()  # OpenAI function schemas. Each names a method of this class.
    # Whether a reply that was cut at its token limit is answered like any other. If not, it ends the rollout.
    takes_cut_replies: bool = False

    def __init__(self, task: Json) -> None:
        self.task = task

    def start(self) -> Any:
        """Called once, before any other method."""

    def reset(self) -> Any:
        """Before the first reply: text, images or messages, which follow the task's own prompt if it has one.

        If a tool named `reset` is declared, this method is that tool, and only the model calls it.
        """

    def call(self, name: str, arguments: Json) -> Any:
        """A declared tool's result. Text and images, alone or in a list, are shown; all else as JSON."""
        # A task may declare tools too, but only the class can name a method.
        if name not in (tool["name"] for tool in to_flat_tools(self.tools)):
            raise NotImplementedError(f"{type(self).__name__} does not declare the tool {name!r}")
        method = getattr(self, name)
        try:
            inspect.signature(method).bind(**arguments)
        except TypeError as error:
            return invalid_arguments(error)
        return method(**arguments)

    def step(self, messages: list[Json]) -> Any:
        """After a reply with no tool call: the user's next message (text, images or messages), or None."""

    def reward(self, messages: list[Json]) -> Any:
        """A number, an object with `reward` and further keys for the row, or None to leave it unscored."""

    def close(self) -> Any:
        """Called last, whatever happened."""


def invalid_arguments(error: Exception) -> str:
    """In the words of NeMo Gym's agent, so that the model sees the same tokens."""
    return json.dumps({"error": f"Invalid tool call arguments: {error!r}"})
