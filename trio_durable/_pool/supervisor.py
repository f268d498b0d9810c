"""Keeping a number of worker processes alive."""

import contextlib
import json
import logging
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import attrs
import trio

from .._checks import Duration, check_count
from .._errors import DurableError, StoreError
from .._stores.location import Location, is_url
from .._worker.options import Options
from . import child
from .loading import LoadError, split_reference
from .serving import WorkerSettings

logger = logging.getLogger("trio_durable")

_FIRST_BACKOFF = 0.1
_LONGEST_BACKOFF = 10
# A worker that lived this long wasn't dying as it started.
_HEALTHY_SECONDS = 10
# After its grace, a worker has this long to write and exit before it is killed.
_EXIT_SECONDS = 5


class WorkerPool:
    """The processes of `open_worker_pool`."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._directory = os.getcwd()
        self._working: list[trio.Process] = []
        self._last_problem = ""

    @property
    def pids(self) -> list[int]:
        """The ids of the processes that are working now."""
        return [process.pid for process in self._working]

    async def _keep(self, first_start: trio.MemorySendChannel[DurableError | None]) -> None:
        """Keep one process alive. Only its first start may fail for good."""
        backoff = _FIRST_BACKOFF
        first = True
        while True:
            began = trio.current_time()
            async with self._process() as (process, problem):
                if first:
                    first_start.send_nowait(problem)
                if problem is None:
                    await self._watch(process)
                elif first:
                    return
                elif str(problem) != self._last_problem:
                    self._last_problem = str(problem)
                    logger.error("a worker won't restart; it will be tried again: %s", problem)
            first = False
            if trio.current_time() - began > _HEALTHY_SECONDS:
                backoff = _FIRST_BACKOFF
            await trio.sleep(backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)

    async def _watch(self, process: trio.Process) -> None:
        self._last_problem = ""
        self._working.append(process)
        try:
            status = await process.wait()
        finally:
            self._working.remove(process)
        logger.warning("worker %d ended with status %d; another takes over", process.pid, status)

    @contextlib.asynccontextmanager
    async def _process(self) -> AsyncIterator[tuple[trio.Process, DurableError | None]]:
        """A new process, with why it couldn't start. It has ended when the block has."""
        read, write = os.pipe()
        with contextlib.closing(trio.lowlevel.FdStream(read)) as report:
            try:
                with trio.CancelScope(shield=True):
                    # In a session of its own, so that Ctrl-C reaches only the parent.
                    process = await trio.lowlevel.open_process(
                        [sys.executable, "-c", child.BOOTSTRAP],
                        stdin=subprocess.PIPE,
                        pass_fds=[write],
                        cwd=self._directory,
                        start_new_session=True,
                    )
            finally:
                os.close(write)
            try:
                yield process, await self._brief(process, report, write)
            finally:
                await self._stop(process)

    async def _brief(
        self, process: trio.Process, report: trio.lowlevel.FdStream, descriptor: int
    ) -> DurableError | None:
        assert process.stdin is not None
        orders = {
            "path": [os.fspath(entry) for entry in sys.path],
            "parent": os.getpid(),
            "report": descriptor,
            "settings": attrs.asdict(self._settings),
        }
        with contextlib.suppress(trio.BrokenResourceError):
            await process.stdin.send_all(json.dumps(orders).encode() + b"\n")
        await process.stdin.aclose()
        line = b""
        while not line.endswith(b"\n"):
            if not (more := await report.receive_some()):
                status = await process.wait()
                return LoadError(f"a worker ended with status {status} while it was starting")
            line += more
        if (problem := json.loads(line)) is None:
            return None
        return (StoreError if problem["store"] else LoadError)(problem["message"])

    async def _stop(self, process: trio.Process) -> None:
        assert process.stdin is not None
        process.terminate()
        with trio.move_on_after(self._settings.options["grace"] + _EXIT_SECONDS, shield=True):
            await process.wait()
        process.kill()
        with trio.CancelScope(shield=True):
            await process.stdin.aclose()
            await process.wait()


def worker_settings(
    store: Location, functions: str, dependencies: str | None, converter: str | None, given: Options
) -> WorkerSettings:
    """Settings that another process can act on."""
    names = ("targets", "concurrency", "linger", "grace", "retention")
    return WorkerSettings(
        os.fspath(store) if is_url(store) else os.fspath(Path(store).expanduser().absolute()),
        _importable(functions, "functions"),
        None if dependencies is None else _importable(dependencies, "dependencies"),
        None if converter is None else _importable(converter, "converter"),
        {name: getattr(given, name) for name in names},
    )


def _importable(reference: str, what: str) -> str:
    module, attribute = split_reference(reference, what)
    if module == "__main__":
        main = sys.modules[module]
        if main.__spec__ is not None:
            module = main.__spec__.name
        elif hasattr(main, "__file__"):
            module = Path(main.__file__ or "").stem
        else:
            raise LoadError(f"another process can't import {reference}; move it into a module")
    return f"{module}:{attribute}"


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
) -> AsyncIterator[WorkerPool]:
    """Run engines in child processes. The block begins when all work, and drains them as it ends.

    A process that dies is replaced, with a backoff. If this one is killed they follow within
    three seconds. The options are those of `open_engine`, and hold for each process.

    :param functions: ``"package.module:name"`` of a list of functions. Each process imports it.
    :param dependencies: Such a reference to a list, or to a function that gives one. The function
        may be async, or an async context manager.
    :param converter: Such a reference to a converter, or to a function that gives one.
    :raises ImportError: With the traceback, if a reference can't be loaded.
    :raises StoreError: If the store can't be opened.
    """
    if child.starting:
        raise LoadError(
            "the module opens a worker pool as it is imported, and each worker imports it; put "
            "that under `if __name__ == '__main__':`"
        )
    check_count(size, "size")
    options = Options(
        targets=targets, concurrency=concurrency, linger=linger, grace=grace, retention=retention
    )
    pool = WorkerPool(worker_settings(store, functions, dependencies, converter, options))
    send, starts = trio.open_memory_channel[DurableError | None](size)
    failure = None
    async with trio.open_nursery() as nursery:
        for _ in range(size):
            nursery.start_soon(pool._keep, send)
        try:
            for _ in range(size):
                if (problem := await starts.receive()) is not None:
                    raise problem
            yield pool
        except BaseException as error:
            failure = error  # So that it comes out bare, and not in a group.
        nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure
