"""The locks by which processes share a store. The kernel drops each when its process dies.

Whole files are locked with ``flock``, which Linux and macOS both have. Unlike a POSIX lock, such a
lock survives when other code in the process opens and closes the file. On macOS the two kinds
conflict, so no file may bear both.
"""

import ctypes
import fcntl
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..._backoff import Backoff
from ..interface import Unavailable
from .faults import last_commit

READER_SLOTS = 4096
FREE_BYTES = 2**32
"""The bytes of the lock file from here on are for `Presence`."""

# Each process that has the store open locks this byte of the lock file, plus its id.
_USER_BYTES = 2**31
_LOCK_FILE_BYTES = (READER_SLOTS + 2) * 64
_LINUX_FLOCK = struct.Struct("hhqqi4x")

# The head of LMDB 0.9's lock file in a build with semaphores: the name of the readers' semaphore,
# the number of the last commit, and the name of the writers'.
_HEAD = struct.Struct("=8x 32s Q 16x 32s")
_COMMIT = struct.Struct("=Q")
_COMMIT_OFFSET = 40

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
    deadline, backoff = time.monotonic() + seconds, Backoff(0.001, 0.05)
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(backoff.next())
    return True


def held_up(store: Path, seconds: float, activity: str) -> Unavailable:
    """The error for a lock that another process has kept for too long."""
    return Unavailable(
        f"The store at {store} gave no answer in {seconds:g} s, because another process is "
        f"{activity}. If that process is paused (by Ctrl-Z, a debugger or `docker pause`), resume "
        "or end it; otherwise try again when it has finished."
    )


@contextmanager
def locked(store: Path, seconds: float, activity: str, file: str = "") -> Iterator[None]:
    """Hold the lock on a directory, or on a file in it. If another keeps it, raise `held_up`."""
    fd = open_private(store / file, os.O_RDONLY)
    try:
        if not wait_until(lambda: try_flock(fd), seconds):
            raise held_up(store, seconds, activity)
        yield
    finally:
        close_private(fd)


class WriteLock:
    """The lock that a process holds around each write: ``flock`` on the store's directory.

    LMDB has a write lock too, but a wait for it can't be ended, so one paused process would hold
    up all others for ever. Taken inside this one, LMDB's lock is always free. One thread at a time
    may acquire and release it, and any thread may interrupt that.

    A wait in ``flock`` has no timeout either, and polling would lose every race against a busy
    writer. So a thread of the lock's own waits in the kernel, and the writer waits for that thread.
    """

    def __init__(self, directory: Path) -> None:
        self._fd = open_private(directory, os.O_RDONLY)
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        # The thread is in `flock`, or about to be. No other may touch the descriptor meanwhile.
        self._requested = False
        # A writer still waits. If it has given up, the thread lets go as soon as it has the lock.
        self._wanted = False
        self._outcome: bool | OSError = False
        self._interrupted = False
        self._closed = False

    def acquire(self, seconds: float) -> bool:
        """Take the lock, unless the time runs out or `interrupt` has been called."""
        with self._changed:
            if not self._requested and try_flock(self._fd):
                return True
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="trio-durable lock", daemon=True)
                thread.start()
                self._thread = thread
            self._requested = self._wanted = True
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: not self._requested or self._interrupted, seconds)
            except BaseException:
                if self._outcome is True:
                    self.release()
                raise
            finally:
                outcome, self._outcome, self._wanted = self._outcome, False, False
        if isinstance(outcome, OSError):
            raise outcome
        return outcome

    def release(self) -> None:
        """Let the next writer in."""
        fcntl.flock(self._fd, fcntl.LOCK_UN)

    def interrupt(self) -> None:
        """End the wait in `acquire`, and every later one."""
        with self._changed:
            self._interrupted = True
            self._changed.notify_all()

    def close(self) -> None:
        """Free the descriptor. A thread that waits in the kernel does so when it wakes."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            is_waiting = self._requested
        if self._thread is None:
            close_private(self._fd)
        elif not is_waiting:
            self._thread.join()

    def _serve(self) -> None:
        while self._await_request():
            outcome: bool | OSError = True
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX)
            except OSError as error:
                outcome = error
            with self._changed:
                self._requested = False
                if self._wanted:
                    self._outcome = outcome
                    self._changed.notify_all()
                elif outcome is True:
                    self.release()
        close_private(self._fd)

    def _await_request(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._requested or self._closed)
            return not self._closed


def is_range_locked(fd: int, start: int, length: int = 1, *, shared: bool = False) -> bool:
    """Whether another process has an exclusive lock, or with ``shared`` any, on some of the bytes.

    Asking drops this process's own locks on them.
    """
    try:
        fcntl.lockf(fd, (fcntl.LOCK_EX if shared else fcntl.LOCK_SH) | fcntl.LOCK_NB, length, start)
    except (BlockingIOError, PermissionError):
        return True
    fcntl.lockf(fd, fcntl.LOCK_UN, length, start)
    return False


class LockFile:
    """A descriptor of LMDB's lock file. It must stay open for as long as LMDB's own.

    Each of LMDB's users has POSIX locks on byte 0, and on the byte whose number is its process id.
    Whoever finds byte 0 free starts the file afresh, and whoever finds a reader's byte free reuses
    the pages that it reads. Yet a process loses those locks when any of its code closes any
    descriptor of the file, as copying the directory does. So each process takes them again and
    again, and others act only while they are in place. On Linux they are also pinned.
    """

    def __init__(self, path: Path, *, create: bool) -> None:
        self.fd = open_private(path, os.O_RDWR | (os.O_CREAT if create else 0))

    def fill(self) -> None:
        """Write the whole file. LMDB would leave a hole, which on a full disk is a SIGBUS."""
        while (size := os.fstat(self.fd).st_size) < _LOCK_FILE_BYTES:
            os.pwrite(self.fd, bytes(_LOCK_FILE_BYTES - size), size)

    def has_users(self) -> bool:
        """Whether another process has its locks in place. Only ask before opening LMDB."""
        return is_range_locked(self.fd, _USER_BYTES, _USER_BYTES)

    def has_user_in_other_namespace(self) -> bool:
        """Whether the file's users are in another PID namespace than this process.

        All of them are in one, so one tells. It has locked the byte of the id that it knows itself
        by, and the kernel names the holder by the id that it has here, or by 0 if it has none.
        """
        if sys.platform != "linux":
            return False
        question = _LINUX_FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, _USER_BYTES, _USER_BYTES, 0)
        kind, _, byte, _, pid = _LINUX_FLOCK.unpack(fcntl.fcntl(self.fd, fcntl.F_GETLK, question))
        return bool(kind != fcntl.F_UNLCK and pid != byte - _USER_BYTES)

    def retake(self) -> None:
        """Take the locks that LMDB took on opening, in case they have been dropped."""
        for byte in (0, os.getpid()):
            fcntl.lockf(self.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, byte)
        # Last, since an opener takes it to mean that the others are in place.
        self.lock(_USER_BYTES + os.getpid())

    def pin(self) -> None:
        """Double LMDB's locks with ones that belong to this descriptor, which no close drops.

        Call it after LMDB's first read, which wants the byte of the process id to itself.
        """
        self.retake()
        for byte in (0, os.getpid()):
            self._set_pin(fcntl.F_RDLCK, byte, 1)

    def _set_pin(self, kind: int, start: int, length: int) -> None:
        if sys.platform == "linux":
            # Some sandboxes lack these locks, which leaves them as well off as macOS.
            with suppress(OSError):
                request = _LINUX_FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
                fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, request)

    def lock(self, byte: int) -> None:
        """Lock a byte exclusively, without waiting."""
        fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)

    def unlock(self, byte: int) -> None:
        """Undo `lock`."""
        fcntl.lockf(self.fd, fcntl.LOCK_UN, 1, byte)

    def is_locked(self, byte: int) -> bool:
        """Whether another process has locked a byte that isn't this one's."""
        return is_range_locked(self.fd, byte, shared=True)

    def close(self) -> None:
        """Close the descriptor, which drops all of this process's locks on the file."""
        # A child that is between fork and exec shares the pins, so closing isn't enough.
        self._set_pin(fcntl.F_UNLCK, 0, _USER_BYTES)
        fd, self.fd = self.fd, -1
        close_private(fd)


class WriteSemaphore:
    """LMDB's write lock on macOS. Use it only while holding the `WriteLock`.

    On Linux that lock is a robust mutex, which LMDB recovers itself. On macOS it is a named
    semaphore, which stays taken after a kill for as long as any process has the store open.
    """

    @classmethod
    def find(cls, lock_fd: int, data_fd: int) -> "WriteSemaphore | None":
        """The semaphore that an open store's lock file names, if this build of LMDB has any."""
        readers, _, writers = _HEAD.unpack(os.pread(lock_fd, _HEAD.size, 0))
        if not (readers.startswith(b"/MDBr") and writers.startswith(b"/MDBw")):
            return None
        return cls(writers.partition(b"\0")[0], lock_fd, data_fd)

    def __init__(self, name: bytes, lock_fd: int, data_fd: int) -> None:
        self._lock_fd = lock_fd
        self._data_fd = data_fd
        # None of the calls blocks, so they keep the GIL.
        self._libc = ctypes.PyDLL(None, use_errno=True)
        self._libc.sem_open.restype = ctypes.c_ssize_t
        address = self._libc.sem_open(name, 0)
        # Failure is 0 in some C libraries, and -1 in others.
        if address in (0, -1):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name.decode())
        self._semaphore = ctypes.c_void_p(address)

    def recover(self) -> None:
        """Make sure that it is free. Whoever has it without the `WriteLock` is dead."""
        if self._libc.sem_trywait(self._semaphore):
            # The holder may have finished a commit without saying so in the lock file. The next
            # write would then reuse pages that the commit on disk refers to.
            os.pwrite(self._lock_fd, _COMMIT.pack(last_commit(self._data_fd)), _COMMIT_OFFSET)
        self._libc.sem_post(self._semaphore)

    def close(self) -> None:
        """Let go of the name."""
        self._libc.sem_close(self._semaphore)
