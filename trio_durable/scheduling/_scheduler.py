"""The scheduler of one trio thread: its jobs, its block, and what a job's code can ask for."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from types import TracebackType
from typing import Any, Generic, TypeVar, TypeVarTuple, cast

import attrs
import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._checks import check_count
from .._errors import leaves
from ._gate import Gate, Seat
from ._job import (
    Job,
    JobEvent,
    JobStatus,
    JobTable,
    PriorityStatistics,
    SchedulerStatistics,
    logger,
    running_job,
)
from ._memory import Arena, check_size
from ._policy import Policy, check_priority

Args = TypeVarTuple("Args")
T = TypeVar("T")
U = TypeVar("U")

DEFAULT_ARENA_SIZE = 1 << 20


class QuietNursery:
    """A nursery from which the body's own error, or a cancellation, comes without a group."""

    __slots__ = ("_manager",)

    @enable_ki_protection
    async def __aenter__(self) -> trio.Nursery:
        self._manager = trio.open_nursery(strict_exception_groups=True)
        return await self._manager.__aenter__()

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        own: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        try:
            return await self._manager.__aexit__(kind, own, traceback)
        except BaseExceptionGroup as group:
            failures = [error for error in group.exceptions if not is_cancellation(error)]
            # Trio copies a nested group as it takes out the cancellations that end here, so the
            # body's error is known by its leaves.
            own_leaves = set() if own is None else _leaf_ids(own)
            if any(not _leaf_ids(error) <= own_leaves for error in failures):
                raise
            survivor = (failures or group.exceptions)[0]
            if own is not None and (not failures or _leaf_ids(survivor) == own_leaves):
                return False
        raise survivor


def _leaf_ids(error: BaseException) -> set[int]:
    return set(map(id, leaves(error)))


def is_cancellation(error: BaseException) -> bool:
    """Whether ``error`` is :exc:`trio.Cancelled`, or a group of nothing else."""
    return all(isinstance(each, trio.Cancelled) for each in leaves(error))


class LocalJobs(JobTable):
    """It owns no task, so jobs that belong to other nurseries can outlive the scheduler's block."""

    def __init__(
        self,
        policy: Policy,
        tracer: Callable[[JobEvent], object] | None = None,
        arena_size: int = DEFAULT_ARENA_SIZE,
        shared_arenas: bool = False,
    ) -> None:
        super().__init__(tracer)
        self.gate = Gate(policy)
        self.new_arena = partial(Arena, check_size(arena_size), shared=shared_arenas)

    def statistics(self) -> SchedulerStatistics:
        return self.count(
            PriorityStatistics(
                self.queued(level), it.steps, it.total_wait, it.max_wait, it.run_time
            )
            for level, it in enumerate(self.gate.totals)
        )

    def queued(self, priority: int) -> int:
        return self.gate.queued(priority)


def enclosing_job() -> "LocalJob[Any] | None":
    """The job whose code this is, unless that has finished."""
    job = running_job.get()
    return None if job is None or job.finished else cast("LocalJob[Any]", job)


def name_of(fn: object) -> str:
    """A short name for a function, without its arguments."""
    while isinstance(fn, partial):
        fn = fn.func
    return fn if isinstance(fn, str) else getattr(fn, "__qualname__", type(fn).__qualname__)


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


class LocalJob(Job[T]):
    """Making one calls ``fn(*args)``, so that a mistake in the call is the spawner's.

    :param nursery: Where its task runs, or None if that is its parent's, which has yet to open.
    :param name: Its name, or the function that it is named after.
    :param keeps: Errors that stay on the job and don't reach its nursery.
    :param table: Where it is counted and traced, if not in the runtime.
    """

    def __init__(
        self,
        runtime: LocalJobs,
        nursery: trio.Nursery | None,
        fn: Callable[..., Awaitable[T]],
        args: tuple[Any, ...] = (),
        *,
        name: object = None,
        priority: int | None = None,
        parent: "LocalJob[Any] | None" = None,
        keeps: type[BaseException] | tuple[()] = (),
        on_finish: "Callable[[LocalJob[T]], object] | None" = None,
        table: JobTable | None = None,
        id: int | None = None,
    ) -> None:
        check_function(fn)
        name = name or fn
        super().__init__(table or runtime, name_of(name), priority, parent, id)
        self.runtime = runtime
        self.seat = Seat(self.priority, partial(self.trace, "step") if runtime.tracer else None)
        self.arena: Arena | None = None
        self.priority_watchers: dict[Callable[[int], None], None] = {}
        self._keeps = keeps
        self._on_finish = on_finish
        self._nursery: trio.Nursery | None = None
        # What starts each child that was spawned before this job's task had opened its nursery.
        self._early_children: list[Callable[[trio.Nursery], None]] = []
        self._in_body = False
        self._cancel_watch: trio.CancelScope | None = None

        context = copy_context()
        context.run(running_job.set, self)
        if not isinstance(coro := context.run(fn, *args), Coroutine):
            raise TypeError(
                f"expected an async function, but {name_of(fn)} returned {type(coro).__name__}: "
                "use 'async def', or trio.to_thread.run_sync for blocking code"
            )

        def launch(nursery: trio.Nursery) -> None:
            try:
                context.run(lambda: nursery.start_soon(self._main, coro, name=name))
            except RuntimeError:  # The nursery has just closed.
                coro.close()
                raise
            # Queued now and not when its task first runs, since trio starts tasks in any order.
            runtime.gate.arrive(self.seat)

        if nursery is not None:
            launch(nursery)
        elif parent is not None:
            parent._early_children.append(launch)  # noqa: SLF001
        self.register()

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
        return LocalJob(
            self.runtime, self._nursery, fn, args, name=name, priority=priority, parent=self
        )

    @enable_ki_protection
    def cancel(self) -> None:
        if not self.finished:
            if self._nursery is not None:
                self._nursery.cancel_scope.cancel()
            self.unwinding = True
            self.refresh()

    def apply_controls(self) -> None:
        moved = self.priority != self.seat.priority
        self.runtime.gate.change(self.seat, priority=self.priority, held=self.held)
        self._watch_if_held()
        if moved:
            for watcher in self.priority_watchers:
                watcher(self.priority)

    def finish(self, status: JobStatus) -> None:
        # The task's context holds this job, and the cycle would be left to the garbage collector.
        del self.seat.task
        self._nursery = self.seat.on_step = None
        if self.arena is not None:
            with suppress(BufferError):  # Something holds its buffer, and may keep it.
                self.arena.close()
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


_innermost: ContextVar[LocalJobs | None] = ContextVar("trio_durable.scheduling", default=None)


class Scheduler:
    """Runs jobs by priority. :func:`open_scheduler` makes one."""

    def __init__(self, table: Any, nursery: trio.Nursery) -> None:
        self._table: LocalJobs = table
        self._nursery = nursery

    @property
    def cancel_scope(self) -> trio.CancelScope:
        """The scope around the block's body and every job from :meth:`spawn`."""
        return self._nursery.cancel_scope

    @enable_ki_protection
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
        self._table.check_open()
        return LocalJob(self._table, self._nursery, fn, args, name=name, priority=priority)

    @enable_ki_protection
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
        self._table.check_open()
        options: dict[str, Any] = {"name": name, "priority": priority, "parent": enclosing_job()}
        try:
            async with QuietNursery() as nursery:
                job = LocalJob(self._table, nursery, fn, args, keeps=BaseException, **options)
        except BaseExceptionGroup as group:
            # The job keeps its errors, so this is a Ctrl-C that trio delivered to the nursery.
            for error in group.exceptions:
                if isinstance(error, KeyboardInterrupt):
                    raise error from None
            raise
        return job.unwrap()

    def statistics(self) -> SchedulerStatistics:
        """Return the queue depth, waits and run time at each priority."""
        return self._table.statistics()

    def job(self, id: int) -> Job[Any]:
        """Return the unfinished job of this scheduler that has this :attr:`Job.id`.

        :raises LookupError: if there is none.
        """
        if not isinstance(id, int) or isinstance(id, bool):
            raise LookupError(f"a job's id is an int, got {type(id).__name__}: convert it first")
        if id not in self._table.jobs:
            raise LookupError(
                f"this scheduler has no unfinished job with the id {id}: "
                "keep the Job itself to read its result afterwards"
            )
        return self._table.jobs[id]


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
    return _block(LocalJobs(Policy(boost, rate), tracer, arena_size, shared_arenas))


@asynccontextmanager
@enable_ki_protection
async def _block(runtime: LocalJobs) -> AsyncIterator[Scheduler]:
    outer = _innermost.get()
    _innermost.set(runtime)
    try:
        async with QuietNursery() as nursery:
            yield Scheduler(runtime, nursery)
    finally:
        _innermost.set(outer)
        runtime.closed = True


@attrs.define(eq=False, repr=False)
class Slot(Generic[T]):
    """Holds the latest run of one function. :func:`open_slot` makes one."""

    _fn: Callable[..., Awaitable[T]]
    _priority: int | None
    _runtime: LocalJobs
    _nursery: trio.Nursery
    _owner: LocalJob[Any] | None = attrs.Factory(enclosing_job)
    _closed: bool = False
    _latest: LocalJob[T] | None = None
    _last_to_begin: LocalJob[Any] | None = None

    @property
    def status(self) -> JobStatus:
        """That of the latest run, or ``idle`` before the first."""
        return JobStatus.IDLE if self._latest is None else self._latest.status

    @property
    def result(self) -> T | None:
        """The latest run's value once it has completed, else ``None``."""
        if self._latest is None or self._latest.status is not JobStatus.COMPLETED:
            return None
        return self._latest.value

    @property
    def error(self) -> BaseException | None:
        """The latest run's exception once it has failed, else ``None``."""
        return None if self._latest is None else self._latest.error

    @enable_ki_protection
    def start(self, *args: Any) -> Job[T]:
        """Cancel any run in progress and, once that has unwound, run the function with ``args``.

        :raises RuntimeError: if the slot's block has ended.
        """
        if self._closed:
            raise RuntimeError("this slot is closed: start it inside its 'async with' block")
        self.cancel()
        options: dict[str, Any] = {"name": self._fn, "priority": self._priority, "keeps": Exception}
        self._latest = LocalJob(
            self._runtime, self._nursery, self._run, args, parent=self._owner, **options
        )
        return self._latest

    def cancel(self) -> None:
        """Cancel the run in progress, if there is one."""
        if self._latest is not None:
            self._latest.cancel()

    def pause(self) -> None:
        """Pause the run in progress, if there is one."""
        if self._latest is not None:
            self._latest.pause()

    def resume(self) -> None:
        """Undo :meth:`pause`."""
        if self._latest is not None:
            self._latest.resume()

    async def _run(self, *args: Any) -> T:
        if self._last_to_begin is not None:
            await self._last_to_begin.wait()
        await trio.lowlevel.checkpoint_if_cancelled()
        self._last_to_begin = enclosing_job()
        return await self._fn(*args)


@asynccontextmanager
async def open_slot(
    fn: Callable[..., Awaitable[T]], /, *, autostart: bool = False, priority: int | None = None
) -> AsyncIterator[Slot[T]]:
    """Open a :class:`Slot` for ``fn``. Leaving the block cancels its run and waits for it.

    A run's exception is kept in :attr:`Slot.error` and doesn't disturb the owner. Runs are jobs of
    the scheduler around the block, if there is one, and children of the job that opened it.
    """
    check_function(fn)
    if priority is not None:
        check_priority(priority)
    if (runtime := _innermost.get()) is None or runtime.closed:
        runtime = LocalJobs(Policy()) if (job := enclosing_job()) is None else job.runtime
    async with QuietNursery() as nursery:
        slot = Slot(fn, priority, runtime, nursery)
        try:
            if autostart:
                slot.start()
            yield slot
        finally:
            slot._closed = True  # noqa: SLF001
            slot.cancel()


# What code inside a job can ask for.


def _require_job(caller: str) -> LocalJob[Any]:
    job = enclosing_job()
    if job is None:
        raise RuntimeError(
            f"{caller}() works only inside a job: start this code with scheduler.spawn() "
            "or scheduler.run()"
        )
    return job


def current_job() -> Job[Any]:
    """Return the job that the calling code belongs to, or raise :exc:`RuntimeError`."""
    return _require_job("current_job")


@enable_ki_protection
def current_arena() -> Arena:
    """Return the current job's own arena, which lasts until the job ends.

    :raises RuntimeError: outside a job.
    """
    job = _require_job("current_arena")
    if job.arena is None:
        job.arena = job.runtime.new_arena()
    return job.arena


async def yield_now() -> None:
    """Give way if something more urgent waits, the time slice is spent or the job is paused.

    Otherwise it only checks for cancellation, so it is cheap enough for an inner loop. Outside a
    job's own task it is a plain trio checkpoint.
    """
    job = enclosing_job()
    if job is not None and job.runtime.gate.may_continue(job.seat):
        await checkpoint_if_cancelled()
    else:
        await checkpoint()


class _YieldEvery(AsyncIterator[T]):
    """Not a generator, so that it is safe to ``break`` from."""

    def __init__(self, n: int, items: Iterable[T] | AsyncIterable[T]) -> None:
        self._n = self._left = n
        self._async_items = aiter(items) if isinstance(items, AsyncIterable) else None
        self._items = iter(() if isinstance(items, AsyncIterable) else items)

    async def __anext__(self) -> T:
        # Before taking an item, so that a cancellation loses none.
        if not self._left:
            await checkpoint()
            self._left = self._n
        self._left -= 1
        if self._async_items is not None:
            return await anext(self._async_items)
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None


def yield_every(n: int, items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    """Iterate over ``items`` with ``async for``, giving up the turn after every ``n`` of them."""
    return _YieldEvery(check_count(n, "yield_every's n, a count of 1 or more,"), items)


@enable_ki_protection
async def gather(*fns: Callable[[], Awaitable[T]]) -> list[T]:
    """Run each function as a child job, and return their values in argument order.

    As in a nursery, a failure cancels the rest and comes out in an :exc:`ExceptionGroup`.

    :raises JobCancelled: if :meth:`Job.cancel` stopped one of them.
    :raises RuntimeError: outside a job.
    """
    parent = _require_job("gather")
    async with QuietNursery() as nursery:
        jobs = [LocalJob(parent.runtime, nursery, fn, parent=parent) for fn in fns]
    await checkpoint_if_cancelled()
    return [job.unwrap() for job in jobs]


@enable_ki_protection
async def race(*fns: Callable[[], Awaitable[T]]) -> T:
    """Run each function as a child job, and return or raise the first outcome.

    The losers are cancelled and have finished by then. An error of theirs is logged.

    :raises ValueError: without any function.
    :raises RuntimeError: outside a job.
    """
    parent = _require_job("race")
    if not fns:
        raise ValueError("race() needs at least one async function")
    finishers: list[LocalJob[T]] = []
    nursery: trio.Nursery

    def on_finish(job: LocalJob[T]) -> None:
        if job.status is not JobStatus.CANCELLED:
            finishers.append(job)
            nursery.cancel_scope.cancel()

    async with QuietNursery() as nursery:
        for fn in fns:
            job = LocalJob(
                parent.runtime, nursery, fn, parent=parent, keeps=Exception, on_finish=on_finish
            )
    for loser in finishers[1:]:
        if loser.error is not None:
            logger.error("job %r failed after losing a race", loser.name, exc_info=loser.error)
    return (finishers[0] if finishers else job).unwrap()
