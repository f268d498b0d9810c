"""A screenful of an execution's calls, arranged as a tree, and where their time went."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import attrs

from .._records.execution import FINAL, Execution
from .._records.journal import Called, Completed, Entry, Kind, OutcomeKind, Retried, Settled
from .._stores.interface import Reader
from .._transitions import queries
from .history import HistoryEntry, Stretch, gather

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
_FAILED = (OutcomeKind.ERROR, OutcomeKind.TIMED_OUT)


class Window(NamedTuple):
    """Some calls, and the ``before`` that gives the ones before them, if there may be any."""

    calls: list[HistoryEntry]
    earlier: int | None
    # The ``before`` that gives this window again, however the journal grows.
    end: int
    # By call id: the position of the last entry about it that was read.
    positions: dict[str, int]
    # The ids of the calls that were still open where the reading stopped, short of the end.
    unfollowed: set[str]
    # By call id: how many of its first attempts weren't read.
    attempts_left_out: dict[str, int]
    stretches: dict[str, list[Stretch]]


def backwards(
    reader: Reader, execution: Execution, end: int, start: int = 0
) -> Iterator[tuple[int, Entry]]:
    """The entries from ``start`` up to ``end``, latest first. Calls' arguments may be partial."""
    while end > start:
        first = max(start, end - WINDOW_ENTRIES)
        yield from reversed(
            list(islice(queries.stored_entries(reader, execution, first), end - first))
        )
        end = first


@attrs.frozen(kw_only=True)
class Calls:
    """Which of an execution's calls are wanted."""

    # Those from ``size`` journal entries before this position. None is the end, and all.
    before: int | None = None
    size: int | None = WINDOW_ENTRIES
    # In their place, the latest that were rejected, timed out or are being retried.
    only_failed: bool = False
    # Whether failures, outcomes and earlier attempts are sought only within `REACH_ENTRIES`.
    bounded: bool = False

    def read(self, reader: Reader, execution: Execution) -> Window:
        """The calls themselves."""
        end = min(self.before or execution.position, execution.position)
        reach = REACH_ENTRIES if self.bounded else execution.position
        if self.only_failed:
            start, found = _failures(reader, execution, end, self.size, reach)
            unsettled: set[int] = set()
        else:
            start = 0 if self.size is None else max(0, end - self.size)
            found = dict(islice(queries.entries(reader, execution, start), end - start))
            unsettled = _add_outcomes(reader, execution, found, end, reach)
        outcomes = [entry for entry in found.values() if isinstance(entry, Settled | Retried)]
        found |= _entries_at(reader, execution, {each.called for each in outcomes} - found.keys())
        left_out = _add_attempts(reader, execution, found, reach)
        ordered = sorted(found.items())
        calls = gather(ordered, queries.failures(reader, execution)).values()
        until = execution.finished_at or reader.now
        return Window(
            [each.entry(finished=execution.status in FINAL) for each in calls],
            start if start > 1 else None,
            end,
            {e.id: at for at, e in ordered if isinstance(e, Called | Settled | Retried)},
            {e.id for at, e in ordered if at in unsettled and isinstance(e, Called)},
            left_out,
            {each.call.id: each.stretches(until) for each in calls},
        )


def _failures(
    reader: Reader, execution: Execution, end: int, size: int | None, reach: int
) -> tuple[int, dict[int, Entry]]:
    """Where the search stopped, and the latest outcomes before ``end`` that are failures."""
    start = max(0, end - reach)
    failed = (
        (position, entry)
        for position, entry in backwards(reader, execution, end, start)
        if isinstance(entry, Settled) and entry.ending in _FAILED
    )
    most = None if size is None else size // 2
    found: dict[int, Entry] = dict(islice(failed, most))
    if len(found) == most:
        start = min(found)
    if execution.calls.retrying and end == execution.position:
        latest = _entries_at(reader, execution, set(execution.calls.positions))
        found |= {at: entry for at, entry in latest.items() if isinstance(entry, Retried)}
    return start, found


def _add_outcomes(
    reader: Reader, execution: Execution, found: dict[int, Entry], end: int, reach: int
) -> set[int]:
    """Add what became of the calls after ``end``. Give the positions of those it can't tell of."""
    unsettled = {position for position, entry in found.items() if isinstance(entry, Called)}
    unsettled |= {entry.called for entry in found.values() if isinstance(entry, Retried)}
    unsettled -= {entry.called for entry in found.values() if isinstance(entry, Settled)}
    later = islice(queries.stored_entries(reader, execution, end), reach)
    last = end
    for position, entry in later:
        if isinstance(entry, Settled | Retried) and entry.called in unsettled:
            found[last := position] = entry
            if isinstance(entry, Settled):
                unsettled.remove(entry.called)
        elif isinstance(entry, Completed):
            found[position] = entry
        # The form of a value that has its secrets marked follows soon after the value.
        elif not unsettled and position > last + _NEAR:
            break
    return unsettled if end + reach < execution.position else set()


def _add_attempts(
    reader: Reader, execution: Execution, found: dict[int, Entry], reach: int
) -> dict[str, int]:
    """Add the calls' earlier attempts. Give `Window.attempts_left_out`."""
    # By a call's position: the first of its outcomes that is in hand, and that one's position.
    first = {
        entry.called: (entry, position)
        for position, entry in sorted(found.items(), reverse=True)
        if isinstance(entry, Settled | Retried)
    }
    lacking = {called: at for called, (entry, at) in first.items() if _attempts_before(entry)}
    end = max(lacking.values(), default=0)
    start = max(min(lacking, default=0), end - reach)
    for position, entry in backwards(reader, execution, end, start):
        if isinstance(entry, Retried) and position < lacking.get(entry.called, 0):
            found[position] = entry
            first[entry.called] = entry, position
    return {
        e.id: _attempts_before(e) for e, _ in map(first.__getitem__, lacking) if e.called < start
    }


def _attempts_before(outcome: Settled | Retried) -> int:
    return (outcome.attempt if isinstance(outcome, Retried) else outcome.attempts) - 1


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
    """Each call under the sub-workflow or branch that made it."""
    by_path: dict[tuple[int, ...], HistoryEntry | None] = {}
    for call in calls:
        path = tuple(map(int, call.id.split(".")))
        by_path[path] = call
        while len(path := path[:-1]) > 1 and path not in by_path:
            by_path[path] = None
    return [TreeRow(".".join(map(str, at)), len(at) - 2, by_path[at]) for at in sorted(by_path)]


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
