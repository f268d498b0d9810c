"""The page's routes, and who may see it and press its buttons."""

import hmac
import inspect
import ipaddress
import re
from collections.abc import Awaitable, Callable, Iterable
from importlib.resources import files

import attrs
from starlette.applications import Starlette
from starlette.datastructures import URL
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from .._api.engine import Engine
from .._errors import DurableError
from . import actions, pages
from .visit import Visit

Endpoint = Callable[[Visit], Awaitable[Response]]
Authorize = Callable[[Request], bool | Awaitable[bool]]

_COOKIE = "trio_durable_session"
_SHORTEST_TOKEN = 16
# One of our own pages, with its query. Signing in leads nowhere else.
_OWN_PAGE = re.compile(r"[a-z]*(\?[!-~]*)?")
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_ASSETS = {"page.css": "text/css", "page.js": "text/javascript", "idiomorph.js": "text/javascript"}
_READS = {
    "": pages.overview,
    "executions": pages.executions,
    "failures": pages.failures,
    "execution": pages.execution,
    "value": pages.value,
    "schedules": pages.schedules,
    "workers": pages.workers,
    "limits": pages.limits,
    "bulk": actions.confirm_bulk,
    "backfill": actions.confirm_backfill,
}
_WRITES = {
    "execution": actions.on_execution,
    "bulk": actions.advance_bulk,
    "schedules": actions.on_schedule,
}


def create_app(
    engine: Engine,
    *,
    token: str | None = None,
    authorize: Authorize | None = None,
    hosts: Iterable[str] = (),
    read_only: bool = False,
) -> Starlette:
    """The page, to serve or mount while the engine is open. It needs ``token`` or ``authorize``.

    :param token: A secret of at least 16 characters, which visitors give in a form and scripts as
        a bearer token.
    :param authorize: Your own check. It takes each Starlette request, may be ``async``, and
        returns ``True`` to let it in.
    :param hosts: The names that browsers reach it by, other than ``localhost`` and addresses.
    :param read_only: Show everything, and refuse every action.
    """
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
    names = set(map(_name_in, [hosts] if isinstance(hosts, str) else hosts)) - {""}
    door = _Door(engine, (token or "").strip().encode(), authorize, names, bool(read_only))
    return Starlette(
        routes=[
            *(door.route("GET", path, each) for path, each in _READS.items()),
            *(door.route("POST", path, each) for path, each in _WRITES.items()),
            *(door.route("GET", name, _asset, public=True) for name in _ASSETS),
            door.route("POST", "login", door.login, public=True),
            door.route("POST", "logout", _logout, public=True),
        ]
    )


async def _asset(visit: Visit) -> Response:
    content = (files(__package__) / "static" / visit.path).read_bytes()
    return Response(content, media_type=_ASSETS[visit.path])


@attrs.frozen(eq=False, repr=False)
class _Door:
    """Checks each request's host and origin, and then its token or the application's own check."""

    _engine: Engine
    _token: bytes
    _authorize: Authorize | None
    _hosts: set[str]
    _read_only: bool

    @property
    def _session(self) -> str:
        """Cookies reach every port of a host, so this one isn't the token itself."""
        return hmac.new(self._token, b"session", "sha256").hexdigest()

    def route(self, method: str, path: str, endpoint: Endpoint, *, public: bool = False) -> Route:
        async def guarded(request: Request) -> Response:
            visit = Visit(self._engine, request, path, self._read_only)
            response = await self._answer(visit, endpoint, public)
            response.headers.update(_HEADERS)
            return response

        return Route(f"/{path}", guarded, methods=[method])

    async def _answer(self, visit: Visit, endpoint: Endpoint, public: bool) -> Response:
        request = visit.request
        if (refusal := self._refusal(request)) is not None:
            return PlainTextResponse(refusal, 403)
        if self._authorize is not None:
            verdict = self._authorize(request)
            # Only True itself, so that a response or a reason that says no isn't taken for yes.
            if (await verdict if inspect.isawaitable(verdict) else verdict) is not True:
                return PlainTextResponse("You aren't allowed to use this page.", 403)
        elif request.method == "GET" and "token" in visit.query:
            # The link that `ui` prints. Leading away from it keeps the token out of sight.
            return self._sign_in(visit, visit.query["token"], "")
        elif self._is_signed_in(request):
            visit.signed_in = True
        elif not public:
            query = request.scope["query_string"].decode("latin-1")
            asked_for = visit.path + (query and f"?{query}")
            return visit.render("login", code=401, wrong=False, next=asked_for)
        if self._read_only and not public and request.method == "POST":
            return visit.render("error", "This page is read-only, so nothing was done.", code=403)
        try:
            return await endpoint(visit)
        except (DurableError, ValueError) as error:
            return visit.render("error", error)

    def _refusal(self, request: Request) -> str | None:
        """Why a request is turned away whatever its token."""
        authority = request.headers.get("host", "")
        host = _name_in(authority)
        # A name could be an attacker's, pointed here. An address can't.
        if not (host == "localhost" or host in self._hosts or _is_address(host)):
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

    def _is_signed_in(self, request: Request) -> bool:
        header = request.headers.get("authorization", "")
        bearer = header[7:] if header[:7].lower() == "bearer " else header
        cookie = request.cookies.get(_COOKIE, "").encode()
        return self._is_token(bearer) or hmac.compare_digest(cookie, self._session.encode())

    def _is_token(self, text: str) -> bool:
        return bool(self._token) and hmac.compare_digest(text.strip().encode(), self._token)

    async def login(self, visit: Visit) -> Response:
        form = await visit.form()
        return self._sign_in(visit, form.get("token", ""), visit.text("next"))

    def _sign_in(self, visit: Visit, token: str, asked_for: str) -> Response:
        if not self._is_token(token):
            return visit.render("login", code=401, wrong=True, next=asked_for)
        return _with_cookie(
            visit, asked_for if _OWN_PAGE.fullmatch(asked_for) else "", self._session
        )


async def _logout(visit: Visit) -> Response:
    return _with_cookie(visit, "", "")


def _with_cookie(visit: Visit, page: str, session: str) -> Response:
    """Lead to a page, and give the cookie that signs a browser in or, with none, take it away."""
    request, response = visit.request, RedirectResponse(visit.url(page), 303)
    # Believing a false claim of TLS only makes the claimant's own cookie stricter.
    claims = (request.headers.get(name, "") for name in ("origin", "x-forwarded-proto"))
    secure = request.url.scheme == "https" or any(each.startswith("https") for each in claims)
    # Given no path, a browser takes the directory that it asked for, with any proxy's prefix.
    root = request.scope.get("root_path")
    response.set_cookie(
        _COOKIE,
        session,
        max_age=None if session else 0,
        path=f"{root}/" if root else None,
        secure=secure,
        httponly=True,
    )
    return response


def _is_address(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _name_in(authority: str) -> str:
    try:
        return URL(f"//{authority}").hostname or ""
    except ValueError:
        return ""
