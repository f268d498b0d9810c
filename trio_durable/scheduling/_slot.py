"""A restartable job that lives no longer than its owner."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from ._job import Job, JobStatus
from ._nursery import QuietNursery
from ._policy import Policy, check_priority
from ._scheduler import LocalJob, LocalJobs, check_function, enclosing_job, enclosing_runtime

T = TypeVar("T")


class Slot(Generic[T]):
    """Holds the latest run of one function. :func:`open_slot` makes one."""

    def __init__(
        self,
        fn: Callable[..., Awaitable[T]],
        priority: int | None,
        runtime: LocalJobs,
        nursery: trio.Nursery,
    ) -> None:
        self._fn = fn
        self._priority = priority
        self._runtime = runtime
        self._nursery = nursery
        self._owner = enclosing_job()
        self._closed = False
        self._latest: LocalJob[T] | None = None
        self._last_to_begin: LocalJob[T] | None = None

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
        job: LocalJob[T] = LocalJob(
            self._runtime, self._fn, self._priority, self._owner, keeps=Exception
        )
        self._latest = job
        job.start(self._nursery, self._run, (job, args))
        return job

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

    async def _run(self, job: LocalJob[T], args: tuple[Any, ...]) -> T:
        if self._last_to_begin is not None:
            await self._last_to_begin.wait()
        await trio.lowlevel.checkpoint_if_cancelled()
        self._last_to_begin = job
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
    async with QuietNursery() as nursery:
        slot = Slot(fn, priority, enclosing_runtime() or LocalJobs(Policy()), nursery)
        try:
            if autostart:
                slot.start()
            yield slot
        finally:
            slot._closed = True  # noqa: SLF001
            slot.cancel()
