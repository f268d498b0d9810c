"""Locks on whole files, which the kernel drops when their process dies.

They are taken with ``flock``, which Linux and macOS both have. Unlike a POSIX lock, such a lock
survives when other code in the process opens and closes the file. On macOS the two kinds conflict,
so no file may bear both.
"""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..interface import Unavailable

_LONGEST_PAUSE = 0.05

# A forked child shares each descriptor's lock, and would keep it alive after its parent's death.
_private: set[int] = set()
_forking = threading.RLock()


def open_private(path: Path, flags: int) -> int:
    """Open a descriptor that no child process keeps, so that its locks die with this one."""
    with _forking:
        fd = os.open(path, flags, 0o600)
        _private.add(fd)
    return fd


def close_private(fd: int) -> None:
    """Unlock and close what `open_private` opened."""
    with _forking:
        _private.remove(fd)
        try:
            # A child that is between fork and exec shares the lock, so closing isn't enough.
            fcntl.flock(fd, fcntl.LOCK_UN)
        finally:
            os.close(fd)


def _close_in_child() -> None:
    while _private:
        os.close(_private.pop())
    _forking.release()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_close_in_child
)


def try_flock(fd: int, kind: int = fcntl.LOCK_EX) -> bool:
    """Take a lock if that needs no wait."""
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Poll a condition, and say whether it came true in time."""
    deadline = time.monotonic() + seconds
    pause = 0.001
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)
    return True


def held_up(store: Path, seconds: float, activity: str) -> Unavailable:
    """The error for a lock that another process has kept for too long."""
    return Unavailable(
        f"The store at {store} gave no answer in {seconds:g} s, because another process is "
        f"{activity}. If that process is paused (by Ctrl-Z, a debugger or `docker pause`), resume "
        "or end it; otherwise try again when it has finished."
    )


@contextmanager
def locked(path: Path, seconds: float, refusal: Unavailable) -> Iterator[None]:
    """Hold the lock on a file or directory, or raise ``refusal`` if it isn't free in time."""
    fd = open_private(path, os.O_RDONLY)
    try:
        if not wait_until(lambda: try_flock(fd), seconds):
            raise refusal
        yield
    finally:
        close_private(fd)
