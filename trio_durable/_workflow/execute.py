"""Taking a run from its first entry to its exit_reason."""

import functools
from typing import Any, NoReturn

import trio

from .._core.journal import mismatch
from .._core.run import Run
from .._errors import LimitExceeded, SerializationError
from .._functions.function import AnyFunction, step_guard
from .._records import requests
from .._records.execution import new_token
from .._records.journal import OutcomeKind, Started
from .._values import describe_error
from . import guards
from .calls import local_call, open_nursery
from .context import ROOT_BRANCH, Context
from .nursery import ContinueAsNew, drive, is_outcome
from .turns import Unwind


# Ctrl-C goes to the main task instead of into workflow code, which might record its cleanup.
@trio.lowlevel.enable_ki_protection
async def execute(run: Run, fn: AnyFunction, arguments: bytes | None = None) -> None:
    """Run the code until the run is closed and all has stopped. Pass ``arguments`` if unstored."""
    if arguments is None:
        started = run.journal.upcoming
        assert isinstance(started, Started)
        arguments, run.began_at = started.arguments, started.at
        run.journal.consume()
    else:
        run.journal.record(Started(run.execution.created_at, arguments))
    branch = run.turns.create(ROOT_BRANCH, run.execution.priority, None)
    exit_reason: requests.ExitReason | None = None
    guard = step_guard.set(functools.partial(_refuse_step, run))
    try:
        await run.turns.first_turn(branch)
        exit_reason = await drive(run, branch, _run_code(run, fn, arguments))
    except BaseException as error:
        if isinstance(error, Exception):
            exit_reason = requests.Finish(OutcomeKind.ERROR, run.codec.encode_error(error))
        elif not run.turns.closed and not is_outcome(error):
            run.interrupt_process(error)
    step_guard.reset(guard)
    if (unread := run.journal.upcoming) is not None and not isinstance(exit_reason, requests.Block):
        exit_reason = requests.Block(mismatch(unread, how_it_ended(exit_reason)))
    run.close(exit_reason)
    run.turns.last_turn(branch)
    await run.wait_unwound()


def _refuse_step(run: Run, name: str) -> NoReturn:
    run.block(guards.direct_step(name))
    raise Unwind


async def _run_code(run: Run, fn: AnyFunction, arguments: bytes) -> requests.ExitReason:
    execution, signature = run.execution, fn._signature(run.codec)
    try:
        args, kwargs = signature.decode(arguments)
    except (SerializationError, LimitExceeded) as error:
        if execution.by_name and execution.epoch == 1:
            raise  # They never did fit, so it is the caller's mistake.
        return requests.Block(
            f"the stored arguments of {fn.name!r} no longer fit: {error}. Restore the signature, "
            "or give the new parameter or field a default"
        )
    if execution.deadline is not None:
        run.set_deadline(execution.deadline)
    if fn._role == "workflow" and fn._timeout is not None:
        run.set_deadline(execution.starts_at + fn._timeout)
    run.context = Context(run, fn)
    value: Any = None
    continuing = None
    async with open_nursery(run, "bare") as nursery:
        run.root_scope = nursery.cancel_scope
        try:
            if fn._role == "workflow":
                value = await fn._plain(run.context, *args, **kwargs)
            else:
                value = await local_call(run, fn, tuple(args), kwargs)
        except ContinueAsNew as request:
            continuing = request.arguments
    if run.interrupted is not None and nursery.cancel_scope.cancelled_caught:
        return requests.Finish(run.interrupted)
    if continuing is not None:
        return requests.Continue(new_token(), continuing)
    return requests.Finish(OutcomeKind.VALUE, signature.result.encode(value))


def how_it_ended(exit_reason: requests.ExitReason | None) -> str:
    """What the code did, for a mismatch's reason."""
    if isinstance(exit_reason, requests.Finish) and exit_reason.ending is OutcomeKind.ERROR:
        error = describe_error(exit_reason.data)
        return f"the workflow raised {error.type}: {error.message[:500]}"
    return "the workflow ended"
