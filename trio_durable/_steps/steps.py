"""The steps of one run, taken together."""

import logging
from collections.abc import Callable

import trio

from .._core.run import Run
from .._core.states import RunState
from .._records.requests import Block, Release
from .._values import Codec
from . import exits
from .host import StepHost

logger = logging.getLogger("trio_durable")

_WORKING = frozenset({RunState.LIVE, RunState.IDLE})
_LONG_WAIT_SECONDS = 10


class Steps:
    """Says whether a step may start, and waits for the running ones when the run closes."""

    def __init__(
        self, host: StepHost, run: Run, codec: Codec, is_owner: Callable[[], bool]
    ) -> None:
        self.host = host
        self.run = run
        self.around = host.around
        self.codec = codec
        # The latest checkpoint of each open call, by its id.
        self.checkpoints: dict[str, bytes] = {}
        self.token = trio.lowlevel.current_trio_token()
        self._is_owner = is_owner
        self._all_stopped: trio.Event | None = None

    def may_start(self) -> bool:
        """Whether a step's code may be called at this very moment. Any thread may ask.

        It must be asked after the attempt's last wait, with nothing between the answer and the
        call. During any wait the lease may lapse, and another worker may undo the execution.
        """
        return self.run.state in _WORKING and self._is_owner()

    def stopped(self) -> None:
        """An attempt has left `Effects.running`."""
        if self._all_stopped is None:
            self.run.branches.advance()
        elif not self.run.effects.running:
            self._all_stopped.set()

    def exited(self, who: str, error: BaseException) -> None:
        """User code raised what is neither an outcome nor a cancel, such as `SystemExit`."""
        if exits.stops_process(error):
            self.run.close(Release())
            self.host.stop_process(error)
        else:
            logger.error("execution %r: %s exited", self.run.execution.id, who, exc_info=error)
            self.run.drain(Block(exits.exit_reason(who, error)))

    def could_not_record(self, error: BaseException) -> None:
        """Judging or encoding an attempt's end raised. It must not reach the attempt's task."""
        if isinstance(error, Exception):
            logger.error("the end of a step could not be recorded", exc_info=error)
            self.run.block(f"the engine failed with {error!r}; resume it to try again")
        else:
            self.exited("recording a step's end", error)
        self.stopped()

    async def wait_stopped(self) -> None:
        """After the run has closed, wait for its steps, so that two runs never overlap."""
        if not self.run.effects.running:
            return
        self._all_stopped = trio.Event()
        with trio.move_on_after(_LONG_WAIT_SECONDS):
            await self._all_stopped.wait()
        if not self._all_stopped.is_set():
            logger.warning(
                "a step of execution %r was cancelled and has not stopped; the engine waits for it",
                self.run.execution.id,
            )
            await self._all_stopped.wait()
