"""What a commit sends: its premises, its edits, and the stamp that makes it happen at most once.

The functions that take them, `unchanged` and `edit`, are in schema.sql.
"""

import os
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from operator import attrgetter
from typing import Any

import attrs
import msgspec

from ..._records import keys
from ..._records.execution import Execution, Route, encode_record
from ..._records.journal import Called, Kind, OutcomeKind, Retried, Settled, decode_entries
from ..damage import UNREADABLE
from ..interface import CommitInDoubt
from .connection import COMMIT, Connection, Parameter, Statement, byteas, int8s, texts
from .connector import WRITING, Connector
from .reader import Floor, Items, Row, Scan
from .session import OWN_PREFIX, Page, Session, free_id_lock, list_of, route_columns

Reveal = Callable[[bytes, bytes], bytes]

NO_STAMP = None, None, None

# A message to the server can't pass 1 GiB, and it is copied several times on the way.
_STATEMENT_BYTES = 8 << 20

_STATUS_OF_CALL = {
    OutcomeKind.VALUE: "resolved",
    OutcomeKind.ERROR: "rejected",
    OutcomeKind.CANCELLED: "cancelled",
    OutcomeKind.TIMED_OUT: "timed out",
}
# Other calls are named by users' data, such as a promise or a topic.
_NAMED_BY_CODE = frozenset({Kind.STEP, Kind.WORKFLOW, Kind.RPC, Kind.DETACH})

# A save that leaves these alone sends only the record.
_columns = attrgetter(
    *("function", "version", "status", "target", "priority", "origin.parent", "error", "tags"),
    *("created_at", "finished_at", "owner", "serial", "ticket"),
)

# A new writer takes over the counts of those that have long been silent, so the table stays small.
_ENROL = """
WITH silent AS (
    DELETE FROM writers WHERE (name, number) IN (
        SELECT name, number FROM writers WHERE written_at < now() - interval '1 hour'
        FOR UPDATE SKIP LOCKED)
    RETURNING counts
), totals AS (SELECT key, sum(value::int8) FROM silent, json_each_text(counts) GROUP BY key)
INSERT INTO writers SELECT $1::text, 0, coalesce(json_object_agg(key, sum), '{}'), now() FROM totals
RETURNING counts::text
"""
_NAME_LIFE = "INSERT INTO news VALUES (-1, '0', ARRAY[$1::text]) ON CONFLICT DO NOTHING"
_LIFE = "SELECT server_life()"
_VOID = "UPDATE writers SET number = number + 2 WHERE name = $1::text AND number = $2::int8"
_NUMBER = "SELECT number FROM writers WHERE name = $1::text AND number > $2::int8"


@attrs.define
class Premises:
    """What a pass has read. None marks an id that is free."""

    rows: dict[str, Row | None] = attrs.Factory(dict)
    ranges: dict[Scan, Page] = attrs.Factory(dict)
    names: set[int] = attrs.Factory(set)
    idle_routes: frozenset[Route] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.rows or self.ranges or self.names or self.idle_routes)

    def check(self, session: Session) -> Statement:
        """The query that takes their locks, and says whether they stand."""
        rows = {id: row for id, row in self.rows.items() if row and row is not session.rows.get(id)}
        free = [id for id, row in self.rows.items() if row is None]
        pages, idle = self.ranges.values(), self.idle_routes
        floors = [Floor() if scan.backwards else session.floor(scan) for scan in self.ranges]
        return _call(
            "unchanged",
            session.space,
            session.cache.life,
            int8s(self.names),
            texts(rows),
            byteas([sha256(row.record).digest() for row in rows.values()]),
            texts(free),
            int8s(sorted(set(map(free_id_lock, free)))),
            byteas([page.low for page in pages]),
            byteas([floor.key for floor in floors]),
            texts([floor.since for floor in floors]),
            byteas([page.high for page in pages]),
            int8s([len(page.items) for page in pages]),
            int8s([scan.values for scan in self.ranges]),
            byteas([_digest(page.items) for page in pages]),
            *route_columns(idle),
            session.cache.lanes[idle].since if idle else None,
        )


class Edits:
    """What a pass has changed, held back until its commit. None marks what is deleted."""

    def __init__(self, reveal: Reveal | None) -> None:
        self.executions: dict[str, Execution | None] = {}
        self.items: dict[bytes, bytes | None] = {}
        self.records: dict[str, bytes] = {}
        """Each saved execution as `statements` encoded it."""
        self.encrypted = False
        """Whether users' data must stay out of the columns."""
        self._reveal = reveal
        self._stored_columns: dict[str, object] = {}
        self._sorted_keys: list[bytes] = []
        self._unsorted_keys: list[bytes] = []

    def saved(self) -> list[Execution]:
        """The executions that are new or changed."""
        return [each for each in self.executions.values() if each is not None]

    def note_stored(self, execution: Execution) -> None:
        """Remember a row's columns, before the execution is changed."""
        self._stored_columns[execution.id] = _columns(execution)

    def set_item(self, key: bytes, value: bytes | None) -> None:
        """Put or delete a key."""
        if key not in self.items:
            self._unsorted_keys.append(key)
        self.items[key] = value

    def items_in(self, scan: Scan) -> dict[bytes, bytes | None]:
        """The changed items in a scan's range."""
        keys = self._sorted_keys
        if len(self._unsorted_keys) * 16 > len(keys):
            keys += self._unsorted_keys
            keys.sort()
        else:
            for key in self._unsorted_keys:
                insort(keys, key)
        self._unsorted_keys.clear()
        within = keys[bisect_left(keys, scan.low) : bisect_left(keys, scan.high)]
        return {key: self.items[key] for key in within}

    def statements(
        self, stamp: Sequence[Parameter], payloads: list[str], *, patient: bool
    ) -> list[Statement]:
        """The statements that store all this. The last has the executions, stamp and news."""
        self.records = {each.id: encode_record(each) for each in self.saved()}
        moved: list[Execution] = []
        in_place: list[Execution] = []
        for each in self.saved():
            same = _columns(each) == self._stored_columns.get(each.id)
            (in_place if same else moved).append(each)
        *earlier, last = self._item_parts()
        final = _call(
            "edit",
            *stamp,
            # An item that someone has locked by hand must not hold up a whole batch for long.
            "0" if patient else "250ms",
            texts([id for id, now in self.executions.items() if now is None]),
            msgspec.json.encode(list(map(self._as_row, moved))) if moved else None,
            texts([each.id for each in in_place]),
            int8s([round(each.updated_at * 1e6) for each in in_place]),
            byteas([self.records[each.id] for each in in_place]),
            *last,
            texts(payloads),
        )
        return [*map(_edit_items, earlier), final]

    def take_items(self) -> list[Statement]:
        """The statements that store the items, which from now on only the server knows."""
        statements = list(map(_edit_items, self._item_parts()))
        self.items, self._sorted_keys, self._unsorted_keys = {}, [], []
        return statements

    def _as_row(self, execution: Execution) -> dict[str, Any]:
        parent, hidden = execution.origin.parent, self.encrypted
        return {
            "id": execution.id,
            "function": execution.function,
            "version": execution.version,
            "status": execution.status,
            "target": execution.target,
            "priority": execution.priority,
            "parent_id": parent and parent.id,
            "error": None if hidden else execution.error and execution.error.replace("\0", ""),
            "tags": None if hidden else execution.tags,
            "created_at": execution.created_at,
            "updated_at": execution.updated_at,
            "finished_at": execution.finished_at,
            "owner": execution.owner,
            "serial": execution.serial,
            "ticket": execution.ticket,
            "record": self.records[execution.id],
        }

    def _item_parts(self) -> Iterator[list[bytes]]:
        """The parameters for items, in at least one part, each of a bounded size."""
        items, start, size = sorted(self.items.items()), 0, 0
        for end, (key, value) in enumerate(items, 1):
            size += len(key) + len(value or b"")
            if size >= _STATEMENT_BYTES and end < len(items):
                yield self._item_part(items[start:end])
                start, size = end, 0
        yield self._item_part(items[start:])

    def _item_part(self, items: list[tuple[bytes, bytes | None]]) -> list[bytes]:
        put = {key: value for key, value in items if value is not None}
        return [
            byteas([key for key, value in items if value is None]),
            byteas(put),
            byteas(put.values()),
            texts(map(self._calls_in, put, put.values())),
            int8s([bool(list_of(key)) for key in put]),
        ]

    def _calls_in(self, key: bytes, value: bytes) -> str:
        """If an item is a chunk of a journal, its events for the view of calls."""
        if key[OWN_PREFIX : OWN_PREFIX + 1] != keys.JOURNAL or not key.startswith(keys.EXECUTION):
            return ""
        events: list[tuple[object, ...]] = []
        reveal = self._reveal
        with suppress(*UNREADABLE):
            for it in decode_entries(reveal(key, value) if reveal else value):
                if type(it) is Called:
                    name = None if self.encrypted and it.kind not in _NAMED_BY_CODE else it.name
                    events.append((it.id, it.at, "pending", 1, it.kind, name))
                elif type(it) is Settled:
                    events.append((it.id, it.at, _STATUS_OF_CALL[it.ending], it.attempts))
                elif type(it) is Retried:
                    events.append((it.id, it.at, "pending", it.attempt + 1))
        return msgspec.json.encode(events).decode() if events else ""


def _places(start: int, count: int) -> str:
    return ", ".join([f"${n}" for n in range(start, start + count)])


def _call(function: str, *parameters: Parameter) -> Statement:
    return (f"SELECT {function}({_places(1, len(parameters))})", *parameters)


def _edit_items(part: list[bytes]) -> Statement:
    none = texts([])
    return _call("edit", *NO_STAMP, "0", none, None, none, int8s([]), byteas([]), *part, none)


def _digest(items: Items) -> bytes:
    return sha256(b"".join([sha256(k).digest() + sha256(v).digest() for k, v in items])).digest()


def send(
    session: Session, check: Statement, edits: list[Statement], ending: list[Statement]
) -> bool:
    """Commit, unless the check fails. Say whether it passed."""
    if len(edits) == 1 and not session.alone:
        edit = f"edit({_places(len(check), len(edits[0]) - 1)})"
        sql = f"SELECT CASE WHEN {check[0].removeprefix('SELECT ')} THEN {edit} END"
        parameters: list[Parameter] = [*check[1:], *edits[0][1:]]
        return bool(session.run((sql, *parameters), *ending)[0][0][0])
    if stands := session.alone or bool(session.run(check)[0][0][0]):
        session.run(*edits, *ending)
    return stands


class Receipts:
    """An open store's row in ``writers``, which numbers its commits and has its share of counts.

    Each commit moves the row on from the number before. To learn whether one took place when its
    answer was lost, the writer tries to move the row past that number. So the answer stays true
    even if the lost commit reaches the server later. The status of a transaction id wouldn't do: a
    server that has crashed can give the same id out again.
    """

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._name: str | None = None
        self._number = 0
        self._totals: Counter[str] = Counter()
        # The totals that the commit on its way would leave.
        self._sent: Counter[str] | None = None

    def prepare(self, connection: Connection) -> str | None:
        """Before a write, settle any commit that was left in doubt.

        If it then has to make a row, it gives the server's life, as the writer knows nothing yet.
        """
        if self._sent is not None:
            self._ask(connection)
        if self._name is None:
            name = os.urandom(8).hex()
            [(totals,)], _, [(life,)], _ = self._connector.begin(
                connection,
                WRITING,
                (_ENROL, name),
                (_NAME_LIFE, name),
                (_LIFE,),
                COMMIT,
            )
            self._name, self._number = name, 0
            self._totals = Counter(msgspec.json.decode(totals))
            return str(life)
        return None

    def stamp(self, count_changes: Counter[str]) -> tuple[Parameter, ...]:
        """The writer, number and totals of the next commit, which is in doubt until `settle`."""
        self._sent = self._totals.copy()
        self._sent.update(count_changes)
        return self._name, self._number + 1, msgspec.json.encode(dict(self._sent))

    def settle(self, *, committed: bool) -> None:
        """The server has said what became of the commit."""
        if committed and self._sent is not None:
            self._number, self._totals = self._number + 1, self._sent
        self._sent = None

    def start_over(self) -> None:
        """The row isn't as we left it: it was taken over, or the server has another life."""
        self._name = self._sent = None

    def committed(self, connection: Connection) -> bool:
        """Whether the commit that is in doubt took place. If it didn't, it never will."""
        if (outcome := self._ask(connection)) is None:
            raise CommitInDoubt("Its receipt is gone.")
        return outcome

    def _ask(self, connection: Connection) -> bool | None:
        row = self._name, self._number
        _, found, _ = self._connector.begin(
            connection, WRITING, (_VOID, *row), (_NUMBER, *row), COMMIT
        )
        if not found:
            self.start_over()
            return None
        committed = bool(found[0][0] == self._number + 1)
        self.settle(committed=committed)
        self._number = found[0][0]
        return committed
