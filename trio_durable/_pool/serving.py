"""A process whose one job is to be a worker: its settings, what it loads, and its life."""

import asyncio
import concurrent.futures
import contextlib
import difflib
import inspect
import logging
import os
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import attrs
import trio

from .._api.engine import Engine, open_engine, runtime_of
from .._functions.function import AnyFunction, Function, Loop
from .._processes.loading import (
    LoadError,
    importable,
    load,
    load_converter,
    load_list,
    users_traceback,
)
from .._processes.stopping import Stop, run_until_signalled
from .._steps.contexts import Contexts
from .._steps.loops import run_on_asyncio
from .._steps.steps import Hook, check_around_step
from .._stores.cipher import Cipher
from .._stores.location import Location, is_url
from .._worker.options import Options
from ..scheduling._nursery import QuietNursery

logger = logging.getLogger("trio_durable")

# The options of `open_engine` that are plain data. The others are given as references.
_PLAIN = ("targets", "concurrency", "linger", "grace", "retention", "threads", "loop")


@attrs.frozen(kw_only=True)
class WorkerSettings:
    """What `open_engine` takes, in a form that can be handed to another process."""

    store: str = attrs.field(repr=False)
    keys: list[str] = attrs.field(repr=False)
    options: dict[str, Any]
    # The rest are "module:name" references.
    functions: str
    dependencies: str | None
    converter: str | None
    propagate: list[str]
    around_step: list[str]
    # For a framework: a function that each process calls before it imports anything else. It gives
    # dependencies and `around_step` hooks, which go before the user's.
    prepare: str | None


def check_settings(
    store: Location,
    functions: str,
    *,
    dependencies: str | None = None,
    converter: str | None = None,
    propagate: Iterable[str] = (),
    around_step: Iterable[str] = (),
    prepare: str | None = None,
    keys: Sequence[str] | None = None,
    **options: Any,
) -> WorkerSettings:
    """Check the options here, where a mistake is reported once. Nothing is imported yet."""
    known = [*_PLAIN, "dependencies", "converter", "propagate", "around_step", "keys"]
    refuse_unknown_options("a worker", options, known)
    checked = Options(**options)
    if not checked.targets:
        raise ValueError(
            "targets is empty, so the workers would run nothing; name a target, or leave the "
            'option out for "default"'
        )
    return WorkerSettings(
        store=os.fspath(store if is_url(store) else Path(store).expanduser().absolute()),
        keys=Cipher.from_keys(keys).to_keys(),
        options={name: getattr(checked, name) for name in _PLAIN},
        functions=importable(functions, "functions"),
        dependencies=None if dependencies is None else importable(dependencies, "dependencies"),
        converter=None if converter is None else importable(converter, "converter"),
        propagate=_references(propagate, "propagate"),
        around_step=_references(around_step, "around_step"),
        prepare=prepare,
    )


def refuse_unknown_options(taker: str, given: Iterable[str], known: Collection[str]) -> None:
    """Name an option that doesn't exist, and the one that was probably meant."""
    if unknown := sorted(set(given).difference(known)):
        likely = difflib.get_close_matches(unknown[0], known, 1)
        remedy = f"did you mean {likely[0]!r}?" if likely else f"there are {', '.join(known)}"
        raise TypeError(f"{taker} has no option {unknown[0]!r}; {remedy}")


def _references(given: Any, what: str) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [importable(each, what) for each in (given if several else [given])]


# Loading what the settings name.


def load_functions(reference: str) -> list[AnyFunction]:
    """The durable function, or the list of them, that a reference names."""
    return load_list(
        reference,
        lambda found: isinstance(found, Function),
        "name a list of functions that are decorated with @durable.function",
    )


def load_variables(references: Sequence[str]) -> list[ContextVar[Any]]:
    """The variables for ``propagate``. Each reference names one, or a list of them."""
    return _load_each(references, "propagate", Contexts)


def load_hooks(references: Sequence[str]) -> list[Hook]:
    """The hooks for ``around_step``. Each reference names one, or a list of them."""
    return _load_each(references, "around_step", check_around_step)


def _load_each(references: Sequence[str], what: str, check: Callable[[Any], object]) -> list[Any]:
    loaded: list[Any] = []
    for reference in references:
        found = load(reference, what)
        loaded += found if isinstance(found, list | tuple) else [found]
        try:
            check(loaded)
        except (TypeError, ValueError) as error:
            raise LoadError(f"{reference} won't do: {error}") from None
    return loaded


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
        try:
            found = found if isinstance(found, Collection) else list(found)
            Options(dependencies=found)
        except (TypeError, ValueError) as error:
            raise LoadError(f"{reference} won't do: {error}") from None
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


# The worker's life.


def log_to_stderr() -> None:
    """Show the library's log, and send to stderr each line that the user's set-up doesn't take."""
    # Unlike a handler on the root, this repeats no line, and doesn't disarm a later `basicConfig`.
    logging.lastResort = handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    if not logger.hasHandlers() and logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    # `dictConfig` disables the loggers that exist already, as ours always do in a worker.
    logger.disabled = False


def serve(settings: WorkerSettings, beside: Callable[[Engine], Awaitable[object]]) -> None:
    """Run an engine until SIGTERM or SIGINT, then drain it. ``beside`` runs until that signal."""
    # Before trio starts, as in any script, and so that Ctrl-C stops a slow import.
    prepare: Any = None if settings.prepare is None else load(settings.prepare, "prepare")
    first_dependencies, first_hooks = ((), ()) if prepare is None else prepare()
    functions = load_functions(settings.functions)
    converter = None if settings.converter is None else load_converter(settings.converter)
    propagate, hooks = load_variables(settings.propagate), load_hooks(settings.around_step)
    log_to_stderr()

    async def work(stop: Stop) -> None:
        async with open_dependencies(settings.dependencies, settings.options["loop"]) as found:
            logger.disabled = False  # Making them may have set logging up.
            if isinstance(found, Mapping):
                dependencies: Any = {**{type(it): it for it in first_dependencies}, **found}
            else:
                dependencies = [*first_dependencies, *found]
            async with open_engine(
                settings.store,
                functions,
                dependencies=dependencies,
                converter=converter,
                propagate=propagate,
                around_step=[*first_hooks, *hooks],
                keys=settings.keys,
                **settings.options,
            ) as engine:
                runtime_of(engine).options.signalled = lambda: stop.requested
                stop.work_began = True
                await stop.cancels(beside, engine)
                await stop.event.wait()

    run_until_signalled(work, settings.options["grace"])
