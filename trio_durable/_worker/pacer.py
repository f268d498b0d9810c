"""Letting a burst of starts in a few at a time."""

from collections.abc import Callable
from time import perf_counter, process_time

import trio

# How many go in with each batch, and roughly the CPU time that each takes.
_FEWEST, _MOST = 6, 32
_START_SECONDS = 0.0002


class Pacer:
    """A thousand runs that began in one tick of trio would stall the application's other tasks.

    They would also all be in memory together, where short ones could have come and gone. That
    makes every step dearer, in cache misses and garbage collections.
    """

    def __init__(self, ask_for_batch: Callable[[], None]) -> None:
        self._ask_for_batch = ask_for_batch
        self._left = _MOST
        self._idle_seconds = perf_counter() - process_time()
        # While anyone is here a batch has been asked for, so `refill` is sure to be called.
        self._waiting = trio.lowlevel.ParkingLot()
        # At most so many of those have been here since the last `admit_overdue`.
        self._old = 0

    async def admit(self) -> None:
        """Return when a start may go ahead, which outside a burst is at once."""
        if self._left:
            self._left -= 1
        else:
            self._ask_for_batch()
            await self._waiting.park()

    def refill(self) -> None:
        """A batch is being made, so let in those for the next."""
        before, self._idle_seconds = self._idle_seconds, perf_counter() - process_time()
        self._left = _MOST
        if self._waiting:
            # Time that the process spent waiting, as for a slow disk, has room for more starts.
            spare = max(0, int((self._idle_seconds - before) / _START_SECONDS))
            admitted = len(self._waiting.unpark(count=min(_FEWEST + spare, _MOST)))
            self._left = 0 if self._waiting else _MOST - admitted
            self._old = max(0, self._old - admitted)
            self._ask_for_batch()

    def admit_overdue(self) -> None:
        """Let in those who were here at the last call. It comes every second, to bound the wait."""
        self._waiting.unpark(count=self._old)
        self._old = len(self._waiting)

    def admit_all(self) -> None:
        """Let everyone in, as the worker is closing."""
        self._waiting.unpark_all()
