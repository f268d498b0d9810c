"""The engine's own threads for plain ``def`` steps, given out by priority."""

import logging
from collections.abc import Callable
from time import monotonic
from typing import Any

import outcome
import trio

from ..scheduling import PriorityLimiter

logger = logging.getLogger("trio_durable")

_LONG_WAIT_SECONDS = 10
_WARNING_SPACING = 600


class Threads:
    """They are apart from trio's default limiter, so slow steps don't stall the application."""

    def __init__(self, count: int | None) -> None:
        default = trio.to_thread.current_default_thread_limiter().total_tokens
        self._limiter = PriorityLimiter(default if count is None else count)
        self._quiet_until = 0.0

    async def reserve(self, priority: int) -> "Thread":
        """Wait for a thread. The caller must `Thread.give_back` whether or not it uses it."""
        thread, began = Thread(self._limiter), monotonic()
        if self._limiter.available_tokens:
            self._limiter.acquire_on_behalf_of_nowait(thread)
            return thread
        await self._limiter.acquire_on_behalf_of(thread, priority=priority)
        if (now := monotonic()) > max(began + _LONG_WAIT_SECONDS, self._quiet_until):
            self._quiet_until = now + _WARNING_SPACING
            logger.warning(
                "a step waited %.0f s for one of the engine's %s threads; raise threads=, or make "
                "the steps that wait async",
                *(now - began, self._limiter.total_tokens),
            )
        return thread


class Thread:
    """One token of the limiter. Once a thread starts, the token is the thread's until it ends."""

    def __init__(self, limiter: PriorityLimiter) -> None:
        self._limiter = limiter
        self._started = False
        # Set if the step was cancelled while its thread ran.
        self.cancelled: trio.Cancelled | None = None
        # Set when the thread ends, or is abandoned.
        self._over = trio.Event()

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        """Trio calls this as it starts the thread."""
        self._started = True

    def release_on_behalf_of(self, borrower: object) -> None:
        """Trio calls this when the thread ends, even if nobody waits for it any more."""
        self._over.set()
        self._limiter.release_on_behalf_of(self)

    def give_back(self) -> None:
        """Return the token, unless a thread has it."""
        if not self._started:
            self._limiter.release_on_behalf_of(self)

    def abandon(self) -> None:
        """Stop waiting for the thread, since its result can no longer be recorded."""
        self._over.set()

    async def run(self, work: Callable[[], Any], name: str) -> Any:
        """Give what ``work`` gives. Once it has begun, a cancel waits for it, until `abandon`."""
        results: list[outcome.Outcome[Any]] = []
        try:
            await trio.to_thread.run_sync(
                lambda: results.append(outcome.capture(work)),
                thread_name=name,
                abandon_on_cancel=True,
                limiter=self,  # type: ignore[arg-type]
            )
        except trio.Cancelled as cancelled:
            if self._started:
                self.cancelled = cancelled
                await self._wait_over(name)
            if not results:
                raise
        return results.pop().unwrap()

    async def _wait_over(self, name: str) -> None:
        with trio.CancelScope(shield=True):
            with trio.move_on_after(_LONG_WAIT_SECONDS):
                await self._over.wait()
            if not self._over.is_set():
                logger.warning(
                    "step %r was cancelled or timed out, but its thread goes on, and its "
                    "execution waits; have it call info.check_cancelled()",
                    name,
                )
                await self._over.wait()
