"""Letting a burst of starts in a few at a time."""

from collections.abc import Callable

import trio

_STARTS_PER_BATCH = 32


class Pacer:
    """A thousand runs that began in one tick of trio would stall the application's other tasks.

    They would also all be in memory together, where short ones could have come and gone.
    """

    def __init__(self, ask_for_batch: Callable[[], None]) -> None:
        self._ask_for_batch = ask_for_batch
        self._left = _STARTS_PER_BATCH
        # While anyone is here a batch has been asked for, so `refill` is sure to be called.
        self._waiting = trio.lowlevel.ParkingLot()

    async def admit(self) -> None:
        """Return when a start may go ahead, which outside a burst is at once."""
        if self._left:
            self._left -= 1
        else:
            self._ask_for_batch()
            await self._waiting.park()

    def refill(self) -> None:
        """A batch is being made, so let in those for the next."""
        self._left = _STARTS_PER_BATCH
        if self._waiting:
            self._left -= len(self._waiting.unpark(count=self._left))
            self._ask_for_batch()

    def admit_all(self) -> None:
        """Let everyone in. This is done every second, so a slow store holds nobody here."""
        self._waiting.unpark_all()
