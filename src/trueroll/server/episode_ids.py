"""Any text is an episode's id: in a URL, with slashes or percent-encoded, or in a header."""

from contextlib import suppress
from urllib.parse import unquote

from starlette.convertors import Convertor, register_url_convertor
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

EPISODE = "/episodes/{episode:episode_id}"  # How every route of an episode begins.


class _EpisodeId(Convertor[str]):
    regex = ".*[^/]"  # A slash at the end is the URL's, and is redirected.

    def convert(self, value: str) -> str:
        return unquote(value, errors="surrogateescape")  # So that two ids never become one.


register_url_convertor("episode_id", _EpisodeId())


def routed_before_decoding(app: ASGIApp) -> ASGIApp:
    """Or the id `a%2Fv1`, once decoded, would lose its end to the route."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith("/episodes/"):
            scope = {**scope, "path": scope["raw_path"].decode("latin-1")}
        await app(scope, receive, send)

    return call


def episode_id(http: Request, session_id: str | None) -> str | None:
    """The episode that a request names. The URL wins: a harness may name a session for its own ends."""
    header = http.headers.get("x-session-id", "")
    with suppress(UnicodeError):  # Starlette reads Latin-1, which Python's clients send; curl sends UTF-8.
        header = header.encode("latin-1").decode()
    return http.path_params.get("episode") or session_id or header or None
