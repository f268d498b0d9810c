"""An event that can be waited for again and again."""

import trio


class Wakeup:
    """Wakes the one task that waits on it. Wake-ups that come while it is busy count as one."""

    def __init__(self) -> None:
        self._due = False
        self._lot = trio.lowlevel.ParkingLot()

    def set(self) -> None:
        """Wake the task, now or when it next waits."""
        if not self._due:
            self._due = True
            self._lot.unpark()

    async def wait(self) -> None:
        """Return once `set` has been called since the last return. It may not be a checkpoint."""
        if not self._due:
            await self._lot.park()
        self._due = False
