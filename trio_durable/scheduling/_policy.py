"""Who goes next: the one rule for jobs, limiter waiters and queued executions.

This module does no I/O and reads no clock. Waiters are in a FIFO queue per base priority. Effective
priority only rises with waiting, so the head of each queue is all that a choice needs.
"""

import math
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Generic, Protocol, TypeVar

import attrs

from .._checks import shown

T = TypeVar("T")
W = TypeVar("W", bound="Queued")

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


class Queued(Protocol):
    """``queued_at`` is in real time. It orders waiters while a mock clock stands still."""

    since: float
    queued_at: float


def plan_turns(
    policy: Policy,
    levels: Mapping[int, Collection[W]],
    now: float,
    passed_over: int,
    widths: Sequence[int],
) -> tuple[list[W], list[int]]:
    """Return the next waiters in order, and ``passed_over`` before them and after each.

    There is at least one, and at most the width for the first one's priority. The plan ends where
    a level runs out, since what follows depends on whether its waiters come back for more.

    These are the turns that `Policy.choose` would give one by one. Asking it at every turn would
    cost more than a trio checkpoint.
    """
    if len(levels) == 1:
        ((priority, level),) = levels.items()
        turns = list(islice(level, widths[priority]))
        return turns, [passed_over] + [0] * len(turns)

    rest = {priority: iter(level) for priority, level in levels.items()}
    heads = {priority: next(waiters) for priority, waiters in rest.items()}
    top = max(levels)
    # Later waiters of a level have gained less than its first, so this holds for the whole plan.
    top_always_wins = all(
        policy.effective(priority, now - head.since) <= top
        for priority, head in heads.items()
        if priority != top
    )
    turns, counts, width = [], [passed_over], 0
    while True:
        oldest = _oldest(heads)
        run = 1
        if not top_always_wins:
            priority, passed_over = policy.choose(_distinct(heads), now, passed_over)
        elif not policy.boost:
            priority, passed_over, run = top, 0, widths[top]
        elif oldest == top or passed_over + 1 >= FAIR_SHARE:
            priority, passed_over = oldest, 0
        else:  # The longest waiter stays where it is until its fair share is due.
            priority, passed_over = top, passed_over + 1
            run = FAIR_SHARE - passed_over
        width = width or widths[priority]
        turns.append(heads[priority])
        counts.append(passed_over)
        if run > 1:
            more = list(islice(rest[priority], min(run - 1, width - len(turns))))
            turns += more
            if policy.boost:
                counts += range(passed_over + 1, passed_over + 1 + len(more))
            else:
                counts += [0] * len(more)
            passed_over = counts[-1]
        if len(turns) >= width or (following := next(rest[priority], None)) is None:
            return turns, counts
        heads[priority] = following


def _oldest(heads: Mapping[int, Queued]) -> int:
    oldest, earliest = -1, (math.inf, math.inf)
    for priority, head in heads.items():
        if (began := (head.since, head.queued_at)) < earliest:
            oldest, earliest = priority, began
    return oldest


def _distinct(heads: Mapping[int, Queued]) -> list[tuple[int, float]]:
    """The heads as the policy takes them, with the longest waiter strictly first."""
    oldest = _oldest(heads)
    return [
        (priority, head.since if priority == oldest else math.nextafter(head.since, math.inf))
        for priority, head in heads.items()
    ]
