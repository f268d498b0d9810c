"""Taking a run from its first entry to its exit: for a worker, or dry, with no store or steps."""

import contextlib
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import trio

from .._core.recorder import Recorder, Unwind, mismatch, show_call
from .._core.run import Run, RunHost
from .._errors import LimitExceeded, SerializationError
from .._functions.function import Definition, step_guard
from .._functions.registry import Registry
from .._records import requests
from .._records.execution import Execution, new_token
from .._records.journal import Called, Entry, Finished, Kind, OutcomeKind, Started
from .._steps.contexts import Contexts
from .._steps.steps import StepHost, StepOptions, Steps
from .._values import describe_error
from . import checks, hazards
from .asyncio_workflow import run_asyncio
from .calls import StepCall, call_workflow
from .context import Context
from .scopes import BranchNursery, ContinueAsNew, is_outcome
from .workflow import Workflow, decode_arguments

# The id under which the journal completes the execution's own arguments.
_START = ""

# How long the running steps of a blocked run have to finish. One that does is not run again.
_BLOCK_GRACE_SECONDS = 5


# Ctrl-C goes to the main task instead of into workflow code, which might record its cleanup.
@trio.lowlevel.enable_ki_protection
async def execute(workflow: Workflow, fn: Definition, started: Started | None) -> None:
    """Run the code until the run is closed and all has stopped. `Run.begin` gives ``started``."""
    run, turns = workflow.run, workflow.turns
    exit_reason: requests.ExitReason | None = None
    run.journal.on_caught_up = checks.caught_up
    guard = step_guard.set(functools.partial(_refuse_step, workflow))
    try:
        await turns.first_turn(turns.root)
        assert started is not None, "without it the run is closed"
        turns.root.in_engine = 1
        exit_reason = await checks.drive(
            workflow, turns.root, _run_code(workflow, fn, started.arguments)
        )
    except BaseException as error:
        if isinstance(error, Exception):
            exit_reason = requests.Finish(OutcomeKind.ERROR, workflow.codec.encode_error(error))
        elif not turns.closed and not is_outcome(error):
            workflow.exited(error)
    step_guard.reset(guard)
    if (unread := run.journal.upcoming) is not None and not isinstance(exit_reason, requests.Block):
        exit_reason = mismatch(unread, how_it_ended(exit_reason))
    if not turns.closed:
        run.close(exit_reason)
    turns.last_turn(turns.root)
    if run.effects.running and isinstance(run.exit_reason, requests.Block):
        with trio.move_on_after(_BLOCK_GRACE_SECONDS):
            await workflow.steps.wait_stopped()
        run.close(None)
    await workflow.steps.wait_stopped()
    workflow.unwound()


def _refuse_step(workflow: Workflow, name: str) -> NoReturn:
    workflow.run.block(hazards.direct_step(name))
    raise Unwind


async def _run_code(workflow: Workflow, fn: Definition, arguments: bytes) -> requests.ExitReason:
    run = workflow.run
    execution, signature = run.execution, fn.signature(workflow.codec)
    try:
        args, kwargs = run.recorder.read(
            _START, functools.partial(decode_arguments, signature), arguments
        )
    except (SerializationError, LimitExceeded) as error:
        if execution.by_name and execution.epoch == 1:
            raise  # They never did fit, so it is the caller's mistake.
        return requests.Block(
            f"the stored arguments of {fn.name!r} no longer fit: {error}. Restore the signature, "
            "or give the new parameter or field a default"
        )
    if execution.deadline is not None:
        run.set_deadline(execution.deadline)
    if fn.role == "workflow" and fn.timeout is not None:
        run.set_deadline(execution.starts_at + fn.timeout)
    workflow.context = Context(workflow, fn)
    workflow.run_asyncio = functools.partial(run_asyncio, workflow, fn)
    value: Any = None
    continuing = None
    async with BranchNursery(workflow, "bare") as nursery:
        workflow.turns.root_scope = nursery.cancel_scope
        # Nothing outside cancels it. Saying so ends trio's search for a deadline at each call here.
        nursery.cancel_scope.shield = True
        try:
            if fn.role == "workflow":
                hazards.adopt(fn.plain)
                with checks.in_workflow:
                    code = call_workflow(workflow, fn, args, kwargs)
                    del args, kwargs  # Or they would live as long as the run.
                    value = await code
            else:
                encoded = signature.encode_input(tuple(args), kwargs)
                value = await StepCall(workflow, fn, signature, encoded)
        except ContinueAsNew as request:
            continuing = request.arguments
    if run.interrupted is not None and nursery.cancel_scope.cancelled_caught:
        return requests.Finish(run.interrupted)
    if continuing is not None:
        return requests.Continue(new_token(), continuing)
    return requests.Finish(OutcomeKind.VALUE, signature.result.encode(value, workflow.twin))


def how_it_ended(exit_reason: requests.ExitReason | None) -> str:
    """What the code did, for a mismatch's reason."""
    if isinstance(exit_reason, requests.Finish) and exit_reason.ending is OutcomeKind.ERROR:
        error = describe_error(exit_reason.data)
        return f"the workflow raised {error.type}: {error.message[:500]}"
    return "the workflow ended"


class _DryRun(Run):
    """It closes where the journal ends, and so needs nothing of a host but the time."""

    # Set if the code should end there too.
    ended: Finished | None = None

    def deliver(self) -> bool:
        if self.journal.upcoming is not None:
            return super().deliver()
        self.past_the_end("the code goes on waiting")
        return True

    def past_the_end(self, came: str) -> None:
        self.close(None if self.ended is None else mismatch(self.ended, came))


class _DryRecorder(Recorder):
    run: _DryRun

    def call(self, id: str, kind: Kind, name: str, arguments: bytes, **options: Any) -> Called:
        if self.run.journal.upcoming is None:
            self.run.past_the_end("the code made " + show_call(id, kind, name, arguments))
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
    codec, clock = registry.codec, cast(RunHost, SimpleNamespace(now=lambda: last.at))
    run = _DryRun(clock, codec, execution, entries)
    recorder = _DryRecorder(run.journal, codec, clock.now, run.close, execution.mending.trusted, ())
    run.ended, run.recorder, recorder.run = ended, recorder, run
    fatal: list[BaseException] = []

    async def replay(host: StepHost) -> None:
        workflow = _SilentWorkflow(run, registry, Steps(host, run, codec, lambda: False))
        # All the code of a finished execution has run before, the part after its last call too.
        judged = checks.unchecked() if ended else contextlib.nullcontext()
        with trio.CancelScope(shield=True), judged:
            await execute(workflow, fn, run.begin(workflow.turns, None))

    async with trio.open_nursery() as nursery:
        context = (contexts or Contexts()).fresh(execution.context)
        context.run(nursery.start_soon, replay, StepHost(StepOptions(), fatal.append))
    if fatal:
        raise fatal[0]
    exit_reason = run.exit_reason
    if ended is None or isinstance(exit_reason, requests.Block):
        return exit_reason
    if isinstance(exit_reason, requests.Finish) and exit_reason.ending is ended.ending:
        return exit_reason
    return mismatch(ended, how_it_ended(exit_reason))
