"""The tasks that run attempts of steps. A task costs more than a short step, so they are reused."""

import contextvars
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from time import perf_counter
from typing import Any

import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

Attempt = Callable[[], Coroutine[Any, Any, None]]

# Attempts that never wait run back to back for this long, and then other tasks get a turn.
_SLICE_SECONDS = 0.002
_MOST_IDLE = 16


class Runners:
    """While an attempt is queued a task is on its way, so none waits for another to end."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._queue: deque[Attempt] = deque()
        self._idle: list[Task] = []
        self._summoned = False
        self._closed = False

    def run(self, attempt: Attempt) -> None:
        """Have an attempt run soon, with no context variables set."""
        self._queue.append(attempt)
        if not self._summoned:
            self._summon()

    def close(self) -> None:
        """Let the tasks end."""
        self._closed = True
        while self._idle:
            reschedule(self._idle.pop())

    def _summon(self) -> None:
        self._summoned = True
        if self._idle:
            reschedule(self._idle.pop())
        else:
            contextvars.Context().run(self._nursery.start_soon, self._serve)

    @trio.lowlevel.enable_ki_protection
    async def _serve(self) -> None:
        queue = self._queue
        while True:
            self._summoned = False
            slice_ends = perf_counter() + _SLICE_SECONDS
            while queue and perf_counter() < slice_ends:
                await self._drive(queue.popleft()())
            if queue and not self._summoned:
                self._summon()
            if self._closed or len(self._idle) >= _MOST_IDLE:
                return
            self._idle.append(current_task())
            await wait_task_rescheduled(_stay_parked)

    @types.coroutine
    def _drive(self, attempt: Coroutine[Any, Any, None]) -> Generator[Any, Any, None]:
        """Run an attempt in a context of its own. If it waits, other tasks take the queue."""
        in_context = contextvars.Context().run
        resume: Callable[[Any], Any] = attempt.send
        answer: object = None
        while True:
            try:
                request = in_context(resume, answer)
            except StopIteration:
                return
            # One each, or a thousand attempts that wait would take a thousand ticks to begin.
            while answer is None and self._queue:
                contextvars.Context().run(self._nursery.start_soon, self._queue.popleft())
            try:
                resume, answer = attempt.send, (yield request)
            except TypeError as error:  # Trio's answer to another event loop's message.
                resume, answer = attempt.throw, error


def _stay_parked(raise_cancel: object) -> Abort:
    return Abort.FAILED
