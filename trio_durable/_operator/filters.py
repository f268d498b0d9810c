"""Reading a search that a person typed."""

import re
from collections.abc import Iterable
from datetime import datetime

from .._api.engine import check_status
from .._checks import check_name
from .._inspect.listing import Filter
from .._records.tags import check_tags
from .durations import read_time

# In a name, a backslash keeps the "=" or backslash after it from meaning anything.
_TAG = re.compile(r"((?:\\[\\=]|[^=])++)=(.*)", re.DOTALL)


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
        if (match := _TAG.fullmatch(text)) is None:
            raise ValueError(f"write a tag as name=value, such as tenant=acme; got {text[:100]!r}")
        name, value = re.sub(r"\\([\\=])", r"\1", match[1]), match[2]
        if tags.setdefault(name, value) != value:
            raise ValueError(f"tag {name[:100]!r} is given two values, and an execution has one")
    return check_tags(tags)


def write_tag(name: str, value: str) -> str:
    """A tag as `read_tags` takes it."""
    return re.sub(r"[\\=]", r"\\\g<0>", name) + f"={value}"


def tag_line(tags: dict[str, str]) -> str:
    """Tags as they are typed."""
    return " ".join(write_tag(*each) for each in tags.items())
