"""The reasons to block workflow code that isn't durable, each with its line and its remedy."""

import inspect
import types
from collections.abc import Container, Generator, Iterable, Iterator
from typing import Any

from trio.lowlevel import Task

from . import hazards
from .hazards import package_of

# How often code may swallow the request to unwind before it is left where it is.
MOST_REFUSALS = 100

GIVE_UP = object()


@types.coroutine
def give_up() -> Generator[object, None, None]:
    """Tell `checks.drive` to stop driving the calling code."""
    yield GIVE_UP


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
        f"the durable call at {here()} is under a plain trio deadline, which a restart "
        "would forget; use ctx.move_on_after or ctx.fail_after"
    )


def plain_nursery() -> str:
    """The reason to block a durable call that is in one of trio's own nurseries."""
    return (
        f"the durable call at {here()} is in a plain trio nursery, whose tasks run in "
        "no fixed order; use ctx.open_nursery"
    )


def direct_step(name: str) -> str:
    """The reason to block workflow code that calls a step as a plain function."""
    return (
        f"workflow code at {here()} calls step {name!r} directly, which records nothing "
        "and would run it again on every replay; use ctx.run(step, *args)"
    )


def abandoned_generator(generator: Any = None) -> str:
    """The reason to block a workflow that left a generator in the middle of a block."""
    which = "an async generator"
    if generator is not None:
        code = generator.ag_code
        which = f"the async generator at {code.co_filename}:{code.co_firstlineno} ({code.co_name})"
    return (
        f"{which} was left while it "
        "held a nursery, a scope or a limit, as happens when a loop breaks out of one. Open a "
        "nursery outside the generator, and otherwise wrap the generator in contextlib.aclosing"
    )


def foreign_wait(code: Any) -> str:
    """The reason to block a coroutine that has begun a wait which isn't durable."""
    frames: list[types.FrameType] = []
    while frame := getattr(code, "cr_frame", None) or getattr(code, "gi_frame", None):
        frames.insert(0, frame)
        code = getattr(code, "cr_await", None) or getattr(code, "gi_yieldfrom", None)
    mine = users_frame(frames)
    inner = frames[: frames.index(mine)] if mine else []
    what, remedy = name_of(inner[-1]) if inner else "something", hazards.A_STEP
    # `async with lock` reaches the function that has a remedy through one that hasn't.
    for frame in reversed(inner[-2:]):
        known = hazards.of_code(frame.f_code, frame.f_globals)
        if known is not None and package_of(inner[-1].f_globals) in ("trio", "asyncio"):
            what, remedy = known.name, known.remedy
            break
    return f"workflow code at {where(frames)} awaits {what}, which isn't durable; use {remedy}"


def here() -> str:
    """The file and line of the workflow code that is running."""
    return where(_stack())


def _stack() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = inspect.currentframe()
    while frame is not None and package_of(frame.f_globals) != "trio":
        yield frame
        frame = frame.f_back


def name_of(frame: types.FrameType) -> str:
    """A library's function, for a person."""
    return f"{package_of(frame.f_globals)}.{frame.f_code.co_qualname.removesuffix('.__init__')}"


def users_frame(innermost_first: Iterable[types.FrameType]) -> types.FrameType | None:
    """The innermost frame that the user wrote. One that a dataclass generated has no line."""
    mine = [frame for frame in innermost_first if hazards.is_users(frame.f_globals)]
    written = [frame for frame in mine if not frame.f_code.co_filename.startswith("<")]
    return next(iter(written or mine), None)


def where(innermost_first: Iterable[types.FrameType]) -> str:
    """The file and line of `users_frame`."""
    frame = users_frame(innermost_first)
    if frame is None:
        return "an unknown line"
    return f"{frame.f_code.co_filename}:{frame.f_lineno} (in {frame.f_code.co_name})"
