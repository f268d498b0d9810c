"""Who may see the page and press its buttons."""

import hmac
import ipaddress
from collections.abc import Iterable

from starlette.datastructures import URL
from starlette.requests import Request

COOKIE = "trio_durable_session"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    """Whether a name or address can only mean this machine."""
    return host.lower() == "localhost" or bool((found := _address(host)) and found.is_loopback)


def _name_in(authority: str) -> str:
    try:
        return URL(f"//{authority}").hostname or ""
    except ValueError:
        return ""


class Access:
    """Checks each request's host, origin and token."""

    def __init__(self, token: str | None, hosts: Iterable[str]) -> None:
        if token is not None and not token.strip():
            raise ValueError("the token is empty; give a long random one, or None")
        self._token = token and token.strip().encode()
        self._hosts = {_name_in(host) for host in ([hosts] if isinstance(hosts, str) else hosts)}
        self._hosts.discard("")
        # Cookies reach every port of a host, so this one isn't the token itself.
        self.session = hmac.new(self._token or b"", b"session", "sha256").hexdigest()

    def refusal(self, request: Request) -> str | None:
        """Why a request is turned away whatever its token."""
        authority = request.headers.get("host", "")
        host = _name_in(authority)
        # A name could be an attacker's, pointed here. An address can't.
        if not (is_loopback(host) or host in self._hosts or (self._token and _address(host))):
            return "This page isn't served under that host name. Allow it with --allow-host."
        peer = request.client and _address(request.client.host)
        if peer and not peer.is_loopback and not (self._token or self._hosts):
            return "This page has no token, so it answers only its own machine."
        origin = request.headers.get("origin")
        foreign = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if origin is not None and origin.partition("://")[2].lower() != authority.lower():
            return "Requests from another site are refused."
        if foreign and request.method not in ("GET", "HEAD"):
            return "Requests from another site are refused."
        return None

    def admits(self, request: Request) -> bool:
        """Whether a request has the token, or needs none."""
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        cookie = request.cookies.get(COOKIE, "")
        return self.is_token(bearer) or hmac.compare_digest(cookie.encode(), self.session.encode())

    def is_token(self, text: str) -> bool:
        """Whether this is the token, or there is none."""
        return not self._token or hmac.compare_digest(text.strip().encode(), self._token)
