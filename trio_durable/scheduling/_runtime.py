"""What the jobs of one local scheduler share."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ._arena import Arena, check_size
from ._gate import Gate
from ._policy import Policy
from ._tracing import JobEvent, PriorityStatistics, SchedulerStatistics
from ._tree import Registry

DEFAULT_ARENA_SIZE = 1 << 20
_IDLE_ARENAS = 16


class Runtime(Registry):
    """It owns no task, so jobs that belong to other nurseries can outlive the scheduler's block."""

    def __init__(
        self,
        policy: Policy,
        tracer: Callable[[JobEvent], object] | None = None,
        arena_size: int = DEFAULT_ARENA_SIZE,
        shared_arenas: bool = False,
    ) -> None:
        super().__init__(tracer)
        self.gate = Gate(policy)
        self._new_arena = partial(Arena, check_size(arena_size), shared=shared_arenas)
        self._idle_arenas: list[Arena] = []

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
        return SchedulerStatistics(
            jobs=len(self.jobs),
            paused=self.paused,
            priorities={
                priority: PriorityStatistics(
                    queued=self.gate.queued(priority),
                    steps=totals.steps,
                    total_wait=totals.total_wait,
                    max_wait=totals.max_wait,
                    run_time=totals.run_time,
                )
                for priority, totals in enumerate(self.gate.totals)
            },
        )
