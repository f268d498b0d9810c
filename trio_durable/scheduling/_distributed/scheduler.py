"""The block that owns the processes and their jobs."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple, overload

import msgspec
import trio
from trio.lowlevel import enable_ki_protection

from ..._checks import Duration, check_count, check_duration
from ..._processes.loading import importable
from ..._processes.supervisor import Supervisor, refuse_during_import
from .._job import Job, JobEvent, SchedulerStatistics
from .._memory import check_size
from .._nursery import QuietNursery
from .._policy import Policy
from .._scheduler import DEFAULT_ARENA_SIZE, Scheduler, enclosing_job
from . import worker
from .dispatch import Dispatcher, RemoteJob
from .protocol import Functions, Settings

T = TypeVar("T")
Args = TypeVarTuple("Args")


class ProcessScheduler(Scheduler):
    """A :class:`Scheduler` across processes. :func:`open_process_scheduler` makes one."""

    def __init__(self, dispatcher: Dispatcher, nursery: trio.Nursery) -> None:
        super().__init__(dispatcher.table, nursery)
        self._dispatcher = dispatcher
        # The unfinished jobs from spawn(). While there are any, one task in the nursery stands
        # for them all: it keeps the block open, and passes the block's cancellation on.
        self._spawned: dict[RemoteJob[Any], None] = {}
        self._all_finished: trio.Event | None = None
        self._cancelling = False

    @property
    def pids(self) -> list[int]:
        """The ids of the processes that are working now."""
        return self._dispatcher.pids

    @overload
    def spawn(
        self,
        fn: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        priority: int | None = None,
        name: str | None = None,
    ) -> Job[T]: ...
    @overload
    def spawn(
        self,
        fn: Callable[[*Args], T],
        /,
        *args: *Args,
        priority: int | None = None,
        name: str | None = None,
    ) -> Job[T]: ...
    @overload
    def spawn(
        self, fn: str, /, *args: object, priority: int | None = None, name: str | None = None
    ) -> Job[Any]: ...
    @enable_ki_protection  # type: ignore[misc]  # mypy can't match *Args to Any.
    def spawn(
        self, fn: Any, /, *args: Any, priority: int | None = None, name: str | None = None
    ) -> Job[Any]:
        """As :meth:`Scheduler.spawn`, for a listed function, its name or a partial of it.

        :raises LookupError: if it is not listed.
        :raises SerializationError: if an argument doesn't fit its annotation.
        """
        self._table.check_open()
        call = self._dispatcher.functions.call(fn, args)
        job: RemoteJob[Any] = RemoteJob(self._dispatcher, call, name, priority, None, self._collect)
        if self._all_finished is None:
            self._nursery.start_soon(self._stand_for_jobs, finished := trio.Event())
            self._all_finished = finished
        self._spawned[job] = None
        job.start()
        if self._cancelling:
            job.cancel()
        return job

    @overload
    async def run(
        self,
        fn: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        priority: int | None = None,
        name: str | None = None,
    ) -> T: ...
    @overload
    async def run(
        self,
        fn: Callable[[*Args], T],
        /,
        *args: *Args,
        priority: int | None = None,
        name: str | None = None,
    ) -> T: ...
    @overload
    async def run(
        self, fn: str, /, *args: object, priority: int | None = None, name: str | None = None
    ) -> Any: ...
    @enable_ki_protection  # type: ignore[misc]
    async def run(
        self, fn: Any, /, *args: Any, priority: int | None = None, name: str | None = None
    ) -> Any:
        """As :meth:`Scheduler.run`, for what :meth:`spawn` takes.

        :raises WorkerDied: if its process ends first.
        """
        self._table.check_open()
        call = self._dispatcher.functions.call(fn, args)
        job: RemoteJob[Any] = RemoteJob(self._dispatcher, call, name, priority, enclosing_job())
        job.start()
        try:
            await job.wait()
        except BaseException as interruption:
            await _cancel_and_wait([job])
            # As on a local scheduler, an error in its cleanup takes a cancellation's place.
            if job.error is None or not isinstance(interruption, trio.Cancelled):
                raise
        return job.unwrap()

    def statistics(self) -> SchedulerStatistics:
        """Return the sums over all the processes, as of their latest reports."""
        return self._dispatcher.statistics()

    @enable_ki_protection
    async def _stand_for_jobs(self, all_finished: trio.Event) -> None:
        try:
            await all_finished.wait()
        except trio.Cancelled:
            self._cancelling = True
            for job in list(self._spawned):
                job.cancel()
            with trio.CancelScope(shield=True):
                await all_finished.wait()
            raise

    def _collect(self, job: RemoteJob[Any]) -> None:
        del self._spawned[job]
        if job.error is not None:
            self._nursery.start_soon(_raise, job.error)
            self._nursery.cancel_scope.cancel()  # Now, before anyone reads the job's result.
        if not self._spawned and self._all_finished is not None:
            self._all_finished.set()
            self._all_finished = None


@enable_ki_protection
async def _raise(error: BaseException) -> None:
    raise error


async def _cancel_and_wait(jobs: list[Job[Any]]) -> None:
    for job in jobs:
        job.cancel()
    with trio.CancelScope(shield=True):
        for job in jobs:
            await job.wait()


@contextlib.asynccontextmanager
@enable_ki_protection
async def open_process_scheduler(
    functions: str,
    *,
    size: int | None = None,
    boost: float = 5,
    rate: float = 2.0,
    tracer: Callable[[JobEvent], object] | None = None,
    arena_size: int = DEFAULT_ARENA_SIZE,
    shared_arenas: bool = False,
    converter: str | None = None,
    grace: Duration = 5,
) -> AsyncIterator[ProcessScheduler]:
    """Open a :class:`ProcessScheduler` for an ``async with`` block, which waits for its jobs.

    The block begins when every process is ready. One that dies is replaced, and if this one is
    killed they follow within three seconds. Other options are as for :func:`open_scheduler`.

    The backlog stays in this process and gains priority as it waits, so a job that must always
    overtake it needs more than ``boost`` levels more. If no process is left and none can start
    within ten minutes, the backlog raises :exc:`WorkerDied`. Programs that jobs have started are
    killed with their process, unless they have a process group of their own. At the end, abandoned
    jobs have a second, and a process that hasn't exited after six is killed.

    :param functions: ``"package.module:name"`` of a list of functions, async or plain. This
        process and each of the others import it. A script that names ``__main__`` needs a guard.
    :param size: The number of processes; by default, one for each core.
    :param converter: Such a reference to a converter from ``make_converter()``, or to a function
        that gives one.
    :param grace: How long a cancelled job is waited for. It then counts as cancelled, and is left
        to run until the block ends.
    :raises ImportError: With the traceback, if a reference can't be loaded.
    :raises SerializationError: If a function has an annotation whose values can't cross.
    """
    refuse_during_import("a process scheduler")
    size = (os.cpu_count() or 1) if size is None else check_count(size, "size")
    policy = Policy(boost, rate)
    settings = Settings(
        functions=importable(functions, "functions"),
        converter=None if converter is None else importable(converter, "converter"),
        boost=boost,
        rate=rate,
        traced=tracer is not None,
        arena_size=check_size(arena_size),
        shared_arenas=bool(shared_arenas),
    )
    grace = check_duration(grace, "grace")
    dispatcher = Dispatcher(Functions(functions, converter), policy, tracer, grace)
    table = dispatcher.table
    supervisor = Supervisor(
        worker.serve,
        msgspec.to_builtins(settings),
        grace=0,
        attend=dispatcher.attend,
        on_failed_restart=dispatcher.fail_backlog,
    )
    async with supervisor.running(size):
        try:
            async with QuietNursery() as nursery:
                yield ProcessScheduler(dispatcher, nursery)
            # What is left is under run(), in tasks outside the block, and needs the processes.
            table.closed = True
            for job in [] if nursery.cancel_scope.cancel_called else list(table.jobs.values()):
                await job.wait()
        finally:
            table.closed = True
            await _cancel_and_wait(list(table.jobs.values()))
