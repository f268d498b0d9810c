"""Letting urgent work through between long writes."""

import math
from collections.abc import Callable, Collection

from .._steps.timers import Timers
from ..scheduling._policy import DEFAULT_PRIORITY

# How many executions a batch may claim, or start out of turn, and still be quick.
FEW = 8

_LONG_WRITE_SECONDS = 0.1
# How long to wait for the next write of urgent work, as while a quick step runs.
_GAP_SECONDS = 0.05


class Precedence:
    """After a long write, work of a higher priority has the batches to itself for a while.

    Otherwise each of its writes would wait for one long write and share the next. The rest is held
    back only while such work is writing, and for no longer than the long write took.
    """

    def __init__(self, now: Callable[[], float], timers: Timers, wake: Callable[[], None]) -> None:
        self._now = now
        self._timers = timers
        self._wake = wake
        # The lowest priority in the last long write, and the highest to stir since the last batch.
        self._bulk = DEFAULT_PRIORITY
        self._highest = -math.inf
        self._quiet_at = self._ends_at = -math.inf
        # When the batch on its way was made, unless it holds anything back.
        self._sent_at = math.inf
        self._was_long = False

    def note(self, priority: int) -> None:
        """Work of this priority is about to write, or has just been answered."""
        if priority > self._highest:
            self._highest = priority

    def held_back(self, starts: int) -> int | None:
        """The highest priority that must stay out of a batch with so many starts, if any."""
        self._sent_at = now = self._now()
        if self._highest > self._bulk:
            self._quiet_at = now + _GAP_SECONDS
        self._highest = -math.inf
        until = min(self._quiet_at, self._ends_at)
        follows_long, self._was_long = self._was_long, False
        if now < until <= now + _GAP_SECONDS:  # The clock may have been set back.
            self._timers.set(self._wake, until)
        elif follows_long and 0 < starts <= FEW:
            self._wake()  # They go ahead, and their claims show whether they are urgent.
        else:
            return None
        self._sent_at = math.inf
        return self._bulk

    def answered(self, priorities: Collection[int]) -> None:
        """The batch is done. It wrote or claimed executions of these priorities."""
        for priority in priorities:
            self.note(priority)
        now = self._now()
        if (took := now - self._sent_at) >= _LONG_WRITE_SECONDS:
            self._bulk, self._ends_at = min(priorities, default=DEFAULT_PRIORITY), now + took
            self._was_long = True
