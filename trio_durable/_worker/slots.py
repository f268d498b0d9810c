"""The count of executions that do work at once, and the idle ones that want to again."""

from collections import OrderedDict
from itertools import islice

from .._core.run import Run


class Slots:
    """When slots are contested a sweep hands them out, as only it can see the store's queue."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.busy = 0
        # Promised to the sweep that is on its way.
        self.offered = 0
        # Whether the store may have queued executions for this worker.
        self.backlog = True
        # Starts that will join the store's queue, and must not be overtaken meanwhile.
        self.arriving = 0
        self.woken: dict[int, OrderedDict[Run, int]] = {}

    @property
    def free(self) -> int:
        """How many nobody has or was promised."""
        return self.capacity - self.busy - self.offered

    @property
    def uncontested(self) -> bool:
        """Whether one may be taken without asking who else waits."""
        return self.free > 0 and not (self.backlog or self.woken or self.arriving)

    def offer(self) -> int:
        """Promise slots to a sweep, keeping some back unless they are known to be wanted."""
        free = max(self.free, 0)
        self.offered = free if self.backlog or self.woken or self.arriving else (free + 1) // 2
        return self.offered

    def queue(self, run: Run, now: float) -> None:
        """An idle run wants a slot. It keeps its place if it asks again."""
        lane = self.woken.setdefault(run.execution.priority, OrderedDict())
        lane.setdefault(run, int(now * 1e9))

    def unqueue(self, run: Run) -> bool:
        """Take a run out of the queue, and say whether it was there."""
        lane = self.woken.get(run.execution.priority)
        if lane is None or lane.pop(run, None) is None:
            return False
        if not lane:
            del self.woken[run.execution.priority]
        return True

    def heads(self) -> dict[int, list[tuple[int, str]]]:
        """As much of each lane as the slots on offer could serve, for a sweep."""
        return {
            priority: [(at, run.execution.id) for run, at in islice(lane.items(), self.offered)]
            for priority, lane in self.woken.items()
        }
