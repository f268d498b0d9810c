"""Calling a step's own code, on the event loop or in a thread."""

import contextlib
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import outcome
import trio

from .._functions.function import AnyFunction
from .info import Info

Invoke = Callable[[AnyFunction, Info, Any, dict[str, Any]], Awaitable[Any]]


# Ctrl-C must be able to stop a step that hogs the event loop.
@trio.lowlevel.disable_ki_protection
async def invoke(fn: AnyFunction, info: Info, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run one attempt."""
    if fn._role == "step with info":
        args = (info, *args)
    if fn._is_async:
        return await fn._plain(*args, **kwargs)
    return await _in_thread(lambda: fn._plain(*args, **kwargs), info)


async def _in_thread(work: Callable[[], Any], info: Info) -> Any:
    """Wait for the thread even when cancelled, unless the whole run is closed."""
    token = trio.lowlevel.current_trio_token()
    # Whoever takes it first decides whether the work happens.
    claim = threading.Lock()
    done = trio.Event()
    results: list[outcome.Outcome[Any]] = []

    def in_thread() -> None:
        if claim.acquire(blocking=False):
            results.append(outcome.capture(work))
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

    try:
        await trio.to_thread.run_sync(in_thread, abandon_on_cancel=True)
    except trio.Cancelled:
        if claim.acquire(blocking=False):
            raise
        with info._patience():
            await done.wait()
        if not results:
            raise
    return results[0].unwrap()
