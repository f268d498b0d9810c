"""What lies behind a shared arena: a mapped file of its bytes, and a file that holds its top.

Both are in a private directory under the system's temporary one, which goes when the process
that made it ends, however it ends. Those who have the files open then keep their contents.
"""

import contextlib
import fcntl
import mmap
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from typing import Self

from .._backoff import Backoff

#: How long to wait for a process that holds the lock, which it needs for microseconds.
LOCK_SECONDS = 10

_DIRECTORY_PREFIX = "trio-durable-arenas-"
_NAME = re.compile(rf"/(.*/)?{_DIRECTORY_PREFIX}\w+/[0-9a-f]{{16}}", re.DOTALL)

# It waits for the end of its input, which comes when the process that started it has gone. It
# forks so as to be nobody's child to wait for, and outlasts a service manager's SIGTERM.
_CLEANER = """
import os, shutil, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    sys.stdin.read()
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


class _ProcessState:
    def __init__(self) -> None:
        # A record lock belongs to a whole process, so this keeps its threads apart. It is
        # reentrant because the garbage collector may close a file while it is held.
        self.mutex = threading.RLock()
        self.directory: str | None = None
        self.cleaner_pipes: list[int] = []


_process = _ProcessState()


def _start_afresh_in_fork() -> None:
    global _process
    for pipe in _process.cleaner_pipes:
        os.close(pipe)
    _process = _ProcessState()


os.register_at_fork(after_in_child=_start_afresh_in_fork)


def _own_directory() -> str:
    with _process.mutex:
        # The system may sweep up a temporary directory that has long been idle.
        if _process.directory is None or not os.path.isdir(_process.directory):
            directory = os.path.abspath(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX))
            read, write = os.pipe()
            _process.cleaner_pipes.append(write)
            with open(read, "rb") as pipe:
                subprocess.run(
                    [sys.executable, "-I", "-S", "-c", _CLEANER, directory],
                    stdin=pipe,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                    check=True,
                    timeout=60,
                )
            _process.directory = directory
        return _process.directory


class Top:
    """The number of bytes in use. Read and write it only inside a ``with`` block, which locks it.

    The kernel drops a record lock when its holder dies, and forks don't inherit one. The number
    changes in a single write. So a process that is killed at any point leaves the rest in order.

    Closing *any* descriptor of a file drops the process's lock on it. That is why the number has
    a file apart from the mapped one, and why a process has one `Top` for each file.
    """

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDWR)
        weakref.finalize(self, _close_unlocked, self._fd)

    def __enter__(self) -> Self:
        _process.mutex.acquire()
        try:
            self._lock()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)
        finally:
            _process.mutex.release()

    def _lock(self) -> None:
        deadline, backoff = time.monotonic() + LOCK_SECONDS, Backoff(1e-5, 0.002)
        while True:
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"another process has had this arena locked for {LOCK_SECONDS} s, so it "
                        "must be stopped or in a debugger: resume it or end it"
                    ) from None
                time.sleep(backoff.next())
            else:
                return

    def read(self) -> int:
        return int.from_bytes(os.pread(self._fd, 8, 0))

    def write(self, top: int) -> None:
        os.pwrite(self._fd, top.to_bytes(8), 0)


def _close_unlocked(fd: int) -> None:
    with _process.mutex:
        os.close(fd)


_tops: weakref.WeakValueDictionary[str, Top] = weakref.WeakValueDictionary()


class Segment:
    """One holder's share of the two files. The creator's removes their names as it closes."""

    def __init__(self, name: str, *, creator: bool) -> None:
        self.name = name
        with _process.mutex:
            self.top = _tops.get(name) or _tops.setdefault(name, Top(f"{name}.top"))
        self._remove = weakref.finalize(self, _remove, name, os.getpid()) if creator else None

    @classmethod
    def create(cls, size: int) -> tuple[mmap.mmap, Self]:
        name = os.path.join(_own_directory(), secrets.token_hex(8))
        with open(name, "x+b") as file, open(f"{name}.top", "xb"):
            segment = cls(name, creator=True)
            file.truncate(size)
            return mmap.mmap(file.fileno(), size), segment

    @classmethod
    def attach(cls, name: str) -> tuple[mmap.mmap, Self]:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(f"expected the .name of an Arena(size, shared=True), got {name!r}")
        try:
            with open(name, "r+b") as file:
                return mmap.mmap(file.fileno(), 0), cls(name, creator=False)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{name} is gone: its creator must keep it open while others attach"
            ) from None

    def close(self) -> None:
        if self._remove is not None:
            self._remove()


def _remove(name: str, creator: int) -> None:
    if os.getpid() == creator:  # A fork has a copy of the creator's object, and is only a holder.
        for path in (name, f"{name}.top"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
