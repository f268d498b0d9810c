"""The calls that ``ctx.run`` makes in this process: steps and sub-workflows."""

import inspect
from collections.abc import Sequence
from typing import Any

from .._core import waits
from .._functions.function import Definition
from .._records.journal import Kind, OutcomeKind
from .._steps.step import Step
from .._values import Signature
from .branch import Branch
from .branch_nursery import BranchNursery
from .calls import Call
from .scopes import DeadlineScope
from .workflow import Workflow


def local_call(
    workflow: Workflow, given: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call[Any]:
    """The call that ``ctx.run`` stands for."""
    fn, signature = workflow.registry.prepare(given)
    kind = WorkflowCall if fn.role == "workflow" else StepCall
    return kind(workflow, fn, signature, signature.encode(args, kwargs))


class _LocalCall(Call[Any]):
    def __init__(
        self, workflow: Workflow, fn: Definition, signature: Signature, arguments: bytes
    ) -> None:
        self._workflow = workflow
        self._name = fn.name
        self._fn = fn
        self._signature = signature
        self._arguments = arguments
        self._forgettable = False


class StepCall(_LocalCall):
    """A step in this process."""

    _kind = Kind.STEP
    _options = ("timeout", "retry", "priority", "throttle")

    async def _make(self, id: str | None) -> Any:
        workflow, fn, signature = self._workflow, self._fn, self._signature
        branch = workflow.turns.enter() or await workflow.turns.refuse()
        call = workflow.recorder.call(
            id or branch.next_id(),
            Kind.STEP,
            fn.name,
            self._arguments,
            signature=signature,
            timeout=self._timeout,
            deferred=fn.deferred,
        )
        step = Step(
            workflow.steps,
            call,
            fn,
            signature,
            self._arguments,
            self._retry or fn.retry,
            self._throttles,
            branch.priority if self._priority is None else self._priority,
        )
        data = await workflow.wait(step, branch)
        return workflow.recorder.decode(call, signature.result.decode_completed, data)


class WorkflowCall(_LocalCall):
    """A sub-workflow: a branch of this execution, whose code is replayed with the rest."""

    _kind = Kind.WORKFLOW
    _options = ("timeout", "priority")

    async def _make(self, id: str | None) -> Any:
        workflow, signature = self._workflow, self._signature
        branch = workflow.turns.enter() or await workflow.turns.refuse()
        id = id or branch.next_id()
        call = workflow.recorder.call(
            id, Kind.WORKFLOW, self._name, self._arguments, signature=signature
        )
        record = waits.Enclosing(workflow.calls, call)
        if workflow.entered is not None:
            workflow.entered.add(id)
        try:
            data = signature.result.encode(await self._within_timeout(id, branch))
        except Exception as error:
            if workflow.turns.closed:
                raise
            data = workflow.codec.encode_error(error)
            record.end(workflow.recorder.note, OutcomeKind.ERROR, data)
        except BaseException:
            if not workflow.turns.closed:
                record.end(workflow.recorder.note, OutcomeKind.CANCELLED)
            raise
        else:
            record.end(workflow.recorder.note, OutcomeKind.VALUE, data)
            return signature.result.decode(data)
        # The stored copy, which is what a parent in another process would get.
        raise workflow.codec.decode_error(data)

    async def _within_timeout(self, id: str, parent: Branch) -> Any:
        limits = [each for each in (self._timeout, self._fn.timeout) if each is not None]
        if not limits:
            return await self._in_own_nursery(id, parent)
        with DeadlineScope(self._workflow, min(limits), fail=True, id=f"{id}.0"):
            return await self._in_own_nursery(id, parent)

    async def _in_own_nursery(self, id: str, parent: Branch) -> Any:
        workflow = self._workflow
        args, kwargs = self._signature.decode(self._arguments)
        priority = parent.priority if self._priority is None else self._priority
        async with BranchNursery(workflow, "bare") as nursery:
            branch = nursery.start(
                lambda _: call_workflow(workflow, self._fn, args, kwargs), id, priority
            )
        return branch.value


def call_workflow(
    workflow: Workflow, fn: Definition, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """An awaitable of a workflow's result. A plain wrapper may answer without calling the code."""
    result = fn.plain(workflow.context, *args, **kwargs)
    return result if inspect.isawaitable(result) else _at_hand(result)


async def _at_hand(value: object) -> object:
    return value
