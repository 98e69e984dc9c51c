"""What the collector needs of an environment's server."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from trueroll.collect.servers.connection import Connection
from trueroll.collect.session import Session
from trueroll.core.items import Json


class EnvironmentServer(ABC):
    kind: str  # Rows record this, and not the URL, since Gym picks new ports at each launch.
    resets = True  # Whether a rollout begins with a call that may write its first messages.
    tools: Sequence[Json] = ()

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def connected(self) -> AbstractAsyncContextManager[None]:
        """Sessions run inside it."""
        return self.connection.opened()

    def check_tool(self, name: str) -> None:  # noqa: B027
        """Refuses a tool that a task declares, and that this server could not be asked for."""

    @abstractmethod
    def session(self, task: Json, timeout: float) -> Session: ...
