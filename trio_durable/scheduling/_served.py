"""One process of a process scheduler: the listed functions, its messages, and the jobs it is sent.

Async jobs go on a local scheduler. Plain ones run one at a time, by priority, in a thread.
"""

import inspect
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

import attrs
import msgspec
import trio

from .._processes.loading import LoadError, load_converter, load_list
from .._processes.stopping import Stop, exit_now, run_until_signalled
from .._processes.supervisor import Link, report_ready, sendable
from .._values import Codec, Signature, make_converter
from ._job import JobEvent, JobStatus, JobTable, number_jobs_from
from ._memory import Arena, name_to_send
from ._policy import Policy, WaitQueue
from ._scheduler import LocalJob, LocalJobs, check_function, is_cancellation, name_of

# While async jobs are running, the parent's statistics are refreshed this often.
_REPORT_SECONDS = 0.1
# Once told to stop, what is still running has this long. The parent has already done its waiting.
_UNWIND_SECONDS = 1
# A trip to the thread costs more than a tiny job does, so one trip runs jobs for this long.
_TRIP_SECONDS = 0.002


@attrs.frozen(eq=False)
class ListedFunction:
    """A function that jobs may name."""

    name: str
    fn: Callable[..., Any]
    signature: Signature
    is_async: bool


class Functions:
    """Everything that the references name.

    :raises ImportError: if one can't be loaded.
    :raises SerializationError: if a function has an annotation whose values can't cross.
    """

    def __init__(self, reference: str, converter: str | None) -> None:
        hooks = make_converter() if converter is None else load_converter(converter).copy()
        hooks.register_unstructure_hook(Arena, name_to_send)
        hooks.register_structure_hook(Arena, lambda name, _: Arena.attach(name))
        self.codec = Codec(hooks)
        self.by_name: dict[str, ListedFunction] = {}
        self._reference = reference
        for fn in load_list(reference, _is_named_function, "name a list of functions"):
            name = fn.__name__
            if name in self.by_name and self.by_name[name].fn != fn:
                raise LoadError(f"{reference} holds two functions named {name!r}; rename one")
            signature = self.codec.signature(fn, skip_first=False, name=name)
            is_async = any(map(inspect.iscoroutinefunction, (fn, inspect.unwrap(fn))))
            self.by_name[name] = ListedFunction(name, fn, signature, is_async)

    def encode(self, fn: object, args: tuple[Any, ...]) -> tuple[ListedFunction, bytes]:
        """Encode a call of a name, a function, or a partial of a function."""
        kwargs: dict[str, Any] = {}
        while isinstance(fn, partial):
            args, kwargs, fn = (*fn.args, *args), fn.keywords | kwargs, fn.func
        if isinstance(fn, Coroutine):
            check_function(fn)
        if not isinstance(fn, str) and not callable(fn):
            raise TypeError(f"expected a listed function or its name, got {type(fn).__name__}")
        listed = self.by_name.get(fn if isinstance(fn, str) else getattr(fn, "__name__", ""))
        if listed is None or not (isinstance(fn, str) or _same(listed.fn, fn)):
            raise LookupError(
                f"{name_of(fn)[:100]!r} is not listed in {self._reference}: add it there, or use "
                f"one of {', '.join(self.by_name)}"
            )
        return listed, listed.signature.encode(args, kwargs)


def _is_named_function(found: object) -> bool:
    return callable(found) and not isinstance(found, type) and hasattr(found, "__name__")


def _same(listed: Callable[..., Any], given: Callable[..., Any]) -> bool:
    """A script that names its own module has two copies of each function, one in ``__main__``."""
    if listed == given:
        return True
    ours, theirs = (getattr(inspect.unwrap(fn), "__code__", None) for fn in (listed, given))
    return given.__module__ == "__main__" and ours is not None and ours == theirs


class _Frame(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class StartJob(_Frame):
    """Run a job. ``queued_at`` is on `time.perf_counter`, which all processes share."""

    id: int
    function: str
    arguments: bytes
    name: str
    priority: int
    queued_at: float


class Control(_Frame):
    """A job's new priority and pause, which either side may have changed."""

    id: int
    priority: int
    held: bool
    # How many the parent has sent for this job, as far as the sender knows.
    count: int


class Cancel(_Frame):
    """Cancel a job."""

    id: int


class Recall(_Frame):
    """Hand back half of the plain jobs that have not begun, since another process is idle."""


class Begun(_Frame):
    """An async job has begun, so the parent may send another in its place."""

    id: int


class Ended(_Frame):
    """A job's encoded value or error, and for a plain job the seconds that it ran."""

    id: int
    status: JobStatus
    data: bytes = b""
    ran: float = 0.0


class HandedBack(_Frame):
    """These plain jobs have not begun, and are the parent's again."""

    ids: list[int]


class Traced(_Frame):
    """An event that the parent can't see for itself."""

    event: JobEvent


Command: TypeAlias = StartJob | Control | Cancel | Recall
News: TypeAlias = Begun | Ended | Control | HandedBack | Traced


class Wakeup:
    """Wakes the one task that waits on it. Wake-ups that come while it is busy count as one."""

    def __init__(self) -> None:
        self._due = False
        self._lot = trio.lowlevel.ParkingLot()

    def set(self) -> None:
        """Wake the task, now or when it next waits."""
        if not self._due:
            self._due = True
            self._lot.unpark()

    async def wait(self) -> None:
        """Return once `set` has been called since the last return. It may not be a checkpoint."""
        if not self._due:
            await self._lot.park()
        self._due = False


def serve(settings: dict[str, Any]) -> None:
    """What each process runs. The settings are options of `open_process_scheduler`."""
    number_jobs_from(os.getpid() << 40)
    # After each system call, the event loop waits this long for a plain job to give up the GIL.
    sys.setswitchinterval(0.001)
    functions = Functions(settings["functions"], settings["converter"])

    async def work(stop: Stop) -> None:
        stop.work_began = True
        async with trio.open_nursery() as nursery:
            with stop.scope:
                await _JobServer(settings, functions, nursery).converse(report_ready())
            nursery.cancel_scope.cancel()
            (overdue := threading.Timer(_UNWIND_SECONDS, exit_now, [0])).start()
        overdue.cancel()

    run_until_signalled(work, grace=0)


class _ServedJob(LocalJob[bytes]):
    """An async job of the parent's, which is told when the job changes itself."""

    runtime: "_JobServer"
    controls = 0
    obeying = False

    def obey(self, control: Control) -> None:
        self.controls, self.obeying = control.count, True
        self.set_priority(control.priority)
        (self.pause if control.held else self.resume)()
        self.obeying = False

    def apply_controls(self) -> None:
        super().apply_controls()
        if not self.obeying and not self.unwinding:
            self.runtime.tell(Control(self.id, self.priority, self.held, self.controls))


class _JobServer(LocalJobs):
    def __init__(self, settings: dict[str, Any], functions: Functions, jobs: trio.Nursery) -> None:
        policy = Policy(settings["boost"], settings["rate"])
        tracer = self._pass_on if settings["traced"] else None
        super().__init__(policy, tracer, settings["arena_size"], settings["shared_arenas"])
        self._functions = functions
        self._nursery = jobs
        # The parent counts its own jobs, and sees all of their events but the steps.
        self._served = JobTable(tracer and self._pass_on_step)
        self._threaded = _ThreadedJobs(functions, WaitQueue(policy), self._plain_job_ended)
        self._news: list[News] = []
        self._wakeup = Wakeup()
        jobs.start_soon(self._threaded.run)

    async def converse(self, link: Link) -> None:
        """Carry out commands and send reports, until the parent has gone.

        This must end before the jobs are cancelled for a stop. The parent then takes them to have
        died with the process, and not to have been cancelled by its user.
        """
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._report, link)
            while commands := await link.receive(list[Command]):
                for command in commands:
                    self._obey(command)
                self._wakeup.set()
            nursery.cancel_scope.cancel()

    def tell(self, news: News) -> None:
        self._news.append(news)
        self._wakeup.set()

    def queued(self, priority: int) -> int:
        return super().queued(priority) + self._threaded.queue.count(priority)

    def _obey(self, command: Command) -> None:
        # A command for a job that has ended, or been handed back, finds nothing and does nothing.
        if isinstance(command, StartJob):
            self._start(command)
        elif isinstance(command, Recall):
            self.tell(HandedBack(self._threaded.take_half()))
        elif isinstance(job := self._served.jobs.get(command.id), _ServedJob):
            if isinstance(command, Cancel):
                job.cancel()
            else:
                job.obey(command)
        elif (waiting := self._threaded.take(command.id)) is None:
            if isinstance(command, Cancel):
                self._threaded.interrupt(command.id)
        elif isinstance(command, Cancel) or command.held:
            self.tell(HandedBack([command.id]))
        else:
            waiting.priority = command.priority
            self._threaded.add(waiting)

    def _start(self, start: StartJob) -> None:
        # If the module was edited before this process started, the call fails in the thread.
        function = self._functions.by_name.get(start.function)
        if function is None or not function.is_async:
            return self._threaded.add(start)

        async def call() -> bytes:
            self.tell(Begun(start.id))
            args, kwargs = function.signature.decode(start.arguments)
            if inspect.isawaitable(value := function.fn(*args, **kwargs)):
                value = await value
            return function.signature.result.encode(value)

        job = _ServedJob(
            self,
            self._nursery,
            call,
            name=function.fn if start.name == function.name else start.name,
            priority=start.priority,
            keeps=BaseException,
            on_finish=self._async_job_ended,
            table=self._served,
            id=start.id,
        )
        job.seat.queued_at = start.queued_at

    def _async_job_ended(self, job: LocalJob[bytes]) -> None:
        if job.error is not None:
            data = self._functions.codec.encode_error(job.error)
        else:
            data = job.value if job.status is JobStatus.COMPLETED else b""
        self.tell(Ended(job.id, job.status, data))

    def _plain_job_ended(self, job: StartJob, ended: Ended, waited: float) -> None:
        self.gate.totals[job.priority].add_step(waited, ended.ran)
        if self.tracer is not None:
            self._pass_on(JobEvent("step", job.id, job.name, job.priority, waited, ended.ran))
        self.tell(ended)

    def _pass_on(self, event: JobEvent) -> None:
        self.tell(Traced(attrs.evolve(event, job_name=sendable(event.job_name))))

    def _pass_on_step(self, event: JobEvent) -> None:
        if event.kind == "step":
            self._pass_on(event)

    async def _report(self, link: Link) -> None:
        """Send the news, with statistics that count only the jobs that began here."""
        last = None
        while True:
            with trio.move_on_after(_REPORT_SECONDS if self._served.jobs else math.inf):
                await self._wakeup.wait()
            if (statistics := self.statistics()) != last or self._news:
                news, self._news, last = self._news, [], statistics
                await link.send((news, statistics))


@attrs.define
class _ThreadedJobs:
    """Its public methods are for the trio thread."""

    _functions: Functions
    # The lock covers this, `_waiting`, `_running` and `_cancelled`.
    queue: WaitQueue[int]
    # Called in the trio thread with each job, its outcome and the seconds that it waited.
    _on_ended: Callable[[StartJob, Ended, float], None]
    _lock: threading.Lock = attrs.Factory(threading.Lock)
    _waiting: dict[int, StartJob] = attrs.Factory(dict)
    _running: int | None = None
    # Set for the rest of a trip, whose scope would cancel any further job as well.
    _cancelled: bool = False
    _trip: trio.CancelScope = attrs.Factory(trio.CancelScope)
    _wakeup: Wakeup = attrs.Factory(Wakeup)
    _ended: deque[tuple[StartJob, Ended, float]] = attrs.Factory(deque)

    def add(self, job: StartJob) -> None:
        with self._lock:
            self._waiting[job.id] = job
            self.queue.add(job.id, job.priority, perf_counter())
        self._wakeup.set()

    def take(self, id: int) -> StartJob | None:
        """Remove a job from the queue, if it has not begun."""
        with self._lock:
            self.queue.discard(id)
            return self._waiting.pop(id, None)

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

    async def run(self) -> None:
        """Run jobs as they come, for ever."""
        own_thread = trio.CapacityLimiter(1)  # Async jobs may have used up the default limiter.
        token = trio.lowlevel.current_trio_token()
        while True:
            await self._wakeup.wait()
            while self._waiting:
                self._cancelled = False
                with trio.CancelScope() as self._trip:
                    await trio.to_thread.run_sync(self._run_some, token, limiter=own_thread)
                self._deliver()

    def _deliver(self) -> None:
        while self._ended:
            self._on_ended(*self._ended.popleft())

    def _run_some(self, token: trio.lowlevel.TrioToken) -> None:
        until = perf_counter() + _TRIP_SECONDS
        while (began := perf_counter()) < until:
            with self._lock:
                if self._cancelled or not self._waiting:
                    return
                self._running = id = self.queue.pop(began)
                job = self._waiting.pop(id)
            # This job may be long, and the results so far mustn't wait for it.
            if len(self._ended) == 1:
                token.run_sync_soon(self._deliver)
            status, data = copy_context().run(self._call, job)
            with self._lock:
                self._running = None
            if self._cancelled and status is JobStatus.COMPLETED:
                status, data = JobStatus.CANCELLED, b""
            ended = Ended(id, status, data, perf_counter() - began)
            self._ended.append((job, ended, began - job.queued_at))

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
