"""What has happened to a live run, or will, in the order that it is to be delivered."""

import math
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any

# The time of a cancellation's own consequences, which come before anything else.
AT_ONCE = -math.inf

# Time, tie-breaker, and what to do. A plan that is called off has None in the last place.
Plan = list[object]


class EventQueue:
    """Outcomes go by their stored times. A timer counts at its deadline, and loses ties."""

    def __init__(self) -> None:
        self._arrivals: list[Any] = []
        self._timers: list[Any] = []
        self._order = count()

    def arrive(self, at: float, action: Callable[[], None]) -> Plan:
        """Something happened at this time."""
        plan: Plan = [at, next(self._order), action]
        heappush(self._arrivals, plan)
        return plan

    def timer(self, at: float, action: Callable[[], None]) -> Plan:
        """Something will be due at this time."""
        plan: Plan = [at, next(self._order), action]
        heappush(self._timers, plan)
        return plan

    @property
    def next_timer(self) -> float:
        """When the first timer is due."""
        return _first(self._timers) if self._timers else math.inf

    @property
    def next_arrival(self) -> float:
        """When the first undelivered thing happened."""
        return _first(self._arrivals) if self._arrivals else math.inf

    def run_next(self, *, timer: bool) -> None:
        """Act on the first timer, or the first arrival."""
        heappop(self._timers if timer else self._arrivals)[2]()


def call_off(plan: Plan | None) -> None:
    """Drop a plan, if it hasn't been acted on."""
    if plan is not None:
        plan[2] = None


def _first(heap: list[Any]) -> float:
    while heap:
        if heap[0][2] is not None:
            at: float = heap[0][0]
            return at
        heappop(heap)
    return math.inf
