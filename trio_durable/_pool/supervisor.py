"""Engines in child processes that are kept alive."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence

import attrs

from .._checks import Duration, check_count
from .._functions.function import Loop
from .._processes.child import refuse_during_import
from .._processes.supervisor import Supervisor
from .._stores.location import Location
from .serving import serve_in_pool, worker_settings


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
    :raises ImportError: With the traceback, if a reference can't be loaded.
    :raises StoreError: If the store can't be opened.
    """
    refuse_during_import("a worker pool")
    check_count(size, "size")
    settings = worker_settings(
        store,
        functions,
        dependencies,
        converter,
        keys,
        targets=targets,
        concurrency=concurrency,
        linger=linger,
        grace=grace,
        retention=retention,
        threads=threads,
        loop=loop,
    )
    supervisor = Supervisor(serve_in_pool, attrs.asdict(settings), grace=settings.options["grace"])
    async with supervisor.running(size):
        yield WorkerPool(supervisor)
