"""One line of a workflow's control flow."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Protocol

import trio
from trio.lowlevel import Abort, Task

Body = Callable[["Branch"], Awaitable[Any]]


class Wait(Protocol):
    """Something that a branch is parked on."""

    def on_cancel(self, branch: "Branch") -> None:
        """The branch's scope is cancelled. Wake it, now or later."""


class Group(Protocol):
    """A nursery, as its branches know it."""

    def start(
        self, body: Body, id: str, priority: int, *, fatal: bool, scope: trio.CancelScope | None
    ) -> "Branch":
        """Start a branch in it."""

    async def close_tasks(self, cancelled: BaseException | None) -> BaseException | None:
        """Close its trio nursery."""


class Waiters(Protocol):
    """The branches that wait for another to end."""

    async def park(self, branch: "Branch") -> None:
        """Wait for `wake_all`."""

    def wake_all(self) -> None:
        """Wake every waiter."""


class Branch:
    """It is carried by a trio task of its own, and runs only while it has the turn."""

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

    # How it ended, and whether the workflow has awaited that.
    done = False
    value: Any = None
    error: BaseException | None = None
    seen = False
    waiters: Waiters | None = None

    def __init__(
        self,
        id: str,
        order: int,
        priority: int,
        nursery: Group | None,
        ready: deque["Branch"],
        marked: list["Branch"],
    ) -> None:
        self.id = id
        self.order = order
        self.priority = priority
        # The nursery that it runs in, and those that it has open, the innermost last.
        self.nursery = nursery
        self.opened: list[Group] = []
        self._ready = ready
        self._marked = marked
        self._calls = 0

    def next_id(self) -> str:
        """Take this branch's next call number."""
        self._calls += 1
        return f"{self.id}.{self._calls}"

    def wake(self) -> None:
        """End its wait, and put it at the back of the queue for the turn."""
        self.wait = None
        self._ready.append(self)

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
