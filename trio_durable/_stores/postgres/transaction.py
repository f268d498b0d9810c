"""A write: what is committed, seen through the changes that are held back."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from operator import attrgetter

from ..._records.execution import Execution, Route, Status
from ..interface import MAX_KEY_BYTES, Selection, Tickets, Transaction
from .changes import Changes, add_counts, put_items, save_executions
from .connection import Connection, Rows, Statement, byteas, int8s, texts
from .connector import Connector
from .heartbeat import Heartbeat
from .locking import Wanted
from .read_ahead import ReadAheadView
from .reader import Scan, key_range, page_range

_ROUTES = "unnest($1::bytea[], $2::bytea[], $3::int8[]) route (target, function, version)"
_QUEUED_ON_ROUTE = """
{s}.executions WHERE status = 'queued'
    AND target = route.target AND function = route.function AND version = route.version
"""
# Hops through the index from one priority to the next, so a backlog costs nothing.
_PRIORITIES = f"""
WITH RECURSIVE level AS (
    SELECT route.*, (SELECT priority FROM {_QUEUED_ON_ROUTE} ORDER BY priority LIMIT 1)
    FROM {_ROUTES}
    UNION ALL
    SELECT target, function, version, (
        SELECT priority FROM {_QUEUED_ON_ROUTE} AND priority > route.priority
        ORDER BY priority LIMIT 1)
    FROM level route WHERE priority IS NOT NULL
) SELECT * FROM level WHERE priority IS NOT NULL
"""
_CANDIDATES = f"""
SELECT ticket, serial, id FROM {_ROUTES}, LATERAL (
    SELECT ticket, serial, id FROM {_QUEUED_ON_ROUTE}
        AND priority = $4::int8 AND (ticket, serial) > ($5::int8, $6::bytea)
    ORDER BY ticket, serial LIMIT $7::int8
) head ORDER BY ticket, serial LIMIT $7::int8
"""
# `+ 0` and `|| ''` hide those columns' indexes from the planner, which must use the primary key.
_CLAIM = """
SELECT place, record
FROM unnest($1::bytea[], $2::int8[]) WITH ORDINALITY candidate (id, ticket, place), LATERAL (
    SELECT record FROM {s}.executions
    WHERE id = candidate.id AND ticket + 0 = candidate.ticket AND status || '' = 'queued'
    FOR UPDATE SKIP LOCKED
) claimed LIMIT $3::int8
"""
_OWNED = "SELECT id FROM {s}.executions WHERE owner = ANY($1::text[])"
_LOCK_TABLES = "LOCK TABLE {s}.executions, {s}.items IN EXCLUSIVE MODE"
_HOLDS_ANYTHING = "SELECT EXISTS (SELECT FROM {s}.executions) OR EXISTS (SELECT FROM {s}.items)"

_FIRST_CLAIM = 16
# Past this many held-back changes in a range, a scan sends them to the server first. Otherwise
# draining a range one item at a time would fetch all the deleted items again for each.
_MOST_TO_MERGE = 32
_queue_order = attrgetter("ticket", "serial")


class PostgresTransaction(ReadAheadView, Transaction):
    """One attempt at a write. See `Transaction` for what its methods promise."""

    def __init__(
        self,
        connector: Connector,
        connection: Connection,
        wanted: Wanted,
        tickets: Tickets,
        heartbeat: Heartbeat,
    ) -> None:
        ReadAheadView.__init__(self, connector, connection, wanted)
        Transaction.__init__(self, self.now, tickets)
        self._heartbeat = heartbeat
        self._loaded = False

    @property
    def changed(self) -> bool:
        """Whether there is anything to commit."""
        return self._loaded or bool(self._changes)

    def final_statements(self) -> list[Statement]:
        """What must precede the commit, in a transaction that is open by now."""
        if not self._begun:
            # Were BEGIN refused in their pipeline, each would commit alone.
            self.run()
        return [*self._release_reservations(), *self._changes.statements(self._stored)]

    def save(self, execution: Execution) -> None:
        """Hold the object, to encode it once, at the commit."""
        self.execution(execution.id)
        self._locked[execution.id] = self._changes.executions[execution.id] = execution

    def remove(self, execution: Execution) -> None:
        """Hold back the deletion of a record."""
        self.execution(execution.id)
        self._locked[execution.id] = self._changes.executions[execution.id] = None

    def put(self, key: bytes, value: bytes) -> None:
        """Hold back an item."""
        if len(key) > MAX_KEY_BYTES:
            raise ValueError(f"A key may have {MAX_KEY_BYTES} bytes, and this has {len(key)}.")
        self._changes.set_item(key, value)

    def delete(self, key: bytes) -> None:
        """Hold back the deletion of an item."""
        self._changes.set_item(key, None)

    def clear(self, prefix: bytes, limit: int | None = None) -> int:
        """Find the keys, without their values, and delete each."""
        [items] = self._scan_all([Scan(*key_range(prefix, None), limit, values=False)])
        for key, _ in items:
            self.delete(key)
        return len(items)

    def get(self, key: bytes) -> bytes | None:
        """Ask the server only if the key hasn't been changed."""
        changed = self._changes.items
        return changed[key] if key in changed else super().get(key)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Ask the server only for keys that haven't been changed."""
        changed = self._changes.items
        fetched = iter(super().get_many([key for key in keys if key not in changed]))
        return [changed[key] if key in changed else next(fetched) for key in keys]

    def _scan_all(self, scans: Sequence[Scan]) -> list[Rows]:
        held = [self._held_back(scan) for scan in scans]
        stored = super()._scan_all(list(map(_past_deletions, scans, held)))
        return list(map(_merged, scans, stored, held))

    def _held_back(self, scan: Scan) -> dict[bytes, bytes | None]:
        changed = self._changes.items_between(scan.low, scan.high)
        if len(changed) > _MOST_TO_MERGE and self._begun and not self.discovering:
            self.run(*self._changes.send_early(scan.low, scan.high))
            self._forget(changed)
            return {}
        return changed

    def counts(self) -> dict[Status, int]:
        """Add this transaction's changes to the stored counts."""
        difference = self._changes.count_changes(self._stored)
        return {status: n + difference[status] for status, n in super().counts().items()}

    def select(self, selection: Selection) -> list[Execution]:
        """Merge this transaction's changes into a stored page, which isn't locked."""
        limit, status, function, prefix, after, newest_first = selection
        changed = self._changes.executions
        stored = super().select(selection._replace(limit=limit + len(changed)))
        low, high = page_range(prefix, after, newest_first)
        order: Callable[[Execution], bytes] = (
            (lambda each: each.id.encode()) if prefix else attrgetter("serial")
        )
        page = [self._locked.get(each.id) or each for each in stored if each.id not in changed]
        page += [
            each
            for each in self._changes.saved()
            if status in (None, each.status)
            and function in (None, each.function)
            and low <= order(each) < high
        ]
        return sorted(page, key=order, reverse=newest_first)[:limit]

    def queued(self, routes: Collection[Route], limit: int) -> Mapping[int, Iterator[Execution]]:
        """Merge the stored queues with what this transaction has queued."""
        if not routes or limit <= 0 or self.discovering:
            return {}
        served = set(routes)
        stored = defaultdict(list)
        for target, function, version, priority in self.run((_PRIORITIES, *_columns(served)))[0]:
            stored[priority].append(Route(target.decode(), function.decode(), version))
        own = defaultdict(list)
        for each in self._changes.saved():
            if each.status == Status.QUEUED and each.route in served:
                own[each.priority].append(each)
        changed = set(self._changes.executions)
        priorities = sorted(stored.keys() | own.keys())
        queues: dict[int, Iterator[Execution]] = {}
        for priority in priorities:
            share = max(1, min(_FIRST_CLAIM, limit // len(priorities)))
            claimed = self._claim(stored[priority], priority, changed, share, limit)
            merged = heapq.merge(claimed, sorted(own[priority], key=_queue_order), key=_queue_order)
            queue = (
                each
                for each in merged
                if each.status == Status.QUEUED and self._locked[each.id] is each
            )
            if (head := next(queue, None)) is not None:
                queues[priority] = chain([head], islice(queue, limit - 1))
        return queues

    def _claim(
        self, routes: list[Route], priority: int, changed: set[str], step: int, limit: int
    ) -> Iterator[Execution]:
        """Lock one priority's stored queue as it is consumed, in steps that double."""
        window = min(limit, 1000) + 64
        mark = (-(2**63), b"")
        given = 0
        while routes:
            [rows] = self.run((_CANDIDATES, *_columns(routes), priority, *mark, window))
            waiting = [(id, ticket) for ticket, _, id in rows if id.decode() not in changed]
            while waiting and not self.discovering:
                ids, tickets = zip(*waiting, strict=True)
                most = max(1, min(max(step, given), limit - given))
                [claimed] = self.run((_CLAIM, byteas(ids), int8s(tickets), most))
                waiting = waiting[claimed[-1][0] :] if len(claimed) == most else []
                taken = [ids[place - 1].decode() for place, _ in claimed]
                for id, (_, record) in zip(taken, claimed, strict=True):
                    if id not in self._locked:
                        self._adopt(id, record)
                for each in map(self._locked.get, taken):
                    if each and each.priority == priority and each.route in routes:
                        given += 1
                        yield each
            if len(rows) < window or self.discovering:
                return
            mark = rows[-1][:2]

    def owned_by(self, worker: str) -> list[Execution]:
        """Lock one worker's executions."""
        return self._owned({worker})

    def orphans(self) -> list[Execution]:
        """Lock the executions of every owner that has no lease."""
        owners = {each.owner for each in self._changes.saved() if each.owner}
        dead = {name for (name,) in self.run(self._heartbeat.dead_owners(owners))[0]}
        if not dead:
            return []
        locked = self._owned(dead)
        # Before the rows were locked, an owner may have renewed its lease and had a write accepted,
        # and it then trusts that it owns the execution. From now on its writes wait for our commit.
        still_dead = self.dead_workers(dead)
        return [each for each in locked if each.owner in still_dead]

    def dead_workers(self, workers: Collection[str]) -> set[str]:
        """Those of these workers that have no lease."""
        return {name for (name,) in self.run(self._heartbeat.dead_among(workers))[0]}

    def _owned(self, owners: set[str]) -> list[Execution]:
        ids = {id.decode() for (id,) in self.run((_OWNED, texts(owners)))[0]}
        self._lock_late(ids)
        candidates = map(self._locked.get, ids | self._changes.executions.keys())
        owned = [each for each in candidates if each and each.owner in owners]
        return sorted(owned, key=attrgetter("serial"))

    def continue_open_transaction(self) -> None:
        """Use the transaction that the connection is in already, instead of beginning one."""
        self._begun = True

    def lock_tables(self) -> None:
        """Keep out every other writer, of any release, until the commit."""
        self.run((_LOCK_TABLES,))

    def seize_if_empty(self) -> bool:
        """Lock the tables, and say whether the store is empty."""
        self.lock_tables()
        return not self.run((_HOLDS_ANYTHING,))[0][0][0]

    def spill(self) -> None:
        """After `lock_tables`, send the changes so far, and forget every execution."""
        self._loaded = True
        if statements := self.final_statements():
            self.run(*statements)
        self._changes = Changes()
        self._prefetched, self._groups = {}, {}
        for each in self._locked, self._stored, self._reserved, self._wanted.ids:
            each.clear()

    def load(
        self, *, executions: Sequence[Execution] = (), items: Sequence[tuple[bytes, bytes]] = ()
    ) -> None:
        """After `seize_if_empty`, send new records at once and keep nothing of them in memory."""
        self._loaded = True
        statements = list(put_items(items))
        if executions:
            counts = Counter(each.status for each in executions)
            statements += [save_executions(executions), add_counts(counts)]
        self.run(*statements)


def _past_deletions(scan: Scan, changed: dict[bytes, bytes | None]) -> Scan:
    if scan.limit is None or not changed:
        return scan
    return scan._replace(limit=scan.limit + list(changed.values()).count(None))


def _merged(scan: Scan, stored: Rows, changed: dict[bytes, bytes | None]) -> Rows:
    if not changed:
        return stored
    items = [item for item in stored if item[0] not in changed]
    items += [item for item in changed.items() if item[1] is not None]
    return sorted(items, reverse=scan.backwards)[: scan.limit]


def _columns(routes: Collection[Route]) -> tuple[bytes, bytes, bytes]:
    return (
        byteas([route.target.encode() for route in routes]),
        byteas([route.function.encode() for route in routes]),
        int8s([route.version for route in routes]),
    )
