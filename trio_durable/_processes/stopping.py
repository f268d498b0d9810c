"""How a process that exists only to work is stopped: by a signal, and within a known time."""

import contextlib
import logging
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeAlias

import attrs
import trio

logger = logging.getLogger("trio_durable")

#: After its grace, a process has this long to write, close its dependencies and exit.
EXIT_SECONDS = 5
# Once the work is over, threads that Python would wait for have this long.
_THREAD_SECONDS = 2

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_Handlers: TypeAlias = dict[signal.Signals, Any]


@attrs.define
class Stop:
    """A request to stop."""

    # The signal handler itself sets this, so it is true before any task can see something else
    # that the same signal caused, such as the death of a program in our process group.
    requested: bool = False
    # For the work to enter, around whatever the request is to cancel.
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    # Set by the work once it runs the user's code, which may leave threads behind.
    work_began: bool = False

    async def wait(self) -> None:
        """Wait for the request, in `scope`."""
        with self.scope:
            await trio.sleep_forever()


def run_until_signalled(work: Callable[[Stop], Awaitable[object]], grace: float) -> None:
    """Run ``work(stop)`` under trio, as the last thing that this process does.

    SIGTERM or SIGINT requests the stop, and the process then ends within ``grace`` and
    `EXIT_SECONDS` whatever its tasks and threads do. A second Ctrl-C ends it at once. Only a
    failure before `Stop.work_began` leaves the process as it was found.
    """
    stop = Stop()
    # None for a signal, or the exit status. A signal handler may safely put to this queue.
    news: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    threading.Thread(target=_exit_in_time, args=(news, grace), daemon=True).start()
    handlers: _Handlers = {it: signal.getsignal(it) or signal.SIG_DFL for it in _SIGNALS}
    _restore_signals_in_forks(handlers)

    async def main() -> None:
        token = trio.lowlevel.current_trio_token()

        # Trio's signal receiver would hear nothing while a task blocks the event loop.
        def on_signal(number: int, _frame: object) -> None:
            if stop.requested and number == signal.SIGINT:
                os._exit(130)
            stop.requested = True
            news.put(None)
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(stop.scope.cancel)

        for number in _SIGNALS:
            signal.signal(number, on_signal)
        try:
            await work(stop)
        finally:
            # Trio closes its socket before it unsets this, and a signal in between prints an error.
            signal.set_wakeup_fd(-1)

    status = 1
    try:
        trio.run(main)
        status = 0
    finally:
        if stop.requested or stop.work_began:
            news.put(status)
        else:
            _restore(handlers)


def _restore(handlers: _Handlers) -> None:
    while handlers:  # Emptied, so that a later fork keeps whatever is installed by then.
        signal.signal(*handlers.popitem())


def _restore_signals_in_forks(handlers: _Handlers) -> None:
    """Give a forked child the handlers from before ours were installed.

    With ours it would ignore `terminate()`, and wake this process through trio's wakeup socket.
    """
    forking = threading.local()

    # The signals are held back over the fork, or one sent straight after it would be lost.
    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        if handlers:
            signal.set_wakeup_fd(-1)
        _restore(handlers)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def _exit_in_time(news: queue.SimpleQueue[int | None], grace: float) -> None:
    """End the process if stopping takes too long."""
    status = news.get()
    allowed = EXIT_SECONDS + (grace if status is None else 0)
    deadline = time.monotonic() + allowed

    def left(most: float) -> float:
        return min(max(deadline - time.monotonic(), 0), most)

    while status is None:
        try:
            status = news.get(timeout=left(threading.TIMEOUT_MAX / 2))
        except queue.Empty:
            logger.error("still busy %g s after the signal to stop; exiting", allowed)
            exit_now(1)
    time.sleep(left(_THREAD_SECONDS))
    # The main thread counts as alive while Python waits for an executor's threads.
    if any(thread.is_alive() and not thread.daemon for thread in threading.enumerate()):
        logger.warning("exiting without waiting for threads that are still busy")
    else:
        time.sleep(left(EXIT_SECONDS))
        logger.warning("exiting without waiting for exit handlers or child processes")
    exit_now(status)


def exit_now(status: int) -> NoReturn:
    """End this process and its `multiprocessing` children, which would wait for it for ever."""
    try:
        for child in multiprocessing.active_children():
            child.kill()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
