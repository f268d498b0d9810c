"""Reading what a request asks for."""

from contextlib import aclosing
from datetime import datetime
from typing import Any
from urllib.parse import parse_qsl

from starlette.requests import Request

from .._checks import check_name
from .._errors import LimitExceeded
from .._inspect.window import Calls
from .._operator.typed import read_filter
from .._transitions.find import Filter, Place

_NAMES = ("status", "prefix", "function", "error", "target", "reason")
_TIMES = ("since", "until", "finished_since", "finished_until")
_FLAGS = ("roots", "retrying", "finished")
_MOST_DIGITS = 18


async def read_form(request: Request, limit: int) -> dict[str, str]:
    """The fields of a form of at most ``limit`` bytes."""
    body = bytearray()
    async with aclosing(request.stream()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > limit:
                raise LimitExceeded(f"the form is over {limit:,} bytes; send less")
    try:
        return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=10))
    except ValueError:
        raise ValueError("the form isn't URL-encoded UTF-8, with ten fields at most") from None


def number(request: Request, name: str) -> int | None:
    """A whole number in the query, if it is there."""
    if not (text := request.query_params.get(name, "")):
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS):
        raise ValueError(f"this link is broken: its {name!r} must be a whole number")
    return int(text)


def execution_id(request: Request) -> str:
    """The execution that a request is about."""
    return check_name(request.query_params.get("id", ""), "an execution's id")


def after_in(request: Request) -> str:
    """The id or name that a list goes on from, or nothing."""
    after = request.query_params.get("after", "")
    return after and check_name(after, "this link's 'after'")


def place_in(request: Request) -> Place | None:
    """Where a list goes on from. The link says all of it, as that execution may have gone."""
    after = after_in(request)
    try:
        return (after, bytes.fromhex(request.query_params.get("at", ""))) if after else None
    except ValueError:
        raise ValueError("this link is broken; go back to the search") from None


def wanted_calls(request: Request) -> Calls:
    """Which of an execution's calls a request is about."""
    before = number(request, "before")
    return Calls(
        before=None if before is None else max(before, 1),
        only_failed=bool(request.query_params.get("failed")),
        bounded=True,
    )


def search_terms(request: Request) -> dict[str, Any]:
    """The search form's fields, as they go back into it and into links."""
    query = request.query_params
    return {
        **{name: query.get(name, "").strip() for name in _NAMES + _TIMES},
        **{name: "on" if query.get(name) else "" for name in _FLAGS},
        # A space may be all that tells one customer's tag from another's, so tags aren't trimmed.
        "tag": list(dict.fromkeys(filter(str.strip, query.getlist("tag")))),
    }


def search_filter(terms: dict[str, Any], now: datetime) -> Filter:
    """What the terms of a search mean."""
    rest = {name: term for name, term in terms.items() if name != "tag"}
    return read_filter(now, tags=terms["tag"], **rest)


def terms_of(wanted: Filter) -> dict[str, Any]:
    """The names and flags of a filter, as the terms of a search."""
    names = {name: getattr(wanted, name) for name in _NAMES}
    return names | {"retrying": wanted.retrying and "on"}
