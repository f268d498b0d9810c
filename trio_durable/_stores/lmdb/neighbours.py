"""The other processes of a store: which are alive, and the news that passes between them.

Life is told by locks that the kernel drops at a death. Topics go through one FIFO for each process
that listens.
"""

import fcntl
import logging
import os
import select
import stat
import struct
import threading
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from hashlib import blake2b
from pathlib import Path

from ..._errors import StoreError
from ..interface import ORPHANS
from .faults import DATA
from .locks import FREE_BYTES, LockFile, close_private, open_private, try_flock, wait_until

_logger = logging.getLogger("trio_durable")

_PRESENCE = "presence"
_LISTENERS = "listeners"

# What a name begins with. A process's ends with its id.
PROCESS = "process."
WORKER = "worker."

_HOLD_SECONDS = 5
_WATCH_SECONDS = 0.15

# With both ends open, a write can't raise SIGPIPE and a read never meets the end of the file.
_BOTH_ENDS = os.O_RDWR | os.O_NOFOLLOW
_WORD = 4


class Presence:
    """The names that this process holds, and a view of those that others hold.

    A live worker must never be taken for dead, so a name has two locks, and lives with either:
    ``flock`` on an empty file of its own, which is lost if the file is deleted, and a POSIX lock on
    a byte of the lock file, which is lost if the process closes that file. `repair` restores both.
    """

    def __init__(self, store: Path, data_fd: int, lock_file: LockFile) -> None:
        self.store = store
        self._folder = store / _PRESENCE
        self._data_fd = data_fd
        self._lock_file = lock_file
        # The descriptor of each file that this process holds, by the file's name.
        self._held: dict[str, int] = {}
        self._changing = threading.Lock()

    def is_in_place(self) -> bool:
        """Whether the path still leads to this store. A deleted one must leave no litter there."""
        return _leads_to(self.store / DATA, self._data_fd)

    def hold(self, entry: str) -> None:
        """Keep a name alive."""
        with self._changing:
            # Another process may be removing the new file, having taken it for a dead one.
            if not wait_until(lambda: self._make(entry), _HOLD_SECONDS):
                raise OSError(f"another process keeps {self._folder / entry} locked")
            with suppress(BlockingIOError, PermissionError):
                self._lock_file.lock(_byte(entry))

    def release(self, entry: str) -> None:
        """Let a name of this process die."""
        with self._changing:
            if (fd := self._held.pop(entry, None)) is None:
                return
            with suppress(OSError):
                self._lock_file.unlock(_byte(entry))
                if _leads_to(self._folder / entry, fd):
                    (self._folder / entry).unlink()
            close_private(fd)

    def is_held(self, entry: str) -> bool:
        """Whether a live process, this one included, holds a name."""
        if not (entry.isascii() and entry.partition(".")[2].isalnum()):
            return False
        # Asking about a byte unlocks it, so it must not become this process's meanwhile.
        with self._changing:
            return (
                entry in self._held or self._probe(entry) or self._lock_file.is_locked(_byte(entry))
            )

    def others(self, group: str) -> set[str]:
        """What follows ``group`` in the names that others hold. Dead ones' files are removed."""
        try:
            entries = set(os.listdir(self._folder)).difference(self._held.copy())
        except FileNotFoundError:
            return set()
        return {it[len(group) :] for it in entries if it.startswith(group) and self.is_held(it)}

    def listeners(self) -> list[str]:
        """Remove the FIFOs of dead processes, and give the paths of the other processes'."""
        live = []
        with suppress(OSError), os.scandir(self.store / _LISTENERS) as entries:
            for entry in entries:
                with suppress(OSError):
                    if not stat.S_ISFIFO(entry.stat(follow_symlinks=False).st_mode):
                        continue
                    if not self.is_held(PROCESS + entry.name):
                        os.unlink(entry)
                    elif entry.name != str(os.getpid()):
                        live.append(entry.path)
        return live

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
            self.release(entry)

    def _make(self, entry: str) -> bool:
        """Try to create and lock a name's file."""
        path = self._folder / entry
        with suppress(FileExistsError):
            self._folder.mkdir(mode=0o700)
            _copy_access(self.store.stat(), self._folder)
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


def _byte(entry: str) -> int:
    return FREE_BYTES + (int.from_bytes(blake2b(entry.encode(), digest_size=8).digest()) >> 2)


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


class Announcer:
    """Writes to the other processes' FIFOs. With none, an announcement costs one ``stat``."""

    def __init__(self, presence: Presence) -> None:
        self._folder = str(presence.store / _LISTENERS)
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
            self.close()
            for fifo in self._presence.listeners():
                try:
                    self._fifos.append(os.open(fifo, _BOTH_ENDS | os.O_NONBLOCK))
                except OSError:
                    self._listed_at = None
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


def _start_thread(job: str, work: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, name=f"trio-durable {job}", daemon=True)
    thread.start()
    return thread


class _FifoReader:
    """A thread that blocks in ``read``, because macOS can't be trusted to poll a FIFO."""

    def __init__(self, fifo: Path, deliver: Callable[[set[int]], None]) -> None:
        self._stopped = False
        with ExitStack() as undo:
            self._waker = os.open(fifo, _BOTH_ENDS | os.O_NONBLOCK)
            undo.callback(os.close, self._waker)
            undo.callback(os.close, fd := os.open(fifo, _BOTH_ENDS))
            self._thread = _start_thread("listener", self._receive, fd, deliver)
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


class Watcher:
    """The thread that notices dead workers, and mends this process's locks and FIFO.

    It calls back, one call at a time, with the topics of other processes and with `ORPHANS`.
    """

    def __init__(
        self, presence: Presence, has_orphans: Callable[[], bool], callback: Callable[..., None]
    ) -> None:
        self._presence = presence
        self._callback = callback
        self._calling = threading.Lock()
        self._stopped = threading.Event()
        self._fifo = presence.store / _LISTENERS / str(os.getpid())
        self._reader: _FifoReader | None = None
        workers = presence.others(WORKER)
        self._make_fifo()
        self._thread = _start_thread("watcher", self._watch, workers, has_orphans)

    def stop(self, seconds: float) -> None:
        """Call back no more, and wait that long for each thread."""
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join(seconds)
        self._remove_fifo(seconds)

    def _watch(self, workers: set[str], has_orphans: Callable[[], bool]) -> None:
        while not self._stopped.wait(_WATCH_SECONDS):
            self._presence.repair()
            if self._reader is None or not os.path.exists(self._fifo):
                self._make_fifo()
            # A store that can't be read says so to whoever uses it next.
            with suppress(StoreError, OSError):
                before, workers = workers, self._presence.others(WORKER)
                if before - workers or has_orphans():
                    self._presence.listeners()
                    self._deliver({ORPHANS})

    def _make_fifo(self) -> None:
        # Topics are only hints, so a failure can wait for the next try.
        with suppress(OSError):
            if self._presence.is_in_place():
                self._remove_fifo(0)
                self._fifo.parent.mkdir(mode=0o700, exist_ok=True)
                os.mkfifo(self._fifo, 0o600)
                self._reader = _FifoReader(self._fifo, self._deliver)
                # Announcers watch this time, and the kernel's own stamp is too coarse to be new.
                now = time.time_ns()
                os.utime(self._fifo.parent, ns=(now, now))

    def _remove_fifo(self, seconds: float) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.stop(seconds)
        with suppress(OSError):
            # Otherwise the FIFO there is that of a new store, which this process may have open too.
            if self._presence.is_in_place():
                self._fifo.unlink()

    def _deliver(self, topics: set[int]) -> None:
        with self._calling:
            try:
                if not self._stopped.is_set():
                    self._callback(topics)
            except Exception:
                _logger.exception("A listener of the store at %s failed", self._presence.store)
