"""Waiting for a branch to end."""

from collections.abc import Generator, Sequence
from typing import Any, Generic, TypeVar

import trio

from .._errors import ExecutionCancelled
from .branch import Branch
from .branch_nursery import NO_RESULT
from .parking_lot import ParkingLot
from .turns import Turns

T_co = TypeVar("T_co", covariant=True)


class Future(Generic[T_co]):
    """The outcome of something started in a nursery. Await it, as often as you like.

    Awaiting one that was cancelled raises :exc:`ExecutionCancelled`.
    """

    __slots__ = ("_branch", "_turns")

    def __init__(self, turns: Turns, branch: Branch) -> None:
        self._turns = turns
        self._branch = branch

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._wait().__await__()

    async def _wait(self) -> T_co:
        branch = self._branch
        await _until_done(self._turns, branch)
        branch.seen = True
        if branch.error is None:
            value: T_co = branch.value
            return value
        if isinstance(branch.error, Exception):
            raise branch.error
        raise ExecutionCancelled(NO_RESULT)


def branch_of(future: Future[Any]) -> Branch:
    """The branch whose outcome a future is."""
    return future._branch  # noqa: SLF001


async def _until_done(turns: Turns, branch: Branch) -> None:
    waiter = turns.enter() or await turns.refuse()
    if not branch.done:
        if branch.waiters is None:
            branch.waiters = ParkingLot(turns)
        await branch.waiters.park(waiter)


async def stop_branches(turns: Turns, branches: Sequence[Branch]) -> None:
    """Cancel some branches, and wait until all of them have settled."""
    for branch in branches:
        assert branch.scope is not None
        branch.scope.cancel()
    with trio.CancelScope(shield=True):
        for branch in branches:
            await _until_done(turns, branch)
