"""The one primitive on which branches wait for each other."""

from collections import OrderedDict

from .branch import Branch
from .turns import Turns


class ParkingLot:
    """First come, first served. Nothing is recorded: replay repeats the order of turns."""

    __slots__ = ("_parked", "_turns")

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._parked: OrderedDict[Branch, None] = OrderedDict()

    def __len__(self) -> int:
        # Cancelled waiters leave first, or a value could be handed to one that won't take it.
        self._turns.settle_marks()
        return len(self._parked)

    async def park(self, branch: Branch) -> None:
        """Wait for `wake_one` or `wake_all`, or raise `trio.Cancelled`."""
        self._parked[branch] = None
        await self._turns.park(branch, self)
        if branch.cancelled:
            await self._turns.raise_cancelled(branch)

    def on_cancel(self, branch: Branch) -> None:
        """A cancelled branch leaves the lot at once."""
        del self._parked[branch]
        branch.wake()

    def wake_one(self) -> Branch | None:
        """Wake the longest waiter that isn't cancelled."""
        if not len(self):
            return None
        branch, _ = self._parked.popitem(last=False)
        branch.wake()
        return branch

    def wake_all(self) -> None:
        """Wake every waiter."""
        while self.wake_one():
            pass

    def wake(self, branch: Branch) -> None:
        """Wake one branch, if it is still here."""
        if len(self) and branch in self._parked:
            self.on_cancel(branch)
