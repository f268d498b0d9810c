"""Reading a search that a person typed."""

from collections.abc import Iterable
from datetime import datetime

from .._api.engine import check_status
from .._checks import check_name
from .._inspect.listing import Filter
from .._records.tags import check_tags
from .durations import read_time


def read_filter(
    now: datetime,
    *,
    status: str | None = None,
    function: str | None = None,
    prefix: str | None = None,
    tags: Iterable[str] = (),
    since: str | None = None,
    until: str | None = None,
    roots: bool = False,
    retrying: bool = False,
) -> Filter:
    """Empty text sets no condition. Each tag is written ``name=value``."""
    return Filter(
        status=check_status(status) if status else None,
        function=check_name(function, "a function's name") if function else None,
        prefix=check_name(prefix, "a prefix") if prefix else "",
        tags=read_tags(filter(None, tags)),
        since=read_time(since, now, "since").timestamp() if since else None,
        until=read_time(until, now, "until").timestamp() if until else None,
        roots=roots,
        retrying=retrying,
    )


def read_tags(texts: Iterable[str]) -> dict[str, str]:
    """Tags, each written ``name=value``."""
    tags: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise ValueError(f"write a tag as name=value, such as tenant=acme; got {text[:100]!r}")
        if tags.setdefault(name, value) != value:
            raise ValueError(f"tag {name[:100]!r} is given two values, and an execution has one")
    return check_tags(tags)
