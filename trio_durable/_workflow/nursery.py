"""The nursery that workflow code holds."""

from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar, TypeVarTuple, overload

import trio

from .._functions.function import Function, definition_of
from .branch import Body
from .branch_nursery import BranchNursery
from .calls import Call, body_of, forgive
from .future import Future
from .local_calls import local_call
from .workflow import Workflow

P = ParamSpec("P")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Nursery:
    """A trio nursery whose children are branches of a workflow. See `Context.open_nursery`."""

    cancel_scope: trio.CancelScope
    """Covers the block and every child."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self._branches = BranchNursery(workflow)

    @overload
    def start_soon(self, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def start_soon(self, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts) -> Future[T]: ...
    def start_soon(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:  # type: ignore[misc]
        """Start a durable function as `Context.run` would, or any async function as a branch.

        If it fails, the rest of the nursery is cancelled.
        """
        turns = self._workflow.turns
        parent = turns.holder()
        if self._branches.closed:
            raise RuntimeError("this nursery is closed; start its children inside its block")
        body = bind(self._workflow, fn, args, kwargs)
        id, scope = parent.next_id(), trio.CancelScope()
        return Future(turns, self._branches.start(body, id, parent.priority, scope=scope))

    async def __aenter__(self) -> Self:
        self.cancel_scope = (await self._branches.__aenter__()).cancel_scope
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        return await self._branches.__aexit__(kind, error, traceback)


def bind(workflow: Workflow, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Body:
    """The body of a branch that runs a durable function, or any async function."""
    if isinstance(fn, Function):
        return body_of(local_call(workflow, fn, args, kwargs))
    if isinstance(fn, Call):
        forgive(fn)
        raise TypeError("pass the function and its arguments here, or call .spawn() on the call")
    if not callable(fn):
        definition_of(fn)
    return lambda _: fn(*args, **kwargs)
