"""A process whose one job is to be a worker."""

import contextlib
import inspect
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable
from typing import Any

import attrs
import trio

from .._api.engine import open_engine
from .loading import LoadError, load, load_converter, load_functions, users_traceback

logger = logging.getLogger("trio_durable")


@attrs.frozen
class WorkerSettings:
    """What `open_engine` takes, in a form that can be handed to another process."""

    store: str = attrs.field(repr=False)
    functions: str
    dependencies: str | None
    converter: str | None
    options: dict[str, Any]


def log_to_stderr() -> None:
    """Show the library's log, unless the user's module has set logging up."""
    if not logging.getLogger().handlers:
        logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)


def serve(settings: WorkerSettings, on_ready: Callable[[], None]) -> None:
    """Run an engine until SIGTERM or SIGINT, then drain it."""
    # Before trio starts, as in any script, and so that Ctrl-C stops a slow import.
    functions = load_functions(settings.functions)
    converter = None if settings.converter is None else load_converter(settings.converter)
    log_to_stderr()

    async def work(stop: trio.Event) -> None:
        async with (
            _dependencies(settings.dependencies) as dependencies,
            open_engine(
                settings.store,
                functions,
                dependencies=dependencies,
                converter=converter,
                **settings.options,
            ),
        ):
            on_ready()
            await stop.wait()

    trio.run(until_signalled, work)


async def until_signalled(work: Callable[[trio.Event], Any]) -> None:
    """Run ``work(stop)``. The first signal sets the event, and a second Ctrl-C ends the process."""
    stop = trio.Event()

    async def listen(signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if stop.is_set() and number == signal.SIGINT:
                os._exit(130)
            stop.set()

    failure = None
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen, signals)
            try:
                await work(stop)
            except BaseException as error:
                failure = error  # So that it comes out bare, and not in a group.
            nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure


@contextlib.asynccontextmanager
async def _dependencies(reference: str | None) -> AsyncIterator[Any]:
    """A list of them, or a function that gives one, or an async context manager that does."""
    found: Any = () if reference is None else load(reference, "dependencies")
    async with contextlib.AsyncExitStack() as stack:
        try:
            found = found() if callable(found) else found
            if inspect.isawaitable(found):
                found = await found
            elif isinstance(found, contextlib.AbstractAsyncContextManager):
                found = await stack.enter_async_context(found)
        except Exception as error:
            raise LoadError(f"calling {reference} failed:\n{users_traceback(error)}") from None
        yield found
