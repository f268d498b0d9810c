"""Queries of what is committed."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from ..._records.execution import Execution, Route, Status, decode_execution
from ..._records.keys import KEYRING
from ..damage import stand_in
from ..interface import MAX_KEY_BYTES, Reader, Selection
from .connection import COMMIT, Connection, Fault, Rows, Statement, byteas, int8s, texts
from .connector import READING, Connector

NO_LIMIT = 2**62
# These sort after every key or serial, and after every id.
_LAST = b"\xff" * (MAX_KEY_BYTES + 1)
_LAST_TEXT = "\U0010ffff" * 65

_ROWS = """
SELECT id, record, serial, status FROM unnest($1::text[]) wanted,
LATERAL (SELECT * FROM executions WHERE id = wanted LIMIT 1) found
"""
_VALUES = "SELECT (SELECT value FROM contents WHERE key = wanted) FROM unnest($1::bytea[]) wanted"
_SCANS = """
SELECT place, key, value
FROM unnest($1::bytea[], $2::bytea[], $3::text[], $4::bytea[], $5::int8[], $6::int8[])
    WITH ORDINALITY scan (low, floor, since, high, most, with_value, place),
LATERAL (
    SELECT key, CASE with_value WHEN 1 THEN value ELSE '' END AS value FROM contents
    WHERE key >= CASE since WHEN '' THEN low ELSE list_floor(low, floor, since) END AND key < high
    ORDER BY key {direction} LIMIT most
) found
"""
_PAGE = """
SELECT id, record, serial, status FROM unnest($1::text[]) wanted, LATERAL (
    SELECT {key} AS place, * FROM executions
    WHERE status = wanted AND {key} >= $2::{type} AND {key} < $3::{type}
    ORDER BY {key} {direction} LIMIT $4::int8
) page ORDER BY place {direction} LIMIT $4::int8
"""
_QUEUES = """
SELECT target, function, version, count(*), min(ticket) FROM executions
WHERE status || '' = 'queued' GROUP BY target, function, version
"""
# Backwards from name to name, which meets each writer's row before its old versions.
_COUNTS = """
WITH RECURSIVE writer AS (
    SELECT '~' COLLATE "C" AS name, '{}'::json AS counts
    UNION ALL SELECT earlier.* FROM writer, LATERAL (
        SELECT name, counts FROM writers WHERE name < writer.name
        ORDER BY name DESC, number DESC LIMIT 1) earlier
) SELECT key, sum(value::int8)::int8 FROM writer, json_each_text(counts) GROUP BY key
"""

Items = list[tuple[bytes, bytes]]


class Row(NamedTuple):
    """An execution as it is stored. The columns stand in if the record is damaged."""

    record: bytes
    serial: bytes
    status: str

    def decode(self, id: str) -> Execution | None:
        """The execution, or None if its record is damaged."""
        try:
            execution = decode_execution(self.record)
        except (msgspec.DecodeError, UnicodeError):
            return None
        return execution if execution.id == id else None


class Scan(NamedTuple):
    """Up to ``limit`` items, from the key ``low`` up to but not including ``high``."""

    low: bytes
    high: bytes
    limit: int = NO_LIMIT
    backwards: bool = False
    values: bool = True

    @classmethod
    def of(cls, key: bytes) -> "Scan":
        """The scan for one key."""
        return cls(key, key + b"\0", 1)

    @classmethod
    def under(
        cls, prefix: bytes, after: bytes | None, limit: int | None, backwards: bool = False
    ) -> "Scan":
        """The scan that `Reader.scan` asks for."""
        low, high = prefix, prefix + _LAST
        if after is not None:
            low, high = (low, prefix + after) if backwards else (prefix + after + b"\0", high)
        return cls(low, high, NO_LIMIT if limit is None else min(limit, NO_LIMIT), backwards)


class Floor(NamedTuple):
    """In the snapshot ``since``, a list had nothing below this key."""

    key: bytes = b""
    since: str = ""


def scanning(scans: Sequence[Scan], floors: Sequence[Floor] = ()) -> Statement:
    """The query for scans that all go one way. `scanned` sorts out its rows."""
    floors = floors or [Floor()] * len(scans)
    return (
        _SCANS.format(direction="DESC" * scans[0].backwards),
        byteas([each.low for each in scans]),
        byteas([each.key for each in floors]),
        texts([each.since for each in floors]),
        byteas([each.high for each in scans]),
        int8s([each.limit for each in scans]),
        int8s([each.values for each in scans]),
    )


def scanned(scans: Sequence[Scan], rows: Rows) -> list[Items]:
    """The items that each scan found, in its order."""
    found: list[Items] = [[] for _ in scans]
    for place, key, value in rows:
        found[place - 1].append((key, value))
    return [sorted(items, reverse=scans[0].backwards) for items in found]


def page_range(selection: Selection) -> tuple[Any, Any]:
    """The first id or serial that a page may hold, and the first beyond it."""
    prefix, after = selection.prefix, selection.after
    low: Any
    high: Any
    low, high, least = (prefix, prefix + _LAST_TEXT, "\1") if prefix else (b"", _LAST, b"\0")
    if after is None:
        return low, high
    mark: Any = after[0] if prefix else after[1]
    return (low, min(high, mark)) if selection.newest_first else (max(low, mark + least), high)


class PostgresView(Reader):
    """The queries that reads and writes share."""

    @abstractmethod
    def run(self, *statements: Statement) -> list[Rows]:
        """The rows of each statement, in one round trip."""

    def _scan_all(self, scans: Sequence[Scan]) -> list[Items]:
        return scanned(scans, self.run(scanning(scans))[0]) if scans else []

    def _stand_in(self, id: str, row: Row) -> Execution:
        return stand_in(self, id, row.serial, "can't be decoded")

    def select(self, selection: Selection) -> list[Execution]:
        # As the index executions_by_id spells it.
        key, type = ("(id || '')", "text") if selection.prefix else ("serial", "bytea")
        sql = _PAGE.format(key=key, type=type, direction="DESC" * selection.newest_first)
        statuses = texts(Status if selection.status is None else [selection.status])
        limit = min(selection.limit, NO_LIMIT)
        [rows] = self.run((sql, statuses, *page_range(selection), limit))
        found = [(id, Row(*columns)) for id, *columns in rows]
        return [row.decode(id) or self._stand_in(id, row) for id, row in found]

    def counts(self) -> dict[Status, int]:
        sums: dict[str, int] = dict(self.run((_COUNTS,))[0])
        return {status: sums.get(status, 0) for status in Status}

    def queues(self) -> dict[Route, tuple[int, float]]:
        [rows] = self.run((_QUEUES,))
        return {Route(*route): (count, ticket / 1e9) for *route, count, ticket in rows}

    def scan(
        self,
        prefix: bytes,
        *,
        after: bytes | None = None,
        limit: int | None = None,
        backwards: bool = False,
    ) -> Items:
        return _without(prefix, self._scan_all([Scan.under(prefix, after, limit, backwards)])[0])

    def salvage_many(
        self, wanted: Sequence[tuple[bytes, int | None]]
    ) -> list[Sequence[tuple[bytes, bytes | None]]]:
        found = self._scan_all([Scan.under(prefix, None, limit) for prefix, limit in wanted])
        return [_without(prefix, items) for (prefix, _), items in zip(wanted, found, strict=True)]


def _without(prefix: bytes, items: Items) -> Items:
    return [(key[len(prefix) :], value) for key, value in items]


class PostgresReader(PostgresView):
    """One snapshot.

    Most reads are one query, so a ``hasty`` reader's first is a whole transaction, in one round
    trip. If a second follows, the snapshot that it opens must give the first the same answer.
    """

    def __init__(self, connector: Connector, connection: Connection, *, hasty: bool) -> None:
        self.now = connector.now()
        self._connector = connector
        self._connection = connection
        self._hasty = hasty
        # Every read asks for the keyring, so that comes with its first query.
        self._asked: list[Statement] = [(_VALUES, byteas([KEYRING]))]
        self._answers: list[Rows] = []
        self._begun = False
        self.moved = False
        """Whether its first answer no longer stood, so that the read must start over."""
        self.fault: Fault | None = None
        """What ended the transaction, kept in case the function that was given it catches it."""

    def run(self, *statements: Statement) -> list[Rows]:
        if self.fault:
            raise self.fault
        try:
            return self._connection.run(*statements) if self._begun else self._begin(statements)
        except Fault as fault:
            self.fault = fault
            raise

    def _begin(self, statements: Sequence[Statement]) -> list[Rows]:
        known = len(self._asked)
        self._asked += statements
        self._begun = bool(self._answers) or not self._hasty
        ending = () if self._begun else (COMMIT,)
        answers = self._connector.begin(self._connection, READING, *self._asked, *ending)
        if self._answers and self._answers != answers[:known]:
            self.moved = True
            raise Fault("The store changed during a read.")
        self._answers = answers[: len(self._asked)]
        return self._answers[known:]

    def select(self, selection: Selection) -> list[Execution]:
        self._hasty = False  # A page is dear to fetch twice.
        return super().select(selection)

    def execution(self, id: str) -> Execution | None:
        return self.execution_many([id])[0]

    def execution_many(self, ids: Sequence[str]) -> list[Execution | None]:
        rows = self.run((_ROWS, texts(ids)))[0] if ids else []
        stored = {id: Row(*columns) for id, *columns in rows}
        found = {id: row.decode(id) or self._stand_in(id, row) for id, row in stored.items()}
        return [found.get(id) for id in ids]

    def get(self, key: bytes) -> bytes | None:
        if key != KEYRING:
            return self.get_many([key])[0]
        if not self._answers:
            self.run()
        keyring: bytes | None = self._answers[0][0][0]
        return keyring

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [value for (value,) in self.run((_VALUES, byteas(keys)))[0]] if keys else []
