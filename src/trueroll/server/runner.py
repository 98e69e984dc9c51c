"""The listening socket, and an orderly end."""

import asyncio
import logging
import math
import signal
import socket
from contextlib import AbstractContextManager, nullcontext, suppress

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from trueroll.chat.renderer import stop_rendering
from trueroll.core import RequestError
from trueroll.server.app import create_app
from trueroll.server.service import Service
from trueroll.server.settings import Limits

logger = logging.getLogger(__name__)

_KEEP_ALIVE = 75  # Seconds. Longer than clients keep an idle connection, so that they close it first.
_LAST_WRITES = 5  # Seconds that clients get to read their aborted replies.


def bind(host: str, port: int) -> socket.socket:
    """Claims the port, so that a taken one fails before a model loads. It accepts nothing yet."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError, TypeError) as error:
        listener.close()
        raise RequestError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from None
    return listener


class _BoundedConnection(HttpToolsProtocol):
    """uvicorn would gather headers without end, and wait for ever on a client that has stopped reading."""

    _gathered = 0  # Bytes read since the parser last handed anything on.
    _unread_check: asyncio.TimerHandle | None = None

    @property
    def _limits(self) -> Limits:
        return self.config.app.state.service.settings.limits  # type: ignore[union-attr]

    def data_received(self, data: bytes) -> None:
        self._gathered += len(data)
        super().data_received(data)
        limit = self._limits.header_bytes
        if self._gathered > limit and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {limit} bytes; send shorter ones.")

    def on_body(self, body: bytes) -> None:
        self._gathered = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._gathered = 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_unless_read(math.inf)

    def resume_writing(self) -> None:
        self._cancel_unread_check()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_unread_check()
        super().connection_lost(exc)

    def _drop_unless_read(self, unread_before: float) -> None:
        """To its route this is a disconnect, which frees the request's places in the queue."""
        unread, seconds = self.transport.get_write_buffer_size(), self._limits.unread_seconds
        if unread < unread_before:
            self._unread_check = self.loop.call_later(seconds, self._drop_unless_read, unread)
        else:
            logger.warning("Dropped a client that read nothing of its reply for %g s", seconds)
            self.transport.abort()

    def _cancel_unread_check(self) -> None:
        if self._unread_check:
            self._unread_check.cancel()


class Runner(uvicorn.Server):
    """Serves until `stop`. Running requests then have `drain_timeout` seconds, before they are aborted."""

    def __init__(self, service: Service, listener: socket.socket, drain_timeout: float) -> None:
        config = uvicorn.Config(
            create_app(service),
            http=_BoundedConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        super().__init__(config)
        self._service, self._listener, self._drain_timeout = service, listener, drain_timeout
        self._hurry = asyncio.Event()
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def run_until_signal(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.stop)
        try:
            await self.serve([self._listener])
        finally:
            stop_rendering()  # A template that loops must not outlive the server.

    def stop(self) -> None:
        """A second call ends the drain early."""
        if self.should_exit:
            self._hurry.set()
        self.should_exit = True

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # uvicorn would raise the signal again, before records are closed.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().startup(sockets)
        except OSError as error:  # Two processes may both bind a port; only one can listen on it.
            raise RequestError(f"Cannot listen on {self.url}: {error}. Choose another --port.") from None
        logger.info("Serving %s on %s", self._service.model_name, self.url)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Draining for up to %g s; signal again to stop now", self._drain_timeout)
        deadline = asyncio.create_task(self._end_stragglers())
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()

    async def _end_stragglers(self) -> None:
        if not self._service.backend.stats().paused:  # Nobody could resume it now.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), self._drain_timeout)
        await self._service.close()
        await asyncio.sleep(_LAST_WRITES)
        for task in self.server_state.tasks:
            task.cancel()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
