"""Processes whose one job is to be a worker, alone or in a pool: their settings, and their life."""

import asyncio
import concurrent.futures
import contextlib
import difflib
import functools
import inspect
import json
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
from pathlib import Path
from typing import Any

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
from ._processes.supervisor import ParentLink, Supervisor, refuse_during_import
from ._steps.loops import run_on_asyncio
from ._stores.cipher import Cipher
from ._stores.location import Location, is_url
from ._worker.options import Options, check_targets
from .scheduling._nursery import QuietNursery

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
                return _load_each(given, option)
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


def load_variables(references: Iterable[str]) -> list[Any]:
    """The variables for ``propagate``."""
    return _load_each(references, "propagate")


def _load_each(references: Iterable[str], what: str) -> list[Any]:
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


def log_to_stderr() -> None:
    """Show the library's log, and send to stderr each line that the user's set-up doesn't take."""
    # Unlike a handler on the root, this repeats no line, and doesn't disarm a later `basicConfig`.
    logging.lastResort = handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    if not logger.hasHandlers() and logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    # `dictConfig` disables the loggers that exist already, as ours always do in a worker.
    for name in "trio_durable", "trio_durable.workflow", "trio_durable.scheduling":
        logging.getLogger(name).disabled = False


def serve(settings: WorkerSettings, beside: Callable[[Engine], Awaitable[object]]) -> None:
    """Run an engine until SIGTERM or SIGINT, then drain it. ``beside`` runs until that signal."""
    # Before trio starts, as in any script, and so that Ctrl-C stops a slow import.
    prepare = settings.load("prepare")
    dependencies, hooks = prepare() if prepare else ((), ())
    options = settings.for_engine()
    options["around_step"][:0] = hooks
    log_to_stderr()

    async def work(stop: Stop) -> None:
        reference, keys = settings["dependencies"], settings["keys"]
        async with open_dependencies(reference, settings["loop"], dependencies) as found:
            log_to_stderr()  # Making them may have set logging up.
            async with open_engine(
                settings["store"], dependencies=found, keys=keys, **options
            ) as engine:
                runtime_of(engine).options.signalled = lambda: stop.requested
                stop.work_began = True
                with stop.scope:
                    await beside(engine)
                    await trio.sleep_forever()

    run_until_signalled(work, settings["grace"])


class WorkerPool:
    """The processes of `open_worker_pool`."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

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
    refuse_during_import("a worker pool")
    check_count(size, "size")
    settings = check_settings(
        store,
        functions,
        dependencies=dependencies,
        converter=converter,
        propagate=propagate,
        around_step=around_step,
        keys=keys,
        targets=targets,
        concurrency=concurrency,
        linger=linger,
        grace=grace,
        retention=retention,
        threads=threads,
        loop=loop,
    )
    supervisor = _supervisor(settings)
    async with supervisor.running(size):
        yield WorkerPool(supervisor)


def _supervisor(settings: WorkerSettings, **options: Any) -> Supervisor:
    return Supervisor(serve_in_pool, settings, grace=settings["grace"], **options)


def run_worker(store: Location, functions: str, prepare: str | None = None, **options: Any) -> None:
    """Be ``trio-durable worker`` until a signal. The options are those of `check_settings`.

    :param prepare: For a framework: a function that each process calls before it imports anything
        else. It gives dependencies and ``around_step`` hooks, which go before the user's.
    """
    settings = check_settings(store, functions, **options)
    settings["prepare"] = prepare
    with contextlib.ExitStack() as stack:
        probes, ready = None, f"ready: running {functions}"
        if (port := settings["health_port"]) is not None:
            probes = stack.enter_context(Probes().serving(settings["health_host"], port))
            ready += f"; health on {probes.address}"
        if settings["processes"] is None:
            serve(settings, functools.partial(_work_alone, probes, ready))
        else:
            log_to_stderr()
            # The workers have their own deadline, and this process must be there to enforce it.
            keep = functools.partial(_keep_pool, settings, probes, ready)
            run_until_signalled(keep, settings["grace"] + EXIT_SECONDS)


async def _work_alone(probes: Probes | None, ready: str, engine: Engine) -> None:
    logger.info("%s", ready)
    if probes is not None:
        with probes.measuring(engine):
            await probes.follow(os.getpid(), functools.partial(pulse_of, engine))


async def _keep_pool(
    settings: WorkerSettings, probes: Probes | None, ready: str, stop: Stop
) -> None:
    attend = {} if probes is None else {"attend": functools.partial(_take_pulses, probes)}
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(stop.scope)
        await stack.enter_async_context(
            _supervisor(settings, **attend).running(settings["processes"])
        )
        if probes is not None:
            client = open_engine(settings["store"], keys=settings["keys"])
            stack.enter_context(probes.measuring(await stack.enter_async_context(client)))
        logger.info("%s", ready)
        await trio.sleep_forever()


# The parent asks for each pulse with one byte, and the child answers with a line of JSON.


async def _take_pulses(probes: Probes, process: trio.Process, stream: trio.SocketStream) -> None:
    async def ask() -> Pulse | None:
        line = b""
        with contextlib.suppress(trio.BrokenResourceError):
            await stream.send_all(b"?")
            while more := await stream.receive_some():
                if (line := line + more).endswith(b"\n"):
                    return Pulse(*json.loads(line))
        return None

    async with trio.open_nursery() as nursery:
        nursery.start_soon(probes.follow, process.pid, ask)
        await process.wait()
        nursery.cancel_scope.cancel()


def serve_in_pool(settings: dict[str, Any], parent: ParentLink) -> None:
    """What each process of a pool runs."""

    async def give_pulses(engine: Engine) -> None:
        parent.report_ready()
        async with trio.SocketStream(trio.socket.from_stdlib_socket(parent.socket.dup())) as stream:
            with contextlib.suppress(trio.BrokenResourceError):
                try:
                    async for _ in stream:
                        await stream.send_all(json.dumps(await pulse_of(engine)).encode() + b"\n")
                finally:
                    with contextlib.suppress(OSError):
                        parent.socket.shutdown(socket.SHUT_WR)  # Its silence is no stuck loop.

    serve(WorkerSettings(settings), give_pulses)
