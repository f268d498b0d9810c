"""Blocks that a workflow enters and leaves: deadlines and limits."""

import math
from functools import partial
from types import TracebackType

import trio

from .._core import commands, waits
from .._records import keys, requests
from .._records.journal import Called, Kind, OutcomeKind, Released
from . import guards
from .workflow import Workflow


class DeadlineScope:
    """A trio cancel scope that a durable timer cancels."""

    def __init__(
        self,
        workflow: Workflow,
        seconds: float,
        *,
        fail: bool,
        shield: bool = False,
        id: str | None = None,
    ) -> None:
        self._workflow = workflow
        self._seconds = seconds
        self._fail = fail
        self._id = id
        self._scope = trio.CancelScope(shield=shield)

    def __enter__(self) -> trio.CancelScope:
        workflow = self._workflow
        self._branch = branch = workflow.turns.holder()
        call = workflow.recorder.call(
            self._id or branch.next_id(),
            Kind.DEADLINE,
            "fail_after" if self._fail else "move_on_after",
            workflow.codec.encode_untyped({"seconds": self._seconds}),
            timeout=None if self._seconds == math.inf else self._seconds,
        )
        cancel = partial(workflow.turns.cancel, self._scope)
        self._timer = waits.Deadline(workflow.calls, call, cancel)
        return self._scope.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        try:
            swallowed = self._scope.__exit__(kind, error, traceback)
        finally:
            if not self._workflow.turns.closed:
                if self._branch.generators.closing:
                    raise guards.misplaced_context()
                self._timer.end(self._workflow.recorder.note, OutcomeKind.VALUE, b"null")
        if self._fail and self._scope.cancelled_caught and not self._workflow.turns.closed:
            raise trio.TooSlowError(f"the deadline of {self._seconds:g} s has passed") from None
        return swallowed


class Limit:
    """Holds one permit of a shared limit for the length of an ``async with`` block."""

    def __init__(self, workflow: Workflow, name: str, capacity: int, fair_by: str | None) -> None:
        self._workflow = workflow
        self._name = name
        self._capacity = capacity
        self._fair_by = fair_by
        # The call that took each branch's permit, as one object may be entered by several.
        self._held: dict[trio.lowlevel.Task, list[str]] = {}

    async def __aenter__(self) -> None:
        workflow = self._workflow
        branch = await workflow.turns.enter()
        id = branch.next_id()
        # A fork or a retry asks for the permit again from these.
        fair_by = {} if self._fair_by is None else {"fair_by": self._fair_by}
        arguments = workflow.codec.encode_untyped({"n": self._capacity, **fair_by})
        recorded = workflow.run.journal.upcoming
        if isinstance(recorded, Called) and recorded.kind is Kind.LIMIT:
            arguments = recorded.arguments  # A limit may be resized while executions are in flight.
        call = workflow.recorder.call(id, Kind.LIMIT, self._name, arguments)
        command = requests.Acquire(
            keys.reply(id),
            self._name,
            branch.priority,
            self._capacity,
            fair_by=self._fair_by,
            call_id=id,
        )
        await workflow.wait(commands.Permit(workflow.calls, call, command), branch)
        self._held.setdefault(trio.lowlevel.current_task(), []).append(id)

    async def __aexit__(self, *_: object) -> None:
        workflow = self._workflow
        if workflow.turns.closed:
            return
        held = self._held.get(trio.lowlevel.current_task())
        if not held:
            workflow.run.block(guards.abandoned_generator())
            return
        id = held.pop()
        workflow.turns.holder()
        if workflow.recorder.note(Released(workflow.calls.now(), id)):
            workflow.run.journal.command(requests.LeaveLimiter(keys.reply(id)))
