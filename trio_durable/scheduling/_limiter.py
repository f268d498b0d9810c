"""A capacity limiter that serves its waiters by priority."""

import math

import trio
from trio.lowlevel import Abort, Task, current_task, enable_ki_protection

from ._job import inherited_priority
from ._policy import Policy, WaitQueue, check_priority
from ._scheduler import enclosing_job


class PriorityLimiter:
    """Like :class:`trio.CapacityLimiter`, but a free token goes to the most urgent waiter.

    A waiter has its job's priority, or 5 outside a job. ``boost`` and ``rate`` are as for
    :func:`open_scheduler`. It can be the ``limiter`` of :func:`trio.to_thread.run_sync`.
    """

    def __init__(self, total_tokens: int | float, *, boost: float = 5, rate: float = 2.0) -> None:
        self._queue: WaitQueue[object] = WaitQueue(Policy(boost, rate))
        self._borrowers: set[object] = set()
        self._waiting: dict[object, Task] = {}
        self.total_tokens = total_tokens

    def __repr__(self) -> str:
        return (
            f"<PriorityLimiter, {self.borrowed_tokens}/{self._total_tokens} borrowed, "
            f"{len(self._waiting)} waiting>"
        )

    @property
    def total_tokens(self) -> int | float:
        """The capacity: an integer or :data:`math.inf`. Lowering it takes no token back."""
        return self._total_tokens

    @total_tokens.setter
    @enable_ki_protection
    def total_tokens(self, total: int | float) -> None:
        expected = "total_tokens must be an integer, 0 or more, or math.inf"
        if not isinstance(total, int) and total != math.inf:
            raise TypeError(f"{expected}, got {total!r}")
        if total < 0:
            raise ValueError(f"{expected}, got {total!r}")
        self._total_tokens = total
        self._grant()

    @property
    def borrowed_tokens(self) -> int:
        """How many tokens are in use."""
        return len(self._borrowers)

    @property
    def available_tokens(self) -> int | float:
        """How many tokens are free."""
        return self._total_tokens - len(self._borrowers)

    @enable_ki_protection
    async def __aenter__(self) -> None:
        await self.acquire()

    @enable_ki_protection
    async def __aexit__(self, *exc_info: object) -> None:
        self.release()

    @enable_ki_protection
    def acquire_nowait(self) -> None:
        """Borrow a token for the current task, or raise :exc:`trio.WouldBlock`."""
        self.acquire_on_behalf_of_nowait(current_task())

    @enable_ki_protection
    def acquire_on_behalf_of_nowait(self, borrower: object) -> None:
        """Borrow a token for ``borrower``, or raise :exc:`trio.WouldBlock`.

        :raises RuntimeError: if it already holds or awaits one.
        """
        if borrower in self._borrowers or borrower in self._waiting:
            raise RuntimeError(
                f"{borrower!r} already holds or awaits a token of this limiter: release it first"
            )
        if len(self._borrowers) >= self._total_tokens:
            raise trio.WouldBlock
        self._borrowers.add(borrower)

    @enable_ki_protection
    async def acquire(self, *, priority: int | None = None) -> None:
        """Wait for a token for the current task, at ``priority`` if one is given."""
        await self.acquire_on_behalf_of(current_task(), priority=priority)

    @enable_ki_protection
    async def acquire_on_behalf_of(self, borrower: object, *, priority: int | None = None) -> None:
        """Wait for a token for ``borrower``, which is any hashable object.

        :raises RuntimeError: if it already holds or awaits one.
        """
        if priority is not None:
            check_priority(priority)
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            self.acquire_on_behalf_of_nowait(borrower)
        except trio.WouldBlock:
            await self._wait(borrower, priority)
        else:
            await trio.lowlevel.cancel_shielded_checkpoint()

    @enable_ki_protection
    def release(self) -> None:
        """Give back the current task's token."""
        self.release_on_behalf_of(current_task())

    @enable_ki_protection
    def release_on_behalf_of(self, borrower: object) -> None:
        """Give back ``borrower``'s token, or raise :exc:`RuntimeError` if it holds none."""
        if borrower not in self._borrowers:
            raise RuntimeError(f"{borrower!r} holds no token of this limiter to release")
        self._borrowers.remove(borrower)
        self._grant()

    def statistics(self) -> trio.CapacityLimiterStatistics:
        """Return the same figures as :meth:`trio.CapacityLimiter.statistics`."""
        return trio.CapacityLimiterStatistics(
            borrowed_tokens=len(self._borrowers),
            total_tokens=self._total_tokens,
            borrowers=list(self._borrowers),
            tasks_waiting=len(self._waiting),
        )

    async def _wait(self, borrower: object, priority: int | None) -> None:
        def move(level: int) -> None:
            if self._queue.discard(borrower):
                self._queue.add(borrower, level, trio.current_time())

        def abort(_: object) -> Abort:
            self._queue.discard(borrower)
            del self._waiting[borrower]
            return Abort.SUCCEEDED

        job = enclosing_job() if priority is None else None
        watchers = {} if job is None else job.priority_watchers
        level = inherited_priority() if priority is None else priority
        self._queue.add(borrower, level, trio.current_time())
        self._waiting[borrower], watchers[move] = current_task(), None
        try:
            await trio.lowlevel.wait_task_rescheduled(abort)
        finally:
            del watchers[move]

    def _grant(self) -> None:
        while self._waiting and len(self._borrowers) < self._total_tokens:
            self._borrowers.add(borrower := self._queue.pop(trio.current_time()))
            trio.lowlevel.reschedule(self._waiting.pop(borrower))
