"""Keeping a number of child processes alive.

Both ends of a child's start are here: the supervisor sends orders, and the child reports whether it
could begin. The two may then go on talking over the same `Link`.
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
from typing import Any, TypeVar

import attrs
import msgspec
import trio
from trio.lowlevel import enable_ki_protection

from .._backoff import Backoff
from .._errors import DurableError, StoreError
from .loading import LoadError, importing, users_traceback
from .stopping import EXIT_SECONDS

T = TypeVar("T")
logger = logging.getLogger("trio_durable")

# A worker that lived this long wasn't dying as it started.
_HEALTHY_SECONDS = 10
# A wait is logged each time that it has taken this much longer.
SLOW_SECONDS = 30
START_LIMIT_SECONDS = 600
# A worker that keeps to its own deadline never needs this second. Nor does SIGKILL, unless the
# worker is stuck in the kernel.
_SPARE_SECONDS = 1
_KILL_SECONDS = 5
_LENGTH_BYTES = 8

# The orders come through stdin, because a command line would show passwords and keys to anyone.
# If there are none, the supervisor died before it could send them.
_BOOTSTRAP = (
    "import json, sys; orders = json.loads(sys.stdin.readline() or sys.exit(1)); "
    f"sys.path[:] = orders['path']; from {__name__} import obey; obey(orders)"
)

# One runs beside each child, and ends it if the supervisor is killed. A thread of the child's own
# couldn't, because a long call into C can hold the GIL. It outlasts a service manager's signal to
# every process, and it polls because a fork of the supervisor would keep a pipe open.
_WATCHDOG = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
supervisor, child = map(int, sys.argv[1:])
while os.getppid() == supervisor:
    time.sleep(0.2)
try:
    os.kill(child, signal.SIGTERM)
    for _ in range(40):
        time.sleep(0.05)
        os.killpg(child, 0)
finally:
    os.killpg(child, signal.SIGKILL)
"""


def sendable(text: str) -> str:
    """Text for a message, without the lone surrogates that a file's name can bring."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _framed(message: object) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(_LENGTH_BYTES) + data


class Link:
    """One end of the socket between a supervisor and a child, which carries whole messages."""

    def __init__(self, end: socket.socket) -> None:
        self.stream = trio.SocketStream(trio.socket.from_stdlib_socket(end))
        self._buffer = bytearray()

    async def send(self, message: object) -> bool:
        """Send a message, and say whether the other end is still there."""
        try:
            await self.stream.send_all(_framed(message))
        except trio.BrokenResourceError:
            return False
        return True

    async def receive(self, kind: type[T]) -> T | None:
        """The next message, or None once the other end has gone."""
        buffer = self._buffer
        while len(buffer) < (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            try:
                more = await self.stream.receive_some()
            except trio.BrokenResourceError:
                return None
            if not more:
                return None
            buffer += more
        message = msgspec.msgpack.decode(buffer[_LENGTH_BYTES:end], type=kind)
        del buffer[:end]
        return message


class _StartReport(msgspec.Struct):
    problem: str | None = None
    is_the_stores: bool = False


# The child's end.

# Its socket, while this process is a supervised one that has yet to report.
_unreported: list[socket.socket] = []


def obey(orders: dict[str, Any]) -> None:
    """Call the function that the orders name, with their settings."""
    with socket.socket(fileno=int(sys.argv.pop())) as parent:
        parent.set_inheritable(False)
        _unreported.append(parent)
        try:
            pkgutil.resolve_name(orders["entry"])(orders["settings"])
        except Exception as error:
            if not _unreported:
                raise
            text = str(error) if isinstance(error, DurableError) else users_traceback(error)
            parent.sendall(_framed(_StartReport(sendable(text), isinstance(error, StoreError))))
            sys.exit(1)


def report_ready() -> Link:
    """Tell the supervisor that this child's work has begun."""
    (parent := _unreported.pop()).sendall(_framed(_StartReport()))
    return Link(parent)


def refuse_during_import(what: str) -> None:
    """Stop a script with no main guard from starting processes without end."""
    if _unreported and importing:
        raise LoadError(
            f"the module opens {what} as it is imported, and each worker imports it; put "
            "that under `if __name__ == '__main__':`"
        )


# The supervisor's end.


@attrs.define
class Supervisor:
    """Runs ``entry(settings)`` in each of its processes, and replaces those that end."""

    # A function at the top of a module. It calls `report_ready`.
    entry: Callable[[Any], None]
    # Anything that JSON can hold. No other process can see it.
    settings: object = attrs.field(repr=False)
    # The time that `entry` gives to `run_until_signalled`.
    grace: float
    # Talks to a process that has started, and returns when it has no more use for it.
    attend: Callable[[trio.Process, Link], Awaitable[object]] = lambda process, _: process.wait()
    on_failed_restart: Callable[[DurableError], None] = lambda problem: None
    # The processes that have started and not ended.
    working: list[trio.Process] = attrs.Factory(list)
    _directory: str = attrs.Factory(os.getcwd)
    _last_problem: str = ""

    @contextlib.asynccontextmanager
    async def running(self, size: int) -> AsyncIterator[None]:
        """The block begins when all have started, and stops them as it ends.

        They are kept up until then even if the block is cancelled, so that it can use them to
        unwind. An error of the block comes out as itself.
        """
        send, starts = trio.open_memory_channel[DurableError | None](size)
        keeping, stopped = trio.CancelScope(shield=True), trio.Event()

        @enable_ki_protection
        async def keep_all() -> None:
            with keeping, contextlib.ExitStack() as stack:
                stack.callback(stopped.set)
                async with trio.open_nursery() as keepers:
                    for _ in range(size):
                        keepers.start_soon(self._keep, keepers, send)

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
    async def _keep(
        self, nursery: trio.Nursery, first_start: trio.MemorySendChannel[DurableError | None]
    ) -> None:
        """Keep one process alive. Only its first start may fail for good."""
        backoff, started_once = Backoff(), False
        while True:
            began = trio.current_time()
            try:
                async with self._process(nursery) as (process, link):
                    if not started_once:
                        first_start.send_nowait(None)
                    started_once, self._last_problem = True, ""
                    await self.attend(process, link)
                pid, status = process.pid, process.returncode
                logger.warning("worker %d ended with status %s; another takes over", pid, status)
            except (LoadError, StoreError) as problem:
                if not started_once:
                    return first_start.send_nowait(problem)
                if str(problem) != self._last_problem:
                    self._last_problem = str(problem)
                    logger.error("a worker won't restart; it will be tried again: %s", problem)
                self.on_failed_restart(problem)
            if trio.current_time() - began > _HEALTHY_SECONDS:
                backoff.reset()
            await trio.sleep(backoff.next())

    @contextlib.asynccontextmanager
    async def _process(self, nursery: trio.Nursery) -> AsyncIterator[tuple[trio.Process, Link]]:
        """One process and its watchdog, from a successful start until both have ended."""
        async with contextlib.AsyncExitStack() as stack:
            # It ends last, so that the watchdog is there for as long as the process is stopping.
            stack.callback((watching := trio.CancelScope(shield=True)).cancel)
            try:
                ours, theirs = socket.socketpair()
                link = Link(ours)
                stack.enter_context(link.stream.socket)
                with theirs:
                    command = [*_interpreter_flags(), "-c", _BOOTSTRAP, str(theirs.fileno())]
                    process = await _open_python(
                        command, pass_fds=[theirs.fileno()], cwd=self._directory
                    )
                stack.push_async_callback(_stop, process, self.grace + EXIT_SECONDS)
                watchdog = await _open_watchdog(process)
                nursery.start_soon(_keep_watch, process, watchdog, watching)
            except OSError as error:
                raise LoadError(f"a worker process can't be started: {error}") from None
            await self._start(process, link)
            self.working.append(process)
            stack.callback(self.working.remove, process)
            yield process, link

    async def _start(self, process: trio.Process, link: Link) -> None:
        """Send the orders, and wait for the report on them."""
        entry, report = f"{self.entry.__module__}:{self.entry.__name__}", None
        orders = {"entry": entry, "settings": self.settings, "path": [*map(os.fspath, sys.path)]}

        async def converse() -> None:
            nonlocal report
            assert process.stdin is not None
            with contextlib.suppress(trio.BrokenResourceError):
                await process.stdin.send_all(json.dumps(orders).encode() + b"\n")
            await process.stdin.aclose()
            if (report := await link.receive(_StartReport)) is None:
                await process.wait()

        slow = f"worker {process.pid} is still importing its module or opening what it needs"
        if not await _finishes(converse, START_LIMIT_SECONDS, slow):
            raise LoadError(f"a worker had not started after {START_LIMIT_SECONDS} s")
        if report is None:
            status = process.returncode
            raise LoadError(f"a worker ended with status {status} while it was starting")
        if report.problem is not None:
            raise (StoreError if report.is_the_stores else LoadError)(report.problem)


async def _open_python(arguments: list[str], **options: Any) -> trio.Process:
    # In a session of its own, so that Ctrl-C reaches only the parent.
    with trio.CancelScope(shield=True):
        process = await trio.lowlevel.open_process(
            [sys.executable, *arguments], stdin=subprocess.PIPE, start_new_session=True, **options
        )
    return process


async def _open_watchdog(process: trio.Process) -> trio.Process:
    command = ["-I", "-S", "-c", _WATCHDOG, str(os.getpid()), str(process.pid)]
    return await _open_python(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


@enable_ki_protection
async def _keep_watch(
    process: trio.Process, watchdog: trio.Process, scope: trio.CancelScope
) -> None:
    """Replace a process's watchdog whenever that dies, until the scope is cancelled."""
    with scope:
        while True:
            try:
                await watchdog.wait()
            finally:
                await _kill(watchdog)
            while watchdog.returncode is not None:
                await trio.sleep(0.1)
                with contextlib.suppress(OSError):
                    watchdog = await _open_watchdog(process)


async def _stop(process: trio.Process, seconds: float) -> None:
    pid, limit = process.pid, seconds + _SPARE_SECONDS
    process.terminate()
    with trio.CancelScope(shield=True):
        if not await _finishes(process.wait, limit, f"worker {pid} is still stopping"):
            logger.warning("worker %d has not stopped in %g s; killing it", pid, limit)
    # Even an orderly exit abandons threads, and so the programs that they wait for. Those would
    # run on beside the next attempt's, and no watchdog would end them.
    await _kill(process)


async def _kill(process: trio.Process) -> None:
    """End a process and the rest of its group."""
    assert process.stdin is not None
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with trio.CancelScope(shield=True):
        await process.stdin.aclose()
        if not await _finishes(process.wait, _KILL_SECONDS, f"process {process.pid} is dying"):
            logger.error("process %d is stuck in the kernel, and is left behind", process.pid)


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
