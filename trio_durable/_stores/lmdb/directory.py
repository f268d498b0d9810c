"""Opens and closes a store's files, beside the other processes that have them open.

Three locks order this, each a ``flock`` on a different file:

- The marker's is held while opening or closing, so the store's users don't change meanwhile.
- The directory's is held while creating, writing, or opening LMDB. Take it after the marker's.
- The data file's is shared by every process that has the store open.

The format is recorded twice. The signature, inside the database, is the truth: it changes in the
same commit as the data. The marker is what older releases read, so an upgrade changes it first. A
process that is killed in between leaves the old data whole, for the next upgrade.
"""

import fcntl
import logging
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import lmdb

from ..._errors import StoreError
from ..._records.execution import FORMAT
from .. import format3, upgrades
from ..cipher import Cipher
from ..interface import CommitInDoubt, Tickets, Unavailable
from . import faults, files, layout, locks
from .faults import DATA
from .files import LOCK, MARKER
from .locks import close_private, locked, open_private
from .neighbours import PROCESS, Presence
from .transaction import LmdbTransaction, WriteCache

_logger = logging.getLogger("trio_durable")

# Each process of format 1 holds an exclusive lock on one of this many bytes of the data file.
_FORMAT_1_USER_BYTES = 2**61
# A process that has dropped LMDB's locks takes them again within a fraction of this.
_RETAKE_SECONDS = 5.0
# The wait for a lock that only rules out a rare race.
_COURTESY_SECONDS = 1.0

_LOCK_FILE_LOST = (
    "Other processes have the store at {} open, but hold no lock on its file lock.mdb, so opening "
    "it now could corrupt it. Either that file was deleted or replaced, or a process has read or "
    "copied it, which drops its lock, and is now paused. Stop them all and open the store again; "
    "nothing is lost."
)
_OTHER_NAMESPACE = (
    "The store at {} is open in another PID namespace, such as another container. LMDB tells its "
    "users apart by process id, so sharing it could lose data. Run this in that container (`docker "
    "exec`), give both one namespace (`--pid=container:NAME` in Docker, `shareProcessNamespace` in "
    "Kubernetes), or use a PostgreSQL store."
)

# Opening a data file twice would drop the process's locks on the lock file.
_opened_by: dict[tuple[int, int], int] = {}


class Directory:
    """An open store's files. A refusal to open changes nothing in them."""

    def __init__(
        self, path: Path, *, create: bool, upgrade: Cipher | None, throwaway: bool, timeout: float
    ) -> None:
        self.path = path
        self._timeout = timeout
        # Tests keep many stores open, and a process has room for only about 100 full-size maps.
        limit = faults.configured_limit(default=2**36 if throwaway else 2**40)
        files.ensure_store(path, create=create, durable=not throwaway, timeout=timeout)
        files.read_marker(path)
        with locked(path, timeout, "opening or upgrading it", MARKER), ExitStack() as stack:
            marked = files.read_marker(path)
            if marked < FORMAT and upgrade is None:
                raise upgrades.needed(marked, store=f"the store at {path}")
            self.identity, self._data_fd = _open_data(path, stack)
            self.write_lock = locks.WriteLock(path)
            stack.callback(self.write_lock.close)
            if marked < FORMAT:
                self._shut_out_older_releases(marked)
            try:
                self._open(stack, limit, durable=not throwaway)
                if (found := _stored_format(self.env, path)) < FORMAT:
                    if upgrade is None:
                        raise upgrades.needed(found, store=f"the store at {path}")
                    marked = found
                    self._upgrade(found, upgrade)
            except Exception as error:
                if marked < FORMAT and not isinstance(error, CommitInDoubt):
                    files.write_marker(path, marked)  # So that the older release can go on.
                raise
            _opened_by[self.identity] = os.getpid()
            stack.callback(_opened_by.pop, self.identity)
            self._opened = stack.pop_all()

    @contextmanager
    def write_transaction(self) -> Iterator["lmdb.Transaction[bytes]"]:
        """A write that is committed unless the block raises.

        :raises Unavailable: if another process keeps the write lock for too long.
        """
        self._take_write_lock()
        try:
            if self._semaphore is not None:
                self._semaphore.recover()
            txn = self.env.begin(write=True)
            try:
                yield txn
            except BaseException:
                txn.abort()
                raise
            self._commit(txn)
        finally:
            self.write_lock.release()

    def clear_dead_readers(self) -> None:
        """Free the slots of readers that were killed, and the pages that they keep from reuse."""
        # LMDB would take a process that has dropped its lock for dead, and reuse what it reads.
        with suppress(OSError, ValueError):
            others = self.presence.others(PROCESS)
            if all(self._lock_file.is_locked(int(pid)) for pid in others):
                self.env.reader_check()

    def close(self) -> None:
        """Close the files."""
        with ExitStack() as stack:
            # LMDB's last user removes its semaphores, which would fail a process that is just
            # opening. That loses nothing, so it isn't worth a long wait.
            with suppress(OSError, Unavailable):
                stack.enter_context(locked(self.path, _COURTESY_SECONDS, "opening it", MARKER))
            self._opened.close()

    def _take_write_lock(self) -> None:
        try:
            if self.write_lock.acquire(self._timeout):
                return
            others = ", ".join(sorted(self.presence.others(PROCESS))) or "none found"
        except OSError as error:
            raise faults.explain(self.path, error) from error
        activity = f"in the middle of a write (ids of the store's other processes: {others})"
        raise locks.held_up(self.path, self._timeout, activity)

    def _shut_out_older_releases(self, marked: int) -> None:
        """Wait for their processes to leave, and write the marker that makes them refuse."""
        faults.check_data(self.path, self._data_fd, in_use=True)

        def try_to_shut_out() -> bool:
            # Format 1 opens and closes under the directory's lock, so don't keep it in between.
            with locked(self.path, self._timeout, "opening it with an older release"):
                if _is_open_in_any_release(self._data_fd):
                    return False
                _check_alone(self.path, self._data_fd)
                files.write_marker(self.path, FORMAT)
                return True

        if try_to_shut_out():
            return
        _logger.warning(
            "The store at %s needs an upgrade, but an older release has it open. Waiting up to "
            "%g s for its processes to leave.",
            self.path,
            self._timeout,
        )
        if not locks.wait_until(try_to_shut_out, self._timeout):
            raise StoreError(
                f"The store at {self.path} is in format {marked}, and can't be upgraded to "
                f"{FORMAT} while an older release of trio-durable has it open. Stop all its "
                "workers and clients, then open it again. Nothing was changed."
            )

    def _upgrade(self, found: int, cipher: Cipher) -> None:
        # A full store too must have room for a copy of each page, and for what is added.
        room = 3 * os.fstat(self._data_fd).st_size
        self.env.set_mapsize(max(self.env.info()["map_size"], room - room % mmap.PAGESIZE))
        with self.write_transaction() as txn:
            _regroup_records(txn)
            # No process has data of an older format open by now, so every worker is dead.
            view = LmdbTransaction(
                txn, self.path, time.time(), Tickets(), WriteCache(), lambda _: False
            )
            name = f"the store at {self.path}"
            upgrades.upgrade(view, found, cipher=cipher, spill=view.spill, store=name)
            view.flush()
            txn.put(layout.SIGNATURE, layout.signature(FORMAT))

    def _open(self, stack: ExitStack, limit: int, *, durable: bool) -> None:
        shared = self._join_other_users() if _is_open_elsewhere(self._data_fd) else None
        if shared is None:
            _check_alone(self.path, self._data_fd)
        lock_file = self._lock_file = shared or locks.LockFile(self.path / LOCK, create=True)
        stack.callback(lock_file.close)
        if durable and shared is None:
            lock_file.fill()
        # If the users drop their locks just now, LMDB resets the lock file's number of the last
        # commit, which a write must not overlap. A write that seems paused can't, so don't insist.
        keeps_writers_out = self.write_lock.acquire(min(self._timeout, _COURTESY_SECONDS))
        try:
            self.env = lmdb.Environment(
                str(self.path),
                map_size=faults.with_reserve(limit),
                max_readers=locks.READER_SLOTS,
                sync=durable,
                create=False,
                mode=0o600,
            )
        finally:
            if keeps_writers_out:
                self.write_lock.release()
        stack.callback(self.env.close)
        fcntl.flock(self._data_fd, fcntl.LOCK_SH)
        self._semaphore = locks.WriteSemaphore.find(lock_file.fd, self._data_fd)
        if self._semaphore is not None:
            stack.callback(self._semaphore.close)
        self.room = faults.Room(self.env, self._data_fd, limit, on_disk=durable)
        self.presence = Presence(self.path, self._data_fd, lock_file)
        stack.callback(self.presence.close)
        self.presence.hold(f"{PROCESS}{os.getpid()}")
        self.clear_dead_readers()
        self.env.begin().abort()
        lock_file.pin()

    def _join_other_users(self) -> locks.LockFile | None:
        """The lock file, if it is safe to share with its users. None if they have all gone."""
        faults.check_data(self.path, self._data_fd, in_use=True)
        with ExitStack() as undo:
            lock_file = None
            with suppress(FileNotFoundError):
                lock_file = locks.LockFile(self.path / LOCK, create=False)
                undo.callback(lock_file.close)

            def is_settled() -> bool:
                # A dying process loses its locks on the two files a moment apart.
                has_users = lock_file is not None and lock_file.has_users()
                return has_users or not _is_open_elsewhere(self._data_fd)

            if not locks.wait_until(is_settled, min(self._timeout, _RETAKE_SECONDS)):
                raise StoreError(_LOCK_FILE_LOST.format(self.path))
            if lock_file is None or not _is_open_elsewhere(self._data_fd):
                return None
            if lock_file.has_user_in_other_namespace():
                raise StoreError(_OTHER_NAMESPACE.format(self.path))
            undo.pop_all()
            return lock_file

    def _commit(self, txn: "lmdb.Transaction[bytes]") -> None:
        number = txn.id()
        try:
            txn.commit()
        except lmdb.Error as error:
            if self._may_have_committed(number):
                raise CommitInDoubt(
                    f"The disk failed at the end of a commit to the store at {self.path}, so it "
                    f"may or may not be kept. Check the disk and open the store again. ({error})"
                ) from error
            raise

    def _may_have_committed(self, number: int) -> bool:
        # A commit counts once its header is written. LMDB panics if that write fails, but not if
        # the flush that follows it on macOS does.
        try:
            with suppress(lmdb.ReadersFullError):
                self.env.begin().abort()
            return faults.last_commit(self._data_fd) == number
        except (lmdb.PanicError, OSError):
            return True


def back_up_older(path: Path, found: int, destination: Path, timeout: float) -> None:
    """Copy a store of an older format as it is. Its users lock otherwise, so there may be none."""
    with ExitStack() as stack:
        for file in MARKER, "":
            stack.enter_context(locked(path, timeout, "opening it or writing to it", file))
        _, data_fd = _open_data(path, stack)
        if _is_open_in_any_release(data_fd):
            raise StoreError(
                f"The store at {path} is in format {found}, and an older release has it open. "
                "Back it up with that release, or stop its workers and clients first."
            )
        stored = _check_alone(path, data_fd)
        with files.open_alone(path, readonly=True) as env:
            files.back_up(env, stored, destination, timeout)


def _regroup_records(txn: "lmdb.Transaction[bytes]") -> None:
    cursor, start = txn.cursor(), layout.RECORDS
    while cursor.set_range(start) and (key := cursor.key()).startswith(layout.RECORDS):
        if (record := layout.unseal(key, cursor.value())) is not None:
            txn.put(key, layout.seal(key, format3.regrouped(record)))
        start = key + b"\0"


def _check_alone(path: Path, data_fd: int) -> int:
    """Check the data, and give its format. It reads without LMDB's locks, so nobody may have it."""
    faults.check_data(path, data_fd, in_use=False)
    with files.open_alone(path, readonly=True) as env:
        return _stored_format(env, path)


def _stored_format(env: lmdb.Environment, path: Path) -> int:
    """The format of the data, if this release can use it."""
    with env.begin() as txn:
        found = layout.format_in(txn.get(layout.SIGNATURE))
    if found is None:
        raise faults.damaged(path, f"{DATA} is overwritten or another application's")
    if found > FORMAT:
        raise faults.too_new(path, found)
    return found


def _is_open_elsewhere(data_fd: int) -> bool:
    """Only ask with the marker locked, and before this process becomes a user."""
    is_alone = locks.try_flock(data_fd)
    fcntl.flock(data_fd, fcntl.LOCK_UN)
    return not is_alone


def _is_open_in_any_release(data_fd: int) -> bool:
    return _is_open_elsewhere(data_fd) or locks.is_range_locked(data_fd, 0, _FORMAT_1_USER_BYTES)


def _open_data(path: Path, stack: ExitStack) -> tuple[tuple[int, int], int]:
    """The identity of the data file and a descriptor of it, unless this process has it open."""
    files.require_usable_files(path)
    status = (path / DATA).stat()
    identity = (status.st_dev, status.st_ino)
    if _opened_by.get(identity) == os.getpid():
        raise StoreError(f"The store at {path} is already open in this process. Share that one.")
    if identity in _opened_by:
        raise faults.forked(path)
    stack.callback(close_private, fd := open_private(path / DATA, os.O_RDWR))
    return identity, fd
