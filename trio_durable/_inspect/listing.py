"""A store at a glance: executions a page at a time, those in trouble in groups, and the workers.

Everything here stops at a stated point, so that its cost doesn't follow the size of the store.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

import attrs
import msgspec

from .._errors import DurableError
from .._records import indexes
from .._records.execution import ANY_VERSION, FINAL, Execution, Route, Status
from .._records.items import WorkerProfile
from .._records.journal import Kind
from .._stores.interface import Reader
from .._transitions import queries
from .._transitions.basics import groups_under
from .._transitions.find import Filter, count, find
from .._transitions.workers import deaths, profiles
from .._values import ErrorSummary
from .history import HistoryEntry, error_of, moment, open_call
from .views import has_arrived

# A search is counted up to this. Of the blocked, the retrying and the queued, the oldest so many
# are put into groups: work that nobody serves soon becomes the oldest in the queue.
EXAMINED = 250
# So many are quick to count where that takes no records, or to search.
_FEW = 1000
_GROUPS = 50
_MOST_RUNNING = 5000
# A row tells of the most telling of the first few open calls. These kinds tell less, in order.
_CALLS_EXAMINED = 4
_VAGUE = {Kind.REQUEST: 1, Kind.DEADLINE: 2, Kind.SERVE: 3, Kind.HANDLER: 3, Kind.WORKFLOW: 3}
# A reason says first what kind of thing is wrong, and then which call.
_END_OF_CLAUSE = re.compile("[:;(]")


class Workers(NamedTuple):
    """The workers that are alive. One that has only just started has a name but no profile."""

    names: frozenset[str]
    profiles: list[WorkerProfile]

    def serve(self, wanted: Route) -> bool:
        """Whether any of them could claim an execution on this route."""
        return any(
            route[:2] == wanted[:2] and wanted.version in (route.version, ANY_VERSION)
            for profile in self.profiles
            for route in profile.routes
        )

    def have_lost(self, execution: Execution) -> bool:
        """Whether an execution's owner has died, and nobody has taken it over yet."""
        return execution.status is Status.RUNNING and execution.owner not in self.names


class Listed(NamedTuple):
    """An execution in a list."""

    execution: Execution
    # The open call that says most about it, and whether its input is there already.
    call: HistoryEntry | None = None
    answered: bool = False
    error: ErrorSummary | None = None


class Count(NamedTuple):
    """A number that is exact, or else the point at which counting stopped."""

    number: int
    exact: bool = True

    def __str__(self) -> str:
        return f"{self.number:,}" if self.exact else f"{self.number:,}+" if self.number else "?"

    @staticmethod
    def sum(parts: Collection["Count"], whole: bool = True) -> "Count":
        """Their total, which is exact if they all are and there are no others."""
        return Count(sum(it.number for it in parts), whole and all(it.exact for it in parts))


class Cause(NamedTuple):
    """Executions in the same trouble: the search that finds them, and the latest of them."""

    wanted: Filter
    size: Count
    example: Listed
    # When the first of them ended, or last changed.
    since: datetime


class Groups(NamedTuple):
    """The largest groups of one kind of trouble, and whether every execution was looked at."""

    groups: list[Cause]
    whole: bool

    @property
    def size(self) -> Count:
        """How many executions they hold."""
        return Count.sum([each.size for each in self.groups], self.whole)


def row_of(reader: Reader, execution: Execution) -> Listed:
    """An execution, with its error or with what it waits for."""
    try:
        if execution.status is Status.REJECTED:
            return Listed(execution, error=error_of(queries.outcome(reader, execution)))
        if execution.status in FINAL or not execution.calls.count:
            return Listed(execution)
        calls = queries.open_calls(reader, execution, limit=_CALLS_EXAMINED, arguments=False)
        call, retried = min(calls, key=lambda each: _VAGUE.get(each[0].kind, 0))
        is_input = call.kind in (Kind.PROMISE, Kind.RECEIVE)
        answered = is_input and has_arrived(reader, execution, call.kind, call.name)
        return Listed(execution, open_call(call, retried).entry(), answered)
    except (DurableError, msgspec.DecodeError) as error:
        # One damaged journal must not take the whole list with it.
        return Listed(execution, error=ErrorSummary("StoreError", str(error), ""))


def counts(reader: Reader, wanted: Filter) -> dict[Status, Count]:
    """How many executions of each status meet a filter's other conditions, at a bounded cost."""
    others, totals = attrs.evolve(wanted, status=None), Counter(reader.counts())
    if others == Filter():
        return {status: Count(totals[status]) for status in Status}
    seen = Counter(it.status for it in find(reader, others, None, EXAMINED + 1, newest_first=True))

    def count_of(status: Status) -> Count:
        if seen.total() <= EXAMINED or seen[status] >= EXAMINED:
            return Count(min(seen[status], EXAMINED), exact=seen.total() <= EXAMINED)
        if totals[status] <= _FEW:
            few = find(reader, Filter(status=status), limit=_FEW) if totals[status] else []
            return Count(sum(map(others.matches, few)))
        # Two long lists with little in common are slow to join, so only the chosen status risks it.
        if status is wanted.status:
            return count_up_to(reader, wanted, EXAMINED)
        return Count(seen[status], exact=False)

    return {status: count_of(status) for status in Status}


def count_up_to(reader: Reader, wanted: Filter, most: int) -> Count:
    """How many executions match."""
    number = count(reader, wanted, most + 1)
    return Count(min(number, most), exact=number <= most)


def failures(reader: Reader, wanted: Filter, most: int) -> list[tuple[Filter, Count, Execution]]:
    """The rejected executions that match, by function and error: each group, and its latest."""
    wanted = attrs.evolve(wanted, status=Status.REJECTED, finished_since=wanted.finished_since or 0)
    found = []
    for prefix in groups_under(reader, indexes.FAILURES, -indexes.ENDING_BYTES):
        if (member := _member_of(reader, prefix)) is None:
            continue
        function, error = member.function, member.error or ""
        if wanted.covers(function) and wanted.error in (None, error):
            group = attrs.evolve(wanted, function=function, aliases=(), error=error)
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


def _rejected(reader: Reader, since: float) -> Groups:
    """Those that were rejected since a time, by function and error."""
    found = failures(reader, Filter(finished_since=since), _FEW)
    groups = [
        Cause(it, size, row_of(reader, latest), moment(find(reader, it, limit=1)[0].updated_at))
        for it, size, latest in found[:_GROUPS]
    ]
    return Groups(groups, len(found) <= _GROUPS)


def trouble(reader: Reader, workers: Workers, seconds: float | None) -> dict[str, Groups]:
    """What was rejected in the last seconds or ever, and what is blocked, retrying or unserved."""

    def oldest(wanted: Filter) -> list[Execution]:
        return find(reader, wanted, limit=EXAMINED)

    def reason(it: Execution) -> str | None:
        return _END_OF_CLAUSE.split(it.blocked_reason or "", 1)[0][:100].strip() or None

    def version(it: Execution) -> int | None:
        # After a deploy, work for the new version shares the queue with what is left behind.
        return it.version if workers.serve(it.route._replace(version=ANY_VERSION)) else None

    queued, running = (oldest(Filter(status=each)) for each in (Status.QUEUED, Status.RUNNING))
    ready = [*queued, *filter(workers.have_lost, running)]
    served = {route: workers.serve(route) for route in {each.route for each in ready}}
    unserved = [each for each in ready if not served[each.route]]
    blocked = oldest(Filter(status=Status.BLOCKED))
    status, target = attrgetter("status"), attrgetter("target")
    return {
        "rejected": _rejected(reader, reader.now - seconds if seconds else 0),
        "blocked": _grouped(reader, blocked, status=status, reason=reason),
        "retrying": _grouped(reader, oldest(Filter(retrying=True)), retrying=lambda it: True),
        "unserved": _grouped(
            reader, unserved, len(queued) < EXAMINED, status=status, target=target, version=version
        ),
    }


def _grouped(
    reader: Reader, found: list[Execution], whole: bool = True, **by: Callable[[Execution], Any]
) -> Groups:
    """By function, and by the other fields of a `Filter` for which ``by`` gives the values."""
    members: defaultdict[tuple[Any, ...], list[Execution]] = defaultdict(list)
    for it in found:
        members[it.function or None, *(value_of(it) for value_of in by.values())].append(it)
    whole = whole and len(found) < EXAMINED
    groups = [
        Cause(
            Filter(**dict(zip(["function", *by], values, strict=True))),
            Count(len(alike), whole),
            row_of(reader, max(alike, key=lambda it: it.updated_at)),
            moment(min(it.updated_at for it in alike)),
        )
        for values, alike in sorted(members.items(), key=lambda it: -len(it[1]))[:_GROUPS]
    ]
    return Groups(groups, whole and len(members) <= _GROUPS)


class Standing(NamedTuple):
    """A worker, and how many executions it holds, those that linger included."""

    profile: WorkerProfile
    alive: bool
    holds: Count = Count(0)
    # When another worker found it dead, if one has.
    found_dead_at: float | None = None


def dead(reader: Reader, workers: Workers) -> list[Standing]:
    """Those that ended without saying so, latest first. What they hold isn't counted."""
    found = [Standing(each, False) for each in profiles(reader)]
    found += [Standing(each.profile, False, found_dead_at=each.at) for each in deaths(reader)]
    # One whose lease had lapsed may have come back.
    gone = {each.profile.name: each for each in found if each.profile.name not in workers.names}
    return sorted(gone.values(), key=lambda each: -(each.found_dead_at or reader.now))


def roster(reader: Reader, workers: Workers) -> list[Standing]:
    """Every worker that is alive, and then those that died in the last day."""
    running = reader.executions(limit=_MOST_RUNNING, status=Status.RUNNING)
    holds, exact = Counter(each.owner for each in running), len(running) < _MOST_RUNNING
    alive = sorted(workers.profiles, key=lambda each: (each.host, each.started_at))
    everyone = [*(Standing(each, True) for each in alive), *dead(reader, workers)]
    return [each._replace(holds=Count(holds[each.profile.name], exact)) for each in everyone]
