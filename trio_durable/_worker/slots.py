"""Room in a worker: slots for runs at work, a while in memory for idle ones, and quarantine."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Protocol

import attrs
import trio

from .._core.events import Action
from .._core.run import Run
from .._records.execution import Execution
from .._steps.timers import Timers
from .._transitions.lifecycle import BLOCK_AFTER, SUSPECT_AFTER


class SlotUser(Protocol):
    """A claim."""

    execution: Execution


class Slots:
    """When slots are contested a sweep hands them out, as only it can see the store's queue."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.holders: set[SlotUser] = set()
        # Promised to the sweep that is on its way, which may claim that many. Nobody else may take
        # them, or the worker would go over its capacity.
        self.offered = 0
        # Whether the store may have queued executions for this worker.
        self.backlog = True
        # Starts that will join the store's queue, and must not be overtaken meanwhile.
        self.arriving = 0
        # For each priority, the idle claims that want a slot, and since when in nanoseconds.
        self.woken: dict[int, OrderedDict[SlotUser, int]] = {}
        # Called when a sweep may be able to give a slot to someone.
        self.on_room: Callable[[], None] = lambda: None

    @property
    def free(self) -> int:
        """How many nobody has or was promised."""
        return self.capacity - len(self.holders) - self.offered

    @property
    def wanted(self) -> bool:
        """Whether anyone is known to wait for one."""
        return bool(self.backlog or self.woken or self.arriving)

    @property
    def uncontested(self) -> bool:
        """Whether one may be taken without asking who else waits."""
        return self.free > 0 and not self.wanted

    @contextlib.contextmanager
    def expecting(self) -> Iterator[None]:
        """Around a start that may join the store's queue."""
        self.arriving += 1
        try:
            yield
        finally:
            self.arriving -= 1

    def take(self, holder: SlotUser, now: float) -> bool:
        """Give an idle claim a slot, or else queue it. It keeps its place if it asks again."""
        if self.uncontested:
            self.holders.add(holder)
            return True
        lane = self.woken.setdefault(holder.execution.priority, OrderedDict())
        lane.setdefault(holder, int(now * 1e9))
        if len(self.holders) < self.capacity:
            self.on_room()
        return False

    def grant(self, holder: SlotUser) -> bool:
        """A sweep has chosen a claim. Give it the slot, unless it has stopped waiting."""
        if waited := self._unqueue(holder):
            self.holders.add(holder)
        return waited

    def release(self, holder: SlotUser) -> None:
        """Take away a claim's slot, or its place in the queue."""
        self._unqueue(holder)
        if holder in self.holders:
            self.holders.remove(holder)
            self.on_room()

    def set_priority(self, holder: SlotUser, priority: int) -> None:
        """Change a claim's priority. If it waits, it changes lanes, and keeps its time."""
        since = self.woken.get(holder.execution.priority, OrderedDict()).get(holder)
        self._unqueue(holder)
        holder.execution.priority = priority
        if since is not None:
            lane = [*self.woken.get(priority, {}).items(), (holder, since)]
            self.woken[priority] = OrderedDict(sorted(lane, key=itemgetter(1)))

    def _unqueue(self, holder: SlotUser) -> bool:
        lane = self.woken.get(holder.execution.priority)
        if lane is None or lane.pop(holder, None) is None:
            return False
        if not lane:
            del self.woken[holder.execution.priority]
        return True

    def offer(self, most: int) -> int:
        """Promise slots to a sweep, keeping some back unless they are known to be wanted."""
        free = max(self.free, 0)
        self.offered = min(most, free if self.wanted else (free + 1) // 2)
        return self.offered

    def heads(self) -> dict[int, list[tuple[int, str]]]:
        """As much of each lane as the slots on offer could serve, for a sweep."""
        return {
            priority: [(at, each.execution.id) for each, at in islice(lane.items(), self.offered)]
            for priority, lane in self.woken.items()
        }


# So many may linger, or as many as there are slots if that is more.
_MOST_LINGERING = 1000


@attrs.define
class Lingering:
    """Suspends each run when its time is up, or when too many newer ones have come."""

    _seconds: float
    _slots: int
    _now: Callable[[], float]
    _timers: Timers
    # The action of each one's timer, oldest first.
    _runs: OrderedDict[Run, Action] = attrs.Factory(OrderedDict)

    def add(self, run: Run) -> None:
        """A run is idle. If it was already, its time stays as it was."""
        if not self._seconds:
            run.suspend()
        elif run not in self._runs:
            self._runs[run] = suspend = partial(self._suspend, run)
            self._timers.set(suspend, self._now() + self._seconds)
            if len(self._runs) > max(_MOST_LINGERING, self._slots):
                self._suspend(next(iter(self._runs)))

    def discard(self, run: Run) -> None:
        """A run has work again, or has closed."""
        if run in self._runs:
            self._timers.drop(self._runs.pop(run))

    def _suspend(self, run: Run) -> None:
        self.discard(run)
        run.suspend()


# A crash makes a suspect of every long step, and they mustn't all be run one after another. So
# first trials share this time, second ones each have it, and only the last is alone to its end.
_ALONE_SECONDS = 10


class Trial:
    """The quarantine sets ``begun``, and the suspect's claim sets ``over``."""

    def __init__(self) -> None:
        self.begun = trio.Event()
        self.over = trio.Event()


class Quarantine:
    """Runs executions that may be killing their process so that the right one gets the blame.

    A suspect has made no progress through several deaths of its process. Its trial is a run with
    as little else going on as can be, and lasts until it makes progress or leaves.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._turn = trio.StrictFIFOLock()
        self._open: set[Trial] = set()
        # Those that wait for their trial, or are alone in it.
        self._suspects = 0
        self._calm = trio.Event()

    @property
    def calm(self) -> bool:
        """Whether any execution may begin at once."""
        return not self._suspects

    def admit(self, execution: Execution) -> Trial | None:
        """The trial of a claimed execution, if it is a suspect."""
        if execution.crashes.count < SUSPECT_AFTER:
            return None
        if not self._suspects:
            self._calm = trio.Event()
        self._suspects += 1
        self._nursery.start_soon(self._hold, execution.crashes.count, trial := Trial())
        return trial

    async def _hold(self, crashes: int, trial: Trial) -> None:
        async with self._turn:
            seconds: float = _ALONE_SECONDS
            if crashes == SUSPECT_AFTER:
                seconds = min(1, seconds / self._suspects)
            elif crashes >= BLOCK_AFTER - 1:
                seconds = math.inf
                for other in list(self._open):
                    await other.over.wait()
            self._open.add(trial)
            trial.begun.set()
            with trio.move_on_after(seconds):
                await trial.over.wait()
        self._suspects -= 1
        if not self._suspects:
            self._calm.set()
        await trial.over.wait()
        self._open.discard(trial)

    async def wait_calm(self) -> None:
        """Keep an execution that is not a suspect out of the trials, though not for long."""
        with trio.move_on_after(_ALONE_SECONDS):
            await self._calm.wait()
