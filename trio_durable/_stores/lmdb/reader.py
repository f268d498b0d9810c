"""Queries on one snapshot of the tree."""

import heapq
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

import lmdb
import msgspec

from ..._records.execution import Execution, Status, decode_execution
from ..interface import Reader
from . import layout
from .failures import damaged


class LmdbReader(Reader):
    """A view through one LMDB transaction. Every value that it reads is checked."""

    def __init__(self, txn: "lmdb.Transaction[bytes]", path: Path, now: float) -> None:
        self.now = now
        self._txn = txn
        self._path = path

    def execution(self, id: str) -> Execution | None:
        """See `Reader.execution`."""
        return self._load(id)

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
        if prefix:
            found = self._by_id(prefix, status, after[0] if after else None, newest_first)
        else:
            listed = self._by_serial(status, after[1] if after else None, newest_first)
            found = map(self._indexed, listed)
        matching = (
            execution
            for execution in found
            if status in (None, execution.status) and function in (None, execution.function)
        )
        return list(islice(matching, limit))

    def counts(self) -> dict[Status, int]:
        """See `Reader.counts`."""
        value = self._value(layout.COUNTS)
        if value is None:
            raise damaged(self._path, "its counts of executions are missing")
        return dict(zip(layout.BY_STATUS, layout.COUNTERS.unpack(value), strict=True))

    def get(self, key: bytes) -> bytes | None:
        """See `Reader.get`."""
        return self._value(layout.MAP + key)

    def scan(
        self, prefix: bytes, *, after: bytes | None = None, limit: int | None = None
    ) -> list[tuple[bytes, bytes]]:
        """See `Reader.scan`."""
        return list(islice(self.items(layout.MAP + prefix, after), limit))

    def owners(self) -> list[str]:
        """The workers that own anything, at one seek each."""
        cursor = self._txn.cursor()
        workers = []
        start = layout.OWNED
        while cursor.set_range(start) and (key := cursor.key()).startswith(layout.OWNED):
            workers.append(layout.owner_of(key))
            start = layout.past(layout.owner_prefix(workers[-1]))
            if not key.startswith(layout.owner_prefix(workers[-1])) or start <= key:
                raise damaged(self._path, f"the index key {key!r} is malformed")
        return workers

    def _checked(self, key: bytes, sealed: bytes) -> bytes:
        value = layout.unseal(key, sealed)
        if value is None:
            raise damaged(self._path, f"the value under {key!r} fails its checksum")
        return value

    def _value(self, key: bytes) -> bytes | None:
        sealed = self._txn.get(key)
        return None if sealed is None else self._checked(key, sealed)

    def _decoded(self, record: bytes) -> Execution:
        try:
            return decode_execution(record)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise damaged(self._path, f"an execution's record is unreadable ({error})") from error

    def _load(self, id: str) -> Execution | None:
        record = self._value(layout.RECORDS + id.encode())
        return None if record is None else self._decoded(record)

    def _indexed(self, id: bytes) -> Execution:
        execution = self.execution(id.decode(errors="replace"))
        if execution is None:
            raise damaged(self._path, f"the execution {id!r} is indexed but has no record")
        return execution

    def items(
        self, prefix: bytes, after: bytes | None = None, backwards: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        """The items under a prefix, without it, that come strictly later than ``after``."""
        cursor = self._txn.cursor()
        if backwards:
            end = layout.past(prefix) if after is None else prefix + after
            if not (cursor.prev() if cursor.set_range(end) else cursor.last()):
                return
            keys = cursor.iterprev(values=False)
        else:
            if not cursor.set_range(prefix if after is None else prefix + after + b"\0"):
                return
            keys = cursor.iternext(values=False)
        cut = len(prefix)
        # Keys first, so as not to copy a large value that lies just past the prefix.
        for key in keys:
            if not key.startswith(prefix):
                return
            yield key[cut:], self._checked(key, cursor.value())

    def _by_serial(
        self, status: Status | None, after: bytes | None, backwards: bool
    ) -> Iterator[bytes]:
        """Ids in order of serial. Each execution is listed under its owner, or else its status."""
        prefixes = [layout.BY_STATUS[status]] if status else list(layout.BY_STATUS.values())
        if status in (None, Status.RUNNING):
            prefixes += map(layout.owner_prefix, self.owners())
        lists = [self.items(prefix, after, backwards) for prefix in prefixes]
        return (id for _, id in heapq.merge(*lists, reverse=backwards))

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
        rows = self.items(layout.RECORDS + start, last and last[len(start) :], backwards)
        budget = None if status is None else self.counts()[status] + 1
        for rest, record in islice(rows, budget):
            last = start + rest
            yield self._decoded(record)
        if last is None or next(rows, None) is None:
            return
        # The status has turned out rarer than the prefix, so its list is the shorter way.
        ids = sorted(
            (id for id in self._by_serial(status, None, False) if id.startswith(start)),
            reverse=backwards,
        )
        for id in ids:
            if id < last if backwards else id > last:
                yield self._indexed(id)

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        """The whole keys under a prefix."""
        cursor = self._txn.cursor()
        if not cursor.set_range(prefix):
            return iter(())
        return takewhile(lambda key: key.startswith(prefix), cursor.iternext(values=False))
