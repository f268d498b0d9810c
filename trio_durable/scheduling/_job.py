"""What every kind of job has: a status, an outcome, and a place in a tree of parents and children.

Pauses and priorities flow down the tree. How a job's code is run is up to a subclass. Here too is
what schedulers report of their jobs: events as they happen, and totals on request.
"""

import contextlib
import enum
import inspect
import itertools
import logging
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, Generic, Literal, TypeAlias, TypeVar, TypeVarTuple, cast

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from ._policy import DEFAULT_PRIORITY, PRIORITIES, check_priority

T = TypeVar("T")
U = TypeVar("U")
Args = TypeVarTuple("Args")
logger = logging.getLogger("trio_durable.scheduling")


EventKind: TypeAlias = Literal[
    "spawned", "step", "paused", "resumed", "reprioritized", "completed", "failed", "cancelled"
]


@attrs.frozen
class JobEvent:
    """What a scheduler's ``tracer`` is called with.

    A ``"step"`` is the code between two awaits. It ``waited`` for its turn and then ``ran``, both
    in real seconds; for other kinds both are 0. ``parent_id`` is the id of the job's parent, if it
    has one. ``time`` is on trio's clock, so under a mock clock it shows how long a job slept.
    """

    kind: EventKind
    job_id: int
    job_name: str
    priority: int
    waited: float = 0.0
    ran: float = 0.0
    parent_id: int | None = attrs.field(default=None, eq=False)
    time: float = attrs.field(default=0.0, eq=False)


@attrs.frozen
class PriorityStatistics:
    """The jobs ``queued`` for a turn at one priority, and totals over the steps taken at it.

    Times are real seconds, even under a mock clock.
    """

    queued: int
    steps: int = 0
    total_wait: float = 0.0
    max_wait: float = 0.0
    run_time: float = 0.0


@attrs.frozen
class SchedulerStatistics:
    """The number of unfinished ``jobs``, how many are ``paused``, and figures for each priority."""

    jobs: int
    paused: int
    priorities: Mapping[int, PriorityStatistics]


def add_statistics(parts: list[SchedulerStatistics]) -> SchedulerStatistics:
    """The figures of several schedulers as one."""

    def level(priority: int) -> PriorityStatistics:
        levels = [part.priorities[priority] for part in parts]
        return PriorityStatistics(
            queued=sum(it.queued for it in levels),
            steps=sum(it.steps for it in levels),
            total_wait=sum(it.total_wait for it in levels),
            max_wait=max(it.max_wait for it in levels),
            run_time=sum(it.run_time for it in levels),
        )

    return SchedulerStatistics(
        sum(part.jobs for part in parts),
        sum(part.paused for part in parts),
        {priority: level(priority) for priority in PRIORITIES},
    )


class JobStatus(enum.StrEnum):
    """Where a job is in its life. ``running`` includes waiting, for its turn or anything else."""

    IDLE = "idle"  #: A slot that has not been started.
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


#: The job whose code is running. Tasks that the job starts inherit it, and may outlive it.
running_job: ContextVar["Job[Any] | None"] = ContextVar("trio_durable.scheduling.job", default=None)
_ids = itertools.count(1)


def number_jobs_from(first: int) -> None:
    """Keep this process's ids apart from those of another, whose jobs it runs."""
    global _ids
    _ids = itertools.count(first)


def inherited_priority() -> int:
    """The priority of the calling code."""
    job = running_job.get()
    return DEFAULT_PRIORITY if job is None or job.finished else job.priority


class JobTable:
    """One scheduler's unfinished jobs, and its tracer."""

    def __init__(self, tracer: Callable[[JobEvent], object] | None) -> None:
        if tracer is not None and (not callable(tracer) or inspect.iscoroutinefunction(tracer)):
            raise TypeError(f"tracer must be a plain (not async) function, got {tracer!r}")
        self.tracer = tracer
        self.jobs: dict[int, Job[Any]] = {}
        self.paused = 0
        self.closed = False

    def count(self, levels: Iterable[PriorityStatistics]) -> SchedulerStatistics:
        return SchedulerStatistics(len(self.jobs), self.paused, dict(enumerate(levels)))

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this scheduler is closed: start jobs inside its 'async with' block")

    def trace(self, event: JobEvent) -> None:
        if self.tracer is None:
            return
        try:
            self.tracer(event)
        except Exception:
            logger.exception("The tracer %r failed and has been switched off", self.tracer)
            self.tracer = None


class JobCancelled(Exception):
    """The job whose result was asked for has been cancelled."""


class Job(ABC, Generic[T]):
    """A call that takes its turns by priority. :meth:`Scheduler.spawn` makes one.

    Its methods are for the trio thread. Those that change it do nothing once it has finished.
    It doesn't inherit the priority of jobs that wait for a lock that it holds. Trio's
    ``Task.iter_await_frames`` doesn't show its frames, though tracebacks do.
    """

    def __init__(
        self,
        table: JobTable,
        name: str,
        priority: int | None,
        parent: "Job[Any] | None",
        id: int | None = None,
    ) -> None:
        self._id = next(_ids) if id is None else id
        self._name = name
        self._table = table
        self._follows_parent = priority is None
        if priority is None:
            self._priority = inherited_priority() if parent is None else parent.priority
        else:
            self._priority = check_priority(priority)
        self._status = JobStatus.RUNNING
        self._ended: trio.Event | None = None
        # A channel for each reader of `changes`, which goes with its reader.
        self._readers: weakref.WeakKeyDictionary[object, trio.MemorySendChannel[JobStatus]] | None
        self._readers = None
        self._pause_requested = False
        self.parent = parent
        self.children: dict[Job[Any], None] = {}
        # Whether it may not run, by its own pause or an ancestor's. An unwinding job is never
        # held, or its cancellation would wait for a resume that may not come.
        self.held = False
        self.unwinding = False
        self.finished = False
        self.value: T
        self.error: BaseException | None = None

    def __repr__(self) -> str:
        return f"<Job {self._id} {self._name!r}, priority {self._priority}, {self._status}>"

    @property
    def id(self) -> int:
        """A number that no other job in this process has, for :meth:`Scheduler.job`."""
        return self._id

    @property
    def name(self) -> str:
        """The ``name`` that it was given, or else its function's."""
        return self._name

    @property
    def priority(self) -> int:
        """Its base priority, from 0 (last) to 10 (first)."""
        return self._priority

    @property
    def status(self) -> JobStatus:
        """Where it is in its life."""
        return self._status

    def changes(self) -> AsyncIterator[JobStatus]:
        """Iterate over the present status and every later one, up to the final one."""
        send, receive = trio.open_memory_channel[JobStatus](math.inf)
        self._readers = self._readers or weakref.WeakKeyDictionary()
        self._readers[receive] = send
        self._tell(send)
        return receive

    async def result(self) -> T:
        """Wait for the job and its children, then return its value or raise its error.

        :raises JobCancelled: if it was cancelled.
        """
        if self is running_job.get() and not self.finished:
            raise RuntimeError(f"{self!r} would wait for its own result for ever")
        await self.wait()
        # If its failure has cancelled the caller, the nursery reports it, and only once.
        await trio.lowlevel.checkpoint()
        return self.unwrap()

    @abstractmethod
    def spawn(
        self,
        fn: Callable[[*Args], Awaitable[U]],
        /,
        *args: *Args,
        priority: int | None = None,
        name: str | None = None,
    ) -> "Job[U]":
        """Start a child, which this job waits for, pauses and cancels. If it fails, so does this.

        Without a ``priority`` of its own the child follows this job's.

        :raises RuntimeError: if this job has finished.
        """

    @abstractmethod
    def cancel(self) -> None:
        """Cancel it and its children, as a cancel scope would. A paused job wakes to unwind."""

    @enable_ki_protection
    def pause(self) -> None:
        """Stop it and its children at their next await. They keep any locks that they hold.

        Their timeouts run on, and take effect when they resume. One that is in an HTTP/2 request
        may be the one that reads for the whole connection, so give such jobs their own client.
        """
        self._pause_requested = True
        self.refresh()

    @enable_ki_protection
    def resume(self) -> None:
        """Undo :meth:`pause`. A child stays paused for as long as its parent is."""
        self._pause_requested = False
        self.refresh()

    @enable_ki_protection
    def set_priority(self, priority: int) -> None:
        """Change its base priority, and that of the children that have none of their own.

        If it is waiting for a turn or a :class:`PriorityLimiter`, it joins the back of that level.
        """
        priority = check_priority(priority)
        self._follows_parent = False
        if not self.finished:
            self._move_to(priority)
            self.refresh()

    # The rest is for schedulers.

    @abstractmethod
    def apply_controls(self) -> None:
        # Act on a change of `priority` or of `held`.
        ...

    def register(self) -> None:
        # Join the scheduler and the parent. It must be followed, some time, by `finish`.
        self._table.jobs[self._id] = self
        self.trace("spawned")
        if self.parent is not None:
            self.parent.children[self] = None
            self.refresh()

    def finish(self, status: JobStatus) -> None:
        # Take a final status, once `value` or `error` is set.
        del self._table.jobs[self._id]
        if self.parent is not None:
            del self.parent.children[self]
        self.finished = True
        self._set_status(status, cast(EventKind, status.value))
        if self._ended is not None:
            self._ended.set()
        self.parent = None
        # Left only by a task that this job started in a nursery that outlives it.
        orphans, self.children = self.children, {}
        for orphan in orphans:
            orphan.parent = None
            orphan.refresh()

    def refresh(self) -> None:
        # Work out again the pause and priority of this job and its descendants.
        pending: list[Job[Any]] = [self]
        while pending:
            job = pending.pop()
            if not job.finished:
                job.follow_parent()
                pending.extend(reversed(job.children))

    def follow_parent(self) -> None:
        # Work out again the pause and priority of this job alone.
        parent = self.parent
        if parent is not None and self._follows_parent:
            self._move_to(parent.priority)
        paused = self._pause_requested or (parent is not None and parent.held)
        if (held := paused and not self.unwinding) == self.held:
            return
        self.held = held
        self.apply_controls()
        if held:
            self._set_status(JobStatus.PAUSED, "paused")
        elif not self.unwinding:
            self._set_status(JobStatus.RUNNING, "resumed")

    async def wait(self) -> None:
        # Wait until it has finished. If it has, this is not a checkpoint.
        if not self.finished:
            if self._ended is None:
                self._ended = trio.Event()
            await self._ended.wait()

    def unwrap(self) -> T:
        # Return or raise the outcome of a finished job.
        if self.error is not None:
            raise self.error
        if self._status is JobStatus.CANCELLED:
            raise JobCancelled(f"job {self._name!r} was cancelled before it had a result")
        return self.value

    def trace(
        self, kind: EventKind, priority: int | None = None, waited: float = 0.0, ran: float = 0.0
    ) -> None:
        if self._table.tracer is not None:
            priority = self._priority if priority is None else priority
            parent_id = None if self.parent is None else self.parent.id
            now = trio.current_time()
            self._table.trace(
                JobEvent(kind, self._id, self._name, priority, waited, ran, parent_id, now)
            )

    def _move_to(self, priority: int) -> None:
        if priority != self._priority:
            self._priority = priority
            self.apply_controls()
            self.trace("reprioritized")

    def _tell(self, reader: trio.MemorySendChannel[JobStatus]) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            reader.send_nowait(self._status)
        if self.finished:
            reader.close()

    def _set_status(self, status: JobStatus, kind: EventKind) -> None:
        self._table.paused += (status is JobStatus.PAUSED) - (self._status is JobStatus.PAUSED)
        self._status = status
        for reader in self._readers.values() if self._readers else ():
            self._tell(reader)
        self.trace(kind)
