"""The PostgreSQL store: which connection does what, and what is tried again."""

import os
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ..._errors import StoreError
from ..interface import CommitInDoubt, Reader, Store, Tickets, Transaction
from .address import parse_address
from .connection import Connection, Fault
from .connector import WRITING, Connector
from .heartbeat import Heartbeat
from .locking import Wanted
from .reader import PostgresReader
from .receipts import Receipts
from .schema import ensure_schema
from .transaction import PostgresTransaction

T = TypeVar("T")

_MAX_READERS = 4
_RETIRE_PATIENCE = 0.5


class PostgresStore(Store):
    """A store in one schema of a PostgreSQL database.

    It uses one connection to listen and renew leases, one to write, and up to four to read.

    :param url: A ``postgresql://`` URL for libpq, which may also have the options ``lease``
        (seconds, 15 by default) and ``schema`` (``trio_durable``).
    :param create: Whether to make the store if it isn't there.
    :raises StoreError: if the URL is bad, the server can't be reached, or the schema holds
        anything but a store of this format.
    """

    def __init__(self, url: str, *, create: bool = True) -> None:
        self._connector = connector = Connector(parse_address(url))
        self._heartbeat = Heartbeat(connector, self._show_life)
        self._receipts = Receipts(connector, self._heartbeat.name)
        self._tickets = Tickets()
        self._writer: Connection | None = None
        self._writing = threading.Lock()
        self._idle: list[Connection] = []
        self._reader_slots = threading.Semaphore(_MAX_READERS)
        try:
            connection = connector.connect()
            connector.begin(connection, WRITING, ("SET LOCAL lock_timeout = '30s'",))
            ensure_schema(connection, connector.address.schema, create=create)
            connection.run(("COMMIT",))
            self._heartbeat.start(connection)
        except BaseException as error:
            connector.close()
            if isinstance(error, Fault):
                raise StoreError(f"Can't open the store. {error}") from None
            raise

    def __repr__(self) -> str:
        return f"<PostgresStore in schema {self._connector.address.schema!r}>"

    def now(self) -> float:
        """The database's clock, carried forward on this host's monotonic one."""
        return self._connector.now()

    def read(self, query: Callable[[Reader], T]) -> T:
        """Run a query on one snapshot, reconnecting if need be."""

        def attempt(connection: Connection) -> T:
            reader = PostgresReader(self._connector, connection)
            try:
                return query(reader)
            finally:
                if reader.fault:
                    raise reader.fault

        def in_turn() -> T:
            with self._reader_slots:
                return self._borrow(attempt)

        return self._connector.persist(in_turn)

    def _borrow(self, use: Callable[[Connection], T]) -> T:
        connection = None
        with suppress(IndexError):
            connection = self._idle.pop()
        connection = connection or self._connector.connect()
        try:
            return use(connection)
        finally:
            connection.rollback()
            if connection.closed or len(self._idle) >= _MAX_READERS:
                connection.close()
            else:
                self._idle.append(connection)

    def write(self, change: Callable[[Transaction], T], ids: Collection[str] = ()) -> T:
        """Run a change and commit it exactly once, through contention and lost connections."""
        with self._writing:
            return self._connector.persist(partial(self._write, change, Wanted(set(ids))))

    def _write(self, change: Callable[[Transaction], T], wanted: Wanted) -> T:
        while True:
            connection = self._writer_connection()
            attempt = PostgresTransaction(
                self._connector, connection, wanted, self._tickets, self._heartbeat
            )
            try:
                attempt.take_known_locks()
                try:
                    result = change(attempt)
                except Exception:
                    # What a change makes of a broken or unlocked view means nothing.
                    if not (attempt.fault or attempt.discovering):
                        raise
                if attempt.fault:
                    raise attempt.fault
                if not attempt.discovering:
                    self._commit(attempt)
                    return result
            finally:
                connection.rollback()

    def _commit(self, attempt: PostgresTransaction) -> None:
        if not (attempt.changed or attempt.topics):
            return
        statements = attempt.final_statements()
        if attempt.changed:
            statements += self._receipts.stamp()
        if attempt.topics:
            statements.append(self._heartbeat.announcement(attempt.topics))
        try:
            attempt.run(*statements, ("COMMIT",))
        except Fault as fault:
            if fault.sqlstate or not attempt.changed or not self._committed_after_all():
                raise

    def _committed_after_all(self) -> bool:
        def ask() -> bool:
            connection = self._writer_connection()
            try:
                return self._receipts.committed(connection)
            finally:
                connection.rollback()

        try:
            return self._connector.persist(ask)
        except StoreError as error:
            raise CommitInDoubt(
                "PostgreSQL didn't answer a commit, and whether it took place can't be learned. "
                f"{error}"
            ) from None

    def _writer_connection(self) -> Connection:
        if self._writer is None or self._writer.closed:
            self._writer = self._connector.connect()
        return self._writer

    def _show_life(self, patience: float) -> None:
        if writer := self._writer:
            writer.show_life(patience)

    def register(self) -> str:
        """Start a lease, which the store's thread renews."""
        worker = os.urandom(8).hex()
        self._connector.persist(partial(self._borrow, partial(self._heartbeat.register, worker)))
        return worker

    def unregister(self, worker: str) -> None:
        """End a lease. If the server can't be told, it runs out instead."""
        self._heartbeat.stop_renewing(worker)

        def end(connection: Connection) -> None:
            usual, connection.silence = connection.silence, 5.0
            try:
                self._heartbeat.end_lease(worker, connection)
            finally:
                connection.silence = usual

        with suppress(StoreError):
            self._connector.persist(partial(self._borrow, end), _RETIRE_PATIENCE)

    def tenure(self, worker: str) -> int | None:
        """See `Store.tenure`."""
        return self._heartbeat.leases.tenure(worker)

    def listen(self, callback: Callable[[set[int]], None]) -> None:
        """Report announcements, and both `WORK` and `ORPHANS` after any may have been missed."""
        self._heartbeat.callback = callback

    def close(self) -> None:
        """Disconnect. Reads and writes that are waiting on other threads fail."""
        self._connector.close()
        self._heartbeat.join()
