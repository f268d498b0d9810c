"""Who goes next: the one rule for jobs, limiter waiters and queued executions.

This module does no I/O and reads no clock. Waiters are in a FIFO queue per base priority. Effective
priority only rises with waiting, so the head of each queue is all that a choice needs.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, TypeVar

import attrs

from .._checks import shown

T = TypeVar("T")

DEFAULT_PRIORITY = 5
PRIORITIES = range(11)

# One contested pick in this many goes to the longest waiter.
FAIR_SHARE = 20


def check_priority(priority: object) -> int:
    """Return ``priority`` as an int, or raise :exc:`TypeError` or :exc:`ValueError`."""
    expected = "priority must be an integer from 0 (last) to 10 (first)"
    if isinstance(priority, bool) or not isinstance(priority, int):
        raise TypeError(f"{expected}, got {shown(priority)}")
    if priority not in PRIORITIES:
        raise ValueError(f"{expected}, got {shown(priority)}")
    return int(priority)


def _check_setting(_policy: object, field: "attrs.Attribute[float]", value: object) -> None:
    expected = f"{field.name} must be a finite number, 0 or more"
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{expected}, got {shown(value)}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{expected}, got {shown(value)}")


@attrs.frozen
class Policy:
    """Effective priority is ``base + boost * (1 - exp(-rate * wait))``, wait in seconds."""

    boost: float = attrs.field(default=5.0, validator=_check_setting)
    rate: float = attrs.field(default=2.0, validator=_check_setting)

    def effective(self, base: int, waited: float) -> float:
        """The priority that counts, after so many seconds of waiting."""
        return base - self.boost * math.expm1(-self.rate * waited) if waited > 0 else base

    def choose(
        self, heads: Iterable[tuple[int, float]], now: float, passed_over: int
    ) -> tuple[int, int]:
        """Return the level to serve, and the ``passed_over`` to give to the next call.

        ``heads`` holds ``(base priority, waiting since)`` for each non-empty level, in any order;
        a ``since`` later than ``now`` counts as no wait.
        ``passed_over`` starts at 0 and counts consecutive picks that bypassed the longest waiter.
        Because any other pick resets it, the fair share is taken from sustained load and not from
        an urgent waiter that turns up now and then.
        """
        best = oldest = -1
        best_score, oldest_since = -math.inf, math.inf
        for base, since in heads:
            score = self.effective(base, now - since)
            if score > best_score or (score == best_score and base > best):
                best, best_score = base, score
            # On a coarse clock ties are common, and the lower level is the one that could starve.
            if since < oldest_since or (since == oldest_since and base < oldest):
                oldest, oldest_since = base, since
        if best < 0:
            raise ValueError("there is no waiter to choose from")
        return self.share(best, oldest, passed_over)

    def share(self, best: int, oldest: int, passed_over: int) -> tuple[int, int]:
        """`choose`, between the level of the highest priority and that of the longest waiter."""
        if best != oldest and passed_over + 1 < FAIR_SHARE:
            return best, passed_over + 1
        return oldest if self.boost else best, 0


class WaitQueue(Generic[T]):
    """Every operation takes constant time, however many wait."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._latest = -math.inf
        self._passed_over = 0
        self._priorities: dict[T, int] = {}
        # Only non-empty levels, each mapping a waiter to the time it began to wait.
        self._levels: dict[int, OrderedDict[T, float]] = {}

    def __len__(self) -> int:
        return len(self._priorities)

    def count(self, priority: int) -> int:
        return len(self._levels.get(priority, ()))

    def add(self, waiter: T, priority: int, now: float) -> None:
        # Distinct times keep "the longest waiter" well defined while a mock clock stands still.
        self._latest = now if now > self._latest else math.nextafter(self._latest, math.inf)
        self._priorities[waiter] = priority
        if priority not in self._levels:
            self._levels[priority] = OrderedDict()
        self._levels[priority][waiter] = self._latest

    def discard(self, waiter: T) -> bool:
        """Take a waiter out, and say whether it was there."""
        if (priority := self._priorities.pop(waiter, None)) is None:
            return False
        del self._levels[priority][waiter]
        if not self._levels[priority]:
            del self._levels[priority]
        return True

    def peek(self, now: float) -> T:
        """Who `pop` would give."""
        return next(iter(self._levels[self._choose(now)[0]]))

    def pop(self, now: float) -> T:
        """Take out whoever is next."""
        priority, self._passed_over = self._choose(now)
        self.discard(waiter := next(iter(self._levels[priority])))
        return waiter

    def _choose(self, now: float) -> tuple[int, int]:
        if len(self._levels) == 1:
            return next(iter(self._levels)), 0
        heads = [(base, next(iter(level.values()))) for base, level in self._levels.items()]
        return self._policy.choose(heads, now, self._passed_over)
