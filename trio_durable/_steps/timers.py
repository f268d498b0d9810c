"""Actions that are due at times on one clock, all served by one task."""

import math
from collections.abc import Callable
from typing import NoReturn

import trio

from .._core.events import Action, Timer, TimerHeap


class Timers:
    """Each action has at most one time."""

    def __init__(self, now: Callable[[], float], longest_nap: float) -> None:
        self._now = now
        # Trio's clock doesn't jump with the store's, nor run while the machine sleeps.
        self._longest_nap = longest_nap
        self._heap = TimerHeap()
        self._timers: dict[Action, Timer] = {}
        self._nap = trio.CancelScope()
        # When the nap ends, on that clock. While the task is awake nothing is earlier.
        self._wakes_at = -math.inf

    def set(self, action: Action, at: float) -> None:
        """Call the action at this time, in place of any other."""
        if (timer := self._timers.get(action)) is not None and timer[0] == at:
            return
        self.drop(action)
        if at == math.inf:
            return
        self._timers[action] = self._heap.add(at, action)
        if at < self._wakes_at:
            self._wakes_at = at
            self._nap.deadline = trio.current_time() + min(at - self._now(), self._longest_nap)

    def drop(self, action: Action) -> None:
        """Don't call the action."""
        if action in self._timers:
            self._heap.cancel(self._timers.pop(action))

    @property
    def next_due(self) -> float:
        """The earliest time that is set."""
        return self._heap.first_at

    def clock_jumped(self) -> None:
        """Look at the time again now."""
        self._nap.cancel()

    async def serve(self) -> NoReturn:
        """Call actions as they come due."""
        while True:
            self._wakes_at = -math.inf
            now, due = self._now(), []
            # All are taken first, or an action that sets itself for now would never yield.
            while self._heap.first_at <= now:
                due.append((action := self._heap.take(), self._timers[action]))
            for action, timer in due:
                if self._timers.get(action) is timer:
                    del self._timers[action]
                    action()
            now = self._now()
            nap = min(self._heap.first_at - now, self._longest_nap)
            self._wakes_at = now + nap
            with trio.CancelScope(deadline=trio.current_time() + nap) as self._nap:
                await trio.sleep_forever()
