"""The blocks that a branch enters and leaves: nurseries and their futures, deadlines and limits."""

import contextlib
import math
from collections.abc import Generator, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Generic, Literal, Self, TypeVar

import attrs
import trio

from .._core import waits
from .._core.recorder import Unwind
from .._errors import ExecutionCancelled, leaves
from .._records import keys, requests
from .._records.journal import Called, Kind, OutcomeKind, Released
from . import hazards
from .checks import drive
from .turns import Body, Branch, ParkingLot, Turns
from .workflow import Workflow

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


NO_RESULT = "this future was cancelled, so it has no result"


class ContinueAsNew(BaseException):
    """Leaves a workflow that goes on with a fresh history."""

    def __init__(self, arguments: bytes) -> None:
        self.arguments = arguments


class BranchNursery:
    """Trio would wake the parent, and order the errors, as its tasks happen to end. So the parent
    waits for its children through the turn, and trio's nursery is closed only when it is empty.
    """

    cancel_scope: trio.CancelScope

    def __init__(
        self, workflow: Workflow, lone_error: Literal["grouped", "bare"] = "grouped"
    ) -> None:
        self._workflow = workflow
        self._lone_error = lone_error
        self._children = 0
        self._errors: list[BaseException] = []
        # Their errors are raised as it closes, unless the workflow has awaited them by then.
        self._failed_spawns: list[Branch] = []
        # Whether the parent is parked until the last child ends.
        self._closing = False
        self.closed = False

    def start(
        self,
        body: Body,
        id: str,
        priority: int,
        *,
        fatal: bool = True,
        scope: trio.CancelScope | None = None,
    ) -> Branch:
        """Start a branch. If it fails and is ``fatal``, the rest are cancelled."""
        branch = self._workflow.turns.create(id, priority, self)
        branch.scope = scope
        self._children += 1
        self._tasks.start_soon(self._carry, branch, body, fatal, name=id)
        return branch

    # Ctrl-C goes to the main task instead of into workflow code, which might record its cleanup.
    @trio.lowlevel.enable_ki_protection
    async def _carry(self, branch: Branch, body: Body, fatal: bool) -> None:
        turns = self._workflow.turns
        value, failure = None, None
        try:
            await turns.first_turn(branch)
            with branch.scope or contextlib.nullcontext():
                value = await drive(self._workflow, branch, _awaiting(self._workflow, body, branch))
        except BaseException as error:
            failure = error
        if failure is not None and not turns.closed:
            self._child_failed(branch, failure, fatal)
        elif branch.scope is not None and branch.scope.cancelled_caught:
            failure = ExecutionCancelled(NO_RESULT)
        self._children -= 1
        if not turns.closed:
            branch.done, branch.value, branch.error = True, value, failure
            if branch.waiters is not None:
                branch.waiters.wake_all()
            if self._closing and not self._children:
                self._parent.wake()
        turns.last_turn(branch)

    def _child_failed(self, branch: Branch, error: BaseException, fatal: bool) -> None:
        if not is_outcome(error):
            self._workflow.exited(error)
        elif fatal or not isinstance(error, Exception):
            self._errors.append(error)
            self.cancel_scope.cancel()
        else:
            self._failed_spawns.append(branch)

    def on_cancel(self, branch: Branch) -> None:
        """A cancelled parent goes on waiting, as its children are cancelled too."""

    async def __aenter__(self) -> Self:
        self._parent = parent = self._workflow.turns.holder()
        self._manager = trio.open_nursery(strict_exception_groups=True)
        self._tasks = await self._manager.__aenter__()
        self.cancel_scope = self._tasks.cancel_scope
        parent.opened.append(self)
        self._depth = len(self._tasks.parent_task.child_nurseries)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        turns, generators = self._workflow.turns, self._parent.generators
        if generators.dropped or generators.begun:
            await turns.close_generators(self._parent, self._depth)
        if isinstance(error, GeneratorExit):
            self._workflow.run.block(
                f"GeneratorExit left a nursery: {hazards.abandoned_generator()}"
            )
        if error is not None and not turns.closed:
            if is_outcome(error) or isinstance(error, ContinueAsNew):
                self._errors.append(error)
                self.cancel_scope.cancel()
            else:
                self._workflow.exited(error)
        with contextlib.suppress(Unwind):
            while self._children and not turns.closed:
                self._closing = True
                await turns.park(self._parent, self)
                self._closing = False
        self.closed = True
        unseen = [each.error for each in self._failed_spawns if not each.seen and each.error]
        failures, cancelled, leaving = _sort(self._errors + unseen)
        self._errors = []
        cancelled = await self.close_tasks(cancelled)
        if turns.closed:
            raise Unwind
        if len(failures) > 1 or (failures and self._lone_error == "grouped"):
            raise ExceptionGroup("errors in a durable nursery", failures) from None
        lone = failures[0] if failures else leaving or cancelled
        if lone is None or lone is error:
            return lone is None
        raise lone

    async def close_tasks(self, cancelled: BaseException | None) -> BaseException | None:
        """Close the trio nursery, whose tasks have ended. Give the cancel if it isn't its own."""
        branch = self._parent
        branch.trusted = True
        try:
            await self._manager.__aexit__(type(cancelled) if cancelled else None, cancelled, None)
        except BaseExceptionGroup:
            return cancelled
        except RuntimeError:  # Trio objects to scopes that the code left open, and closes them.
            self._workflow.run.block(hazards.abandoned_generator())
        finally:
            branch.trusted = False
            branch.opened.remove(self)
        return None


def is_outcome(error: BaseException) -> bool:
    """Whether an exception belongs to the workflow, rather than stopping the run or process."""
    return all(isinstance(each, Exception | trio.Cancelled) for each in leaves(error))


def _sort(
    errors: list[BaseException],
) -> tuple[list[Exception], BaseException | None, BaseException | None]:
    """Split into failures, one cancellation if any, and a request to continue as new."""
    failures: dict[int, Exception] = {}
    leaving = None
    for error in errors:
        rest: BaseException | None = error
        if isinstance(error, BaseExceptionGroup) and not isinstance(error, Exception):
            _, rest = error.split(trio.Cancelled)
        if isinstance(rest, Exception):
            failures[id(rest)] = rest  # A future's error may also come from a branch that awaited.
        elif rest is not None and not isinstance(rest, trio.Cancelled):
            leaving = leaving or rest
    cancels = (it for error in errors for it in leaves(error) if isinstance(it, trio.Cancelled))
    return list(failures.values()), next(cancels, None), leaving


async def _awaiting(workflow: Workflow, body: Body, branch: Branch) -> Any:
    try:
        return await body(branch)
    finally:
        if branch.generators.dropped or branch.generators.begun:
            await workflow.turns.close_generators(branch, 0)


class Future(Generic[T_co]):
    """The outcome of something started in a nursery. Await it, as often as you like.

    Awaiting one that was cancelled raises :exc:`ExecutionCancelled`.
    """

    __slots__ = ("_branch", "_turns")

    def __init__(self, turns: Turns, branch: Branch) -> None:
        self._turns = turns
        self._branch = branch

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._wait().__await__()

    async def _wait(self) -> T_co:
        branch = self._branch
        await _until_done(self._turns, branch)
        branch.seen = True
        if branch.error is None:
            value: T_co = branch.value
            return value
        if isinstance(branch.error, Exception):
            raise branch.error
        raise ExecutionCancelled(NO_RESULT)


def branch_of(future: Future[Any]) -> Branch:
    """The branch whose outcome a future is."""
    return future._branch  # noqa: SLF001


async def _until_done(turns: Turns, branch: Branch) -> None:
    waiter = await turns.enter()
    if not branch.done:
        if branch.waiters is None:
            branch.waiters = ParkingLot(turns)
        await branch.waiters.park(waiter)


async def stop_branches(turns: Turns, branches: Sequence[Branch]) -> None:
    """Cancel some branches, and wait until all of them have settled."""
    for branch in branches:
        assert branch.scope is not None
        branch.scope.cancel()
    with trio.CancelScope(shield=True):
        for branch in branches:
            await _until_done(turns, branch)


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
                    raise hazards.misplaced_context()
                self._timer.end(self._workflow.recorder.note, OutcomeKind.VALUE, b"null")
        if self._fail and self._scope.cancelled_caught and not self._workflow.turns.closed:
            raise trio.TooSlowError(f"the deadline of {self._seconds:g} s has passed") from None
        return swallowed


@attrs.define(eq=False)
class Limit:
    """Holds one permit of a shared limit for the length of an ``async with`` block."""

    _workflow: Workflow
    _name: str
    _capacity: int
    _fair_by: str | None
    # The calls that took each branch's permits, as one object may be entered by several.
    _held: dict[trio.lowlevel.Task, list[str]] = attrs.Factory(dict)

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
        await workflow.wait(waits.Permit(workflow.calls, call, command), branch)
        self._held.setdefault(trio.lowlevel.current_task(), []).append(id)

    async def __aexit__(self, *_: object) -> None:
        workflow = self._workflow
        if workflow.turns.closed:
            return
        held = self._held.get(trio.lowlevel.current_task())
        if not held:
            workflow.run.block(hazards.abandoned_generator())
            return
        id = held.pop()
        workflow.turns.holder()
        if workflow.recorder.note(Released(workflow.calls.now(), id)):
            workflow.run.journal.command(requests.LeaveLimiter(keys.reply(id)))
