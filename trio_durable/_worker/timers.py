"""Actions that are due at times on the store's clock, all served by one task."""

import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import Any, NoReturn

import trio

Action = Callable[[], None]


class Timers:
    """Each action has at most one time."""

    def __init__(self, now: Callable[[], float], longest_nap: float) -> None:
        self._now = now
        # Trio's clock doesn't jump with the store's, nor run while the machine sleeps.
        self._longest_nap = longest_nap
        self._heap: list[list[Any]] = []
        self._plans: dict[Action, list[Any]] = {}
        self._order = count()
        self._nap = trio.CancelScope()
        self._wakes_at = -math.inf

    def set(self, action: Action, at: float) -> None:
        """Call the action at this time, in place of any other."""
        if (plan := self._plans.get(action)) is not None and plan[0] == at:
            return
        self.drop(action)
        if at == math.inf:
            return
        self._plans[action] = plan = [at, next(self._order), action]
        heapq.heappush(self._heap, plan)
        if at < self._wakes_at:
            self._wakes_at = at
            self._nap.deadline = trio.current_time() + min(at - self._now(), self._longest_nap)

    def drop(self, action: Action) -> None:
        """Don't call the action."""
        if (plan := self._plans.pop(action, None)) is not None:
            plan[2] = None
            if len(self._heap) > 2 * len(self._plans) + 64:
                self._heap = sorted(self._plans.values())

    @property
    def next_due(self) -> float:
        """The earliest time that is set."""
        return min((plan[0] for plan in self._plans.values()), default=math.inf)

    def clock_jumped(self) -> None:
        """Look at the time again now."""
        self._nap.cancel()

    async def serve(self) -> NoReturn:
        """Call actions as they come due."""
        while True:
            self._wakes_at = -math.inf
            now, due = self._now(), []
            while self._heap and (self._heap[0][0] <= now or self._heap[0][2] is None):
                due.append(heapq.heappop(self._heap))
            for plan in due:
                if (action := plan[2]) is not None:
                    del self._plans[action]
                    action()
            now = self._now()
            nap = min(self._heap[0][0] - now if self._heap else math.inf, self._longest_nap)
            self._wakes_at = now + nap
            with trio.CancelScope(deadline=trio.current_time() + nap) as self._nap:
                await trio.sleep_forever()
