"""What a transaction has changed, held back until its commit."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter

from ..._records.execution import Execution, Status, encode_record
from .connection import Statement, byteas, int8s, texts

# A message to the server can't pass 1 GiB, and it is copied several times on the way.
_STATEMENT_BYTES = 8 << 20

_SAVE = """
INSERT INTO {s}.executions
    (id, serial, status, target, function, version, priority, ticket, owner, record)
SELECT id, serial, status, target, function, version, priority, ticket, nullif(owner, ''), record
FROM unnest($1::bytea[], $2::bytea[], $3::text[], $4::bytea[], $5::bytea[], $6::int8[],
        $7::int8[], $8::int8[], $9::text[], $10::bytea[])
    AS saved (id, serial, status, target, function, version, priority, ticket, owner, record)
ON CONFLICT (id) DO UPDATE SET
    serial = excluded.serial, status = excluded.status, target = excluded.target,
    function = excluded.function, version = excluded.version, priority = excluded.priority,
    ticket = excluded.ticket, owner = excluded.owner, record = excluded.record
"""
# With a plain `=`, a plan made while the table is small may join by reading all of it.
_SAVE_RECORDS = """
UPDATE {s}.executions stored SET record = saved.record
FROM unnest($1::bytea[], $2::bytea[]) saved (id, record) WHERE stored.id = ANY(ARRAY[saved.id])
"""
_REMOVE = "DELETE FROM {s}.executions WHERE id = ANY($1::bytea[])"
_PUT = """
INSERT INTO {s}.items SELECT * FROM unnest($1::bytea[], $2::bytea[])
ON CONFLICT (key) DO UPDATE SET value = excluded.value
"""
_DELETE = "DELETE FROM {s}.items WHERE key = ANY($1::bytea[])"
# Any row that nobody else is using will do, since only the sums mean anything.
_COUNT = (
    "UPDATE {s}.counts SET "
    + ", ".join(f"{status} = {status} + ${n}::int8" for n, status in enumerate(Status, 1))
    + " WHERE slot = coalesce("
    "(SELECT slot FROM {s}.counts ORDER BY slot LIMIT 1 FOR UPDATE SKIP LOCKED), 0)"
)

_columns = attrgetter(
    "serial", "status", "target", "function", "version", "priority", "ticket", "owner"
)


class Changes:
    """Executions and items by id and key. ``None`` marks one that is deleted."""

    def __init__(self) -> None:
        self.executions: dict[str, Execution | None] = {}
        self.items: dict[bytes, bytes | None] = {}
        self._stored_columns: dict[str, object] = {}
        self._sent: dict[bytes, bytes | None] = {}
        self._sorted_keys: list[bytes] = []
        self._unsorted_keys: list[bytes] = []

    def __bool__(self) -> bool:
        return bool(self.executions or self.items or self._sent)

    def note_stored(self, execution: Execution) -> None:
        """Remember a row's columns, so that a save that leaves them alone sends only the record."""
        self._stored_columns[execution.id] = _columns(execution)

    def set_item(self, key: bytes, value: bytes | None) -> None:
        """Put or delete a key."""
        if key not in self.items:
            self._unsorted_keys.append(key)
        self.items[key] = value

    def items_between(self, low: bytes, high: bytes) -> dict[bytes, bytes | None]:
        """The changed items from ``low`` up to ``high``."""
        keys = self._sorted_keys
        if len(self._unsorted_keys) * 16 > len(keys):
            keys += self._unsorted_keys
            keys.sort()
        else:
            for key in self._unsorted_keys:
                insort(keys, key)
        self._unsorted_keys.clear()
        return {k: self.items[k] for k in keys[bisect_left(keys, low) : bisect_left(keys, high)]}

    def send_early(self, low: bytes, high: bytes) -> list[Statement]:
        """The statements that store a range of items, which from now on only the server knows."""
        items = self.items_between(low, high)
        keys = self._sorted_keys
        del keys[bisect_left(keys, low) : bisect_left(keys, high)]
        for key in items:
            self._sent[key] = self.items.pop(key)
        return list(_item_statements(items))

    def take_back(self) -> None:
        """Hold again what was sent early, because it has been rolled back."""
        for key, value in self._sent.items():
            self.set_item(key, self.items.get(key, value))
        self._sent.clear()

    def saved(self) -> list[Execution]:
        """The executions that are new or changed."""
        return [execution for execution in self.executions.values() if execution is not None]

    def count_changes(self, stored: dict[str, Status]) -> Counter[Status]:
        """What to add to the counts, given the statuses that are stored."""
        difference = Counter(execution.status for execution in self.saved())
        difference.subtract(stored[id] for id in self.executions if id in stored)
        return difference

    def statements(self, stored: dict[str, Status]) -> Iterator[Statement]:
        """The statements that store all this."""
        if removed := [id.encode() for id, now in self.executions.items() if now is None]:
            yield _REMOVE, byteas(removed)
        moved: list[Execution] = []
        in_place: list[Execution] = []
        for each in self.saved():
            same = _columns(each) == self._stored_columns.get(each.id)
            (in_place if same else moved).append(each)
        if moved:
            yield save_executions(moved)
        if in_place:
            ids = byteas([each.id.encode() for each in in_place])
            yield _SAVE_RECORDS, ids, byteas(map(encode_record, in_place))
        yield from _item_statements(self.items)
        difference = self.count_changes(stored)
        if any(difference.values()):
            yield add_counts(difference)


def _item_statements(changed: dict[bytes, bytes | None]) -> Iterator[Statement]:
    items = sorted(changed.items())
    if deleted := [key for key, value in items if value is None]:
        yield _DELETE, byteas(deleted)
    yield from put_items([(key, value) for key, value in items if value is not None])


def save_executions(executions: Sequence[Execution]) -> Statement:
    """Insert or replace records, and the columns that index them."""
    return (
        _SAVE,
        byteas([each.id.encode() for each in executions]),
        byteas([each.serial for each in executions]),
        texts([each.status for each in executions]),
        byteas([each.target.encode() for each in executions]),
        byteas([each.function.encode() for each in executions]),
        int8s([each.version for each in executions]),
        int8s([each.priority for each in executions]),
        int8s([each.ticket for each in executions]),
        texts([each.owner or "" for each in executions]),
        byteas([encode_record(each) for each in executions]),
    )


def put_items(items: Sequence[tuple[bytes, bytes]]) -> Iterator[Statement]:
    """Insert or replace items, in statements of a bounded size."""
    start = size = 0
    for end, (key, value) in enumerate(items, 1):
        size += len(key) + len(value)
        if size >= _STATEMENT_BYTES or end == len(items):
            keys, values = zip(*items[start:end], strict=True)
            yield _PUT, byteas(keys), byteas(values)
            start, size = end, 0


def add_counts(difference: Counter[Status]) -> Statement:
    """Adjust the number of executions with each status."""
    return (_COUNT, *[difference[status] for status in Status])
