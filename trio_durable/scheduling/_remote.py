"""The scheduler across processes, on the parent's side. Each child runs `_served`.

The backlog stays here, in order of priority, and a process is sent only a little ahead of what it
can begin. So an urgent job has little in front of it, and work goes to whoever is free.
"""

import contextlib
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from time import perf_counter
from typing import Any, TypeVar, TypeVarTuple, overload

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from .._checks import Duration, check_count, check_duration
from .._errors import DurableError, SerializationError
from .._processes.loading import importable
from .._processes.supervisor import Link, Supervisor, refuse_during_import, sendable
from . import _served as served
from ._job import (
    Job,
    JobEvent,
    JobStatus,
    JobTable,
    PriorityStatistics,
    SchedulerStatistics,
    add_statistics,
    logger,
)
from ._memory import check_size
from ._policy import PRIORITIES, Policy, WaitQueue
from ._scheduler import DEFAULT_ARENA_SIZE, QuietNursery, Scheduler, enclosing_job

T = TypeVar("T")
Args = TypeVarTuple("Args")

# A process runs plain jobs one at a time, and is sent about this many microseconds of them: enough
# to cover the round trip for more. A function that has not been timed counts as all of it.
_BUDGET = 20_000
_LEAST_COST = 40
# Async jobs all run at once, so one counts only until it has begun, and only at its own priority.
_ASYNC_COST = _BUDGET // 128
# Arguments that are waiting for the socket can't be overtaken.
_UNSENT_BYTES = 1 << 18
# Between a process's exit and the end of its socket, which a fork of it can hold open.
_LAST_WORDS_SECONDS = 0.5


class WorkerDied(DurableError):
    """The process that had the job has ended. The job may have done some or all of its work."""


class RemoteJob(Job[Any]):
    """It has no task of its own, and finishes when its call and its children have ended.

    Until its call ends, that is with a worker, in the backlog, or (if paused) in neither.
    """

    worker: "_Worker | None" = None
    # Its priority and pause as the worker has them, and how many changes that has been sent.
    told = (0, False)
    controls = 0
    # What it adds to the work that is ahead there, and at which priority.
    cost = charged_at = 0

    def __init__(
        self,
        dispatcher: "_Dispatcher",
        call: tuple[object, tuple[Any, ...]],
        name: str | None,
        priority: int | None,
        parent: Job[Any] | None,
        on_finish: "Callable[[RemoteJob], None]" = lambda job: None,
    ) -> None:
        self.function, self.arguments = dispatcher.functions.encode(*call)
        super().__init__(dispatcher, str(name or self.function.name), priority, parent)
        # None once it has ended. A shared arena in it must stay open until it has been attached.
        self.call: object = call
        self.backlog = dispatcher.backlogs[self.function.is_async]
        self.queued_at = perf_counter()
        self._dispatcher = dispatcher
        self._on_finish = on_finish
        self._outcome = JobStatus.COMPLETED
        self._child_errors: list[BaseException] = []
        self.apply_controls()
        self.register()

    @enable_ki_protection
    def spawn(  # type: ignore[override]  # It takes names and plain functions as well.
        self, fn: Any, /, *args: Any, priority: int | None = None, name: str | None = None
    ) -> Job[Any]:
        if self.finished:
            raise RuntimeError(f"job {self.name!r} has finished, so it can't have a new child")
        child = RemoteJob(self._dispatcher, (fn, args), name, priority, self, self._collect)
        if self.unwinding:
            child.cancel()
        return child

    @enable_ki_protection
    def cancel(self) -> None:
        family = [self]
        for job in family:
            family.extend(child for child in job.children if isinstance(child, RemoteJob))
        # All are marked first, or a child would show as resumed when its parent's pause lifts.
        family = [job for job in family if not job.finished and not job.unwinding]
        for job in family:
            job.unwinding = True
        for job in family:
            job.stop_call()
        self.refresh()

    def stop_call(self) -> None:
        """The part of `cancel` that concerns this job alone."""
        if self.call is None or self.children:
            self._outcome = JobStatus.CANCELLED
        if self.worker is None:
            self.call_ended(JobStatus.CANCELLED)
        elif self.call is not None:
            self._dispatcher.cancel(self, self.worker)

    def apply_controls(self) -> None:
        if self.call is None:
            return
        if (worker := self.worker) is None:
            self.backlog.discard(self)
            if not self.held:
                self.backlog.add(self, self.priority, perf_counter())
                self._dispatcher.dispatch_soon()
        elif self.told != (self.priority, self.held):
            # An async job that is held back there mustn't keep others out.
            worker.charge(self, 0 if self.function.is_async else self.cost)
            self.told, self.controls = (self.priority, self.held), self.controls + 1
            worker.post(served.Control(self.id, *self.told, self.controls))

    def follow(self, change: served.Control) -> None:
        """Take on a change that the job has made to itself."""
        # A change of ours that crossed with this on the way has since overridden it there.
        if change.count == self.controls and self.call is not None:
            self.told = change.priority, change.held
            if change.priority != self.priority:
                self.set_priority(change.priority)
            if change.held != self.held:
                (self.pause if change.held else self.resume)()
                self.apply_controls()  # It stays held if an ancestor is.

    def call_ended(self, status: JobStatus, outcome: Any = None) -> None:
        """Take the value or the error of its own call."""
        if self.call is None:
            return  # It was ended without waiting for its worker.
        self.call, self.arguments = None, b""
        self.backlog.discard(self)
        if status is JobStatus.COMPLETED:
            self.value = outcome
        else:
            self.error, self._outcome = outcome, status
            if self.children:
                self.cancel()
        # A loop and not recursion, as each of a long line of parents may wait only for its child.
        job: Job[Any] | None = self
        while isinstance(job, RemoteJob):
            job = job.finish_if_done()

    def finish_if_done(self) -> Job[Any] | None:
        """If nothing is left to wait for, finish, and give the parent."""
        if self.finished or self.call is not None or self.children:
            return None
        if self._child_errors:
            errors = [*self._child_errors, *([] if self.error is None else [self.error])]
            self.error = BaseExceptionGroup(f"errors in the children of {self.name!r}", errors)
        parent = self.parent
        self.finish(self._outcome if self.error is None else JobStatus.FAILED)
        self._on_finish(self)
        return parent

    def _collect(self, child: "RemoteJob") -> None:
        if child.error is not None:
            self._child_errors.append(child.error)
            self.cancel()


@attrs.define(eq=False)
class _Worker:
    """The parent's record of one process."""

    process: trio.Process
    nursery: trio.Nursery = attrs.field(init=False)
    jobs: dict[int, RemoteJob] = attrs.Factory(dict)
    plain_jobs: int = 0
    # The costs of its plain jobs and of its async ones, each by priority.
    ahead: list[list[int]] = attrs.Factory(lambda: [[0 for _ in PRIORITIES] for _ in range(2)])
    outbox: list[served.Command] = attrs.Factory(list)
    unsent_bytes: int = 0
    wakeup: served.Wakeup = attrs.Factory(served.Wakeup)
    recalling: bool = False
    statistics: SchedulerStatistics | None = None

    def post(self, command: served.Command) -> None:
        self.outbox.append(command)
        self.wakeup.set()

    def has_room(self, job: RemoteJob) -> bool:
        """Whether the job would begin there soon."""
        if job.function.is_async:
            ahead = self.ahead[True][job.priority]
        else:  # Less urgent jobs will be overtaken there, unless the only one is already running.
            ahead = sum(self.ahead[False][job.priority if self.plain_jobs > 1 else 0 :])
        return ahead < _BUDGET and self.unsent_bytes < _UNSENT_BYTES

    def load(self, is_async: bool = False) -> tuple[int, int]:
        """What to keep even among processes. Plain jobs wait only for each other."""
        return 0 if is_async else self.plain_jobs, len(self.jobs)

    def charge(self, job: RemoteJob, cost: int) -> None:
        ahead = self.ahead[job.function.is_async]
        ahead[job.charged_at] -= job.cost
        job.charged_at, job.cost = job.priority, cost
        ahead[job.priority] += cost

    def take(self, job: RemoteJob, cost: int) -> None:
        job.worker, job.told = self, (job.priority, False)
        self.jobs[job.id] = job
        self.plain_jobs += not job.function.is_async
        self.unsent_bytes += len(job.arguments)
        self.charge(job, cost)
        call = job.function.name, job.arguments
        self.post(served.StartJob(job.id, *call, sendable(job.name), job.priority, job.queued_at))

    def release(self, id: int) -> RemoteJob:
        job = self.jobs.pop(id)
        job.worker = None
        self.plain_jobs -= not job.function.is_async
        self.charge(job, 0)
        return job


class _Dispatcher(JobTable):
    """Runs the calls of its jobs on the processes that it is given to `attend`."""

    def __init__(
        self,
        functions: served.Functions,
        policy: Policy,
        tracer: Callable[[JobEvent], object] | None,
        grace: float,
    ) -> None:
        super().__init__(tracer)
        self.functions = functions
        self.workers: list[_Worker] = []
        # Apart, so that async jobs don't wait behind a plain one for which no process has room.
        self.backlogs = {is_async: WaitQueue[RemoteJob](policy) for is_async in (True, False)}
        self._grace = grace
        self._dispatch_due = False
        self._costs: dict[served.ListedFunction, int] = {}  # A moving average, in microseconds.
        # Of processes that have ended.
        self._past = self.count(PriorityStatistics(0) for _ in PRIORITIES)

    def statistics(self) -> SchedulerStatistics:
        """What the workers last reported, and what is still here."""
        queued = (sum(it.count(level) for it in self.backlogs.values()) for level in PRIORITIES)
        reports = [worker.statistics for worker in self.workers if worker.statistics]
        return add_statistics([self.count(map(PriorityStatistics, queued)), self._past, *reports])

    def fail_backlog(self, problem: DurableError) -> None:
        """A replacement can't start. If no process is left either, don't keep jobs waiting."""
        for job in [] if self.workers else list(self.jobs.values()):
            if isinstance(job, RemoteJob) and job.backlog.discard(job):
                error = WorkerDied(f"no process is left to run {job.name!r}: {problem}")
                job.call_ended(JobStatus.FAILED, error)

    def cancel(self, job: RemoteJob, worker: _Worker) -> None:
        """Ask a worker to end a call, unless that worker is about to be found dead."""
        if worker in self.workers:
            worker.post(served.Cancel(job.id))
            worker.nursery.start_soon(self._abandon_when_overdue, job, worker.process.pid)

    def dispatch_soon(self) -> None:
        """Have the first sender that runs dispatch, so that the jobs of one tick go together."""
        if not self._dispatch_due:
            self._dispatch_due = True
            for worker in self.workers:
                worker.wakeup.set()

    async def attend(self, process: trio.Process, link: Link) -> None:
        """Give work to a process until it ends, and then fail the jobs that it had."""
        worker = _Worker(process)
        try:
            async with trio.open_nursery() as worker.nursery:
                self.workers.append(worker)
                self._dispatch_due = True
                worker.nursery.start_soon(self._send, worker, link)
                worker.nursery.start_soon(self._watch_exit, worker)
                while report := await link.receive(tuple[list[served.News], SchedulerStatistics]):
                    self._read(worker, *report)
                self._unregister(worker)
                with trio.move_on_after(_LAST_WORDS_SECONDS):
                    await process.wait()
                worker.nursery.cancel_scope.cancel()
        finally:
            self._unregister(worker)
            self._fail_jobs_of(worker)

    def _dispatch(self) -> None:
        self._dispatch_due, now = False, perf_counter()
        for is_async, backlog in self.backlogs.items():
            while backlog:
                job = backlog.peek(now)
                if not (free := [it for it in self.workers if it.has_room(job)]):
                    break
                cost = _ASYNC_COST if is_async else self._costs.get(job.function, _BUDGET)
                min(free, key=lambda it: it.load(is_async)).take(backlog.pop(now), cost)
        # Jobs can take far longer than their function's last did, and leave one process with all.
        if any(not worker.plain_jobs for worker in self.workers):
            busiest = max(self.workers, key=_Worker.load)
            if busiest.plain_jobs > 1 and not busiest.recalling:
                busiest.recalling = True
                busiest.post(served.Recall())

    @enable_ki_protection
    async def _send(self, worker: _Worker, link: Link) -> None:
        while True:
            if self._dispatch_due:
                self._dispatch()
            if worker.outbox:
                batch, worker.outbox, size = worker.outbox, [], worker.unsent_bytes
                if not await link.send(batch):
                    return self._unregister(worker)
                if worker.unsent_bytes >= _UNSENT_BYTES:
                    self.dispatch_soon()
                worker.unsent_bytes -= size
            await worker.wakeup.wait()

    def _read(self, worker: _Worker, news: list[served.News], totals: SchedulerStatistics) -> None:
        worker.statistics = totals
        for each in news:
            if isinstance(each, served.Ended):
                self._read_outcome(worker.release(each.id), each)
            elif isinstance(each, served.Begun):
                worker.charge(worker.jobs[each.id], 0)
            elif isinstance(each, served.Control):
                worker.jobs[each.id].follow(each)
            elif isinstance(each, served.HandedBack):
                worker.recalling = False
                for job in map(worker.release, each.ids):
                    (job.stop_call if job.unwinding else job.apply_controls)()
            elif (own := self.jobs.get((event := each.event).job_id)) is not None:
                own.trace(event.kind, event.priority, event.waited, event.ran)
            else:
                self.trace(attrs.evolve(event, time=trio.current_time()))
        self.dispatch_soon()

    def _read_outcome(self, job: RemoteJob, ended: served.Ended) -> None:
        function, status, outcome = job.function, ended.status, None
        if not function.is_async:
            cost = min(_LEAST_COST + int(ended.ran * 1e6), 2 * _BUDGET)
            self._costs[function] = (3 * self._costs.get(function, cost) + cost) // 4
        try:
            if status is JobStatus.COMPLETED:
                outcome = function.signature.result.decode(ended.data)
            elif status is JobStatus.FAILED:
                outcome = self.functions.codec.decode_error(ended.data)
        except SerializationError as error:
            status, outcome = JobStatus.FAILED, error
        job.call_ended(status, outcome)

    @enable_ki_protection
    async def _abandon_when_overdue(self, job: RemoteJob, pid: int) -> None:
        """Its place stays taken. The grace is in real seconds, also under a mock clock."""
        deadline = perf_counter() + self._grace
        while job.call is not None and (left := deadline - perf_counter()) > 0:
            with trio.move_on_after(left):
                await job.wait()
        if job.call is not None:
            logger.warning(
                "job %r has not ended %g s after it was cancelled; it counts as cancelled, and is "
                "left running in process %d",
                *(job.name, self._grace, pid),
            )
            job.call_ended(JobStatus.CANCELLED)

    @enable_ki_protection
    async def _watch_exit(self, worker: _Worker) -> None:
        await worker.process.wait()
        self._unregister(worker)
        worker.nursery.cancel_scope.relative_deadline = _LAST_WORDS_SECONDS

    def _unregister(self, worker: _Worker) -> None:
        """Send it no more."""
        if worker in self.workers:
            self.workers.remove(worker)
            self.dispatch_soon()

    def _fail_jobs_of(self, worker: _Worker) -> None:
        if worker.statistics is not None:
            levels = add_statistics([self._past, worker.statistics]).priorities
            idle = {priority: attrs.evolve(level, queued=0) for priority, level in levels.items()}
            self._past = SchedulerStatistics(0, 0, idle)
        if (status := worker.process.returncode) is None:
            how = "stopped answering"
        elif status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        else:
            how = f"exited with status {status}"
        # Jobs that the first failure goes on to cancel have died all the same.
        for job in list(worker.jobs.values()):
            message = f"process {worker.process.pid} {how} while it had the job {job.name!r}"
            job.call_ended(JobStatus.FAILED, WorkerDied(message))


class ProcessScheduler(Scheduler):
    """A :class:`Scheduler` across processes. :func:`open_process_scheduler` makes one."""

    def __init__(self, dispatcher: _Dispatcher, nursery: trio.Nursery) -> None:
        super().__init__(dispatcher, nursery)
        self._dispatcher = dispatcher
        # The unfinished jobs from spawn(). While there are any, one task in the nursery stands
        # for them all: it keeps the block open, and passes the block's cancellation on.
        self._spawned: dict[RemoteJob, None] = {}
        self._all_finished: trio.Event | None = None
        self._cancelling = False

    @property
    def pids(self) -> list[int]:
        """The ids of the processes that are working now."""
        return [worker.process.pid for worker in self._dispatcher.workers]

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
        job = RemoteJob(self._dispatcher, (fn, args), name, priority, None, self._collect)
        self._spawned[job] = None
        if self._all_finished is None:
            self._all_finished = trio.Event()
            self._nursery.start_soon(self._stand_for_jobs, self._all_finished)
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
        job = RemoteJob(self._dispatcher, (fn, args), name, priority, enclosing_job())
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

    def _collect(self, job: RemoteJob) -> None:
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
    settings = {
        "functions": importable(functions, "functions"),
        "converter": None if converter is None else importable(converter, "converter"),
        "boost": boost,
        "rate": rate,
        "traced": tracer is not None,
        "arena_size": check_size(arena_size),
        "shared_arenas": bool(shared_arenas),
    }
    policy, grace = Policy(boost, rate), check_duration(grace, "grace")
    table = _Dispatcher(served.Functions(functions, converter), policy, tracer, grace)
    supervisor = Supervisor(served.serve, settings, 0, table.attend, table.fail_backlog)
    async with supervisor.running(size):
        try:
            async with QuietNursery() as nursery:
                yield ProcessScheduler(table, nursery)
            # What is left is under run(), in tasks outside the block, and needs the processes.
            table.closed = True
            for job in [] if nursery.cancel_scope.cancel_called else list(table.jobs.values()):
                await job.wait()
        finally:
            table.closed = True
            await _cancel_and_wait(list(table.jobs.values()))
