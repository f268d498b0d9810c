"""What a run needs from the worker that carries it, and from the code that it runs."""

from collections.abc import Callable
from typing import Protocol


class Host(Protocol):
    """The worker's side of one run. Nothing here blocks."""

    now: Callable[[], float]
    """Unix time on the store's clock."""

    def write_soon(self) -> None:
        """Call `Run.take_append` when the next batch is made, and then `Run.acknowledge`."""

    def wake_at(self, at: float) -> None:
        """Call `Run.on_alarm` at this time, in place of any time given before."""

    def idle(self) -> None:
        """The run has only remote waits left, and gives up its slot. The host may suspend it."""

    def take_slot(self) -> bool:
        """Give an idle run a slot now or, failing that, call `Run.grant_slot` later."""


class Branches(Protocol):
    """The workflow code of one run."""

    def advance(self) -> None:
        """If no branch has the turn, call `Run.deliver` until one is ready or nothing is left."""

    def cancel_all(self) -> None:
        """Cancel the scope that covers the whole workflow."""

    def close(self) -> None:
        """Make every branch unwind."""
