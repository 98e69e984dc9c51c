"""HTTP and WebSockets to an environment's server."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from trueroll.core import BackendError
from trueroll.rollouts.jsonfile import dumps

MAX_CONNECTIONS = 256
_SECRETS = re.compile(r"(?<=//).*@|[?#].*")  # The password and query of a URL, which no message may show.
_MAX_REPLY_BYTES = 2**28
_PROBE_TIMEOUT = aiohttp.ClientTimeout(30)


class Connection:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.name = _SECRETS.sub("", self.url)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            cookie_jar=aiohttp.DummyCookieJar(),  # Each rollout has its own.
            # No reuse: a server may close an idle connection under a call that cannot be repeated.
            connector=aiohttp.TCPConnector(limit=MAX_CONNECTIONS, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
        ) as self._http:
            yield

    async def probe(self, route: str) -> tuple[int, bytes]:
        try:
            call = self._http.get(f"{self.url}/{route}", allow_redirects=False, timeout=_PROBE_TIMEOUT)
            async with call as reply:
                return reply.status, await self._body(reply, route)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise BackendError(
                f"No environment's server answers at {self.name} ({type(error).__name__}). "
                "Start it, or check that --env is its http://HOST:PORT."
            ) from None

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
                return reply.status, await self._body(reply, route)
        except aiohttp.ClientError as error:
            raise self._silent(route, error) from None

    async def ask(self, route: str, body: object, cookies: dict[str, str]) -> Any:
        """A POST that must succeed, and answer in JSON."""
        status, data = await self.post(route, body, cookies)
        shown = data[:300].decode(errors="replace")
        if not 200 <= status < 300:
            raise BackendError(f"{self.name}/{route} answered HTTP {status}: {shown}")
        try:
            return json.loads(data or b"null")
        except ValueError:
            raise BackendError(f"{self.name}/{route} did not answer in JSON: {shown}") from None

    async def websocket(self, route: str) -> aiohttp.ClientWebSocketResponse:
        try:
            return await self._http.ws_connect(f"{self.url}/{route}", max_msg_size=_MAX_REPLY_BYTES)
        except aiohttp.ClientError as error:
            raise self._silent(route, error) from None

    async def _body(self, reply: aiohttp.ClientResponse, route: str) -> bytes:
        data = bytearray()
        async for chunk in reply.content.iter_any():
            data += chunk
            if len(data) > _MAX_REPLY_BYTES:
                raise BackendError(f"{self.name}/{route} sent more than {_MAX_REPLY_BYTES} bytes")
        return bytes(data)

    def _silent(self, route: str, error: Exception) -> BackendError:
        return BackendError(f"{self.name}/{route} did not answer ({type(error).__name__})")
