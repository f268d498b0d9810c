"""Queries on one snapshot of the tree."""

import heapq
import math
from collections.abc import Iterator
from itertools import groupby, islice, starmap, takewhile
from pathlib import Path

import lmdb
import msgspec

from ..._records import keys
from ..._records.execution import Execution, Route, Status, decode_execution
from ..damage import report, stand_in
from ..interface import Reader, Selection
from . import layout
from .failures import damaged_value
from .layout import RECORDS, SERIAL_BYTES, unseal


class LmdbReader(Reader):
    """A view through one LMDB transaction. Every value that it reads is checked.

    Records and indexes say the same things twice, so damage to one is made up from the other. That
    can take a pass over a whole index or over every record, which only damage ever costs.
    """

    def __init__(self, txn: "lmdb.Transaction[bytes]", path: Path, now: float) -> None:
        self.now = now
        self.unreadable: dict[str, bytes | None] = {}
        """The id of each stand-in that was given, and the listing that still leads to it."""
        self._txn = txn
        self._path = path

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
        return self.stored_counts() or self.recount()

    def queues(self) -> dict[Route, tuple[int, float]]:
        queues = {}
        for _, group in groupby(self.keys(layout.QUEUE), lambda key: key[: layout.ROUTE_END]):
            route, count, oldest = None, 0, math.inf
            for key in group:
                count, oldest = count + 1, min(oldest, layout.ticket_in(key))
                if route is None:
                    first = self._indexed(key[layout.TICKET_END :])
                    route = first.route if first and layout.queue_key(first) == key else None
            if route is not None:
                queues[route] = count, oldest / 1e9
        return queues

    def get(self, key: bytes) -> bytes | None:
        sealed = self._txn.get(layout.MAP + key)
        return None if sealed is None else self._checked(layout.MAP + key, sealed)

    def scan(
        self,
        prefix: bytes,
        *,
        after: bytes | None = None,
        limit: int | None = None,
        backwards: bool = False,
    ) -> list[tuple[bytes, bytes]]:
        start = layout.MAP + prefix
        items = islice(self.sealed_items(start, after, backwards), limit)
        return [(key[len(start) :], self._checked(key, sealed)) for key, sealed in items]

    def salvage(
        self, prefix: bytes, *, after: bytes | None = None, limit: int | None = None
    ) -> list[tuple[bytes, bytes | None]]:
        start = layout.MAP + prefix
        items = []
        for key, sealed in islice(self.sealed_items(start, after), limit):
            if (value := unseal(key, sealed)) is None:
                report(str(damaged_value(self._path, key)), key)
            items.append((key[len(start) :], value))
        return items

    def stored_counts(self) -> dict[Status, int] | None:
        """The counts of executions, unless they are missing or damaged."""
        value = unseal(layout.COUNTS, self._txn.get(layout.COUNTS) or b"")
        return layout.unpack_counts(value) if value else None

    def recount(self) -> dict[Status, int]:
        """Make up for damaged counts by counting the listings."""
        self._report(layout.COUNTS, "its counts of executions are unreadable, so it counts anew")
        counts = dict.fromkeys(layout.BY_STATUS, 0)
        for prefix in self._listing_prefixes(None):
            counts[layout.status_of(prefix)] += sum(1 for _ in self.keys(prefix))
        return counts

    def owners(self) -> list[str]:
        """The workers that own anything, at one seek each."""
        cursor = self._txn.cursor()
        workers = []
        start = layout.OWNED
        while cursor.set_range(start) and (key := cursor.key()).startswith(layout.OWNED):
            prefix = layout.owner_prefix(worker := layout.owner_of(key))
            if key.startswith(prefix):
                workers.append(worker)
                start = layout.past(prefix)
            else:
                self._report(key, f"the index key {key!r} is malformed, and is passed over")
                start = key + b"\0"
        return workers

    def listed_id(self, listing: bytes, sealed: bytes) -> bytes | None:
        """The id in a listing. If the listing is damaged, the id of the record with its serial."""
        if (id := unseal(listing, sealed)) is not None:
            return id
        self._report(listing, f"the index entry {listing!r} fails its checksum")
        for key, record in self.sealed_items(RECORDS):
            execution = _decoded(key, record)
            if execution is not None and execution.serial == listing[-SERIAL_BYTES:]:
                return key[len(RECORDS) :]
        return None

    def lost_record(self, id: bytes) -> Execution | None:
        """A stand-in for an execution that has no record, if it is still listed."""
        listing = self._listing_of(id, b"")
        return None if listing is None else self._stand_in(id, listing, "is missing")

    def sealed_items(
        self, prefix: bytes, after: bytes | None = None, backwards: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        """The whole keys under a prefix that come later than ``after``, with unchecked values."""
        cursor = self._txn.cursor()
        if backwards:
            end = layout.past(prefix) if after is None else prefix + after
            if not (cursor.prev() if cursor.set_range(end) else cursor.last()):
                return
            found = cursor.iterprev(values=False)
        else:
            if not cursor.set_range(prefix if after is None else prefix + after + b"\0"):
                return
            found = cursor.iternext(values=False)
        # Keys first, so as not to copy a large value that lies just past the prefix.
        for key in found:
            if not key.startswith(prefix):
                return
            yield key, cursor.value()

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        """The whole keys under a prefix."""
        cursor = self._txn.cursor()
        if not cursor.set_range(prefix):
            return iter(())
        return takewhile(lambda key: key.startswith(prefix), cursor.iternext(values=False))

    def _report(self, key: bytes, detail: str) -> None:
        report(f"The store at {self._path} is damaged: {detail}.", key)

    def _checked(self, key: bytes, sealed: bytes) -> bytes:
        value = unseal(key, sealed)
        if value is None:
            raise damaged_value(self._path, key)
        return value

    def _execution_in(self, id: bytes, sealed: bytes) -> Execution:
        if execution := _decoded(RECORDS + id, sealed):
            return execution
        detail = "fails its checksum" if unseal(RECORDS + id, sealed) is None else "is unreadable"
        return self._stand_in(id, self._listing_of(id, sealed), detail)

    def _stand_in(self, id: bytes, listing: bytes | None, detail: str) -> Execution:
        name = id.decode(errors="replace")
        self.unreadable[name] = listing
        # With no listing either, the serial is made up, the same each time.
        serial = listing[-SERIAL_BYTES:] if listing else bytes(4) + keys.digest(name)[:8]
        return stand_in(self, name, serial, detail)

    def _listing_of(self, id: bytes, record: bytes) -> bytes | None:
        """The listing of an execution whose record can't be trusted."""
        prefixes = self._listing_prefixes(None)
        # The serial follows the id and two bytes of header, and most damage is elsewhere.
        likely_serial = record.partition(id)[2][2 : 2 + SERIAL_BYTES]
        for start in [prefix + likely_serial for prefix in prefixes] + prefixes:
            for key, sealed in self.sealed_items(start):
                if unseal(key, sealed) == id:
                    return key
        return None

    def _indexed(self, id: bytes) -> Execution | None:
        sealed = self._txn.get(RECORDS + id)
        if sealed is None:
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
        lists = [
            self.sealed_items(each, after, backwards) for each in self._listing_prefixes(status)
        ]
        merged = heapq.merge(*lists, key=lambda item: item[0][-SERIAL_BYTES:], reverse=backwards)
        return filter(None, starmap(self.listed_id, merged))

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
        rows = self.sealed_items(RECORDS + start, last and last[len(start) :], backwards)
        budget = None if status is None else self.counts()[status] + 1
        for key, sealed in islice(rows, budget):
            last = key[len(RECORDS) :]
            yield self._execution_in(last, sealed)
        if last is None or next(rows, None) is None:
            return
        # The status has turned out rarer than the prefix, so its list is the shorter way.
        ids = sorted(
            (id for id in self._by_serial(status, None, False) if id.startswith(start)),
            reverse=backwards,
        )
        later = (id for id in ids if (id < last if backwards else id > last))
        yield from filter(None, map(self._indexed, later))


def _decoded(key: bytes, sealed: bytes) -> Execution | None:
    """The execution in a stored record, unless that is damaged."""
    try:
        return decode_execution(unseal(key, sealed) or b"")
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
