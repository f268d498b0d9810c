"""Where each call's bar lies."""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

from .._inspect.history import HistoryEntry
from .._inspect.overview import Overview
from .._inspect.window import Row, tree
from .._records.execution import FINAL

# In percent, so that the briefest call can still be seen.
_THINNEST = 0.6
_NOTICEABLE_SECONDS = 0.02


class Bar(NamedTuple):
    """A row of the tree, with its place in percent of the timeline."""

    row: Row
    left: float
    width: float
    seconds: float


class Timeline(NamedTuple):
    """The bars, the seconds that they span, and whether long waits are drawn shorter."""

    bars: list[Bar]
    seconds: float
    shortened: bool


def timeline(seen: Overview) -> Timeline:
    """Lay the calls out. A branch's bar covers those of its calls."""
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
    times = sorted({time for pair in extents.values() for time in pair})
    place, shortened = _places(times)
    bars = []
    for row in rows:
        began, ended = extents[row.id]
        width = place[ended] - place[began] + _THINNEST
        bars.append(Bar(row, round(place[began], 1), round(width, 1), ended - began))
    return Timeline(bars, times[-1] - times[0] if times else 0, shortened)


def _places(times: list[float]) -> tuple[dict[float, float], bool]:
    """Each time in percent. A wait of days would squeeze all work to nothing, so it is cut."""
    gaps = [later - earlier for earlier, later in pairwise(times)]
    longest = math.inf
    worked = 0.0
    for gap in sorted(gaps):
        if worked > _NOTICEABLE_SECONDS and gap > 3 * worked:
            longest = worked
            break
        worked += gap
    offsets = list(accumulate((min(gap, longest) for gap in gaps), initial=0.0))
    scale = (100 - _THINNEST) / (offsets[-1] or 1)
    places = {time: offset * scale for time, offset in zip(times, offsets, strict=False)}
    return places, longest < math.inf
