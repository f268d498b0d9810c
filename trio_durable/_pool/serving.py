"""A process whose one job is to be a worker."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs

from .._api.engine import open_engine, runtime_of
from .._processes.child import Parent
from .._processes.loading import importable, load_converter
from .._processes.stopping import Stop, run_until_signalled
from .._stores.cipher import Cipher
from .._stores.location import Location, is_url
from .._worker.options import Options
from .dependencies import open_dependencies
from .loading import load_functions

logger = logging.getLogger("trio_durable")


@attrs.frozen
class WorkerSettings:
    """What `open_engine` takes, in a form that can be handed to another process."""

    store: str = attrs.field(repr=False)
    functions: str
    dependencies: str | None
    converter: str | None
    keys: list[str] = attrs.field(repr=False)
    options: dict[str, Any]


def worker_settings(
    store: Location,
    functions: str,
    dependencies: str | None,
    converter: str | None,
    keys: Sequence[str] | None = None,
    **options: Any,
) -> WorkerSettings:
    """Check the options here, where a mistake is reported once, and make them plain data."""
    checked = Options(**options)
    if not checked.targets:
        raise ValueError(
            "targets is empty, so the workers would run nothing; name a target, or leave the "
            'option out for "default"'
        )
    return WorkerSettings(
        os.fspath(store) if is_url(store) else os.fspath(Path(store).expanduser().absolute()),
        importable(functions, "functions"),
        None if dependencies is None else importable(dependencies, "dependencies"),
        None if converter is None else importable(converter, "converter"),
        Cipher.from_keys(keys).to_keys(),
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
            open_dependencies(settings.dependencies, settings.options["loop"]) as dependencies,
            open_engine(
                settings.store,
                functions,
                dependencies=dependencies,
                converter=converter,
                keys=settings.keys,
                **settings.options,
            ) as engine,
        ):
            runtime_of(engine).options.signalled = lambda: stop.requested
            stop.work_began = True
            on_ready()
            await stop.event.wait()

    run_until_signalled(work, settings.options["grace"])


def serve_in_pool(settings: dict[str, Any], parent: Parent) -> None:
    """What each process of a pool runs."""
    serve(WorkerSettings(**settings), parent.report_ready)
