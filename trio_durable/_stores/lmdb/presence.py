"""Who has the store open, works on it and listens to it, told by locks on bytes of its data file.

The kernel drops a lock when its process dies. The locks are on the one file that can't go missing
without the store, so there is nothing to lose, remake or clean up. They are Linux's "open file
description" locks, which unlike POSIX ones survive when other code opens and closes the file.
"""

import fcntl
import os
import struct
import threading
from hashlib import blake2b
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")

_SPAN = 2**61
USERS = 0
WORKERS = _SPAN
LISTENERS = 2 * _SPAN

_private: set[int] = set()
_forking = threading.RLock()


def open_private(path: Path, flags: int) -> int:
    """Open a descriptor that no child process keeps, so that its locks die with this one."""
    with _forking:
        fd = os.open(path, flags)
        _private.add(fd)
    return fd


def close_private(fd: int) -> None:
    """Close what `open_private` opened."""
    with _forking:
        _private.remove(fd)
        os.close(fd)


def _close_in_child() -> None:
    while _private:
        os.close(_private.pop())
    _forking.release()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_close_in_child
)


def _byte(group: int, name: str) -> int:
    # Even, because the kernel would merge the locks on two neighbouring bytes.
    return group + (int.from_bytes(blake2b(name.encode(), digest_size=8).digest()) >> 4) * 2


class Presence:
    """The names that this process holds, and a view of those that others hold."""

    def __init__(self, data_file: Path) -> None:
        self.fd = open_private(data_file, os.O_RDWR)
        # A descriptor's own locks are invisible through it.
        self._held: set[int] = set()

    def is_on(self, data_file: Path) -> bool:
        """Whether a path still leads to the file that bears these locks."""
        return os.path.samestat(os.stat(data_file), os.fstat(self.fd))

    def hold(self, group: int) -> str:
        """Make a name, and keep it alive in a group."""
        name = os.urandom(8).hex()
        self._ask(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, _byte(group, name), 1)
        self._held.add(_byte(group, name))
        return name

    def release(self, group: int, name: str) -> None:
        """Let a name of this process die."""
        self._held.discard(_byte(group, name))
        self._ask(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, _byte(group, name), 1)

    def is_held(self, group: int, name: str) -> bool:
        """Whether a live process, this one included, holds a name."""
        byte = _byte(group, name)
        return byte in self._held or self._find(byte, byte + 1) is not None

    def held_elsewhere(self, group: int) -> bool:
        """Whether another process holds any name in a group."""
        return self._find(group, group + _SPAN) is not None

    def others(self, group: int) -> set[int]:
        """A number for each name that other processes hold in a group."""
        found = set()
        gaps = [(group, group + _SPAN)]
        while gaps:
            start, end = gaps.pop()
            if start < end and (lock := self._find(start, end)):
                found.add(lock[0])
                gaps += [(start, lock[0]), (lock[1], end)]
        return found

    def close(self) -> None:
        """Let all of this process's names die."""
        # A child that is between fork and exec shares the locks, so closing isn't enough.
        self._ask(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
        fd, self.fd = self.fd, -1
        close_private(fd)

    def _find(self, start: int, end: int) -> tuple[int, int] | None:
        answer = self._ask(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, end - start)
        kind, _, at, length, _ = _FLOCK.unpack(answer)
        return None if kind == fcntl.F_UNLCK else (at, at + length if length else end)

    def _ask(self, command: int, kind: int, start: int, length: int) -> bytes:
        return fcntl.fcntl(self.fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
