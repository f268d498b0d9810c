"""Idle runs that stay in memory for a while, in case their wait is a short one."""

from collections import OrderedDict
from collections.abc import Callable

from .._core.run import Run
from .timers import Timers

# So many may linger, or as many as there are slots if that is more.
_MOST = 1000


class Lingering:
    """Suspends each run when its time is up, or when too many newer ones have come."""

    def __init__(
        self, seconds: float, slots: int, now: Callable[[], float], timers: Timers
    ) -> None:
        self._seconds = seconds
        self._most = max(_MOST, slots)
        self._now = now
        self._timers = timers
        # All linger equally long, so the first to come is the first that is due.
        self._until: OrderedDict[Run, float] = OrderedDict()

    def add(self, run: Run) -> None:
        """A run is idle. If it was already, its time stays as it was."""
        if run in self._until:
            return
        if not self._seconds:
            run.suspend()
            return
        self._until[run] = until = self._now() + self._seconds
        if len(self._until) == 1:
            self._timers.set(self._suspend_overdue, until)
        elif len(self._until) > self._most:
            self._until.popitem(last=False)[0].suspend()

    def discard(self, run: Run) -> None:
        """A run has work again, or has closed."""
        self._until.pop(run, None)

    def _suspend_overdue(self) -> None:
        now = self._now()
        while self._until:
            run, until = next(iter(self._until.items()))
            if until > now:
                self._timers.set(self._suspend_overdue, until)
                return
            del self._until[run]
            run.suspend()
