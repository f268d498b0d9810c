"""Frees LMDB's write lock after its holder's death, on systems where LMDB doesn't.

On Linux that lock is a robust mutex, which LMDB recovers itself. On macOS it is a named semaphore,
which stays taken when a process is killed in a write, for as long as any other has the store open.
"""

import ctypes
import os
import struct

from .datafile import last_commit

# The head of LMDB 0.9's lock file in a build with semaphores: the name of the readers' semaphore,
# the number of the last commit, and the name of the writers'.
_HEAD = struct.Struct("=8x 32s Q 16x 32s")
_COMMIT = struct.Struct("=Q")
_COMMIT_OFFSET = 40


class WriteSemaphore:
    """LMDB's write lock. Use it only while holding the `WriteLock`."""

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
