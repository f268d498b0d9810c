"""Running a step's code on asyncio, for an attempt that is a trio task."""

import asyncio
import contextlib
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Generic, Literal, NoReturn, TypeVar

import outcome
import trio

from .._portal import soon_in_asyncio, soon_in_trio

T = TypeVar("T")

Loop = Literal["trio", "asyncio"]

# Set by `aio`, in the trio run that it starts: steps then run on the application's own loop.
application_loop = trio.lowlevel.RunVar[asyncio.AbstractEventLoop | None]("application_loop", None)

# Without one, they share this loop, on a thread. It lasts as long as the process, because a
# client or pool belongs to the loop that first used it, and may well outlive an engine.
_shared_loop: asyncio.AbstractEventLoop | None = None
_lock = threading.Lock()


def _forget_parent() -> None:
    global _shared_loop, _lock
    _shared_loop, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)


def _get_shared_loop() -> asyncio.AbstractEventLoop:
    global _shared_loop
    with _lock:
        if _shared_loop is None:
            loop = asyncio.new_event_loop()
            name = "trio-durable asyncio"
            threading.Thread(target=_run_forever, args=[loop], name=name, daemon=True).start()
            _shared_loop = loop
        return _shared_loop


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    # asyncio stops its loop when any task raises one of these. The task keeps the exception for
    # the step that awaits it, and the other steps must go on.
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


async def run_on_asyncio(call: Callable[[], Awaitable[T]]) -> T:
    """Await ``call()`` in an asyncio task of its own, with a copy of this task's context.

    Cancellation cancels that task once, as asyncio does, and waits for it to end. Whatever else
    it raises is raised here, even `SystemExit` or a `CancelledError` that we didn't cause.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    return await _AsyncioCall(application_loop.get() or _get_shared_loop(), call).run()


class _AsyncioCall(Generic[T]):
    """Only asyncio's thread touches ``_task``, and only trio's touches ``_waiter``."""

    _task: asyncio.Task[None]

    def __init__(self, loop: asyncio.AbstractEventLoop, call: Callable[[], Awaitable[T]]) -> None:
        self._loop = loop
        self._call = call
        self._context = contextvars.copy_context()
        self._token = trio.lowlevel.current_trio_token()
        self._result: outcome.Outcome[T] | None = None
        self._waiter: trio.lowlevel.Task | None = None
        self._raise_cancel: Callable[[], NoReturn] | None = None

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> T:
        soon_in_asyncio(self._loop, self._start)
        # A guest run that goes idle needs another thread to wake it. Staying runnable for one
        # turn of the host's loop spares that to a step that ends without waiting.
        await trio.lowlevel.cancel_shielded_checkpoint()
        if self._result is None:
            self._waiter = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        assert self._result is not None
        try:
            return self._result.unwrap()
        except asyncio.CancelledError:
            if self._raise_cancel is None:
                raise
        finally:
            self._result = None  # An error's traceback leads back here, which would be a cycle.
        self._raise_cancel()

    def _abort(self, raise_cancel: Callable[[], NoReturn]) -> trio.lowlevel.Abort:
        self._raise_cancel = raise_cancel
        soon_in_asyncio(self._loop, lambda: self._task.cancel())
        return trio.lowlevel.Abort.FAILED

    def _start(self) -> None:
        # Not `create_task`: an eager task factory would begin the step inside trio's own turn.
        self._task = asyncio.Task(self._capture(), loop=self._loop, context=self._context)
        self._task.add_done_callback(self._never_began)

    async def _capture(self) -> None:
        self._task.remove_done_callback(self._never_began)
        self._finish(await outcome.acapture(self._call))

    def _never_began(self, task: asyncio.Task[None]) -> None:
        self._finish(outcome.Error(asyncio.CancelledError()))

    def _finish(self, result: outcome.Outcome[T]) -> None:
        def wake() -> None:
            self._result = result
            if self._waiter is not None:
                trio.lowlevel.reschedule(self._waiter)

        with contextlib.suppress(trio.RunFinishedError):
            soon_in_trio(self._token, wake)


# What code that was written for the other library raises, by the loop that it ran on.
_SYMPTOMS: dict[Loop, tuple[str, ...]] = {
    "trio": (
        "no running event loop",
        "There is no current event loop",
        "should be used inside a task",
        "cannot determine the parent task",
        "received unrecognized yield message",
    ),
    "asyncio": ("must be called from async context", "Task got bad yield"),
}


def explain_wrong_loop(error: Exception, step: str, loop: Loop) -> None:
    """If a step failed for having awaited the other library's code, make its error say so."""
    other = "asyncio" if loop == "trio" else "trio"
    advice = (
        f"step {step!r} runs on {loop}, but it used code that needs {other}; declare it with "
        f'@durable.function(loop="{other}"), or give open_engine loop="{other}"'
    )
    if _is_symptom(error, loop):
        error.args = (f"{advice} ({error})",)
    elif _wraps_symptom(error, loop):
        error.add_note(advice)


def _is_symptom(error: BaseException, loop: Loop) -> bool:
    if type(error) not in (RuntimeError, TypeError) or len(error.args) != 1:
        return False
    [message] = error.args
    return isinstance(message, str) and any(symptom in message for symptom in _SYMPTOMS[loop])


def _wraps_symptom(error: BaseException, loop: Loop) -> bool:
    pending, seen = [error], set()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            if _is_symptom(each, loop):
                return True
            if each.__cause__ is not None:
                pending.append(each.__cause__)
            if isinstance(each, BaseExceptionGroup):
                pending.extend(each.exceptions)
    return False
