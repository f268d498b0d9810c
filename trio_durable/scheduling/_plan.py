"""Working out many turns at once: those that `Policy.choose` would give one by one.

It would cost more than a trio checkpoint to ask the policy at every turn.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Protocol, TypeVar

from ._policy import FAIR_SHARE, Policy


class Waiter(Protocol):
    """``queued_at`` is in real time. It orders waiters while a mock clock stands still."""

    since: float
    queued_at: float


W = TypeVar("W", bound=Waiter)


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


def _oldest(heads: Mapping[int, Waiter]) -> int:
    oldest, earliest = -1, (math.inf, math.inf)
    for priority, head in heads.items():
        if (began := (head.since, head.queued_at)) < earliest:
            oldest, earliest = priority, began
    return oldest


def _distinct(heads: Mapping[int, Waiter]) -> list[tuple[int, float]]:
    """The heads as the policy takes them, with the longest waiter strictly first."""
    oldest = _oldest(heads)
    return [
        (priority, head.since if priority == oldest else math.nextafter(head.since, math.inf))
        for priority, head in heads.items()
    ]
