"""Who goes next: the one rule for jobs, limiter waiters and queued executions.

This module does no I/O and reads no clock. Callers keep a FIFO queue per base priority. Effective
priority only rises with waiting, so the head of each queue is all that a choice needs.
"""

import math
from collections.abc import Iterable

import attrs

from .._checks import shown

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
        if best == oldest or not self.boost:
            return best, 0
        if passed_over + 1 >= FAIR_SHARE:
            return oldest, 0
        return best, passed_over + 1
