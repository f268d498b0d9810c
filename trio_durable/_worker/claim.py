"""What a worker keeps about each execution that it has in memory."""

import trio

from .._core.run import Run
from .._records.execution import Execution


class Claim:
    """From an execution's claim until its code has unwound and its last write is answered."""

    __slots__ = (
        "answered",
        "done",
        "execution",
        "failure",
        "has_slot",
        "noticed",
        "refused",
        "run",
        "trial",
        "waiting",
        "written",
    )

    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        self.run: Run | None = None
        self.has_slot = True
        # News came before there was a run to tell.
        self.noticed = False
        # Covers whatever it waits for before its code begins.
        self.waiting: trio.CancelScope | None = None
        # Set once its first write is answered, if anyone waits for that, and whether it failed.
        self.answered: trio.Event | None = None
        self.refused = False
        # Set once it has shown that it doesn't kill the process, if it is a suspect.
        self.trial: trio.Event | None = None
        # Set once the store will take no more from it.
        self.written = trio.Event()
        self.failure: Exception | None = None
        self.done = trio.Event()
