"""Carries topics between processes, through one FIFO for each process that listens."""

import os
import select
import stat
import struct
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .directory import DATA
from .presence import LISTENERS, Presence

FOLDER = "listeners"

# With both ends open, a write can't raise SIGPIPE and a read never meets the end of the file.
_BOTH_ENDS = os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW
_WORD = 4


def sweep(store: Path, presence: Presence) -> list[str]:
    """Remove the FIFOs of dead processes, and name the rest."""
    live = []
    with suppress(OSError), os.scandir(store / FOLDER) as entries:
        for entry in entries:
            with suppress(OSError):
                if not stat.S_ISFIFO(entry.stat(follow_symlinks=False).st_mode):
                    continue
                if entry.name.isascii() and presence.is_held(LISTENERS, entry.name):
                    live.append(entry.name)
                else:
                    os.unlink(entry)
    return live


class Inbox:
    """This process's FIFO."""

    def __init__(self, store: Path, presence: Presence) -> None:
        # Held before the FIFO exists, so that no sweep takes it for a dead one.
        self.name = presence.hold(LISTENERS)
        self._presence = presence
        self._data_file = store / DATA
        self._path = store / FOLDER / self.name
        self._fd: int | None = None
        self._alarm = os.eventfd(0)
        self._poll = select.poll()
        self._poll.register(self._alarm, select.POLLIN)
        self.repair()

    def repair(self) -> None:
        """Make the FIFO if it isn't there. Topics are only hints, so failure can wait."""
        if self._fd is not None and os.path.exists(self._path):
            return
        with suppress(OSError):
            # A store that was deleted must leave no litter in what has taken its place.
            if not self._presence.is_on(self._data_file):
                return
            self._drop()
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            os.mkfifo(self._path, 0o600)
            self._fd = os.open(self._path, _BOTH_ENDS)
            self._poll.register(self._fd, select.POLLIN)
            # Announcers watch this time, and the kernel's own stamp is too coarse to be new.
            now = time.time_ns()
            os.utime(self._path.parent, ns=(now, now))

    def receive(self, timeout: float) -> set[int]:
        """The topics that have come, or that come within ``timeout`` seconds."""
        if self._poll.poll(max(timeout, 0) * 1000) and self._fd is not None:
            with suppress(BlockingIOError):
                data = os.read(self._fd, 65536)
                return set(struct.unpack_from(f"={len(data) // _WORD}I", data))
        return set()

    def interrupt(self) -> None:
        """Make `receive` return at once from now on."""
        os.eventfd_write(self._alarm, 1)

    def close(self) -> None:
        """Remove the FIFO."""
        with suppress(OSError):
            self._drop()
        os.close(self._alarm)

    def _drop(self) -> None:
        if self._fd is not None:
            self._poll.unregister(self._fd)
            os.close(self._fd)
            self._fd = None
        self._path.unlink(missing_ok=True)


class Announcer:
    """Writes to the other processes' FIFOs. With none, an announcement costs one ``stat``."""

    def __init__(self, store: Path, presence: Presence) -> None:
        self.own: str | None = None
        """The name of this process's inbox, which is passed over."""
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
            if name != self.own:
                try:
                    self._fifos.append(os.open(os.path.join(self._folder, name), _BOTH_ENDS))
                except OSError:
                    self._listed_at = None
