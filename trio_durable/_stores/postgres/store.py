"""The PostgreSQL store: which connection does what, and what is tried again."""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from ..._errors import StoreError
from ..._records.execution import FORMAT
from .. import upgrades
from ..cipher import Cipher
from ..format3 import regrouped
from ..interface import CommitInDoubt, Reader, Store, Tickets, Transaction, Unavailable
from .address import parse_address
from .connection import DEADLOCK, LOCK_TIMEOUT, Connection, Fault, byteas
from .connector import WRITING, Connector
from .heartbeat import Heartbeat
from .locking import Wanted
from .reader import PostgresReader
from .receipts import Receipts
from .schema import adopt_format, ensure_schema
from .timeout import Timeout
from .transaction import PostgresTransaction

T = TypeVar("T")

_MAX_READERS = 4
_UNREGISTER_TIMEOUT = 2.0
_NOT_OWNER = "42501"
# The server ends a write that is silent for a term, which may be a fraction of a second. The
# heartbeat keeps a busy write from that, but it hasn't started while a store is opened or upgraded.
_LONG_IDLE_TIMEOUT = "SET LOCAL idle_in_transaction_session_timeout = '60s'"


class PostgresStore(Store):
    """A store in one schema of a PostgreSQL database.

    It uses one connection to listen and renew leases, one to write, and up to four to read.

    :param url: A ``postgresql://`` URL for libpq, which may also have the options ``lease``
        (seconds, 15 by default) and ``schema`` (``trio_durable``).
    :param create: Whether to make the store if it isn't there.
    :param upgrade: The keys with which to upgrade an older format. With None it is refused.
    :raises StoreError: if the URL is bad, the server can't be reached, or the schema holds
        anything but a store of this format.
    """

    def __init__(self, url: str, *, create: bool = True, upgrade: Cipher | None = None) -> None:
        self._connector = connector = Connector(parse_address(url))
        self._heartbeat = Heartbeat(connector, self._keep_write_alive)
        self._receipts = Receipts(connector, self._heartbeat.name)
        self._tickets = Tickets()
        self._writer: Connection | None = None
        self._writing = threading.Semaphore()
        self._idle: list[Connection] = []
        self._reader_slots = threading.Semaphore(_MAX_READERS)
        try:
            timeout = connector.timeout()
            connection = connector.persist(
                partial(self._open, timeout, create=create, upgrade=upgrade), timeout
            )
            self._heartbeat.start(connection)
        except BaseException as error:
            connector.close()
            if isinstance(error, Fault):
                raise StoreError(f"Can't open the store. {error}") from None
            raise

    def _open(self, timeout: Timeout, *, create: bool, upgrade: Cipher | None) -> Connection:
        """Make, check or upgrade the store. Only a clash over locks is worth another attempt."""
        connection = None
        try:
            connection = self._connector.connect(timeout)
            self._connector.begin(connection, WRITING, (_LONG_IDLE_TIMEOUT,))
            found = ensure_schema(connection, self._connector.address.schema, create=create)
            if found < FORMAT:
                self._upgrade(connection, found, upgrade)
            connection.run(("COMMIT",))
            return connection
        except Fault as fault:
            if connection:
                connection.close()
            if fault.sqlstate in (LOCK_TIMEOUT, DEADLOCK):
                raise Fault(
                    f"{fault}. Another process may be upgrading the store; open it again later.",
                    fault.sqlstate,
                ) from None
            raise StoreError(f"Can't open the store. {fault}") from None

    def _upgrade(self, connection: Connection, found: int, cipher: Cipher | None) -> None:
        name = f"the store in the PostgreSQL schema {self._connector.address.schema!r}"
        if cipher is None:
            raise upgrades.needed(found, store=name)
        txn = self._transaction(connection, Wanted(set(), alone=True))
        txn.continue_open_transaction()
        try:
            txn.lock_tables()
            adopt_format(connection)
        except Fault as fault:
            if fault.sqlstate != _NOT_OWNER:
                raise
            raise StoreError(
                f"The store has format {found} and needs an upgrade, which this role may not make. "
                f"Open it once as the role that owns its tables. {fault}"
            ) from None
        _regroup_records(connection)
        upgrades.upgrade(txn, found, cipher=cipher, spill=txn.spill, store=name)
        txn.spill()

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

        timeout = self._connector.timeout()
        with _turn(self._reader_slots, timeout):
            return self._with_spare_connection(attempt, timeout)

    def _with_spare_connection(self, use: Callable[[Connection], T], timeout: Timeout) -> T:
        def attempt() -> T:
            connection = None
            with suppress(IndexError):
                connection = self._idle.pop()
            connection = connection or self._connector.connect(timeout)
            connection.timeout = timeout
            try:
                return use(connection)
            finally:
                connection.rollback()
                self._give_back(connection)

        return self._connector.persist(attempt, timeout)

    def _give_back(self, connection: Connection) -> None:
        if connection.closed:
            # The idle ones are probably lost too, and each could take a long silence to find out.
            with suppress(IndexError):
                while True:
                    self._idle.pop().close()
        elif len(self._idle) >= _MAX_READERS:
            connection.close()
        else:
            self._idle.append(connection)

    def write(self, change: Callable[[Transaction], T], ids: Collection[str] = ()) -> T:
        """Run a change and commit it exactly once, through contention and lost connections."""
        return self._write_with(Wanted(set(ids)), change)

    def write_alone(self, change: Callable[[Transaction], T]) -> T:
        """See `Store.write_alone`."""
        return self._write_with(Wanted(set(), alone=True), change)

    def _write_with(self, wanted: Wanted, change: Callable[[Transaction], T]) -> T:
        timeout = self._connector.timeout()
        with _turn(self._writing, timeout):
            return self._connector.persist(partial(self._write, change, wanted, timeout), timeout)

    def _transaction(self, connection: Connection, wanted: Wanted) -> PostgresTransaction:
        return PostgresTransaction(
            self._connector, connection, wanted, self._tickets, self._heartbeat
        )

    def _write(self, change: Callable[[Transaction], T], wanted: Wanted, timeout: Timeout) -> T:
        while True:
            connection = self._writer_connection(timeout)
            attempt = self._transaction(connection, wanted)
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
                    self._commit(attempt, timeout)
                    return result
            finally:
                connection.rollback()

    def _commit(self, attempt: PostgresTransaction, timeout: Timeout) -> None:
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
            if fault.sqlstate or not attempt.changed:
                raise
            timeout.failed(fault)
            if not self._committed_after_all(timeout):
                raise

    def _committed_after_all(self, timeout: Timeout) -> bool:
        def ask() -> bool:
            connection = self._writer_connection(timeout)
            try:
                return self._receipts.committed(connection)
            finally:
                connection.rollback()

        try:
            return self._connector.persist(ask, timeout)
        except StoreError as error:
            raise CommitInDoubt(
                "PostgreSQL didn't answer a commit, and whether it took place can't be learned. "
                f"{error}"
            ) from None

    def _writer_connection(self, timeout: Timeout) -> Connection:
        if self._writer is None or self._writer.closed:
            self._writer = self._connector.connect(timeout)
        self._writer.timeout = timeout
        return self._writer

    def _keep_write_alive(self, timeout: Timeout) -> None:
        if writer := self._writer:
            writer.keep_alive(timeout)

    def register(self) -> str:
        """Start a lease, which the store's thread renews."""
        worker = os.urandom(8).hex()
        register = partial(self._heartbeat.register, worker)
        self._with_spare_connection(register, self._connector.timeout())
        return worker

    def unregister(self, worker: str) -> None:
        """End a lease. If the server can't be told soon, the lease runs out instead."""
        self._heartbeat.stop_renewing(worker)
        end = partial(self._heartbeat.end_lease, worker)
        with suppress(StoreError):
            self._with_spare_connection(end, self._connector.timeout(_UNREGISTER_TIMEOUT))

    def workers(self) -> set[str]:
        """See `Store.workers`."""

        def ask(connection: Connection) -> set[str]:
            return {name for (name,) in connection.run(self._heartbeat.living())[0]}

        return self._with_spare_connection(ask, self._connector.timeout())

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


@contextmanager
def _turn(turns: threading.Semaphore, timeout: Timeout) -> Iterator[None]:
    """Wait behind this process's other calls, on the caller's own time."""
    if not timeout.wait(lambda seconds: turns.acquire(timeout=seconds)):
        raise Unavailable(
            f"Gave up after {timeout.seconds:g} s behind other calls that wait for PostgreSQL."
        )
    try:
        yield
    finally:
        turns.release()


def _regroup_records(connection: Connection) -> None:
    page = "SELECT id, record FROM {s}.executions WHERE id > $1::bytea ORDER BY id LIMIT 500"
    rewrite = """UPDATE {s}.executions SET record = new.record
        FROM unnest($1::bytea[], $2::bytea[]) AS new (id, record) WHERE executions.id = new.id"""
    after = b""
    while rows := connection.run((page, after))[0]:
        after = rows[-1][0]
        records = byteas(regrouped(record) for _, record in rows)
        connection.run((rewrite, byteas(id for id, _ in rows), records))
