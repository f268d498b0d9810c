"""Making a worker process's dependencies from a reference, on the loop that its steps use."""

import asyncio
import concurrent.futures
import contextlib
import inspect
from collections.abc import AsyncIterator, Iterable
from typing import Any

import trio

from .._functions.function import Loop
from .._processes.loading import LoadError, load, users_traceback
from .._steps.loops import run_on_asyncio
from ..scheduling._nursery import QuietNursery


def open_dependencies(
    reference: str | None, loop: Loop
) -> contextlib.AbstractAsyncContextManager[Any]:
    """A list of them, or a function that gives one, or a context manager that does."""
    return _open(reference) if loop == "trio" or reference is None else _open_on_asyncio(reference)


@contextlib.asynccontextmanager
async def _open(reference: str | None) -> AsyncIterator[Any]:
    found: Any = () if reference is None else load(reference, "dependencies")
    async with contextlib.AsyncExitStack() as stack:
        try:
            found = found() if callable(found) else found
            if inspect.isawaitable(found):
                found = await found
            elif isinstance(found, contextlib.AbstractAsyncContextManager):
                found = await stack.enter_async_context(found)
            elif isinstance(found, contextlib.AbstractContextManager):
                found = stack.enter_context(found)
        except Exception as error:
            raise LoadError(f"calling {reference} failed:\n{users_traceback(error)}") from None
        if not isinstance(found, Iterable):
            raise LoadError(
                f"{reference} gives a {type(found).__name__}, and dependencies must be a list; "
                "return the list, or yield it under @contextlib.asynccontextmanager"
            )
        yield found


@contextlib.asynccontextmanager
async def _open_on_asyncio(reference: str) -> AsyncIterator[Any]:
    """A client or pool belongs to the loop that made it, and some to the very task."""
    token = trio.lowlevel.current_trio_token()
    block_ended: concurrent.futures.Future[None] = concurrent.futures.Future()
    made: list[Any] = []
    ready = trio.Event()

    async def hold() -> None:
        async with _open(reference) as dependencies:
            made.append(dependencies)
            token.run_sync_soon(ready.set)
            await asyncio.wrap_future(block_ended)

    try:
        async with QuietNursery() as nursery:
            nursery.start_soon(run_on_asyncio, hold)
            await ready.wait()
            yield made[0]
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                block_ended.set_result(None)
    except ExceptionGroup as group:
        if made:
            raise
        raise group.exceptions[0] from None
