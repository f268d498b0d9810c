"""Catching workflow code that waits on something that isn't durable, and saying where."""

import inspect
import re
import sysconfig
import traceback
import types
from collections.abc import Callable, Container, Coroutine, Generator, Iterable, Iterator
from itertools import takewhile
from typing import Any, NoReturn, Protocol, TypeVar

import outcome
import trio
from trio.lowlevel import Task

T = TypeVar("T")

# How often code may swallow the request to unwind before it is left where it is.
MOST_REFUSALS = 100

_GIVE_UP = object()
# Closing one of these would only set its loop going again.
_abandoned: list[object] = []

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
_REPLACEMENTS = {
    "sleep": "ctx.sleep",
    "sleep_until": "ctx.sleep_until",
    "NurseryManager": "ctx.open_nursery",
    "Semaphore": "ctx.semaphore",
    "Lock": "ctx.semaphore(1)",
    "CapacityLimiter": "ctx.semaphore or ctx.limit",
    "AsyncContextManagerMixin": "ctx.semaphore",
    "MemorySendChannel": "ctx.open_channel",
    "MemoryReceiveChannel": "ctx.open_channel",
    "ReceiveChannel": "ctx.open_channel",
    "Event": "ctx.promise or ctx.open_channel",
    "gather": "ctx.gather",
    "TaskGroup": "ctx.open_nursery",
    "Timeout": "ctx.fail_after",
    "timeout": "ctx.fail_after",
    "wait_for": "ctx.fail_after",
}
# Workflow code is never in an asyncio task, though under `aio` it may share a thread with the loop.
_ASYNCIO_REFUSAL = re.compile("inside a task|the parent task|no (running|current) event loop")
_A_STEP = "a step: move it into a @durable.function and call that with ctx.run"


class _Watched(Protocol):
    trusted: bool
    refusals: int


@types.coroutine
def give_up() -> Generator[object, None, None]:
    """Tell `watch` to stop driving the calling code."""
    yield _GIVE_UP


@types.coroutine
def watch(
    code: Coroutine[Any, Any, T],
    branch: _Watched,
    on_foreign: Callable[[str], BaseException],
    on_abandon: Callable[[], Coroutine[Any, Any, NoReturn]],
) -> Generator[Any, Any, T]:
    """Drive a branch's code, and see every yield to trio.

    ``on_foreign`` closes the run, and gives the exception that cuts the foreign wait short.
    ``on_abandon`` tidies up after code that would not unwind, and will never be resumed.
    """
    resume: Callable[[Any], Any] = code.send
    value: Any = None
    while True:
        try:
            message = resume(value)
        except StopIteration as stop:
            result: T = stop.value
            return result
        if branch.trusted:
            resume, value = code.send, (yield message)
            continue
        branch.refusals += 1
        if message is _GIVE_UP:
            break
        unwind = on_foreign(_awaited(code, message))
        try:
            # The wait has begun, so only trio can undo it: by cancelling, past any shield.
            with trio.CancelScope() as scope:
                scope.cancel()
                resume, value = code.send, (yield message)
        except TypeError:  # Trio's answer to another event loop's message.
            resume, value = code.throw, unwind
        if isinstance(value, outcome.Error):
            resume, value = code.throw, unwind
        if branch.refusals > MOST_REFUSALS:
            break
    _abandoned.append(code)
    return (yield from on_abandon().__await__())


def descends_from(task: Task, tasks: Container[Task]) -> bool:
    """Whether a task runs, at any depth, in a nursery of one of these."""
    while task.parent_nursery is not None:
        task = task.parent_nursery.parent_task
        if task in tasks:
            return True
    return False


def misplaced_context() -> RuntimeError:
    """The error for a durable call from outside its workflow."""
    return RuntimeError(
        "a Context works only in its own workflow's code, while that runs; this call comes from a "
        "step, from another task or thread, or after the workflow ended. Have the step return a "
        "value, and make the call in the workflow"
    )


def plain_deadline() -> str:
    """The reason to block a durable call that is under one of trio's own deadlines."""
    return (
        f"the durable call at {_where(_stack())} is under a plain trio deadline, which a restart "
        "would forget; use ctx.move_on_after or ctx.fail_after"
    )


def plain_nursery() -> str:
    """The reason to block a durable call that is in one of trio's own nurseries."""
    return (
        f"the durable call at {_where(_stack())} is in a plain trio nursery, whose tasks run in "
        "no fixed order; use ctx.open_nursery"
    )


def refused_by_asyncio(error: BaseException) -> str | None:
    """The reason to block, if the error is asyncio's refusal to work outside a task of its own."""
    if type(error) is not RuntimeError or not _ASYNCIO_REFUSAL.search(str(error)):
        return None
    # A step's error is a stored copy, which has none of asyncio's frames.
    lines = dict(traceback.walk_tb(error.__traceback__))
    inner = list(takewhile(lambda frame: _package(frame) == "asyncio", reversed(lines)))
    if not inner or (mine := _users_frame(reversed(lines))) is None:
        return None
    name = inner[-1].f_code.co_qualname.partition(".")[0]
    return (
        f"workflow code at {mine.f_code.co_filename}:{lines[mine]} uses asyncio.{name}, which "
        f"isn't durable; use {_REPLACEMENTS.get(name, _A_STEP)}"
    )


def direct_step(name: str) -> str:
    """The reason to block workflow code that calls a step as a plain function."""
    return (
        f"workflow code at {_where(_stack())} calls step {name!r} directly, which records nothing "
        "and would run it again on every replay; use ctx.run(step, *args)"
    )


def stray_limit(name: str) -> str:
    """The reason to block a workflow whose limit is left by a task that didn't enter it."""
    return (
        f"the block of limit {name!r} was left in another task than entered it, as happens when "
        "a loop breaks out of an async generator; wrap the generator in contextlib.aclosing"
    )


def _awaited(code: Any, message: object) -> str:
    frames = []
    while frame := getattr(code, "cr_frame", None) or getattr(code, "gi_frame", None):
        frames.append(frame)
        code = getattr(code, "cr_await", None) or getattr(code, "gi_yieldfrom", None)
    mine = _users_frame(reversed(frames))
    inner = frames[frames.index(mine) + 1 :] if mine else []
    what, replacement = "something", _A_STEP
    if type(message).__name__ == "_GatheringFuture":
        what, replacement = "asyncio.gather", "ctx.gather"
    elif inner:
        name = inner[0].f_code.co_qualname
        what = f"{_package(inner[0])}.{name}"
        if _package(inner[0]) in ("trio", "asyncio"):
            replacement = _REPLACEMENTS.get(name.partition(".")[0], _A_STEP)
            if "self" in inner[0].f_locals:
                what = f"{_package(inner[0])}.{type(inner[0].f_locals['self']).__name__}"
    return (
        f"workflow code at {_where(reversed(frames))} awaits {what}, which isn't durable; "
        f"use {replacement}"
    )


def here() -> str:
    """The file and line of the workflow code that is running."""
    return _where(_stack())


def _stack() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = inspect.currentframe()
    while frame is not None and _package(frame) != "trio":
        yield frame
        frame = frame.f_back


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _users_frame(innermost_first: Iterable[types.FrameType]) -> types.FrameType | None:
    """The innermost frame outside libraries or, in an installed program, the outermost."""
    found = None
    for frame in innermost_first:
        if _package(frame) not in ("trio", "trio_durable", "contextlib"):
            found = frame
            if not frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
                break
    return found


def _where(innermost_first: Iterable[types.FrameType]) -> str:
    frame = _users_frame(innermost_first)
    if frame is None:
        return "an unknown line"
    return f"{frame.f_code.co_filename}:{frame.f_lineno} (in {frame.f_code.co_name})"
