"""Queries of what is committed."""

from collections.abc import Sequence

import msgspec

from ..._errors import StoreError
from ..._records.execution import Execution, Status, decode_execution
from ..interface import MAX_KEY_BYTES, Reader
from .connection import Connection, Fault, Rows, Statement, byteas, texts
from .connector import READING, Connector

_NO_LIMIT = 2**62
# Sorts after every key, id and serial.
_LAST = b"\xff" * (MAX_KEY_BYTES + 1)

_RECORD = "SELECT record FROM {s}.executions WHERE id = $1::bytea"
_VALUES = """
SELECT (SELECT value FROM {s}.items WHERE key = wanted) FROM unnest($1::bytea[]) wanted
"""
_SCAN = """
SELECT key, %s FROM {s}.items WHERE key >= $1::bytea AND key < $2::bytea
ORDER BY key LIMIT $3::int8
"""
_SCAN_ITEMS = _SCAN % "value"
_SCAN_KEYS = _SCAN % "''::bytea"
_PAGE = """
SELECT record FROM unnest($1::text[]) wanted, LATERAL (
    SELECT %(key)s AS place, record FROM {s}.executions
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


def decode(record: bytes) -> Execution:
    """The execution in a ``record`` column."""
    try:
        return decode_execution(record)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StoreError(
            f"An execution's record in PostgreSQL is damaged ({error}). Restore it from a backup."
        ) from error


def key_range(prefix: bytes, after: bytes | None) -> tuple[bytes, bytes]:
    """The first key of a scan, and the first beyond it."""
    return prefix if after is None else prefix + after + b"\0", prefix + _LAST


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
            return self._connector.begin(self._connection, self.mode, *statements)
        except Fault as fault:
            self.fault = fault
            raise

    def execution(self, id: str) -> Execution | None:
        """See `Reader.execution`."""
        [rows] = self.run((_RECORD, id))
        return decode(rows[0][0]) if rows else None

    def executions(
        self,
        *,
        limit: int,
        status: Status | None = None,
        function: str | None = None,
        prefix: str = "",
        after: tuple[str, bytes] | None = None,
        newest_first: bool = False,
    ) -> list[Execution]:
        """See `Reader.executions`."""
        key = _LISTED_ID if prefix else "serial"
        sql = _PAGE % {"key": key, "direction": "DESC" * newest_first}
        statuses = texts(Status if status is None else [status])
        low, high = page_range(prefix, after, newest_first)
        [rows] = self.run((sql, statuses, low, high, function, min(limit, _NO_LIMIT)))
        return [decode(record) for (record,) in rows]

    def counts(self) -> dict[Status, int]:
        """See `Reader.counts`."""
        [[sums]] = self.run((_COUNTS, 0))
        return dict(zip(Status, sums, strict=True))

    def get(self, key: bytes) -> bytes | None:
        """See `Reader.get`."""
        return self.get_many([key])[0]

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """See `Reader.get_many`."""
        return [value for (value,) in self.run((_VALUES, byteas(keys)))[0]] if keys else []

    def scan(
        self, prefix: bytes, *, after: bytes | None = None, limit: int | None = None
    ) -> list[tuple[bytes, bytes]]:
        """See `Reader.scan`."""
        items = self._items(*key_range(prefix, after), limit, values=True)
        return [(key[len(prefix) :], value) for key, value in items]

    def _items(self, low: bytes, high: bytes, limit: int | None, *, values: bool) -> Rows:
        most = _NO_LIMIT if limit is None else min(limit, _NO_LIMIT)
        return self.run((_SCAN_ITEMS if values else _SCAN_KEYS, low, high, most))[0]
