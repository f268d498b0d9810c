"""Tying a store's time, and steps in threads, to trio's clock."""

import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any

import outcome
import trio

# A thread may itself be waiting for virtual time to pass, so the clock can't be held for ever.
_HOLD_SECONDS = 2


def trio_wall_clock(start: datetime | None = None) -> Callable[[], float]:
    """Unix time that begins at ``start``, or now, and then follows trio's clock."""
    if start is not None and start.utcoffset() is None:
        raise ValueError(f"{start} has no time zone, so it is ambiguous; give it a tzinfo")
    clock = trio.lowlevel.current_clock()
    origin = (int(time.time()) if start is None else start.timestamp()) - clock.current_time()
    return lambda: origin + clock.current_time()


async def without_jumps(work: Callable[[], Awaitable[Any]]) -> Any:
    """Wait for a thread. Trio looks idle meanwhile, and an autojump clock would leap ahead."""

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
