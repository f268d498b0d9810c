"""The block that owns jobs."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from types import TracebackType
from typing import Any, TypeVar, TypeVarTuple

import trio
from trio.lowlevel import enable_ki_protection

from ._job import Job
from ._local_job import LocalJob, enclosing_job
from ._nursery import QuietNursery
from ._policy import Policy
from ._runtime import DEFAULT_ARENA_SIZE, Runtime
from ._tracing import JobEvent, SchedulerStatistics
from ._tree import Registry

T = TypeVar("T")
Args = TypeVarTuple("Args")

_innermost: ContextVar[Runtime | None] = ContextVar("trio_durable.scheduling", default=None)


def enclosing_runtime() -> Runtime | None:
    """That of the innermost open scheduler around the calling code, or else of its job."""
    runtime = _innermost.get()
    if runtime is not None and not runtime.closed:
        return runtime
    job = enclosing_job()
    return None if job is None else job.runtime


class Scheduler(ABC):
    """Runs jobs by priority. :func:`open_scheduler` makes one."""

    def __init__(self, registry: Registry, nursery: trio.Nursery) -> None:
        self._registry = registry
        self._nursery = nursery

    @property
    def cancel_scope(self) -> trio.CancelScope:
        """The scope around the block's body and every job from :meth:`spawn`."""
        return self._nursery.cancel_scope

    @abstractmethod
    def spawn(
        self,
        fn: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        priority: int | None = None,
        name: str | None = None,
    ) -> Job[T]:
        """Start ``fn(*args)`` as a job. The block waits for it, and its failure cancels the rest.

        ``priority`` is 0 (last) to 10 (first); by default the calling job's, or else 5.

        :raises RuntimeError: if the scheduler's block has ended.
        """

    @abstractmethod
    async def run(
        self,
        fn: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        priority: int | None = None,
        name: str | None = None,
    ) -> T:
        """Run ``fn(*args)`` as a job of the caller's, and return its value or raise its error.

        Cancelling the caller cancels it, and its failure touches no other job. Called from a job,
        it is that job's child.

        :raises JobCancelled: if :meth:`Job.cancel` stopped it.
        :raises RuntimeError: if the scheduler's block has ended.
        """

    @abstractmethod
    def statistics(self) -> SchedulerStatistics:
        """Return the queue depth, waits and run time at each priority."""

    def job(self, id: int) -> Job[Any]:
        """Return the unfinished job of this scheduler that has this :attr:`Job.id`.

        :raises LookupError: if there is none.
        """
        if not isinstance(id, int) or isinstance(id, bool):
            raise LookupError(f"a job's id is an int, got {type(id).__name__}: convert it first")
        try:
            return self._registry.jobs[id]
        except KeyError:
            raise LookupError(
                f"this scheduler has no unfinished job with the id {id}: "
                "keep the Job itself to read its result afterwards"
            ) from None


class _LocalScheduler(Scheduler):
    def __init__(self, runtime: Runtime, nursery: trio.Nursery) -> None:
        super().__init__(runtime, nursery)
        self._runtime = runtime

    @enable_ki_protection
    def spawn(
        self,
        fn: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        priority: int | None = None,
        name: str | None = None,
    ) -> Job[T]:
        self._runtime.check_open()
        job: LocalJob[T] = LocalJob(self._runtime, name or fn, priority, None)
        job.start(self._nursery, fn, args)
        return job

    @enable_ki_protection
    async def run(
        self,
        fn: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        priority: int | None = None,
        name: str | None = None,
    ) -> T:
        self._runtime.check_open()
        job: LocalJob[T] = LocalJob(
            self._runtime, name or fn, priority, enclosing_job(), keeps=BaseException
        )
        try:
            async with QuietNursery() as nursery:
                job.start(nursery, fn, args)
        except BaseExceptionGroup as group:
            # The job keeps its errors, so this is a Ctrl-C that trio delivered to the nursery.
            for error in group.exceptions:
                if isinstance(error, KeyboardInterrupt):
                    raise error from None
            raise
        return job.unwrap()

    def statistics(self) -> SchedulerStatistics:
        return self._runtime.statistics()


class _SchedulerBlock:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._nursery = QuietNursery()

    @enable_ki_protection
    async def __aenter__(self) -> Scheduler:
        scheduler = _LocalScheduler(self._runtime, await self._nursery.__aenter__())
        self._outer = _innermost.get()
        _innermost.set(self._runtime)
        return scheduler

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        try:
            return await self._nursery.__aexit__(kind, error, traceback)
        finally:
            _innermost.set(self._outer)
            self._runtime.close()


def open_scheduler(
    *,
    boost: float = 5,
    rate: float = 2.0,
    tracer: Callable[[JobEvent], object] | None = None,
    arena_size: int = DEFAULT_ARENA_SIZE,
    shared_arenas: bool = False,
) -> AbstractAsyncContextManager[Scheduler]:
    """Open a :class:`Scheduler` for an ``async with`` block, which waits for its jobs.

    Failures of jobs come out in an :exc:`ExceptionGroup`, as from a nursery. An error of the
    body alone comes out as itself.

    :param boost: The most that waiting adds to a priority. 0 makes priorities strict, so that low
        ones can starve.
    :param rate: How fast, per second, it is added: ``boost * (1 - exp(-rate * wait))``.
    :param tracer: A plain function, called with each :class:`JobEvent`. One that raises is logged
        and switched off.
    :param arena_size: The size in bytes of each job's :func:`current_arena`.
    :param shared_arenas: Whether other processes can attach to those arenas.
    """
    return _SchedulerBlock(Runtime(Policy(boost, rate), tracer, arena_size, shared_arenas))
