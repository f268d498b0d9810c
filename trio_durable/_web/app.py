"""The page's routes, and what every request goes through."""

import re
from collections.abc import Awaitable, Callable, Iterable
from importlib.resources import files

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from .._api.engine import Engine, inspector_of
from .._errors import DurableError
from .access import Access, Authorize, set_session
from .actions import Actions
from .pages import Pages
from .queries import read_form
from .rendering import render, url

Endpoint = Callable[[Request], Awaitable[Response]]

_LOGIN_BYTES = 4096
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
    pages = Pages(inspector_of(engine))
    actions = Actions(engine, pages)
    door = _Door(Access(token, authorize, hosts), read_only=bool(read_only))
    reads = {
        "/": pages.overview,
        "/executions": pages.executions,
        "/failures": pages.failures,
        "/execution": pages.execution,
        "/value": pages.value,
        "/bulk": actions.confirm_bulk,
        "/schedules": pages.schedules,
        "/backfill": actions.confirm_backfill,
        "/workers": pages.workers,
        "/limits": pages.limits,
    }
    writes = {
        "/execution": actions.on_execution,
        "/bulk": actions.advance_bulk,
        "/schedules": actions.on_schedule,
    }
    return Starlette(
        routes=[
            *(Route(path, door.guard(each)) for path, each in reads.items()),
            *(Route(path, door.guard(each), methods=["POST"]) for path, each in writes.items()),
            Route("/login", door.guard(door.login, public=True), methods=["POST"]),
            Route("/logout", door.guard(door.logout, public=True), methods=["POST"]),
            *(Route(f"/{name}", door.guard(_asset(name), public=True)) for name in _ASSETS),
        ]
    )


def _asset(name: str) -> Endpoint:
    content = (files(__package__) / "static" / name).read_bytes()

    async def asset(request: Request) -> Response:
        return Response(content, media_type=_ASSETS[name])

    return asset


class _Door:
    def __init__(self, access: Access, *, read_only: bool) -> None:
        self._access = access
        self._read_only = read_only

    def guard(self, endpoint: Endpoint, *, public: bool = False) -> Endpoint:
        async def guarded(request: Request) -> Response:
            response = await self._answer(request, endpoint, public)
            response.headers.update(_HEADERS)
            return response

        return guarded

    async def _answer(self, request: Request, endpoint: Endpoint, public: bool) -> Response:
        if (refusal := self._access.refusal(request)) is not None:
            return PlainTextResponse(refusal, 403)
        admitted, has_token = await self._access.admits(request), self._access.has_token
        request.state.signed_in = admitted and has_token
        request.state.read_only = self._read_only
        if not (admitted or has_token):
            return PlainTextResponse("You aren't allowed to use this page.", 403)
        if request.method == "GET" and has_token and "token" in request.query_params:
            # The link that `ui` prints. Leading away from it keeps the token out of sight.
            return self._sign_in(request, request.query_params["token"], "")
        if not (public or admitted):
            query = request.scope["query_string"].decode("latin-1")
            asked_for = request.scope["path"].rpartition("/")[2] + (query and f"?{query}")
            return render(request, "login.html", code=401, wrong=False, next=asked_for)
        if self._read_only and not public and request.method == "POST":
            problem = "This page is read-only, so nothing was done."
            return render(request, "error.html", problem=problem, code=403)
        try:
            return await endpoint(request)
        except (DurableError, ValueError) as error:
            return render(request, "error.html", problem=error)

    async def login(self, request: Request) -> Response:
        form = await read_form(request, _LOGIN_BYTES)
        return self._sign_in(request, form.get("token", ""), request.query_params.get("next", ""))

    def _sign_in(self, request: Request, token: str, asked_for: str) -> Response:
        if not self._access.is_token(token):
            return render(request, "login.html", code=401, wrong=True, next=asked_for)
        page = asked_for if _OWN_PAGE.fullmatch(asked_for) else ""
        response = RedirectResponse(url(request, page), 303)
        set_session(request, response, self._access.session)
        return response

    async def logout(self, request: Request) -> Response:
        response = RedirectResponse(url(request), 303)
        set_session(request, response, None)
        return response
