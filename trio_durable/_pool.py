"""Processes whose one job is to be a worker, alone or in a pool: their settings, and their life."""

import asyncio
import concurrent.futures
import contextlib
import difflib
import inspect
import logging
import os
import socket
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import trio

from ._api.engine import Engine, open_engine, runtime_of
from ._checks import Duration, check_count, check_name, shown
from ._functions.function import AnyFunction, Function, Loop
from ._operator.text import printable
from ._probes import Probes, Pulse, pulse_of
from ._processes.loading import (
    LoadError,
    importable,
    load,
    load_converter,
    load_list,
    users_traceback,
)
from ._processes.stopping import EXIT_SECONDS, Stop, run_until_signalled
from ._processes.supervisor import Link, Supervisor, refuse_during_import, report_ready
from ._steps.loops import run_on_asyncio
from ._stores.cipher import Cipher
from ._stores.location import Location, is_url
from ._worker.options import Options, check_targets
from .scheduling._scheduler import QuietNursery

logger = logging.getLogger("trio_durable")

# The options of `open_engine` that are plain data, and those that are "module:name" references.
_PLAIN = ("targets", "concurrency", "linger", "grace", "retention", "threads", "loop")
REFERENCES = ("functions", "dependencies", "converter", "propagate", "around_step")
_OTHERS = ("store", "keys", "processes", "health_port", "health_host")


class WorkerSettings(dict[str, Any]):
    """A worker's options, checked, in a form that can be handed to another process."""

    def __repr__(self) -> str:
        return "<a worker's settings>"  # They hold keys, and perhaps a password.

    def load(self, option: str) -> Any:
        """Import what an option refers to, in the form that `open_engine` takes."""
        given: Any = self.get(option)
        match option:
            case "functions":
                return load_functions(given)
            case "propagate" | "around_step":
                return load_each(given, option)
            case "converter" if given:
                return load_converter(given)
        return given and load(given, option)

    def for_engine(self) -> dict[str, Any]:
        """The options of `Options`, but for the dependencies, which have to be opened."""
        loaded = {name: self.load(name) for name in REFERENCES if name != "dependencies"}
        return {name: self[name] for name in _PLAIN} | loaded


def check_settings(store: object, functions: object, **options: Any) -> WorkerSettings:
    """Check the options here, where a mistake is reported once. Nothing is imported yet."""
    defaults = {name: getattr(Options(), name) for name in _PLAIN}
    given = dict.fromkeys(REFERENCES + _OTHERS) | options | {"store": store, "functions": functions}
    return WorkerSettings(defaults | {name: check_setting(name, given[name]) for name in given})


def check_setting(name: str, value: Any) -> Any:
    """One option, as `WorkerSettings` holds it."""
    refuse_unknown_options("a worker", [name], _PLAIN + REFERENCES + _OTHERS)
    match name:
        case "store":
            return os.fspath(value if is_url(value) else Path(value).expanduser().absolute())
        case "keys":
            return Cipher.from_keys(value).to_keys()
        case "propagate" | "around_step":
            several = isinstance(value, Iterable) and not isinstance(value, str)
            return [importable(it, name) for it in (value if several else filter(None, [value]))]
        case "targets":
            if targets := check_targets(value):
                return targets
            raise ValueError(
                "targets is empty, so the workers would run nothing; name a target, or leave the "
                'option out for "default"'
            )
        case _ if name in _PLAIN:
            return getattr(Options(**{name: value}), name)
        case _ if value is None and name != "functions":
            return None
        case "processes":
            return check_count(value, name)
        case "health_host":
            return check_name(value, name).strip().strip("[]")
        case "health_port":
            if type(value) is not int or not 0 <= value <= 65535:
                raise ValueError(f"{name} must be a number from 0 to 65535, got {shown(value)}")
            return value
    return importable(value, name)


def refuse_unknown_options(taker: str, given: Iterable[str], known: Collection[str]) -> None:
    """Name an option that doesn't exist, and the one that was probably meant."""
    if unknown := sorted(set(given).difference(known)):
        likely = difflib.get_close_matches(unknown[0], known, 1)
        remedy = f"did you mean {likely[0]!r}?" if likely else f"there are {', '.join(known)}"
        raise TypeError(f"{taker} has no option {unknown[0]!r}; {remedy}")


# Loading what the settings name.


def load_functions(reference: str) -> list[AnyFunction]:
    """The durable function, or the list of them, that a reference names."""
    return load_list(
        reference,
        lambda found: isinstance(found, Function),
        "name a list of functions that are decorated with @durable.function",
    )


def load_each(references: Iterable[str], what: str) -> list[Any]:
    """Each reference names a context variable or a hook, or a list of them."""
    loaded: list[Any] = []
    for reference in references:
        found = load(reference, what)
        loaded += found if isinstance(found, list | tuple) else [found]
        try:
            Options(**{what: loaded})  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise LoadError(f"{reference} won't do: {error}") from None
    return loaded


def open_dependencies(
    reference: str | None, loop: Loop, first: Iterable[object] = ()
) -> contextlib.AbstractAsyncContextManager[Any]:
    """A list of them, or a function that gives one, or a context manager that does.

    :param first: A framework's own, which go before those.
    """
    opening = _open(reference, first)
    return opening if loop == "trio" or reference is None else _open_on_asyncio(opening)


@contextlib.asynccontextmanager
async def _open(reference: str | None, first: Iterable[object]) -> AsyncIterator[Any]:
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
            if isinstance(found, Mapping):
                found = {**{type(it): it for it in first}, **found}
            elif first or not isinstance(found, Collection):
                found = [*first, *found]
            Options(dependencies=found)
        except (TypeError, ValueError) as error:
            raise LoadError(f"{reference} won't do: {error}") from None
        yield found


@contextlib.asynccontextmanager
async def _open_on_asyncio(
    opening: contextlib.AbstractAsyncContextManager[Any],
) -> AsyncIterator[Any]:
    """A client or pool belongs to the loop that made it, and some to the very task."""
    token = trio.lowlevel.current_trio_token()
    block_ended: concurrent.futures.Future[None] = concurrent.futures.Future()
    made: list[Any] = []
    ready = trio.Event()

    async def hold() -> None:
        async with opening as dependencies:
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


class _PrintableFormatter(logging.Formatter):
    """An exception's message may quote users' text, which a terminal must not obey."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).split("\n")))


def _log_to_stderr() -> None:
    """Show the library's log, and send to stderr each line that the user's set-up doesn't take."""
    # Unlike a handler on the root, this repeats no line, and doesn't disarm a later `basicConfig`.
    logging.lastResort = handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    if not logger.hasHandlers() and logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    # `dictConfig` disables the loggers that exist already, as ours always do in a worker.
    for name in "trio_durable", "trio_durable.workflow", "trio_durable.scheduling":
        logging.getLogger(name).disabled = False


def _serve(settings: WorkerSettings, beside: Callable[[Engine], Awaitable[object]]) -> None:
    """Run an engine until SIGTERM or SIGINT, then drain it. ``beside`` runs until that signal."""
    # Before trio starts, as in any script, and so that Ctrl-C stops a slow import.
    prepare = settings.load("prepare")
    dependencies, hooks = prepare() if prepare else ((), ())
    options = settings.for_engine()
    options["around_step"][:0] = hooks
    _log_to_stderr()

    async def work(stop: Stop) -> None:
        reference, keys = settings["dependencies"], settings["keys"]
        async with open_dependencies(reference, settings["loop"], dependencies) as found:
            _log_to_stderr()  # Making them may have set logging up.
            async with open_engine(
                settings["store"], dependencies=found, keys=keys, **options
            ) as engine:
                runtime_of(engine).options.signalled = lambda: stop.requested
                stop.work_began = True
                with stop.scope:
                    await beside(engine)
                    await trio.sleep_forever()

    run_until_signalled(work, settings["grace"])


@attrs.frozen(eq=False, repr=False)
class WorkerPool:
    """The processes of `open_worker_pool`."""

    _supervisor: Supervisor

    @property
    def pids(self) -> list[int]:
        """The ids of the processes that are working now."""
        return [process.pid for process in self._supervisor.working]


@contextlib.asynccontextmanager
async def open_worker_pool(
    store: Location,
    functions: str,
    *,
    size: int = 4,
    targets: Iterable[str] = ("default",),
    dependencies: str | None = None,
    concurrency: int = 1000,
    linger: Duration = 5,
    grace: Duration = 5,
    retention: Duration | None = None,
    converter: str | None = None,
    threads: int | None = None,
    loop: Loop = "trio",
    keys: Sequence[str] | None = None,
    propagate: Iterable[str] = (),
    around_step: Iterable[str] = (),
) -> AsyncIterator[WorkerPool]:
    """Run engines in child processes. The block begins when all work, and drains them as it ends.

    A process that dies is replaced, with a backoff. If this one is killed they follow within
    three seconds. One that hasn't started in ten minutes is given up, and one that hasn't stopped
    six seconds after its grace is killed. The options are those of `open_engine`, and hold for
    each process.

    :param functions: ``"package.module:name"`` of a list of functions. Each process imports it.
    :param dependencies: Such a reference to a list, or to a function that gives one. The function
        may be async, or a context manager of either kind, and runs on ``loop``.
    :param converter: Such a reference to a converter, or to a function that gives one.
    :param propagate: Such references, each to a context variable or a list of them.
    :param around_step: Such references, each to a hook or a list of them.
    :raises ImportError: With the traceback, if a reference can't be loaded.
    :raises StoreError: If the store can't be opened.
    """
    options = dict(locals())
    refuse_during_import("a worker pool")
    check_count(options.pop("size"), "size")
    settings = check_settings(**options)
    supervisor = Supervisor(_serve_in_pool, settings, settings["grace"])
    async with supervisor.running(size):
        yield WorkerPool(supervisor)


def run_worker(store: Location, functions: str, prepare: str | None = None, **options: Any) -> None:
    """Be ``trio-durable worker`` until a signal. The options are those of `check_settings`.

    :param prepare: For a framework: a function that each process calls before it imports anything
        else. It gives dependencies and ``around_step`` hooks, which go before the user's.
    """
    settings = check_settings(store, functions, **options)
    settings["prepare"] = prepare
    probes, port, ready = Probes(), settings["health_port"], f"ready: running {functions}"

    async def work_alone(engine: Engine) -> None:
        logger.info("%s", ready)
        if port is not None:
            with probes.measuring(engine):
                await probes.follow(os.getpid(), partial(pulse_of, engine))

    async def keep_pool(stop: Stop) -> None:
        supervisor = Supervisor(_serve_in_pool, settings, settings["grace"])
        if port is not None:
            supervisor.attend = partial(_take_pulses, probes)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(stop.scope)
            await stack.enter_async_context(supervisor.running(settings["processes"]))
            if port is not None:
                client = open_engine(settings["store"], keys=settings["keys"])
                stack.enter_context(probes.measuring(await stack.enter_async_context(client)))
            logger.info("%s", ready)
            await trio.sleep_forever()

    with contextlib.ExitStack() as stack:
        if port is not None:
            ready += "; health on " + stack.enter_context(
                probes.serving(settings["health_host"] or "127.0.0.1", port)
            )
        if settings["processes"] is None:
            return _serve(settings, work_alone)
        _log_to_stderr()
        # The workers have their own deadline, and this process must be there to enforce it.
        run_until_signalled(keep_pool, settings["grace"] + EXIT_SECONDS)


async def _take_pulses(probes: Probes, process: trio.Process, link: Link) -> None:
    async def ask() -> Pulse | None:
        await link.send(True)
        return await link.receive(Pulse)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(probes.follow, process.pid, ask)
        await process.wait()
        nursery.cancel_scope.cancel()


def _serve_in_pool(settings: dict[str, Any]) -> None:
    async def give_pulses(engine: Engine) -> None:
        link = report_ready()
        try:
            while await link.receive(bool):
                await link.send(await pulse_of(engine))
        finally:
            with contextlib.suppress(OSError):
                link.stream.socket.shutdown(socket.SHUT_WR)  # Its silence is no stuck loop.

    _serve(WorkerSettings(settings), give_pulses)
