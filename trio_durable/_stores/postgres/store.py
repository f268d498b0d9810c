"""The PostgreSQL store: which connection does what, and what is tried again."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
import outcome

from ..._errors import StoreError
from ..._records.execution import FORMAT
from .. import upgrades
from ..cipher import Cipher
from ..encryption import reveal
from ..interface import ORPHANS, WORK, Busy, CommitInDoubt, Reader, Store, Tickets, Transaction
from .commit import NO_STAMP, Receipts, send
from .connection import (
    COMMIT,
    DEADLOCK,
    LOCK_TIMEOUT,
    OUT_OF_STEP,
    ROLLBACK,
    Connection,
    Fault,
    Timeout,
)
from .connector import READING, WRITING, Connector, Line, parse_address
from .heartbeat import Heartbeat
from .reader import NO_LIMIT, PostgresReader, Scan
from .schema import ensure_schema, replace_old_tables
from .session import Cache, Lock, Session
from .transaction import Means, PostgresTransaction

T = TypeVar("T")

_UNREGISTER_TIMEOUT = 2.0
# The server ends a write that is silent for a term, which may be a fraction of a second. The
# heartbeat keeps a busy write from that, but it hasn't started while a store is opened or upgraded.
_LONG_IDLE_TIMEOUT = "SET LOCAL idle_in_transaction_session_timeout = '60s'"
_COUNT_UPGRADED = "INSERT INTO writers VALUES ('upgrade', 0, $1::json, now())"

# Misses that a first pass fetches one at a time, and the passes after which all are.
_FIRST_TRIPS = 4
_MOST_PASSES = 12
# After a wrong guess, others are changing the same executions. So many writes then load theirs.
_WARY_WRITES = 8


class PostgresStore(Store):
    """A store in one schema of a PostgreSQL database.

    It uses one connection to listen and renew leases, one to write, and one to read.

    :param url: A ``postgresql://`` URL for libpq, which may also have the options ``lease``
        (seconds, 15 by default) and ``schema`` (``trio_durable``).
    :param create: Whether to make the store if it isn't there.
    :param upgrade: The keys with which to upgrade an older format. With None it is refused.
    :raises StoreError: if the URL is bad, the server can't be reached, or the schema holds
        anything but a store of this format.
    """

    def __init__(self, url: str, *, create: bool = True, upgrade: Cipher | None = None) -> None:
        self._connector = connector = Connector(parse_address(url))
        self._heartbeat = Heartbeat(connector, self._hear, self._keep_write_alive)
        self._receipts = Receipts(connector)
        self._tickets = Tickets()
        self._cache = Cache()
        self._wary = 0
        self._listener: Callable[[set[int]], None] | None = None
        self._writer, self._reader = Line(connector), Line(connector)
        try:
            timeout = connector.timeout()
            opening = partial(self._open, timeout, create=create, cipher=upgrade)
            self._heartbeat.start(connector.persist(opening, timeout))
        except BaseException as error:
            connector.close()
            if isinstance(error, Fault):
                raise StoreError(f"Can't open the store. {error}") from None
            raise

    def _open(self, timeout: Timeout, *, create: bool, cipher: Cipher | None) -> Connection:
        """Make, check or upgrade the store. Only a clash over locks is worth another attempt."""
        connection = None
        try:
            connection = self._connector.connect(timeout)
            self._connector.begin(connection, WRITING, (_LONG_IDLE_TIMEOUT,))
            found = ensure_schema(connection, self._connector.address.schema, create=create)
            if found < FORMAT:
                self._upgrade(connection, found, cipher)
            connection.run(COMMIT)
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
        session = Session(self._connector, connection, Cache(), alone=True)
        session.begun = True
        means = Means(self._tickets, self._heartbeat, partial(reveal, cipher) if cipher else None)
        txn = PostgresTransaction(session, means)
        replace_old_tables(txn, found)
        upgrades.upgrade(txn, found, cipher=cipher, spill=txn.spill, store=name)
        txn.spill()
        txn.run((_COUNT_UPGRADED, msgspec.json.encode(dict(txn.count_changes()))))

    def __repr__(self) -> str:
        return f"<PostgresStore in schema {self._connector.address.schema!r}>"

    def now(self) -> float:
        """The database's clock, carried forward on this host's own."""
        return self._connector.now()

    def read(self, query: Callable[[Reader], T]) -> T:
        """Run a query on one snapshot, reconnecting if need be."""

        def attempt(connection: Connection, hasty: bool = True) -> T:
            reader = PostgresReader(self._connector, connection, hasty=hasty)
            result = outcome.capture(query, reader)
            if reader.moved:
                connection.rollback()
                return attempt(connection, hasty=False)
            if reader.fault:
                raise reader.fault
            return result.unwrap()

        return self._reader.call(attempt, self._connector.timeout())

    def write(self, change: Callable[[Transaction], T], ids: Collection[str] = ()) -> T:
        """Run a change and commit it exactly once, through contention and lost connections."""
        return self._write(change, set(ids), alone=False)

    def write_alone(self, change: Callable[[Transaction], T]) -> T:
        """Run a change while every other writer waits."""
        return self._write(change, set(), alone=True)

    def _write(self, change: Callable[[Transaction], T], ids: set[str], *, alone: bool) -> T:
        def attempt(connection: Connection) -> outcome.Outcome[T]:
            if life := self._receipts.prepare(connection):
                self._cache = Cache(life)
            try:
                return self._until_it_stands(change, ids, alone, connection)
            except Fault as fault:
                if fault.sqlstate == OUT_OF_STEP:
                    self._receipts.start_over()
                raise

        return self._writer.call(attempt, self._connector.timeout()).unwrap()

    def _until_it_stands(
        self, change: Callable[[Transaction], T], ids: set[str], alone: bool, connection: Connection
    ) -> outcome.Outcome[T]:
        """Guess first. If that fails, take the locks and load, so that nobody can get between."""
        self._cache.expire()
        locks: set[Lock] = set()
        scans: list[Scan] = []
        first = True
        while True:
            session = Session(self._connector, connection, self._cache, alone=alone)
            if not first:
                session.open_with(locks, scans)
            elif alone:
                session.run()
            elif self._wary and ids:
                self._wary -= 1
                session.load(ids)
            txn, result = self._decide(change, session, ids, guessing=first and not alone)
            failure = result.error if isinstance(result, outcome.Error) else None
            if not txn.blocked:
                try:
                    stands = self._conclude(txn, session, failed=failure is not None)
                except Fault as fault:
                    if fault.sqlstate != LOCK_TIMEOUT or alone:
                        raise
                    return outcome.Error(
                        Busy(f"Another session of the database has a lock. {fault}")
                    )
                if stands and isinstance(failure, Busy):
                    raise failure
                if stands:
                    return result
                self._wary = _WARY_WRITES
            connection.rollback()
            self._cache.forget([lock for lock in txn.locks if isinstance(lock, str)])
            locks |= txn.locks
            first, scans = False, txn.scans

    def _decide(
        self, change: Callable[[Transaction], T], session: Session, ids: set[str], *, guessing: bool
    ) -> tuple[PostgresTransaction, outcome.Outcome[T]]:
        """Run the change until a pass of it misses nothing."""

        def run(txn: PostgresTransaction) -> T:
            result = change(txn)
            txn.prepare()
            return result

        means = Means(self._tickets, self._heartbeat, self.reveal)
        trips, passes = NO_LIMIT if session.alone else _FIRST_TRIPS, 0
        while True:
            txn = PostgresTransaction(session, means, ids, guessing=guessing, trips=trips)
            result = outcome.capture(run, txn)
            if session.fault:
                raise session.fault
            if isinstance(result, outcome.Error) and not isinstance(result.error, Exception):
                raise result.error
            if txn.blocked or not (missed := txn.fetch_misses()):
                return txn, result
            # Many misses at once are a wide batch. A few are a chain, in which each needs the last.
            passes += 1
            trips = 0 if missed > 2 * _FIRST_TRIPS else 2 * trips + _FIRST_TRIPS
            if passes >= _MOST_PASSES:
                trips = NO_LIMIT

    def _conclude(self, txn: PostgresTransaction, session: Session, *, failed: bool) -> bool:
        """Commit a pass, or only check it if it stores nothing. Say whether its premises stood."""
        if failed or not (txn.has_edits or txn.topics):
            if txn.premises and not session.alone:
                if not session.run(txn.premises.check(session), ROLLBACK)[0][0][0]:
                    return False
                if not failed:
                    txn.remember()
            return True
        receipts = self._receipts
        stamp = receipts.stamp(txn.count_changes()) if txn.has_edits else NO_STAMP
        payloads = self._heartbeat.payloads(txn.topics)
        edits = txn.edits.statements(stamp, payloads, patient=session.alone)
        ending = self._heartbeat.commit_and_notify(payloads)
        try:
            stored = send(session, txn.premises.check(session), edits, ending)
        except Fault as fault:
            if not (fault.leaves_doubt and txn.has_edits):
                receipts.settle(committed=False)
                raise
            session.connection.rollback()
            if not self._committed_after_all(session.connection.timeout):
                raise
            stored = True
        receipts.settle(committed=stored)
        if stored and session.alone:
            self._cache = Cache(self._cache.life)
        elif stored:
            txn.remember()
        return stored

    def _committed_after_all(self, timeout: Timeout) -> bool:
        timeout.failed()
        try:
            return self._writer.persist(self._receipts.committed, timeout)
        except StoreError as error:
            raise CommitInDoubt(
                "PostgreSQL didn't answer a commit, and whether it took place can't be learned. "
                f"{error}"
            ) from None

    def _keep_write_alive(self, timeout: Timeout) -> None:
        if writer := self._writer.connection:
            writer.keep_alive(timeout)

    def register(self) -> str:
        """Start a lease, which the store's thread renews."""
        worker = os.urandom(8).hex()
        self._reader.call(partial(self._heartbeat.register, worker), self._connector.timeout())
        return worker

    def unregister(self, worker: str) -> None:
        """End a lease. If the server can't be told soon, the lease runs out instead."""
        self._heartbeat.stop_renewing(worker)
        end = partial(self._heartbeat.end_lease, worker)
        with suppress(StoreError):
            self._reader.call(end, self._connector.timeout(_UNREGISTER_TIMEOUT))

    def workers(self) -> set[str]:
        """The workers that have a lease."""

        def ask(connection: Connection) -> set[str]:
            rows, _ = self._connector.begin(connection, READING, self._heartbeat.living(), COMMIT)
            return {name for (name,) in rows}

        return self._reader.call(ask, self._connector.timeout())

    def tenure(self, worker: str) -> int | None:
        """What this process can prove of a worker's lease, with no round trip."""
        return self._heartbeat.leases.tenure(worker)

    def listen(self, callback: Callable[[set[int]], None]) -> None:
        """Report announcements, and both `WORK` and `ORPHANS` after any may have been missed."""
        self._listener = callback

    def _hear(self, topics: set[int]) -> None:
        if WORK in topics:
            self._cache.heard_news = True
        if ORPHANS in topics:
            self._cache.searched_beside = None
        if self._listener:
            self._listener(topics)

    def close(self) -> None:
        """Disconnect. Reads and writes that are waiting on other threads fail."""
        self._connector.close()
        self._heartbeat.join()
