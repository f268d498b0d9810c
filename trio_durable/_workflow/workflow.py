"""What all the workflow code of one run shares."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NoReturn

import trio

from .._core.pending import Pending
from .._core.recorder import whole
from .._core.run import Run
from .._errors import ExecutionCancelled
from .._functions.function import Definition
from .._functions.registry import Registry
from .._records.journal import OutcomeKind
from .._records.requests import Finish
from .._steps.attempt import Arguments
from .._steps.steps import Steps
from .._values import Signature, Twin
from .turns import Branch, Turns


def decode_arguments(signature: Signature, data: bytes) -> tuple[Arguments, bytes | None]:
    """Stored arguments, as `Recorder.decode` wants them."""
    args, kwargs, completed = signature.decode_completed(data)
    return (args, kwargs), completed


class Workflow:
    """The trio side of a run. Calls, nurseries and scopes are made from it."""

    # The private loop of an asyncio workflow, while that is running its tasks.
    asyncio_loop: Any = None
    # Runs the body of a ``loop="asyncio"`` workflow. `execute` sets it, as imports point that way.
    run_asyncio: Callable[[Definition, Sequence[Any], dict[str, Any]], Awaitable[Any]]
    # The tags as the code knows them, once it has asked.
    tags: dict[str, str] | None = None
    # Of the latest step's result, which may well be the next step's argument.
    twin: Twin | None = None

    def __init__(self, run: Run, registry: Registry, steps: Steps) -> None:
        self.run = run
        self.recorder = run.recorder
        self.calls = run.calls
        self.registry = registry
        self.codec = registry.codec
        self.steps = steps
        self.turns = Turns(run, run.execution.priority, self.exited)
        # The first argument of the workflow and its sub-workflows.
        self.context: object = None
        # The function that the code first ran under each name and version.
        self.called: dict[tuple[str, int], Definition] = {}
        # If it is a set, the call id of each sub-workflow that is entered is added, for telemetry.
        self.entered: set[str] | None = None

    @property
    def closed_early(self) -> bool:
        """Whether the run was closed before its code had ended."""
        return self.turns.closed and not isinstance(self.run.exit_reason, Finish)

    @property
    def silent(self) -> bool:
        """Whether the code has been here before, or is only unwinding."""
        return self.run.journal.upcoming is not None or self.turns.closed

    async def wait(self, pending: Pending, branch: Branch) -> bytes:
        """Park until a call's outcome is delivered, and give its value or raise its error."""
        pending.wake = branch.wake
        await self.turns.park(branch, pending)
        assert pending.outcome is not None
        if pending.outcome.ending is not OutcomeKind.VALUE:
            await self._raise(pending, branch)
        return pending.outcome.data

    async def _raise(self, pending: Pending, branch: Branch) -> NoReturn:
        call, outcome = pending.call, pending.outcome
        assert outcome is not None
        if outcome.ending is OutcomeKind.ERROR:
            raise self.recorder.decode(call, whole(self.codec.decode_error), outcome.data)
        if branch.cancelled:
            await self.turns.raise_cancelled(branch)
        if outcome.ending is OutcomeKind.TIMED_OUT:
            raise trio.TooSlowError(f"{call.kind} {call.name!r} timed out")
        raise ExecutionCancelled(f"child execution {call.child} of {call.name!r} was cancelled")

    def unwound(self) -> None:
        """The code has left, and every step has stopped. Nothing need wait for the collector."""
        self.run.unwound()
        self.turns.detach()
        self.context = self.twin = None
        vars(self).pop("run_asyncio", None)

    def exited(self, error: BaseException) -> None:
        """The code raised what is neither an outcome nor a cancel, such as `SystemExit`."""
        self.steps.exited("its code", error, self.run.close)
