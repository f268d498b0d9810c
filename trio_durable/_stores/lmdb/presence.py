"""Which processes and workers are alive, told by locks that the kernel drops at a death.

A live worker must never be taken for dead, so a name has two locks, and lives with either:
``flock`` on an empty file of its own, which is lost if the file is deleted, and a POSIX lock on a
byte of the lock file, which is lost if the process closes that file. `repair` restores both.
"""

import fcntl
import os
import threading
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from .files import DATA
from .lock_file import PID_BYTES, LockFile
from .locks import close_private, open_private, try_flock, wait_until

FOLDER = "presence"

# Groups of names. A process is named by its id.
PROCESSES = "process"
WORKERS = "worker"

_HOLD_SECONDS = 5


class Presence:
    """The names that this process holds, and a view of those that others hold."""

    def __init__(self, store: Path, data_fd: int, lock_file: LockFile) -> None:
        self._store = store
        self._folder = store / FOLDER
        self._data_fd = data_fd
        self._lock_file = lock_file
        # The descriptor of each file that this process holds, by the file's name.
        self._held: dict[str, int] = {}
        self._changing = threading.Lock()

    def is_in_place(self) -> bool:
        """Whether the path still leads to this store. A deleted one must leave no litter there."""
        return _leads_to(self._store / DATA, self._data_fd)

    def hold(self, group: str, name: str) -> None:
        """Keep a name alive in a group."""
        entry = f"{group}.{name}"
        with self._changing:
            # Another process may be removing the new file, having taken it for a dead one.
            if not wait_until(lambda: self._make(entry), _HOLD_SECONDS):
                raise OSError(f"another process keeps {self._folder / entry} locked")
            with suppress(BlockingIOError, PermissionError):
                self._lock_file.lock(_byte(entry))

    def release(self, group: str, name: str) -> None:
        """Let a name of this process die."""
        self._release(f"{group}.{name}")

    def is_held(self, group: str, name: str) -> bool:
        """Whether a live process, this one included, holds a name."""
        if not (name.isascii() and name.isalnum()):
            return False
        entry = f"{group}.{name}"
        # Asking about a byte unlocks it, so it must not become this process's meanwhile.
        with self._changing:
            if entry in self._held:
                return True
            return self._probe(entry) or self._lock_file.is_locked(_byte(entry))

    def others(self, group: str) -> set[str]:
        """The names that other processes hold in a group. The files of dead ones are removed."""
        try:
            entries = set(os.listdir(self._folder)).difference(self._held.copy())
        except FileNotFoundError:
            return set()
        names = (entry.partition(".")[2] for entry in entries if entry.startswith(f"{group}."))
        return {name for name in names if self.is_held(group, name)}

    def repair(self) -> None:
        """Take again whatever locks this process has lost, LMDB's included."""
        with self._changing:
            if not self._held:
                return
            with suppress(OSError):
                self._lock_file.retake()
            for entry, fd in list(self._held.items()):
                with suppress(OSError):
                    self._lock_file.lock(_byte(entry))
                with suppress(OSError):
                    is_lost = not _leads_to(self._folder / entry, fd)
                    if is_lost and self.is_in_place() and self._make(entry):
                        close_private(fd)

    def close(self) -> None:
        """Let all of this process's names die."""
        for entry in list(self._held):
            self._release(entry)

    def _make(self, entry: str) -> bool:
        """Try to create and lock a name's file."""
        path = self._folder / entry
        with suppress(FileExistsError):
            self._folder.mkdir(mode=0o700)
            _copy_access(self._store.stat(), self._folder)
        fd = open_private(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW)
        if not (try_flock(fd) and _leads_to(path, fd)):
            close_private(fd)
            return False
        self._held[entry] = fd
        _copy_access(os.fstat(self._data_fd), fd)
        return True

    def _probe(self, entry: str) -> bool:
        """Whether a name's file is locked. If not, it is removed."""
        path = self._folder / entry
        try:
            fd = open_private(path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return False
        try:
            if not try_flock(fd, fcntl.LOCK_SH):
                return True
            with suppress(OSError):
                if _leads_to(path, fd):
                    path.unlink()
            return False
        finally:
            close_private(fd)

    def _release(self, entry: str) -> None:
        with self._changing:
            if (fd := self._held.pop(entry, None)) is None:
                return
            with suppress(OSError):
                self._lock_file.unlock(_byte(entry))
                if _leads_to(self._folder / entry, fd):
                    (self._folder / entry).unlink()
            close_private(fd)


def _byte(entry: str) -> int:
    return PID_BYTES + (int.from_bytes(blake2b(entry.encode(), digest_size=8).digest()) >> 2)


def _leads_to(path: Path, fd: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(fd))
    except FileNotFoundError:
        return False


def _copy_access(model: os.stat_result, target: Path | int) -> None:
    """Make a new file the store owner's, or a command run as root would lock the owner out."""
    with suppress(OSError):
        os.chmod(target, model.st_mode & 0o777)
        os.chown(target, model.st_uid, model.st_gid)
