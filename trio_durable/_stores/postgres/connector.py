"""What all the threads of a store share: connections, the database's clock, and retries."""

import math
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_attempts

from ..._backoff import Backoff
from ..._errors import StoreError
from ..interface import TIMEOUT_SECONDS, Busy, Unavailable
from .address import Address
from .connection import LOCK_TIMEOUT, Connection, Fault, Rows, Statement, Timeout, closed

T = TypeVar("T")

LOCK_WAIT = "5s"

NOW = "date_part('epoch', clock_timestamp())"

# A writer must see what the last holder of each lock stored, whatever the server's default.
WRITING = "BEGIN ISOLATION LEVEL READ COMMITTED"
READING = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY"

# These are set for each transaction, so that a pooler's next client doesn't inherit them. Every
# query is written for one index, which the planner must use even if it finds the table empty.
_SETTINGS = f"""
SELECT {NOW}, pg_current_snapshot()::text,
    set_config('search_path', $2::text, true),
    set_config('synchronous_commit', CASE current_setting('synchronous_commit')
        WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true),
    set_config('idle_in_transaction_session_timeout', $1::text, true),
    set_config('tcp_user_timeout', $1::text, true),
    set_config('lock_timeout', '{LOCK_WAIT}', true),
    set_config('statement_timeout', '0', true),
    CASE WHEN current_setting('transaction_timeout', true) <> '0'
        THEN set_config('transaction_timeout', '0', true) END,
    set_config('plan_cache_mode', 'force_generic_plan', true),
    set_config('enable_seqscan', 'off', true),
    set_config('enable_bitmapscan', 'off', true),
    set_config('max_parallel_workers_per_gather', '0', true),
    set_config('jit', 'off', true)
"""
# A reader locks no rows, so a slow one does little harm.
_READER_IDLE_SECONDS = 600


class Connector:
    """The way to one store's database."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.closing = threading.Event()
        self._offset = -math.inf
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._lock = threading.Lock()

    def now(self) -> float:
        """The database's clock."""
        return time.monotonic() + self._offset

    def timeout(self, seconds: float | None = None) -> Timeout:
        """The bound for one call."""
        return Timeout(seconds or TIMEOUT_SECONDS, self.closing)

    def connect(self, timeout: Timeout) -> Connection:
        """A new connection to the first of the URL's hosts that is a primary. `close` ends it."""
        parameters: dict[str, Any] = self.address.parameters
        reasons = []
        try:
            for host in timeout.call(partial(conninfo_attempts, parameters)):
                try:
                    return self._connect_to(host, timeout)
                except (psycopg.Error, Fault) as error:
                    reasons.append(str(error))
        # A RuntimeError means that no thread could be started, which may pass too.
        except (psycopg.Error, OSError, UnicodeError, RuntimeError) as error:
            reasons.append(str(error))
        # Outside the handlers, whose errors may know the password.
        raise Fault(f"Can't connect to PostgreSQL: {self.address.redact('; '.join(reasons))}")

    def _connect_to(self, host: dict[str, Any], timeout: Timeout) -> Connection:
        driver = timeout.call(
            lambda: psycopg.connect(autocommit=True, **host), discard=psycopg.Connection.close
        )
        connection = Connection(self.address, driver, timeout)
        try:
            with self._lock:
                self.check_open()
                self._connections.add(connection)
            connection.check_server()
        except BaseException:
            connection.close()
            raise
        return connection

    def begin(self, connection: Connection, mode: str, *statements: Statement) -> list[Rows]:
        """Open a transaction and run its first statements, checking the clock on the way.

        The connection then has a ``snapshot`` from before them.
        """
        idle = self.address.term if mode == WRITING else _READER_IDLE_SECONDS
        asked = time.monotonic()
        settings = (_SETTINGS, str(int(idle * 1000)), f'"{self.address.schema}", pg_temp')
        _, [(clock, connection.snapshot, *_)], *results = connection.run(
            (mode,), settings, *statements
        )
        answered = time.monotonic()
        # The clock was read between those two moments. Moving no further than that requires
        # keeps a slow answer from shaking `now`.
        self._offset = min(max(self._offset, clock - answered), clock - asked)
        return results

    def persist(self, attempt: Callable[[], T], timeout: Timeout) -> T:
        """Repeat an attempt through transient faults and held locks, until the time is up."""
        backoff = Backoff(0.005, 0.5)
        reason = None
        while True:
            self.check_open()
            try:
                return attempt()
            except (Fault, Busy) as failure:
                self.check_open()
                if isinstance(failure, Fault) and not failure.transient:
                    raise StoreError(str(failure)) from None
                timeout.failed()
                if isinstance(failure, Busy) or failure.sqlstate == LOCK_TIMEOUT:
                    timeout.extend(self.address.lease)  # A frozen worker keeps its locks that long.
                allowed = timeout.seconds
                # An attempt that the time cut short says less than the one before.
                reason = reason if reason and timeout.waited >= allowed else str(failure)
                timeout.wait(self.closing.wait, min(backoff.next(), allowed - timeout.waited))
                if timeout.waited >= allowed:
                    raise Unavailable(f"Gave up after {allowed:g} s. {reason}") from None

    def check_open(self) -> None:
        """Refuse to go on with a closed store."""
        if self.closing.is_set():
            raise closed()

    def close(self) -> None:
        """End every connection, and all waiting."""
        with self._lock:
            self.closing.set()
            connections = list(self._connections)
        for connection in connections:
            connection.interrupt()
        for connection in connections:
            connection.close()


class Line:
    """One connection, made when it is needed, at which a store's calls take turns."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._turn = threading.Lock()
        self.connection: Connection | None = None

    def call(self, use: Callable[[Connection], T], timeout: Timeout) -> T:
        """Wait for a turn, on the caller's own time, and then `persist`."""
        if not timeout.wait(lambda seconds: self._turn.acquire(timeout=seconds)):
            raise Unavailable(
                f"Gave up after {timeout.seconds:g} s behind other calls that wait for PostgreSQL."
            )
        try:
            return self.persist(use, timeout)
        finally:
            self._turn.release()

    def persist(self, use: Callable[[Connection], T], timeout: Timeout) -> T:
        """During a turn, use the connection until that works. It is left outside a transaction."""

        def attempt() -> T:
            # A commit sent on a connection that is known to be lost would be in doubt for nothing.
            if self.connection is None or not self.connection.is_usable():
                self.connection = self._connector.connect(timeout)
            connection = self.connection
            connection.timeout = timeout
            try:
                return use(connection)
            finally:
                connection.rollback()

        return self._connector.persist(attempt, timeout)
