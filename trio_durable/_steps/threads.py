"""The engine's own threads for plain ``def`` steps, given out by priority."""

import contextlib
import logging
import threading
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
        # Covers the wait for a thread that goes on after its step was cancelled.
        self._waiting = trio.CancelScope(shield=True)

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        """Trio calls this as it starts the thread."""
        self._started = True

    def release_on_behalf_of(self, borrower: object) -> None:
        """Trio calls this when the thread ends, even if nobody waits for it any more."""
        self._limiter.release_on_behalf_of(self)

    def give_back(self) -> None:
        """Return the token, unless a thread has it."""
        if not self._started:
            self._limiter.release_on_behalf_of(self)

    def abandon(self) -> None:
        """Stop waiting for the thread, since its result can no longer be recorded."""
        self._waiting.cancel()

    async def run(self, work: Callable[[], Any], name: str) -> Any:
        """Give what ``work`` gives. Once it has begun, a cancel waits for it, until `abandon`."""
        token = trio.lowlevel.current_trio_token()
        # The thread and a cancel race for this, and the winner decides whether the work happens.
        decided = threading.Lock()
        done = trio.Event()
        results: list[outcome.Outcome[Any]] = []

        def in_thread() -> None:
            if decided.acquire(blocking=False):
                results.append(outcome.capture(work))
                with contextlib.suppress(trio.RunFinishedError):
                    token.run_sync_soon(done.set)

        try:
            await trio.to_thread.run_sync(in_thread, abandon_on_cancel=True, limiter=self)  # type: ignore[arg-type]
        except trio.Cancelled as cancelled:
            if decided.acquire(blocking=False):
                raise
            self.cancelled = cancelled
            with self._waiting:
                with trio.move_on_after(_LONG_WAIT_SECONDS):
                    await done.wait()
                if not done.is_set():
                    logger.warning(
                        "step %r was cancelled or timed out, but its thread goes on, and its "
                        "execution waits; have it call info.check_cancelled()",
                        name,
                    )
                    await done.wait()
            if not results:
                raise
        return results[0].unwrap()
