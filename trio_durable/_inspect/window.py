"""A screenful of an execution's calls, arranged as a tree."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from .._records.execution import FINAL, Execution
from .._records.journal import Called, Entry, Retried, Settled
from .._stores.interface import Reader
from .._transitions import queries
from .history import HistoryEntry, fold

# Two for each call, as a rule.
WINDOW_ENTRIES = 400
# Reading on through so many entries is cheaper than looking one up.
_NEAR = 128


class Window(NamedTuple):
    """Some calls, and the ``before`` that gives the ones before them, if there are any."""

    calls: list[HistoryEntry]
    earlier: int | None


def window(reader: Reader, execution: Execution, before: int | None, size: int | None) -> Window:
    """The calls that were made or settled in the ``size`` entries before a position, or the end."""
    end = execution.position if before is None else min(before, execution.position)
    start = 0 if size is None else max(0, end - size)
    rest = queries.entries(reader, execution, start)
    found = dict(islice(rest, end - start))
    outcomes = [entry for entry in found.values() if isinstance(entry, Settled | Retried)]
    found |= _entries_at(reader, execution, {each.called for each in outcomes} - found.keys())
    unsettled = {position for position, entry in found.items() if isinstance(entry, Called)}
    unsettled -= {each.called for each in outcomes if isinstance(each, Settled)}
    for position, entry in rest if unsettled else ():
        if isinstance(entry, Settled | Retried) and entry.called in unsettled:
            found[position] = entry
            if isinstance(entry, Settled):
                unsettled.remove(entry.called)
                if not unsettled:
                    break
    calls = fold(sorted(found.items()), finished=execution.status in FINAL)
    return Window(calls, start if start > 1 else None)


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
