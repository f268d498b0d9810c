"""Virtual time: when a test's clock moves, and when it waits for steps and for the outbox.

On trio the test chooses the clock, which the store's time follows. On asyncio the tools start a
trio run of their own, whose clock skips ahead while the test awaits the engine and no step runs.
"""

import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, TypeVar

import outcome
import trio
from trio.lowlevel import RunVar, current_clock, in_trio_task
from trio.testing import MockClock, wait_all_tasks_blocked

from .._api.runtime import Attachment, Runtime
from .._appdb.database import catch_up
from .._checks import check_time
from .._portal import around_outside_call, hosted

T = TypeVar("T")

logger = logging.getLogger("trio_durable")

# A step may itself be waiting for virtual time to pass, so the clock can't wait for it for ever.
_HOLD_SECONDS = 2
PATIENCE_SECONDS = 5
# Real time in which other threads, and the test's other asyncio tasks, get to act.
_PAUSE_SECONDS = 0.001
# Unix times are floats with about this precision, and a timer must not be missed by rounding.
_MARGIN = 1e-6


class VirtualTime(Attachment):
    """The time of one store, and the work that it waits for."""

    def __init__(self) -> None:
        # The engine whose timers count, if it isn't the one that the test holds.
        self.worker: Runtime | None = None
        self._skipped = 0.0
        # The work that takes real time: what each is, and the real time at which it began.
        self._at_work: list[tuple[str, float]] = []
        self._may_have_rows = trio.Event()

    def clock(self, start: datetime | None = None) -> Callable[[], float]:
        """Unix time that begins at ``start``, or now, and then follows trio's clock."""
        trios = current_clock()
        first = int(time.time()) if start is None else check_time(start, "start")
        origin = first - trios.current_time()
        return lambda: origin + trios.current_time() + self._skipped

    async def wait_for(self, what: str, work: Callable[[], Awaitable[T]], *, in_trio: bool) -> T:
        """Do work, and keep the clock from leaping meanwhile, as to the timeout of a step."""
        skipper = _skipper.get()
        tests_own = skipper is None and isinstance(current_clock(), MockClock)
        if tests_own and in_trio:
            return await work()  # Its waits are in virtual time.
        self._at_work.append(entry := (what, time.monotonic()))
        try:
            with contextlib.nullcontext() if skipper is None else skipper.count("steps"):
                return await (_without_jumps(work) if tests_own else work())
        finally:
            self._at_work.remove(entry)

    def look_at_outbox(self) -> None:
        """Have the rows that wait carried out before time moves."""
        self._may_have_rows.set()

    async def read_outbox(self, runtime: Runtime) -> None:
        """Carry out the rows that wait. The engine's own relay reports a fault of the database."""
        if runtime.attachments:
            with contextlib.suppress(Exception):
                await self.wait_for("the outbox", lambda: catch_up(runtime), in_trio=False)

    async def _attach(self, runtime: Runtime) -> None:
        if (skipper := _skipper.get()) is not None:
            skipper.on_call = self.look_at_outbox

    async def _serve(self, runtime: Runtime) -> None:
        while True:
            await self._may_have_rows.wait()
            self._may_have_rows = trio.Event()
            await self.read_outbox(runtime)

    def skip_to_next_timer(self, runtime: Runtime) -> bool:
        """Move the store's time, and not trio's, to the next timer. Say whether there is one."""
        if (due := runtime.timers.next_due) < math.inf:
            self._skipped += max(0, due - runtime.batcher.store.now()) + _MARGIN
            runtime.timers.clock_jumped()
        return due < math.inf

    async def advance(self, runtime: Runtime, seconds: float) -> None:
        """Move time on from one timer to the next, and let all run that falls due at each."""
        now, clock = runtime.batcher.store.now, current_clock()
        end = now() + seconds
        hanging: set[tuple[str, float]] = set()
        self.look_at_outbox()
        while True:
            await self._wait_idle(hanging, patient=now() >= end)
            timers = (self.worker or runtime).timers
            if now() >= end and timers.next_due > now():
                return
            leap = max(0, min(timers.next_due, end) - now())
            if isinstance(clock, MockClock):
                # A step's own timeout is one of trio's deadlines.
                soonest = trio.lowlevel.current_statistics().seconds_to_next_deadline
                clock.jump(max(0, min(leap, soonest)) + _MARGIN)
            else:
                self._skipped += leap + _MARGIN
            timers.clock_jumped()

    async def _wait_idle(self, hanging: set[tuple[str, float]], *, patient: bool) -> None:
        await wait_all_tasks_blocked()
        while waited_for := set(self._at_work) - hanging:
            for what, began in waited_for:
                if not patient and time.monotonic() - began > PATIENCE_SECONDS:
                    hanging.add((what, began))
                    logger.warning("time goes on, though %s hasn't ended", what)
            await wait_all_tasks_blocked(_PAUSE_SECONDS)


async def _without_jumps(work: Callable[[], Awaitable[T]]) -> T:
    """Wait for another thread. Trio looks idle meanwhile, and an autojump clock would leap."""

    async def keep_busy() -> None:
        until = time.monotonic() + _HOLD_SECONDS
        with scope:
            while time.monotonic() < until:
                time.sleep(0.0001)
                await trio.lowlevel.checkpoint()

    scope = trio.CancelScope(shield=True)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_busy)
        result = await outcome.acapture(work)
        scope.cancel()
    return result.unwrap()


# On asyncio.


class _Skipper:
    """A clock that runs as the real one does, and also skips when only the test is waiting."""

    def __init__(self) -> None:
        self.clock = MockClock(rate=1)
        self.on_call: Callable[[], None] = lambda: None
        self._counts = {"calls": 0, "steps": 0}

    @contextlib.contextmanager
    def count(self, kind: str) -> Iterator[None]:
        if kind == "calls":
            self.on_call()
        self._add(kind, 1)
        try:
            yield
        finally:
            self._add(kind, -1)

    def _add(self, kind: str, change: int) -> None:
        self._counts[kind] += change
        skips = self._counts["calls"] and not self._counts["steps"]
        self.clock.autojump_threshold = _PAUSE_SECONDS if skips else math.inf


_skipper = RunVar[_Skipper | None]("skipper", None)


def open_from_either(opening: AbstractAsyncContextManager[T]) -> AbstractAsyncContextManager[T]:
    """A context manager of trio's, for a test on trio or on asyncio."""
    if in_trio_task():
        return opening
    skipper = _Skipper()

    @contextlib.asynccontextmanager
    async def with_skipper() -> AsyncIterator[T]:
        _skipper.set(skipper)
        around_outside_call.set(lambda: skipper.count("calls"))
        async with opening as opened:
            yield opened

    return hosted(with_skipper(), skipper.clock)


async def call_from_either(work: Callable[[], Awaitable[T]]) -> T:
    """Await trio code, for a test on trio or on asyncio."""

    @contextlib.asynccontextmanager
    async def result() -> AsyncIterator[T]:
        yield await work()

    async with open_from_either(result()) as value:
        return value


def default_loop(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with async steps on the loop of the calling test unless they say otherwise."""
    return {"loop": "trio" if in_trio_task() else "asyncio", **options}
