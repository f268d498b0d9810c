"""A write transaction that calls LMDB as seldom as it can.

Nearly every call into py-lmdb releases the GIL, and a busy event loop can then keep it for a whole
switch interval. So changes wait in memory until a query or the commit needs them in the tree.
"""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

import lmdb
from msgspec.structs import replace

from ..._records import keys as item_keys
from ..._records.execution import Execution, Route, Status, encode_record
from ..damage import ORIGINAL, report
from ..interface import MAX_KEY_BYTES, Selection, Tickets, Transaction
from . import layout
from .failures import damaged
from .layout import MAP, PRIORITY_END, RECORDS, ROUTE_END, TICKET_END, index_keys, seal
from .reader import LmdbReader

_MAX_CACHED = 16_384
_QUEUED = Status.QUEUED


class WriteCache:
    """What most writes read, as of one commit: good until another process commits."""

    def __init__(self) -> None:
        self.commit = -1
        self.counts: dict[Status, int] | None = None
        self.running: dict[str, Execution] = {}
        # Every write asks for the keyring, and most stores have none.
        self.lacks_keyring = False


class LmdbTransaction(Transaction):
    """LMDB admits one writer at a time, so everything is locked already."""

    def __init__(
        self,
        txn: "lmdb.Transaction[bytes]",
        path: Path,
        now: float,
        tickets: Tickets,
        cache: WriteCache,
        is_alive: Callable[[str], bool],
    ) -> None:
        super().__init__(now, tickets)
        self.wrote = False
        """Whether the tree has changed, so that a commit will advance LMDB's transaction id."""
        self.bytes_put = 0
        self._txn = txn
        self._path = path
        self._tree = LmdbReader(txn, path, now)
        self._cache = cache
        self._is_alive = is_alive
        # Each execution as the tree has it, and as the caller has it. They share no object.
        self._stored: dict[str, Execution | None] = {}
        self._given: dict[str, Execution | None] = {}
        # Changes that haven't reached the tree. None deletes.
        self._saved: dict[str, Execution | None] = {}
        self._pending: dict[bytes, bytes | None] = {}
        self._recounted = False
        self._failure: lmdb.Error | None = None
        # Once executions have gone into the tree, keys that were read before may be out of date.
        self._reindexed = False
        # Saved executions that are queued, and those that the last `queued` had to look at.
        self._arrivals: dict[str, Execution] = {}
        self._offered: list[str] = []

    def execution(self, id: str) -> Execution | None:
        if id in self._given:
            return self._given[id]
        stored = self._stored[id] = self._cache.running.get(id) or self._tree.execution(id)
        if stored is not None and id in self._tree.unreadable:
            return self._replace_damaged(stored)
        given = self._given[id] = None if stored is None else replace(stored)
        return given

    def select(self, selection: Selection) -> list[Execution]:
        self.flush()
        found = self._tree.select(selection)
        return [self._given.get(execution.id) or execution for execution in found]

    def counts(self) -> dict[Status, int]:
        self.flush()
        return dict(self._counts())

    def queues(self) -> dict[Route, tuple[int, float]]:
        self.flush()
        return self._tree.queues()

    def get(self, key: bytes) -> bytes | None:
        if MAP + key in self._pending:
            return self._pending[MAP + key]
        if key != item_keys.KEYRING:
            return self._tree.get(key)
        keyring = None if self._cache.lacks_keyring else self._tree.get(key)
        self._cache.lacks_keyring = keyring is None
        return keyring

    def scan(
        self,
        prefix: bytes,
        *,
        after: bytes | None = None,
        limit: int | None = None,
        backwards: bool = False,
    ) -> list[tuple[bytes, bytes]]:
        self._write_pending()
        return self._tree.scan(prefix, after=after, limit=limit, backwards=backwards)

    def salvage(
        self, prefix: bytes, *, after: bytes | None = None, limit: int | None = None
    ) -> list[tuple[bytes, bytes | None]]:
        self._write_pending()
        return self._tree.salvage(prefix, after=after, limit=limit)

    def save(self, execution: Execution) -> None:
        id = execution.id
        if id not in self._given:
            self.execution(id)
        self._given[id] = self._saved[id] = execution
        if execution.status is _QUEUED:
            self._arrivals[id] = execution

    def remove(self, execution: Execution) -> None:
        self.execution(execution.id)
        self._given[execution.id] = self._saved[execution.id] = None
        self._arrivals.pop(execution.id, None)

    def put(self, key: bytes, value: bytes) -> None:
        if len(key) > MAX_KEY_BYTES:
            raise ValueError(f"A key may have {MAX_KEY_BYTES} bytes, and this has {len(key)}.")
        if key == item_keys.KEYRING:
            self._cache.lacks_keyring = False
        self._pending[MAP + key] = value

    def delete(self, key: bytes) -> None:
        self._pending[MAP + key] = None

    def clear(self, prefix: bytes, limit: int | None = None) -> int:
        self._write_pending()
        keys = list(islice(self._tree.keys(MAP + prefix), limit))
        self._pending = dict.fromkeys(keys)
        return len(keys)

    def lock(self, name: bytes) -> None:
        """Everything is locked already."""

    def try_lock(self, name: bytes) -> bool:
        return True

    def queued(self, routes: Collection[Route], limit: int) -> Mapping[int, Iterator[Execution]]:
        """Executions that this transaction queued are merged in from memory, so one that is claimed
        at once never enters the queue's index.
        """
        if self._offered:
            # Or each call would step over all that the earlier ones dealt with.
            self._index([(id, self._saved.pop(id)) for id in self._offered if id in self._saved])
            self._write_pending()
        arrivals = [each for each in self._arrivals.values() if each.status is _QUEUED]
        self._arrivals.clear()
        self._offered = [execution.id for execution in arrivals]
        if not arrivals and not self._counts()[_QUEUED]:
            return {}
        wanted = frozenset(routes)
        lanes: defaultdict[int, list[Iterable[bytes]]] = defaultdict(list)
        if self._counts()[_QUEUED]:
            for head in self._heads(layout.route_prefixes(wanted)):
                lanes[head[ROUTE_END]].append(self._lane(head))
        fresh: defaultdict[int, list[bytes]] = defaultdict(list)
        for execution in arrivals:
            if execution.route in wanted:
                fresh[execution.priority].append(layout.queue_key(execution))
        for priority, keys in fresh.items():
            lanes[priority].append(sorted(keys, key=_place))
        return {
            priority: islice(self._still_queued(heapq.merge(*keys, key=_place)), limit)
            for priority, keys in lanes.items()
        }

    def owned_by(self, worker: str) -> list[Execution]:
        self.flush()
        owned = []
        for listing, sealed in list(self._tree.sealed_items(layout.owner_prefix(worker))):
            id = self._tree.listed_id(listing, sealed) or sealed[:-4]
            execution = self.execution(id.decode(errors="replace"))
            if execution is None or listing not in index_keys(self._stored[execution.id]):
                self._drop_stray(listing, id)
            if execution is not None and execution.owner == worker:
                owned.append(execution)
        return owned

    def orphans(self) -> list[Execution]:
        self.flush()
        dead = sorted(self.dead_workers(self._tree.owners()))
        return [execution for worker in dead for execution in self.owned_by(worker)]

    def dead_workers(self, workers: Collection[str]) -> set[str]:
        return {worker for worker in workers if not self._is_alive(worker)}

    def spill(self) -> None:
        """Flush, and forget every execution that was given, so that memory stays bounded."""
        self.flush()
        self._stored.clear()
        self._given.clear()

    def flush(self) -> None:
        """Put every waiting change into the tree."""
        if self._saved:
            self._index(self._saved.items())
            self._saved.clear()
            self._arrivals.clear()
        if self._recounted:
            self._pending[layout.COUNTS] = layout.pack_counts(self._counts())
            self._recounted = False
        self._write_pending()

    def _counts(self) -> dict[Status, int]:
        if self._cache.counts is None:
            stored = self._tree.stored_counts()
            self._recounted |= stored is None
            self._cache.counts = stored or self._tree.recount()
        return self._cache.counts

    def _replace_damaged(self, stand_in: Execution) -> Execution:
        """Save a stand-in as a new execution, and stop indexing and counting the damaged one."""
        id, name = stand_in.id, stand_in.id.encode()
        if original := self._txn.get(RECORDS + name):
            self.put(item_keys.of(stand_in.serial, ORIGINAL), original)
        if listing := self._tree.unreadable.pop(id):
            counts, status = self._counts(), layout.status_of(listing)
            counts[status] = max(0, counts[status] - 1)
            self._pending[listing] = None
            if status is _QUEUED:
                for key in self._tree.keys(layout.QUEUE):
                    if key[TICKET_END:] == name:
                        self._pending[key] = None
        self._stored[id] = None
        self._given[id] = self._saved[id] = stand_in
        return stand_in

    def _drop_stray(self, key: bytes, id: bytes) -> None:
        """Delete an index entry that disagrees with its record, and restore the right ones."""
        name = id.decode(errors="replace")
        self._pending[key] = None
        if name in self._saved:
            return
        report(f"The store at {self._path} is damaged: the index entry {key!r} was stray.", key)
        if stored := self._stored[name]:
            self._pending.update(dict.fromkeys(index_keys(stored), id))
        elif stand_in := self._tree.lost_record(id):
            self._replace_damaged(stand_in)

    def _index(self, changes: Iterable[tuple[str, Execution | None]]) -> None:
        """Turn saved and removed executions into pending keys."""
        stored, pending, running = self._stored, self._pending, self._cache.running
        self._reindexed = True
        if len(running) > _MAX_CACHED:
            running.clear()
        for id, new in changes:
            old = stored[id]
            if new == old:
                continue
            name = id.encode()
            pending[RECORDS + name] = None if new is None else encode_record(new)
            new = stored[id] = None if new is None else replace(new)
            if new is None or new.owner is None:
                running.pop(id, None)
            else:
                running[id] = new
            if (
                old is None
                or new is None
                or new.status is not old.status
                or new.status is _QUEUED
                or new.owner != old.owner
                or new.serial != old.serial
            ):
                self._move(name, old, new)

    def _move(self, id: bytes, old: Execution | None, new: Execution | None) -> None:
        before, after = index_keys(old), index_keys(new)
        for key in before:
            # A serial may have passed to an execution that was indexed just before this one.
            if key not in after and self._pending.get(key, id) == id:
                self._pending[key] = None
        for key in after:
            if key not in before:
                self._pending[key] = id
        if old is None or new is None or old.status is not new.status:
            counts = self._counts()
            if old is not None:
                counts[old.status] = max(0, counts[old.status] - 1)
            if new is not None:
                counts[new.status] += 1
            self._recounted = True

    def _write_pending(self) -> None:
        # The change may have caught it, but LMDB would now only say that the transaction is bad.
        if self._failure is not None:
            raise self._failure
        txn = self._txn
        try:
            for key, value in self._pending.items():
                if value is not None:
                    self.wrote = True
                    self.bytes_put += len(key) + len(value)
                    txn.put(key, seal(key, value))
                elif txn.delete(key):
                    self.wrote = True
        except lmdb.Error as error:
            self._failure = error
            raise
        self._pending.clear()

    def _heads(self, routes: tuple[bytes, ...]) -> Iterator[bytes]:
        """The first key of each priority on these routes, leaping over all other routes."""
        cursor = self._txn.cursor()
        at = 0
        start = b""
        while at < len(routes) and cursor.set_range(start := max(start, routes[at])):
            key = cursor.key()
            if key < start:
                raise damaged(self._path, f"the key {key!r} is out of order")
            at = bisect_left(routes, key[:ROUTE_END], at)
            if at < len(routes) and key.startswith(routes[at]):
                yield key
                start = layout.past(key[:PRIORITY_END])

    def _lane(self, key: bytes) -> Iterator[bytes]:
        """The keys of one route and priority. It seeks each, as the tree may change in between."""
        cursor = self._txn.cursor()
        prefix = key[:PRIORITY_END]
        while key.startswith(prefix):
            yield key
            key = cursor.key() if cursor.set_range(key + b"\0") else b""

    def _still_queued(self, keys: Iterable[bytes]) -> Iterator[Execution]:
        taken = set()
        for key in keys:
            id = key[TICKET_END:].decode(errors="replace")
            execution = self.execution(id)
            self._offered.append(id)
            if execution and execution.status is _QUEUED and layout.queue_key(execution) == key:
                if id not in taken:
                    taken.add(id)
                    yield execution
            elif not (self._reindexed or id in self._saved or key in index_keys(self._stored[id])):
                self._drop_stray(key, key[TICKET_END:])


def _place(key: bytes) -> bytes:
    return key[PRIORITY_END:]
