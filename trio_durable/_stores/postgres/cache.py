"""What an open store remembers from one write to the next, so that most need ask nothing.

Any of it may be out of date. A commit checks all that its write has read, so a wrong entry costs
round trips and nothing else. The floors are the exception: they are facts about a snapshot.
"""

import time
from bisect import bisect_left
from collections.abc import Collection, Mapping
from typing import NamedTuple

import attrs

from ..._records import keys
from ..._records.execution import Route
from .reader import Floor, Items, Row, Scan

# Anyone adds to these lists, under no lock, and they are used up from the front.
LISTS = (keys.ALARM, keys.FINISHED, keys.NOTICE, keys.WORKER)
# Too many, or changed by too many, to be worth remembering.
FORGETTABLE = (keys.EXECUTION, keys.HELD, keys.LIMIT, keys.RATE, keys.SCHEDULE)

# An execution's small items come with its record, in these two ranges of parts, called its groups.
# They leave out the journal and the stream.
GROUPS = ((b"k", keys.STREAM), (b"t", b"\xff"))
MOST_ITEMS = 32
LARGEST_VALUE = 16 << 10
OWN_PREFIX = len(keys.of(bytes(keys.SERIAL_BYTES)))

_MOST_EXECUTIONS = 50_000
_MOST_SHARED_PAGES = 32
# A server that has crashed may give out a transaction's id again, which a floor would then hide.
_FLOOR_SECONDS = 10.0

# An execution's id, or the number of a name's advisory lock.
Lock = str | int
PageName = tuple[bytes, bool, bool]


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
    """Only the writing thread uses it, apart from `heard_news`."""

    def __init__(self) -> None:
        # The executions that this store's workers run, and their groups.
        self.rows: dict[str, Row] = {}
        self.groups: dict[PageName, Page] = {}
        self.shared: dict[PageName, Page] = {}
        # By the range of a list, and by a worker's routes.
        self.floors: dict[tuple[bytes, bytes], Floor] = {}
        self.lanes: dict[frozenset[Route], Lanes] = {}
        # The routes on which nothing seems to have been queued since the last look.
        self.idle: set[frozenset[Route]] = set()
        # The workers that were alive when a search last found no orphan.
        self.searched_beside: set[str] | None = None
        # Locks that a write has waited for in vain. Until they are seen free, no other waits.
        self.stuck: set[Lock] = set()
        self.heard_news = False
        self._floors_expire = 0.0

    def expire(self) -> None:
        """Before a write, drop what is likely to be out of date."""
        now = time.monotonic()
        if now >= self._floors_expire:
            self.forget_floors()
            self._floors_expire = now + _FLOOR_SECONDS
        if self.heard_news:
            self.heard_news = False
            self.idle.clear()
            self.shared = {n: it for n, it in self.shared.items() if not it.low.startswith(LISTS)}

    def forget_floors(self) -> None:
        """Look at each list and queue from its very start next time."""
        self.floors.clear()
        self.lanes.clear()
        self.idle.clear()
        self.searched_beside = None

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
