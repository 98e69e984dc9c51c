"""An OpenEnv server. Its HTTP routes keep no state, so each rollout has a WebSocket of its own.

The schema of the server's action decides how the model acts:

    MCP's list_tools and call_tool     it calls the server's tools
    one text field                     its reply is that text
    anything else                      it calls one tool, `step`, whose arguments are the action
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import aiohttp

from trueroll.collect.columns import REQUEST
from trueroll.collect.environment import invalid_arguments
from trueroll.collect.servers.base import EnvironmentServer
from trueroll.collect.servers.connection import MAX_CONNECTIONS, Connection
from trueroll.collect.session import Exchange, Session, ToolSession
from trueroll.core import BackendError, DataError
from trueroll.core.items import Json, text_of

_POLL_SECONDS = 0.1  # While other clients hold the server's sessions.
_CLOSE_SECONDS = 10
_LISTING_SECONDS = 60


class RefusedError(BackendError):
    def __init__(self, server: str, details: Json) -> None:
        super().__init__(f"{server} answered {details.get('code')}: {str(details.get('message'))[:300]}")
        self.details = details


class Socket:
    """One environment on the server, for as long as it is open."""

    def __init__(self, server: str, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._server, self._socket = server, socket
        self._replies: asyncio.Queue[str | None] = asyncio.Queue()
        # Only a reader answers pings, and a server drops a client that does not while its model samples.
        self._reading = asyncio.create_task(self._read())

    async def ask(self, kind: str, **fields: Any) -> Json:
        await self._send(kind, **fields)
        if (text := await self._replies.get()) is None:
            raise BackendError(f"{self._server} closed the rollout's WebSocket")
        match json.loads(text):
            case {"type": "error", "data": dict(details)}:
                raise RefusedError(self._server, details)
            case {"data": dict(data)}:
                return data
        raise BackendError(f"{self._server} answered {text:.200}")

    async def close(self) -> None:
        """The server closes its end once it has room for another session."""
        try:
            await self._send("close")
            await asyncio.wait([self._reading], timeout=_CLOSE_SECONDS)
        finally:
            self._reading.cancel()
            await self._socket.close()

    async def _send(self, kind: str, **fields: Any) -> None:
        with suppress(ConnectionError):  # A server that has closed the socket may have said why.
            await self._socket.send_json({"type": kind, **fields})

    async def _read(self) -> None:
        try:
            async for message in self._socket:
                if message.type == aiohttp.WSMsgType.TEXT:
                    self._replies.put_nowait(message.data)
        finally:
            self._replies.put_nowait(None)


class Sockets:
    """Rollouts queue for the sessions that the server allows, which by default is one."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._limit = MAX_CONNECTIONS
        self._admitted = 0  # Rollouts that hold a session, or are asking for one.
        self._held = 0
        self._freed = asyncio.Condition()

    async def open(self, timeout: float) -> Socket:
        """The time spent behind our own rollouts does not count against `timeout`."""
        while True:
            async with self._freed:
                await self._freed.wait_for(lambda: self._admitted < self._limit)
                self._admitted += 1
            try:
                if socket := await self._open_in_turn(timeout):
                    self._held += 1
                    return socket
            except BaseException:
                await self._leave()
                raise
            await self._leave()

    async def close(self, socket: Socket) -> None:
        try:
            await socket.close()
        finally:
            self._held -= 1
            await self._leave()

    async def _open_in_turn(self, timeout: float) -> Socket | None:
        """None if the server turns out to have fewer sessions than we have let through."""
        deadline = time.monotonic() + timeout
        while not (socket := await self._try_to_open(timeout)):
            if self._admitted > self._limit:
                return None
            if self._held:  # Our other rollouts are using all that the other clients leave.
                deadline = time.monotonic() + timeout
            elif time.monotonic() > deadline:
                raise BackendError(
                    f"{self._connection.name} has had no free session for {timeout:g} s. Stop its other "
                    "clients, or raise its max_concurrent_envs."
                )
            await asyncio.sleep(_POLL_SECONDS)
        return socket

    async def _try_to_open(self, timeout: float) -> Socket | None:
        async with asyncio.timeout(timeout):
            socket = Socket(self._connection.name, await self._connection.websocket("ws"))
            try:
                await socket.ask("state")  # A full server says so only in its first message.
            except BaseException as error:
                details = error.details if isinstance(error, RefusedError) else {}
                if details.get("code") == "EXECUTION_ERROR":  # The environment has no state before a reset.
                    return socket
                await socket.close()
                if details.get("code") != "CAPACITY_REACHED":
                    raise
                self._limit = min(self._limit, max(details.get("max_sessions", 1), 1))
                return None
            return socket

    async def _leave(self) -> None:
        self._admitted -= 1
        async with self._freed:
            self._freed.notify()


class OpenEnvServer(EnvironmentServer):
    kind = "openenv"
    text_field: str | None = None
    has_mcp_tools = False

    @classmethod
    async def open(cls, connection: Connection, action: Json) -> Self:
        """`action` is the JSON schema of the server's actions."""
        server = cls(connection)
        fields = {name: spec for name, spec in action.get("properties", {}).items() if name != "metadata"}
        needed = action.get("required") or list(fields)
        if fields.get("type", {}).get("const") == "call_tool":
            server.has_mcp_tools, server.tools = True, await _mcp_tools(connection)
        elif len(needed) == 1 and _is_free_text(fields.get(needed[0], {})):
            server.text_field = needed[0]
        else:
            description = action.get("description") or "Acts in the environment."
            parameters = action | {"properties": fields}
            server.tools = [{"name": "step", "description": description, "parameters": parameters}]
        return server

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with super().connected():
            self.sockets = Sockets(self.connection)
            yield

    def check_tool(self, name: str) -> None:
        if all(name != tool["name"] for tool in self.tools):
            raise DataError(f"the task has the tool {name!r:.60}, which {self.connection.name} does not")

    def session(self, task: Json, timeout: float) -> Session:
        return OpenEnvSession(self, task, timeout)


class OpenEnvSession(ToolSession):
    """The task's columns are the arguments of `reset`. The reward is the sum over the steps."""

    takes_cut_replies = True

    def __init__(self, server: OpenEnvServer, task: Json, timeout: float) -> None:
        super().__init__(timeout)
        self._server, self._task = server, task
        self._socket: Socket | None = None
        self._total_reward, self._is_done = 0.0, False

    async def start(self) -> None:
        self._socket = await self._server.sockets.open(self.calls.timeout)

    async def reset(self) -> list[Json]:
        ours = (REQUEST, "agent_ref", "_ng_task_index", "_ng_rollout_index")
        columns = {name: value for name, value in self._task.items() if name not in ours}
        text = _as_text((await self._ask("reset", columns)).get("observation"))
        return [{"role": "user", "content": text}] if text else []

    async def respond(self, exchange: Exchange) -> list[Json] | None:
        if field := self._server.text_field:
            observation = await self._step({field: text_of(exchange.messages[-1].get("content"))})
            said: list[Json] | None = [{"role": "user", "content": _as_text(observation)}]
        else:
            said = await super().respond(exchange)
        return None if self._is_done else said

    async def call(self, name: str, arguments: Any) -> str:
        if self._is_done:  # An earlier call of the same reply has ended the episode.
            return ""
        if not self._server.has_mcp_tools:
            return _as_text(await self._step(arguments))
        return _tool_text(await self._step({"type": "call_tool", "tool_name": name, "arguments": arguments}))

    async def reward(self, exchange: Exchange) -> Json:
        return {"reward": self._total_reward, "terminated": self._is_done}

    async def close(self) -> None:
        if self._socket is not None:
            await self._server.sockets.close(self._socket)

    async def _step(self, action: Any) -> Any:
        try:
            result = await self._ask("step", action)
        except RefusedError as error:
            if error.details.get("code") != "VALIDATION_ERROR":
                raise
            faults = [{"loc": each.get("loc"), "msg": each.get("msg")} for each in error.details["errors"]]
            return invalid_arguments(ValueError(faults))  # The mistake is the model's.
        self._total_reward += result.get("reward") or 0
        self._is_done = bool(result.get("done"))
        return result.get("observation")

    async def _ask(self, kind: str, data: Any) -> Json:
        assert self._socket is not None
        answer: Json = await self.calls.wait(self._socket.ask(kind, data=data), kind)
        return answer


async def _mcp_tools(connection: Connection) -> list[Json]:
    sockets = Sockets(connection)
    socket = await sockets.open(_LISTING_SECONDS)
    try:
        async with asyncio.timeout(_LISTING_SECONDS):
            listed = await socket.ask("step", data={"type": "list_tools"})
    finally:
        await sockets.close(socket)
    return [
        {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
        for tool in listed["observation"]["tools"]
    ]


def _is_free_text(schema: Json) -> bool:
    return schema.get("type") == "string" and not schema.keys() & {"enum", "const", "pattern"}


def _as_text(observation: Any) -> str:
    """The fields that hold something, other than `metadata`: one text as it is, and otherwise JSON."""
    if isinstance(observation, dict):
        observation = {
            name: value
            for name, value in observation.items()
            if name != "metadata" and value not in (None, "", [], {})
        }
        values = list(observation.values())
        if len(values) <= 1 and all(isinstance(value, str) for value in values):
            return "".join(values)
    return observation if isinstance(observation, str) else json.dumps(observation, ensure_ascii=False)


def _tool_text(observation: Any) -> str:
    """The text of an MCP result, or else all of the observation, such as an error."""
    match observation:
        case {"result": {"content": [*parts]}} if all(part.get("type") == "text" for part in parts):
            return "\n".join(part["text"] for part in parts)
    return _as_text(observation)
