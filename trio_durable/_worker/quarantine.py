"""Running executions that may be killing their process, so that the right one gets the blame.

A suspect is an execution that has made no progress through several deaths of its process. Its
trial is a run with as little else going on as can be, and lasts until it makes progress or leaves.
"""

import math

import trio

from .._records.execution import Execution
from .._transitions.lifecycle import BLOCK_AFTER, SUSPECT_AFTER

# A crash makes a suspect of every long step, and they mustn't all be run one after another. So
# first trials share this time, second ones each have it, and only the last is alone to its end.
_ALONE_SECONDS = 10


class Trial:
    """The quarantine sets ``begun``, and the suspect's claim sets ``over``."""

    def __init__(self) -> None:
        self.begun = trio.Event()
        self.over = trio.Event()


class Quarantine:
    """Lets suspects begin one at a time, and keeps other executions back meanwhile."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._turn = trio.StrictFIFOLock()
        self._open: set[Trial] = set()
        # Those that wait for their trial, or are alone in it.
        self._suspects = 0
        self._calm = trio.Event()

    @property
    def calm(self) -> bool:
        """Whether any execution may begin at once."""
        return not self._suspects

    def admit(self, execution: Execution) -> Trial | None:
        """The trial of a claimed execution, if it is a suspect."""
        if execution.crashes.count < SUSPECT_AFTER:
            return None
        if not self._suspects:
            self._calm = trio.Event()
        self._suspects += 1
        self._nursery.start_soon(self._hold, execution.crashes.count, trial := Trial())
        return trial

    async def _hold(self, crashes: int, trial: Trial) -> None:
        async with self._turn:
            seconds: float = _ALONE_SECONDS
            if crashes == SUSPECT_AFTER:
                seconds = min(1, seconds / self._suspects)
            elif crashes >= BLOCK_AFTER - 1:
                seconds = math.inf
                for other in list(self._open):
                    await other.over.wait()
            self._open.add(trial)
            trial.begun.set()
            with trio.move_on_after(seconds):
                await trial.over.wait()
        self._suspects -= 1
        if not self._suspects:
            self._calm.set()
        await trial.over.wait()
        self._open.discard(trial)

    async def wait_calm(self) -> None:
        """Keep an execution that is not a suspect out of the trials, though not for long."""
        with trio.move_on_after(_ALONE_SECONDS):
            await self._calm.wait()
