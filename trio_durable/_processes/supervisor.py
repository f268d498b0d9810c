"""Keeping a number of child processes alive.

Both ends of a child's start are here: the supervisor sends orders, and the child reports whether it
could begin.
"""

import contextlib
import json
import logging
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import trio
from trio.lowlevel import enable_ki_protection

from .._backoff import Backoff
from .._errors import DurableError, StoreError
from . import watchdog
from .loading import LoadError, importing, users_traceback
from .stopping import EXIT_SECONDS

logger = logging.getLogger("trio_durable")

_WATCHDOG_RESTART_SECONDS = 0.1
# A worker that lived this long wasn't dying as it started.
_HEALTHY_SECONDS = 10
# A wait is logged each time that it has taken this much longer.
SLOW_SECONDS = 30
START_LIMIT_SECONDS = 600
# A worker that keeps to its own deadline never needs this second. Nor does SIGKILL, unless the
# worker is stuck in the kernel.
_SPARE_SECONDS = 1
_KILL_SECONDS = 5


# The child's end.

# The orders come through stdin, because a command line would show passwords and keys to anyone.
# If there are none, the supervisor died before it could send them.
_BOOTSTRAP = (
    "import json, sys; orders = json.loads(sys.stdin.readline() or sys.exit(1)); "
    f"sys.path[:] = orders['path']; from {__name__} import obey; obey(orders)"
)

# True while this process is a supervised one that has yet to report.
_starting = False


class ParentLink:
    """A child's connection to its supervisor, which is the child's to use after `report_ready`."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)

    def report_ready(self) -> None:
        """Say that the work has begun."""
        self._report(None)

    def report_failure(self, error: Exception) -> None:
        """Say why the work can't begin."""
        text = str(error) if isinstance(error, DurableError) else users_traceback(error)
        self._report({"store": isinstance(error, StoreError), "message": text})

    def _report(self, problem: object) -> None:
        global _starting
        _starting = False
        self.socket.sendall(json.dumps(problem).encode() + b"\n")


def obey(orders: dict[str, Any]) -> None:
    """Call the function that the orders name, with their settings and the `ParentLink`."""
    global _starting
    _starting = True
    parent = ParentLink(int(sys.argv.pop()))
    with parent.socket:
        try:
            pkgutil.resolve_name(orders["entry"])(orders["settings"], parent)
        except Exception as error:
            if not _starting:
                raise
            parent.report_failure(error)
            sys.exit(1)


def refuse_during_import(what: str) -> None:
    """Stop a script with no main guard from starting processes without end."""
    if _starting and importing:
        raise LoadError(
            f"the module opens {what} as it is imported, and each worker imports it; put "
            "that under `if __name__ == '__main__':`"
        )


# The supervisor's end.

#: Talks to a process that has started, over its socket. It returns when it has no more use for it.
Attend: TypeAlias = Callable[[trio.Process, trio.SocketStream], Awaitable[object]]


async def _wait_for_exit(process: trio.Process, _connection: trio.SocketStream) -> None:
    await process.wait()


class Supervisor:
    """Runs ``entry(settings, parent)`` in each of its processes, and replaces those that end.

    :param entry: A function at the top of a module. It calls ``parent.report_ready()``.
    :param settings: Anything that JSON can hold. No other process can see it.
    :param grace: The time that ``entry`` gives to `run_until_signalled`.
    :param on_failed_restart: Told why, each time that a replacement can't start.
    """

    def __init__(
        self,
        entry: Callable[[Any, ParentLink], None],
        settings: object,
        *,
        grace: float,
        attend: Attend = _wait_for_exit,
        on_failed_restart: Callable[[DurableError], None] = lambda problem: None,
    ) -> None:
        self._orders = {"entry": f"{entry.__module__}:{entry.__name__}", "settings": settings}
        self._stop_seconds = grace + EXIT_SECONDS + _SPARE_SECONDS
        self._attend = attend
        self._on_failed_restart = on_failed_restart
        self._directory = os.getcwd()
        self._watchdog = _Watchdog()
        self._last_problem = ""
        #: The processes that have started and not ended.
        self.working: list[trio.Process] = []

    @contextlib.asynccontextmanager
    async def running(self, size: int) -> AsyncIterator[None]:
        """The block begins when all have started, and stops them as it ends.

        They are kept up until then even if the block is cancelled, so that it can use them to
        unwind. An error of the block comes out as itself.
        """
        send, starts = trio.open_memory_channel[DurableError | None](size)
        keeping, watching = trio.CancelScope(shield=True), trio.CancelScope(shield=True)
        stopped = trio.Event()

        @enable_ki_protection
        async def keep_all() -> None:
            with watching, contextlib.ExitStack() as stack:
                stack.callback(stopped.set)
                async with trio.open_nursery() as outer:
                    await outer.start(self._watchdog.run)
                    with keeping:
                        async with trio.open_nursery() as keepers:
                            for _ in range(size):
                                keepers.start_soon(self._keep, send)
                    watching.cancel()

        failure = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_all)
            try:
                for _ in range(size):
                    if (problem := await starts.receive()) is not None:
                        raise problem
                yield
            except BaseException as error:
                failure = error
            keeping.cancel()
            # The nursery would put a second Ctrl-C in a group, or a cancellation in its place.
            with trio.CancelScope(shield=True):
                try:
                    await stopped.wait()
                except KeyboardInterrupt as error:
                    failure = error
            nursery.cancel_scope.shield = failure is not None
        if failure is not None:
            raise failure

    @enable_ki_protection
    async def _keep(self, first_start: trio.MemorySendChannel[DurableError | None]) -> None:
        """Keep one process alive. Only its first start may fail for good."""
        backoff = Backoff()
        started_once = False

        def on_started() -> None:
            nonlocal started_once
            if not started_once:
                first_start.send_nowait(None)
            started_once, self._last_problem = True, ""

        while True:
            began = trio.current_time()
            if (problem := await self._run_one(on_started)) is not None:
                if not started_once:
                    first_start.send_nowait(problem)
                    return
                if str(problem) != self._last_problem:
                    self._last_problem = str(problem)
                    logger.error("a worker won't restart; it will be tried again: %s", problem)
                self._on_failed_restart(problem)
            if trio.current_time() - began > _HEALTHY_SECONDS:
                backoff.reset()
            await trio.sleep(backoff.next())

    async def _run_one(self, on_started: Callable[[], None]) -> DurableError | None:
        """Take one process through its life. Gives the reason if it couldn't start."""
        try:
            process, connection = await self._spawn()
        except OSError as error:
            return LoadError(f"a worker process can't be started: {error}")
        with connection.socket:
            try:
                await self._watchdog.watch(process.pid)
                if (problem := await self._start(process, connection)) is not None:
                    return problem
                self.working.append(process)
                try:
                    on_started()
                    await self._attend(process, connection)
                finally:
                    self.working.remove(process)
            finally:
                with trio.CancelScope(shield=True):
                    await self._stop(process)
                    await self._watchdog.forget(process.pid)
        status = process.returncode
        logger.warning("worker %d ended with status %s; another takes over", process.pid, status)
        return None

    async def _spawn(self) -> tuple[trio.Process, trio.SocketStream]:
        ours, theirs = trio.socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error, trio.CancelScope(shield=True):
            on_error.enter_context(ours)
            # In a session of its own, so that Ctrl-C reaches only the parent.
            process = await trio.lowlevel.open_process(
                [
                    sys.executable,
                    *_interpreter_flags(),
                    "-c",
                    _BOOTSTRAP,
                    str(theirs.fileno()),
                ],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                cwd=self._directory,
                start_new_session=True,
            )
            on_error.pop_all()
        return process, trio.SocketStream(ours)

    async def _start(
        self, process: trio.Process, connection: trio.SocketStream
    ) -> DurableError | None:
        """Send the orders, and wait for the report on them."""
        orders = self._orders | {"path": [os.fspath(entry) for entry in sys.path]}
        report = bytearray()

        async def converse() -> None:
            assert process.stdin is not None
            with contextlib.suppress(trio.BrokenResourceError):
                await process.stdin.send_all(json.dumps(orders).encode() + b"\n")
                await process.stdin.aclose()
                while more := await connection.receive_some():
                    report.extend(more)
                    if report.endswith(b"\n"):
                        return
            await process.wait()

        slow = f"worker {process.pid} is still importing its module or opening what it needs"
        if not await _finishes(converse, START_LIMIT_SECONDS, slow):
            return LoadError(f"a worker had not started after {START_LIMIT_SECONDS} s")
        if not report.endswith(b"\n"):
            status = process.returncode
            return LoadError(f"a worker ended with status {status} while it was starting")
        if (problem := json.loads(report)) is None:
            return None
        return (StoreError if problem["store"] else LoadError)(problem["message"])

    async def _stop(self, process: trio.Process) -> None:
        assert process.stdin is not None
        process.terminate()
        await process.stdin.aclose()
        pid, limit = process.pid, self._stop_seconds
        if not await _finishes(process.wait, limit, f"worker {pid} is still stopping"):
            logger.warning("worker %d has not stopped in %g s; killing it", pid, limit)
        # Even an orderly exit abandons threads, and so the programs that they wait for. Those would
        # run on beside the next attempt's, and no watchdog would end them.
        watchdog.signal_group(pid, signal.SIGKILL)
        if not await _finishes(process.wait, _KILL_SECONDS, f"worker {pid} is still dying"):
            logger.error("worker %d is stuck in the kernel, and is left behind", pid)


def _interpreter_flags() -> list[str]:
    """The options of this interpreter that its children should have too."""
    counts = {
        "O": sys.flags.optimize,
        "b": sys.flags.bytes_warning,
        "v": sys.flags.verbose,
        "B": sys.dont_write_bytecode,
        "I": sys.flags.isolated,
        "E": sys.flags.ignore_environment,
        "s": sys.flags.no_user_site,
        "S": sys.flags.no_site,
        "P": sys.flags.safe_path,
        "u": getattr(sys.__stdout__, "write_through", False),
    }
    return [
        *(f"-{letter * count}" for letter, count in counts.items() if count),
        *(f"-W{option}" for option in sys.warnoptions),
        *(
            f"-X{name}" if value is True else f"-X{name}={value}"
            for name, value in sys._xoptions.items()  # noqa: SLF001
        ),
    ]


async def _finishes(wait: Callable[[], Awaitable[object]], limit: float, slow: str) -> bool:
    """Whether a wait ends within the limit. These are real seconds, also under a mock clock."""
    finished = False

    @enable_ki_protection
    async def keep_time() -> None:
        began = time.monotonic()
        warn_at = SLOW_SECONDS
        while (waited := time.monotonic() - began) < limit:
            if waited >= warn_at:
                logger.warning("%s, after %d s", slow, waited)
                warn_at += SLOW_SECONDS
            await trio.sleep(min(limit, warn_at) - min(waited, warn_at))
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_time)
        await wait()
        finished = True
        nursery.cancel_scope.cancel()
    return finished


class _Watchdog:
    """Keeps the watchdog program running, and tells it which children are alive."""

    def __init__(self) -> None:
        self._pids: set[int] = set()
        self._input: trio.abc.SendStream | None = None
        self._sending = trio.Lock()

    @enable_ki_protection
    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        while True:
            with trio.CancelScope(shield=True):
                process = await trio.lowlevel.open_process(
                    [sys.executable, "-I", "-S", watchdog.__file__, str(os.getpid())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
            assert process.stdin is not None
            try:
                self._input = process.stdin
                await self._send()
                task_status.started()
                task_status = trio.TASK_STATUS_IGNORED
                await process.wait()
            finally:
                self._input = None
                process.kill()
                with trio.CancelScope(shield=True):
                    await process.stdin.aclose()
                    await process.wait()
            await trio.sleep(_WATCHDOG_RESTART_SECONDS)

    async def watch(self, pid: int) -> None:
        self._pids.add(pid)
        await self._send()

    async def forget(self, pid: int) -> None:
        self._pids.discard(pid)
        await self._send()

    async def _send(self) -> None:
        async with self._sending:
            # If the watchdog has died, its replacement is sent the list.
            with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                if self._input is not None:
                    await self._input.send_all(" ".join(map(str, self._pids)).encode() + b"\n")
