"""A transaction's locks, taken so that no two transactions can wait for each other.

Only the locks known at the start are waited for, in one order: names, stored ids, absent ids.
If a later one is taken, the transaction becomes a *discovery pass*: it lets go of everything and
runs on without locks, only to learn which others it needs. The next attempt takes them all first.
"""

import time
import zlib
from collections.abc import Collection

import attrs

from ..._errors import StoreError
from ..._records import keys
from ..._records.execution import Execution, Status
from ..damage import ORIGINAL
from .changes import Changes
from .connection import CANCELLED, LOCK_TIMEOUT, Connection, Fault, Rows, Statement, byteas, int8s
from .connector import LOCK_WAIT, READING, WRITING, Connector
from .reader import PostgresReader, decode, fetch_value, fetch_values
from .schema import WRITERS_LOCK, lock_space

# Names share this many advisory locks, so no batch can fill the server's lock table.
_NAME_BUCKETS = 4096
# A discovery pass may read what contradicts its earlier reads, and send a change round in circles.
_LONGEST_DISCOVERY = 2.0

_LOCK_NAMES = """
SELECT pg_advisory_xact_lock($1::int8::int4, bucket::int4) FROM unnest($2::int8[]) bucket
"""
_JOIN_WRITERS = f"SELECT pg_advisory_xact_lock_shared($1::int8::int4, {WRITERS_LOCK})"
_EXCLUDE_WRITERS = f"SELECT pg_advisory_xact_lock($1::int8::int4, {WRITERS_LOCK})"
_TRY_NAME = "SELECT pg_try_advisory_xact_lock($1::int8::int4, $2::int8::int4)"
# Gives each id's record, and whether it has one that had to be passed over.
_FETCH = """
SELECT (SELECT record FROM {s}.executions WHERE id = wanted %s), %s FROM unnest($1::bytea[]) wanted
"""
_PEEK = _FETCH % ("", "false")
_LOCK_ROWS = _FETCH % ("FOR UPDATE", "false")
_TRY_ROWS = _FETCH % (
    "FOR UPDATE SKIP LOCKED",
    "(SELECT true FROM {s}.executions WHERE id = wanted)",
)
# An absent id has no row to lock. An uncommitted entry in a unique index does as well.
_RESERVE = "INSERT INTO {s}.reservations SELECT unnest($1::bytea[]) ON CONFLICT DO NOTHING"
_RELEASE = "DELETE FROM {s}.reservations WHERE id = ANY($1::bytea[])"
_SET_LOCK_WAIT = "SELECT set_config('lock_timeout', $1::text, true)"


@attrs.define
class Wanted:
    """The locks that the attempts of one write have asked for."""

    ids: set[str]
    buckets: set[int] = attrs.Factory(set)
    alone: bool = False


class LockingView(PostgresReader):
    """The part of a transaction that locks executions and names."""

    mode = WRITING

    def __init__(self, connector: Connector, connection: Connection, wanted: Wanted) -> None:
        PostgresReader.__init__(self, connector, connection)
        self.discovering = False
        self._discovery_ends = 0.0
        self._wanted = wanted
        self._space = lock_space(connector.address.schema)
        # Each execution that was asked for, as the caller has it. None means that the id is free.
        self._locked: dict[str, Execution | None] = {}
        # The status under which each stored one is counted. The commit adjusts the counts by it.
        self._stored: dict[str, Status] = {}
        self._changes = Changes()
        self._reserved: list[str] = []
        self._buckets = set(wanted.buckets)

    def run(self, *statements: Statement) -> list[Rows]:
        """The rows of each statement, unless a discovery pass has gone on too long."""
        if self.discovering and time.monotonic() > self._discovery_ends:
            raise StoreError("The transaction met another's lock, and will start over.")
        return super().run(*statements)

    def _first_locks(self) -> list[Statement]:
        if self.discovering:
            return []
        return [(_EXCLUDE_WRITERS if self._wanted.alone else _JOIN_WRITERS, self._space)]

    def take_known_locks(self) -> None:
        """Wait for every lock that is known to be wanted."""
        statements: list[Statement] = []
        if self._buckets:
            statements.append((_LOCK_NAMES, self._space, int8s(sorted(self._buckets))))
        if ids := sorted(self._wanted.ids):
            rows = self.run(*statements, (_LOCK_ROWS, _array(ids)))[-1]
            self._reserve(self._keep(ids, rows), wait=True)
        elif statements or self._wanted.alone:
            self.run(*statements)
        self.now = self._connector.now()

    def execution(self, id: str) -> Execution | None:
        """See `Transaction`."""
        if id not in self._locked:
            self._lock_late([id])
        return self._locked[id]

    def lock(self, name: bytes) -> None:
        """See `Transaction.lock`."""
        self._wanted.buckets.add(_bucket(name))
        if not self.try_lock(name):
            self._start_discovery()

    def try_lock(self, name: bytes) -> bool:
        """See `Transaction.try_lock`."""
        bucket = _bucket(name)
        if bucket not in self._buckets and not (self.discovering or self._wanted.alone):
            # A limiter or a schedule is locked by the key of its record, which is read next.
            [(taken,)], [(value,)] = self.run((_TRY_NAME, self._space, bucket), fetch_value(name))
            if not taken:
                return False
            self._prefetched[name] = value
            self._buckets.add(bucket)
        return True

    def _lock_late(self, ids: Collection[str]) -> None:
        ids = [id for id in ids if id not in self._locked]
        self._wanted.ids.update(ids)
        if ids:
            [rows] = self.run((_PEEK if self.discovering else _TRY_ROWS, _array(ids)))
            self._reserve(self._keep(ids, rows), wait=False)

    def _keep(self, ids: list[str], rows: Rows) -> list[str]:
        """Remember what was fetched, and say which ids are absent."""
        if any(record is None and exists for record, exists in rows):
            self._start_discovery()
            [rows] = self.run((_PEEK, _array(ids)))
        for id, (record, _) in zip(ids, rows, strict=True):
            self._locked[id] = None
            if record is not None:
                self._adopt(id, record)
        return [id for id in ids if self._locked[id] is None]

    def _adopt(self, id: str, record: bytes) -> None:
        if execution := decode(id, record):
            self._locked[id], self._stored[id] = execution, execution.status
            self._changes.note_stored(execution)
        else:
            execution, self._stored[id] = self._stand_in(id)
            self._locked[id] = self._changes.executions[id] = execution
            self._changes.set_item(keys.of(execution.serial, ORIGINAL), record)

    def _reserve(self, ids: list[str], *, wait: bool) -> None:
        if not ids or self.discovering:
            return
        array = _array(ids)
        statements: list[Statement] = [(_RESERVE, array)]
        if not wait:
            statements = [(_SET_LOCK_WAIT, "1ms"), *statements, (_SET_LOCK_WAIT, LOCK_WAIT)]
        # A free id is usually about to be started, which looks for the input that is held for it.
        held = list(map(keys.held, ids))
        try:
            # Whoever had a reservation before us may have made the execution.
            *_, rows, values = self.run(*statements, (_TRY_ROWS, array), fetch_values(held))
        except Fault as fault:
            # The server now and then reports a lock timeout as a cancellation.
            if wait or fault.sqlstate not in (LOCK_TIMEOUT, CANCELLED):
                raise
            self.fault = None
            self._start_discovery()
        else:
            self._reserved += ids
            self._prefetched.update(zip(held, [value for (value,) in values], strict=True))
            self._keep(ids, rows)

    def _release_reservations(self) -> list[Statement]:
        return [(_RELEASE, _array(self._reserved))] if self._reserved else []

    def _start_discovery(self) -> None:
        self.discovering = True
        self._discovery_ends = time.monotonic() + _LONGEST_DISCOVERY
        self._connection.rollback()
        self._changes.take_back()
        self.mode = READING
        self._begun = False


def _array(ids: list[str]) -> bytes:
    return byteas([id.encode() for id in ids])


def _bucket(name: bytes) -> int:
    return zlib.crc32(name) % _NAME_BUCKETS
