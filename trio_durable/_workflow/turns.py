"""The turn: one branch of an execution runs at a time, in an order that the journal decides.

A branch gives up the turn only in `Turns.park`. The next is the first that is ready; when none is,
the run is asked to deliver an outcome. Nothing here depends on the order in which trio runs tasks
or calls abort functions, which is what makes replay exact.
"""

import logging
import math
import sys
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from operator import attrgetter
from time import perf_counter
from typing import TYPE_CHECKING, NoReturn, Protocol

import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from . import guards

if TYPE_CHECKING:
    from .nursery import Future, Nursery

logger = logging.getLogger("trio_durable")

# A branch that never really waits, as in a long replay, lets other tasks run this often.
_SLICE_SECONDS = 0.0005


class Unwind(BaseException):
    """Leaves the code of an execution that is closed to writes. It is never an outcome."""


class Wait(Protocol):
    """Something that a branch is parked on."""

    def on_cancel(self, branch: "Branch") -> None:
        """The branch's scope is cancelled. Wake it, now or later."""


class Driver(Protocol):
    """What the turn needs from its run."""

    def deliver(self) -> bool:
        """Make something happen if anything can, and say whether it did."""

    def block(self, reason: str) -> None:
        """Close the run, with a reason for its user."""

    def interrupt_process(self, error: BaseException) -> None:
        """Close the run, because the process is being stopped."""


class Branch:
    """One line of a workflow's control flow, and the trio task that carries it."""

    __slots__ = (
        "calls",
        "cancelled",
        "id",
        "nursery",
        "opened",
        "order",
        "parked",
        "priority",
        "raise_cancel",
        "refusals",
        "spawned",
        "task",
        "trusted",
        "turns",
        "wait",
    )

    def __init__(
        self, turns: "Turns", id: str, order: int, priority: int, nursery: "Nursery | None"
    ) -> None:
        self.turns = turns
        self.id = id
        self.order = order
        self.priority = priority
        self.nursery = nursery
        self.opened: list[Nursery] = []
        # What it has spawned in its innermost compensation block, while it is in one.
        self.spawned: list[Future[object]] | None = None
        self.calls = 0
        self.task: Task | None = None
        self.wait: Wait | None = None
        self.parked = False
        self.cancelled = False
        self.raise_cancel: Callable[[], NoReturn] | None = None
        # Set while our own code yields to trio; any other yield is a non-durable await.
        self.trusted = False
        # Times that it has been told to unwind.
        self.refusals = 0

    def next_id(self) -> str:
        """Take this branch's next call number."""
        self.calls += 1
        return f"{self.id}.{self.calls}"

    def sleep(self) -> Awaitable[object]:
        """Yield to trio until `Turns` resumes the branch."""
        self.parked = self.trusted = True
        return wait_task_rescheduled(self._abort)

    def _abort(self, raise_cancel: Callable[[], NoReturn]) -> Abort:
        self.raise_cancel = raise_cancel
        self.turns.mark(self)
        return Abort.FAILED


class Turns:
    """Passes the turn among the branches of one run."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.current: Branch | None = None
        self.closed = False
        self.branches: dict[Task, Branch] = {}
        self._ready: deque[Branch] = deque()
        self._marked: list[Branch] = []
        self._parking: Branch | None = None
        self._created = 0
        self._slice_ends = 0.0
        # Every task sees what the caller of trio.run is handling.
        self._handled_outside = sys.exception()

    def create(self, id: str, priority: int, nursery: "Nursery | None") -> Branch:
        """Make a branch. The first has the turn; the others join the queue."""
        branch = Branch(self, id, self._created, priority, nursery)
        if self._created:
            self._ready.append(branch)
        else:
            self.current = branch
            self._slice_ends = perf_counter() + _SLICE_SECONDS
        self._created += 1
        return branch

    async def first_turn(self, branch: Branch) -> None:
        """Wait, in a branch's new task, until it may begin."""
        branch.task = current_task()
        self.branches[branch.task] = branch
        if self.current is not branch and not self.closed:
            await branch.sleep()
            self._begin_slice(branch)
        if self.closed:
            raise Unwind

    def last_turn(self, branch: Branch) -> None:
        """Pass the turn on from a branch that has ended."""
        assert branch.task is not None
        del self.branches[branch.task]
        if not self.closed:
            self.current = None
            self.advance()

    def holder(self) -> Branch:
        """The calling branch, if it may make a durable call."""
        branch = self._caller()
        if self.closed:
            raise Unwind
        return branch

    def enter(self) -> Branch | None:
        """The calling branch, if it may begin a durable wait. If not, await `refuse`."""
        branch = self._caller()
        if self.closed:
            return None
        deadline = trio.current_effective_deadline()
        if deadline == math.inf:
            return branch
        if deadline != -math.inf:
            self._driver.block(guards.plain_deadline())
        return None

    async def refuse(self) -> NoReturn:
        """Raise `Unwind` or `trio.Cancelled`, whichever kept `enter` from admitting the caller."""
        branch = self.branches[current_task()]
        if not self.closed:
            branch.raise_cancel = None
            await self.raise_cancelled(branch)
        branch.refusals += 1
        if branch.refusals > guards.PATIENCE:
            await guards.give_up()
        raise Unwind

    def _caller(self) -> Branch:
        try:
            task = current_task()
        except RuntimeError:
            raise guards.misplaced_context() from None
        branch = self.branches.get(task)
        if branch is None:
            if not guards.descends_from(task, self.branches):
                raise guards.misplaced_context()
            self._driver.block(guards.plain_nursery())
            raise Unwind
        if self.closed:
            return branch
        if len(task.child_nurseries) != len(branch.opened):
            self._driver.block(guards.plain_nursery())
        elif (stop := sys.exception()) is not self._handled_outside and isinstance(
            stop, KeyboardInterrupt | SystemExit
        ):
            # A signal handler raised it inside workflow code, whose cleanup must not be recorded.
            self._driver.interrupt_process(stop)
        return branch

    async def park(self, branch: Branch, wait: Wait) -> None:
        """Give up the turn until `wake`. Afterwards ``branch.cancelled`` says if it was marked."""
        branch.wait, branch.cancelled, branch.raise_cancel = wait, False, None
        self.current = None
        self.advance(branch)
        if self.current is branch:
            if perf_counter() > self._slice_ends:
                await self.maybe_yield(branch)
        elif not self.closed:
            await branch.sleep()
            self._begin_slice(branch)
        if self.closed:
            raise Unwind

    async def maybe_yield(self, branch: Branch) -> None:
        """Let other trio tasks run if this one has had its slice, keeping the turn."""
        if perf_counter() > self._slice_ends:
            branch.trusted = True
            await trio.lowlevel.cancel_shielded_checkpoint()
            self._begin_slice(branch)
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

    def _begin_slice(self, branch: Branch) -> None:
        branch.trusted = False
        self._slice_ends = perf_counter() + _SLICE_SECONDS

    def mark(self, branch: Branch) -> None:
        """Note that a parked branch is cancelled."""
        if branch.wait is not None and not branch.cancelled:
            branch.cancelled = True
            self._marked.append(branch)

    def wake(self, branch: Branch) -> None:
        """Put a parked branch at the back of the queue."""
        branch.wait = None
        self._ready.append(branch)

    def settle_marks(self) -> None:
        """Tell the waits of cancelled branches, in the order that the branches were made."""
        if self._marked:
            marked, self._marked = self._marked, []
            for branch in sorted(marked, key=attrgetter("order")):
                if branch.wait is not None:
                    branch.wait.on_cancel(branch)

    def cancel(self, scope: trio.CancelScope) -> None:
        """Cancel a scope between turns. Trio can't mark a branch that has yet to yield to it."""
        scope.cancel()
        if self._parking is not None and trio.current_effective_deadline() == -math.inf:
            self.mark(self._parking)

    def advance(self, parking: Branch | None = None) -> None:
        """If nobody has the turn, give it to the next branch, delivering outcomes as needed."""
        if self.current is not None or not self._created:
            return
        self._parking = parking
        while not self.closed:
            if self._marked:
                self.settle_marks()
            if self._ready:
                self.current = branch = self._ready.popleft()
                self._resume(branch)
                return
            try:
                if not self._driver.deliver():
                    return
            except Exception as error:
                # It would come out in whichever branch is parking, and be recorded as its own.
                logger.exception("an outcome could not be delivered")
                self._driver.block(f"the engine failed with {error!r}; resume it to try again")

    def close(self) -> None:
        """Wake every branch to unwind."""
        self.closed = True
        self.current = None
        for branch in self.branches.values():
            self._resume(branch)

    def _resume(self, branch: Branch) -> None:
        if branch.parked:
            assert branch.task is not None
            branch.parked = False
            reschedule(branch.task)


class ParkingLot:
    """Branches that wait for another branch, first come first served. Nothing is recorded."""

    __slots__ = ("_parked", "_turns")

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._parked: OrderedDict[Branch, None] = OrderedDict()

    def __len__(self) -> int:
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
        self._turns.wake(branch)

    def wake_one(self) -> Branch | None:
        """Wake the longest waiter that isn't cancelled."""
        if not len(self):
            return None
        branch, _ = self._parked.popitem(last=False)
        self._turns.wake(branch)
        return branch

    def wake_all(self) -> None:
        """Wake every waiter."""
        while self.wake_one():
            pass

    def wake(self, branch: Branch) -> None:
        """Wake one branch, if it is still here."""
        if len(self) and branch in self._parked:
            self.on_cancel(branch)
