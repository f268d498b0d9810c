"""Where database code runs: in a thread for a sync engine, in a greenlet for an async one.

The code is written once, as if it blocked. SQLAlchemy's greenlets turn each of its waits into an
await on asyncio, and a `Runner` does the same for the waits that aren't the database's.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa
import trio
from sqlalchemy.util import await_only, greenlet_spawn

from .._steps.loops import run_on_asyncio

T = TypeVar("T")

# How long a cancel waits for a step's commit, and for a query of the engine's own.
_COMMIT_SECONDS = 5
_QUERY_SECONDS = 1
# How often a thread that waits to be admitted looks for a cancel.
_CANCEL_SECONDS = 0.05


class Runner(Protocol):
    """The waits of the database code of one engine's steps."""

    def admitted(self) -> AbstractContextManager[None]:
        """Wait until few enough other steps use the database."""

    def pause(self, seconds: float) -> None:
        """Sleep, and raise if the step has been cancelled."""

    def check_cancelled(self) -> None:
        """Raise if the step has been cancelled."""

    def blocking(self, work: Callable[[], T]) -> T:
        """Call what would block an event loop."""

    def uninterrupted(self, work: Callable[[], None]) -> None:
        """Do database work that a cancel waits for. If it succeeds, the cancel came too late."""


def make_runner(engine: sa.Engine) -> Runner:
    """Steps queue here and not at the pool, where the application would be behind them."""
    if engine.dialect.name == "sqlite":
        at_once = 1  # Each holds the write lock.
    else:
        at_once = (isinstance(engine.pool, sa.QueuePool) and engine.pool.size()) or sys.maxsize
    return InGreenlet(at_once) if engine.dialect.is_async else InThread(at_once)


class InThread:
    """The `Runner` of ``def`` steps."""

    def __init__(self, at_once: int) -> None:
        self._room = threading.Semaphore(at_once)

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """See `Runner`."""
        while not self._room.acquire(timeout=_CANCEL_SECONDS):
            self.check_cancelled()
        try:
            yield
        finally:
            self._room.release()

    def pause(self, seconds: float) -> None:
        """See `Runner`."""
        time.sleep(seconds)
        self.check_cancelled()

    def check_cancelled(self) -> None:
        """See `Runner`."""
        trio.from_thread.check_cancelled()

    def blocking(self, work: Callable[[], T]) -> T:
        """See `Runner`."""
        return work()

    def uninterrupted(self, work: Callable[[], None]) -> None:
        """See `Runner`."""
        work()


class InGreenlet:
    """The `Runner` of ``async def`` steps."""

    def __init__(self, at_once: int) -> None:
        self._room = asyncio.Semaphore(at_once)

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """See `Runner`."""
        await_only(self._room.acquire())
        try:
            yield
        finally:
            self._room.release()

    def pause(self, seconds: float) -> None:
        """See `Runner`."""
        await_only(asyncio.sleep(seconds))

    def check_cancelled(self) -> None:
        """See `Runner`."""
        self.pause(0)

    def blocking(self, work: Callable[[], T]) -> T:
        """See `Runner`."""
        return await_only(asyncio.to_thread(work))

    def uninterrupted(self, work: Callable[[], None]) -> None:
        """See `Runner`."""
        await_only(_let_finish(greenlet_spawn(work), _COMMIT_SECONDS))


async def _let_finish(work: Awaitable[T], seconds: float) -> T:
    """Await ``work``. After a cancel it has so many seconds more to succeed."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await asyncio.wait([task], timeout=seconds)
        if task.cancel():
            # A driver's cleanup may wait for the same silent server, so it has a limit too.
            await asyncio.wait([task], timeout=_QUERY_SECONDS)
            task.cancel()
            raise
        if task.cancelled() or task.exception():
            raise
    return task.result()


class Interrupted(Exception):
    """The application cancelled the work's asyncio task, as one that cancels every task does."""


class Background:
    """Runs an engine's own database code from trio, apart from the threads of its steps."""

    def __init__(self, *, is_async: bool) -> None:
        self._is_async = is_async
        self._limiter = trio.CapacityLimiter(2)

    def sleep(self, seconds: float) -> None:
        """Sleep inside the code that `run` runs. It is real time, even under a test's clock."""
        if self._is_async:
            await_only(asyncio.sleep(seconds))
        else:
            time.sleep(seconds)

    async def run(self, work: Callable[..., T], *args: Any) -> T:
        """Give what ``work`` gives. A cancel waits briefly, so the connection is given back."""
        if self._is_async:
            try:
                return await run_on_asyncio(
                    lambda: _let_finish(greenlet_spawn(work, *args), _QUERY_SECONDS)
                )
            except asyncio.CancelledError:
                raise Interrupted from None
        await trio.lowlevel.checkpoint_if_cancelled()
        ended = threading.Event()

        def tracked() -> T:
            try:
                return work(*args)
            finally:
                ended.set()

        try:
            return await trio.to_thread.run_sync(
                tracked, abandon_on_cancel=True, limiter=self._limiter
            )
        except trio.Cancelled:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(ended.wait, _QUERY_SECONDS, limiter=self._limiter)
            raise
