"""Who may see the page and press its buttons."""

import hmac
import inspect
import ipaddress
from collections.abc import Awaitable, Callable, Iterable

from starlette.datastructures import URL
from starlette.requests import Request
from starlette.responses import Response

COOKIE = "trio_durable_session"

_SHORTEST_TOKEN = 16

Authorize = Callable[[Request], bool | Awaitable[bool]]


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def _name_in(authority: str) -> str:
    try:
        return URL(f"//{authority}").hostname or ""
    except ValueError:
        return ""


class Access:
    """Checks each request's host and origin, and then its token or the application's own check."""

    def __init__(
        self, token: str | None, authorize: Authorize | None, hosts: Iterable[str]
    ) -> None:
        if (token is None) == (authorize is None):
            raise TypeError(
                "whoever reaches the page can read and steer every execution, so give it either "
                "token=, a secret, or authorize=, your own check of each request"
            )
        if token is not None and len(token.strip()) < _SHORTEST_TOKEN:
            raise ValueError(
                f"the token must have at least {_SHORTEST_TOKEN} characters; make one with "
                "secrets.token_urlsafe()"
            )
        if authorize is not None and not callable(authorize):
            raise TypeError("authorize must be a function that takes a request, and gives a bool")
        self._token = token and token.strip().encode()
        self._authorize = authorize
        self._hosts = {_name_in(host) for host in ([hosts] if isinstance(hosts, str) else hosts)}
        self._hosts.discard("")
        # Cookies reach every port of a host, so this one isn't the token itself.
        self.session = hmac.new(self._token or b"", b"session", "sha256").hexdigest()

    def refusal(self, request: Request) -> str | None:
        """Why a request is turned away whatever its token."""
        authority = request.headers.get("host", "")
        host = _name_in(authority)
        # A name could be an attacker's, pointed here. An address can't.
        if not (host == "localhost" or host in self._hosts or _address(host)):
            return "This page isn't served under that host name. Allow it with --allow-host."
        if not self._is_same_origin(request, authority):
            return (
                "Requests from another site are refused. If this is the page's own, have the "
                "proxy pass the Host header on with its port."
            )
        return None

    def _is_same_origin(self, request: Request, authority: str) -> bool:
        site = request.headers.get("sec-fetch-site", "none")
        if site not in ("none", "same-origin") and request.method not in ("GET", "HEAD"):
            return False
        if (origin := request.headers.get("origin")) is None:
            return True
        origin = origin.partition("://")[2].lower()
        # A proxy may drop the port from Host, or put its own. Then only the browser can tell
        # this page from one on another port, and it says so in a header that no script can set.
        if site == "same-origin":
            return _name_in(origin) in {_name_in(authority), *self._hosts}
        return origin == authority.lower()

    @property
    def has_token(self) -> bool:
        """Whether visitors sign in."""
        return bool(self._token)

    async def admits(self, request: Request) -> bool:
        """Whether a request has the token, or the application lets it in."""
        if self._authorize is not None:
            verdict = self._authorize(request)
            # Only True itself, so that a response or a reason that says no isn't taken for yes.
            return (await verdict if inspect.isawaitable(verdict) else verdict) is True
        header = request.headers.get("authorization", "")
        bearer = header[7:] if header[:7].lower() == "bearer " else header
        cookie = request.cookies.get(COOKIE, "")
        return self.is_token(bearer) or hmac.compare_digest(cookie.encode(), self.session.encode())

    def is_token(self, text: str) -> bool:
        """Whether this is the token."""
        return bool(self._token and hmac.compare_digest(text.strip().encode(), self._token))


def set_session(request: Request, response: Response, session: str | None) -> None:
    """Give a browser the cookie that signs it in or, with None, take it away."""
    # Believing a false claim of TLS only makes the claimant's own cookie stricter.
    claims = (request.headers.get(name, "") for name in ("origin", "x-forwarded-proto"))
    secure = request.url.scheme == "https" or any(each.startswith("https") for each in claims)
    # Given no path, a browser takes the directory that it asked for, with any proxy's prefix.
    root = request.scope.get("root_path")
    response.set_cookie(
        COOKIE,
        session or "",
        max_age=None if session else 0,
        path=f"{root}/" if root else None,
        secure=secure,
        httponly=True,
    )
