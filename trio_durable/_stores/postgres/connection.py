"""One connection, on which any number of statements take one round trip, and its bounded waits.

Nothing here belongs to a session, so a pooler may give each transaction another: no statement is
named, and no setting outlasts its transaction.

This drives libpq's pipeline itself, through `psycopg.pq`, to decide where the Syncs go. The
server's idle timeout runs only after a Sync, so a process that froze halfway through sending a
batch would keep its locks for ever unless one came before each packet's worth. But each costs both
sides system calls, so there is none while no lock is held, or before a COMMIT.
"""

import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg import pq
from psycopg.abc import Buffer
from psycopg.adapt import Loader, Transformer

from ..._errors import StoreError

T = TypeVar("T")

Parameter = bytes | str | int | float | None
# SQL, then its parameters. Casts give the types: int is int8, and float is float8.
Statement = tuple[str, *tuple[Parameter, ...]]
Rows = list[tuple[Any, ...]]

COMMIT: Statement = ("COMMIT",)
ROLLBACK: Statement = ("ROLLBACK",)

_OLDEST_SERVER = 13

LOCK_TIMEOUT = "55P03"
CANCELLED = "57014"
DEADLOCK = "40P01"
READ_ONLY = "25006"
# The store's own code, for a writer that must forget all that it knew of the database.
OUT_OF_STEP = "40TD0"
# Lost connections, cancellations and shutdowns. A pooler reports a lost server as one of these.
_INTERRUPTED = ("08", "57")
_TRANSIENT = (*_INTERRUPTED, "40", "25P03", READ_ONLY, LOCK_TIMEOUT)

# With the headers of IPv6, TCP and TLS, this fits the smallest packet that IPv6 allows.
_PACKET_BYTES = 1150
# The most that the protocol adds to a statement, and to each of its values.
_STATEMENT_OVERHEAD, _VALUE_OVERHEAD = 50, 6

# A wait is cut into slices, between which it sees that the store has been closed.
_SLICE = 0.25
# An older libpq may leave the end of a TLS record in OpenSSL's buffer, where poll can't see it.
_TLS_SLICE = 0.005
# The part of a timeout that one connection may use up, since a new one may work.
_SILENCE = 2 / 3
# An attempt that is getting answers goes on when the time is up, while each comes this soon.
_PROMPT_ANSWER = 2.0

_INT4 = struct.Struct("!i").pack
_INT8 = struct.Struct("!q").pack
_FLOAT8 = struct.Struct("!d").pack
_SIZED_INT8 = struct.Struct("!iq").pack
_ARRAY_HEADER = struct.Struct("!5i").pack
_BYTEA_OID, _INT8_OID, _TEXT_OID = 17, 20, 25


class Fault(StoreError):
    """The server refused a statement or, if there is no SQLSTATE, didn't answer."""

    def __init__(self, message: str, sqlstate: str | None = None) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate

    @property
    def transient(self) -> bool:
        """Whether another try may go better."""
        return self.sqlstate is None or self.sqlstate.startswith(_TRANSIENT)

    @property
    def leaves_doubt(self) -> bool:
        """Whether a commit that was sent may have taken place all the same."""
        return self.sqlstate is None or self.sqlstate.startswith(_INTERRUPTED)


def closed() -> StoreError:
    """The error for any use of a closed store."""
    return StoreError("The PostgreSQL store is closed.")


class Timeout:
    """The seconds that one call may spend waiting.

    Only waiting counts, so a process that was busy or frozen has its time left. Until the first
    failure each answer restores the whole time, so a long job that makes progress isn't cut short.
    After it nothing does, or attempts that keep failing halfway would go on for ever.
    """

    def __init__(self, seconds: float, closing: threading.Event) -> None:
        self.seconds = self._usual = seconds
        self.waited = 0.0
        self._closing = closing
        self._failed = self._answering = False

    def extend(self, seconds: float) -> None:
        """Allow this much more than usual, however often it is asked."""
        self.seconds = self._usual + seconds

    def failed(self) -> None:
        """Note that an attempt has failed."""
        self._failed, self._answering = True, False

    def wait(self, ready: Callable[[float], object], limit: float | None = None) -> bool:
        """Call ``ready(seconds)`` until it is true, for ``limit`` or else the time left."""
        left = self.seconds - self.waited if limit is None else limit
        while True:
            if self._closing.is_set():
                raise closed()
            began = time.monotonic()
            is_ready = ready(max(0.0, min(left, _SLICE)))
            # A slice that took far longer means that this process was stopped meanwhile.
            elapsed = min(time.monotonic() - began, _SLICE * 4)
            self.waited += elapsed
            left -= elapsed
            if is_ready or left <= 0:
                return bool(is_ready)

    def wait_for_answer(self, ready: Callable[[float], object]) -> None:
        """Wait on a connection, and raise `TimeoutError` if it should be given up."""
        limit = max(self.seconds - self.waited, _PROMPT_ANSWER if self._answering else 0)
        if not self.wait(ready, min(limit, self._usual * _SILENCE)):
            raise TimeoutError("the server didn't answer")
        self._answering = True
        if not self._failed:
            self.waited = 0.0

    def call(self, work: Callable[[], T], discard: Callable[[T], object] = lambda _: None) -> T:
        """Run work that can't be interrupted on a thread, and abandon it if the time runs out."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="trio_durable connect", daemon=True).start()
        try:
            if not self.wait(lambda seconds: wait([future], seconds).done):
                raise TimeoutError("the server didn't answer")
        except BaseException:
            future.add_done_callback(lambda done: done.exception() or discard(done.result()))
            raise
        return future.result()


def _array(oid: int, elements: list[bytes]) -> bytes:
    return _ARRAY_HEADER(1, 0, oid, len(elements), 1) + b"".join(elements)


def byteas(values: Iterable[bytes]) -> bytes:
    """A ``bytea[]`` parameter."""
    return _array(_BYTEA_OID, [_INT4(len(value)) + value for value in values])


def texts(values: Iterable[str]) -> bytes:
    """A ``text[]`` parameter."""
    return _array(_TEXT_OID, [_INT4(len(value)) + value for value in map(str.encode, values)])


def int8s(values: Iterable[int]) -> bytes:
    """An ``int8[]`` parameter."""
    return _array(_INT8_OID, [_SIZED_INT8(8, value) for value in values])


def _binary(value: Parameter) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode()
    return _INT8(value) if isinstance(value, int) else _FLOAT8(value)


class _Utf8(Loader):
    """Text passes unconverted in both directions, so any id fits a database of any encoding."""

    format = pq.Format.BINARY

    def load(self, data: Buffer) -> str:
        return str(data, "utf-8", "replace")


class Connection:
    """A connection. Every failure is a `Fault`, chained to nothing that knows the password."""

    def __init__(
        self, driver: psycopg.Connection[Any], timeout: Timeout, redact: Callable[[str], str]
    ) -> None:
        self._redact = redact
        self._driver = driver
        self._pgconn = driver.pgconn
        driver.adapters.register_loader("text", _Utf8)
        self._loader = Transformer(driver)
        self._lock = threading.RLock()
        # A duplicate, so that `interrupt` can't hit a descriptor that libpq has given back.
        self._socket = socket.socket(fileno=os.dup(self._pgconn.socket))
        self._slice = _TLS_SLICE if self._pgconn.ssl_in_use else _SLICE
        self._pgconn.nonblocking = 1
        self._pgconn.enter_pipeline_mode()
        self.timeout = timeout
        """The timeout of the call that is using the connection."""
        self.closed = False
        self.snapshot = ""
        """The snapshot at the start of its latest transaction."""
        self.is_direct = False
        """Whether its session is its own. A pooler greets its clients with a pid of its making."""

    def fileno(self) -> int:
        """The socket, which is readable when there may be notifications."""
        return self._socket.fileno()

    def check_server(self) -> None:
        """Refuse a standby, which would refuse writes for ever, and give old data."""
        if (major := self._pgconn.server_version // 10000) < _OLDEST_SERVER:
            raise StoreError(f"The server runs PostgreSQL {major}. Use {_OLDEST_SERVER} or later.")
        [[(is_standby, pid)]] = self.run(("SELECT pg_is_in_recovery(), pg_backend_pid()",))
        if is_standby:
            raise Fault("the server is a standby; give the address of the primary")
        self.is_direct = pid == self._pgconn.backend_pid

    @property
    def in_transaction(self) -> bool:
        """Whether a transaction is open, or has failed and awaits its rollback."""
        return not self.closed and self._pgconn.transaction_status != pq.TransactionStatus.IDLE

    def is_usable(self) -> bool:
        """Whether it is still open, as far as can be told without a round trip."""
        with self._lock:
            try:
                while not self.closed and self._poll(select.POLLIN, 0):
                    self._pgconn.consume_input()
            except psycopg.Error:
                self.close()
            return not self.closed

    def run(self, *statements: Statement) -> list[Rows]:
        """The rows of each statement, or the first one's refusal.

        What follows a `COMMIT` is only a hint. It gives no rows, and its refusal is ignored.
        """
        needed = statements.index(COMMIT) + 1 if COMMIT in statements else len(statements)
        encoded = [(sql.encode(), list(map(_binary, values))) for sql, *values in statements]
        with self._lock:
            if self.closed:
                raise Fault("Lost the connection to PostgreSQL.")
            try:
                results = self._exchange(encoded, needed)
            except (psycopg.Error, OSError, StoreError) as error:
                reason = self._redact(str(error))
            except BaseException:
                self.close()
                raise
            else:
                return self._all_rows(results[:needed])
            self.close()
        raise Fault(f"Lost the connection to PostgreSQL: {reason}")

    def _exchange(
        self, statements: list[tuple[bytes, list[bytes | None]]], needed: int
    ) -> list[Any]:
        pgconn = self._pgconn
        unsynced = syncs = 0
        # For each result to come, whether it is only that of parsing.
        parsing: list[bool] = []
        # A transaction's first statement follows BEGIN and its settings.
        lockless = 0 if self.in_transaction else 3
        for place, (sql, values) in enumerate(statements):
            formats = [pq.Format.BINARY] * len(values)
            size = 0
            if lockless <= place < needed and sql != b"COMMIT":
                size = _STATEMENT_OVERHEAD + len(sql)
                size += sum([_VALUE_OVERHEAD + len(value or b"") for value in values])
            if size and unsynced and unsynced + size > _PACKET_BYTES:
                pgconn.pipeline_sync()
                unsynced, syncs = 0, syncs + 1
            if size > _PACKET_BYTES and values:
                pgconn.send_prepare(b"", sql)
                pgconn.pipeline_sync()
                pgconn.send_query_prepared(b"", values, formats, 1)
                parsing += [True, False]
                syncs += 1
            else:
                pgconn.send_query_params(sql, values, None, formats, 1)
                parsing.append(False)
            # The statements before the first lock may have filled a packet.
            unsynced += size or _PACKET_BYTES
        pgconn.pipeline_sync()
        results = zip(parsing, self._receive(syncs + 1), strict=True)
        return [it for parsed, it in results if not parsed or it.status != pq.ExecStatus.COMMAND_OK]

    def _receive(self, syncs: int) -> list[Any]:
        pgconn = self._pgconn
        while pgconn.flush():
            self._await(select.POLLIN | select.POLLOUT)
        results = []
        while syncs:
            while pgconn.is_busy():
                self._await(select.POLLIN)
            result = pgconn.get_result()
            if pgconn.status == pq.ConnStatus.BAD:
                raise ConnectionError(pgconn.get_error_message())
            if result is None:
                continue
            if result.status == pq.ExecStatus.PIPELINE_SYNC:
                syncs -= 1
            else:
                results.append(result)
        return results

    def _poll(self, events: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, events)
        return bool(poller.poll(seconds * 1000))

    def _await(self, events: int) -> None:
        def ready(seconds: float) -> bool:
            has_moved = self._poll(events, min(seconds, self._slice))
            self._pgconn.consume_input()
            return has_moved or (events == select.POLLIN and not self._pgconn.is_busy())

        self.timeout.wait_for_answer(ready)

    def _all_rows(self, results: list[Any]) -> list[Rows]:
        try:
            return [self._rows(result) for result in results]
        except Fault as fault:
            if fault.sqlstate == READ_ONLY:
                # A session that began in a read-only spell stays read-only after it. Merely
                # disconnecting would leave it in a pooler, to be given to us again.
                with suppress(Fault):
                    self.run(ROLLBACK, ("SELECT pg_terminate_backend(pg_backend_pid())",))
                self.close()
            raise

    def _rows(self, result: Any) -> Rows:
        if result.status in (pq.ExecStatus.COMMAND_OK, pq.ExecStatus.EMPTY_QUERY):
            return []
        if result.status == pq.ExecStatus.TUPLES_OK:
            self._loader.set_pgresult(result)
            return self._loader.load_rows(0, result.ntuples, tuple)
        sqlstate = result.error_field(pq.DiagnosticField.SQLSTATE)
        # Only the primary message: the detail can quote stored values.
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        reason = self._redact(message.decode(errors="replace"))
        raise Fault(f"PostgreSQL refused: {reason}", sqlstate and sqlstate.decode())

    def notifications(self) -> list[bytes]:
        """The payloads that have arrived, without waiting."""
        with self._lock, suppress(psycopg.Error):
            self._pgconn.consume_input()
            return [notice.extra for notice in iter(self._pgconn.notifies, None)]
        raise Fault("Lost the connection to PostgreSQL.")

    def rollback(self) -> None:
        """End any open transaction, by closing the connection if need be."""
        with self._lock:
            if self.in_transaction:
                try:
                    self.run(ROLLBACK)
                except Fault:
                    self.close()

    def keep_alive(self, timeout: Timeout) -> None:
        """From another thread, restart the idle timeout of a transaction whose thread is busy."""
        if not self._lock.acquire(blocking=False):
            return
        usual, self.timeout = self.timeout, timeout
        try:
            if self.in_transaction:
                self.run(("",))
        except Fault:
            self.close()
        finally:
            self.timeout = usual
            self._lock.release()

    def interrupt(self) -> None:
        """From any thread, make the present and every later `run` fail."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Disconnect."""
        with self._lock:
            self.closed = True
            self._driver.close()
            self._socket.close()
