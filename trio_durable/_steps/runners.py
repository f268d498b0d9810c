"""The tasks that run attempts of steps.

A task and a cancel scope cost more than a short step does. So attempts that never wait run back to
back in one task and one scope, and an attempt that does wait keeps both for itself.
"""

import contextlib
import contextvars
import gc
import logging
import sys
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from time import perf_counter
from typing import Any

import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

logger = logging.getLogger("trio_durable")

# It runs inside the scope, catches what a cancel raises, and says whether it left the scope as it
# found it.
Job = Callable[[trio.CancelScope], Coroutine[Any, Any, bool]]

# Attempts that never wait run back to back for this long, and then other tasks get a turn.
_SLICE_SECONDS = 0.002

_LEFT_OPEN = (
    "a step left a cancel scope or a nursery open, which has been cancelled; if the step leaves an "
    "async generator early, wrap that in contextlib.aclosing"
)


class Runners:
    """Each attempt has empty context variables, and a task that no other step holds on to."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._engine_nursery = nursery
        # Where the tasks run, once there has been an attempt. See `_supervise`.
        self._nursery: trio.Nursery | None = None
        self._until_closed = trio.CancelScope(shield=True)
        # While this isn't empty a task is on its way to it, so no attempt waits for another's end.
        self._queue: deque[Job] = deque()
        self._summoned = False
        self._idle: Task | None = None
        self._closed = False

    def run(self, job: Job) -> None:
        """Have an attempt run soon."""
        self._queue.append(job)
        if not self._summoned:
            self._summon()

    def close(self) -> None:
        """Let the tasks end."""
        self._closed = True
        self._until_closed.cancel()
        if self._idle is not None:
            self._summon()

    def _summon(self) -> None:
        self._summoned = True
        if self._nursery is None:
            contextvars.Context().run(self._engine_nursery.start_soon, self._supervise)
        elif self._idle is None:
            contextvars.Context().run(self._nursery.start_soon, self._serve)
        else:
            reschedule(self._idle)
            self._idle = None

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self) -> None:
        """Keep the tasks in a nursery of their own, whose failure harms nothing.

        Trio fails a task whose step left a nursery open as the task exits, where nothing can catch
        it. That cancels this nursery, so every task in it is shielded.
        """
        with contextlib.suppress(ExceptionGroup):
            async with trio.open_nursery(strict_exception_groups=True) as self._nursery:
                self._summon()
                with self._until_closed:
                    await trio.sleep_forever()

    @trio.lowlevel.enable_ki_protection
    async def _serve(self) -> None:
        try:
            with trio.CancelScope(shield=True) as scope:
                while True:
                    self._summoned = False
                    reusable = await self._work_off_queue(scope)
                    if self._queue and not self._summoned:
                        self._summon()
                    if not reusable or self._closed or self._idle is not None:
                        return
                    self._idle = current_task()
                    await wait_task_rescheduled(lambda _: Abort.FAILED)
        except RuntimeError:
            logger.exception(_LEFT_OPEN)

    @types.coroutine
    def _work_off_queue(self, scope: trio.CancelScope) -> Generator[Any, Any, bool]:
        """Run attempts for one slice of time, and say whether the task may run more."""
        queue, task = self._queue, current_task()
        references, state = sys.getrefcount(task), gc.get_referents(task)
        assert self._nursery is not None
        slice_ends = perf_counter() + _SLICE_SECONDS
        while queue and perf_counter() < slice_ends:
            attempt, context = queue.popleft()(scope), contextvars.Context()
            try:
                request = context.run(attempt.send, None)
            except StopIteration as end:
                # A step that kept a reference to its task, as by holding a trio lock, would take
                # the next step for itself.
                if not end.value or sys.getrefcount(task) > references:
                    return False
                # One that left a cancel scope open would have the next step run inside it. Trio
                # doesn't name a task's innermost scope, but it is among what the task refers to.
                if gc.get_referents(task) != state:
                    return False
                continue
            # This attempt is about to wait, so give every queued attempt a task of its own. If
            # each handed on to the next, attempt N would start N trio ticks late.
            while queue:
                contextvars.Context().run(self._nursery.start_soon, _alone, queue.popleft())
            yield from _finish(attempt, context, request)
            return False
        return True


@trio.lowlevel.enable_ki_protection
async def _alone(job: Job) -> None:
    try:
        with trio.CancelScope(shield=True) as scope:
            await job(scope)
    except RuntimeError:
        logger.exception(_LEFT_OPEN)


def _finish(
    attempt: Coroutine[Any, Any, bool], context: contextvars.Context, request: object
) -> Generator[Any, Any, None]:
    """Pass an attempt's requests to trio and the answers back, inside its own context."""
    resume: Callable[[Any], Any]
    while True:
        try:
            resume, answer = attempt.send, (yield request)
        except TypeError as error:  # Trio's answer to another event loop's message.
            resume, answer = attempt.throw, error
        try:
            request = context.run(resume, answer)
        except StopIteration:
            return
