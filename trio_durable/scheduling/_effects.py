"""What code inside a job can ask for."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._checks import check_count
from ._job import Job, JobStatus, logger
from ._memory import Arena
from ._nursery import QuietNursery
from ._scheduler import LocalJob, enclosing_job

T = TypeVar("T")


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
