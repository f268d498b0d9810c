"""A process that runs the jobs that its parent sends.

Async ones go on a local scheduler. Plain ones run one at a time, by priority, in a thread.
"""

import contextlib
import inspect
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from time import perf_counter
from typing import Any

import attrs
import msgspec
import trio

from ..._processes.stopping import Stop, exit_now, run_until_signalled
from ..._processes.supervisor import ParentLink
from .._job import JobEvent, JobStatus, SchedulerStatistics, number_jobs_from
from .._nursery import is_cancellation
from .._policy import PRIORITIES, Policy, WaitQueue
from .._scheduler import LocalJob, LocalJobs
from . import protocol
from .protocol import Changed, Control, Ended, Functions, HandedBack, Settings, StartJob, Wakeup

# While async jobs are running, the parent's statistics are refreshed this often.
_REPORT_SECONDS = 0.1
# Once told to stop, what is still running has this long. The parent has already done its waiting.
_UNWIND_SECONDS = 1


def serve(given: dict[str, Any], parent: ParentLink) -> None:
    """What each process of a process scheduler runs."""
    settings = msgspec.convert(given, Settings)
    number_jobs_from(os.getpid() << 40)
    # After each system call, the event loop waits this long for a plain job to give up the GIL.
    sys.setswitchinterval(0.001)
    functions = Functions(settings.functions, settings.converter)

    async def work(stop: Stop) -> None:
        stop.work_began = True
        parent.report_ready()
        stream = trio.SocketStream(trio.socket.from_stdlib_socket(parent.socket))
        async with trio.open_nursery() as timer:
            async with trio.open_nursery() as nursery:
                worker = _JobServer(settings, functions, nursery)
                with stop.scope:
                    await worker.converse(stream)
                nursery.cancel_scope.cancel()
                timer.start_soon(exit_when_overdue)
            timer.cancel_scope.cancel()

    async def exit_when_overdue() -> None:
        await trio.sleep(_UNWIND_SECONDS)
        exit_now(0)

    run_until_signalled(work, grace=0)


class _ServedJob(LocalJob[bytes]):
    """An async job of the parent's, which is told when the job changes itself."""

    controls = 0  # How many Control messages it has applied.
    tell: Callable[[Changed], None] | None = None

    def apply_message(self, control: Control) -> None:
        tell, self.tell = self.tell, None
        self.controls += 1
        self.set_priority(control.priority)
        (self.pause if control.held else self.resume)()
        self.tell = tell

    def apply_controls(self) -> None:
        super().apply_controls()
        if self.tell is not None and not self.unwinding:
            self.tell(Changed(self.id, self.priority, self.held, self.controls))


class _JobServer:
    def __init__(self, settings: Settings, functions: Functions, nursery: trio.Nursery) -> None:
        policy = Policy(settings.boost, settings.rate)
        tracer = self._trace if settings.traced else None
        self._functions = functions
        self._nursery = nursery
        self._runtime = LocalJobs(policy, tracer, settings.arena_size, settings.shared_arenas)
        self._served: dict[int, _ServedJob] = {}
        self._not_begun: dict[int, int] = {}  # The priority that each such job was sent with.
        self._async_jobs_begun = [0 for _ in PRIORITIES]
        self._threaded = ThreadedJobs(functions, policy, self._plain_job_ended)
        self._news: list[protocol.News] = []
        self._wakeup = Wakeup()
        nursery.start_soon(self._threaded.run)

    async def converse(self, stream: trio.SocketStream) -> None:
        """Carry out commands and send reports, until the parent has gone.

        This must end before the jobs are cancelled for a stop. The parent then takes them to have
        died with the process, and not to have been cancelled by its user.
        """
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._report, stream)
            async for batch in protocol.Batches(stream, list[protocol.Command]):
                for command in batch:
                    self._apply_command(command)
                self._wakeup.set()
            nursery.cancel_scope.cancel()

    def _apply_command(self, command: protocol.Command) -> None:
        # A command for a job that has ended, or been handed back, finds nothing and does nothing.
        if isinstance(command, StartJob):
            self._start(command)
        elif isinstance(command, Control):
            if job := self._served.get(command.id):
                job.apply_message(command)
                self._count_as_begun(job.id)
            elif waiting := self._threaded.take(command.id):
                if command.held:
                    self._tell(HandedBack([command.id]))
                else:
                    waiting.priority = command.priority
                    self._threaded.add(waiting)
        elif isinstance(command, protocol.Cancel):
            if job := self._served.get(command.id):
                job.cancel()
            elif self._threaded.take(command.id):
                self._tell(Ended(command.id, JobStatus.CANCELLED))
            else:
                self._threaded.interrupt(command.id)
        else:
            self._tell(HandedBack(self._threaded.take_half()))

    def _start(self, start: StartJob) -> None:
        # If the module was edited before this process started, the call fails in the thread.
        function = self._functions.by_name.get(start.function)
        if function is None or not function.is_async:
            self._threaded.add(start)
            return

        async def call() -> bytes:
            self._count_as_begun(start.id)
            args, kwargs = function.signature.decode(start.arguments)
            value = function.fn(*args, **kwargs)
            if inspect.isawaitable(value):
                value = await value
            return function.signature.result.encode(value)

        job = self._served[start.id] = _ServedJob(
            self._runtime,
            function.fn if start.name == function.name else start.name,
            start.priority,
            None,
            keeps=BaseException,
            on_finish=self._async_job_ended,
            id=start.id,
        )
        job.tell = self._tell
        job.start(self._nursery, call, ())
        job.seat.queued_at = start.queued_at
        self._not_begun[start.id] = start.priority

    def _count_as_begun(self, id: int) -> None:
        """Let the parent send another in its place."""
        if (priority := self._not_begun.pop(id, None)) is not None:
            self._async_jobs_begun[priority] += 1
            self._wakeup.set()

    def _async_job_ended(self, job: LocalJob[bytes]) -> None:
        del self._served[job.id]
        if job.error is not None:
            data = self._functions.codec.encode_error(job.error)
        else:
            data = job.value if job.status is JobStatus.COMPLETED else b""
        self._tell(Ended(job.id, job.status, data))

    def _plain_job_ended(self, job: StartJob, ended: Ended, waited: float) -> None:
        ran = ended.ran or 0.0
        self._runtime.gate.totals[job.priority].add_step(waited, ran)
        if self._runtime.tracer is not None:
            self._trace(JobEvent("step", job.id, job.name, job.priority, waited, ran))
        self._tell(ended)

    def _trace(self, event: JobEvent) -> None:
        if event.kind == "step" or event.job_id not in self._served:
            self._tell(
                protocol.Traced(attrs.evolve(event, job_name=protocol.sendable(event.job_name)))
            )

    def _tell(self, news: protocol.News) -> None:
        self._news.append(news)
        self._wakeup.set()

    async def _report(self, stream: trio.SocketStream) -> None:
        last = None
        with contextlib.suppress(trio.BrokenResourceError):
            while True:
                with trio.move_on_after(_REPORT_SECONDS if self._served else math.inf):
                    await self._wakeup.wait()
                totals = self._async_jobs_begun.copy(), self._statistics()
                if self._news or totals != last:
                    news, self._news, last = self._news, [], totals
                    await protocol.send(stream, protocol.Report(news, *totals))

    def _statistics(self) -> SchedulerStatistics:
        local = self._runtime.statistics()
        levels = {}
        for priority, level in local.priorities.items():
            if queued := self._threaded.queued(priority):
                levels[priority] = attrs.evolve(level, queued=level.queued + queued)
            elif level.queued or level.steps:
                levels[priority] = level
        paused = local.paused and local.paused - sum(
            job.status is JobStatus.PAUSED for job in self._served.values()
        )
        return SchedulerStatistics(local.jobs - len(self._served), paused, levels)


# A trip to the thread costs more than a tiny job does, so one trip runs jobs for this long.
_TRIP_SECONDS = 0.002


class ThreadedJobs:
    """Its methods are for the trio thread.

    :param on_ended: Called in the trio thread with each job, its outcome and the seconds it waited.
    """

    def __init__(
        self,
        functions: Functions,
        policy: Policy,
        on_ended: Callable[[StartJob, Ended, float], None],
    ) -> None:
        self._functions = functions
        self._on_ended = on_ended
        self._token = trio.lowlevel.current_trio_token()
        self._wakeup = Wakeup()
        # The lock covers the next four. A job is in `_waiting` and `_queue`, or is `_running`.
        self._lock = threading.Lock()
        self._waiting: dict[int, StartJob] = {}
        self._queue: WaitQueue[int] = WaitQueue(policy)
        self._running: int | None = None
        # Set for the rest of a trip, whose scope would cancel any further job as well.
        self._cancelled = False
        self._trip = trio.CancelScope()
        self._ended: deque[tuple[StartJob, Ended, float]] = deque()
        self._delivery_due = False

    def add(self, job: StartJob) -> None:
        """Queue a job."""
        with self._lock:
            self._waiting[job.id] = job
            self._queue.add(job.id, job.priority, perf_counter())
        self._wakeup.set()

    def take(self, id: int) -> StartJob | None:
        """Remove a job from the queue, if it has not begun."""
        with self._lock:
            if (job := self._waiting.pop(id, None)) is not None:
                self._queue.remove(id, job.priority)
        return job

    def take_half(self) -> list[int]:
        """Remove every other job that has not begun."""
        with self._lock:
            ids = list(self._waiting)[::2]
        return [id for id in ids if self.take(id)]

    def interrupt(self, id: int) -> None:
        """If this job is running, have `trio.from_thread.check_cancelled` raise in it."""
        with self._lock:
            if self._running == id:
                self._cancelled = True
                self._trip.cancel()

    def queued(self, priority: int) -> int:
        """How many wait at this priority."""
        return len(self._queue.levels.get(priority, ()))

    async def run(self) -> None:
        """Run jobs as they come, for ever."""
        own_thread = trio.CapacityLimiter(1)  # Async jobs may have used up the default limiter.
        while True:
            await self._wakeup.wait()
            while self._waiting:
                self._cancelled = False
                with trio.CancelScope() as self._trip:
                    await trio.to_thread.run_sync(self._run_some, limiter=own_thread)
                self._deliver()

    def _deliver(self) -> None:
        self._delivery_due = False
        while self._ended:
            self._on_ended(*self._ended.popleft())

    def _run_some(self) -> None:
        until = perf_counter() + _TRIP_SECONDS
        while (began := perf_counter()) < until and (job := self._next(began)):
            # The job about to run may be long, and the results so far mustn't wait for it.
            if self._ended and not self._delivery_due:
                self._delivery_due = True
                self._token.run_sync_soon(self._deliver)
            status, data = copy_context().run(self._call, job)
            with self._lock:
                self._running = None
            if self._cancelled and status is JobStatus.COMPLETED:
                status, data = JobStatus.CANCELLED, b""
            ended = Ended(job.id, status, data, perf_counter() - began)
            self._ended.append((job, ended, began - job.queued_at))

    def _next(self, now: float) -> StartJob | None:
        with self._lock:
            if self._cancelled or not self._waiting:
                return None
            id, self._queue.passed_over = self._queue.peek(now)
            job = self._waiting.pop(id)
            self._queue.remove(id, job.priority)
            self._running = id
            return job

    def _call(self, job: StartJob) -> tuple[JobStatus, bytes]:
        try:
            function = self._functions.by_name[job.function]
            args, kwargs = function.signature.decode(job.arguments)
            value = function.fn(*args, **kwargs)
            return JobStatus.COMPLETED, function.signature.result.encode(value)
        except BaseException as error:  # Even sys.exit() ends only its own job.
            if is_cancellation(error):
                return JobStatus.CANCELLED, b""
            return JobStatus.FAILED, self._functions.codec.encode_error(error)
