"""A job that is a task of this trio thread, whose steps go through the gate."""

from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, cast

import trio
from trio.lowlevel import enable_ki_protection

from ._arena import Arena
from ._gate import Seat
from ._job import Job
from ._nursery import QuietNursery, is_cancellation
from ._runtime import Runtime
from ._status import JobStatus
from ._tree import JobNode, running_job

T = TypeVar("T")
U = TypeVar("U")
Args = TypeVarTuple("Args")


def enclosing_job() -> "LocalJob[Any] | None":
    """The job whose code this is, unless that has finished."""
    job = running_job.get()
    return None if job is None or job.finished else cast("LocalJob[Any]", job)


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


class LocalJob(JobNode[T]):
    """Make one, then `start` it.

    :param named: Its name, or the function that it is named after.
    :param keeps: Errors that stay on the job and don't reach its nursery.
    """

    def __init__(
        self,
        runtime: Runtime,
        named: object,
        priority: int | None,
        parent: "LocalJob[Any] | None",
        *,
        keeps: type[BaseException] | tuple[()] = (),
        on_finish: "Callable[[LocalJob[T]], object] | None" = None,
        id: int | None = None,
    ) -> None:
        name = named if isinstance(named, str) else name_of(named)
        super().__init__(runtime, name, priority, parent, id)
        self.runtime = runtime
        self.seat = Seat(self.priority, partial(self.trace, "step") if runtime.tracer else None)
        self.arena: Arena | None = None
        self.priority_watchers: dict[object, Callable[[int], None]] = {}
        self._named = named
        self._keeps = keeps
        self._on_finish = on_finish
        self._nursery: trio.Nursery | None = None
        # Children that were spawned before this job's task had opened its nursery.
        self._early_children: list[Callable[[trio.Nursery], None]] = []
        self._in_body = False
        self._cancel_watch: trio.CancelScope | None = None

    @enable_ki_protection
    def spawn(
        self,
        fn: Callable[[*Args], Awaitable[U]],
        /,
        *args: *Args,
        priority: int | None = None,
        name: str | None = None,
    ) -> Job[U]:
        if self.finished or (self._nursery and not self._in_body and not self.children):
            raise RuntimeError(f"job {self.name!r} has finished, so it can't have a new child")
        child: LocalJob[U] = LocalJob(self.runtime, name or fn, priority, self)
        if self._nursery is None:
            self._early_children.append(child.prepare(fn, args))
            child.register()
        else:
            child.start(self._nursery, fn, args)
        return child

    @enable_ki_protection
    def cancel(self) -> None:
        if not self.finished:
            if self._nursery is not None:
                self._nursery.cancel_scope.cancel()
            self.unwinding = True
            self.refresh()

    def start(
        self, nursery: trio.Nursery, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]
    ) -> None:
        """Run ``fn(*args)`` as a task of the nursery."""
        self.prepare(fn, args)(nursery)
        self.register()

    def prepare(
        self, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]
    ) -> Callable[[trio.Nursery], None]:
        """Make the call, so that a mistake in it is the spawner's. Gives what starts the task."""
        check_function(fn)
        context = copy_context()
        context.run(running_job.set, self)
        coro = context.run(fn, *args)
        if not isinstance(coro, Coroutine):
            raise TypeError(
                f"expected an async function, but {name_of(fn)} returned {type(coro).__name__}: "
                "use 'async def', or trio.to_thread.run_sync for blocking code"
            )

        def launch(nursery: trio.Nursery) -> None:
            named, self._named = self._named, None  # A partial would keep its arguments alive.
            try:
                context.run(lambda: nursery.start_soon(self._main, coro, name=named))
            except RuntimeError:
                coro.close()
                raise
            # Queued now and not when its task first runs, since trio starts tasks in any order.
            self.runtime.gate.arrive(self.seat)

        return launch

    def apply_controls(self) -> None:
        moved = self.priority != self.seat.priority
        self.runtime.gate.change(self.seat, priority=self.priority, held=self.held)
        self._watch_if_held()
        if moved:
            for watcher in self.priority_watchers.values():
                watcher(self.priority)

    def finish(self, status: JobStatus) -> None:
        # The task's context holds this job, and the cycle would be left to the garbage collector.
        del self.seat.task
        self._nursery = self.seat.on_step = None
        if self.arena is not None:
            self.runtime.return_arena(self.arena)
            self.arena = None
        super().finish(status)
        if self._on_finish is not None:
            self._on_finish(self)

    @enable_ki_protection
    async def _main(self, coro: Coroutine[Any, Any, T]) -> None:
        returned = False
        try:
            async with QuietNursery() as nursery:
                self._enter_body(nursery)
                try:
                    self.value = await self.runtime.gate.drive(self.seat, coro)
                    returned = True
                finally:
                    self._in_body = False
                    if self._cancel_watch is not None:
                        self._cancel_watch.cancel()
        except BaseException as error:
            if is_cancellation(error):
                self.finish(JobStatus.CANCELLED)
                raise
            self.error = error
            self.finish(JobStatus.FAILED)
            if not isinstance(error, self._keeps):
                raise
        else:
            completed = returned and not nursery.cancel_scope.cancelled_caught
            self.finish(JobStatus.COMPLETED if completed else JobStatus.CANCELLED)

    def _enter_body(self, nursery: trio.Nursery) -> None:
        self._nursery, self._in_body = nursery, True
        if self.unwinding:
            nursery.cancel_scope.cancel()
        for launch in self._early_children:
            launch(nursery)
        self._early_children.clear()
        self._watch_if_held()

    def _watch_if_held(self) -> None:
        if self.held and self._in_body and self._cancel_watch is None:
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
                    self.unwinding = True
                    self.refresh()
