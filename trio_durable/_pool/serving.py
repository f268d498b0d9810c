"""A process whose one job is to be a worker."""

import contextlib
import inspect
import logging
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import attrs

from .._api.engine import open_engine
from .._processes.child import Parent
from .._processes.loading import LoadError, importable, load, load_converter, users_traceback
from .._processes.stopping import Stop, run_until_signalled
from .._stores.location import Location, is_url
from .._worker.options import Options
from .loading import load_functions

logger = logging.getLogger("trio_durable")


@attrs.frozen
class WorkerSettings:
    """What `open_engine` takes, in a form that can be handed to another process."""

    store: str = attrs.field(repr=False)
    functions: str
    dependencies: str | None
    converter: str | None
    options: dict[str, Any]


def worker_settings(
    store: Location, functions: str, dependencies: str | None, converter: str | None, **options: Any
) -> WorkerSettings:
    """Check the options here, where a mistake is reported once, and make them plain data."""
    checked = Options(**options)
    return WorkerSettings(
        os.fspath(store) if is_url(store) else os.fspath(Path(store).expanduser().absolute()),
        importable(functions, "functions"),
        None if dependencies is None else importable(dependencies, "dependencies"),
        None if converter is None else importable(converter, "converter"),
        {name: getattr(checked, name) for name in options},
    )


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

    async def work(stop: Stop) -> None:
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
            stop.work_began = True
            on_ready()
            await stop.event.wait()

    run_until_signalled(work, settings.options["grace"])


def serve_in_pool(settings: dict[str, Any], parent: Parent) -> None:
    """What each process of a pool runs."""
    serve(WorkerSettings(**settings), parent.report_ready)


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
