"""What a write knows: what its own database transaction has loaded, and what earlier ones left.

A `Session` opens only if the write has something to ask. It waits for locks only at its start,
briefly and in one order, so no two sessions wait for each other. Later ones are tried.

Anything in the `Cache` may be out of date. A commit checks all that its write has taken from it, so
a wrong entry costs round trips and nothing else. The floors are facts, about a snapshot.
"""

import time
import zlib
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import attrs

from ..._records import keys
from ..._records.execution import FINAL, Route
from ...scheduling._policy import PRIORITIES
from .connection import (
    CANCELLED,
    COMMIT,
    LOCK_TIMEOUT,
    Connection,
    Fault,
    Rows,
    Statement,
    byteas,
    int8s,
    texts,
)
from .connector import LOCK_WAIT, WRITING, Connector
from .reader import Floor, Items, Row, Scan, scanned, scanning

# Anyone adds to these lists, under no lock, and they are used up from the front.
LISTS = (keys.ALARM, keys.FINISHED, keys.NOTICE, keys.WORKER)
# A limiter has lists of its own too, which its lock guards.
_LIMITERS = (keys.LIMIT, keys.RATE)
_LIMITER_LISTS = (keys.LIMITER, keys.QUEUE, keys.CHARGE, keys.HOLDER)
_LIMITER_PART = 1 + keys.DIGEST_BYTES
# Too many, or changed by too many, to be worth remembering.
FORGETTABLE = (keys.EXECUTION, keys.HELD, keys.LIMIT, keys.RATE, keys.SCHEDULE)

# A live execution's small items come with its record, in these two ranges of parts, called its
# groups. They leave out the journal and the stream.
GROUPS = ((b"k", keys.STREAM), (b"t", b"\xff"))
MOST_ITEMS = 32
LARGEST_VALUE = 16 << 10
OWN_PREFIX = len(keys.of(bytes(keys.SERIAL_BYTES)))

_MOST_EXECUTIONS = 50_000
_MOST_SHARED_PAGES = 32
_MOST_FLOORS = 10_000

# An execution's id, or the number of a name's advisory lock.
Lock = str | int
PageName = tuple[bytes, bool, bool]

# An advisory lock has two keys: `lock_space`, then one of these. Names share a range of numbers,
# and so do free ids, so that no batch can fill the server's lock table.
CREATION_LOCK = -1
_WRITERS_LOCK = -2
_NAMES, _FREE_IDS = 4096, 1024

# How long one lock may hold up a whole batch.
_PATIENCE = "100ms"
_SET_PATIENCE = "SELECT set_config('lock_timeout', $1::text, true)"

_JOIN_WRITERS = "SELECT join_writers($1, $2)"
_EXCLUDE_WRITERS = f"SELECT pg_advisory_xact_lock($1::int8::int4, {_WRITERS_LOCK})"
_AWAIT_NAMES = """
SELECT pg_advisory_xact_lock($1::int8::int4, name::int4) FROM unnest($2::int8[]) name
"""
_AWAIT_ROWS = """
SELECT (SELECT 1 FROM executions WHERE id = wanted FOR NO KEY UPDATE) FROM unnest($1::text[]) wanted
"""
_TRY_NAMES = """
SELECT name FROM unnest($2::int8[]) name
WHERE NOT pg_try_advisory_xact_lock($1::int8::int4, name::int4)
"""
# A row that is there but has no record is locked.
_TRY_ROWS = """
SELECT wanted, record, serial, status FROM unnest($1::text[]) wanted LEFT JOIN LATERAL (
    SELECT record, serial, status FROM executions WHERE id = wanted FOR NO KEY UPDATE SKIP LOCKED
) locked ON true
WHERE record IS NOT NULL OR (SELECT true FROM executions WHERE id = wanted)
"""
_GROUPS = f"""
SELECT key, value FROM (
    SELECT 'e'::bytea || serial FROM executions WHERE id = ANY($1::text[]) AND finished_at IS NULL
    UNION SELECT unnest($2::bytea[])
) wanted (prefix), unnest($3::bytea[], $4::bytea[]) parts (low, high), LATERAL (
    SELECT key, CASE WHEN octet_length(value) <= {LARGEST_VALUE} THEN value END AS value
    FROM contents WHERE key >= prefix || low AND key < prefix || high
    ORDER BY key LIMIT {MOST_ITEMS}
) found
"""
_GROUP_PARTS = byteas([low for low, _ in GROUPS]), byteas([high for _, high in GROUPS])
_QUEUES = "SELECT * FROM queue_heads($1, $2, $3, $4, $5, $6, $7)"


def lock_space(schema: str) -> int:
    """The first key of a store's advisory locks."""
    return zlib.crc32(schema.encode()) >> 1


def name_lock(name: bytes) -> int:
    """The lock of a name."""
    return zlib.crc32(name) % _NAMES


def free_id_lock(id: str) -> int:
    """The lock that a commit takes for an id that has no execution."""
    return _NAMES + zlib.crc32(id.encode()) % _FREE_IDS


def list_of(key: bytes) -> bytes:
    """The prefix of the list that a key is in, if any. schema.sql has the same function."""
    if key.startswith(_LIMITERS) and key[_LIMITER_PART : _LIMITER_PART + 1] in _LIMITER_LISTS:
        return key[: _LIMITER_PART + 1]
    return key[:1] if key.startswith(LISTS) else b""


def route_columns(routes: Collection[Route]) -> tuple[bytes, bytes, bytes]:
    """The parameters for some routes: their targets, functions and versions."""
    return (
        texts([route.target for route in routes]),
        texts([route.function for route in routes]),
        int8s([route.version for route in routes]),
    )


@attrs.define
class Page:
    """All the items from the key ``low`` up to ``high``, in order."""

    low: bytes
    high: bytes
    items: Items

    @classmethod
    def found_by(cls, scan: Scan, items: Items) -> "Page":
        """What a scan's result shows. If that is full, there may be more beyond its last key."""
        low, high = scan.low, scan.high
        if len(items) >= scan.limit and scan.backwards:
            low = items[-1][0]
        elif len(items) >= scan.limit:
            high = items[-1][0] + b"\0"
        return cls(low, high, items[::-1] if scan.backwards else items)

    def answer(self, scan: Scan) -> Items | None:
        """A scan's result, if the page is enough to tell."""
        has_start, has_end = self.low <= scan.low, scan.high <= self.high
        if not (has_end if scan.backwards else has_start):
            return None
        start, end = bisect_left(self.items, (scan.low,)), bisect_left(self.items, (scan.high,))
        if end - start < scan.limit and not (has_start and has_end):
            return None
        if scan.backwards:
            return self.items[max(start, end - scan.limit) : end][::-1]
        return self.items[start : min(end, start + scan.limit)]

    def edit(self, key: bytes, value: bytes | None) -> bool:
        """Put or delete an item, and say whether the page is still small."""
        if not self.low <= key < self.high:
            return True
        start = bisect_left(self.items, (key,))
        end = start + (start < len(self.items) and self.items[start][0] == key)
        self.items[start:end] = [] if value is None else [(key, value)]
        return len(self.items) <= 2 * MOST_ITEMS and len(value or b"") <= LARGEST_VALUE


def page_name(scan: Scan) -> PageName:
    """What the scans that go on from one another have in common."""
    return scan.low if scan.backwards else scan.high, scan.backwards, scan.values


def groups_of(prefix: bytes) -> list[Scan]:
    """The groups under `keys.of` a serial."""
    return [Scan(prefix + low, prefix + high, MOST_ITEMS) for low, high in GROUPS]


def group_with(key: bytes) -> PageName | None:
    """The name of the page of the group that a key is in."""
    if key.startswith(keys.EXECUTION):
        for low, high in GROUPS:
            if low <= key[OWN_PREFIX:] < high:
                return key[:OWN_PREFIX] + high, False, True
    return None


class Lanes(NamedTuple):
    """In the snapshot ``since``: for each priority with a queued execution, the lowest ticket."""

    tickets: dict[int, int]
    since: str


class Cache:
    """Only the writing thread uses it, apart from the hints that other stores' news gives."""

    def __init__(self, life: str = "") -> None:
        # The life of the server in which its snapshots were taken.
        self.life = life
        # The executions that this store's workers run, and their groups.
        self.rows: dict[str, Row] = {}
        self.groups: dict[PageName, Page] = {}
        self.shared: dict[PageName, Page] = {}
        # By the range of a list, and by a worker's routes.
        self.floors: dict[tuple[bytes, bytes], Floor] = {}
        self.lanes: dict[frozenset[Route], Lanes] = {}
        # The routes on which nothing seems to have been queued since the last look.
        self.idle: set[frozenset[Route]] = set()
        # The workers that were alive when a search last found no orphan, and how long that stands.
        self.searched_beside: set[str] | None = None
        self.search_again_at = 0.0
        # Locks that a write has waited for in vain. Until they are seen free, no other waits.
        self.stuck: set[Lock] = set()
        self.heard_news = False

    def expire(self) -> None:
        """Before a write, drop what is likely to be out of date."""
        if time.monotonic() >= self.search_again_at:
            self.searched_beside = None
        while len(self.floors) > _MOST_FLOORS:
            del self.floors[next(iter(self.floors))]
        if self.heard_news:
            self.heard_news = False
            self.idle.clear()
            self.shared = {n: it for n, it in self.shared.items() if not it.low.startswith(LISTS)}

    def forget(self, ids: Collection[str]) -> None:
        """Drop these executions and all that is shared, as some of it was wrong."""
        for id in ids:
            self._drop(id)
        self.shared.clear()
        self.idle.clear()

    def _drop(self, id: str) -> None:
        if row := self.rows.pop(id, None):
            for scan in groups_of(keys.of(row.serial)):
                self.groups.pop(page_name(scan), None)

    def remember(
        self,
        rows: Mapping[str, Row | None],
        pages: Mapping[PageName, Page],
        edits: Mapping[bytes, bytes | None],
    ) -> None:
        """Take in a commit. ``rows`` has None for an execution that isn't run here."""
        for id, row in rows.items():
            if id in self.rows and (row is None or row.serial != self.rows[id].serial):
                self._drop(id)
            if row is not None:
                self.rows[id] = row
                if pages:
                    names = map(page_name, groups_of(keys.of(row.serial)))
                    self.groups.update({name: pages[name] for name in names if name in pages})
        # Those that another worker has taken over are never written here again.
        while len(self.rows) > _MOST_EXECUTIONS:
            self._drop(next(iter(self.rows)))
        for name, page in pages.items():
            self.shared.pop(name, None)
            if not page.low.startswith(FORGETTABLE) and _is_small(page) and name[1:] == (0, 1):
                self.shared[name] = page
                if len(self.shared) > _MOST_SHARED_PAGES:
                    del self.shared[next(iter(self.shared))]
        firsts = {page.low[:1] for page in self.shared.values()}
        for key, value in edits.items():
            if (group := group_with(key)) in self.groups:
                if not self.groups[group].edit(key, value):
                    del self.groups[group]
            elif key[:1] in firsts:
                self.shared = {n: it for n, it in self.shared.items() if it.edit(key, value)}


def _is_small(page: Page) -> bool:
    return (
        page.low[:1] == page.high[:1]
        # Peers change their loads all the time, and don't announce it.
        and len(page.items) <= (1 if page.low.startswith(keys.WORKER) else MOST_ITEMS)
        and all(len(value) <= LARGEST_VALUE for _, value in page.items)
    )


class Session:
    """What it has loaded lasts through the passes of a write, until its transaction ends.

    :param alone: Whether to keep out every other writer.
    """

    def __init__(
        self, connector: Connector, connection: Connection, cache: Cache, *, alone: bool
    ) -> None:
        self.connector = connector
        self.connection = connection
        self.cache = cache
        self.alone = alone
        self.space = lock_space(connector.address.schema)
        self.begun = False
        self.fault: Fault | None = None
        """What ended the transaction, kept in case the change catches it."""
        # None marks an id that was free, which takes no lock until the commit.
        self.rows: dict[str, Row | None] = {}
        self.pages: dict[PageName, list[Page]] = {}
        self.names: set[int] = set()
        self.refused: set[Lock] = set()
        self.guarded: set[bytes] = set()
        """The prefixes of the executions that were locked before any of their items was loaded."""
        self._scanned: set[bytes] = set()
        self.spilled: Counter[str] | None = None
        """If edits have been sent ahead of the commit, what they add to the counts."""
        self._queues: dict[tuple[frozenset[Route], int], dict[int, list[str]]] = {}

    def run(self, *statements: Statement) -> list[Rows]:
        """The rows of each statement, in one round trip."""
        if self.fault:
            raise self.fault
        try:
            if self.begun:
                return self.connection.run(*statements)
            self.begun = True
            if COMMIT in statements:  # Then `unchanged` joins the writers.
                return self.connector.begin(self.connection, WRITING, *statements)
            entry: Statement = (_JOIN_WRITERS, self.space, self.cache.life)
            if self.alone:
                entry = _EXCLUDE_WRITERS, self.space
            return self.connector.begin(self.connection, WRITING, entry, *statements)[1:]
        except Fault as fault:
            self.fault = fault
            raise

    def open_with(self, locks: Collection[Lock], scans: Collection[Scan]) -> None:
        """Begin by waiting for some locks, and note as stuck those that don't come."""
        awaited = [each for each in locks if each not in self.cache.stuck]
        names = int8s(sorted(each for each in awaited if isinstance(each, int)))
        ids = texts(sorted(each for each in awaited if isinstance(each, str)))
        waits: list[Statement] = [(_AWAIT_NAMES, self.space, names), (_AWAIT_ROWS, ids)]
        try:
            self.load(
                locks, scans, [(_SET_PATIENCE, _PATIENCE), *waits, (_SET_PATIENCE, LOCK_WAIT)]
            )
        except Fault as fault:
            # The server now and then reports a lock timeout as a cancellation.
            if fault.sqlstate not in (LOCK_TIMEOUT, CANCELLED):
                raise
            self.connection.rollback()
            self.begun, self.fault = False, None
            self.load(locks, scans)
        self.cache.stuck |= self.refused

    def load(
        self, locks: Collection[Lock], scans: Collection[Scan] = (), first: Sequence[Statement] = ()
    ) -> None:
        """In one round trip: try some locks, fetch their executions, and then scan."""
        ids = [each for each in locks if isinstance(each, str)]
        names = [each for each in locks if isinstance(each, int)]
        groups = [name for each in scans if (name := group_with(each.low))]
        prefixes = {
            name[0][:OWN_PREFIX] for name in groups if name not in self.pages and not self.alone
        }
        forwards, backwards = self._widened(scans)
        queries: dict[str, Statement] = {}
        if ids and self.alone:
            first = [*first, (_AWAIT_ROWS, texts(ids))]
        if names:
            queries["names"] = _TRY_NAMES, self.space, int8s(names)
        if ids:
            queries["rows"] = _TRY_ROWS, texts(ids)
        if (ids or prefixes) and not self.alone:
            queries["groups"] = _GROUPS, texts(ids), byteas(prefixes), *_GROUP_PARTS
        if forwards:
            queries["forwards"] = scanning(forwards, [self.floor(each) for each in forwards])
        if backwards:
            queries["backwards"] = scanning(backwards)
        results = self.run(*first, *queries.values())[len(first) :]
        found = defaultdict(list, zip(queries, results, strict=True))

        refused: set[Lock] = {name for (name,) in found["names"]}
        rows: dict[str, Row | None] = dict.fromkeys(ids)
        for id, record, serial, status in found["rows"]:
            if record is None:
                refused.add(id)
                del rows[id]
            else:
                rows[id] = Row(record, serial, status)
                if status not in FINAL:
                    prefixes.add(keys.of(serial))
        self.guarded |= {keys.of(row.serial) for row in rows.values() if row} - self._scanned
        self._scanned.update(scan.low[:OWN_PREFIX] for scan in scans)
        self.rows |= rows
        self.names |= set(names) - refused
        self.refused |= refused
        self.cache.stuck -= set(locks) - refused
        if "groups" in queries:
            self._keep_groups(prefixes, found["groups"])
        for direction, asked in ("forwards", forwards), ("backwards", backwards):
            for scan, items in zip(asked, scanned(asked, found[direction]), strict=True):
                self._keep(scan, Page.found_by(scan, items))
                self.raise_floor(scan, items)

    def _widened(self, scans: Collection[Scan]) -> tuple[list[Scan], list[Scan]]:
        """Ask for more each time that a range is asked for again, as it is being walked."""
        ways: tuple[list[Scan], list[Scan]] = [], []
        for scan in set(scans):
            pages, limit = self.pages.get(page_name(scan)), scan.limit
            # A journal's chunks may be large, and its readers widen their own scans.
            if pages and not self.alone and scan.low[OWN_PREFIX : OWN_PREFIX + 1] != keys.JOURNAL:
                last = len(pages[-1].items)
                limit = max(limit, last + min(3 * last, 256))
            ways[scan.backwards].append(scan._replace(limit=limit))
        return ways

    def _keep(self, scan: Scan, page: Page) -> None:
        earlier = () if self.alone else self.pages.get(page_name(scan), ())
        self.pages[page_name(scan)] = [*earlier, page]

    def _keep_groups(self, prefixes: set[bytes], rows: Rows) -> None:
        found: dict[PageName | None, Items] = defaultdict(list)
        for key, value in sorted(rows):
            found[group_with(key)].append((key, value))
        for scan in (scan for prefix in prefixes for scan in groups_of(prefix)):
            items = found.get(page_name(scan), [])
            small = list(takewhile(lambda item: item[1] is not None, items))
            if len(small) < len(items):
                self._keep(scan, Page(scan.low, items[len(small)][0], small))
            else:
                self._keep(scan, Page.found_by(scan, items))

    def floor(self, scan: Scan) -> Floor:
        """Where a scan of a list may begin."""
        return Floor() if self.alone else self.cache.floors.get(scan[:2], Floor())

    def raise_floor(self, scan: Scan, items: Items) -> None:
        """This transaction has seen that a scan finds these items."""
        name = list_of(scan.low)
        if name and scan.high.startswith(name) and not (scan.backwards or self.alone or self.fault):
            lowest = items[0][0] if items else scan.high
            self.cache.floors.pop(scan[:2], None)  # The least recent goes first.
            self.cache.floors[scan[:2]] = Floor(lowest, self.connection.snapshot)

    def queues(self, routes: frozenset[Route], limit: int) -> dict[int, list[str]]:
        """For each priority, the first ids in the queue. They aren't locked."""
        if (routes, limit) not in self._queues:
            known = None if self.alone else self.cache.lanes.get(routes)
            floors = known.tickets if known else dict.fromkeys(PRIORITIES, -(2**63))
            lanes = int8s(floors), int8s(floors.values()), known.since if known else None
            [rows] = self.run((_QUEUES, *route_columns(routes), *lanes, limit))
            queues = self._queues[routes, limit] = defaultdict(list)
            tickets: dict[int, int] = {}
            for priority, ticket, id in rows:
                queues[priority].append(id)
                tickets.setdefault(priority, ticket)
            if not self.alone:
                self.cache.lanes[routes] = Lanes(tickets, self.connection.snapshot)
                (self.cache.idle.discard if rows else self.cache.idle.add)(routes)
        return self._queues[routes, limit]

    def forget_pages(self, prefix: bytes) -> None:
        """Drop what was loaded from under a prefix."""
        self.pages = {n: it for n, it in self.pages.items() if not it[0].low.startswith(prefix)}

    def forget_executions(self) -> None:
        """Drop the executions that were loaded, as their edits have been sent."""
        self.rows.clear()
        self.guarded.clear()
        self._scanned.clear()
        self._queues.clear()
