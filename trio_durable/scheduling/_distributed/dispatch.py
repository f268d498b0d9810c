"""The parent's side of jobs in other processes: choosing a process for each, and hearing its news.

The backlog stays here, in order of priority, and a process is sent only a little ahead of what it
can begin. So an urgent job has little in front of it, and work goes to whoever is free.
"""

import contextlib
import logging
import signal
import time
from collections import OrderedDict
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from ..._errors import DurableError, SerializationError
from .._job import Job, JobEvent, JobStatus, JobTable, SchedulerStatistics, add_statistics
from .._policy import PRIORITIES, Policy, WaitQueue
from . import protocol
from .protocol import (
    Changed,
    EncodedCall,
    Ended,
    Functions,
    ListedFunction,
    Report,
    StartJob,
    Wakeup,
)

T = TypeVar("T")
logger = logging.getLogger("trio_durable.scheduling")


class WorkerDied(DurableError):
    """The process that had the job has ended. The job may have done some or all of its work."""


class RemoteJob(Job[T]):
    """It has no task of its own, and finishes when its call and its children have ended.

    Until its call ends, that is with a worker, in the backlog, or (if paused) in neither.

    :param on_finish: Called when it has finished.
    """

    worker: "ProcessLoad | None" = None
    queued = False
    # As the backlog or the worker has them. They are the job's, except while it is being updated.
    placed_priority = 0
    placed_held = False
    cost = 0  # What it adds to the worker's plain_costs.
    controls = 0  # How many Control messages the worker has been sent for it.

    def __init__(
        self,
        dispatcher: "Dispatcher",
        call: EncodedCall,
        name: str | None,
        priority: int | None,
        parent: Job[Any] | None,
        on_finish: "Callable[[RemoteJob[Any]], None] | None" = None,
    ) -> None:
        super().__init__(dispatcher.table, str(name or call.function.name), priority, parent)
        self.call: EncodedCall | None = call  # None once the call has ended.
        self.function = call.function
        self.queued_at = perf_counter()
        self._dispatcher = dispatcher
        self._on_finish = on_finish
        self._outcome = JobStatus.COMPLETED
        self._child_errors: list[BaseException] = []

    def start(self) -> None:
        """Join the scheduler, and queue the call."""
        self._dispatcher.enqueue(self)
        self.register()

    @enable_ki_protection
    def spawn(  # type: ignore[override]  # It takes names and plain functions as well.
        self, fn: Any, /, *args: Any, priority: int | None = None, name: str | None = None
    ) -> Job[Any]:
        """Start a child, which may run in any of the processes."""
        if self.finished:
            raise RuntimeError(f"job {self.name!r} has finished, so it can't have a new child")
        call = self._dispatcher.functions.call(fn, args)
        child: RemoteJob[Any] = RemoteJob(
            self._dispatcher, call, name, priority, self, self._collect
        )
        child.start()
        if self.unwinding:
            child.cancel()
        return child

    @enable_ki_protection
    def cancel(self) -> None:
        """Cancel its call and those of its descendants."""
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
        if self.call is not None:
            self._dispatcher.cancel(self)

    def apply_controls(self) -> None:
        """Pass a change on."""
        if self.call is not None:
            self._dispatcher.update(self)

    def call_ended(self, status: JobStatus, outcome: Any = None) -> None:
        """Take the value or the error of its own call."""
        if self.call is None:
            return  # It was ended without waiting for its worker.
        self.call = None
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
        if self._on_finish is not None:
            self._on_finish(self)
        return parent

    def _collect(self, child: "RemoteJob[Any]") -> None:
        if child.error is not None:
            self._child_errors.append(child.error)
            self.cancel()


# A process runs plain jobs one at a time, and is sent about this many microseconds of them: enough
# to cover the round trip for more. A function that has not been timed counts as all of it.
PLAIN_BUDGET = 20_000
LEAST_COST = 40
# Async jobs all run at once, so the limit is only on those of one priority that have yet to begin.
_ASYNC_WINDOW = 128
# Arguments that are waiting for the socket can't be overtaken.
UNSENT_BYTES = 1 << 18


class ProcessLoad:
    """The parent's record of one process."""

    def __init__(self, process: trio.Process) -> None:
        self.process = process
        self.jobs: dict[int, RemoteJob[Any]] = {}
        self.outbox: list[protocol.Command] = []
        self.unsent_bytes = 0
        self.wakeup = Wakeup()
        self.plain_jobs = 0
        self.plain_costs = [0 for _ in PRIORITIES]
        # Running totals, by the priority that each job was sent with.
        self.async_jobs_sent = [0 for _ in PRIORITIES]
        self.async_jobs_begun = [0 for _ in PRIORITIES]
        self.recalling = False
        # Cancelled jobs that have not ended, oldest first, and when their grace runs out.
        self.unwinding: OrderedDict[RemoteJob[Any], float] = OrderedDict()
        self.unwinding_began = Wakeup()
        self.statistics: SchedulerStatistics | None = None

    def post(self, command: protocol.Command) -> None:
        """Queue a command for the socket."""
        self.outbox.append(command)
        self.wakeup.set()

    def has_room(self, job: RemoteJob[Any]) -> bool:
        """Whether the job would begin there soon."""
        if self.unsent_bytes >= UNSENT_BYTES:
            return False
        if job.function.is_async:
            level = job.placed_priority
            return self.async_jobs_sent[level] - self.async_jobs_begun[level] < _ASYNC_WINDOW
        # Less urgent jobs will be overtaken there, unless the only one is already running.
        ahead = self.plain_costs[job.placed_priority if self.plain_jobs > 1 else 0 :]
        return sum(ahead) < PLAIN_BUDGET

    def release(self, id: int) -> RemoteJob[Any]:
        """Take a job off its account."""
        job = self.jobs.pop(id)
        job.worker = None
        if self.unwinding:
            self.unwinding.pop(job, None)
        if not job.function.is_async:
            self.plain_jobs -= 1
            self.plain_costs[job.placed_priority] -= job.cost
        return job


def async_load(worker: ProcessLoad) -> int:
    """What to keep even among processes, as async jobs are placed."""
    return len(worker.jobs)


def plain_load(worker: ProcessLoad) -> tuple[int, int]:
    """The same for plain jobs, which wait for each other and not for async ones."""
    return worker.plain_jobs, len(worker.jobs)


# Between a process's exit and the end of its socket, which a fork of it can hold open.
_LAST_WORDS_SECONDS = 0.5


class Dispatcher:
    """Runs the calls of `RemoteJob`s on the processes that it is given to `attend`."""

    def __init__(
        self,
        functions: Functions,
        policy: Policy,
        tracer: Callable[[JobEvent], object] | None,
        grace: float,
    ) -> None:
        self.functions = functions
        self.table = JobTable(tracer)
        self._grace = grace
        self._workers: list[ProcessLoad] = []
        # Apart, so that async jobs don't wait behind a plain one for which no process has room.
        self._async_backlog: WaitQueue[RemoteJob[Any]] = WaitQueue(policy)
        self._plain_backlog: WaitQueue[RemoteJob[Any]] = WaitQueue(policy)
        self._dispatch_due = False
        self._costs: dict[ListedFunction, int] = {}  # A moving average, in microseconds.
        self._past_statistics = add_statistics([])  # Of processes that have ended.

    @property
    def pids(self) -> list[int]:
        """The processes that can be sent work."""
        return [worker.process.pid for worker in self._workers]

    def update(self, job: RemoteJob[Any]) -> None:
        """Act on a job's new priority or pause."""
        if (worker := job.worker) is None:
            self._dequeue(job)
            self.enqueue(job)
        elif (job.priority, job.held) != (job.placed_priority, job.placed_held):
            worker.plain_costs[job.placed_priority] -= job.cost
            worker.plain_costs[job.priority] += job.cost
            job.placed_priority, job.placed_held = job.priority, job.held
            job.controls += 1
            worker.post(protocol.Control(job.id, job.priority, job.held))

    def cancel(self, job: RemoteJob[Any]) -> None:
        """End a call that has not been sent, or ask its worker to."""
        if (worker := job.worker) is None:
            self._dequeue(job)
            job.call_ended(JobStatus.CANCELLED)
        else:
            worker.post(protocol.Cancel(job.id))
            worker.unwinding[job] = time.monotonic() + self._grace
            worker.unwinding_began.set()

    def statistics(self) -> SchedulerStatistics:
        """What the workers last reported, and what is still here."""
        reports = [worker.statistics for worker in self._workers if worker.statistics]
        total = add_statistics([self._past_statistics, *reports])
        backlogs = (self._async_backlog.levels, self._plain_backlog.levels)
        return SchedulerStatistics(
            total.jobs + len(self.table.jobs),
            total.paused + self.table.paused,
            {
                priority: attrs.evolve(
                    level, queued=level.queued + sum(len(it.get(priority, ())) for it in backlogs)
                )
                for priority, level in total.priorities.items()
            },
        )

    def fail_backlog(self, problem: DurableError) -> None:
        """A replacement can't start. If no process is left either, don't keep jobs waiting."""
        for job in [] if self._workers else list(self.table.jobs.values()):
            if isinstance(job, RemoteJob) and job.queued:
                self._dequeue(job)
                error = WorkerDied(f"no process is left to run {job.name!r}: {problem}")
                job.call_ended(JobStatus.FAILED, error)

    async def attend(self, process: trio.Process, stream: trio.SocketStream) -> None:
        """Give work to a process until it ends, and then fail the jobs that it had."""
        worker = ProcessLoad(process)
        self._workers.append(worker)
        self._dispatch_due = True
        worker.wakeup.set()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._send, worker, stream)
                nursery.start_soon(self._abandon_overdue, worker)
                nursery.start_soon(self._watch_exit, worker, nursery.cancel_scope)
                async for report in protocol.Batches(stream, Report):
                    self._read(worker, report)
                self._unregister(worker)
                with trio.move_on_after(_LAST_WORDS_SECONDS):
                    await process.wait()
                nursery.cancel_scope.cancel()
        finally:
            self._unregister(worker)
            self._fail_jobs_of(worker)

    def _backlog_of(self, job: RemoteJob[Any]) -> WaitQueue[RemoteJob[Any]]:
        return self._async_backlog if job.function.is_async else self._plain_backlog

    def enqueue(self, job: RemoteJob[Any]) -> None:
        """Put a job's call in the backlog, unless it is paused."""
        job.placed_priority, job.placed_held = job.priority, job.held
        if not job.placed_held:
            self._backlog_of(job).add(job, job.placed_priority, time.monotonic())
            job.queued = True
            self._dispatch_soon()

    def _dequeue(self, job: RemoteJob[Any]) -> None:
        if job.queued:
            self._backlog_of(job).remove(job, job.placed_priority)
            job.queued = False

    def _dispatch_soon(self) -> None:
        """Have the first sender that runs dispatch, so that the jobs of one tick go together."""
        if not self._dispatch_due:
            self._dispatch_due = True
            for worker in self._workers:
                worker.wakeup.set()

    def _dispatch(self) -> None:
        self._dispatch_due = False
        now = time.monotonic()
        for backlog, load in (self._async_backlog, async_load), (self._plain_backlog, plain_load):
            while backlog.levels:
                job, passed_over = backlog.peek(now)
                if not (free := [it for it in self._workers if it.has_room(job)]):
                    break
                backlog.passed_over = passed_over
                self._dequeue(job)
                self._place(job, min(free, key=load))
        # Jobs can take far longer than their function's last did, and leave one process with all.
        if any(not worker.plain_jobs for worker in self._workers):
            busiest = max(self._workers, key=plain_load)
            if busiest.plain_jobs > 1 and not busiest.recalling:
                busiest.recalling = True
                busiest.post(protocol.Recall())

    def _place(self, job: RemoteJob[Any], worker: ProcessLoad) -> None:
        function = job.function
        assert job.call is not None
        job.worker = worker
        worker.jobs[job.id] = job
        if function.is_async:
            worker.async_jobs_sent[job.placed_priority] += 1
        else:
            job.cost = self._costs.get(function, PLAIN_BUDGET)
            worker.plain_costs[job.placed_priority] += job.cost
            worker.plain_jobs += 1
        arguments, name = job.call.arguments, protocol.sendable(job.name)
        worker.unsent_bytes += len(arguments)
        worker.post(StartJob(job.id, function.name, arguments, name, job.priority, job.queued_at))

    @enable_ki_protection
    async def _send(self, worker: ProcessLoad, stream: trio.SocketStream) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            while True:
                await worker.wakeup.wait()
                if self._dispatch_due:
                    self._dispatch()
                if worker.outbox:
                    batch, worker.outbox, size = worker.outbox, [], worker.unsent_bytes
                    await protocol.send(stream, batch)
                    if worker.unsent_bytes >= UNSENT_BYTES:
                        self._dispatch_soon()
                    worker.unsent_bytes -= size
        self._unregister(worker)

    def _read(self, worker: ProcessLoad, report: Report) -> None:
        worker.async_jobs_begun, worker.statistics = report.async_jobs_begun, report.statistics
        for news in report.news:
            if isinstance(news, Ended):
                self._read_outcome(worker.release(news.id), news)
            elif isinstance(news, protocol.HandedBack):
                worker.recalling = False
                for job in map(worker.release, news.ids):
                    if job.unwinding:
                        job.call_ended(JobStatus.CANCELLED)
                    else:
                        self.enqueue(job)
            elif isinstance(news, Changed):
                self._read_change(worker.jobs[news.id], news)
            else:
                self._read_event(news.event)
        self._dispatch_soon()

    def _read_outcome(self, job: RemoteJob[Any], ended: Ended) -> None:
        function, status, outcome = job.function, ended.status, None
        if ended.ran is not None:
            cost = min(LEAST_COST + int(ended.ran * 1e6), 2 * PLAIN_BUDGET)
            self._costs[function] = (3 * self._costs.get(function, cost) + cost) // 4
        try:
            if status is JobStatus.COMPLETED:
                outcome = function.signature.result.decode(ended.data)
            elif status is JobStatus.FAILED:
                outcome = self.functions.codec.decode_error(ended.data)
        except SerializationError as error:
            status, outcome = JobStatus.FAILED, error
        job.call_ended(status, outcome)

    def _read_change(self, job: RemoteJob[Any], changed: Changed) -> None:
        # A Control that crossed with this on the way has since overridden it in the worker.
        if changed.controls != job.controls or job.call is None:
            return
        job.placed_priority, job.placed_held = changed.priority, changed.held
        if changed.priority != job.priority:
            job.set_priority(changed.priority)
        if changed.held != job.held:
            (job.pause if changed.held else job.resume)()
            self.update(job)  # It stays held if an ancestor is.

    def _read_event(self, event: JobEvent) -> None:
        if (job := self.table.jobs.get(event.job_id)) is not None:
            job.trace(event.kind, event.priority, event.waited, event.ran)
        else:
            self.table.trace(attrs.evolve(event, time=trio.current_time()))

    @enable_ki_protection
    async def _abandon_overdue(self, worker: ProcessLoad) -> None:
        """Stop waiting for cancelled jobs whose grace is over. Their places stay taken."""
        while True:
            await worker.unwinding_began.wait()
            while worker.unwinding:
                job, deadline = next(iter(worker.unwinding.items()))
                if (left := deadline - time.monotonic()) > 0:
                    await trio.sleep(left)
                    continue
                logger.warning(
                    "job %r has not ended %g s after it was cancelled; it counts as cancelled, and "
                    "is left running in process %d",
                    *(job.name, self._grace, worker.process.pid),
                )
                del worker.unwinding[job]
                job.call_ended(JobStatus.CANCELLED)

    @enable_ki_protection
    async def _watch_exit(self, worker: ProcessLoad, attending: trio.CancelScope) -> None:
        await worker.process.wait()
        self._unregister(worker)
        attending.relative_deadline = _LAST_WORDS_SECONDS

    def _unregister(self, worker: ProcessLoad) -> None:
        """Send it no more."""
        if worker in self._workers:
            self._workers.remove(worker)
            self._dispatch_soon()

    def _fail_jobs_of(self, worker: ProcessLoad) -> None:
        if worker.statistics is not None:
            levels = add_statistics([self._past_statistics, worker.statistics]).priorities
            idle = {priority: attrs.evolve(level, queued=0) for priority, level in levels.items()}
            self._past_statistics = SchedulerStatistics(0, 0, idle)
        how = f"process {worker.process.pid} {_describe_exit(worker.process.returncode)}"
        # Jobs that the first failure goes on to cancel have died all the same.
        for job in list(worker.jobs.values()):
            error = WorkerDied(f"{how} while it had the job {job.name!r}")
            job.call_ended(JobStatus.FAILED, error)


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "stopped answering"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
