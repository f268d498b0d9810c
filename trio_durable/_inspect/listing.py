"""Executions a page at a time, with what is needed to say how each stands, and in groups.

Everything here stops at a stated point, so that its cost doesn't follow the size of the store.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import NamedTuple

import attrs
import msgspec

from .._errors import DurableError
from .._records import indexes
from .._records.execution import FINAL, Execution, Status
from .._records.journal import Kind
from .._stores.interface import Reader
from .._transitions import queries
from .._transitions.find import Filter, Place, count, find, lists_under
from .._values import ErrorSummary
from .history import HistoryEntry, error_of, moment, open_call
from .overview import has_arrived
from .views import ExecutionInfo, execution_info
from .workers import Workers

__all__ = ["Filter"]

# A search is counted exactly up to the first of these, and past it each status up to the second.
_COUNTED = 1000
_COUNTED_BY_STATUS = 100
# Of the blocked, the retrying and the queued, the oldest so many are put into groups. Work that
# nobody serves soon becomes the oldest in the queue.
GROUPED = 1000
_GROUPS = 50
# A row tells of the most telling of the first few open calls. These kinds tell less, in order.
_CALLS_EXAMINED = 4
_VAGUE = {Kind.REQUEST: 1, Kind.DEADLINE: 2, Kind.SERVE: 3, Kind.HANDLER: 3, Kind.WORKFLOW: 3}
# A reason says first what kind of thing is wrong, and then which call.
_FIRST_CLAUSE = re.compile(r"[^:;(]{0,100}")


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


class Group(NamedTuple):
    """Executions in the same trouble: the search that finds them, and the latest of them."""

    wanted: Filter
    size: Count
    example: Row
    # When the first of them ended, or last changed.
    since: datetime


class Groups(NamedTuple):
    """The largest groups of one kind of trouble, and whether every execution was looked at."""

    groups: list[Group]
    whole: bool

    @property
    def size(self) -> Count:
        """How many executions they hold."""
        exact = self.whole and all(each.size.exact for each in self.groups)
        return Count(sum(each.size.number for each in self.groups), exact)


def page(
    reader: Reader,
    wanted: Filter,
    size: int,
    after: Place | None = None,
    *,
    oldest_first: bool = False,
    explain: bool = True,
) -> Page:
    """The executions that follow a place. Those in order of id always come in ascending order.

    Without ``explain`` a row has only its record, and no journal is read.
    """
    newest_first = not (wanted.order == "id" or oldest_first)
    found = find(reader, wanted, after, size + 1, newest_first)
    rows = [row_of(reader, each) if explain else Row(each) for each in found[:size]]
    return Page(rows, len(found) > size, moment(reader.now))


def row_of(reader: Reader, execution: Execution) -> Row:
    """An execution, with its error or with what it waits for."""
    try:
        if execution.status is Status.REJECTED:
            return Row(execution, error=error_of(queries.outcome(reader, execution)))
        if execution.status in FINAL or not execution.calls.count:
            return Row(execution)
        calls = queries.open_calls(reader, execution, limit=_CALLS_EXAMINED, arguments=False)
        call, retried = min(calls, key=lambda each: _VAGUE.get(each[0].kind, 0))
        is_input = call.kind in (Kind.PROMISE, Kind.RECEIVE)
        answered = is_input and has_arrived(reader, execution, call.kind, call.name)
        return Row(execution, open_call(call, retried).entry(), answered)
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


def failures(reader: Reader, wanted: Filter, most: int) -> list[tuple[Filter, Count, Execution]]:
    """The rejected executions that match, by function and error: each group, and its latest."""
    wanted = attrs.evolve(wanted, status=Status.REJECTED)
    found = []
    for prefix in lists_under(reader, indexes.FAILURES, indexes.ENDING_BYTES):
        if (member := _member_of(reader, prefix)) is None:
            continue
        function, error = member.function, member.error or ""
        if wanted.function in (None, function) and wanted.error in (None, error):
            group = attrs.evolve(
                wanted, function=function, error=error, finished_since=wanted.finished_since or 0
            )
            for latest in find(reader, group, limit=1, newest_first=True):
                found.append((group, count_up_to(reader, group, most), latest))
    return sorted(found, key=lambda each: (-each[1].number, -each[2].updated_at))


def _member_of(reader: Reader, prefix: bytes) -> Execution | None:
    """Any that is in a list of failures, to learn what the list's digest stands for."""
    # The entries of a damaged record outlive its purge.
    for ending, id in reader.salvage(prefix, limit=_CALLS_EXAMINED):
        execution = reader.execution((id or b"").decode(errors="replace"))
        if execution is not None and indexes.ending_of(execution) == ending:
            return execution
    return None


def rejected(reader: Reader, since: float) -> Groups:
    """Those that were rejected since a time, by function and error."""
    found = failures(reader, Filter(finished_since=since), 10 * GROUPED)
    groups = [
        Group(it, size, row_of(reader, latest), moment(find(reader, it, limit=1)[0].updated_at))
        for it, size, latest in found[:_GROUPS]
    ]
    return Groups(groups, len(found) <= _GROUPS)


def blocked(reader: Reader) -> Groups:
    """Those that are blocked, by function and by how the reason begins."""

    def like(it: Execution) -> Filter:
        clause = _FIRST_CLAUSE.match(it.blocked_reason or "")
        reason = clause[0].strip() if clause else ""
        return Filter(status=it.status, function=it.function or None, reason=reason or None)

    found = find(reader, Filter(status=Status.BLOCKED), limit=GROUPED + 1)
    return _grouped(reader, found[:GROUPED], like, whole=len(found) <= GROUPED)


def retrying(reader: Reader) -> Groups:
    """Those that have a step between attempts, by function."""
    found = find(reader, Filter(retrying=True), limit=GROUPED + 1)
    return _grouped(
        reader,
        found[:GROUPED],
        lambda it: Filter(retrying=True, function=it.function),
        whole=len(found) <= GROUPED,
    )


def unserved(reader: Reader, workers: Workers) -> Groups:
    """Those that are ready to run, but that no live worker would take, by function and target."""
    queued, running = (
        find(reader, Filter(status=status), limit=GROUPED + 1)
        for status in (Status.QUEUED, Status.RUNNING)
    )
    ready = [*queued[:GROUPED], *filter(workers.have_lost, running[:GROUPED])]
    served = {route: workers.serve(route) for route in {each.route for each in ready}}
    return _grouped(
        reader,
        [each for each in ready if not served[each.route]],
        lambda it: Filter(status=it.status, function=it.function, target=it.target),
        whole=len(queued) <= GROUPED,
    )


def _grouped(
    reader: Reader,
    executions: Iterable[Execution],
    like: Callable[[Execution], Filter],
    *,
    whole: bool,
) -> Groups:
    members: defaultdict[object, list[Execution]] = defaultdict(list)
    for each in executions:
        wanted = like(each)
        members[wanted.status, wanted.function, wanted.target, wanted.reason].append(each)
    ranked = sorted(members.values(), key=len, reverse=True)
    groups = [
        Group(
            like(all[0]),
            Count(len(all), whole),
            row_of(reader, max(all, key=lambda each: each.updated_at)),
            moment(min(each.updated_at for each in all)),
        )
        for all in ranked[:_GROUPS]
    ]
    return Groups(groups, whole and len(ranked) <= _GROUPS)
