"""Carries topics between processes, through one FIFO for each process that listens."""

import os
import select
import stat
import struct
import threading
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from .presence import PROCESSES, Presence

FOLDER = "listeners"

# With both ends open, a write can't raise SIGPIPE and a read never meets the end of the file.
_BOTH_ENDS = os.O_RDWR | os.O_NOFOLLOW
_WORD = 4


def sweep(store: Path, presence: Presence) -> list[str]:
    """Remove the FIFOs of dead processes, and name the rest."""
    live = []
    with suppress(OSError), os.scandir(store / FOLDER) as entries:
        for entry in entries:
            with suppress(OSError):
                if not stat.S_ISFIFO(entry.stat(follow_symlinks=False).st_mode):
                    continue
                if presence.is_held(PROCESSES, entry.name):
                    live.append(entry.name)
                else:
                    os.unlink(entry)
    return live


class Inbox:
    """This process's FIFO, and the thread that passes on what arrives in it."""

    def __init__(
        self, store: Path, presence: Presence, deliver: Callable[[set[int]], None]
    ) -> None:
        self._presence = presence
        self._deliver = deliver
        self._path = store / FOLDER / str(os.getpid())
        self._receiver: _Receiver | None = None
        self.repair()

    def repair(self) -> None:
        """Make the FIFO if it isn't there. Topics are only hints, so failure can wait."""
        if self._receiver is not None and os.path.exists(self._path):
            return
        with suppress(OSError):
            if not self._presence.is_in_place():
                return
            self.close(0)
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            os.mkfifo(self._path, 0o600)
            self._receiver = _Receiver(self._path, self._deliver)
            # Announcers watch this time, and the kernel's own stamp is too coarse to be new.
            now = time.time_ns()
            os.utime(self._path.parent, ns=(now, now))

    def close(self, seconds: float) -> None:
        """Remove the FIFO, and wait that long for its thread."""
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver.stop(seconds)
        with suppress(OSError):
            self._path.unlink()


class _Receiver:
    """A thread that blocks in ``read``, because macOS can't be trusted to poll a FIFO."""

    def __init__(self, fifo: Path, deliver: Callable[[set[int]], None]) -> None:
        self._stopped = False
        with ExitStack() as undo:
            self._waker = os.open(fifo, _BOTH_ENDS | os.O_NONBLOCK)
            undo.callback(os.close, self._waker)
            fd = os.open(fifo, _BOTH_ENDS)
            undo.callback(os.close, fd)
            self._thread = threading.Thread(
                target=self._receive, args=(fd, deliver), name="trio-durable listener", daemon=True
            )
            self._thread.start()
            undo.pop_all()

    def stop(self, seconds: float) -> None:
        self._stopped = True
        # If the FIFO is full, the thread is about to wake anyway.
        with suppress(BlockingIOError):
            os.write(self._waker, bytes(_WORD))
        os.close(self._waker)
        if self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _receive(self, fd: int, deliver: Callable[[set[int]], None]) -> None:
        try:
            while (data := os.read(fd, 65536)) and not self._stopped:
                deliver(set(struct.unpack_from(f"={len(data) // _WORD}I", data)))
        finally:
            os.close(fd)


class Announcer:
    """Writes to the other processes' FIFOs. With none, an announcement costs one ``stat``."""

    def __init__(self, store: Path, presence: Presence) -> None:
        self._store = store
        self._folder = str(store / FOLDER)
        self._presence = presence
        self._listed_at: int | None = None
        self._fifos: list[int] = []

    def announce(self, topics: Collection[int]) -> None:
        """Tell every listener that has room. It neither blocks nor raises."""
        try:
            changed_at = os.stat(self._folder).st_mtime_ns
        except OSError:
            return
        if changed_at != self._listed_at:
            self._listed_at = changed_at
            self._connect()
        if not self._fifos:
            return
        data = struct.pack(f"={len(topics)}I", *topics)
        for fd in self._fifos:
            with suppress(OSError):
                # A write of this size is whole or absent, so words are never split.
                for start in range(0, len(data), select.PIPE_BUF):
                    os.write(fd, data[start : start + select.PIPE_BUF])

    def close(self) -> None:
        """Let go of the FIFOs."""
        while self._fifos:
            os.close(self._fifos.pop())

    def _connect(self) -> None:
        self.close()
        for name in sweep(self._store, self._presence):
            if name != str(os.getpid()):
                try:
                    fifo = os.path.join(self._folder, name)
                    self._fifos.append(os.open(fifo, _BOTH_ENDS | os.O_NONBLOCK))
                except OSError:
                    self._listed_at = None
