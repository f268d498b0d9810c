"""The lock that a process holds around each write: ``flock`` on the store's directory.

LMDB has a write lock too, but a wait for it can't be ended, so one paused process would hold up
all others for ever. Taken inside this one, LMDB's lock is always free.
"""

import fcntl
import os
import threading
from pathlib import Path

from .locks import close_private, open_private, try_flock


class WriteLock:
    """One thread at a time may acquire and release it. Any thread may interrupt that.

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
