"""Running executions that may be killing their process, so that the right one gets the blame."""

import math

import trio

from .._records.execution import Execution
from .._transitions.lifecycle import BLOCK_AFTER, SUSPECT_AFTER

# A crash makes a suspect of every long step, and they mustn't all be run one after another. So
# first trials share this time, second ones each have it, and only the last is alone to its end.
_PATIENCE_SECONDS = 10


class Quarantine:
    """A trial lasts until its execution makes progress, or leaves."""

    def __init__(self) -> None:
        self._turn = trio.StrictFIFOLock()
        self._open: set[trio.Event] = set()
        self._suspects = 0
        self._calm = trio.Event()
        self._calm.set()

    @property
    def calm(self) -> bool:
        """Whether no suspect is waiting for its trial, or alone in it."""
        return not self._suspects

    def expect(self, execution: Execution) -> bool:
        """Say whether a claimed execution is a suspect, for whom `hold` must then be called."""
        if execution.crashes < SUSPECT_AFTER:
            return False
        if not self._suspects:
            self._calm = trio.Event()
        self._suspects += 1
        return True

    async def hold(self, execution: Execution, begun: trio.Event, over: trio.Event) -> None:
        """Set ``begun`` when it is a suspect's turn, and keep the others back for a while."""
        async with self._turn:
            patience: float = _PATIENCE_SECONDS
            if execution.crashes == SUSPECT_AFTER:
                patience = min(1, patience / self._suspects)
            elif execution.crashes >= BLOCK_AFTER - 1:
                patience = math.inf
                for other in list(self._open):
                    await other.wait()
            self._open.add(over)
            begun.set()
            with trio.move_on_after(patience):
                await over.wait()
        self._suspects -= 1
        if not self._suspects:
            self._calm.set()
        await over.wait()
        self._open.discard(over)

    async def wait_calm(self) -> None:
        """Keep an execution that is not a suspect out of the trials, though not for long."""
        with trio.move_on_after(_PATIENCE_SECONDS):
            await self._calm.wait()
