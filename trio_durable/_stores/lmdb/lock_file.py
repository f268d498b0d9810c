"""The POSIX locks on LMDB's lock file.

Each of LMDB's users holds a shared lock on byte 0, and an exclusive one on the byte whose number is
its process id. Whoever finds byte 0 free starts the file afresh, and whoever finds a reader's byte
free reuses the pages that it reads. Yet a process loses all these locks when any of its code closes
any descriptor of the file, as copying the directory does. So each process takes its locks again
and again, and others act only while those locks are in place.
"""

import fcntl
import os
import struct
import sys
from pathlib import Path

from .locks import close_private, open_private

READER_SLOTS = 4096
PID_BYTES = 2**32
"""Bytes from here on mean nothing to LMDB."""

_FILE_BYTES = (READER_SLOTS + 2) * 64
_LINUX_FLOCK = struct.Struct("hhqqi4x")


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
    """A descriptor of the lock file. It must stay open for as long as LMDB's own."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.fd = open_private(path, os.O_RDWR | (os.O_CREAT if create else 0))

    def fill(self) -> None:
        """Write the whole file. LMDB would leave a hole, which on a full disk is a SIGBUS."""
        while (size := os.fstat(self.fd).st_size) < _FILE_BYTES:
            os.pwrite(self.fd, bytes(_FILE_BYTES - size), size)

    def has_users(self) -> bool:
        """Whether another process holds LMDB's lock. Only ask before opening LMDB."""
        return is_range_locked(self.fd, 0, shared=True)

    def has_user_in_other_namespace(self) -> bool:
        """Whether the file's users are in another PID namespace than this process.

        All of them are in one, so one tells. It has locked the byte of the id that it knows itself
        by, and the kernel names the holder by the id that it has here, or by 0 if it has none.
        """
        if sys.platform != "linux":
            return False
        question = _LINUX_FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 1, PID_BYTES - 1, 0)
        kind, _, byte, _, pid = _LINUX_FLOCK.unpack(fcntl.fcntl(self.fd, fcntl.F_GETLK, question))
        return bool(kind != fcntl.F_UNLCK and pid != byte)

    def retake(self) -> None:
        """Take the locks that LMDB took on opening, in case they have been dropped."""
        # Byte 0 last, since an opener takes it to mean that both are in place.
        self.lock(os.getpid())
        fcntl.lockf(self.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 0)

    def lock(self, byte: int) -> None:
        """Lock a byte exclusively, without waiting."""
        fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)

    def unlock(self, byte: int) -> None:
        """Undo `lock`."""
        fcntl.lockf(self.fd, fcntl.LOCK_UN, 1, byte)

    def is_locked(self, byte: int) -> bool:
        """Whether another process has locked a byte that isn't this one's."""
        return is_range_locked(self.fd, byte)

    def close(self) -> None:
        """Close the descriptor, which drops all of this process's locks on the file."""
        fd, self.fd = self.fd, -1
        close_private(fd)
