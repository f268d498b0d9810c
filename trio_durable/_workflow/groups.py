"""Patterns built on nurseries: gather, race and compensation."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any, ParamSpec, TypeVarTuple, overload

import trio

from .._functions.function import Function
from .branch import Body, Branch
from .branch_nursery import BranchNursery, is_outcome
from .calls import Call, body_of, forgive
from .future import Future, branch_of, stop_branches
from .local_calls import local_call
from .nursery import bind
from .parking_lot import ParkingLot
from .workflow import Workflow

P = ParamSpec("P")
Ts = TypeVarTuple("Ts")


@contextmanager
def _bodies(workflow: Workflow, items: Sequence[Any]) -> Iterator[list[Body]]:
    """A branch's body for each item. Items that never start aren't reported as forgotten."""
    try:
        yield [_body(workflow, item) for item in items]
    finally:
        for item in items:
            if isinstance(item, Call):
                forgive(item)
            elif inspect.iscoroutine(item) and not item.cr_suspended:
                item.close()


def _body(workflow: Workflow, item: Any) -> Body:
    if isinstance(item, Call):
        return body_of(item)
    if isinstance(item, Future) or inspect.iscoroutine(item):
        return lambda _: item
    if not callable(item):
        raise TypeError(
            f"expected calls, futures or async functions, got {type(item).__name__}; "
            "unpack a list with *"
        )
    return bind(workflow, item, (), {})


async def gather(
    workflow: Workflow, items: Sequence[Any], limit: int | None, return_exceptions: bool
) -> list[Any]:
    """Run items as branches, at most ``limit`` at once, and give their results in order."""
    turns = workflow.turns
    room = ParkingLot(turns)
    running = 0

    def counted(body: Body) -> Body:
        async def run_one(branch: Branch) -> Any:
            nonlocal running
            try:
                value = await body(branch)
            except Exception as error:
                if not return_exceptions:
                    raise
                value = error
            running -= 1
            room.wake_one()
            return value

        return run_one if limit or return_exceptions else body

    with _bodies(workflow, items) as bodies:
        parent = turns.enter() or await turns.refuse()
        branches = []
        async with BranchNursery(workflow) as nursery:
            for body in bodies:
                if running == limit:
                    await room.park(turns.enter() or await turns.refuse())
                running += 1
                branches.append(nursery.start(counted(body), parent.next_id(), parent.priority))
                await turns.maybe_yield(parent)
    return [branch.value for branch in branches]


async def race(workflow: Workflow, items: Sequence[Any]) -> Any:
    """Give the first outcome, once the other items have been cancelled and have settled."""
    if not items:
        raise ValueError("race needs at least one call")
    first: list[tuple[Any, Exception | None]] = []

    def entrant(body: Body, item: object) -> Body:
        async def run_one(branch: Branch) -> None:
            try:
                first.append((await body(branch), None))
            except Exception as error:
                first.append((None, error))
            except trio.Cancelled:
                if isinstance(item, Future):
                    await stop_branches(workflow.turns, [loser := branch_of(item)])
                    loser.seen = True  # Its outcome is dropped.
                raise
            nursery.cancel_scope.cancel()

        return run_one

    with _bodies(workflow, items) as bodies:
        parent = workflow.turns.enter() or await workflow.turns.refuse()
        async with BranchNursery(workflow, "bare") as nursery:
            for body, item in zip(bodies, items, strict=True):
                nursery.start(entrant(body, item), parent.next_id(), parent.priority)
    value, error = first[0]
    if error is not None:
        raise error
    return value


class Compensation:
    """What to undo if a block fails or is cancelled. See `Context.compensation`."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self._undo: list[Callable[[], Awaitable[object]]] | None = None

    @overload
    def push(self, fn: Function[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None: ...
    @overload
    def push(self, fn: Callable[[*Ts], Awaitable[object]], /, *args: *Ts) -> None: ...
    def push(self, fn: Any, /, *args: Any, **kwargs: Any) -> None:  # type: ignore[misc]
        """Add a durable function, or any async function, to run on failure.

        A durable function's arguments are checked and copied now. Push before the step that it
        undoes, because a step that is cancelled or fails may still have taken effect.
        """
        self._workflow.turns.holder()
        if self._undo is None:
            raise RuntimeError("push inside the `async with ctx.compensation()` block")
        if isinstance(fn, Function):
            call = forgive(local_call(self._workflow, fn, args, kwargs))
            self._undo.append(lambda: call)
        else:
            bind(self._workflow, fn, args, kwargs)
            self._undo.append(lambda: fn(*args, **kwargs))

    async def __aenter__(self) -> "Compensation":
        self._branch = branch = self._workflow.turns.holder()
        self._spawned_outside, branch.spawned = branch.spawned, []
        self._undo = []
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        undo, self._undo = self._undo or [], None
        spawned, self._branch.spawned = self._branch.spawned or [], self._spawned_outside
        if error is None or not is_outcome(error) or self._workflow.turns.closed:
            if self._spawned_outside is not None:
                self._spawned_outside += spawned
            return
        # First, or an effect could land after its undoing.
        await stop_branches(self._workflow.turns, spawned)
        failures = []
        with trio.CancelScope(shield=True):
            for action in reversed(undo):
                try:
                    await action()
                except Exception as failure:
                    failures.append(failure)
        if failures:
            raise BaseExceptionGroup("compensation failed", [error, *failures]) from None
