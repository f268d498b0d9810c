"""The LMDB store: transactions, workers and the thread that listens."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import lmdb

from ..._errors import StoreError
from ..interface import ORPHANS, CommitInDoubt, Reader, Store, Tickets, Transaction
from .directory import Directory, forked, locate
from .failures import explain
from .presence import WORKERS
from .reader import LmdbReader
from .topics import Announcer, Inbox, sweep
from .transaction import Cache, LmdbTransaction

T = TypeVar("T")

_logger = logging.getLogger("trio_durable")

_WATCH_SECONDS = 0.15
# A killed reader pins every page that is freed after it, so the file grows until it is cleared.
_COMMITS_PER_READER_CHECK = 32


class LmdbStore(Store):
    """A store in a directory on a local disk. A process may have each path open once.

    A ``throwaway`` store is for tests in one process: it never flushes, and it neither tells nor
    hears other processes.

    :raises StoreError: if the path holds no usable store and, given ``create``, none can be made.
    """

    local = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        clock: Callable[[], float] = time.time,
        throwaway: bool = False,
    ) -> None:
        self.path = locate(path)
        try:
            self._directory = Directory(self.path, create=create, throwaway=throwaway)
        except (lmdb.Error, OSError) as error:
            raise explain(self.path, error) from error
        self._env = self._directory.env
        self._presence = self._directory.presence
        self._clock = clock
        self._throwaway = throwaway
        self._pid = os.getpid()
        self._closed = False
        self._tickets = Tickets()
        self._cache = Cache()
        self._commits = 0
        self._workers: set[str] = set()
        self._writing = threading.RLock()
        self._announcer = Announcer(self.path, self._presence)
        self._listener: tuple[threading.Thread, Inbox] | None = None
        if not throwaway:
            sweep(self.path, self._presence)

    def now(self) -> float:
        """See `Store.now`."""
        return self._clock()

    def read(self, query: Callable[[Reader], T]) -> T:
        """See `Store.read`."""
        return self._read(query)

    def write(self, change: Callable[[Transaction], T], ids: Collection[str] = ()) -> T:
        """See `Store.write`."""
        # Before the lock, which a fork may have copied while it was held.
        self._check_usable()
        with self._writing:
            try:
                result, topics = self._transact(change)
            except lmdb.Error as error:
                self._check_usable()
                # Stale readers may be all that fills the map or the disk.
                with suppress(lmdb.Error):
                    self._env.reader_check()
                raise explain(self.path, error) from error
            if topics and not self._throwaway:
                self._announcer.announce(topics)
        return result

    def register(self) -> str:
        """See `Store.register`."""
        self._check_usable()
        try:
            worker = os.urandom(8).hex() if self._throwaway else self._presence.hold(WORKERS)
        except OSError as error:
            raise explain(self.path, error) from error
        self._workers.add(worker)
        return worker

    def unregister(self, worker: str) -> None:
        """See `Store.unregister`."""
        self._workers.discard(worker)
        if not (self._throwaway or self._closed) and os.getpid() == self._pid:
            with suppress(OSError, ValueError):
                self._presence.release(WORKERS, worker)

    def has_workers(self) -> bool:
        """Whether any process, this one included, has a live worker on the store."""
        self._check_usable()
        return bool(self._workers) or self._presence.held_elsewhere(WORKERS)

    def listen(self, callback: Callable[[set[int]], None]) -> None:
        """See `Store.listen`."""
        self._check_usable()
        if self._throwaway:
            return
        try:
            inbox = Inbox(self.path, self._presence)
            workers = self._presence.others(WORKERS)
        except OSError as error:
            raise explain(self.path, error) from error
        self._announcer.own = inbox.name
        thread = threading.Thread(
            target=self._listen,
            args=(inbox, workers, callback),
            name="trio-durable listener",
            daemon=True,
        )
        thread.start()
        self._listener = thread, inbox

    def backup(self, destination: Path) -> None:
        """Copy the store as of one commit, while others go on using it.

        :raises StoreError: unless the destination is a new or empty directory with room.
        """
        self._check_usable()
        target = locate(destination)
        try:
            self._directory.copy(target)
        except (lmdb.Error, OSError) as error:
            raise StoreError(
                f"The backup of {self.path} failed. {explain(target, error)}"
            ) from error

    def close(self) -> None:
        """See `Store.close`. In a forked child it does nothing: the files are the parent's."""
        if os.getpid() != self._pid:
            return
        with self._writing:
            if self._closed:
                return
            self._closed = True
        if self._listener is not None:
            thread, inbox = self._listener
            inbox.interrupt()
            if thread is not threading.current_thread():
                thread.join()
            inbox.close()
        self._announcer.close()
        self._directory.close()

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise forked(self.path)
        if self._closed:
            raise StoreError(f"The store at {self.path} is closed. Open it again to use it.")

    def _is_alive(self, worker: str) -> bool:
        return worker in self._workers or self._presence.is_held(WORKERS, worker)

    def _read(self, query: Callable[[LmdbReader], T]) -> T:
        self._check_usable()
        try:
            try:
                txn = self._env.begin()
            except lmdb.ReadersFullError:
                self._env.reader_check()
                txn = self._env.begin()
            with txn:
                return query(LmdbReader(txn, self.path, self._clock()))
        except lmdb.Error as error:
            self._check_usable()
            raise explain(self.path, error) from error

    def _transact(self, change: Callable[[Transaction], T]) -> tuple[T, set[int]]:
        self._check_usable()
        if self._commits >= _COMMITS_PER_READER_CHECK:
            self._commits = 0
            self._env.reader_check()
        txn = self._env.begin(write=True)
        try:
            number = txn.id()
            if self._cache.commit != number - 1:
                self._cache = Cache()
            # The transaction changes the cache as it goes, so only a commit makes it good again.
            self._cache.commit = -1
            transaction = LmdbTransaction(
                txn, self.path, self._clock(), self._tickets, self._cache, self._is_alive
            )
            result = change(transaction)
            transaction.flush()
        except BaseException:
            txn.abort()
            raise
        self._commit(txn)
        self._cache.commit = number if transaction.wrote else number - 1
        self._commits += transaction.wrote
        return result, transaction.topics

    def _commit(self, txn: "lmdb.Transaction[bytes]") -> None:
        try:
            txn.commit()
        except lmdb.Error as error:
            # LMDB panics if it was the last write that failed: the one that makes a commit count.
            try:
                self._env.begin().abort()
            except lmdb.PanicError:
                raise CommitInDoubt(
                    f"The disk failed at the end of a commit to the store at {self.path}, so it "
                    f"may or may not be kept. Check the disk and open the store again. ({error})"
                ) from error
            raise

    def _listen(
        self, inbox: Inbox, workers: set[int], callback: Callable[[set[int]], None]
    ) -> None:
        watch_at = time.monotonic()
        while not self._closed:
            topics = inbox.receive(watch_at - time.monotonic())
            if self._closed:
                return
            if time.monotonic() >= watch_at:
                watch_at = time.monotonic() + _WATCH_SECONDS
                inbox.repair()
                # A store that can't be read says so to whoever uses it next.
                with suppress(StoreError, OSError):
                    before, workers = workers, self._presence.others(WORKERS)
                    if before - workers:
                        topics.add(ORPHANS)
                        sweep(self.path, self._presence)
                    elif not all(map(self._is_alive, self._read(LmdbReader.owners))):
                        topics.add(ORPHANS)
            if topics:
                try:
                    callback(topics)
                except Exception:
                    _logger.exception("A listener of the store at %s failed", self.path)
