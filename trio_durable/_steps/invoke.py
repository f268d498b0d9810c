"""Calling a step's code anywhere but in the attempt's own task: in a thread, or on asyncio."""

import contextvars
import inspect
import re
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from .._functions.function import Definition, Loop, is_async
from .loops import run_on_asyncio
from .threads import Thread

# How trio and asyncio refuse a call from a thread that has no loop.
_NEEDS_LOOP = re.compile("async context|event loop")


async def call_elsewhere(
    fn: Definition, call: Callable[[], Any], loop: Loop, thread: Thread | None
) -> Any:
    """Make a call in the thread if there is one, and await what it gives if that is awaitable."""
    if thread is not None and not is_async(fn.plain):
        result = await thread.run(call, fn.name)
        if not inspect.isawaitable(result):
            return result
        call = partial(_given, result)
    elif thread is not None:
        call = await _try_wrapper(fn, call, thread)
    finish = partial(_awaited, call)
    return await (finish() if loop == "trio" else run_on_asyncio(finish))


async def _try_wrapper(
    fn: Definition, call: Callable[[], Any], thread: Thread
) -> Callable[[], Any]:
    """Call a plain ``def`` that wraps an ``async def``, and give what is left for the event loop.

    Such a wrapper may block, as one that uses `asyncio.run` does, so it starts in a thread. If it
    only hands the coroutine on, or needs the loop itself, it is called on the loop from then on.
    """
    try:
        result, context = await thread.run(lambda: (call(), contextvars.copy_context()), fn.name)
    except RuntimeError as error:
        wrapped = inspect.unwrap(fn.plain).__code__
        began = any(frame.f_code is wrapped for frame, _ in traceback.walk_tb(error.__traceback__))
        if began or not _NEEDS_LOOP.search(str(error)):
            raise
        fn.on_loop = True
        return call
    if inspect.isawaitable(result):
        fn.on_loop = True
        for variable, value in context.items():
            variable.set(value)
    return partial(_given, result)


def _given(result: object) -> object:
    return result


async def _awaited(call: Callable[[], Any]) -> Any:
    result = call()
    return await result if inspect.isawaitable(result) else result
