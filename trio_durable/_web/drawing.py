"""Where things lie in the charts and the timeline. The templates turn that into SVG."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from .._inspect.history import WORK, Stretch, TreeRow, Window, moment, tree
from .._transitions.activity import Counts

# Charts.


class Period(NamedTuple):
    """How far the charts look back, and how many minutes make one column."""

    seconds: int
    minutes: int
    time_format: str
    # The same span, as a search has it.
    since: str


PERIODS = {
    "hour": Period(3600, 1, "%H:%M", "1h"),
    "day": Period(86400, 20, "%H:%M", "1d"),
    "week": Period(7 * 86400, 120, "%a %H:%M", "7d"),
}
# By chart: the numbers that it stacks, from the bottom up.
_CHARTS = {
    "Started": ("started",),
    "Finished": ("resolved", "cancelled", "rejected"),
    "Failed": ("rejected",),
    "Queued": ("queued",),
}


class Layer(NamedTuple):
    """One number of a column, with its place in percent from the top."""

    name: str
    value: int
    top: float
    height: float


class Chart(NamedTuple):
    """``total`` is the sum of its columns or, for the queue, the present length."""

    title: str
    total: int
    ceiling: int
    # Each has a label, and its numbers.
    columns: list[tuple[str, list[Layer]]]
    times: list[str]


def charts(minutes: Sequence[tuple[float, Counts]], period: Period) -> list[Chart]:
    """The overview's charts. Columns lie at round times, so that they hold still."""
    width = 60 * period.minutes
    spans = [list(each) for _, each in groupby(minutes, lambda it: it[0] // width)]
    starts = [moment(each[0][0]) for each in spans]
    times = [f"{starts[len(starts) * n // 4]:{period.time_format}}" for n in range(4)]
    found = []
    for title, names in _CHARTS.items():
        combine = max if title == "Queued" else sum
        values = [
            [combine(getattr(it, name) for _, it in span) for name in names] for span in spans
        ]
        ceiling = _round_up(max(map(sum, values)))
        columns = [
            (_label(start, period), _stack(names, column, ceiling))
            for start, column in zip(starts, values, strict=True)
        ]
        total = minutes[-1][1].queued if title == "Queued" else sum(map(sum, values))
        found.append(Chart(title, total, ceiling, columns, times))
    return found


def _label(start: datetime, period: Period) -> str:
    end = start + timedelta(minutes=period.minutes)
    return f"{start:%a %H:%M}{f' to {end:%H:%M}' * (period.minutes > 1)} UTC"


def _stack(names: Sequence[str], values: list[int], ceiling: int) -> list[Layer]:
    layers, top = [], 100.0
    for name, value in zip(names, values, strict=True):
        if value:
            # One failure among thousands must still show.
            height = max(100 * value / ceiling, 1.5)
            top = max(top - height, 0)
            layers.append(Layer(name, value, round(top, 2), round(height, 2)))
    return layers


def _round_up(highest: int) -> int:
    """A round, even number for the top of a scale."""
    unit: int = 10 ** int(math.log10(max(highest, 1)))
    return next(n * unit for n in (1, 2, 3, 4, 6, 8, 10) if n * unit >= max(highest, 4))


# The timeline.

# In percent, so that the briefest call can still be seen.
_THINNEST = 0.4
# The waits that are cut short share a width of so much of the time that was worked.
_SHARE_OF_CUTS = 0.25
_SHORTEST_CUT_SECONDS = 1


class Piece(NamedTuple):
    """A stretch of time, with its place in percent of the timeline."""

    state: str
    left: float
    width: float
    seconds: float


class Bar(NamedTuple):
    """A row of the tree, and its attempts."""

    row: TreeRow
    pieces: list[Piece]

    @property
    def seconds(self) -> float:
        """How long it took."""
        return sum(each.seconds for each in self.pieces)


class Timeline(NamedTuple):
    """The bars, the seconds that they span, and the waits that aren't drawn to scale."""

    bars: list[Bar]
    seconds: float
    cuts: list[Piece]


def timeline(window: Window) -> Timeline:
    """Lay the calls out, with all work to one scale. A branch's bar covers those of its calls."""
    rows, stretches = tree(window.calls), dict(window.stretches)
    # By depth: what the rows cover that have been passed since the last one above it.
    covered: dict[int, Stretch] = {}
    for row in reversed(rows):
        below = covered.pop(row.depth + 1, None)
        own = stretches.setdefault(row.id, [below] if below else [])
        start, end = own[0].start, own[-1].end
        other = covered.get(row.depth, own[0])
        covered[row.depth] = Stretch(min(other.start, start), max(other.end, end), "pending")
    times = sorted({at for each in stretches.values() for it in each for at in it[:2]})
    work = [
        each
        for call in window.calls
        if call.kind in WORK and call.id not in window.unfollowed
        for each in stretches[call.id]
        if each.state != "backoff"
    ]
    place, cuts = _places(times, work)

    def piece(state: str, start: float, end: float) -> Piece:
        width = max(place[end] - place[start], _THINNEST)
        return Piece(state, round(place[start], 2), round(width, 2), end - start)

    return Timeline(
        [Bar(row, [piece(it.state, *it[:2]) for it in stretches[row.id]]) for row in rows],
        times[-1] - times[0] if times else 0,
        [piece("cut", *each) for each in cuts],
    )


def _places(
    times: list[float], work: list[Stretch]
) -> tuple[dict[float, float], list[tuple[float, float]]]:
    """Each time in percent, and the cuts: idle gaps that would squeeze all work to nothing."""
    changes = dict.fromkeys(times, 0)
    for each in work:
        changes[each.start] += 1
        changes[each.end] -= 1
    gaps = dict(zip(pairwise(times), accumulate(changes.values()), strict=False))
    worked = sum(end - start for (start, end), running in gaps.items() if running)
    longest = max(worked, _SHORTEST_CUT_SECONDS) if worked else math.inf
    cuts = [gap for gap, running in gaps.items() if not running and gap[1] - gap[0] > longest]
    lengths = {gap: gap[1] - gap[0] for gap in gaps}
    if cuts:
        drawn = sum(lengths.values()) - sum(map(lengths.__getitem__, cuts))
        lengths |= dict.fromkeys(cuts, max(drawn, worked) * _SHARE_OF_CUTS / len(cuts))
    offsets = list(accumulate(lengths.values(), initial=0.0))
    scale = (100 - _THINNEST) / (offsets[-1] or 1)
    return {time: offset * scale for time, offset in zip(times, offsets, strict=False)}, cuts
