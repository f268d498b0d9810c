"""Finding executions, a page at a time."""

from typing import NamedTuple

import attrs

from .._records.execution import Execution, Status
from .._stores.interface import Reader
from .._transitions.basics import existing
from .views import ExecutionInfo, execution_info


@attrs.frozen(kw_only=True)
class Filter:
    """Which executions are wanted. One must meet every condition that is given."""

    status: Status | None = None
    function: str | None = None
    prefix: str = ""


class Page(NamedTuple):
    """Some executions, and whether more follow the last."""

    executions: list[ExecutionInfo]
    more: bool


def find(
    reader: Reader,
    wanted: Filter,
    *,
    limit: int,
    after: tuple[str, bytes] | None = None,
    newest_first: bool = False,
) -> list[Execution]:
    """Up to ``limit`` matching records that follow the id and serial in ``after``."""
    return reader.executions(
        limit=limit,
        status=wanted.status,
        function=wanted.function,
        prefix=wanted.prefix,
        after=after,
        newest_first=newest_first,
    )


def page(reader: Reader, wanted: Filter, size: int, after: str) -> Page:
    """The executions that follow id ``after``: newest first or, given a prefix, by id."""
    found = find(
        reader,
        wanted,
        limit=size + 1,
        after=(after, existing(reader, after).serial) if after else None,
        newest_first=not wanted.prefix,
    )
    return Page([execution_info(each) for each in found[:size]], len(found) > size)
