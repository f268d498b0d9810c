"""The turn: one branch of an execution runs at a time, in an order that the journal decides.

A branch gives up the turn only in `Turns.park`. The next is the first that is ready; when none is,
the run is asked to deliver an outcome. Nothing here depends on the order in which trio runs tasks
or calls abort functions, which is what makes replay exact.
"""

import logging
import math
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from operator import attrgetter
from time import perf_counter
from types import AsyncGeneratorType
from typing import Any, NoReturn, Protocol

import attrs
import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from .._core.recorder import Unwind
from .._core.run import Run
from .._errors import LimitExceeded
from . import hazards

Body = Callable[["Branch"], Awaitable[Any]]


class Wait(Protocol):
    """Something that a branch is parked on."""

    def on_cancel(self, branch: "Branch") -> None:
        """The branch's scope is cancelled. Wake it, now or later."""


class BranchGroup(Protocol):
    """A nursery, as its branches know it."""

    def start(
        self, body: Body, id: str, priority: int, *, fatal: bool, scope: trio.CancelScope | None
    ) -> "Branch":
        """Start a branch in it."""

    async def close_tasks(self, cancelled: BaseException | None) -> BaseException | None:
        """Close its trio nursery."""


class Generators:
    """A branch's async generators.

    Trio closes one that is dropped unfinished in a task of its own, where a nursery or scope that
    the generator holds would break the whole event loop. So the branch closes it instead.
    """

    def __init__(self) -> None:
        self.begun: weakref.WeakSet[AsyncGeneratorType[Any, Any]] | None = None
        self.dropped: list[AsyncGeneratorType[Any, Any]] = []
        self.closing = False
        self.branch_has_ended = False

    def hooks(self, trios_finalizer: Any) -> tuple[Any, Any]:
        """For `sys.set_asyncgen_hooks`."""
        self._trios_finalizer = trios_finalizer
        return self._begin, self._drop

    def _begin(self, generator: "AsyncGeneratorType[Any, Any]") -> None:
        if self.begun is None:
            self.begun = weakref.WeakSet()
        self.begun.add(generator)

    def _drop(self, generator: "AsyncGeneratorType[Any, Any]") -> None:
        if not self.branch_has_ended:
            self.dropped.append(generator)
        elif self._trios_finalizer is not None:
            self._trios_finalizer(generator)


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class Numbering:
    """The ids of the calls that one branch, or one task of an asyncio workflow, makes."""

    id: str = attrs.field()
    _calls = 0
    # Values that it was given which trusted history lacks. See `Recorder.lacks_value`.
    stand_ins = 0

    def peek_id(self) -> str:
        """The id that its next call would get."""
        return f"{self.id}.{self._calls + 1}"

    def next_id(self) -> str:
        """Take the next id."""
        self._calls += 1
        return f"{self.id}.{self._calls}"


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class Branch(Numbering):
    """It is carried by a trio task of its own, and runs only while it has the turn."""

    order: int = attrs.field()
    priority: int = attrs.field()
    # The nursery that it runs in, and those that it has open, the innermost last.
    nursery: BranchGroup | None = attrs.field()
    opened: list[BranchGroup] = attrs.field(init=False, factory=list)
    generators: Generators = attrs.field(init=False, factory=Generators)
    _ready: deque["Branch"] = attrs.field()
    _marked: list["Branch"] = attrs.field()

    task: Task | None = None
    # Covers it alone, if the workflow holds its future and so may stop it.
    scope: trio.CancelScope | None = None
    # What it has spawned in its innermost compensation block, while it is in one.
    spawned: list["Branch"] | None = None

    # What it has given up the turn for, until it is woken.
    wait: Wait | None = None
    # Whether its task is asleep in trio. A branch that gets the turn straight back never is.
    asleep = False
    # Whether its scope was cancelled during this wait, and trio's way of raising that.
    cancelled = False
    raise_cancel: Callable[[], NoReturn] | None = None
    # Set while our own code yields to trio. Any other yield is an await that isn't durable.
    trusted = False
    # Times that it has been told to unwind.
    refusals = 0
    # How deep it is in `checks.in_engine`; and times that a check has raised in it.
    in_engine = 0
    stopped = 0

    # How it ended, and whether the workflow has awaited that.
    done = False
    value: Any = None
    error: BaseException | None = None
    seen = False
    waiters: "ParkingLot | None" = None

    def wake(self) -> None:
        """End its wait, and put it at the back of the queue for the turn."""
        self.wait = None
        self._ready.append(self)

    def cancel_nurseries(self) -> None:
        """Cancel every trio nursery that its code has open, plain ones included."""
        assert self.task is not None
        for nursery in self.task.child_nurseries:
            nursery.cancel_scope.cancel()

    def mark(self) -> None:
        """Note that it is cancelled, if it is waiting. `Turns` tells its wait in a fixed order."""
        if self.wait is not None and not self.cancelled:
            self.cancelled = True
            self._marked.append(self)

    def abort(self, raise_cancel: Callable[[], NoReturn]) -> Abort:
        """Trio's abort function. Only the turn may wake a branch, so it never succeeds."""
        self.raise_cancel = raise_cancel
        self.mark()
        return Abort.FAILED


logger = logging.getLogger("trio_durable")

ROOT_BRANCH = "0"

# A branch that never really waits, as in a long replay, lets other tasks run this often.
_SLICE_SECONDS = 0.0005


class Turns:
    """Passes the turn among the branches of one run. It is that run's `Branches`."""

    def __init__(self, run: Run, priority: int, on_exit: Callable[[BaseException], None]) -> None:
        self._run = run
        self._on_exit = on_exit
        self._ready: deque[Branch] = deque()
        # Waiting branches that trio has said are cancelled, in whatever order it chose.
        self._marked: list[Branch] = []
        self._by_task: dict[Task, Branch] = {}
        self._created = 1
        self.root = Branch(ROOT_BRANCH, 0, priority, None, self._ready, self._marked)
        # The scope that a cancel of the whole execution cancels, once the code has opened it.
        self.root_scope: trio.CancelScope | None = None
        # The branch that has the turn. Outcomes are delivered only while it is None, so code never
        # sees the state change between two of its own statements.
        self._current: Branch | None = self.root
        # The branch whose task is running `advance`, and so has not yet yielded to trio.
        self._parking: Branch | None = None
        # Once set, there is no turn: every branch runs at once, and each durable call unwinds it.
        self.closed = False
        self._slice_ends = 0.0
        self._handled_outside: BaseException | None = None

    def create(self, id: str, priority: int, nursery: BranchGroup) -> Branch:
        """Make a branch, at the back of the queue."""
        branch = Branch(id, self._created, priority, nursery, self._ready, self._marked)
        self._created += 1
        self._ready.append(branch)
        return branch

    async def first_turn(self, branch: Branch) -> None:
        """Wait, in a branch's new task, until it may begin."""
        branch.task = current_task()
        self._by_task[branch.task] = branch
        if branch is self.root:
            # Every task sees the exception that the caller of trio.run is handling.
            self._handled_outside = sys.exception()
        if self._current is not branch and not self.closed:
            branch.asleep = branch.trusted = True
            await wait_task_rescheduled(branch.abort)
            branch.trusted = False
        self._slice_ends = perf_counter() + _SLICE_SECONDS
        if self.closed:
            raise Unwind

    def last_turn(self, branch: Branch) -> None:
        """Pass the turn on from a branch that has ended."""
        assert branch.task is not None
        del self._by_task[branch.task]
        branch.generators.branch_has_ended = True
        branch.task = branch.nursery = branch.raise_cancel = None
        if not self.closed:
            self._current = None
            self.advance()

    def holder(self) -> Branch:
        """The calling branch, if it may make a durable call that doesn't wait."""
        branch = self._caller()
        if self.closed:
            raise Unwind
        return branch

    async def enter(self) -> Branch:
        """The calling branch, if it may begin a durable wait.

        It yields to trio only to raise `trio.Cancelled`, or `Unwind` if the run is closed.
        """
        branch = self._caller()
        if branch.generators.dropped:
            await self.close_generators(branch)
        if not self.closed:
            try:
                deadline = trio.current_effective_deadline()
            except RecursionError:
                raise LimitExceeded(
                    "sub-workflows, nurseries and cancel scopes nest as deep as Python's recursion "
                    f"limit, {sys.getrecursionlimit()}, less a few; use a loop, or ctx.rpc"
                ) from None
            if deadline == math.inf:
                return branch
            if deadline == -math.inf:
                branch.raise_cancel = None
                await self.raise_cancelled(branch)
            self._run.block(hazards.plain_deadline())
        branch.refusals += 1
        if branch.refusals > hazards.MOST_REFUSALS:
            await hazards.give_up()
        raise Unwind

    def _caller(self) -> Branch:
        try:
            task = current_task()
        except RuntimeError:
            raise hazards.misplaced_context() from None
        branch = self._by_task.get(task)
        if branch is None:
            if not hazards.descends_from(task, self._by_task):
                raise hazards.misplaced_context()
            self._run.block(hazards.plain_nursery())
            raise Unwind
        if self.closed:
            return branch
        if branch.generators.closing:
            # Its time is the collector's choice, so it can't be part of the history.
            raise hazards.misplaced_context()
        if len(task.child_nurseries) != len(branch.opened):
            held = branch.generators.dropped
            self._run.block(
                hazards.abandoned_generator(held[0]) if held else hazards.plain_nursery()
            )
        elif (stop := sys.exception()) is not self._handled_outside and isinstance(
            stop, KeyboardInterrupt | SystemExit
        ):
            # This is the cleanup of code that is exiting, which must not be recorded.
            self._on_exit(stop)
        return branch

    async def close_generators(self, branch: Branch, nurseries: int | None = None) -> None:
        """Close the generators that a branch has dropped.

        It should have so many ``nurseries`` open now. If it has more, a generator holds the rest.
        """
        generators, task = branch.generators, current_task()
        if generators.closing:
            return
        if nurseries is not None and len(task.child_nurseries) > nurseries:
            generators.dropped += [each for each in generators.begun or () if each.ag_frame]
            self._run.block(hazards.abandoned_generator(next(iter(generators.dropped), None)))
        generators.closing = True
        while generators.dropped:
            generator = generators.dropped.pop(0)
            if self.closed:
                branch.cancel_nurseries()
            try:
                await generator.aclose()
            except BaseException:
                # Histories were recorded with such an error only logged, so replay passes over it.
                if self._run.journal.upcoming is None:
                    self._run.block(hazards.abandoned_generator(generator))
        generators.closing = False

    async def park(self, branch: Branch, wait: Wait) -> None:
        """Give up the turn until `Branch.wake`. Afterwards see ``branch.cancelled``."""
        branch.wait, branch.cancelled, branch.raise_cancel = wait, False, None
        self._current = None
        self.advance(branch)
        if self._current is branch:
            if perf_counter() > self._slice_ends:
                await self.maybe_yield(branch)
        elif not self.closed:
            branch.asleep = branch.trusted = True
            await wait_task_rescheduled(branch.abort)
            branch.trusted = False
            self._slice_ends = perf_counter() + _SLICE_SECONDS
        if self.closed:
            raise Unwind

    async def maybe_yield(self, branch: Branch) -> None:
        """Let other trio tasks run if this one has had its slice of time. It keeps the turn."""
        if perf_counter() > self._slice_ends:
            branch.trusted = True
            await trio.lowlevel.cancel_shielded_checkpoint()
            branch.trusted = False
            self._slice_ends = perf_counter() + _SLICE_SECONDS
            if self.closed:
                raise Unwind

    async def raise_cancelled(self, branch: Branch) -> NoReturn:
        """Raise the `trio.Cancelled` that is due to the branch that has the turn."""
        if branch.raise_cancel is not None:
            branch.raise_cancel()
        branch.trusted = True
        try:
            await trio.lowlevel.checkpoint()
        finally:
            branch.trusted = False
        raise AssertionError("the branch was not cancelled")

    def reprioritize(self, old: int, new: int) -> None:
        """The execution has a new priority. Branches that were given one of their own keep it."""
        for branch in (self.root, *self._by_task.values(), *self._ready):
            if branch.priority == old:
                branch.priority = new

    def settle_marks(self) -> None:
        """Tell the waits of cancelled branches, in the order that the branches were made."""
        if self._marked:
            marked = sorted(self._marked, key=attrgetter("order"))
            self._marked.clear()
            for branch in marked:
                if branch.wait is not None:
                    branch.wait.on_cancel(branch)

    def cancel(self, scope: trio.CancelScope) -> None:
        """Cancel a scope between turns. Trio can't mark a branch that has yet to yield to it."""
        scope.cancel()
        if self._parking is not None and trio.current_effective_deadline() == -math.inf:
            self._parking.mark()

    def cancel_all(self) -> None:
        """Cancel the scope that covers the whole workflow."""
        assert self.root_scope is not None
        self.cancel(self.root_scope)

    def advance(self, parking: Branch | None = None) -> None:
        """If nobody has the turn, give it to the next branch, delivering outcomes as needed."""
        if self._current is not None:
            return
        self._parking = parking
        while not self.closed:
            if self._marked:
                self.settle_marks()
            if self._ready:
                self._current = branch = self._ready.popleft()
                if branch.asleep:
                    assert branch.task is not None
                    branch.asleep = False
                    reschedule(branch.task)
                return
            try:
                if not self._run.deliver():
                    return
            except Exception as error:
                # It would come out in whichever branch is parking, and be recorded as its own.
                logger.exception("an outcome could not be delivered")
                reason = f"the engine failed with {error!r}; resume it to try again"
                self._run.block(reason, portable=False)

    def close(self) -> None:
        """Wake every branch to unwind."""
        self.closed = True
        self._current = None
        for task, branch in self._by_task.items():
            if branch.asleep:
                branch.asleep = False
                reschedule(task)

    def detach(self) -> None:
        """Every branch has ended, so let go of the run, which holds this."""
        del self._run, self._on_exit
        self._parking = self.root_scope = None


class ParkingLot:
    """First come, first served. Nothing is recorded: replay repeats the order of turns."""

    __slots__ = ("_parked", "_turns")

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._parked: OrderedDict[Branch, None] = OrderedDict()

    def __len__(self) -> int:
        # Cancelled waiters leave first, or a value could be handed to one that won't take it.
        self._turns.settle_marks()
        return len(self._parked)

    async def park(self, branch: Branch) -> None:
        """Wait for `wake_one` or `wake_all`, or raise `trio.Cancelled`."""
        self._parked[branch] = None
        await self._turns.park(branch, self)
        if branch.cancelled:
            await self._turns.raise_cancelled(branch)

    def on_cancel(self, branch: Branch) -> None:
        """A cancelled branch leaves the lot at once."""
        del self._parked[branch]
        branch.wake()

    def wake_one(self) -> Branch | None:
        """Wake the longest waiter that isn't cancelled."""
        if not len(self):
            return None
        branch, _ = self._parked.popitem(last=False)
        branch.wake()
        return branch

    def wake_all(self) -> None:
        """Wake every waiter."""
        while self.wake_one():
            pass

    def wake(self, branch: Branch) -> None:
        """Wake one branch, if it is still here."""
        if len(self) and branch in self._parked:
            self.on_cancel(branch)
