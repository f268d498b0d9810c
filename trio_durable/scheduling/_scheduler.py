"""The scheduler of one trio thread: its jobs, its block, and what a job's code can ask for."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, cast

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._checks import check_count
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
from ._nursery import QuietNursery, is_cancellation
from ._policy import Policy

Args = TypeVarTuple("Args")
T = TypeVar("T")
U = TypeVar("U")

DEFAULT_ARENA_SIZE = 1 << 20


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
        levels = {
            priority: PriorityStatistics(
                self.gate.queued(priority), it.steps, it.total_wait, it.max_wait, it.run_time
            )
            for priority, it in enumerate(self.gate.totals)
        }
        return SchedulerStatistics(len(self.jobs), self.paused, levels)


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


class LocalJob(Job[T]):
    """Make one, then `start` it.

    :param named: Its name, or the function that it is named after.
    :param keeps: Errors that stay on the job and don't reach its nursery.
    """

    def __init__(
        self,
        runtime: LocalJobs,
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


def enclosing_runtime() -> LocalJobs | None:
    """That of the innermost open scheduler around the calling code, or else of its job."""
    runtime = _innermost.get()
    if runtime is not None and not runtime.closed:
        return runtime
    job = enclosing_job()
    return None if job is None else job.runtime


class Scheduler:
    """Runs jobs by priority. :func:`open_scheduler` makes one."""

    def __init__(self, table: JobTable, nursery: trio.Nursery) -> None:
        self._table = table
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
        job: LocalJob[T] = LocalJob(cast(LocalJobs, self._table), name or fn, priority, None)
        job.start(self._nursery, fn, args)
        return job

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
        job: LocalJob[T] = LocalJob(
            cast(LocalJobs, self._table), name or fn, priority, enclosing_job(), keeps=BaseException
        )
        try:
            async with QuietNursery() as nursery:
                job.start(nursery, fn, args)
        except BaseExceptionGroup as group:
            # The job keeps its errors, so this is a Ctrl-C that trio delivered to the nursery.
            for error in group.exceptions:
                if isinstance(error, KeyboardInterrupt):
                    raise error from None
            raise
        return job.unwrap()

    def statistics(self) -> SchedulerStatistics:
        """Return the queue depth, waits and run time at each priority."""
        return cast(LocalJobs, self._table).statistics()

    def job(self, id: int) -> Job[Any]:
        """Return the unfinished job of this scheduler that has this :attr:`Job.id`.

        :raises LookupError: if there is none.
        """
        if not isinstance(id, int) or isinstance(id, bool):
            raise LookupError(f"a job's id is an int, got {type(id).__name__}: convert it first")
        try:
            return self._table.jobs[id]
        except KeyError:
            raise LookupError(
                f"this scheduler has no unfinished job with the id {id}: "
                "keep the Job itself to read its result afterwards"
            ) from None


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
    jobs: list[LocalJob[T]] = [LocalJob(parent.runtime, fn, None, parent) for fn in fns]
    async with QuietNursery() as nursery:
        for job, fn in zip(jobs, fns, strict=True):
            job.start(nursery, fn, ())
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
            job = LocalJob(parent.runtime, fn, None, parent, keeps=Exception, on_finish=on_finish)
            job.start(nursery, fn, ())
    for loser in finishers[1:]:
        if loser.error is not None:
            logger.error("job %r failed after losing a race", loser.name, exc_info=loser.error)
    return (finishers[0] if finishers else job).unwrap()
