"""One page of executions, newest first."""

from typing import NamedTuple

from .._commit.batcher import Batcher
from .._inspect.views import ExecutionInfo, execution_info
from .._records.execution import Status
from .._stores.interface import Reader
from .._transitions.basics import existing


class Page(NamedTuple):
    """Some executions, and whether more follow the last."""

    executions: list[ExecutionInfo]
    more: bool


async def page(
    batcher: Batcher, *, size: int, status: Status | None, function: str, prefix: str, after: str
) -> Page:
    """The executions that follow id ``after``. Given a prefix they come in order of id."""

    def read(reader: Reader) -> Page:
        found = reader.executions(
            limit=size + 1,
            status=status,
            function=function or None,
            prefix=prefix,
            after=(after, existing(reader, after).serial) if after else None,
            newest_first=not prefix,
        )
        return Page([execution_info(each) for each in found[:size]], len(found) > size)

    return await batcher.read(read)
