"""A process that runs the jobs that its parent sends, on a local scheduler of its own."""

import contextlib
import inspect
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import attrs
import msgspec
import trio

from ..._processes.child import Parent
from ..._processes.stopping import Stop, exit_now, run_until_signalled
from .._local_job import LocalJob
from .._policy import PRIORITIES, Policy
from .._runtime import Runtime
from .._status import JobStatus
from .._tracing import JobEvent, SchedulerStatistics
from .._tree import number_jobs_from
from . import messages
from .functions import Functions
from .messages import Cancel, Changed, Control, Ended, HandedBack, Report, Settings, Start, Traced
from .threaded import ThreadedJobs
from .wakeup import Wakeup

# While async jobs are running, the parent's statistics are refreshed this often.
_REPORT_SECONDS = 0.1
# Once told to stop, what is still running has this long. The parent has already done its waiting.
_UNWIND_SECONDS = 1


def serve(given: dict[str, Any], parent: Parent) -> None:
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
                worker = _Worker(settings, functions, nursery)
                await stop.cancels(worker.converse, stream)
                nursery.cancel_scope.cancel()
                timer.start_soon(exit_when_overdue)
            timer.cancel_scope.cancel()
        worker.close()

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


class _Worker:
    def __init__(self, settings: Settings, functions: Functions, nursery: trio.Nursery) -> None:
        policy = Policy(settings.boost, settings.rate)
        tracer = self._trace if settings.traced else None
        self._functions = functions
        self._nursery = nursery
        self._runtime = Runtime(policy, tracer, settings.arena_size, settings.shared_arenas)
        self._served: dict[int, _ServedJob] = {}
        self._not_begun: dict[int, int] = {}  # The priority that each such job was sent with.
        self._async_jobs_begun = [0 for _ in PRIORITIES]
        self._threaded = ThreadedJobs(functions, policy, self._plain_job_ended)
        self._news: list[messages.News] = []
        self._wakeup = Wakeup()
        nursery.start_soon(self._threaded.run)

    def close(self) -> None:
        self._runtime.close()

    async def converse(self, stream: trio.SocketStream) -> None:
        """Carry out commands and send reports, until the parent has gone.

        This must end before the jobs are cancelled for a stop. The parent then takes them to have
        died with the process, and not to have been cancelled by its user.
        """
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._report, stream)
            async for batch in messages.Batches(stream, list[messages.Command]):
                for command in batch:
                    self._apply_command(command)
                self._wakeup.set()
            nursery.cancel_scope.cancel()

    def _apply_command(self, command: messages.Command) -> None:
        # A command for a job that has ended, or been handed back, finds nothing and does nothing.
        if isinstance(command, Start):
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
        elif isinstance(command, Cancel):
            if job := self._served.get(command.id):
                job.cancel()
            elif self._threaded.take(command.id):
                self._tell(Ended(command.id, JobStatus.CANCELLED))
            else:
                self._threaded.interrupt(command.id)
        else:
            self._tell(HandedBack(self._threaded.take_half()))

    def _start(self, start: Start) -> None:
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

    def _plain_job_ended(self, job: Start, ended: Ended, waited: float) -> None:
        ran = ended.ran or 0.0
        self._runtime.gate.totals[job.priority].add_step(waited, ran)
        if self._runtime.tracer is not None:
            self._trace(JobEvent("step", job.id, job.name, job.priority, waited, ran))
        self._tell(ended)

    def _trace(self, event: JobEvent) -> None:
        if event.kind == "step" or event.job_id not in self._served:
            self._tell(Traced(attrs.evolve(event, job_name=messages.sendable(event.job_name))))

    def _tell(self, news: messages.News) -> None:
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
                    await messages.send(stream, Report(news, *totals))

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
