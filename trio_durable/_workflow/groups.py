"""Patterns built on nurseries: gather, race and compensation."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any, ParamSpec, TypeVarTuple, overload

import trio

from .._core.run import Run
from .._functions.function import Function
from .calls import Call, bind, local_call, open_nursery
from .nursery import Body, Future, is_outcome, stop_futures
from .turns import Branch, ParkingLot

P = ParamSpec("P")
Ts = TypeVarTuple("Ts")


@contextmanager
def _bodies(run: Run, items: Sequence[Any]) -> Iterator[list[Body[Any]]]:
    """A branch's body for each item. Items that never start aren't reported as forgotten."""
    try:
        yield [_body(run, item) for item in items]
    finally:
        for item in items:
            if isinstance(item, Call):
                item._used = True
            elif inspect.iscoroutine(item) and not item.cr_suspended:
                item.close()


def _body(run: Run, item: Any) -> Body[Any]:
    if isinstance(item, Call):
        return item._body()
    if isinstance(item, Future) or inspect.iscoroutine(item):
        return lambda _: item
    if not callable(item):
        raise TypeError(
            f"expected calls, futures or async functions, got {type(item).__name__}; "
            "unpack a list with *"
        )
    return bind(run, item, (), {})


async def gather(
    run: Run, items: Sequence[Any], limit: int | None, return_exceptions: bool
) -> list[Any]:
    """Run items as branches, at most ``limit`` at once, and give their results in order."""
    turns = run.turns
    room = ParkingLot(turns)
    running = 0

    def counted(body: Body[Any]) -> Body[Any]:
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

    with _bodies(run, items) as bodies:
        parent = turns.enter() or await turns.refuse()
        futures = []
        async with open_nursery(run) as nursery:
            for body in bodies:
                if running == limit:
                    await room.park(turns.enter() or await turns.refuse())
                running += 1
                futures.append(nursery._start(counted(body), parent.next_id(), parent.priority))
                await turns.maybe_yield(parent)
    return [future._value for future in futures]


async def race(run: Run, items: Sequence[Any]) -> Any:
    """Give the first outcome, once the other items have been cancelled and have settled."""
    if not items:
        raise ValueError("race needs at least one call")
    first: list[tuple[Any, Exception | None]] = []

    def entrant(body: Body[Any], item: object) -> Body[None]:
        async def run_one(branch: Branch) -> None:
            try:
                first.append((await body(branch), None))
            except Exception as error:
                first.append((None, error))
            except trio.Cancelled:
                if isinstance(item, Future):
                    await stop_futures([item])
                    item._seen = True  # A loser's outcome is dropped.
                raise
            nursery.cancel_scope.cancel()

        return run_one

    with _bodies(run, items) as bodies:
        parent = run.turns.enter() or await run.turns.refuse()
        async with open_nursery(run, "bare") as nursery:
            for body, item in zip(bodies, items, strict=True):
                nursery._start(entrant(body, item), parent.next_id(), parent.priority)
    value, error = first[0]
    if error is not None:
        raise error
    return value


class Compensation:
    """What to undo if a block fails or is cancelled. See `Context.compensation`."""

    def __init__(self, run: Run) -> None:
        self._run = run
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
        self._run.turns.holder()
        if self._undo is None:
            raise RuntimeError("push inside the `async with ctx.compensation()` block")
        if isinstance(fn, Function):
            call = local_call(self._run, fn, args, kwargs)
            call._use()
            self._undo.append(lambda: call._make(None))
        else:
            bind(self._run, fn, args, kwargs)
            self._undo.append(lambda: fn(*args, **kwargs))

    async def __aenter__(self) -> "Compensation":
        self._branch = branch = self._run.turns.holder()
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
        if error is None or not is_outcome(error) or self._run.turns.closed:
            if self._spawned_outside is not None:
                self._spawned_outside += spawned
            return
        await stop_futures(spawned)  # Or an effect could land after its undoing.
        failures = []
        with trio.CancelScope(shield=True):
            for action in reversed(undo):
                try:
                    await action()
                except Exception as failure:
                    failures.append(failure)
        if failures:
            raise BaseExceptionGroup("compensation failed", [error, *failures]) from None
