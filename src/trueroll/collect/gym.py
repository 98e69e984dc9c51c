"""A running NeMo Gym resources server as an environment, called as Gym's simple agent calls it."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from trueroll.core import BackendError, DataError
from trueroll.core.items import Json
from trueroll.rollouts.jsonfile import dumps

# A tool's name becomes a path on the server, so it must be one plain segment and none of the server's own.
_TOOL_NAME = re.compile(r"[\w-][\w.-]*")
_OWN_ROUTES = ("seed_session", "close_session", "verify", "aggregate_metrics", "mcp")
_SECRETS = re.compile(r"(?<=//).*@|[?#].*")  # The password and query of a URL, which no message may show.
_MAX_REPLY_BYTES = 2**28
_FIRST_REPLY = aiohttp.ClientTimeout(30)


class ResourcesServer:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.name = _SECRETS.sub("", self.url)

    def check_tool(self, name: str) -> None:
        if not _TOOL_NAME.fullmatch(name) or name in _OWN_ROUTES:
            raise DataError(f"a tool of a resources server cannot be named {name!r:.60}")

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            cookie_jar=aiohttp.DummyCookieJar(),  # Each rollout has its own.
            # No reuse: a server may close an idle connection under a call that cannot be repeated.
            connector=aiohttp.TCPConnector(limit=256, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
        ) as self._http:
            try:
                reply = await self._http.get(f"{self.url}/", allow_redirects=False, timeout=_FIRST_REPLY)
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                raise BackendError(
                    f"No resources server answers at {self.name} ({type(error).__name__}). "
                    "Start it, or check that --env is its http://HOST:PORT."
                ) from None
            reply.close()
            yield

    def session(self, task: Json) -> "GymSession":
        return GymSession(self, task)

    async def post(self, route: str, body: object, cookies: dict[str, str]) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"}
        if cookies:
            headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
        try:
            call = self._http.post(
                f"{self.url}/{route}", data=dumps(body), headers=headers, allow_redirects=False
            )
            async with call as reply:
                cookies.update({name: cookie.coded_value for name, cookie in reply.cookies.items()})
                data = bytearray()
                async for chunk in reply.content.iter_any():
                    data += chunk
                    if len(data) > _MAX_REPLY_BYTES:
                        raise BackendError(f"{self.name}/{route} sent more than {_MAX_REPLY_BYTES} bytes")
                return reply.status, bytes(data)
        except aiohttp.ClientError as error:
            raise BackendError(f"{self.name}/{route} did not answer ({type(error).__name__})") from None


class GymSession:
    """One rollout's state on the server, which a cookie names."""

    def __init__(self, server: ResourcesServer, task: Json) -> None:
        self._server = server
        self._task = task
        self._cookies: dict[str, str] = {}

    async def start(self) -> None:
        await self._ask("seed_session", self._task)

    async def call(self, name: str, arguments: object) -> str:
        """The body as it came, whatever the status: the model is meant to see the server's errors."""
        _, body = await self._server.post(name, arguments, self._cookies)
        return body.decode(errors="replace")

    async def verify(self, row: Json) -> Json:
        verdict = await self._ask("verify", self._task | row)
        if not isinstance(verdict, dict) or verdict.get("reward") is None:
            raise BackendError(f"{self._server.name}/verify gave no reward: {verdict!r:.200}")
        if failure := verdict.get("_ng_failure_class"):  # Its reward of 0 measures nothing.
            raise BackendError(f"{self._server.name}/verify failed: {failure}")
        return verdict

    async def _ask(self, route: str, body: Json) -> Any:
        status, data = await self._server.post(route, body, self._cookies)
        shown = data[:300].decode(errors="replace")
        if not 200 <= status < 300:
            raise BackendError(f"{self._server.name}/{route} answered HTTP {status}: {shown}")
        try:
            return json.loads(data or b"null")
        except ValueError:
            raise BackendError(f"{self._server.name}/{route} did not answer in JSON: {shown}") from None
