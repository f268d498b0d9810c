"""A screenful of an execution's calls, arranged as a tree."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from .._records.execution import FINAL, Execution
from .._records.journal import Called, Entry, OutcomeKind, Retried, Settled
from .._stores.interface import Reader
from .._transitions import queries
from .history import HistoryEntry, fold

# Two for each call, as a rule.
WINDOW_ENTRIES = 400
# Reading on through so many entries is cheaper than looking one up.
_NEAR = 128
_FAILED = (OutcomeKind.ERROR, OutcomeKind.TIMED_OUT)


class Window(NamedTuple):
    """Some calls, and the ``before`` that gives the ones before them, if there may be any."""

    calls: list[HistoryEntry]
    earlier: int | None
    # The ``before`` that gives this window again, however the journal grows.
    end: int
    # By call id: the position of the last entry about it that was read.
    positions: dict[str, int]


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


def window(reader: Reader, execution: Execution, before: int | None, size: int | None) -> Window:
    """The calls that were made or settled in the ``size`` entries before a position, or the end."""
    end = execution.position if before is None else min(before, execution.position)
    start = 0 if size is None else max(0, end - size)
    rest = queries.entries(reader, execution, start)
    found = dict(islice(rest, end - start))
    unsettled = {position for position, entry in found.items() if isinstance(entry, Called)}
    unsettled |= {entry.called for entry in found.values() if isinstance(entry, Retried)}
    unsettled -= {entry.called for entry in found.values() if isinstance(entry, Settled)}
    for position, entry in rest if unsettled else ():
        if isinstance(entry, Settled | Retried) and entry.called in unsettled:
            found[position] = entry
            if isinstance(entry, Settled):
                unsettled.remove(entry.called)
                if not unsettled:
                    break
    return _completed(reader, execution, found, start, end)


def failed_calls(
    reader: Reader, execution: Execution, before: int | None, size: int | None
) -> Window:
    """The latest calls that were rejected or timed out. It reads back until it has enough."""
    end = execution.position if before is None else min(before, execution.position)
    failed = (
        (position, entry)
        for position, entry in backwards(reader, execution, end)
        if isinstance(entry, Settled) and entry.ending in _FAILED
    )
    most = None if size is None else size // 2
    found: dict[int, Entry] = dict(islice(failed, most))
    return _completed(reader, execution, found, min(found) if len(found) == most else 0, end)


def _completed(
    reader: Reader, execution: Execution, found: dict[int, Entry], start: int, end: int
) -> Window:
    """Add to some entries the calls that they are about, and those calls' earlier attempts."""
    outcomes = {at: entry for at, entry in found.items() if isinstance(entry, Settled | Retried)}
    found |= _entries_at(reader, execution, {e.called for e in outcomes.values()} - found.keys())
    # By call: the position of its first outcome that is in hand, if attempts came before that.
    lacking: dict[int, int] = {}
    for position, outcome in sorted(outcomes.items(), reverse=True):
        lacking[outcome.called] = position
        if (outcome.attempt if isinstance(outcome, Retried) else outcome.attempts) <= 1:
            del lacking[outcome.called]
    if lacking:
        for position, entry in backwards(reader, execution, max(lacking.values()), min(lacking)):
            if isinstance(entry, Retried) and entry.called in lacking:
                found[position] = entry
    ordered = sorted(found.items())
    failures = queries.failures(reader, execution)
    return Window(
        fold(ordered, finished=execution.status in FINAL, failures=failures),
        start if start > 1 else None,
        end,
        {entry.id: at for at, entry in ordered if isinstance(entry, Called | Settled | Retried)},
    )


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


class Row(NamedTuple):
    """A call or, with none, a branch. ``depth`` is 0 for the workflow's own."""

    id: str
    depth: int
    call: HistoryEntry | None


def tree(calls: Iterable[HistoryEntry]) -> list[Row]:
    """Each call under the sub-workflow or branch that made it."""
    by_path: dict[tuple[int, ...], HistoryEntry | None] = {}
    for call in calls:
        path = tuple(map(int, call.id.split(".")))
        by_path[path] = call
        while len(path := path[:-1]) > 1 and path not in by_path:
            by_path[path] = None
    return [Row(".".join(map(str, path)), len(path) - 2, by_path[path]) for path in sorted(by_path)]
