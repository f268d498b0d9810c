"""What workflow code does with several branches: nurseries, gather, race and compensation."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar, TypeVarTuple, overload

import trio

from .._functions.function import Function, definition_of
from . import checks
from .calls import Call, body_of, forgive, local_call
from .scopes import BranchNursery, Future, branch_of, is_outcome, stop_branches
from .turns import Body, Branch, ParkingLot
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
        with checks.in_engine:
            return body_of(local_call(workflow, fn, args, kwargs))
    if isinstance(fn, Call):
        forgive(fn)
        raise TypeError("pass the function and its arguments here, or call .spawn() on the call")
    if not callable(fn):
        definition_of(fn)
    return lambda _: fn(*args, **kwargs)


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
        parent = await turns.enter()
        branches = []
        async with BranchNursery(workflow) as nursery:
            for body in bodies:
                if running == limit:
                    await room.park(await turns.enter())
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
        parent = await workflow.turns.enter()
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
        with trio.CancelScope(shield=True):
            failures = await undo_all(undo)
        if failures:
            raise BaseExceptionGroup("compensation failed", [error, *failures]) from None


async def undo_all(undo: Sequence[Callable[[], Awaitable[object]]]) -> list[BaseException]:
    """Run every action, the last first, and give their failures."""
    failures: list[BaseException] = []
    for action in reversed(undo):
        try:
            await action()
        except Exception as failure:
            failures.append(failure)
    return failures
