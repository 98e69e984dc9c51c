"""HTTP to one upstream: JSON and event streams in, our typed errors out, and the API key kept secret."""

import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from yarl import URL

from trueroll.core import BackendError, ContextLengthError, RequestError
from trueroll.core.token_ids import json_with_ids

MAX_REPLY_BYTES = 1 << 30  # Of a JSON reply or of one event.
_BUSY_STATUSES = {429, 503, 529}  # The last is Dynamo's.
_RETRY_STATUSES = {408, 500, 502, 504, *_BUSY_STATUSES}
_CONTEXT_LIMIT = re.compile(r'(?:maximum (?:context|model) length (?:is|of|\()|"limit":)\s*(\d+)')

Decode = Callable[[bytearray], Any]  # Parses one event. Raises ValueError if it is no JSON.


class UnavailableError(BackendError):
    """The upstream could not be reached, was busy or broke off. Another attempt may succeed."""

    def __init__(self, message: str, *, busy: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.busy = busy
        self.retry_after = retry_after


class NoRouteError(RequestError):
    """The upstream has no such route or model."""


class Connection:
    """Create it on the event loop that uses it. `url` is the server's root; a trailing /v1 is dropped."""

    def __init__(self, url: str, api_key: str | None = None, *, timeout: float = 60.0) -> None:
        self.url = root_url(url)
        self.timeout = timeout
        self._key = (api_key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise RequestError("The upstream API key holds a character that an HTTP header cannot carry.")
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        self.last_opened = 0.0  # When a TCP connection was last made.
        self.refusals = 0  # Times that none could be made.
        trace = aiohttp.TraceConfig()
        trace.on_connection_create_end.append(self._opened)
        self._session = aiohttp.ClientSession(
            # Idle connections are dropped before uvicorn's five seconds, so that none is reused as it closes.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            trace_configs=[trace],
            read_bufsize=2**20,  # Or aiohttp would stop and restart reading within one large event.
        )

    async def _opened(self, *_: object) -> None:
        self.last_opened = time.monotonic()

    async def aclose(self) -> None:
        await self._session.close()

    async def call(
        self, path: str, body: Any = None, *, timeout: float | None = None, method: str | None = None
    ) -> Any:
        """GET, or POST if there is a body. Returns the reply's JSON, or its text if it is not JSON.

        A body of bytes is sent as it is, and a Path stands for that file's bytes.
        """
        async with self._open(path, body, timeout or self.timeout, method) as response:
            return await self._json_or_text(response)

    async def find(self, path: str) -> dict[str, Any]:
        """The JSON object at a route that not every server has; empty without it."""
        try:
            reply = await self.call(path, timeout=min(self.timeout, 15.0))
        except RequestError:
            return {}
        return reply if isinstance(reply, dict) else {}

    async def events(
        self, path: str, body: Any, *, timeout: float | None = None, decode: Decode = orjson.loads
    ) -> AsyncGenerator[list[Any], None]:
        """The reply's events, in the batches in which they arrive. A plain JSON reply is one event.

        Without a timeout it waits for ever: the caller watches for silence.
        """
        async with self._open(path, body, timeout) as response:
            if response.content_type != "text/event-stream":
                yield [self._event(await self._read(response), decode)]
                return
            pending = bytearray()
            async for data in response.content.iter_any():
                pending += data
                self._check_size(pending)
                if b"\n" not in data:
                    continue
                *lines, pending = pending.split(b"\n")
                # One by one if any is an error, so that the tokens before it are not lost with it.
                events = []
                for line in lines:
                    if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"[DONE]", b""):
                        try:
                            events.append(self._event(payload, decode))
                        except BackendError:
                            yield events
                            raise
                yield events

    def quote(self, value: Any) -> str:
        """An upstream's words, fit for a log: short, on one line, and without the key."""
        text = value if isinstance(value, str) else orjson.dumps(value, default=str).decode()
        if self._key:
            text = text.replace(self._key, "***").replace(orjson.dumps(self._key).decode()[1:-1], "***")
        return " ".join(text[:400].split())

    def error(self, status: int, body: Any, path: str = "", retry_after: str = "") -> Exception:
        """Our error for an upstream's, whichever of the servers' shapes its body has."""
        detail = body.get("error", body) if isinstance(body, dict) else body
        if isinstance(detail, dict) and "details" not in detail:
            detail = detail.get("message") or detail.get("detail") or detail.get("error_message") or detail
        text = self.quote(detail)
        message = f"The upstream {self.url}{path} answered {status}: {text}"
        if status in _RETRY_STATUSES:
            wait = float(retry_after) if retry_after.isdecimal() else 0.0
            return UnavailableError(message, busy=status in _BUSY_STATUSES, retry_after=wait)
        if status == 401:
            return BackendError(f"{message} Give its key in TRUEROLL_UPSTREAM_API_KEY or --upstream-api-key.")
        if status in (403, 404, 405, 501):  # vLLM answers 403 on a route that is switched off.
            return NoRouteError(message)
        if status not in (400, 413, 422):
            return BackendError(message)
        if limit := _CONTEXT_LIMIT.search(text):
            return _OverflowError(int(limit[1]), message)
        return RequestError(message)

    @asynccontextmanager
    async def _open(
        self, path: str, body: Any, timeout: float | None, method: str | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session.closed:
            raise UnavailableError(f"The upstream {self.url} has been taken out of the pool.")
        files = ExitStack()
        try:
            data = body if body is None or isinstance(body, bytes | Path) else json_with_ids(body)
        except orjson.JSONEncodeError as error:
            raise RequestError(f"The request cannot be sent upstream as JSON: {error}.") from None
        try:
            async with self._session.request(
                method or ("GET" if data is None else "POST"),
                self.url + path,
                data=files.enter_context(data.open("rb")) if isinstance(data, Path) else data,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(sock_connect=min(10.0, self.timeout), sock_read=timeout),
            ) as response:
                if response.status >= 300:
                    reply = await self._json_or_text(response)
                    retry_after = response.headers.get("Retry-After", "")
                    raise self.error(response.status, reply, path.partition("?")[0], retry_after)
                yield response
        except (aiohttp.ClientError, OSError) as error:
            self.refusals += isinstance(error, aiohttp.ClientConnectorError)
            cause = self.quote(str(error) or type(error).__name__)
            raise UnavailableError(f"The upstream {self.url} did not answer in full: {cause}") from None
        finally:
            files.close()

    async def _json_or_text(self, response: aiohttp.ClientResponse) -> Any:
        data = await self._read(response)
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            return data.decode(errors="replace")

    async def _read(self, response: aiohttp.ClientResponse) -> bytearray:
        data = bytearray()
        async for part in response.content.iter_any():
            data += part
            self._check_size(data)
        return data

    def _check_size(self, data: bytearray) -> None:
        if len(data) > MAX_REPLY_BYTES:
            raise BackendError(f"The upstream {self.url} sent a reply of more than {MAX_REPLY_BYTES} bytes.")

    def _event(self, payload: bytearray, decode: Decode) -> dict[str, Any]:
        try:
            event = decode(payload)
        except ValueError:
            event = None
        if not isinstance(event, dict):
            shown = self.quote(payload.decode(errors="replace"))
            raise BackendError(f"The upstream {self.url} sent something other than a JSON object: {shown}")
        if error := event.get("error"):  # A failure after the headers arrives under status 200.
            code = error.get("code") if isinstance(error, dict) else None
            raise self.error(code if isinstance(code, int) else 500, event)
        return event


class _OverflowError(ContextLengthError):
    """An upstream's own overflow, which opens with the sentence that NeMo Gym looks for."""

    def __init__(self, limit: int, message: str) -> None:
        RequestError.__init__(self, f"This model's maximum context length is {limit} tokens. {message}")
        self.length = self.limit = limit


def root_url(url: str) -> str:
    if "@" in url or "?" in url:  # Not shown: these hold keys.
        raise RequestError(
            "An upstream's URL holds a user name or a query. Remove it, and give a key in "
            "TRUEROLL_UPSTREAM_API_KEY or --upstream-api-key."
        )
    try:
        parsed = URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except ValueError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.fragment:
        raise RequestError(f"The upstream {url!r} is not an HTTP URL. Write it as http://HOST:PORT.")
    return str(parsed).rstrip("/").removesuffix("/v1")
