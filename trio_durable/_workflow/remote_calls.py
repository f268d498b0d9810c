"""The calls whose outcome comes from the store or the clock, and not from code in this process."""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from .._core import commands
from .._core.pending import Pending
from .._core.recorder import Decode, whole
from .._records import keys, requests
from .._records.execution import ANY_VERSION, Parent, Route, draft, new_token
from .._records.journal import Called, Kind
from .._values import plain
from .calls import Call
from .workflow import Workflow

T = TypeVar("T")


class ChildCall(Call[Any]):
    """Another execution: awaited if the kind is rpc, else independent."""

    def __init__(
        self,
        workflow: Workflow,
        kind: Kind,
        fn: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._name, self._fn, self._arguments = workflow.registry.bind(fn, args, kwargs)
        self._workflow, self._kind, self._forgettable = workflow, kind, False
        self._options = ("timeout", "priority", "target", *["throttle"] * (kind is Kind.RPC))

    async def _make(self, id: str | None) -> Any:
        workflow, awaited = self._workflow, self._kind is Kind.RPC
        branch = workflow.turns.enter() or await workflow.turns.refuse()
        id = id or branch.next_id()
        signature = self._fn.signature(workflow.codec) if self._fn else None
        child_id = keys.call_key(id, workflow.run.execution.token)
        call = workflow.recorder.call(
            id,
            self._kind,
            self._name,
            self._arguments,
            signature=signature,
            timeout=self._timeout if awaited else None,
            child=child_id,
        )
        priority = branch.priority if self._priority is None else self._priority
        command = self._start_command(keys.reply(id), child_id, priority)
        if awaited:
            pending: Pending = commands.Child(workflow.calls, call, command, self._throttles)
        else:
            pending = commands.Answered(workflow.calls, call, command)
        decode = signature.result.decode_completed if signature and awaited else whole(plain)
        return workflow.recorder.decode(call, decode, await workflow.wait(pending, branch))

    def _start_command(self, key: bytes, child_id: str, priority: int) -> requests.StartChild:
        execution, awaited = self._workflow.run.execution, self._kind is Kind.RPC
        child = draft(
            child_id,
            Route(self._target, self._name, self._fn.version if self._fn else ANY_VERSION),
            token=new_token(),
            priority=priority,
            now=self._workflow.calls.now(),
            by_name=self._fn is None,
            timeout=None if awaited else self._timeout,
            trace=execution.origin.trace if awaited else b"",
        )
        if awaited:
            child.origin = replace(child.origin, parent=Parent(execution.id, execution.token, key))
        return requests.StartChild(key, child, self._arguments)


class SimpleCall(Call[T]):
    """Any other call. ``open`` makes its pending form, and ``decode`` makes its value."""

    def __init__(
        self,
        workflow: Workflow,
        kind: Kind,
        name: str,
        open: Callable[[Called], Pending],
        decode: Decode[T],
        *,
        arguments: bytes = b"{}",
        **recorded: Any,
    ) -> None:
        self._workflow, self._kind, self._name = workflow, kind, name
        self._open, self._decode, self._arguments = open, decode, arguments
        self._recorded = recorded
        self._forgettable = False
        if kind in (Kind.SLEEP, Kind.PROMISE, Kind.RECEIVE):
            self._options = ("timeout",)

    async def _make(self, id: str | None) -> T:
        workflow = self._workflow
        branch = workflow.turns.enter() or await workflow.turns.refuse()
        call = workflow.recorder.call(
            id or branch.next_id(),
            self._kind,
            self._name,
            self._arguments,
            timeout=self._timeout,
            **self._recorded,
        )
        data = await workflow.wait(self._open(call), branch)
        return workflow.recorder.decode(call, self._decode, data)
