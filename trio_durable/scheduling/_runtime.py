"""What the jobs of one scheduler share."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ._arena import Arena, check_size
from ._gate import Gate
from ._policy import Policy
from ._status import JobStatus
from ._tracing import JobEvent, PriorityStatistics, SchedulerStatistics

DEFAULT_ARENA_SIZE = 1 << 20
_IDLE_ARENAS = 16

logger = logging.getLogger("trio_durable.scheduling")


class Runtime:
    """It owns no task, so jobs that belong to other nurseries can outlive the scheduler's block."""

    def __init__(
        self,
        policy: Policy,
        tracer: Callable[[JobEvent], object] | None = None,
        arena_size: int = DEFAULT_ARENA_SIZE,
        shared_arenas: bool = False,
    ) -> None:
        if tracer is not None and (not callable(tracer) or inspect.iscoroutinefunction(tracer)):
            raise TypeError(f"tracer must be a plain (not async) function, got {tracer!r}")
        self.gate = Gate(policy)
        self.tracer = tracer
        self.statuses: Counter[JobStatus] = Counter()
        self.closed = False
        self._new_arena = partial(Arena, check_size(arena_size), shared=shared_arenas)
        self._idle_arenas: list[Arena] = []

    def trace(self, event: JobEvent) -> None:
        if self.tracer is None:
            return
        try:
            self.tracer(event)
        except Exception:
            logger.exception("The tracer %r failed and has been switched off", self.tracer)
            self.tracer = None

    def lease_arena(self) -> Arena:
        try:
            return self._idle_arenas.pop()
        except IndexError:
            return self._new_arena()

    def return_arena(self, arena: Arena) -> None:
        # An arena whose bytes something still holds is left to that holder and never reused.
        with suppress(BufferError):
            if self.closed or arena.closed or len(self._idle_arenas) >= _IDLE_ARENAS:
                arena.close()
            else:
                arena.reset()
                self._idle_arenas.append(arena)

    def close(self) -> None:
        self.closed = True
        while self._idle_arenas:
            self._idle_arenas.pop().close()

    def statistics(self) -> SchedulerStatistics:
        levels = self.gate.queue.levels
        paused = self.statuses[JobStatus.PAUSED]
        return SchedulerStatistics(
            jobs=self.statuses[JobStatus.RUNNING] + paused,
            paused=paused,
            priorities={
                priority: PriorityStatistics(
                    queued=len(levels.get(priority, ())),
                    steps=totals.steps,
                    total_wait=totals.total_wait,
                    max_wait=totals.max_wait,
                    run_time=totals.run_time,
                )
                for priority, totals in enumerate(self.gate.totals)
            },
        )
