"""Fetching for all of a batch's executions what its transitions are asking for one at a time.

A batch of a thousand promises, messages or permits looks at a few small items of each execution,
most of them absent. An execution's lock guards those items, so they stay as they were fetched.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..._records import keys
from .connection import Connection, Rows, byteas
from .connector import Connector
from .locking import LockingView, Wanted
from .reader import Scan

# A *group* is all the items of one execution under one of these parts.
_PARTS = (keys.REPLY, keys.MAIL, keys.CLEANUP, keys.WAITS)
_PREFIX_BYTES = len(keys.of(bytes(keys.SERIAL_BYTES), keys.REPLY))
# A group with more items, or a larger value, is left to ordinary queries.
_MOST_ITEMS = 8
_LARGEST_VALUE = 1024
# A part's groups are fetched once single queries have cost about as much as that will.
_GROUPS_PER_QUERY = 32
_FEWEST_QUERIES = 4

_FETCH = f"""
SELECT prefix, key, value FROM unnest($1::bytea[], $2::bytea[]) wanted (prefix, high), LATERAL (
    SELECT key, CASE WHEN octet_length(value) <= {_LARGEST_VALUE} THEN value END AS value
    FROM {{s}}.items WHERE key >= prefix AND key < high ORDER BY key LIMIT {_MOST_ITEMS + 1}
) found
"""

_Group = dict[bytes, bytes]


class ReadAheadView(LockingView):
    """The part of a transaction that spares a large batch a round trip for each execution."""

    def __init__(self, connector: Connector, connection: Connection, wanted: Wanted) -> None:
        LockingView.__init__(self, connector, connection, wanted)
        # By prefix. None marks a group that only the server can answer for.
        self._groups: dict[bytes, _Group | None] = {}
        self._queries: Counter[bytes] = Counter()

    def get(self, key: bytes) -> bytes | None:
        """See `Reader.get`."""
        group = self._group_of(key)
        return super().get(key) if group is None else group.get(key)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """See `Reader.get_many`."""
        groups = [(key, self._group_of(key)) for key in keys]
        fetched = iter(super().get_many([key for key, group in groups if group is None]))
        return [next(fetched) if group is None else group.get(key) for key, group in groups]

    def _scan_all(self, scans: Sequence[Scan]) -> list[Rows]:
        known = [(scan, self._scan_group(scan)) for scan in scans]
        unknown = [scan for scan, rows in known if rows is None]
        fetched = iter(super()._scan_all(unknown) if unknown else ())
        return [next(fetched) if rows is None else rows for _, rows in known]

    def _scan_group(self, scan: Scan) -> Rows | None:
        within_one = scan.low[:_PREFIX_BYTES] == scan.high[:_PREFIX_BYTES]
        if not within_one or (group := self._group_of(scan.low)) is None:
            return None
        items = [item for item in group.items() if scan.low <= item[0] < scan.high]
        return sorted(items, reverse=scan.backwards)[: scan.limit]

    def _group_of(self, key: bytes) -> _Group | None:
        prefix, part = key[:_PREFIX_BYTES], key[_PREFIX_BYTES - 1 : _PREFIX_BYTES]
        if part in _PARTS and key.startswith(keys.EXECUTION) and prefix not in self._groups:
            self._queries[part] += 1
            if self._queries[part] > _FEWEST_QUERIES + len(self._locked) // _GROUPS_PER_QUERY:
                self._queries[part] = 0
                self._fetch_groups(part)
        return self._groups.get(prefix)

    def _fetch_groups(self, part: bytes) -> None:
        prefixes = [keys.of(each.serial, part) for each in self._locked.values() if each]
        groups: dict[bytes, _Group] = {each: {} for each in prefixes if each not in self._groups}
        if not groups:
            return
        next_part = bytes([part[0] + 1])
        [rows] = self.run((_FETCH, byteas(groups), byteas(it[:-1] + next_part for it in groups)))
        for prefix, key, value in rows:
            groups[prefix][key] = value
        for prefix, group in groups.items():
            is_whole = len(group) <= _MOST_ITEMS and None not in group.values()
            self._groups[prefix] = group if is_whole else None

    def _forget(self, changed: Iterable[bytes]) -> None:
        """Drop what was fetched of these keys, which now have other values on the server."""
        for key in changed:
            self._prefetched.pop(key, None)
            self._groups.pop(key[:_PREFIX_BYTES], None)
