"""The page's routes."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, urlencode

import jinja2
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from .._api.engine import Engine, check_status
from .._checks import check_name
from .._errors import Conflict, DurableError, LimitExceeded, NotFound, StoreError
from .._inspect.inspector import Inspector
from .._inspect.listing import Filter
from .._operator import text
from .._operator.json_input import MAX_JSON_BYTES, read_json
from .._operator.reasons import reasons
from .._records.execution import FINAL, Status
from .access import COOKIE, Access
from .timeline import timeline

Endpoint = Callable[[Request], Awaitable[Response]]

_PAGE = 50
_LOGIN_BYTES = 4096
_STATUS_OF = {NotFound: 404, Conflict: 409, LimitExceeded: 413, StoreError: 503}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_ASSETS = {"page.css": "text/css", "page.js": "text/javascript"}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    name: getattr(text, name)
    for name in (
        "brief",
        "brief_arguments",
        "brief_error",
        "printable",
        "relative",
        "span",
        "stamp",
    )
}


def create_app(engine: Engine, *, token: str | None = None, hosts: Iterable[str] = ()) -> Starlette:
    """The page, to serve or mount in the trio run that opened the engine.

    With neither option it answers only its own machine, under a loopback name.

    :param token: What visitors must give, in a form or as a bearer token.
    :param hosts: Further names that browsers reach it by. With these and no token, your own
        application must decide who gets in.
    """
    site = _Site(engine, Access(token, hosts))
    routes = [
        Route("/", site.guard(site.index)),
        Route("/execution", site.guard(site.execution)),
        Route("/execution", site.guard(site.act), methods=["POST"]),
        Route("/login", site.guard(site.login, public=True), methods=["POST"]),
        *(Route(f"/{name}", site.guard(_asset(name), public=True)) for name in _ASSETS),
    ]
    return Starlette(routes=routes)


def _asset(name: str) -> Endpoint:
    content = (files(__package__) / "static" / name).read_bytes()

    async def asset(request: Request) -> Response:
        return Response(content, media_type=_ASSETS[name])

    return asset


def _url(request: Request, path: str, **query: object) -> str:
    # Ids go in the query, because in a path browsers would rewrite such as "a/../b".
    encoded = urlencode({name: value for name, value in query.items() if value})
    return f"{request.scope.get('root_path', '')}/{path}{'?' * bool(encoded)}{encoded}"


def _render(request: Request, template: str, code: int = 200, /, **values: Any) -> Response:
    def url(path: str = "", **query: object) -> str:
        return _url(request, path, **query)

    return HTMLResponse(_templates.get_template(template).render(url=url, **values), code)


async def _form(request: Request, limit: int) -> dict[str, str]:
    body = bytearray()
    async with aclosing(request.stream()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > limit:
                raise LimitExceeded(f"the form is over {limit:,} bytes; send less")
    return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=10))


def _status_of(error: Exception) -> int:
    return next((code for kind, code in _STATUS_OF.items() if isinstance(error, kind)), 400)


class _Site:
    def __init__(self, engine: Engine, access: Access) -> None:
        self._engine = engine
        self._inspector = Inspector(engine._batcher)
        self._access = access

    def guard(self, endpoint: Endpoint, *, public: bool = False) -> Endpoint:
        async def guarded(request: Request) -> Response:
            response: Response
            if (refusal := self._access.refusal(request)) is not None:
                response = PlainTextResponse(refusal, 403)
            elif not (public or self._access.admits(request)):
                response = _render(request, "login.html", 401, wrong=False)
            else:
                try:
                    response = await endpoint(request)
                except (DurableError, ValueError) as error:
                    response = _render(request, "error.html", _status_of(error), problem=str(error))
            response.headers.update(_HEADERS)
            return response

        return guarded

    async def login(self, request: Request) -> Response:
        if not self._access.is_token((await _form(request, _LOGIN_BYTES)).get("token", "")):
            return _render(request, "login.html", 401, wrong=True)
        response = RedirectResponse(home := _url(request, ""), 303)
        secure = request.url.scheme == "https"
        response.set_cookie(COOKIE, self._access.session, path=home, secure=secure, httponly=True)
        return response

    async def index(self, request: Request) -> Response:
        inspector, query = self._inspector, request.query_params
        status = check_status(query["status"]) if query.get("status") else None
        typed = {name: query.get(name, "").strip() for name in ("prefix", "function")}
        typed["after"] = query.get("after", "")
        filters = {name: value and check_name(value, name) for name, value in typed.items()}
        counts = await inspector.counts()
        wanted = Filter(
            status=status, function=filters["function"] or None, prefix=filters["prefix"]
        )
        return _render(
            request,
            "index.html",
            counts={each: counts.get(each, 0) for each in Status},
            page=await inspector.page(wanted, size=_PAGE, after=filters["after"]),
            now=inspector.now(),
            status=status,
            **filters,
        )

    async def execution(
        self, request: Request, problem: Exception | None = None, form: dict[str, str] | None = None
    ) -> Response:
        query = request.query_params
        id = check_name(query.get("id", ""), "an execution's id")
        before = max(1, int(query["before"])) if "before" in query else None
        seen = await self._inspector.overview(id, before=before)
        inputs = [
            (call.kind, call.function)
            for call in seen.description.waiting_for
            if call.kind in ("promise", "receive")
        ]
        return _render(
            request,
            "execution.html",
            200 if problem is None else _status_of(problem),
            seen=seen,
            reasons=reasons(seen),
            it=seen.description,
            finished=seen.description.status in FINAL,
            timeline=timeline(seen),
            before=before,
            inputs=list(dict.fromkeys(inputs)),
            problem=problem and str(problem),
            form=form or {},
        )

    async def act(self, request: Request) -> Response:
        engine, query = self._engine, request.query_params
        id, action, name = query.get("id", ""), query.get("action"), query.get("name", "")
        form = await _form(request, MAX_JSON_BYTES)
        try:
            if action in ("resolve", "send"):
                await getattr(engine, action)(
                    id, name, read_json(form.get("value", ""), "the value")
                )
            elif action in ("cancel", "resume"):
                await getattr(engine, action)(id)
            else:
                raise ValueError("the action must be resolve, send, cancel or resume")
        except (DurableError, ValueError) as error:
            return await self.execution(request, error, {**form, "name": name})
        return RedirectResponse(_url(request, "execution", id=id), 303)
