"""Where each call's bar lies."""

from typing import NamedTuple

from .._engine.history import HistoryEntry
from .._operator.overview import Overview
from .._operator.window import Row, tree
from .._records.execution import FINAL

# In percent, so that the briefest call can still be seen.
_THINNEST = 0.6


class Bar(NamedTuple):
    """A row of the tree, with its place in percent of the timeline."""

    row: Row
    left: float
    width: float
    seconds: float


def timeline(seen: Overview) -> tuple[list[Bar], float]:
    """The bars, and the seconds that they span. A branch's bar covers those of its calls."""
    it = seen.description
    latest = it.updated_at if it.status in FINAL else seen.now

    def extent(call: HistoryEntry) -> tuple[float, float]:
        began = call.started_at.timestamp()
        return began, max(began, (call.ended_at or latest).timestamp())

    rows = tree(seen.window.calls)
    extents: dict[str, tuple[float, float]] = {}
    for row in reversed(rows):
        if row.call is not None:
            extents[row.id] = extent(row.call)
        began, ended = extents[row.id]
        first, last = extents.get(parent := row.id.rpartition(".")[0], (began, ended))
        extents[parent] = min(first, began), max(last, ended)
    origin = min((began for began, _ in extents.values()), default=0)
    total = max((ended for _, ended in extents.values()), default=0) - origin
    scale = (100 - _THINNEST) / total if total else 0
    bars = []
    for row in rows:
        began, ended = extents[row.id]
        width = (ended - began) * scale + _THINNEST
        bars.append(Bar(row, round((began - origin) * scale, 1), round(width, 1), ended - began))
    return bars, total
