"""Finding executions a page at a time, with what is needed to say how each stands."""

from collections import Counter
from datetime import datetime
from typing import NamedTuple

import attrs
import msgspec

from .._errors import DurableError
from .._records.execution import FINAL, Execution, Status
from .._records.journal import Kind
from .._stores.interface import Reader
from .._transitions import queries
from .._transitions.basics import existing
from .._transitions.find import Filter, count, find
from .._values import ErrorSummary
from .history import HistoryEntry, error_of, history_entry, moment
from .inputs import has_arrived
from .views import ExecutionInfo, execution_info
from .workers import Workers

__all__ = ["Filter"]

# A search is counted exactly up to the first of these, and past it each status up to the second.
_COUNTED = 1000
_COUNTED_BY_STATUS = 100
# Work that nobody serves soon becomes the oldest in the queue, so it is looked for only there.
_OLDEST_EXAMINED = 200
# A row tells of the most telling of the first few open calls. These kinds tell less, in order.
_CALLS_EXAMINED = 4
_VAGUE = {Kind.REQUEST: 1, Kind.DEADLINE: 2, Kind.SERVE: 3, Kind.HANDLER: 3, Kind.WORKFLOW: 3}


@attrs.frozen
class Row:
    """An execution in a list."""

    execution: Execution
    # The open call that says most about it, and whether its input is there already.
    call: HistoryEntry | None = None
    answered: bool = False
    error: ErrorSummary | None = None

    @property
    def info(self) -> ExecutionInfo:
        """What users are told of it."""
        return execution_info(self.execution)


class Page(NamedTuple):
    """Some executions, and whether more follow the last."""

    rows: list[Row]
    more: bool
    now: datetime


class Count(NamedTuple):
    """A number that is exact, or else the point at which counting stopped."""

    number: int
    exact: bool = True

    def __str__(self) -> str:
        return f"{self.number:,}{'' if self.exact else '+'}"


def page(
    reader: Reader, wanted: Filter, size: int, after: str, *, oldest_first: bool, explain: bool
) -> Page:
    """The executions that follow id ``after``. Given a prefix, they come in order of id.

    Without ``explain`` a row has only its record, and no journal is read.
    """
    found = find(
        reader,
        wanted,
        limit=size + 1,
        after=(after, existing(reader, after).serial) if after else None,
        newest_first=not (wanted.prefix or oldest_first),
    )
    return _page_of(reader, found, size, explain=explain)


def unserved(reader: Reader, workers: Workers, size: int) -> Page:
    """The oldest executions that are ready to run, but that no live worker would take."""
    queued, running = (
        find(reader, Filter(status=status), limit=_OLDEST_EXAMINED)
        for status in (Status.QUEUED, Status.RUNNING)
    )
    ready = [*queued, *filter(workers.have_lost, running)]
    return _page_of(reader, [each for each in ready if not workers.serve(each)], size)


def _page_of(reader: Reader, found: list[Execution], size: int, *, explain: bool = True) -> Page:
    rows = [_row(reader, each) if explain else Row(each) for each in found[:size]]
    return Page(rows, len(found) > size, moment(reader.now))


def _row(reader: Reader, execution: Execution) -> Row:
    try:
        if execution.status is Status.REJECTED:
            return Row(execution, error=error_of(queries.outcome(reader, execution)))
        if execution.status in FINAL or not execution.calls.count:
            return Row(execution)
        calls = queries.open_calls(reader, execution, limit=_CALLS_EXAMINED, arguments=False)
        call, retried = min(calls, key=lambda each: _VAGUE.get(each[0].kind, 0))
        is_input = call.kind in (Kind.PROMISE, Kind.RECEIVE)
        answered = is_input and has_arrived(reader, execution, call.kind, call.name)
        return Row(execution, history_entry(call, retried), answered)
    except (DurableError, msgspec.DecodeError) as error:
        # One damaged journal must not take the whole list with it.
        return Row(execution, error=ErrorSummary("StoreError", str(error), ""))


def counts(reader: Reader, wanted: Filter) -> dict[Status, Count]:
    """How many executions of each status meet a filter's other conditions, at a bounded cost."""
    wanted = attrs.evolve(wanted, status=None)
    if wanted == Filter():
        totals = reader.counts()
        return {status: Count(totals.get(status, 0)) for status in Status}
    seen = Counter(each.status for each in find(reader, wanted, limit=_COUNTED + 1))
    if seen.total() <= _COUNTED:
        return {status: Count(seen[status]) for status in Status}
    return {
        status: Count(seen[status], exact=False)
        if seen[status] > _COUNTED_BY_STATUS
        else count_up_to(reader, attrs.evolve(wanted, status=status), _COUNTED_BY_STATUS)
        for status in Status
    }


def count_up_to(reader: Reader, wanted: Filter, most: int) -> Count:
    """How many executions match."""
    number = count(reader, wanted, most + 1)
    return Count(min(number, most), exact=number <= most)
