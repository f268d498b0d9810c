"""Running workers: in child processes that are kept alive, or in this one."""

import contextlib
import functools
import json
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

import trio

from .._api.engine import Engine, open_engine
from .._checks import Duration, check_count
from .._functions.function import Loop
from .._processes.stopping import EXIT_SECONDS, Stop, run_until_signalled
from .._processes.supervisor import ParentLink, Supervisor, refuse_during_import
from .._stores.location import Location
from .probes import Probes, Pulse, pulse_of
from .serving import WorkerSettings, check_settings, log_to_stderr, serve

logger = logging.getLogger("trio_durable")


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
