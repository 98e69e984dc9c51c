"""Who may call a route."""

import hmac
from typing import Literal

from starlette.requests import Request

from trueroll.protocols.wire import StatusError
from trueroll.server.settings import Settings, is_loopback

# "open" routes are for anyone, and "client" routes for whoever has the key, if there is one. "operator"
# routes change the weights, or read and score episodes. Without a key they are for this machine alone.
# "viewer" routes are an operator's that only read, and that the server's own page may call too.
Access = Literal["open", "client", "operator", "viewer"]


def authorize(http: Request, access: Access, settings: Settings) -> None:
    if access == "open":
        return
    if settings.api_key is not None:
        if not _has_key(http, settings.api_key):
            raise StatusError(401, "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")
        return
    if access != "client" and not (settings.loopback or settings.trust_network):
        raise StatusError(
            403,
            "On a host other than loopback this route needs a key: restart with --api-key, or with "
            "--trust-network.",
        )
    # Any web page can call loopback. Even sampling changes something, since it adds a turn to the record.
    is_harmless = access == "client" and http.method == "GET"
    if access == "viewer" and _is_from_own_page(http, settings):
        return
    if not is_harmless and _is_from_web_page(http, settings):
        raise StatusError(403, "A web page may call this route only with a key: restart with --api-key.")


def _has_key(http: Request, api_key: str) -> bool:
    scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
    offered = (bearer.strip() if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", ""))
    return any(hmac.compare_digest(key.encode("latin-1"), api_key.encode()) for key in offered)


def _is_from_own_page(http: Request, settings: Settings) -> bool:
    # Another site's page is of the same origin too if its name resolves to loopback, so the name is checked.
    has_own_name = not settings.loopback or is_loopback(http.url.hostname or "")
    return has_own_name and http.headers.get("sec-fetch-site") == "same-origin"


def _is_from_web_page(http: Request, settings: Settings) -> bool:
    # The GET of an image or a link has no Origin, but says which site it comes from.
    if "origin" in http.headers or http.headers.get("sec-fetch-site", "none") != "none":
        return True
    # A page whose own host name resolves to loopback (DNS rebinding) sends neither header with a GET.
    is_browser = http.headers.get("user-agent", "").startswith("Mozilla/")
    return is_browser and settings.loopback and not is_loopback(http.url.hostname or "")
