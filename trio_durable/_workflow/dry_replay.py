"""Running code against a journal with no store, no steps and no effects."""

import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NoReturn

import trio

from .._core.journal import mismatch, show_call
from .._core.run import Run
from .._functions.function import AnyFunction, Registry
from .._records import requests
from .._records.execution import Execution
from .._records.journal import Called, Entry, Finished, Kind, OutcomeKind
from .execute import execute, how_it_ended
from .turns import Unwind


class _Stage:
    """A `Host` that does nothing for its run."""

    def __init__(self, registry: Registry, now: float) -> None:
        self.registry = registry
        self.fatal: BaseException | None = None
        self._now = now

    def now(self) -> float:
        return self._now

    def stop_process(self, error: BaseException) -> None:
        self.fatal = error

    def write_soon(self, run: Run) -> None:
        pass

    def _never(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AssertionError("a rehearsal closes before it would go live")

    wake_at = idle = _never
    take_slot: Callable[..., bool] = _never
    spawn: Callable[..., None] = _never
    invoke: Callable[..., Awaitable[Any]] = _never
    dependency: Callable[..., object] = _never


class _Rehearsal(Run):
    """It closes where the journal ends. ``ended`` is set if the code should end there too."""

    ended: Finished | None = None

    @property
    def silent(self) -> bool:
        return True

    def call(self, id: str, kind: Kind, name: str, arguments: bytes, **options: Any) -> Called:
        if self.journal.upcoming is None:
            self._past_the_end("the code made " + show_call(id, kind, name, arguments))
            raise Unwind
        return super().call(id, kind, name, arguments, **options)

    def deliver(self) -> bool:
        if self.journal.upcoming is not None:
            return super().deliver()
        self._past_the_end("the code goes on waiting")
        return True

    def _past_the_end(self, came: str) -> None:
        self.close(None if self.ended is None else requests.Block(mismatch(self.ended, came)))


async def dry_replay(
    registry: Registry, fn: AnyFunction, execution: Execution, journal: Sequence[Entry]
) -> requests.ExitReason | None:
    """How the code ends on this journal: with a `Block` if it differs, None if it would go on."""
    last = journal[-1]
    stage = _Stage(registry, last.at)
    run = _Rehearsal(stage, execution, iter(journal[:-1] if type(last) is Finished else journal))
    # A terminated execution was cut off wherever it stood.
    if type(last) is Finished and last.ending in (OutcomeKind.VALUE, OutcomeKind.ERROR):
        run.ended = last

    async def shielded() -> None:
        with trio.CancelScope(shield=True):
            await execute(run, fn)

    async with trio.open_nursery() as nursery:
        contextvars.Context().run(nursery.start_soon, shielded)
    if stage.fatal is not None:
        raise stage.fatal
    if run.ended is None or isinstance(run.exit_reason, requests.Block):
        return run.exit_reason
    if isinstance(run.exit_reason, requests.Finish) and run.exit_reason.ending is run.ended.ending:
        return run.exit_reason
    return requests.Block(mismatch(run.ended, how_it_ended(run.exit_reason)))
