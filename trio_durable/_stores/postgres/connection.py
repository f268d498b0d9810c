"""One connection, on which any number of statements take one round trip.

This drives libpq's pipeline itself, through `psycopg.pq`, to decide where the Syncs go. The
server's idle timeout runs only after a Sync, so a process that froze halfway through sending a
batch would keep its locks for ever unless one followed every statement. But each costs both sides
system calls, so a batch that fits one packet, and can't stop halfway, has one at its end only.
"""

import hashlib
import os
import select
import socket
import struct
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer

from ..._errors import StoreError
from .address import Address
from .timeout import Timeout

Parameter = bytes | str | int | float | None
# SQL, then its parameters. `{s}` is the schema. Casts give the types: int is int8, float float8.
Statement = tuple[str, *tuple[Parameter, ...]]
Rows = list[tuple[Any, ...]]

LOCK_TIMEOUT = "55P03"
CANCELLED = "57014"
DEADLOCK = "40P01"
READ_ONLY = "25006"
# Lost connections, deadlocks, shutdowns, and a primary that has become a standby.
_TRANSIENT = ("08", "40", "57", "25P03", READ_ONLY, LOCK_TIMEOUT)
# A prepared statement is there already, or has gone: this isn't the session that we last spoke to.
_SESSION_CHANGED = (b"42P05", b"26000")

# With the headers of IPv6, TCP and TLS, this fits the smallest packet that IPv6 allows.
_PACKET_BYTES = 1150
# The most that the protocol adds to a statement, with its name, and to each of its values.
_STATEMENT_OVERHEAD, _VALUE_OVERHEAD = 50, 6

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
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, int):
        return _INT8(value)
    if isinstance(value, float):
        return _FLOAT8(value)
    return value


class Connection:
    """A connection. Every failure is a `Fault`, chained to nothing that knows the password."""

    def __init__(self, address: Address, driver: psycopg.Connection[Any], timeout: Timeout) -> None:
        self._address = address
        self._driver = driver
        self._pgconn = self._driver.pgconn
        self._loader = Transformer(self._driver)
        self._prepared: dict[str, bytes] = {}
        self._lock = threading.RLock()
        # A duplicate, so that `interrupt` can't hit a descriptor that libpq has given back.
        self._socket = socket.socket(fileno=os.dup(self._pgconn.socket))
        self._pgconn.nonblocking = 1
        self._pgconn.enter_pipeline_mode()
        self.timeout = timeout
        """The timeout of the call that is using the connection."""
        self.closed = False

    def fileno(self) -> int:
        """The socket, which is readable when there may be notifications."""
        return self._socket.fileno()

    @property
    def in_transaction(self) -> bool:
        """Whether a transaction is open, or has failed and awaits its rollback."""
        return not self.closed and self._pgconn.transaction_status != pq.TransactionStatus.IDLE

    def run(self, *statements: Statement) -> list[Rows]:
        """The rows of each statement, or the first one's refusal."""
        encoded = [(sql, [_binary(value) for value in values]) for sql, *values in statements]
        with self._lock:
            if self.closed:
                raise Fault("Lost the connection to PostgreSQL.")
            try:
                results = self._exchange(encoded)
            except (psycopg.Error, OSError, StoreError) as error:
                reason = self._address.redact(str(error))
            except BaseException:
                self.close()
                raise
            else:
                return self._all_rows(results)
            self.close()
        raise Fault(f"Lost the connection to PostgreSQL: {reason}")

    def _exchange(self, statements: Sequence[tuple[str, list[bytes | None]]]) -> list[Any]:
        names = self._prepared
        preparing: dict[int, str] = {}
        sent = 0
        in_one_packet = self._fit_one_packet(statements)
        for sql, values in statements:
            formats = [pq.Format.BINARY] * len(values)
            if not values:
                self._pgconn.send_query_params(self._expand(sql), None, None, None, 1)
            else:
                if sql not in names:
                    command = self._expand(sql)
                    names[sql] = hashlib.sha256(command).hexdigest()[:16].encode()
                    self._pgconn.send_prepare(names[sql], command)
                    preparing[sent] = sql
                    sent += 1
                self._pgconn.send_query_prepared(names[sql], values, formats, 1)
            sent += 1
            if not in_one_packet or sent == len(statements):
                self._pgconn.pipeline_sync()
        results = []
        for index, result in enumerate(self._receive(1 if in_one_packet else len(statements))):
            if index not in preparing:
                results.append(result)
            elif result.status != pq.ExecStatus.COMMAND_OK:
                del names[preparing[index]]
                results.append(result)
        return results

    def _fit_one_packet(self, statements: Sequence[tuple[str, list[bytes | None]]]) -> bool:
        size = 0
        for sql, values in statements:
            # One that has no values is sent as text. So, once, is one that must be prepared.
            if values and sql not in self._prepared:
                return False
            size += _STATEMENT_OVERHEAD + (0 if values else len(self._expand(sql)))
            size += sum([_VALUE_OVERHEAD + len(value or b"") for value in values])
        return 0 < size <= _PACKET_BYTES

    def _expand(self, sql: str) -> bytes:
        return sql.replace("{s}", f'"{self._address.schema}"').encode()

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

    def _await(self, events: int) -> None:
        poller = select.poll()
        poller.register(self._socket, events)
        self.timeout.wait_for_answer(lambda seconds: poller.poll(seconds * 1000))
        self._pgconn.consume_input()

    def _all_rows(self, results: list[Any]) -> list[Rows]:
        try:
            return [self._rows(result) for result in results]
        except Fault as fault:
            if fault.sqlstate == READ_ONLY:
                # A session that began in a read-only spell stays read-only after it. Merely
                # disconnecting would leave it in a pooler, to be given to us again.
                with suppress(Fault):
                    self.run(("ROLLBACK",), ("SELECT pg_terminate_backend(pg_backend_pid())",))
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
        reason = self._address.redact(message.decode(errors="replace"))
        if sqlstate in _SESSION_CHANGED:
            reason += (
                ". A pooler seems to be sharing the connection. Put it in session mode, or connect "
                "to the server directly."
            )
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
                    self.run(("ROLLBACK",))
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
