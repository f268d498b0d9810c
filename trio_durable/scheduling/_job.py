"""A job's life: starting, children, pausing, cancelling and its outcome."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, Generic, TypeVar, TypeVarTuple

import trio
from trio.lowlevel import enable_ki_protection

from ._arena import Arena
from ._gate import Seat
from ._nursery import QuietNursery, is_cancellation
from ._policy import DEFAULT_PRIORITY, check_priority
from ._runtime import Runtime
from ._status import FINAL, Change, Changes, JobStatus
from ._tracing import EventKind, JobEvent

T = TypeVar("T")
U = TypeVar("U")
Args = TypeVarTuple("Args")

_current: ContextVar["Job[Any] | None"] = ContextVar("trio_durable.scheduling.job", default=None)
_ids = itertools.count(1)


class JobCancelled(Exception):
    """The job whose result was asked for has been cancelled."""


def enclosing_job() -> "Job[Any] | None":
    """The job whose code this is, unless that has finished."""
    job = _current.get()
    return None if job is None or job._status in FINAL else job


def inherited_priority() -> int:
    """The priority of the calling code."""
    job = enclosing_job()
    return DEFAULT_PRIORITY if job is None else job.priority


def name_of(fn: object) -> str:
    """A short name for a function, without its arguments."""
    while isinstance(fn, partial):
        fn = fn.func
    return getattr(fn, "__qualname__", type(fn).__qualname__)


def check_function(fn: object) -> None:
    """Refuse what could never be an async function."""
    if isinstance(fn, Coroutine):
        fn.close()
        raise TypeError(
            f"expected an async function, got the coroutine {name_of(fn)}(...): "
            "pass the function itself, without calling it"
        )
    if not callable(fn):
        raise TypeError(f"expected an async function, got {fn!r}")


class Job(Generic[T]):
    """A trio task that takes its turns by priority. :meth:`Scheduler.spawn` makes one.

    Its methods are for the trio thread. Those that change it do nothing once it has finished.
    """

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        priority: int | None,
        parent: "Job[Any] | None",
        *,
        keeps: type[BaseException] | tuple[()] = (),
        on_finish: "Callable[[Job[T]], object] | None" = None,
    ) -> None:
        self._id = next(_ids)
        self._name = name
        self._runtime = runtime
        self._parent = parent
        self._follows_parent = priority is None
        if priority is None:
            priority = inherited_priority() if parent is None else parent.priority
        self._seat = Seat(check_priority(priority), self._trace_step if runtime.tracer else None)
        self._keeps = keeps  # Errors that stay on the job and don't reach its nursery.
        self._on_finish = on_finish
        self._status = JobStatus.RUNNING
        self._value: T
        self._error: BaseException | None = None
        self._children: dict[Job[Any], None] = {}
        self._nursery: trio.Nursery | None = None
        self._early_children: list[Callable[[trio.Nursery], None]] = []
        self._in_body = False
        self._pause_requested = False
        self._unwinding = False
        self._cancel_watch: trio.CancelScope | None = None
        self._priority_watchers: dict[object, Callable[[int], None]] = {}
        self._last_change: Change | None = None
        self._arena: Arena | None = None

    def __repr__(self) -> str:
        return f"<Job {self._id} {self._name!r}, priority {self.priority}, {self._status}>"

    @property
    def id(self) -> int:
        """A number that no other job in this process has."""
        return self._id

    @property
    def name(self) -> str:
        """The ``name`` that it was given, or else its function's."""
        return self._name

    @property
    def priority(self) -> int:
        """Its base priority, from 0 (last) to 10 (first)."""
        return self._seat.priority

    @property
    def status(self) -> JobStatus:
        """Where it is in its life."""
        return self._status

    def changes(self) -> AsyncIterator[JobStatus]:
        """Iterate over the present status and every later one, up to the final one."""
        if self._last_change is None:
            self._last_change = Change(self._status)
        return Changes(self._last_change)

    async def result(self) -> T:
        """Wait for the job and its children, then return its value or raise its error.

        :raises JobCancelled: if it was cancelled.
        """
        if self is enclosing_job():
            raise RuntimeError(f"{self!r} would wait for its own result for ever")
        await self._wait()
        # If its failure has cancelled the caller, the nursery reports it, and only once.
        await trio.lowlevel.checkpoint_if_cancelled()
        return self._unwrap()

    @enable_ki_protection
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
        if self._status in FINAL or (self._nursery and not self._in_body and not self._children):
            raise RuntimeError(f"job {self._name!r} has finished, so it can't have a new child")
        child: Job[U] = Job(self._runtime, name or name_of(fn), priority, self)
        child._start(self._nursery, fn, args)
        return child

    @enable_ki_protection
    def cancel(self) -> None:
        """Cancel it and its children, as a cancel scope would. A paused job wakes to unwind."""
        if self._status not in FINAL:
            if self._nursery is not None:
                self._nursery.cancel_scope.cancel()
            self._unwinding = True
            self._refresh()

    @enable_ki_protection
    def pause(self) -> None:
        """Stop it and its children at their next await. They keep any locks that they hold."""
        self._pause_requested = True
        self._refresh()

    @enable_ki_protection
    def resume(self) -> None:
        """Undo :meth:`pause`. A child stays paused for as long as its parent is."""
        self._pause_requested = False
        self._refresh()

    @enable_ki_protection
    def set_priority(self, priority: int) -> None:
        """Change its base priority, and that of the children that have none of their own.

        If it is waiting for a turn or a :class:`PriorityLimiter`, it joins the back of that level.
        """
        priority = check_priority(priority)
        self._follows_parent = False
        if self._status not in FINAL:
            self._move_to(priority)
            self._refresh()

    def _start(
        self, nursery: trio.Nursery | None, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]
    ) -> None:
        """Start in ``nursery``; with none, in the parent's as soon as that is open."""
        check_function(fn)
        context = copy_context()
        context.run(_current.set, self)
        coro = context.run(fn, *args)
        if not isinstance(coro, Coroutine):
            raise TypeError(
                f"expected an async function, but {name_of(fn)} returned {type(coro).__name__}: "
                "use 'async def', or trio.to_thread.run_sync for blocking code"
            )

        def launch(nursery: trio.Nursery) -> None:
            try:
                context.run(lambda: nursery.start_soon(self._main, coro, name=self._name))
            except RuntimeError:
                coro.close()
                raise
            # Queued now and not when its task first runs, since trio starts tasks in any order.
            self._runtime.gate.arrive(self._seat)

        if nursery is not None:
            launch(nursery)
        elif self._parent is not None:
            self._parent._early_children.append(launch)
        self._runtime.statuses[self._status] += 1
        self._trace("spawned")
        if self._parent is not None:
            self._parent._children[self] = None
            self._refresh()

    @enable_ki_protection
    async def _main(self, coro: Coroutine[Any, Any, T]) -> None:
        returned = False
        try:
            async with QuietNursery() as nursery:
                self._enter_body(nursery)
                try:
                    self._value = await self._runtime.gate.drive(self._seat, coro)
                    returned = True
                finally:
                    self._in_body = False
                    if self._cancel_watch is not None:
                        self._cancel_watch.cancel()
        except BaseException as error:
            if is_cancellation(error):
                self._finish(JobStatus.CANCELLED, "cancelled")
                raise
            self._error = error
            self._finish(JobStatus.FAILED, "failed")
            if not isinstance(error, self._keeps):
                raise
        else:
            if returned and not nursery.cancel_scope.cancelled_caught:
                self._finish(JobStatus.COMPLETED, "completed")
            else:
                self._finish(JobStatus.CANCELLED, "cancelled")

    def _enter_body(self, nursery: trio.Nursery) -> None:
        self._nursery, self._in_body = nursery, True
        if self._unwinding:
            nursery.cancel_scope.cancel()
        for launch in self._early_children:
            launch(nursery)
        self._early_children.clear()
        self._watch_if_held()

    def _finish(self, status: JobStatus, kind: EventKind) -> None:
        if self._parent is not None:
            del self._parent._children[self]
        self._parent = self._nursery = None
        if self._arena is not None:
            self._runtime.return_arena(self._arena)
            self._arena = None
        self._set_status(status, kind)
        # Left only by a task that this job started in a nursery that outlives it.
        for orphan in list(self._children):
            orphan._parent = None
            orphan._refresh()
        self._children.clear()
        if self._on_finish is not None:
            self._on_finish(self)

    def _refresh(self) -> None:
        """Work out again the pause and priority of this job and its descendants."""
        pending: list[Job[Any]] = [self]
        while pending:
            job = pending.pop()
            if job._status in FINAL:
                continue
            parent = job._parent
            if parent is not None and job._follows_parent:
                job._move_to(parent.priority)
            paused = job._pause_requested or (parent is not None and parent._seat.held)
            job._hold(paused and not job._unwinding)
            pending.extend(reversed(job._children))

    def _move_to(self, priority: int) -> None:
        if priority != self.priority:
            self._runtime.gate.change(self._seat, priority=priority, held=self._seat.held)
            for watcher in self._priority_watchers.values():
                watcher(priority)
            self._trace("reprioritized")

    def _hold(self, held: bool) -> None:
        if held == self._seat.held:
            return
        self._runtime.gate.change(self._seat, priority=self.priority, held=held)
        self._watch_if_held()
        if held:
            self._set_status(JobStatus.PAUSED, "paused")
        elif not self._unwinding:
            self._set_status(JobStatus.RUNNING, "resumed")

    def _watch_if_held(self) -> None:
        if self._seat.held and self._in_body and self._cancel_watch is None:
            assert self._nursery is not None
            self._cancel_watch = trio.CancelScope()
            self._nursery.start_soon(self._release_when_cancelled, self._cancel_watch)

    @enable_ki_protection
    async def _release_when_cancelled(self, until_body_ends: trio.CancelScope) -> None:
        # The job's own task can't tell: it may be behind a shield, and its own timeouts must not
        # end a pause. A sibling task sees exactly the cancellations that come from outside.
        with until_body_ends:
            try:
                await trio.sleep_forever()
            except trio.Cancelled:
                if self._in_body:
                    self._unwinding = True
                    self._refresh()

    def _set_status(self, status: JobStatus, kind: EventKind) -> None:
        self._runtime.statuses[self._status] -= 1
        self._runtime.statuses[status] += 1
        self._status = status
        if self._last_change is not None:
            self._last_change = self._last_change.append(status)
        self._trace(kind)

    def _trace(self, kind: EventKind) -> None:
        if self._runtime.tracer is not None:
            self._runtime.trace(JobEvent(kind, self._id, self._name, self.priority))

    def _trace_step(self, priority: int, waited: float, ran: float) -> None:
        self._runtime.trace(JobEvent("step", self._id, self._name, priority, waited, ran))

    async def _wait(self) -> None:
        async for _ in self.changes():
            pass

    def _unwrap(self) -> T:
        if self._error is not None:
            raise self._error
        if self._status is JobStatus.CANCELLED:
            raise JobCancelled(f"job {self._name!r} was cancelled before it had a result")
        return self._value
