"""What a scheduler reports: events as they happen, and totals on request."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import attrs

from ._policy import PRIORITIES

EventKind: TypeAlias = Literal[
    "spawned", "step", "paused", "resumed", "reprioritized", "completed", "failed", "cancelled"
]


@attrs.frozen
class JobEvent:
    """What a scheduler's ``tracer`` is called with.

    A ``"step"`` is the code between two awaits. It ``waited`` for its turn and then ``ran``, both
    in real seconds; for other kinds both are 0. ``parent_id`` is the id of the job's parent, if it
    has one. ``time`` is on trio's clock, so under a mock clock it shows how long a job slept.
    """

    kind: EventKind
    job_id: int
    job_name: str
    priority: int
    waited: float = 0.0
    ran: float = 0.0
    parent_id: int | None = attrs.field(default=None, eq=False)
    time: float = attrs.field(default=0.0, eq=False)


@attrs.frozen
class PriorityStatistics:
    """The jobs ``queued`` for a turn at one priority, and totals over the steps taken at it.

    Times are real seconds, even under a mock clock.
    """

    queued: int
    steps: int
    total_wait: float
    max_wait: float
    run_time: float


@attrs.frozen
class SchedulerStatistics:
    """The number of unfinished ``jobs``, how many are ``paused``, and figures for each priority."""

    jobs: int
    paused: int
    priorities: Mapping[int, PriorityStatistics]


def add_statistics(parts: list[SchedulerStatistics]) -> SchedulerStatistics:
    """The figures of several schedulers as one."""

    def level(priority: int) -> PriorityStatistics:
        levels = [part.priorities[priority] for part in parts if priority in part.priorities]
        return PriorityStatistics(
            queued=sum(it.queued for it in levels),
            steps=sum(it.steps for it in levels),
            total_wait=sum((it.total_wait for it in levels), 0.0),
            max_wait=max((it.max_wait for it in levels), default=0.0),
            run_time=sum((it.run_time for it in levels), 0.0),
        )

    return SchedulerStatistics(
        sum(part.jobs for part in parts),
        sum(part.paused for part in parts),
        {priority: level(priority) for priority in PRIORITIES},
    )
