"""Waiters in a FIFO queue per priority, served by the policy."""

import math
from collections import OrderedDict
from typing import Generic, TypeVar

from ._policy import Policy

T = TypeVar("T")


class WaitQueue(Generic[T]):
    """Every operation takes constant time, however many wait."""

    __slots__ = ("_latest", "_policy", "levels", "passed_over")

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._latest = -math.inf
        # Only non-empty levels, each mapping a waiter to the time it began to wait.
        self.levels: dict[int, OrderedDict[T, float]] = {}
        self.passed_over = 0

    def __len__(self) -> int:
        return sum(map(len, self.levels.values()))

    def add(self, waiter: T, priority: int, now: float) -> None:
        # Distinct times keep "the longest waiter" well defined while a mock clock stands still.
        if now <= self._latest:
            now = math.nextafter(self._latest, math.inf)
        self._latest = now
        level = self.levels.get(priority)
        if level is None:
            level = self.levels[priority] = OrderedDict()
        level[waiter] = now

    def remove(self, waiter: T, priority: int) -> None:
        level = self.levels[priority]
        del level[waiter]
        if not level:
            del self.levels[priority]

    def peek(self, now: float) -> tuple[T, int]:
        """Return who is next, and the value for ``passed_over`` once it has been served."""
        levels = self.levels
        if len(levels) == 1:
            (priority,) = levels
            passed_over = 0
        else:
            heads = [(base, next(iter(level.values()))) for base, level in levels.items()]
            priority, passed_over = self._policy.choose(heads, now, self.passed_over)
        return next(iter(levels[priority])), passed_over
