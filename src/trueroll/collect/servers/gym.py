"""NeMo Gym's resources servers, called as its simple agent and its gymnasium agent call them."""

import logging
import re
import uuid
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from trueroll.collect.servers.base import EnvironmentServer
from trueroll.collect.servers.connection import Connection
from trueroll.collect.session import Exchange, Session, ToolSession
from trueroll.core import BackendError, DataError
from trueroll.core.items import Json

_log = logging.getLogger("trueroll")
# A tool's name becomes a path on the server, so it must be one plain segment and none of the server's own.
_TOOL_NAME = re.compile(r"[\w-][\w.-]*")
_OWN_ROUTES = ("seed_session", "close_session", "verify", "aggregate_metrics", "mcp")


class ResourcesServer(EnvironmentServer):
    """It has /seed_session, a route for each tool, and /verify."""

    kind = "nemo-gym"
    resets = False

    def check_tool(self, name: str) -> None:
        if not _TOOL_NAME.fullmatch(name) or name in _OWN_ROUTES:
            raise DataError(f"a tool of a resources server cannot be named {name!r:.60}")

    def session(self, task: Json, timeout: float) -> Session:
        return ResourcesSession(self.connection, task, timeout)


class GymnasiumServer(EnvironmentServer):
    """It has /reset and /step."""

    kind = "nemo-gym-gymnasium"

    def session(self, task: Json, timeout: float) -> Session:
        return GymnasiumSession(self.connection, task, timeout)


class _CookieSession(Session):
    """One rollout's state on the server, which a cookie names."""

    def __init__(self, connection: Connection, task: Json, timeout: float) -> None:
        super().__init__(timeout)
        self._connection, self._task = connection, task
        self._cookies: dict[str, str] = {}

    async def _ask(self, route: str, body: Json) -> Any:
        return await self.calls.wait(self._connection.ask(route, body, self._cookies), f"/{route}")


class ResourcesSession(_CookieSession, ToolSession):
    async def start(self) -> None:
        await self._ask("seed_session", self._task)

    async def call(self, name: str, arguments: Any) -> str:
        """The body as it came, whatever the status: the model is meant to see the server's errors."""
        _, body = await self.calls.wait(self._connection.post(name, arguments, self._cookies), f"/{name}")
        return body.decode(errors="replace")

    async def reward(self, exchange: Exchange) -> Json:
        verdict = await self._ask("verify", self._task | exchange.row())
        if not isinstance(verdict, dict) or verdict.get("reward") is None:
            raise BackendError(f"{self._connection.name}/verify gave no reward: {verdict!r:.200}")
        if failure := verdict.get("_ng_failure_class"):  # Its reward of 0 measures nothing.
            raise BackendError(f"{self._connection.name}/verify failed: {failure}")
        return verdict


class _Reset(BaseModel):
    observation: str | None = None
    info: Json = {}

    def messages(self) -> list[Json]:
        return [{"role": "user", "content": self.observation}] if self.observation else []


class _Step(_Reset):
    reward: FiniteFloat
    terminated: bool = False
    truncated: bool = False


class GymnasiumSession(_CookieSession):
    """Every reply goes to /step, with its tool calls. The reward is the sum over the steps."""

    takes_cut_replies = True
    _began = _Reset()
    _latest = _Step(reward=0)
    _total_reward = 0.0

    async def reset(self) -> list[Json]:
        self._began = await self._ask_for(_Reset, "reset", self._task)
        return self._began.messages()

    async def respond(self, exchange: Exchange) -> list[Json] | None:
        body = self._task | {"response": exchange.last_response()}
        if self._began.info.get("supports_step_idempotency") is True:
            body["_ng_step_request_id"] = uuid.uuid4().hex
        self._latest = step = await self._ask_for(_Step, "step", body)
        self._total_reward += step.reward
        if step.terminated or step.truncated:
            return None
        results = [
            {"role": "tool", "tool_call_id": result["call_id"], "content": result["output"]}
            for result in step.info.get("tool_outputs", ())
        ]
        return results + step.messages()

    async def reward(self, exchange: Exchange) -> Json:
        step = self._latest
        ending = {"terminated": step.terminated, "truncated": step.truncated or not step.terminated}
        return {"reward": self._total_reward, **ending, "info": step.info}

    async def close(self) -> None:
        if self._began.info.get("supports_explicit_close") is True:
            try:
                await self._ask("close", {})
            except (BackendError, TimeoutError) as error:  # The rollout itself is sound.
                _log.warning("%s", error)

    async def _ask_for(self, kind: type[BaseModel], route: str, body: Json) -> Any:
        answer = await self._ask(route, body)
        try:
            return kind.model_validate(answer)
        except ValidationError:
            raise BackendError(f"{self._connection.name}/{route} answered {answer!r:.200}") from None
