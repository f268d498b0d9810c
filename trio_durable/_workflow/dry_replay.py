"""Running code against a journal with no store, no steps and no effects."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import trio

from .._core.recorder import Recorder, Unwind, mismatch, show_call
from .._core.run import Run
from .._functions.function import Definition
from .._functions.registry import Registry
from .._records import requests
from .._records.execution import Execution
from .._records.journal import Called, Entry, Finished, Kind, OutcomeKind
from .._steps.contexts import Contexts
from .._steps.steps import StepHost, Steps
from .._values import Codec
from . import checks
from .execute import execute, how_it_ended
from .workflow import Workflow


class _NoHost:
    """A `RunHost` for a run that closes before it would go live."""

    def __init__(self, now: float) -> None:
        self.now = lambda: now

    def write_soon(self) -> NoReturn:
        raise AssertionError("a dry replay went live")

    def wake_at(self, at: float) -> NoReturn:
        self.write_soon()

    idle = take_slot = write_soon


class _DryRun(Run):
    """It closes where the journal ends. ``ended`` is given if the code should end there too."""

    def __init__(
        self,
        now: float,
        codec: Codec,
        execution: Execution,
        entries: Iterator[Entry],
        ended: Finished | None,
    ) -> None:
        super().__init__(_NoHost(now), codec, execution, entries)
        self.recorder = _DryRecorder(self, codec)
        self._ended = ended

    def deliver(self) -> bool:
        if self.journal.upcoming is not None:
            return super().deliver()
        self.past_the_end("the code goes on waiting")
        return True

    def past_the_end(self, came: str) -> None:
        self.close(None if self._ended is None else mismatch(self._ended, came))


class _DryRecorder(Recorder):
    def __init__(self, run: _DryRun, codec: Codec) -> None:
        super().__init__(
            run.journal, codec, run.calls.now, run.close, run.execution.mending.trusted
        )
        self._run = run

    def call(self, id: str, kind: Kind, name: str, arguments: bytes, **options: Any) -> Called:
        if self._run.journal.upcoming is None:
            self._run.past_the_end("the code made " + show_call(id, kind, name, arguments))
            raise Unwind
        return super().call(id, kind, name, arguments, **options)


class _SilentWorkflow(Workflow):
    silent = True


async def dry_replay(
    registry: Registry,
    fn: Definition,
    execution: Execution,
    journal: Sequence[Entry],
    contexts: Contexts | None = None,
) -> requests.ExitReason | None:
    """How the code ends on this journal: with a `Block` if it differs, None if it would go on."""
    last, ended = journal[-1], None
    # A terminated execution was cut off wherever it stood.
    if type(last) is Finished and last.ending in (OutcomeKind.VALUE, OutcomeKind.ERROR):
        ended = last
    entries = iter(journal[:-1] if type(last) is Finished else journal)
    run = _DryRun(last.at, registry.codec, execution, entries, ended)
    fatal: list[BaseException] = []

    async def replay(host: StepHost) -> None:
        workflow = _SilentWorkflow(run, registry, Steps(host, run, registry.codec, lambda: False))
        # All the code of a finished execution has run before, the part after its last call too.
        judged = checks.unchecked() if ended else contextlib.nullcontext()
        with trio.CancelScope(shield=True), judged:
            await execute(workflow, fn, run.begin(workflow.turns, None))

    async with trio.open_nursery() as nursery:
        context = (contexts or Contexts()).fresh(execution.context)
        context.run(nursery.start_soon, replay, StepHost(stop_process=fatal.append))
    if fatal:
        raise fatal[0]
    exit_reason = run.exit_reason
    if ended is None or isinstance(exit_reason, requests.Block):
        return exit_reason
    if isinstance(exit_reason, requests.Finish) and exit_reason.ending is ended.ending:
        return exit_reason
    return mismatch(ended, how_it_ended(exit_reason))
