"""One request to the page: reading what it asks for, and answering with a template."""

import hashlib
import inspect
import json
import secrets
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any
from urllib.parse import parse_qsl, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from .._api.engine import Engine, inspector_of
from .._checks import check_name
from .._errors import Conflict, LimitExceeded, NotFound, StoreError
from .._inspect.history import WantedCalls, moment
from .._operator import text
from .._operator.reasons import is_running, row_reason, schedule_trouble
from .._operator.typed import write_tag
from .._transitions.find import Filter

_NAMES = ("status", "prefix", "function", "version", "error", "target", "reason")
_TIMES = ("since", "until", "finished_since", "finished_until")
_FLAGS = ("roots", "retrying", "finished")
_MOST_DIGITS = 18
SMALL_FORM_BYTES = 4096
_STATUS_OF = {NotFound: 404, Conflict: 409, LimitExceeded: 413, StoreError: 503}
_ACKNOWLEDGEMENT = ("did", "name", "when", "asked")


def _element_id(*parts: object) -> str:
    """An id for an element about users' text, by which an update finds the element again."""
    return "e" + hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def _terms_of(wanted: Filter) -> dict[str, Any]:
    """The names and flags of a filter, as the terms of a search."""
    names = {name: getattr(wanted, name) for name in _NAMES}
    return names | {"retrying": wanted.retrying and "on"}


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= dict(inspect.getmembers(text, inspect.isfunction)) | {
    "json": lambda value, indent=None: json.dumps(value, indent=indent, ensure_ascii=False),
    "moment": moment,
    "number": "{:,}".format,
    "skeleton": lambda all: {
        each.name: each.expectation.example() for each in all if each.required
    },
    "lines": lambda block: "\n".join(map(text.printable, block.splitlines())),
}
_templates.tests["clipped"] = text.is_clipped
_templates.globals |= {
    "element_id": _element_id,
    "is_running": is_running,
    "new_key": secrets.token_hex,
    "row_reason": row_reason,
    "schedule_trouble": schedule_trouble,
    "terms_of": _terms_of,
    "write_tag": write_tag,
}


class Visit:
    """A request for the page at ``path``. A bad link or form raises `ValueError`."""

    def __init__(self, engine: Engine, request: Request, path: str, read_only: bool) -> None:
        self.engine = engine
        self.inspector = inspector_of(engine)
        self.request = request
        self.query = request.query_params
        self.path = path
        self.read_only = read_only
        self.signed_in = False

    def text(self, name: str) -> str:
        """A field of the query, or nothing."""
        return self.query.get(name, "")

    def number(self, name: str) -> int:
        """A whole number in the query, or 0."""
        digits = self.text(name) or "0"
        if not (digits.isascii() and digits.isdigit() and len(digits) <= _MOST_DIGITS):
            raise ValueError(f"this link is broken: its {name!r} must be a whole number")
        return int(digits)

    @property
    def id(self) -> str:
        """The execution that it is about."""
        return check_name(self.text("id"), "an execution's id")

    @property
    def after(self) -> str:
        """The id or name that a list goes on from, or nothing."""
        return self.text("after") and check_name(self.text("after"), "this link's 'after'")

    @property
    def calls(self) -> WantedCalls:
        """Which of an execution's calls it is about."""
        before = self.number("before") or None
        return WantedCalls(before=before, only_failed=bool(self.text("failed")), bounded=True)

    @property
    def search(self) -> dict[str, Any]:
        """The search form's fields, as they go back into it and into links."""
        return {
            **{name: self.text(name).strip() for name in _NAMES + _TIMES},
            **{name: self.text(name) and "on" for name in _FLAGS},
            # A space may be all that tells one customer's tag from another's, so it stays.
            "tag": list(dict.fromkeys(filter(str.strip, self.query.getlist("tag")))),
        }

    async def form(self, limit: int = SMALL_FORM_BYTES) -> dict[str, str]:
        """The fields of its form, of at most ``limit`` bytes."""
        body = bytearray()
        async with aclosing(self.request.stream()) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) > limit:
                    raise LimitExceeded(f"the form is over {limit:,} bytes; send less")
        try:
            return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=10))
        except ValueError:
            raise ValueError("the form isn't URL-encoded UTF-8, with ten fields at most") from None

    def url(self, path: str = "", /, **query: object) -> str:
        """A link to one of the pages, which all lie in one directory. Empty values are left out."""
        # Ids go in the query, because in a path browsers would rewrite such as "a/../b".
        encoded = urlencode({name: value for name, value in query.items() if value}, doseq=True)
        # Unless it is mounted, a relative link keeps whatever prefix a proxy has taken off.
        return f"{self.request.scope.get('root_path') or '.'}/{path}{'?' * bool(encoded)}{encoded}"

    def acknowledge(self, did: str, name: str, **query: str) -> Response:
        """Lead back to the page, which then says what was done."""
        when = f"{self.inspector.now():%H:%M:%S}"
        return RedirectResponse(self.url(self.path, **query, did=did, name=name, when=when), 303)

    def render(
        self,
        template: str,
        problem: Exception | str | None = None,
        *,
        query: Mapping[str, object] = {},
        code: int = 200,
        **values: Any,
    ) -> Response:
        """A page, whose own address has ``query``, with a problem to report or none."""
        if isinstance(problem, Exception):
            code = next((it for kind, it in _STATUS_OF.items() if isinstance(problem, kind)), 400)
        page = _templates.get_template(f"{template}.html").render(
            url=self.url,
            here=lambda **changes: self.url(self.path, **{**query, **changes}),
            query=query,
            path=self.path,
            done={name: self.text(name) for name in _ACKNOWLEDGEMENT if "did" in self.query},
            problem=str(problem or ""),
            now=self.inspector.now(),
            signed_in=self.signed_in,
            read_only=self.read_only,
            **values,
        )
        return HTMLResponse(page, code)
