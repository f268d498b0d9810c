"""The engine's own threads for plain ``def`` steps, given out by priority.

Each is one call of `trio.to_thread.run_sync`, so `trio.from_thread` works in a step. It takes call
after call with no trip through the event loop, and ends when it has had none for a second.
"""

import asyncio
import contextlib
import contextvars
import logging
import math
import queue
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import attrs
import outcome
import trio

from .._core.events import Action
from .._portal import caller_from_threads
from ..scheduling._policy import Policy, WaitQueue

logger = logging.getLogger("trio_durable")

_IDLE_SECONDS = 1
_LONG_WAIT_SECONDS = 10
_WARNING_SPACING = 600


@attrs.define(eq=False)
class ThreadCall:
    """``work()`` in a thread. ``on_end`` is called once, on the loop, and never from within."""

    work: Callable[[], Any]
    on_end: Callable[[outcome.Outcome[Any]], None] | None
    context: contextvars.Context
    name: str
    priority: int
    threads: "Threads"
    submitted_at: float = attrs.Factory(monotonic)
    # These change under the lock. While it runs, it has the scope of its thread's `run_sync`.
    scope: trio.CancelScope | None = None
    interrupted: bool = False

    def cancel(self) -> None:
        """Keep it from starting, or have `trio.from_thread.check_cancelled` raise in it."""
        self.threads.cancel(self)

    def abandon(self) -> None:
        """End it as cancelled, though its thread may go on."""
        self.threads.post(partial(self.end, outcome.Error(asyncio.CancelledError())))

    def end(self, result: outcome.Outcome[Any]) -> None:
        """Give its result, unless it has ended."""
        on_end, self.on_end = self.on_end, None
        if on_end is not None:
            self.context.copy().run(on_end, result)


class Threads:
    """They are apart from trio's default limiter, so slow steps don't stall the application."""

    def __init__(self, most: int | None, nursery: trio.Nursery) -> None:
        self._most = most or trio.to_thread.current_default_thread_limiter().total_tokens
        self._nursery = nursery
        self._no_limit = trio.CapacityLimiter(math.inf)
        self._now = trio.lowlevel.current_clock().current_time
        # Only the loop counts these: the threads, and the calls that are queued or at work.
        self._count = self._calls = 0
        self._lock = threading.Lock()
        self._queue = WaitQueue[ThreadCall](Policy())
        # A thread takes one before each look at the queue, and ends if that is empty.
        self._tickets = queue.SimpleQueue[None]()
        self._quiet_until = 0.0
        # What the threads have for the loop, which takes all that there is at each wake-up.
        self._posted: deque[Action] = deque()
        self._waking = False
        self._call_soon = caller_from_threads()

    def submit(self, call: ThreadCall) -> None:
        """Queue a call."""
        with self._lock:
            self._queue.add(call, call.priority, self._now())
        self._tickets.put(None)
        self._calls += 1
        self._add_thread()

    def cancel(self, call: ThreadCall) -> None:
        """A cancelled scope stays so, and so the thread that has the call takes no other."""
        with self._lock:
            if self._queue.discard(call):
                self._calls -= 1
                call.abandon()
            elif call.scope is not None:
                call.interrupted = True
                call.scope.cancel()

    def close(self) -> None:
        """Have the idle threads end now."""
        for _ in range(self._count):
            self._tickets.put(None)

    def _add_thread(self) -> None:
        if self._count < self._calls and self._count < self._most:
            self._count += 1
            self._nursery.start_soon(self._keep_thread)

    @trio.lowlevel.enable_ki_protection
    async def _keep_thread(self) -> None:
        with trio.CancelScope(shield=True) as scope:
            try:
                await trio.to_thread.run_sync(
                    self._serve, scope, abandon_on_cancel=True, limiter=self._no_limit
                )
            except RuntimeError as error:  # The system has no more threads.
                if (call := self._take(scope)) is not None:
                    self._finish(call, outcome.Error(error))
                self.post(self._thread_ended)

    def _thread_ended(self) -> None:
        self._count -= 1
        self._add_thread()

    def _call_ended(self, call: ThreadCall, result: outcome.Outcome[Any]) -> None:
        self._calls -= 1
        call.end(result)

    def _take_posted(self) -> None:
        self._waking = False
        for _ in range(len(self._posted)):
            self._posted.popleft()()

    # On a thread.

    def post(self, action: Action) -> None:
        """Have the loop do something."""
        self._posted.append(action)
        if not self._waking:
            self._waking = True
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                self._call_soon(self._take_posted)

    def _serve(self, scope: trio.CancelScope) -> None:
        with contextlib.suppress(queue.Empty):
            while self._run_next(scope):
                pass
        self.post(self._thread_ended)

    def _run_next(self, scope: trio.CancelScope) -> bool:
        self._tickets.get(timeout=_IDLE_SECONDS)
        if (call := self._take(scope)) is None:
            return False
        threading.current_thread().name = call.name
        self._finish(call, outcome.capture(call.context.run, call.work))
        return not call.interrupted

    def _take(self, scope: trio.CancelScope) -> ThreadCall | None:
        with self._lock:
            if not self._queue:
                return None
            call = self._queue.pop(self._now())
            call.scope = scope
        if (now := monotonic()) > max(call.submitted_at + _LONG_WAIT_SECONDS, self._quiet_until):
            self._quiet_until = now + _WARNING_SPACING
            logger.warning(
                "a step waited %.0f s for one of the engine's %s threads; raise threads=, or make "
                "the steps that wait async",
                *(now - call.submitted_at, self._most),
            )
        return call

    def _finish(self, call: ThreadCall, result: outcome.Outcome[Any]) -> None:
        with self._lock:
            call.scope = None
        self.post(partial(self._call_ended, call, result))
