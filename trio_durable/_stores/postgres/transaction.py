"""One pass of a write: it decides first, and then commits on the condition that its reads stand.

A read is answered by the write's own edits, by what its session has loaded, or by a guess from the
cache. Each is noted as a *premise*. The commit takes the locks that the pass asked for, checks the
premises under them, and stores the edits, in one statement. So the outcome is as if the whole pass
had run at that moment, whatever it was told.

Any other read is a *miss*. The first few are fetched at once. After those a miss seems absent, and
the pass goes on only to find the rest, so that one round trip fetches them all for the next pass.
"""

import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import attrs

from ..._records import keys
from ..._records.execution import Execution, Route, Status
from ..damage import ORIGINAL
from ..interface import MAX_KEY_BYTES, Busy, Selection, Tickets, Transaction
from .commit import NO_STAMP, Edits, Premises, Reveal
from .connection import Rows, Statement, texts
from .heartbeat import Heartbeat
from .reader import NO_LIMIT, Items, PostgresView, Row, Scan, page_range
from .session import (
    FORGETTABLE,
    LISTS,
    OWN_PREFIX,
    Lanes,
    Lock,
    Page,
    Session,
    group_with,
    groups_of,
    name_lock,
    page_name,
)

_OWNED = "SELECT id FROM executions WHERE owner = $1::text"
# It reads only the gaps between the names of the living, so their executions cost it nothing.
_OWNED_BY_OTHERS = """
SELECT id FROM (
    SELECT name AS low, lead(name, 1, '~') OVER (ORDER BY name COLLATE "C") AS high
    FROM unnest($1::text[] || ''::text) name
) gap, LATERAL (SELECT id FROM executions WHERE owner > low AND owner < high OFFSET 0) owned
"""
_HOLDS_ANYTHING = "SELECT EXISTS (SELECT FROM executions) OR EXISTS (SELECT FROM contents)"

# Past this, a session that is alone sends its items before a scan, so its memory stays bounded.
_MOST_HELD_BACK = 64
# How far to look past the executions wanted from a queue, as others may be claiming the first.
_QUEUE_MARGIN = 32
_SEARCH_SECONDS = 10.0

_queue_order = attrgetter("ticket", "serial")


@attrs.frozen
class Means:
    """What every write of a store uses."""

    tickets: Tickets
    heartbeat: Heartbeat
    reveal: Reveal | None


class PostgresTransaction(PostgresView, Transaction):
    """One pass of a write.

    :param likely_free: Ids to take for free without asking, which holds only if they are started.
    :param guessing: Whether to use the cache.
    :param trips: How many misses to fetch at once.
    """

    def __init__(
        self,
        session: Session,
        means: Means,
        likely_free: Collection[str] = (),
        *,
        guessing: bool = False,
        trips: int = NO_LIMIT,
    ) -> None:
        Transaction.__init__(self, session.connector.now(), means.tickets)
        self._session = session
        self._cache = session.cache
        self._means = means
        self._likely_free = likely_free
        self._guessing = guessing
        self._trips = trips
        self._first_ticket = keys.number(means.tickets.take(0))
        self.blocked = False
        """Whether it went on without a lock, which the next session should wait for."""
        self._reset()

    def _reset(self) -> None:
        self.premises = Premises()
        self.edits = Edits(self._means.reveal)
        # Misses.
        self._unasked: set[str] = set()
        self._missed: set[Scan] = set()
        self._only_looking = False
        # Each execution that was asked for, as the caller has it.
        self._given: dict[str, Execution | None] = {}

    def run(self, *statements: Statement) -> list[Rows]:
        return [[] for _ in statements] if self._only_looking else self._session.run(*statements)

    # Misses.

    def _fetch(self, locks: Collection[Lock] = (), scans: Collection[Scan] = ()) -> bool:
        """Load these now, unless the pass is only looking for misses. Say whether it did."""
        if self._trips <= 0 or self._only_looking:
            self._only_looking = True
            return False
        self._trips -= 1
        self._session.load({*locks, *self._untried_names()}, scans)
        return True

    def _untried_names(self) -> set[int]:
        return self.premises.names - self._session.names - self._session.refused

    def fetch_misses(self) -> int:
        """After the pass, load what it missed. Unless there is none, the pass means nothing."""
        # An id that was taken for free, and then started, is checked by the commit.
        ids = [
            id
            for id in self._unasked
            if self._only_looking or self.edits.executions.get(id) is None
        ]
        if ids or self._only_looking:
            self._session.load({*ids, *self._untried_names()}, self._missed)
        return len(ids) + len(self._missed) or self._only_looking

    @property
    def locks(self) -> set[Lock]:
        """The locks that it asked for."""
        return {*self.premises.rows, *self.premises.names}

    @property
    def scans(self) -> list[Scan]:
        """The scans that it made, apart from those of lists."""
        return [
            scan
            for scan in (*self.premises.ranges, *self._missed)
            if not scan.low.startswith(LISTS)
        ]

    def _check_refusal(self, lock: Lock, what: str) -> None:
        if lock in self._session.refused:
            if lock in self._cache.stuck:
                raise Busy(f"Another session of the database keeps {what} locked.")
            self.blocked = self._only_looking = True

    # Executions.

    def execution(self, id: str) -> Execution | None:
        if id not in self._given:
            self._adopt(id, self._row(id))
        return self._given[id]

    def _row(self, id: str) -> Row | None:
        session = self._session
        if id not in session.rows and id not in session.refused:
            if self._guessing and id in self._cache.rows:
                return self._cache.rows[id]
            if (id in self._likely_free and id not in self._cache.stuck) or not self._fetch([id]):
                self._unasked.add(id)
        self._check_refusal(id, f"execution {id!r}")
        return session.rows.get(id)

    def _adopt(self, id: str, row: Row | None) -> None:
        self.premises.rows[id] = row
        self._given[id] = execution = row and row.decode(id)
        if execution:
            self.edits.note_stored(execution)
        elif row:
            self._given[id] = self.edits.executions[id] = self._replace(id, row)

    def _replace(self, id: str, damaged: Row) -> Execution:
        self.put(keys.of(damaged.serial, ORIGINAL), damaged.record)
        return self._stand_in(id, damaged)

    def save(self, execution: Execution) -> None:
        self.execution(execution.id)
        self._given[execution.id] = self.edits.executions[execution.id] = execution

    def remove(self, execution: Execution) -> None:
        self.execution(execution.id)
        self._given[execution.id] = self.edits.executions[execution.id] = None

    def count_changes(self) -> Counter[str]:
        """What its edits add to the number of executions with each status."""
        changes: Counter[str] = Counter(each.status.value for each in self.edits.saved())
        changes.subtract(
            row.status for id in self.edits.executions if (row := self.premises.rows[id])
        )
        changes.update(self._session.spilled)
        return changes

    def counts(self) -> dict[Status, int]:
        changes = self.count_changes()
        return {status: count + changes[status] for status, count in super().counts().items()}

    def select(self, selection: Selection) -> list[Execution]:
        limit, status, prefix, _, newest_first = selection
        stored = super().select(selection._replace(limit=limit + len(self.edits.executions)))
        if self._session.alone:  # It is going through the whole store.
            self._lock_all([each.id for each in stored])
        low, high = page_range(selection)
        order = attrgetter("id" if prefix else "serial")
        page = [
            self._given.get(each.id) or each
            for each in stored
            if each.id not in self.edits.executions
        ]
        page += [
            each
            for each in self.edits.saved()
            if status in (None, each.status) and low <= order(each) < high
        ]
        return sorted(page, key=order, reverse=newest_first)[:limit]

    def _lock_all(self, ids: Collection[str]) -> None:
        session = self._session
        if wanted := [id for id in ids if id not in session.rows and id not in session.refused]:
            session.load(wanted)

    def _unless_locked(self, ids: Collection[str]) -> Iterator[Execution]:
        """Lock these, and give those that nobody else has."""
        self._lock_all(ids)
        return filter(None, (self.execution(id) for id in ids if id not in self._session.refused))

    def queued(self, routes: Collection[Route], limit: int) -> Mapping[int, Iterator[Execution]]:
        if not routes or limit <= 0 or self._only_looking:
            return {}
        served = frozenset(routes)
        stored: dict[int, list[str]] = {}
        if (
            self._guessing
            and served in self._cache.idle
            and self.premises.idle_routes in (frozenset(), served)
        ):
            self.premises.idle_routes = served
        else:
            stored = self._session.queues(served, limit + _QUEUE_MARGIN)
        own = defaultdict(list)
        for each in sorted(self.edits.saved(), key=_queue_order):
            if each.status == Status.QUEUED and each.route in served:
                own[each.priority].append(each)
        changed = set(self.edits.executions)
        share = -(-limit // (len(stored) or 1))
        self._lock_all([id for ids in stored.values() for id in ids[:share]])
        queues: dict[int, Iterator[Execution]] = {}
        for priority in sorted(stored.keys() | own.keys()):
            lane = self._lane(served, priority, limit, share, changed) if priority in stored else ()
            queue = (
                each
                for each in heapq.merge(lane, own[priority], key=_queue_order)
                if each.status == Status.QUEUED and self._given[each.id] is each
            )
            if (head := next(queue, None)) is not None:
                queues[priority] = chain([head], islice(queue, limit - 1))
        return queues

    def _lane(
        self, routes: frozenset[Route], priority: int, limit: int, step: int, passed: set[str]
    ) -> Iterator[Execution]:
        """Lock one priority's stored queue as it is consumed, in steps that double."""
        window, passed = limit + _QUEUE_MARGIN, set(passed)
        while True:
            ids, start = self._session.queues(routes, window).get(priority, []), 0
            while taken := ids[start : start + step]:
                start, step = start + step, 2 * step
                for each in self._unless_locked([id for id in taken if id not in passed]):
                    if each.priority == priority and each.route in routes:
                        yield each
            if len(ids) < window:
                return
            passed.update(ids)
            window *= 4

    def owned_by(self, worker: str) -> list[Execution]:
        ids = {id for (id,) in self.run((_OWNED, worker))[0]}
        self._lock_all(ids)
        candidates = map(self.execution, ids | self.edits.executions.keys())
        owned = [each for each in candidates if each and each.owner == worker]
        return sorted(owned, key=attrgetter("serial"))

    def orphans(self) -> list[Execution]:
        ids: set[str] = set()
        # The search passes the dead rows of every worker that has left, so it isn't repeated idly.
        if (living := self._living()) != self._cache.searched_beside and not self._only_looking:
            began = time.monotonic()
            if super().counts()[Status.RUNNING]:
                ids = {id for (id,) in self.run((_OWNED_BY_OTHERS, texts(living)))[0]}
            self._cache.searched_beside = None if ids else living
            # A worker whose lease has lapsed may yet claim work, and die without a sign.
            pause = max(_SEARCH_SECONDS, 100 * (time.monotonic() - began))
            self._cache.search_again_at = began + min(pause, 30 * _SEARCH_SECONDS)
        candidates = [*self._unless_locked(ids - self.edits.executions.keys()), *self.edits.saved()]
        # Before the rows were locked, an owner may have renewed its lease and had a write accepted,
        # and it then trusts that it owns the execution. From now on its writes wait for our commit.
        dead = self.dead_workers({each.owner for each in candidates if each.owner})
        owned = {each.id: each for each in candidates if each.owner in dead}
        return sorted(owned.values(), key=attrgetter("serial"))

    def dead_workers(self, workers: Collection[str]) -> set[str]:
        others = set(workers).difference(self._means.heartbeat.leases.workers())
        return others and others - self._living()

    def _living(self) -> set[str]:
        heartbeat = self._means.heartbeat
        return {*heartbeat.leases.workers(), *(name for (name,) in self.run(heartbeat.living())[0])}

    # Names.

    def lock(self, name: bytes) -> None:
        lock = name_lock(name)
        if lock in self._cache.stuck and lock not in self._session.refused:
            self._session.load([lock])
        self._check_refusal(lock, "a limit, schedule or other name")
        self.premises.names.add(lock)

    def try_lock(self, name: bytes) -> bool:
        session, lock = self._session, name_lock(name)
        if lock not in session.names and lock not in session.refused:
            session.load([lock])
            # It may guard a list, which its last holder has changed since that was loaded.
            session.forget_pages(name)
        return lock in session.names

    # Items.

    def put(self, key: bytes, value: bytes) -> None:
        if len(key) > MAX_KEY_BYTES:
            raise ValueError(f"A key may have {MAX_KEY_BYTES} bytes, and this has {len(key)}.")
        self.edits.set_item(key, value)

    def delete(self, key: bytes) -> None:
        self.edits.set_item(key, None)

    def clear(self, prefix: bytes, limit: int | None = None) -> int:
        [items] = self._scan_all([Scan.under(prefix, None, limit)._replace(values=False)])
        for key, _ in items:
            self.delete(key)
        return len(items)

    def get(self, key: bytes) -> bytes | None:
        return self.get_many([key])[0]

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        edited = self.edits.items
        stored = self._stored([Scan.of(key) for key in keys if key not in edited])
        values = iter([items[0][1] if items else None for items in stored])
        return [edited[key] if key in edited else next(values) for key in keys]

    def _scan_all(self, scans: Sequence[Scan]) -> list[Items]:
        if self._session.alone and len(self.edits.items) >= _MOST_HELD_BACK:
            self._spill_items()
        edits = [self.edits.items_in(scan) for scan in scans]
        stored = self._stored(list(map(_past_deletions, scans, edits)))
        return list(map(_merged, scans, stored, edits))

    def _stored(self, scans: Sequence[Scan]) -> list[Items]:
        found = list(map(self._known, scans))
        # A session that is alone keeps one page of a range, so a second may need its own trip.
        while misses := [scan for scan, items in zip(scans, found, strict=True) if items is None]:
            if not self._fetch(scans=misses):
                self._missed.update(misses)
                break
            found = [
                self._known(s) if it is None else it for s, it in zip(scans, found, strict=True)
            ]
        return [items or [] for items in found]

    def _known(self, scan: Scan) -> Items | None:
        """What is stored in a range, if that needs no round trip. It becomes a premise."""
        if scan.limit <= 0 or (self._is_new(scan) and not self._session.alone):
            return []
        # A second answer could differ, and only one would be checked.
        if premise := self.premises.ranges.get(scan):
            return premise.items[::-1] if scan.backwards else premise.items
        cache, name, group = self._cache, page_name(scan), group_with(scan.low)
        loaded: Mapping[Any, list[Page]] = self._session.pages
        items = _answer(scan, *loaded.get(name, ())[::-1], *loaded.get(group, ())[::-1])
        # Its lock keeps an execution's items still. None keeps a list so: a fresh look must do.
        is_settled = scan.low[:OWN_PREFIX] in self._session.guarded or scan.low.startswith(LISTS)
        if self._session.alone or (items is not None and is_settled):
            return items
        if items is None and self._guessing:
            items = _answer(scan, group and cache.groups.get(group), cache.shared.get(name))
        if items is None and self._guessing and self._is_likely_absent(scan.low):
            items = []
        if items is not None:
            self.premises.ranges[scan] = Page.found_by(scan, items)
        return items

    def _is_likely_absent(self, key: bytes) -> bool:
        """Input is seldom held for an id that is being started."""
        return bool(self._likely_free) if key.startswith(keys.HELD) else self._is_own(key)

    def _is_own(self, key: bytes) -> bool:
        """Whether only this store writes a key, as with its counts of activity."""
        return key.endswith(self.tickets.salt) and not key.startswith(FORGETTABLE + LISTS)

    def _is_new(self, scan: Scan) -> bool:
        """Whether a range lies under a serial that this very pass has made."""
        prefix = scan.low[:OWN_PREFIX]
        return (
            prefix[9:] == self.tickets.salt
            and prefix[1:9] > self._first_ticket
            and prefix.startswith(keys.EXECUTION)
            and scan.high.startswith(prefix)
        )

    # The commit.

    @property
    def has_edits(self) -> bool:
        """Whether there is anything to store."""
        return bool(self.edits.executions or self.edits.items) or self._session.spilled is not None

    def prepare(self) -> None:
        """As the last of the pass, read what its edits will need."""
        self.edits.encrypted = self.has_edits and self.get(keys.KEYRING) is not None

    def remember(self) -> None:
        """It has committed, so tell the cache."""
        ours = self._means.heartbeat.leases.workers()
        pages = {name: loaded[-1] for name, loaded in self._session.pages.items()}
        for scan, page in self.premises.ranges.items():
            self._session.raise_floor(scan, page.items)
            if self._is_own(scan.low):
                pages[page_name(scan)] = page
        rows: dict[str, Row | None] = {}
        for id, execution in self._given.items():
            if execution is None or execution.owner not in ours:
                rows[id] = None
            elif id in self.edits.executions:
                rows[id] = Row(self.edits.records[id], execution.serial, execution.status.value)
                if self.premises.rows[id] is None:
                    for scan in filter(self._is_new, groups_of(keys.of(execution.serial))):
                        pages[page_name(scan)] = Page(scan.low, scan.high, [])
            else:
                rows[id] = self.premises.rows[id]
        self._cache.remember(rows, pages, self.edits.items)
        if (idle := self.premises.idle_routes) and not self._session.fault:
            self._cache.lanes[idle] = Lanes({}, self._session.connection.snapshot)
        saved = self.edits.saved()
        if any(each.status == Status.QUEUED for each in saved):
            self._cache.idle.clear()
        if not {each.owner for each in saved} <= {None, *(self._cache.searched_beside or ())}:
            self._cache.searched_beside = None

    # Work on the whole store, by a session that is alone.

    def spill(self) -> None:
        """Send the edits so far, uncommitted, and forget every execution."""
        self.prepare()
        self.run(*self.edits.statements(NO_STAMP, [], patient=True))
        self._session.spilled = self.count_changes()
        self._session.forget_executions()
        self._session.forget_pages(b"")
        self._reset()

    def _spill_items(self) -> None:
        self.prepare()
        self.run(*self.edits.take_items())
        self._session.spilled = self._session.spilled or Counter()
        self._session.forget_pages(b"")

    def seize_if_empty(self) -> bool:
        """Say whether the store is empty. No other writer can change that before the commit."""
        return not self.run((_HOLDS_ANYTHING,))[0][0][0]

    def load(
        self, *, executions: Sequence[Execution] = (), items: Sequence[tuple[bytes, bytes]] = ()
    ) -> None:
        """Send records that are new to the store at once, and keep nothing of them in memory."""
        for each in executions:
            self.premises.rows[each.id], self.edits.executions[each.id] = None, each
        self.edits.items.update(items)
        self.spill()

    def load_rows(self, rows: Mapping[str, Row]) -> None:
        """Like `load`, for records that may be damaged."""
        self.load(executions=[row.decode(id) or self._replace(id, row) for id, row in rows.items()])


def _answer(scan: Scan, *pages: Page | None) -> Items | None:
    for page in pages:
        if page is not None and (items := page.answer(scan)) is not None:
            return items if scan.values else [(key, b"") for key, _ in items]
    return None


def _past_deletions(scan: Scan, edits: dict[bytes, bytes | None]) -> Scan:
    if not edits or scan.limit <= 0:
        return scan
    return scan._replace(limit=min(scan.limit + list(edits.values()).count(None), NO_LIMIT))


def _merged(scan: Scan, stored: Items, edits: dict[bytes, bytes | None]) -> Items:
    if not edits:
        return stored
    items = [item for item in stored if item[0] not in edits]
    items += [(key, value) for key, value in edits.items() if value is not None]
    return sorted(items, reverse=scan.backwards)[: scan.limit]
