"""Actions in order of time: the one timer heap."""

import math
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

# The time of a cancellation's own consequences, which come before anything else.
AT_ONCE = -math.inf

Action = Callable[[], None]

# Its time, a number that breaks ties, and its action, which is None once it has left its heap.
# It is a list because heaps compare those without calling Python.
Timer = list[Any]


class TimerHeap:
    """Actions by time and, at one time, in the order that they were added."""

    __slots__ = ("_added", "_heap", "_live", "first_at")

    def __init__(self) -> None:
        # Cancelled timers stay until they reach the top or outnumber the rest. The top one is
        # never cancelled, so `first_at` is always the time of something to do.
        self._heap: list[Timer] = []
        self._live = self._added = 0
        self.first_at = math.inf

    def add(self, at: float, action: Action) -> Timer:
        """Add an action, and give what `cancel` takes."""
        self._added += 1
        timer = [at, self._added, action]
        heappush(self._heap, timer)
        self._live += 1
        self.first_at = self._heap[0][0]
        return timer

    def cancel(self, timer: Timer | None) -> None:
        """Drop a timer of this heap, unless it has been taken or dropped."""
        if timer is None or timer[2] is None:
            return
        if timer is self._heap[0]:
            self.take()
            return
        timer[2] = None
        self._live -= 1
        if len(self._heap) > 2 * self._live + 64:
            self._heap = sorted(each for each in self._heap if each[2] is not None)

    def take(self) -> Action:
        """Remove the first action, and give it."""
        heap = self._heap
        first = heappop(heap)
        action: Action = first[2]
        self._live -= 1
        first[2] = None
        while heap and heap[0][2] is None:
            heappop(heap)
        self.first_at = heap[0][0] if heap else math.inf
        return action
