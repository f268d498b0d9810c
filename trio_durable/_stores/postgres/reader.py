"""Queries of what is committed."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ..._records.execution import Execution, Status, decode_execution
from ..._records.keys import KEYRING
from ..damage import stand_in
from ..interface import MAX_KEY_BYTES, Reader, Selection
from .connection import Connection, Fault, Rows, Statement, byteas, texts
from .connector import READING, Connector

_NO_LIMIT = 2**62
# Sorts after every key, id and serial.
_LAST = b"\xff" * (MAX_KEY_BYTES + 1)

_RECORD = "SELECT record FROM {s}.executions WHERE id = $1::bytea"
_COLUMNS = "SELECT serial, status FROM {s}.executions WHERE id = $1::bytea"
_VALUE = "SELECT (SELECT value FROM {s}.items WHERE key = $1::bytea)"
_VALUES = """
SELECT (SELECT value FROM {s}.items WHERE key = wanted) FROM unnest($1::bytea[]) wanted
"""
_SCAN = """
SELECT key, %s FROM {s}.items WHERE key >= $1::bytea AND key < $2::bytea
ORDER BY key %s LIMIT $3::int8
"""
_PAGE = """
SELECT id, record FROM unnest($1::text[]) wanted, LATERAL (
    SELECT %(key)s AS place, id, record FROM {s}.executions
    WHERE status = wanted AND %(key)s >= $2::bytea AND %(key)s < $3::bytea
        AND ($4::bytea IS NULL OR function = $4::bytea)
    ORDER BY %(key)s %(direction)s LIMIT $5::int8
) page ORDER BY place %(direction)s LIMIT $5::int8
"""
# As the index executions_by_id spells it.
_LISTED_ID = "(id || ''::bytea)"
_COUNTS = (
    f"SELECT {', '.join(f'sum({status})::int8' for status in Status)} "
    "FROM {s}.counts WHERE slot >= $1::int8"
)


def decode(id: str, record: bytes) -> Execution | None:
    """The execution in a ``record`` column, or None if that is damaged."""
    try:
        execution = decode_execution(record)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return execution if execution.id == id else None


class Scan(NamedTuple):
    """Up to ``limit`` items, from the key ``low`` up to but not including ``high``."""

    low: bytes
    high: bytes
    limit: int | None
    values: bool = True
    backwards: bool = False

    def statement(self) -> Statement:
        """The query for what is stored."""
        sql = _SCAN % ("value" if self.values else "''::bytea", "DESC" * self.backwards)
        most = _NO_LIMIT if self.limit is None else min(self.limit, _NO_LIMIT)
        return sql, self.low, self.high, most


def fetch_value(key: bytes) -> Statement:
    """The query that gives one row, with the key's value or NULL."""
    return _VALUE, key


def fetch_values(keys: Sequence[bytes]) -> Statement:
    """The query that gives one row for each key, with its value or NULL."""
    return _VALUES, byteas(keys)


def key_range(prefix: bytes, after: bytes | None, backwards: bool = False) -> tuple[bytes, bytes]:
    """The lowest key of a scan, and the first above it."""
    if after is None:
        return prefix, prefix + _LAST
    return (prefix, prefix + after) if backwards else (prefix + after + b"\0", prefix + _LAST)


def page_range(
    prefix: str, after: tuple[str, bytes] | None, newest_first: bool
) -> tuple[bytes, bytes]:
    """The first id or serial that a page may hold, and the first beyond it."""
    low, high = key_range(prefix.encode(), None)
    if after is None:
        return low, high
    mark = after[0].encode() if prefix else after[1]
    return (low, min(high, mark)) if newest_first else (max(low, mark + b"\0"), high)


class PostgresReader(Reader):
    """A view whose transaction opens with its first query."""

    mode = READING

    def __init__(self, connector: Connector, connection: Connection) -> None:
        self.now = connector.now()
        self._connector = connector
        self._connection = connection
        self._begun = False
        # Stored values that came along with another query, to save them a round trip of their own.
        # Only a value that no other transaction can change meanwhile may be put here.
        self._prefetched: dict[bytes, bytes | None] = {}
        self.fault: Fault | None = None
        """What ended the transaction, kept in case the function that was given it catches it."""

    def run(self, *statements: Statement) -> list[Rows]:
        """The rows of each statement, in one round trip."""
        if self.fault:
            raise self.fault
        try:
            if self._begun:
                return self._connection.run(*statements)
            self._begun = True
            # Every transaction asks for the keyring.
            first = [*self._first_locks(), fetch_value(KEYRING)]
            results = self._connector.begin(self._connection, self.mode, *first, *statements)
        except Fault as fault:
            self.fault = fault
            raise
        [(self._prefetched[KEYRING],)] = results[len(first) - 1]
        return results[len(first) :]

    def _first_locks(self) -> list[Statement]:
        return []

    def _stand_in(self, id: str) -> tuple[Execution, Status]:
        """What replaces a damaged record, and the status under which that is counted."""
        [[(serial, status)]] = self.run((_COLUMNS, id))
        return stand_in(self, id, serial, "can't be decoded"), Status(status)

    def _execution_in(self, id: str, record: bytes) -> Execution:
        return decode(id, record) or self._stand_in(id)[0]

    def execution(self, id: str) -> Execution | None:
        """See `Reader.execution`."""
        [rows] = self.run((_RECORD, id))
        return self._execution_in(id, rows[0][0]) if rows else None

    def select(self, selection: Selection) -> list[Execution]:
        limit, status, function, prefix, after, newest_first = selection
        key = _LISTED_ID if prefix else "serial"
        sql = _PAGE % {"key": key, "direction": "DESC" * newest_first}
        statuses = texts(Status if status is None else [status])
        low, high = page_range(prefix, after, newest_first)
        [rows] = self.run((sql, statuses, low, high, function, min(limit, _NO_LIMIT)))
        return [self._execution_in(id.decode(), record) for id, record in rows]

    def counts(self) -> dict[Status, int]:
        """See `Reader.counts`."""
        [[sums]] = self.run((_COUNTS, 0))
        return dict(zip(Status, sums, strict=True))

    def get(self, key: bytes) -> bytes | None:
        """See `Reader.get`."""
        if key == KEYRING and not self._begun:
            self.run()
        if key in self._prefetched:
            return self._prefetched[key]
        value: bytes | None = self.run(fetch_value(key))[0][0][0]
        return value

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """See `Reader.get_many`."""
        return [value for (value,) in self.run(fetch_values(keys))[0]] if keys else []

    def scan(
        self,
        prefix: bytes,
        *,
        after: bytes | None = None,
        limit: int | None = None,
        backwards: bool = False,
    ) -> list[tuple[bytes, bytes]]:
        """See `Reader.scan`."""
        scan = Scan(*key_range(prefix, after, backwards), limit, backwards=backwards)
        return _without(prefix, self._scan_all([scan])[0])

    def salvage_many(
        self, wanted: Sequence[tuple[bytes, int | None]]
    ) -> list[Sequence[tuple[bytes, bytes | None]]]:
        """See `Reader.salvage_many`. This store can't tell that a value is damaged."""
        found = self._scan_all([Scan(*key_range(prefix, None), limit) for prefix, limit in wanted])
        return [_without(prefix, items) for (prefix, _), items in zip(wanted, found, strict=True)]

    def _scan_all(self, scans: Sequence[Scan]) -> list[Rows]:
        return self.run(*[scan.statement() for scan in scans])


def _without(prefix: bytes, items: Rows) -> list[tuple[bytes, bytes]]:
    return [(key[len(prefix) :], value) for key, value in items]
