"""Reading a URL or a file on a client's behalf. Each is refused unless a flag names its place."""

import asyncio
import os
import stat
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from trueroll.core import RequestError
from trueroll.vision.limits import ImageLimits

if TYPE_CHECKING:
    import aiohttp

_MAX_REDIRECTS = 5


async def download(url: str, limits: ImageLimits, where: str) -> bytes:
    import aiohttp

    async def only_allowed_hosts(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """aiohttp calls this before it connects, for the URL and for each redirect."""
        _check_host(request.url.host or "", limits, where)
        return await send(request)

    try:
        async with (
            asyncio.timeout(limits.fetch_seconds),
            aiohttp.ClientSession(middlewares=[only_allowed_hosts], auto_decompress=False) as session,
            session.get(
                url, headers={"Accept-Encoding": "identity"}, max_redirects=_MAX_REDIRECTS
            ) as response,
        ):
            if response.status == 200:
                return await _read_body(response, limits, where)
            reason = f"its server answered {response.status}"
    except RequestError:
        raise
    except TimeoutError:
        reason = f"it took more than {limits.fetch_seconds:g} seconds"
    except (aiohttp.ClientError, ValueError) as error:
        reason = type(error).__name__
    raise RequestError(f"Cannot fetch the image in {where}: {reason}. Send it as a data URL.", where)


def _check_host(host: str, limits: ImageLimits, where: str) -> None:
    if host not in (domain.lower() for domain in limits.allowed_media_domains):
        raise RequestError(
            f"The image in {where} is at the host {host!r:.260}, which trueroll may not fetch from. Send it "
            "as a data URL, or name the host in --allowed-media-domains.",
            where,
        )


async def _read_body(response: "aiohttp.ClientResponse", limits: ImageLimits, where: str) -> bytes:
    limits.check_bytes(response.content_length or 0, where)
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        limits.check_bytes(len(body), where)
    return bytes(body)


def read_file(name: str, limits: ImageLimits, where: str) -> bytes:
    """`name` is a path or a file URL. Links are followed first, so none leads out of the allowed folder."""
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://").removeprefix("localhost"))
    # One refusal serves every path outside the folder, so that it does not tell which files exist.
    refusal = RequestError(
        f"The image in {where} is not data, nor a file that trueroll may read: {name!r:.200}. Send it as "
        "a data URL, or name its folder in --allowed-local-media-path.",
        where,
    )
    if not limits.allowed_local_media_path:
        raise refusal
    try:
        path = Path(os.path.realpath(name))
    except ValueError:  # The name holds a NUL or half of a surrogate pair.
        raise refusal from None
    if not path.is_relative_to(os.path.realpath(os.path.expanduser(limits.allowed_local_media_path))):
        raise refusal
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for its writer.
        with open(
            path, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK | os.O_NOFOLLOW)
        ) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise refusal
            limits.check_bytes(status.st_size, where)
            return file.read(status.st_size)
    except OSError as error:
        raise RequestError(
            f"Cannot read the image in {where}, {name!r:.200}: {error.strerror}.", where
        ) from None
