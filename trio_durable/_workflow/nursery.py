"""Nurseries of branches, and the futures of what they run."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from types import TracebackType
from typing import Any, Generic, Literal, ParamSpec, TypeVar, TypeVarTuple, overload

import trio

from .._core.run import Run
from .._errors import ExecutionCancelled
from .._functions.function import Function
from . import guards
from .turns import Branch, ParkingLot, Unwind

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Ts = TypeVarTuple("Ts")

Body = Callable[[Branch], Awaitable[T]]

_NO_RESULT = "this future was cancelled, so it has no result"


class ContinueAsNew(BaseException):
    """Leaves a workflow that goes on with a fresh history."""

    def __init__(self, arguments: bytes) -> None:
        self.arguments = arguments


class Future(Generic[T_co]):
    """The outcome of something started in a nursery. Await it, as often as you like.

    Awaiting one that was cancelled raises :exc:`ExecutionCancelled`.
    """

    __slots__ = ("_done", "_error", "_run", "_scope", "_seen", "_value", "_waiters")

    def __init__(self, run: Run, scope: trio.CancelScope | None) -> None:
        self._run = run
        self._scope = scope
        self._done = self._seen = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._waiters: ParkingLot | None = None

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._wait().__await__()

    async def _wait(self) -> T_co:
        await self._settled()
        self._seen = True
        if self._error is None:
            value: T_co = self._value
            return value
        if isinstance(self._error, Exception):
            raise self._error
        raise ExecutionCancelled(_NO_RESULT)

    async def _settled(self) -> None:
        turns = self._run.turns
        branch = turns.enter() or await turns.refuse()
        if not self._done:
            if self._waiters is None:
                self._waiters = ParkingLot(turns)
            await self._waiters.park(branch)

    def _settle(self, value: object, error: BaseException | None) -> None:
        self._done, self._value, self._error = True, value, error
        if self._waiters is not None:
            self._waiters.wake_all()


async def stop_futures(futures: Sequence[Future[object]]) -> None:
    """Cancel what is behind these, and wait until all of it has settled."""
    for future in futures:
        assert future._scope is not None
        future._scope.cancel()
    with trio.CancelScope(shield=True):
        for future in futures:
            await future._settled()


class Nursery:
    """A trio nursery whose children are branches of a workflow. See `Context.open_nursery`."""

    cancel_scope: trio.CancelScope
    """Covers the block and every child."""

    def __init__(
        self,
        run: Run,
        bind: Callable[[Any, tuple[Any, ...], dict[str, Any]], Body[Any]],
        lone_error: Literal["grouped", "bare"] = "grouped",
    ) -> None:
        self._run = run
        self._bind = bind
        self._lone_error = lone_error
        self._children = 0
        self._errors: list[BaseException] = []
        self._failed_futures: list[Future[Any]] = []
        self._closing = self._closed = False

    @overload
    def start_soon(self, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def start_soon(self, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts) -> Future[T]: ...
    def start_soon(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:  # type: ignore[misc]
        """Start a durable function as `Context.run` would, or any async function as a branch.

        If it fails, the rest of the nursery is cancelled.
        """
        parent = self._run.turns.holder()
        if self._closed:
            raise RuntimeError("this nursery is closed; start its children inside its block")
        body = self._bind(fn, args, kwargs)
        return self._start(body, parent.next_id(), parent.priority, scope=trio.CancelScope())

    def _start(
        self,
        body: Body[T],
        id: str,
        priority: int,
        *,
        fatal: bool = True,
        scope: trio.CancelScope | None = None,
    ) -> Future[T]:
        """Start a branch. One whose future the workflow gets needs a scope, to stop it alone."""
        branch = self._run.turns.create(id, priority, self)
        future: Future[T] = Future(self._run, scope)
        self._children += 1
        self._tasks.start_soon(self._carry, branch, body, future, fatal, name=id)
        return future

    # Ctrl-C goes to the main task instead of into workflow code, which might record its cleanup.
    @trio.lowlevel.enable_ki_protection
    async def _carry(self, branch: Branch, body: Body[T], future: Future[T], fatal: bool) -> None:
        run = self._run
        value, failure = None, None
        try:
            await run.turns.first_turn(branch)
            with future._scope or contextlib.nullcontext():
                value = await drive(run, branch, _awaiting(body, branch))
        except BaseException as error:
            failure = error
        if failure is not None and not run.turns.closed:
            self._child_failed(future, failure, fatal)
        elif future._scope is not None and future._scope.cancelled_caught:
            failure = ExecutionCancelled(_NO_RESULT)
        self._children -= 1
        if not run.turns.closed:
            future._settle(value, failure)
            if self._closing and not self._children:
                run.turns.wake(self._parent)
        run.turns.last_turn(branch)

    def _child_failed(self, future: Future[Any], error: BaseException, fatal: bool) -> None:
        if not is_outcome(error):
            self._run.interrupt_process(error)
        elif fatal or not isinstance(error, Exception):
            self._errors.append(error)
            self.cancel_scope.cancel()
        else:
            self._failed_futures.append(future)

    def on_cancel(self, branch: Branch) -> None:
        """:meta private: A cancelled parent goes on waiting, as its children are cancelled too."""

    async def __aenter__(self) -> "Nursery":
        self._parent = parent = self._run.turns.holder()
        self._manager = trio.open_nursery(strict_exception_groups=True)
        self._tasks = await self._manager.__aenter__()
        self.cancel_scope = self._tasks.cancel_scope
        parent.opened.append(self)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        turns = self._run.turns
        if error is not None and not turns.closed:
            if is_outcome(error) or isinstance(error, ContinueAsNew):
                self._errors.append(error)
                self.cancel_scope.cancel()
            else:
                self._run.interrupt_process(error)
        with contextlib.suppress(Unwind):
            while self._children and not turns.closed:
                self._closing = True
                await turns.park(self._parent, self)
                self._closing = False
        self._closed = True
        unseen = [f._error for f in self._failed_futures if not f._seen and f._error]
        failures, cancelled, leaving = _sort(self._errors + unseen)
        self._errors = []
        cancelled = await self._close_tasks(cancelled)
        if turns.closed:
            raise Unwind
        remaining = failures or leaving
        if not remaining and cancelled is None:
            return True
        if not failures or (len(failures) == 1 and self._lone_error == "bare"):
            lone = remaining[0] if remaining else cancelled
            assert lone is not None
            if lone is error:
                return False
            raise lone
        raise ExceptionGroup("errors in a durable nursery", failures) from None

    async def _close_tasks(self, cancelled: BaseException | None) -> BaseException | None:
        """Close the trio nursery, whose tasks have ended. Give the cancel if it isn't its own."""
        branch = self._parent
        branch.trusted = True
        try:
            await self._manager.__aexit__(type(cancelled) if cancelled else None, cancelled, None)
        except BaseExceptionGroup:
            return cancelled
        finally:
            branch.trusted = False
            branch.opened.remove(self)
        return None


def is_outcome(error: BaseException) -> bool:
    """Whether an exception belongs to the workflow, rather than stopping the run or process."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_outcome, error.exceptions))
    return isinstance(error, Exception | trio.Cancelled)


def _sort(
    errors: list[BaseException],
) -> tuple[list[Exception], BaseException | None, list[BaseException]]:
    """Split into failures, one cancellation if any, and a request to continue as new."""
    failures: dict[int, Exception] = {}
    cancelled: BaseException | None = None
    leaving: list[BaseException] = []
    for error in errors:
        rest: BaseException | None = error
        if isinstance(error, BaseExceptionGroup) and not isinstance(error, Exception):
            _, rest = error.split(trio.Cancelled)
            cancelled = cancelled or _first_cancelled(error)
        if isinstance(rest, Exception):
            failures[id(rest)] = rest  # A future's error may also come from a branch that awaited.
        elif isinstance(rest, trio.Cancelled):
            cancelled = cancelled or rest
        elif rest is not None:
            leaving.append(rest)
    return list(failures.values()), cancelled, leaving


def _first_cancelled(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = (error.subgroup(trio.Cancelled) or error).exceptions[0]
    return error


async def _awaiting(body: Body[T], branch: Branch) -> T:
    return await body(branch)


async def drive(run: Run, branch: Branch, code: Coroutine[Any, Any, T]) -> T:
    """Run a branch's code under watch for waits that aren't durable."""
    try:
        return await guards.watch(code, branch, functools.partial(_on_foreign, run, branch))
    except guards.Abandoned:
        for nursery in reversed(branch.opened[:]):
            # Trio objects to scopes that the code left open, and closes them.
            with contextlib.suppress(RuntimeError):
                await nursery._close_tasks(None)
        raise Unwind from None


def _on_foreign(run: Run, branch: Branch, reason: str) -> BaseException:
    run.block(reason)
    assert branch.task is not None
    for nursery in branch.task.child_nurseries:
        nursery.cancel_scope.cancel()
    return Unwind()
