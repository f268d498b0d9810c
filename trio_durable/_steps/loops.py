"""The event loops of steps: running code on asyncio, and noticing a loop that is stuck."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import attrs
import outcome
import trio

from .._errors import leaves
from .._functions.function import Loop
from .._portal import application_loop, host_loop, soon_in_asyncio
from .threads import ThreadCall

T = TypeVar("T")

logger = logging.getLogger("trio_durable")

# Without an application's loop, steps share this one, on a thread. It lasts as long as the process,
# because a client or pool belongs to the loop that first used it, and may well outlive an engine.
_shared_loop: asyncio.AbstractEventLoop | None = None
_shared_thread: int | None = None
_lock = threading.Lock()


def _forget_parent() -> None:
    global _shared_loop, _lock
    _shared_loop, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)


def _get_shared_loop() -> asyncio.AbstractEventLoop:
    global _shared_loop, _shared_thread
    with _lock:
        if _shared_loop is None:
            loop, name = asyncio.new_event_loop(), "trio-durable asyncio"
            thread = threading.Thread(target=_run_forever, args=[loop], name=name, daemon=True)
            thread.start()
            _shared_thread, _shared_loop = thread.ident, loop
        return _shared_loop


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    # asyncio stops its loop when any task raises one of these. The task keeps the exception for
    # the step that awaits it, and the other steps must go on.
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


class LoopEnding(asyncio.CancelledError):
    """The application cancelled all of its loop's tasks, as `asyncio.run` does at its end."""


CANCELS = (trio.Cancelled, asyncio.CancelledError)

OnEnd = Callable[[outcome.Outcome[Any]], None]


class AsyncioCall:
    """``call()`` as an asyncio task, for a trio run, on whose thread ``on_end`` is called once.

    Nothing that the call raises reaches asyncio's loop, not even `SystemExit`, which would stop it.
    """

    _cancelled = False
    # Set while the call is under way. asyncio itself holds its tasks only weakly.
    _task: asyncio.Task[None] | None = None
    _bystander: asyncio.Task[Any] | None = None

    def __init__(
        self, call: Callable[[], Awaitable[Any]], on_end: OnEnd, context: contextvars.Context
    ) -> None:
        self._application = application = application_loop.get()
        self._loop = _get_shared_loop() if application is None else application.loop
        self._call = call
        self._on_end = on_end
        # A guest of the loop needs none, since it is on the same thread.
        self._token = None
        if application is not None and application.thread == threading.get_ident():
            self._begin(context)
        else:
            self._token = trio.lowlevel.current_trio_token()
            self._loop.call_soon_threadsafe(self._begin, context)

    def _begin(self, context: contextvars.Context) -> None:
        if self._application is not None:
            self._bystander = self._application.bystander()
        # Not `create_task`: an eager task factory would begin the step inside trio's own turn.
        self._task = asyncio.Task(self._capture(), loop=self._loop, context=context)
        self._task.add_done_callback(self._never_began, context=context)

    def cancel(self) -> None:
        """Cancel the task. Only the first request counts, so that its cleanup may await."""
        if not self._cancelled:
            self._cancelled = True
            soon_in_asyncio(self._loop, lambda: self._task and self._task.cancel())

    async def _capture(self) -> None:
        assert self._task is not None
        self._task.remove_done_callback(self._never_began)
        try:
            value = await self._call()
        except BaseException as error:
            self._failed(error)
        else:
            self._end(outcome.Value(value))

    def _never_began(self, task: asyncio.Task[None]) -> None:
        self._failed(asyncio.CancelledError())

    def _failed(self, error: BaseException) -> None:
        # Whatever the code made of that cancel, it is no failure of its own.
        ending = self._bystander is not None and self._bystander.cancelling()
        self._end(outcome.Error(LoopEnding() if ending else error))

    def _end(self, result: outcome.Outcome[Any]) -> None:
        on_end, self._task = self._on_end, None
        del self._call, self._on_end  # They may lead back here, which would be a cycle.
        if self._token is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(contextvars.copy_context().run, on_end, result)
        elif not self._loop.is_closed():  # Or this is the collector, closing an abandoned task.
            on_end(result)


@trio.lowlevel.enable_ki_protection
async def wait_for_call(start: Callable[[OnEnd], AsyncioCall | ThreadCall]) -> Any:
    """Give what a call gives. A cancel is passed on to it, and still waits for its end."""
    await trio.lowlevel.checkpoint_if_cancelled()
    ended = trio.Event()
    results: list[outcome.Outcome[Any]] = []

    def on_end(result: outcome.Outcome[Any]) -> None:
        results.append(result)
        ended.set()

    call = start(on_end)
    try:
        await ended.wait()
    except trio.Cancelled:
        call.cancel()
        with trio.CancelScope(shield=True):
            await ended.wait()
        if isinstance(getattr(results[0], "error", None), CANCELS):
            raise
    return results.pop().unwrap()


async def run_on_asyncio(call: Callable[[], Awaitable[T]]) -> T:
    """Await ``call()`` in an asyncio task of its own, with a copy of this task's context.

    Cancellation cancels that task once, as asyncio does, and waits for it to end. Whatever else
    it raises is raised here, even `SystemExit` or a `CancelledError` that we didn't cause.
    """
    value: T = await wait_for_call(lambda end: AsyncioCall(call, end, contextvars.copy_context()))
    return value


def note_other_loop(error: Exception, step: str, loop: Loop) -> None:
    """If a step failed inside the library that it doesn't run on, add a note that says so."""
    other = "asyncio" if loop == "trio" else "trio"
    seen: list[BaseException] = []
    pending: list[BaseException] = [error]
    while pending:
        for each in leaves(pending.pop()):
            if each.__cause__ is not None and not any(each is it for it in seen):
                pending.append(each.__cause__)
            seen.append(each)
    if any(_raised_by(each) == other for each in seen if type(each) in _MISUSE):
        error.add_note(
            f"Step {step!r} runs on {loop}, and failed inside {other}. If it is written for that, "
            f'declare it with @durable.function(loop="{other}"), or give the engine loop="{other}"'
        )


_MISUSE = (RuntimeError, TypeError, AttributeError)


def _raised_by(error: BaseException) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return _package_of(frames[-1]) if frames else ""


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


# A loop that is stuck.

STUCK_SECONDS = 5
_LOOK_SECONDS = 1
_FRAMES_SHOWN = 30


@attrs.define
class _WatchedLoop:
    """Asks one loop for a sign of life, from another thread."""

    _name: str
    _thread: int | None
    _call_soon: Callable[[Callable[[], None]], object]
    _asked: bool = False
    _logged: bool = False
    # Counted in looks, so that a pause of the whole process doesn't count.
    silent_seconds: float = 0

    def _answer(self) -> None:
        if self._logged:
            logger.warning("%s goes on, after about %d s", self._name, self.silent_seconds)
        self.silent_seconds = 0
        self._asked = self._logged = False

    def look(self) -> None:
        if not self._asked:
            self._asked = True
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                self._call_soon(self._answer)
            return
        self.silent_seconds += _LOOK_SECONDS
        if self.silent_seconds >= STUCK_SECONDS and not self._logged:
            frame = sys._current_frames().get(self._thread or 0)  # noqa: SLF001
            stack = list(traceback.walk_stack(frame)) if frame else []
            if not any(_package_of(each) == "bdb" for each, _ in stack):
                self._logged = True
                logger.error(
                    "%s has been stuck for %d s, and its executions with it. Make a step that "
                    "blocks a plain `def`, which runs in a thread. It is held here:\n%s",
                    *(self._name, self.silent_seconds),
                    "".join(
                        traceback.StackSummary.extract(stack[_FRAMES_SHOWN::-1]).format()
                    ).rstrip(),
                )


# The loops that each of this trio run's engines watches.
_watched = trio.lowlevel.RunVar[tuple[list[_WatchedLoop], ...]]("watched", ())


@contextlib.contextmanager
def watch_loops() -> Iterator[None]:
    """Log, with the stack that holds it, this trio run or its steps' loop if that is stuck."""
    application, done = application_loop.get(), threading.Event()
    call_soon = trio.lowlevel.current_trio_token().run_sync_soon
    loops = [_WatchedLoop("the engine's event loop", threading.get_ident(), call_soon)]
    if application is not None and host_loop() is None:
        call_there = application.loop.call_soon_threadsafe
        loops.append(_WatchedLoop("the application's loop", application.thread, call_there))

    def watch() -> None:
        while not done.wait(_LOOK_SECONDS):
            if application is None and _shared_loop is not None and len(loops) == 1:
                call_there = _shared_loop.call_soon_threadsafe
                loops.append(_WatchedLoop("the asyncio steps' loop", _shared_thread, call_there))
            for loop in loops:
                loop.look()

    threading.Thread(target=watch, name="trio-durable loop watch", daemon=True).start()
    _watched.set((*_watched.get(), loops))
    try:
        yield
    finally:
        _watched.set(tuple(each for each in _watched.get() if each is not loops))
        done.set()


def stuck_seconds() -> float:
    """The longest that one of the loops under `watch_loops` has now been stuck."""
    return max((loop.silent_seconds for loops in _watched.get() for loop in loops), default=0)


def keep_debugger_out_of_trio() -> None:
    """Call this as workflow code yields, so that pdb's ``next`` stops at that code's next line.

    pdb takes any `StopIteration` in a frame that it traces for the end of the coroutine that it is
    stepping through, and trio's scheduler catches one whenever a task ends.
    """
    if (bdb := sys.modules.get("bdb")) is not None:
        frame = inspect.currentframe()
        while frame is not None and _package_of(frame) != "trio":
            frame = frame.f_back
        if frame is not None and isinstance(getattr(frame.f_trace, "__self__", None), bdb.Bdb):
            frame.f_trace = None
