"""What a scheduler reports: events as they happen, and totals on request."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import attrs

EventKind: TypeAlias = Literal[
    "spawned", "step", "paused", "resumed", "reprioritized", "completed", "failed", "cancelled"
]


@attrs.frozen
class JobEvent:
    """What a scheduler's ``tracer`` is called with.

    A ``"step"`` is the code between two awaits. It ``waited`` for its turn and then ``ran``, both
    in real seconds; for other kinds both are 0.
    """

    kind: EventKind
    job_id: int
    job_name: str
    priority: int
    waited: float = 0.0
    ran: float = 0.0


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
