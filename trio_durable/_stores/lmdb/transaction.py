"""Queries on one snapshot of the tree, and the write that adds its changes to one."""

import heapq
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import groupby, islice, starmap, takewhile
from operator import itemgetter
from pathlib import Path

import attrs
import lmdb
import msgspec
from msgspec.structs import replace

from ..._records import keys
from ..._records.execution import Execution, Route, Status, decode_execution, encode_record
from ..._records.keys import SERIAL_BYTES
from ..damage import ORIGINAL, report, stand_in
from ..interface import MAX_KEY_BYTES, Damaged, Reader, Selection, Tickets, Transaction
from . import layout
from .faults import damaged
from .layout import MAP, OWNED, PRIORITY_END, RECORDS, ROUTE_END, TICKET_END, index_keys, unseal

_MAX_CACHED = 16_384
_QUEUED = Status.QUEUED


class LmdbReader(Reader):
    """A view through one LMDB transaction. Every value that it reads is checked.

    Records and indexes say the same things twice, so damage to one is made up from the other. That
    can take a pass over a whole index or over every record, which only damage ever costs.
    """

    def __init__(self, txn: "lmdb.Transaction[bytes]", path: Path, now: float) -> None:
        self.now = now
        self._txn = txn
        self._path = path
        # The id of each stand-in that was given, and the listing that still leads to it.
        self._unreadable: dict[str, bytes | None] = {}

    def execution(self, id: str) -> Execution | None:
        name = id.encode()
        sealed = self._txn.get(RECORDS + name)
        return None if sealed is None else self._execution_in(name, sealed)

    def select(self, selection: Selection) -> list[Execution]:
        limit, status, prefix, after, newest_first = selection
        if prefix:
            found = self._by_id(prefix, status, after[0] if after else None, newest_first)
        else:
            listed = self._by_serial(status, after[1] if after else None, newest_first)
            found = filter(None, map(self._indexed, listed))
        matching = (each for each in found if status in (None, each.status))
        return list(islice(matching, limit))

    def counts(self) -> dict[Status, int]:
        if value := unseal(layout.COUNTS, self._txn.get(layout.COUNTS) or b""):
            return layout.unpack_counts(value)
        return self._recount()

    def queues(self) -> dict[Route, tuple[int, float]]:
        queues = {}
        for _, group in groupby(self._keys(layout.QUEUE), lambda key: key[:ROUTE_END]):
            route, count, oldest = None, 0, math.inf
            for key in group:
                count, oldest = count + 1, min(oldest, int.from_bytes(key[PRIORITY_END:TICKET_END]))
                if route is None:
                    first = self._indexed(key[TICKET_END:])
                    route = first.route if first and layout.queue_key(first) == key else None
            if route is not None:
                queues[route] = count, oldest / 1e9
        return queues

    def get(self, key: bytes) -> bytes | None:
        sealed = self._txn.get(MAP + key)
        return None if sealed is None else self._checked(MAP + key, sealed)

    def scan(
        self,
        prefix: bytes,
        *,
        after: bytes | None = None,
        limit: int | None = None,
        backwards: bool = False,
    ) -> list[tuple[bytes, bytes]]:
        start = self._in_map(prefix)
        items = islice(self._items(start, after, backwards), limit)
        return [(key[len(start) :], self._checked(key, sealed)) for key, sealed in items]

    def salvage(
        self, prefix: bytes, *, after: bytes | None = None, limit: int | None = None
    ) -> list[tuple[bytes, bytes | None]]:
        start, items = self._in_map(prefix), []
        for key, sealed in islice(self._items(start, after), limit):
            if (value := unseal(key, sealed)) is None:
                report(str(self._damaged_value(key)), key)
            items.append((key[len(start) :], value))
        return items

    def owners(self) -> list[str]:
        """The workers that own anything, at one seek each."""
        cursor, start, workers = self._txn.cursor(), OWNED, []
        while cursor.set_range(start) and (key := cursor.key()).startswith(OWNED):
            worker = key[len(OWNED) :].partition(b"\0")[0].decode(errors="replace")
            if key.startswith(prefix := layout.owner_prefix(worker)):
                workers.append(worker)
                start = layout.past(prefix)
            else:
                self._report(key, f"the index key {key!r} is malformed, and is passed over")
                start = key + b"\0"
        return workers

    def _in_map(self, prefix: bytes) -> bytes:
        """The tree's prefix for a range of the map that is about to be read."""
        return MAP + prefix

    def _recount(self) -> dict[Status, int]:
        self._report(layout.COUNTS, "its counts of executions are unreadable, so it counts anew")
        counts = dict.fromkeys(layout.BY_STATUS, 0)
        for prefix in self._listing_prefixes(None):
            counts[layout.status_of(prefix)] += sum(1 for _ in self._keys(prefix))
        return counts

    def _listed_id(self, listing: bytes, sealed: bytes) -> bytes | None:
        """The id in a listing. If the listing is damaged, the id of the record with its serial."""
        if (id := unseal(listing, sealed)) is not None:
            return id
        self._report(listing, f"the index entry {listing!r} fails its checksum")
        for key, record in self._items(RECORDS):
            execution = _decoded(key, record)
            if execution is not None and execution.serial == listing[-SERIAL_BYTES:]:
                return key[len(RECORDS) :]
        return None

    def _items(
        self, prefix: bytes, after: bytes | None = None, backwards: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        """The whole keys under a prefix that come later than ``after``, with unchecked values."""
        cursor = self._txn.cursor()
        if backwards:
            end = layout.past(prefix) if after is None else prefix + after
            found = cursor.prev() if cursor.set_range(end) else cursor.last()
        else:
            found = cursor.set_range(prefix if after is None else prefix + after + b"\0")
        walk = cursor.iterprev if backwards else cursor.iternext
        # Keys first, so as not to copy a large value that lies just past the prefix.
        for key in walk(values=False) if found else ():
            if not key.startswith(prefix):
                return
            yield key, cursor.value()

    def _keys(self, prefix: bytes) -> Iterator[bytes]:
        """The whole keys under a prefix."""
        cursor = self._txn.cursor()
        following = cursor.iternext(values=False) if cursor.set_range(prefix) else ()
        return takewhile(lambda key: key.startswith(prefix), following)

    def _report(self, key: bytes, detail: str) -> None:
        report(f"The store at {self._path} is damaged: {detail}.", key)

    def _checked(self, key: bytes, sealed: bytes) -> bytes:
        if (value := unseal(key, sealed)) is None:
            raise self._damaged_value(key)
        return value

    def _damaged_value(self, key: bytes) -> Damaged:
        return Damaged(
            f"The store at {self._path} is damaged: the value under {key!r} fails its checksum. "
            "Restore it from a backup, or remove what the value belongs to."
        )

    def _execution_in(self, id: bytes, sealed: bytes) -> Execution:
        if execution := _decoded(RECORDS + id, sealed):
            return execution
        detail = "fails its checksum" if unseal(RECORDS + id, sealed) is None else "is unreadable"
        return self._stand_in(id, self._listing_of(id, sealed), detail)

    def _stand_in(self, id: bytes, listing: bytes | None, detail: str) -> Execution:
        name = id.decode(errors="replace")
        self._unreadable[name] = listing
        # With no listing either, the serial is made up, the same each time.
        serial = listing[-SERIAL_BYTES:] if listing else bytes(4) + keys.digest(name)[:8]
        return stand_in(self, name, serial, detail)

    def _listing_of(self, id: bytes, record: bytes) -> bytes | None:
        """The listing of an execution whose record can't be trusted."""
        prefixes = self._listing_prefixes(None)
        # The serial follows the id and two bytes of header, and most damage is elsewhere.
        likely_serial = record.partition(id)[2][2 : 2 + SERIAL_BYTES]
        for start in [prefix + likely_serial for prefix in prefixes] + prefixes:
            for key, sealed in self._items(start):
                if unseal(key, sealed) == id:
                    return key
        return None

    def _indexed(self, id: bytes) -> Execution | None:
        if (sealed := self._txn.get(RECORDS + id)) is None:
            self._report(id, f"the execution {id!r} is indexed but has no record")
            return None
        return self._execution_in(id, sealed)

    def _listing_prefixes(self, status: Status | None) -> list[bytes]:
        """Each execution is listed under its owner, or else under its status."""
        prefixes = [layout.BY_STATUS[status]] if status else list(layout.BY_STATUS.values())
        if status in (None, Status.RUNNING):
            prefixes += map(layout.owner_prefix, self.owners())
        return prefixes

    def _by_serial(
        self, status: Status | None, after: bytes | None, backwards: bool
    ) -> Iterator[bytes]:
        """Ids in order of serial."""
        lists = [self._items(each, after, backwards) for each in self._listing_prefixes(status)]
        merged = heapq.merge(*lists, key=lambda item: item[0][-SERIAL_BYTES:], reverse=backwards)
        return filter(None, starmap(self._listed_id, merged))

    def _by_id(
        self, prefix: str, status: Status | None, after: str | None, backwards: bool
    ) -> Iterator[Execution]:
        """Executions under a prefix of ids: all those with the status, and perhaps others."""
        start = prefix.encode()
        last = None if after is None else after.encode()
        if last is not None and not last.startswith(start):
            if (last < start) == backwards:
                return
            last = None
        rows = self._items(RECORDS + start, last and last[len(start) :], backwards)
        budget = None if status is None else self.counts()[status] + 1
        for key, sealed in islice(rows, budget):
            last = key[len(RECORDS) :]
            yield self._execution_in(last, sealed)
        if last is None or next(rows, None) is None:
            return
        # The status has turned out rarer than the prefix, so its list is the shorter way.
        ids = (id for id in self._by_serial(status, None, False) if id.startswith(start))
        later = (id for id in ids if (id < last if backwards else id > last))
        yield from filter(None, map(self._indexed, sorted(later, reverse=backwards)))


@attrs.define
class WriteCache:
    """What most writes read, as of one commit: good until another process commits."""

    commit: int = -1
    counts: dict[Status, int] | None = None
    running: dict[str, Execution] = attrs.Factory(dict)
    # Every write asks for the keyring, and most stores have none.
    lacks_keyring: bool = False


class LmdbTransaction(LmdbReader, Transaction):
    """A write that calls LMDB as seldom as it can.

    Nearly every call into py-lmdb releases the GIL, and a busy event loop can then keep it for a
    whole switch interval. So changes wait in memory until a query or the commit needs them in the
    tree.
    """

    def __init__(
        self,
        txn: "lmdb.Transaction[bytes]",
        path: Path,
        now: float,
        tickets: Tickets,
        cache: WriteCache,
        is_alive: Callable[[str], bool],
    ) -> None:
        LmdbReader.__init__(self, txn, path, now)
        Transaction.__init__(self, now, tickets)
        self.wrote = False
        """Whether the tree has changed, so that a commit will advance LMDB's transaction id."""
        self.bytes_put = 0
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
        stored = self._stored[id] = self._cache.running.get(id) or super().execution(id)
        if stored is not None and id in self._unreadable:
            return self._replace_damaged(stored)
        given = self._given[id] = None if stored is None else replace(stored)
        return given

    def select(self, selection: Selection) -> list[Execution]:
        self.flush()
        return [self._given.get(each.id) or each for each in super().select(selection)]

    def counts(self) -> dict[Status, int]:
        self.flush()
        return dict(self._counts())

    def queues(self) -> dict[Route, tuple[int, float]]:
        self.flush()
        return super().queues()

    def get(self, key: bytes) -> bytes | None:
        if MAP + key in self._pending:
            return self._pending[MAP + key]
        if key != keys.KEYRING:
            return super().get(key)
        keyring = None if self._cache.lacks_keyring else super().get(key)
        self._cache.lacks_keyring = keyring is None
        return keyring

    def save(self, execution: Execution) -> None:
        if (id := execution.id) not in self._given:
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
        if key == keys.KEYRING:
            self._cache.lacks_keyring = False
        self._pending[MAP + key] = value

    def delete(self, key: bytes) -> None:
        self._pending[MAP + key] = None

    def clear(self, prefix: bytes, limit: int | None = None) -> int:
        self._pending = dict.fromkeys(islice(self._keys(self._in_map(prefix)), limit))
        return len(self._pending)

    def lock(self, name: bytes) -> None:
        """LMDB admits one writer at a time, so everything is locked already."""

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
        has_stored = self._counts()[_QUEUED]
        if not (arrivals or has_stored):
            return {}
        wanted = frozenset(routes)
        lanes: defaultdict[int, list[Iterable[bytes]]] = defaultdict(list)
        for head in self._heads(layout.route_prefixes(wanted)) if has_stored else ():
            lanes[head[ROUTE_END]].append(self._lane(head))
        fresh = sorted((layout.queue_key(it) for it in arrivals if it.route in wanted), key=_place)
        for priority, group in groupby(fresh, itemgetter(ROUTE_END)):
            lanes[priority].append(list(group))
        return {
            priority: islice(self._still_queued(heapq.merge(*lane, key=_place)), limit)
            for priority, lane in lanes.items()
        }

    def owned_by(self, worker: str) -> list[Execution]:
        self.flush()
        owned = []
        for listing, sealed in list(self._items(layout.owner_prefix(worker))):
            id = self._listed_id(listing, sealed) or sealed[:-4]
            execution = self.execution(id.decode(errors="replace"))
            if execution is None or listing not in index_keys(self._stored[execution.id]):
                self._drop_stray(listing, id)
            if execution is not None and execution.owner == worker:
                owned.append(execution)
        return owned

    def orphans(self) -> list[Execution]:
        self.flush()
        dead = sorted(self.dead_workers(self.owners()))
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

    def _in_map(self, prefix: bytes) -> bytes:
        self._write_pending()
        return MAP + prefix

    def _counts(self) -> dict[Status, int]:
        if self._cache.counts is None:
            self._cache.counts = super().counts()
        return self._cache.counts

    def _recount(self) -> dict[Status, int]:
        self._recounted = True
        return super()._recount()

    def _replace_damaged(self, stand_in: Execution) -> Execution:
        """Save a stand-in as a new execution, and stop indexing and counting the damaged one."""
        id, name = stand_in.id, stand_in.id.encode()
        if original := self._txn.get(RECORDS + name):
            self.put(keys.of(stand_in.serial, ORIGINAL), original)
        if listing := self._unreadable.pop(id):
            counts, status = self._counts(), layout.status_of(listing)
            counts[status] = max(0, counts[status] - 1)
            self._pending[listing] = None
            if status is _QUEUED:
                for key in self._keys(layout.QUEUE):
                    if key[TICKET_END:] == name:
                        self._pending[key] = None
        self._stored[id] = None
        self._given[id] = self._saved[id] = stand_in
        return stand_in

    def _drop_stray(self, key: bytes, id: bytes) -> None:
        """Delete an index entry that disagrees with its record, and restore the right ones."""
        name = id.decode(errors="replace")
        if name not in self._saved:
            self._report(key, f"the index entry {key!r} was stray")
            if stored := self._stored[name]:
                self._pending.update(dict.fromkeys(index_keys(stored), id))
            elif listing := self._listing_of(id, b""):
                self._replace_damaged(self._stand_in(id, listing, "is missing"))
        self._pending[key] = None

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
        try:
            for key, value in self._pending.items():
                if value is not None:
                    self.wrote = True
                    self.bytes_put += len(key) + len(value)
                    self._txn.put(key, layout.seal(key, value))
                elif self._txn.delete(key):
                    self.wrote = True
        except lmdb.Error as error:
            self._failure = error
            raise
        self._pending.clear()

    def _heads(self, routes: tuple[bytes, ...]) -> Iterator[bytes]:
        """The first key of each priority on these routes, leaping over all other routes."""
        cursor, at, start = self._txn.cursor(), 0, b""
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

    def _still_queued(self, lane: Iterable[bytes]) -> Iterator[Execution]:
        taken = set()
        for key in lane:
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
    """The priority and ticket in a queue key, and then the id."""
    return key[ROUTE_END:]


def _decoded(key: bytes, sealed: bytes) -> Execution | None:
    """The execution in a stored record, unless that is damaged."""
    try:
        return decode_execution(unseal(key, sealed) or b"")
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
