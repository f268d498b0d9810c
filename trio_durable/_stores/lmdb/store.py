"""The LMDB store: its transactions and workers."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import lmdb

from ..._errors import StoreError
from ..._records.execution import FORMAT
from ..cipher import Cipher
from ..interface import TIMEOUT_SECONDS, Store, Tickets, Transaction, Unavailable
from . import files, layout
from .directory import Directory, back_up_older
from .faults import explain, forked, is_lack_of_room
from .neighbours import WORKER, Announcer, Watcher
from .transaction import LmdbReader, LmdbTransaction, WriteCache

T = TypeVar("T")

# A killed reader pins every page that is freed after it, so the file grows until it is cleared.
_COMMITS_PER_READER_CHECK = 32


class LmdbStore(Store):
    """A store in a directory on a local disk. A process may have each path open once.

    A ``throwaway`` store is for tests in one process: it never flushes, and it neither tells nor
    hears other processes. ``timeout`` is the longest wait for a lock, after which a call raises
    `Unavailable`. An older format is refused, unless ``upgrade`` gives the keys to upgrade it with.

    :raises StoreError: if the path holds no usable store and, given ``create``, none can be made.
    """

    local = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        upgrade: Cipher | None = None,
        clock: Callable[[], float] = time.time,
        throwaway: bool = False,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        self.path = files.locate(path)
        try:
            self._directory = Directory(
                self.path, create=create, upgrade=upgrade, throwaway=throwaway, timeout=timeout
            )
        except (lmdb.Error, OSError) as error:
            raise explain(self.path, error) from error
        self._env = self._directory.env
        self._presence = self._directory.presence
        self._clock = clock
        # Asked several times a step, so it skips the method.
        self.now = clock  # type: ignore[method-assign]
        self._throwaway = throwaway
        self._timeout = timeout
        self._pid = os.getpid()
        self._closed = False
        self._tickets = Tickets()
        self._cache = WriteCache()
        self._commits = 0
        # The last commit of `_free_recent_pages`, which can't help again until another follows.
        self._freed_at = -1
        self._workers: set[str] = set()
        self._writing = threading.RLock()
        self._announcer = Announcer(self._presence)
        self._watcher: Watcher | None = None
        if not throwaway:
            self._presence.listeners()

    def now(self) -> float:
        return self._clock()

    def read(self, query: Callable[[LmdbReader], T]) -> T:
        self._check_usable()
        self._check_in_place()
        try:
            try:
                txn = self._env.begin()
            except lmdb.ReadersFullError:
                self._directory.clear_dead_readers()
                txn = self._env.begin()
            with txn:
                return query(LmdbReader(txn, self.path, self._clock()))
        except lmdb.Error as error:
            self._check_usable()
            raise explain(self.path, error) from error

    def write(self, change: Callable[[Transaction], T], ids: Collection[str] = ()) -> T:
        # Before the lock, which a fork may have copied while it was held.
        self._check_usable()
        with self._writing:
            try:
                try:
                    return self._transact(change)
                except lmdb.Error as error:
                    if not (is_lack_of_room(error) and self._free_recent_pages()):
                        raise
                return self._transact(change)
            except lmdb.Error as error:
                self._check_usable()
                raise explain(self.path, error) from error
            except Unavailable:
                self._check_usable()
                raise

    def register(self) -> str:
        worker = os.urandom(8).hex()
        self._check_in_place()
        with self._using_files():
            if not self._throwaway:
                self._presence.hold(WORKER + worker)
        self._workers.add(worker)
        return worker

    def unregister(self, worker: str) -> None:
        self._workers.discard(worker)
        with suppress(StoreError), self._using_files():
            self._presence.release(WORKER + worker)

    def workers(self) -> set[str]:
        with self._using_files():
            return self._workers | self._presence.others(WORKER)

    def listen(self, callback: Callable[[set[int]], None]) -> None:
        with self._using_files():
            if not self._throwaway:
                self._watcher = Watcher(self._presence, self._has_orphans, callback)

    def backup(self, destination: Path) -> None:
        """Copy the store as of one commit, while others go on using it.

        :raises StoreError: unless the destination is a new or empty directory with room.
        """
        self._check_usable()
        with _backing_up(self.path, destination) as target:
            files.back_up(self._env, FORMAT, target, self._timeout)

    def close(self) -> None:
        """In a forked child it does nothing: the files are the parent's.

        A write that waits for another process fails at once.

        :raises Unavailable: if a write of this process doesn't end. Call it again later.
        """
        if os.getpid() != self._pid:
            return
        self._closed = True
        self._directory.write_lock.interrupt()
        if not self._writing.acquire(timeout=self._timeout):
            raise Unavailable(
                f"A write of this process to the store at {self.path} hasn't ended in "
                f"{self._timeout:g} s. Check that the disk answers, and that no other process of "
                "the store is paused."
            )
        try:
            watcher, self._watcher = self._watcher, None
            if watcher is not None:
                watcher.stop(self._timeout)
            self._announcer.close()
            self._directory.close()
        finally:
            self._writing.release()

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise forked(self.path)
        if self._closed:
            raise StoreError(f"The store at {self.path} is closed. Open it again to use it.")

    @contextmanager
    def _using_files(self) -> Iterator[None]:
        """Refuse a store that is closed or inherited, and explain what the system raises."""
        self._check_usable()
        try:
            yield
        except (OSError, ValueError) as error:
            # A ValueError comes from a descriptor that another thread has just closed.
            self._check_usable()
            if isinstance(error, ValueError):
                raise
            raise explain(self.path, error) from error

    def _is_alive(self, worker: str) -> bool:
        if worker in self._workers:
            return True
        with self._using_files():
            return self._presence.is_held(WORKER + worker)

    def _has_orphans(self) -> bool:
        return not all(map(self._is_alive, self.read(LmdbReader.owners)))

    def _check_in_place(self) -> None:
        """Refuse a file that no other process can find, as what it took would be lost."""
        if not self._throwaway and files.data_identity(self.path) != self._directory.identity:
            raise Unavailable(
                f"The store at {self.path} was deleted, moved or replaced while this process had "
                "it open. Nothing was stored. Open it again, or move it back."
            )

    def _transact(self, change: Callable[[Transaction], T]) -> T:
        self._check_usable()
        if self._commits >= _COMMITS_PER_READER_CHECK:
            self._commits = 0
            self._directory.clear_dead_readers()
        with self._directory.write_transaction() as txn:
            self._check_in_place()
            number = txn.id()
            if self._cache.commit != number - 1:
                self._cache = WriteCache()
            # The transaction changes the cache as it goes, so only a commit makes it good again.
            self._cache.commit = -1
            transaction = LmdbTransaction(
                txn, self.path, self._clock(), self._tickets, self._cache, self._is_alive
            )
            result = change(transaction)
            transaction.flush()
            try:
                self._directory.room.require(txn, transaction.bytes_put)
            except (lmdb.MapFullError, OSError) as error:
                raise explain(self.path, error) from error
        self._cache.commit = number if transaction.wrote else number - 1
        self._commits += transaction.wrote
        if transaction.topics and not self._throwaway:
            self._announcer.announce(transaction.topics)
        return result

    def _free_recent_pages(self) -> bool:
        """Make freed pages usable, and say whether there can have been any.

        Dead readers keep pages from reuse. So does LMDB, with those that the last commit freed,
        until another commit follows it. In a full store none would, so this makes a tiny one.
        """
        self._directory.clear_dead_readers()
        if self._env.info()["last_txnid"] == self._freed_at:
            return False
        with self._directory.write_transaction() as txn:
            number = txn.id()
            txn.put(layout.SIGNATURE, layout.signature(FORMAT))
        self._freed_at = number
        return True


def back_up(source: str | os.PathLike[str], destination: str | os.PathLike[str]) -> None:
    """Open a store and copy it, in the format that it has."""
    path = files.locate(source)
    with _backing_up(path, destination) as target:
        if (path / files.MARKER).exists() and (found := files.read_marker(path)) < FORMAT:
            return back_up_older(path, found, target, TIMEOUT_SECONDS)
    with closing(LmdbStore(path, create=False)) as store:
        return store.backup(target)


@contextmanager
def _backing_up(source: Path, destination: str | os.PathLike[str]) -> Iterator[Path]:
    target = files.locate(destination)
    try:
        yield target
    except (lmdb.Error, OSError) as error:
        raise StoreError(f"The backup of {source} failed. {explain(target, error)}") from error
