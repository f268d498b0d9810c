"""Templates, and the links in them."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from .._errors import Conflict, LimitExceeded, NotFound, StoreError
from .._inspect.history import moment
from .._operator import text
from .._operator.typed import write_tag
from .queries import terms_of

_STATUS_OF = {NotFound: 404, Conflict: 409, LimitExceeded: 413, StoreError: 503}
_ACKNOWLEDGEMENT = ("did", "name", "when", "asked")
_TEXT_FILTERS = (
    text.brief,
    text.brief_arguments,
    text.brief_error,
    text.clip,
    text.counted,
    text.is_clipped,
    text.printable,
    text.quoted,
    text.relative,
    text.size,
    text.span,
    text.stamp,
    text.standing,
)


def _element_id(*parts: object) -> str:
    """An id for an element about users' text, by which an update finds the element again."""
    return "e" + hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {each.__name__: each for each in _TEXT_FILTERS} | {
    "json": lambda value, indent=None: json.dumps(value, indent=indent, ensure_ascii=False),
    "moment": moment,
    "number": "{:,}".format,
    "skeleton": lambda all: {
        each.name: each.expectation.example() for each in all if each.required
    },
    "lines": lambda block: "\n".join(map(text.printable, block.splitlines())),
}
_templates.globals |= {
    "element_id": _element_id,
    "new_key": secrets.token_hex,
    "terms_of": terms_of,
    "write_tag": write_tag,
}


def url(request: Request, path: str = "", /, **query: object) -> str:
    """A link to one of the pages, which all lie in one directory. Empty values are left out."""
    # Ids go in the query, because in a path browsers would rewrite such as "a/../b".
    encoded = urlencode({name: value for name, value in query.items() if value}, doseq=True)
    # Unless it is mounted, a relative link keeps whatever prefix a proxy has taken off.
    return f"{request.scope.get('root_path') or '.'}/{path}{'?' * bool(encoded)}{encoded}"


def render(
    request: Request,
    template: str,
    *,
    path: str = "",
    query: Mapping[str, object] | None = None,
    problem: Exception | str | None = None,
    code: int = 200,
    **values: Any,
) -> Response:
    """A page, whose own address is ``path`` and ``query``, with a problem to report or none.

    After an action, the request's ``did`` and its companions choose the acknowledgement.
    """
    asked = request.query_params
    done = {name: asked.get(name, "") for name in _ACKNOWLEDGEMENT} if "did" in asked else {}

    def here(**changes: object) -> str:
        return url(request, path, **{**(query or {}), **changes})

    if isinstance(problem, Exception):
        code = next((code for kind, code in _STATUS_OF.items() if isinstance(problem, kind)), 400)
    page = _templates.get_template(template).render(
        url=lambda path="", **query: url(request, path, **query),
        here=here,
        path=path,
        done=done,
        problem=str(problem or ""),
        signed_in=request.state.signed_in,
        read_only=request.state.read_only,
        **values,
    )
    return HTMLResponse(page, code)
