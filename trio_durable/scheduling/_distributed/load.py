"""The parent's account of what each process has been given, and of whether it has room for more."""

from collections import OrderedDict
from typing import Any

import attrs
import trio

from .._policy import PRIORITIES
from .._tracing import SchedulerStatistics
from . import messages
from .functions import Listed
from .job import RemoteJob
from .wakeup import Wakeup

# A process runs plain jobs one at a time, and is sent about this many microseconds of them: enough
# to cover the round trip for more. A function that has not been timed counts as all of it.
PLAIN_BUDGET = 20_000
LEAST_COST = 40
# Async jobs all run at once, so the limit is only on those of one priority that have yet to begin.
_ASYNC_WINDOW = 128
# Arguments that are waiting for the socket can't be overtaken.
UNSENT_BYTES = 1 << 18


@attrs.define(eq=False)
class Placement:
    """Where an unfinished call is: with a worker, in the backlog, or (if paused) in neither."""

    job: RemoteJob[Any]
    function: Listed
    worker: "WorkerLoad | None" = None
    queued: bool = False
    # As the backlog or the worker has them. They are the job's, except while it is being updated.
    priority: int = 0
    held: bool = False
    cost: int = 0  # What it adds to the worker's plain_costs.
    controls: int = 0  # How many Control messages the worker has been sent for it.
    abandoned: bool = False  # Its job has been ended without waiting for the worker.


class WorkerLoad:
    """The parent's record of one process."""

    def __init__(self, process: trio.Process) -> None:
        self.process = process
        self.placements: dict[int, Placement] = {}
        self.outbox: list[messages.Command] = []
        self.unsent_bytes = 0
        self.wakeup = Wakeup()
        self.plain_jobs = 0
        self.plain_costs = [0 for _ in PRIORITIES]
        # Running totals, by the priority that each job was sent with.
        self.async_jobs_sent = [0 for _ in PRIORITIES]
        self.async_jobs_begun = [0 for _ in PRIORITIES]
        self.recalling = False
        # Cancelled jobs that have not ended, oldest first, and when their grace runs out.
        self.unwinding: OrderedDict[Placement, float] = OrderedDict()
        self.unwinding_began = Wakeup()
        self.statistics: SchedulerStatistics | None = None

    def post(self, command: messages.Command) -> None:
        """Queue a command for the socket."""
        self.outbox.append(command)
        self.wakeup.set()

    def has_room(self, placement: Placement) -> bool:
        """Whether the job would begin there soon."""
        if self.unsent_bytes >= UNSENT_BYTES:
            return False
        if placement.function.is_async:
            level = placement.priority
            return self.async_jobs_sent[level] - self.async_jobs_begun[level] < _ASYNC_WINDOW
        # Less urgent jobs will be overtaken there, unless the only one is already running.
        ahead = self.plain_costs[placement.priority if self.plain_jobs > 1 else 0 :]
        return sum(ahead) < PLAIN_BUDGET

    def release(self, id: int) -> Placement:
        """Take a job off its account."""
        placement = self.placements.pop(id)
        placement.worker = None
        if self.unwinding:
            self.unwinding.pop(placement, None)
        if not placement.function.is_async:
            self.plain_jobs -= 1
            self.plain_costs[placement.priority] -= placement.cost
        return placement


def async_load(worker: WorkerLoad) -> int:
    """What to keep even among processes, as async jobs are placed."""
    return len(worker.placements)


def plain_load(worker: WorkerLoad) -> tuple[int, int]:
    """The same for plain jobs, which wait for each other and not for async ones."""
    return worker.plain_jobs, len(worker.placements)
