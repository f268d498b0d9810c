"""Running a step's code on asyncio, for an attempt that is a trio task."""

import asyncio
import contextlib
import contextvars
import functools
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import outcome
import trio

from .._functions.function import Loop
from .._portal import soon_in_asyncio, soon_in_trio

T = TypeVar("T")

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


class AsyncioCall(Generic[T]):
    """``call()`` as an asyncio task. All but `cancel` happens on the thread of asyncio's loop.

    ``on_end`` is called there exactly once, with this object. Nothing that the call raises reaches
    the loop, not even `SystemExit`, which would stop it.
    """

    __slots__ = ("_call", "_cancelled", "_loop", "_on_end", "_task", "result")

    result: outcome.Outcome[T]

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        call: Callable[[], Awaitable[T]],
        on_end: Callable[["AsyncioCall[T]"], None],
    ) -> None:
        self._loop = loop
        self._call = call
        self._on_end = on_end
        self._cancelled = False
        # Set while the call is under way. asyncio itself holds its tasks only weakly.
        self._task: asyncio.Task[None] | None = None

    def begin(self, context: contextvars.Context) -> None:
        """Make the task, which runs at the loop's next turn."""
        # Not `create_task`: an eager task factory would begin the step inside trio's own turn.
        self._task = asyncio.Task(self._capture(), loop=self._loop, context=context)
        self._task.add_done_callback(self._never_began, context=context)
        if self._cancelled:
            self._task.cancel()

    def cancel(self) -> None:
        """Cancel the task. Only the first request counts, so that its cleanup may await."""
        soon_in_asyncio(self._loop, self._cancel)

    def _cancel(self) -> None:
        if not self._cancelled and self._task is not None:
            self._task.cancel()
        self._cancelled = True

    async def _capture(self) -> None:
        assert self._task is not None
        self._task.remove_done_callback(self._never_began)
        try:
            value = await self._call()
        except BaseException as error:
            self._end(outcome.Error(error))
        else:
            self._end(outcome.Value(value))

    def _never_began(self, task: asyncio.Task[None]) -> None:
        self._end(outcome.Error(asyncio.CancelledError()))

    def _end(self, result: outcome.Outcome[T]) -> None:
        self.result, self._task = result, None
        del self._call  # It may lead back here, which would be a cycle.
        self._on_end(self)


def _steps_loop() -> asyncio.AbstractEventLoop:
    return application_loop.get() or _get_shared_loop()


@trio.lowlevel.enable_ki_protection
async def run_on_asyncio(call: Callable[[], Awaitable[T]]) -> T:
    """Await ``call()`` in an asyncio task of its own, with a copy of this task's context.

    Cancellation cancels that task once, as asyncio does, and waits for it to end. Whatever else
    it raises is raised here, even `SystemExit` or a `CancelledError` that we didn't cause.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    loop, token, ended = _steps_loop(), trio.lowlevel.current_trio_token(), trio.Event()

    def on_end(_: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            soon_in_trio(token, ended.set)

    running = AsyncioCall(loop, call, on_end)
    soon_in_asyncio(loop, functools.partial(running.begin, contextvars.copy_context()))
    await _let_host_run()
    try:
        if not ended.is_set():
            await ended.wait()
    except trio.Cancelled:
        running.cancel()
        with trio.CancelScope(shield=True):
            await ended.wait()
        if isinstance(getattr(running.result, "error", None), asyncio.CancelledError):
            raise
    return running.result.unwrap()


# A guest run that goes idle needs another thread to wake it. Staying runnable for one turn of the
# host's loop spares that to a step that ends without waiting.
_let_host_run = trio.lowlevel.cancel_shielded_checkpoint


class AsyncioRunners:
    """Runs asyncio steps with one trio task for them all, where `run_on_asyncio` takes one each.

    A trio task costs more than a short step does. This suits an attempt that needs no cancel
    scope, and no context variables.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()
        self._loop: asyncio.AbstractEventLoop | None = None
        # The calls whose `on_end` is still to come. The trio task lives while there are any.
        self._open: dict[AsyncioCall[Any], Callable[[outcome.Outcome[Any]], None]] = {}
        self._serving = False
        self._new: list[AsyncioCall[Any]] = []
        # Appended to by asyncio's thread, which then wakes the trio task unless `_told` is set.
        # That task clears `_told` before it empties the queue, so no result is left behind.
        self._ended: deque[AsyncioCall[Any]] = deque()
        self._told = False
        self._wakeup = trio.lowlevel.ParkingLot()

    def start(
        self, call: Callable[[], Awaitable[T]], on_end: Callable[[outcome.Outcome[T]], None]
    ) -> AsyncioCall[T]:
        """Have ``call()`` run soon, with empty context variables. ``on_end`` is called in trio."""
        self._loop = self._loop or _steps_loop()
        running = AsyncioCall(self._loop, call, self._hand_back)
        self._open[running] = on_end
        self._new.append(running)
        if self._serving:
            self._wakeup.unpark()
        else:
            self._serving = True
            contextvars.Context().run(self._nursery.start_soon, self._serve, self._loop)
        return running

    def _hand_back(self, call: AsyncioCall[Any]) -> None:
        self._ended.append(call)
        if not self._told:
            self._told = True
            with contextlib.suppress(trio.RunFinishedError):
                soon_in_trio(self._token, self._wakeup.unpark)

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._open:
            if self._new:
                batch, self._new = self._new, []
                soon_in_asyncio(loop, functools.partial(_begin_all, batch))
                del batch
                await _let_host_run()
            elif not self._ended:
                await self._wakeup.park()
            self._told = False
            for _ in range(len(self._ended)):
                self._deliver(self._ended.popleft())
        self._serving = False

    def _deliver(self, call: AsyncioCall[Any]) -> None:
        self._open.pop(call)(call.result)


def _begin_all(calls: list[AsyncioCall[Any]]) -> None:
    for call in calls:
        call.begin(contextvars.Context())


# What code that was written for the other library raises, by the loop that it ran on.
_SYMPTOMS: dict[Loop, tuple[str, ...]] = {
    "trio": (
        "no running event loop",
        "There is no current event loop",
        "'NoneType' object has no attribute 'create_future'",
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
    if type(error) not in (RuntimeError, TypeError, AttributeError) or len(error.args) != 1:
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
