"""A journal as people read it: one entry for each call, all of them or a screenful, and timed."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal, NamedTuple

import attrs

from .._records.execution import FINAL, Execution
from .._records.export import write_export
from .._records.journal import (
    Called,
    Completed,
    Entry,
    Failure,
    Finished,
    Kind,
    OutcomeKind,
    Retried,
    Settled,
)
from .._stores.interface import Reader
from .._transitions import queries
from .._values import ErrorSummary, describe_error, masked

CallState = Literal["pending", "resolved", "rejected", "cancelled", "timed out"]

_STATE_OF: dict[OutcomeKind, CallState] = {
    OutcomeKind.VALUE: "resolved",
    OutcomeKind.ERROR: "rejected",
    OutcomeKind.CANCELLED: "cancelled",
    OutcomeKind.TIMED_OUT: "timed out",
}
_LATEST = datetime(9999, 12, 31, tzinfo=UTC).timestamp()
_FAILED = (OutcomeKind.ERROR, OutcomeKind.TIMED_OUT)

# Two for each call, as a rule.
WINDOW_ENTRIES = 400
# How far the page looks beyond a window, so that its cost doesn't follow the history.
REACH_ENTRIES = 20_000
# Reading on through so many entries is cheaper than looking one up.
_NEAR = 128
_SLOWEST = 5
# Calls that only enclose others, or that take no time.
_UNTIMED = {Kind.WORKFLOW, Kind.HANDLER, Kind.SERVE, Kind.DEADLINE, Kind.VALUE, Kind.TAG}
_UNTIMED |= {Kind.STATE, Kind.PUBLISH, Kind.CLOSE, Kind.SEND, Kind.DETACH}
WORK = (Kind.STEP, Kind.RPC)


def moment(at: float) -> datetime:
    """A stored time in UTC. A sleep may end later than a datetime can."""
    return datetime.fromtimestamp(min(max(at, 0), _LATEST), UTC)


@attrs.frozen(kw_only=True)
class HistoryEntry:
    """One call of an execution. Values are plain data with secrets masked. Times are in UTC."""

    id: str
    """The call's id, as `Engine.fork` takes it. Those of its branch's calls begin with it."""
    function: str
    """The function's name or, for other kinds of call, the promise, topic, limit or method."""
    kind: str
    """``step``, ``workflow``, ``rpc``, ``detach``, ``sleep``, ``deadline``, ``promise``,
    ``receive``, ``send``, ``limit``, ``publish``, ``value``, ``tag``, ``state``, ``close``,
    ``ask``, ``serve``, ``request`` or ``handler``."""
    state: CallState
    """``pending``, ``resolved``, ``rejected``, ``cancelled`` or ``timed out``."""
    arguments: Any
    """By parameter name or, in a call by name, by position."""
    started_at: datetime
    """When the call was made."""
    ended_at: datetime | None = None
    """When its outcome was delivered."""
    due_at: datetime | None = None
    """While it is pending: when it next wakes, is retried or times out."""
    attempts: int = 1
    """How many it took or, while it is pending, the number of the current or next one. Those from
    before an `Engine.retry` count."""
    result: Any = None
    """Its value, if it is resolved."""
    error: ErrorSummary | None = None
    """Why it was rejected or, while it is pending, why the last attempt failed."""
    errors: tuple[ErrorSummary, ...] = ()
    """Why each failed attempt failed, oldest first, with those from before an `Engine.retry`.
    In `Description.waiting_for` it has only the last."""
    child_id: str | None = None
    """The execution that it started."""


def error_of(entry: Entry | None) -> ErrorSummary | None:
    """The error that an entry records, if it records one."""
    if isinstance(entry, Retried):
        return describe_error(entry.error)
    if not isinstance(entry, Settled | Finished):
        return None
    if entry.ending is OutcomeKind.TIMED_OUT and not entry.data:
        whose = "call" if isinstance(entry, Settled) else "execution"
        return ErrorSummary("TooSlowError", f"the {whose}'s deadline passed", "")
    return describe_error(entry.data) if entry.ending in _FAILED else None


class Stretch(NamedTuple):
    """A part of a call's time: an attempt, by how it ended, or the ``backoff`` after one."""

    start: float
    end: float
    state: CallState | Literal["backoff"]


@attrs.define
class RecordedCall:
    """All that some entries say of one call. No value is parsed until `entry` is asked for."""

    call: Called
    # Its failed attempts and then its outcome, as far as there are any.
    outcomes: list[Settled | Retried] = attrs.Factory(list)
    # For each retry in place that found it open: when the execution had ended, when it began
    # again, and what was taken out about this call.
    retries: list[tuple[float, float, list[Settled | Retried]]] = attrs.Factory(list)
    # The value as the code read it. Only then are the secrets in input from outside marked.
    completed: bytes | None = None
    # The position of the last entry about it that was read.
    last: int = 0

    @property
    def settled(self) -> Settled | None:
        """Its outcome."""
        return last if self.outcomes and isinstance(last := self.outcomes[-1], Settled) else None

    def entry(self, *, finished: bool = False) -> HistoryEntry:
        """As users see it. If its execution has finished while it was open, it was cut off."""
        call, settled = self.call, self.settled
        earlier = [error_of(each) for _, _, removed in self.retries for each in removed]
        errors = tuple(filter(None, [*earlier, *map(error_of, self.outcomes)]))
        before = len(earlier) - earlier.count(None)
        arguments, known = call.arguments, dict[str, Any](attempts=before + 1)
        if self.completed and call.kind is Kind.WORKFLOW:
            arguments = self.completed
        if settled is not None:
            is_own = self.completed and call.kind not in (Kind.WORKFLOW, Kind.VALUE, Kind.REQUEST)
            data = self.completed if self.completed and is_own else settled.data
            known = {
                "state": _STATE_OF[settled.ending],
                "ended_at": moment(settled.at),
                "attempts": before + settled.attempts,
                "result": masked(data) if settled.ending is OutcomeKind.VALUE else None,
                "error": errors[-1] if settled.ending is OutcomeKind.ERROR else None,
            }
        else:
            times = [call.deadline, call.wake_at]
            if self.outcomes and isinstance(failed := self.outcomes[-1], Retried):
                times.append(failed.retry_at)
                known = {"attempts": before + failed.attempt + 1, "error": errors[-1]}
            due = min((at for at in times if at is not None), default=None)
            known["state"] = "cancelled" if finished else "pending"
            known["due_at"] = None if finished or due is None else moment(due)
        return HistoryEntry(
            id=call.id,
            function=call.name,
            kind=call.kind.value,
            arguments=masked(arguments),
            started_at=moment(call.at),
            errors=errors,
            child_id=call.child,
            **known,
        )

    def stretches(self, until: float) -> list[Stretch]:
        """Its time up to ``until``, without the time for which its execution lay rejected."""
        found: list[Stretch] = []
        start = self.call.at
        for ended, resumed, removed in self.retries:
            found += _stretches(start, removed, ended, "cancelled")
            start = resumed
        return found + list(_stretches(start, self.outcomes, until, "pending"))


def _stretches(
    start: float, outcomes: list[Settled | Retried], until: float, if_open: CallState
) -> Iterator[Stretch]:
    for each in outcomes:
        if isinstance(each, Settled):
            # It may have been cut off before its next attempt was due.
            yield Stretch(min(start, each.at), each.at, _STATE_OF[each.ending])
            return
        yield Stretch(min(start, each.at), each.at, "rejected")
        last = outcomes[-1]
        start = max(each.at, min(each.retry_at, last.at if isinstance(last, Settled) else until))
        yield Stretch(each.at, start, "backoff")
    if start < until or not outcomes:
        yield Stretch(start, max(start, until), if_open)


def gather(
    entries: Iterable[tuple[int, Entry]], failures: Iterable[Failure] = ()
) -> dict[int, RecordedCall]:
    """The calls among some entries, by position."""
    calls: dict[int, RecordedCall] = {}
    completed: dict[str, bytes] = {}
    for position, entry in entries:
        if isinstance(entry, Called):
            calls[position] = RecordedCall(entry, last=position)
        elif isinstance(entry, Settled | Retried) and entry.called in calls:
            calls[entry.called].outcomes.append(entry)
            calls[entry.called].last = position
        elif isinstance(entry, Completed):
            completed.setdefault(entry.id, entry.data)
    for each in calls.values():
        each.completed = completed.get(each.call.id)
    add_retries(calls.values(), failures)
    return calls


def add_retries(calls: Iterable[RecordedCall], failures: Iterable[Failure]) -> None:
    """Fill in `RecordedCall.retries`. ``calls`` must allow more than one pass."""
    for failure in failures:
        removed: defaultdict[str, list[Settled | Retried]] = defaultdict(list)
        ended = failure.at
        for entry in failure.entries:
            if isinstance(entry, Settled | Retried):
                removed[entry.id].append(entry)
            elif isinstance(entry, Finished):
                ended = entry.at
        for each in calls:
            settled = each.settled
            was_open = each.call.at <= ended and (settled is None or settled.at > ended)
            if was_open or each.call.id in removed:
                each.retries.append((ended, failure.at, removed.get(each.call.id, [])))


def fold(
    entries: Iterable[tuple[int, Entry]], *, finished: bool, failures: Iterable[Failure] = ()
) -> list[HistoryEntry]:
    """The calls among some entries, as users see them."""
    return [each.entry(finished=finished) for each in gather(entries, failures).values()]


def open_call(call: Called, failed: Retried | None) -> RecordedCall:
    """A call as `queries.open_calls` gives it."""
    return RecordedCall(call, [] if failed is None else [failed])


class History(list[HistoryEntry]):
    """An execution's calls, in the order that they were made. `testing.replay` takes it."""

    def __init__(
        self, execution: Execution, journal: Sequence[Entry], failures: Iterable[Failure] = ()
    ) -> None:
        finished = execution.status in FINAL
        super().__init__(fold(enumerate(journal), finished=finished, failures=failures))
        self._execution = execution
        self._journal = journal

    def export(self) -> str:
        """The history as JSON, for `testing.replay`. It has every value, secrets included."""
        return write_export(self._execution, self._journal)


def records_of(history: History) -> tuple[Execution, Sequence[Entry]]:
    """The record and the journal that a history was made from, which users don't see."""
    return history._execution, history._journal  # noqa: SLF001


# A screenful of calls.


class Window(NamedTuple):
    """Some calls, and the ``before`` that gives the ones before them, if there may be any."""

    calls: list[HistoryEntry]
    earlier: int | None
    # The ``before`` that gives this window again, however the journal grows.
    end: int
    # These three are by call id.
    positions: dict[str, int]
    stretches: dict[str, list[Stretch]]
    # How many of a call's first attempts were out of reach.
    attempts_left_out: dict[str, int]
    # The ids of the calls that were still open where the reading stopped, short of the end.
    unfollowed: set[str]


def backwards(
    reader: Reader, execution: Execution, end: int, reach: int | None = None
) -> Iterator[tuple[int, Entry]]:
    """The entries within reach before ``end``, latest first. Calls' arguments may be partial."""
    start = max(0, end - (reach or REACH_ENTRIES))
    while end > start:
        first = max(start, end - WINDOW_ENTRIES)
        page = list(islice(queries.stored_entries(reader, execution, first), end - first))
        yield from reversed(page)
        end = first


@attrs.frozen(kw_only=True)
class WantedCalls:
    """Which of an execution's calls are wanted."""

    # Those from ``size`` journal entries before this position. None is the end, and all.
    before: int | None = None
    size: int | None = WINDOW_ENTRIES
    # In their place, the latest that were rejected, timed out or are being retried.
    only_failed: bool = False
    # Whether failures, outcomes and earlier attempts are sought only within `REACH_ENTRIES`.
    bounded: bool = False

    def read(self, reader: Reader, execution: Execution) -> Window:
        """The calls themselves, each with what became of it."""
        end = min(self.before or execution.position, execution.position)
        reach = REACH_ENTRIES if self.bounded else execution.position
        if self.only_failed:
            start, found = _failures(reader, execution, end, self.size, reach)
        else:
            start = 0 if self.size is None else max(0, end - self.size)
            found = dict(islice(queries.entries(reader, execution, start), end - start))
        chosen = {at for at, entry in found.items() if isinstance(entry, Called)}
        chosen |= {entry.called for entry in found.values() if isinstance(entry, Settled | Retried)}
        first = max(min(chosen, default=end), start - reach)
        found |= _entries_at(reader, execution, chosen - found.keys())
        unsettled, last = set(chosen), first
        following = islice(queries.stored_entries(reader, execution, first), end + reach - first)
        for position, entry in following:
            if isinstance(entry, Settled | Retried) and entry.called in chosen:
                found[last := position] = entry
                if isinstance(entry, Settled):
                    unsettled.discard(entry.called)
            elif isinstance(entry, Completed):
                found[position] = entry
            # The form of a value that has its secrets marked follows soon after the value.
            elif not unsettled and position > last + _NEAR:
                break
        calls = gather(sorted(found.items()), queries.failures(reader, execution))
        until = execution.finished_at or reader.now
        return Window(
            [each.entry(finished=execution.status in FINAL) for each in calls.values()],
            start if start > 1 else None,
            end,
            {each.call.id: each.last for each in calls.values()},
            {each.call.id: each.stretches(until) for each in calls.values()},
            {it.call.id: _attempts_before(it) for at, it in calls.items() if at < first},
            {calls[at].call.id for at in unsettled if end + reach < execution.position},
        )


def _failures(
    reader: Reader, execution: Execution, end: int, size: int | None, reach: int
) -> tuple[int, dict[int, Entry]]:
    """Where the search stopped, and the latest outcomes before ``end`` that are failures."""
    start, most = max(0, end - reach), size and size // 2
    earlier = backwards(reader, execution, end, reach)
    failed = ((at, it) for at, it in earlier if isinstance(it, Settled) and it.ending in _FAILED)
    found: dict[int, Entry] = dict(islice(failed, most))
    if len(found) == most:
        start = min(found)
    if execution.calls.retrying and end == execution.position:
        latest = _entries_at(reader, execution, set(execution.calls.positions))
        found |= {at: entry for at, entry in latest.items() if isinstance(entry, Retried)}
    return start, found


def _attempts_before(call: RecordedCall) -> int:
    numbers = (it.attempt if isinstance(it, Retried) else it.attempts for it in call.outcomes)
    return next(numbers, 1) - 1


def _entries_at(reader: Reader, execution: Execution, wanted: set[int]) -> dict[int, Entry]:
    found: dict[int, Entry] = {}
    entries: Iterator[tuple[int, Entry]] = iter(())
    last = -2 * _NEAR
    for position in sorted(wanted):
        if position - last > _NEAR:
            entries = queries.entries(reader, execution, position)
        found[position] = next(entry for at, entry in entries if at == position)
        last = position
    return found


class TreeRow(NamedTuple):
    """A call or, with none, a branch. ``depth`` is 0 for the workflow's own."""

    id: str
    depth: int
    call: HistoryEntry | None


def tree(calls: Iterable[HistoryEntry]) -> list[TreeRow]:
    """Each call under the sub-workflow or branch that made it. A branch of one gets no row."""
    by_path: dict[tuple[int, ...], HistoryEntry | None] = {}
    for call in calls:
        path = tuple(map(int, call.id.split(".")))
        by_path[path] = call
        while len(path := path[:-1]) > 1 and path not in by_path:
            by_path[path] = None
    sizes = Counter(path[:-1] for path in by_path)
    shown = {path for path, call in by_path.items() if call is not None or sizes[path] > 1}
    return [
        TreeRow(".".join(map(str, at)), sum(at[:n] in shown for n in range(len(at))), by_path[at])
        for at in sorted(shown)
    ]


# Where the time went.


@attrs.define
class Total:
    """The calls of one function, or the waits under one name. Concurrent ones add up."""

    kind: str
    function: str
    calls: int = 0
    failed_attempts: int = 0
    seconds: float = 0
    backoff_seconds: float = 0


class Slow(NamedTuple):
    """One of the steps and children that took longest."""

    call: HistoryEntry
    position: int
    seconds: float


class Timing(NamedTuple):
    """Where an execution's time went, largest first. If not ``whole``, only of late."""

    totals: list[Total]
    slowest: list[Slow]
    whole: bool


def is_short(execution: Execution) -> bool:
    """Whether its whole journal may be read at each update of the page."""
    return execution.position <= REACH_ENTRIES // 5


def timing(reader: Reader, execution: Execution) -> Timing:
    """Add up the calls of a short journal, or the latest of a long one."""
    start = max(0, execution.position - REACH_ENTRIES // 5)
    entries = queries.stored_entries(reader, execution, start)
    calls = gather(entries, queries.failures(reader, execution))
    until = execution.finished_at or reader.now
    totals: dict[tuple[str, str], Total] = {}
    work: list[tuple[float, int]] = []
    for position, each in calls.items():
        if (kind := each.call.kind) in _UNTIMED:
            continue
        total = totals.setdefault((kind, each.call.name), Total(kind.value, each.call.name))
        stretches = each.stretches(until)
        seconds = sum(it.end - it.start for it in stretches if it.state != "backoff")
        total.calls += 1
        total.seconds += seconds
        total.failed_attempts += sum(it.state == "rejected" for it in stretches)
        total.backoff_seconds += sum(it.end - it.start for it in stretches if it.state == "backoff")
        if kind in WORK:
            work.append((seconds, -position))
    slowest = []
    for seconds, negated in heapq.nlargest(_SLOWEST, work):
        whole = queries.entry_at(reader, execution, -negated)
        assert isinstance(whole, Called)
        entry = attrs.evolve(calls[-negated], call=whole).entry(finished=execution.status in FINAL)
        slowest.append(Slow(entry, -negated, seconds))
    ranked = sorted(totals.values(), key=lambda each: -each.seconds - each.backoff_seconds)
    return Timing(ranked, slowest, is_short(execution))
