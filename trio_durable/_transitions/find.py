"""Finding executions by any mix of filters, at a cost that follows the page and not the store.

Most filters are a list in order of serial. They are joined by leapfrogging: each in turn seeks to
the serial that the one before it stopped at, until all agree. So the rarest list sets the cost.
For another order, a walk in that order races the join, since either may be by far the shorter way.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product
from operator import itemgetter
from typing import Literal

import attrs

from .._records import indexes, keys
from .._records.execution import FINAL, Execution, Status
from .._stores.interface import Reader
from .basics import groups_under

_LAST_SERIAL = 2 ** (8 * keys.SERIAL_BYTES) - 1
_LARGEST_FETCH = 512
# A datetime rounds to microseconds. An execution must be found since the very time that it shows.
_ROUNDING = 1e-6

# Where a listing has got to: an id, and a serial or, in order of ending, `indexes.ending_of`.
Place = tuple[str, bytes]
# Executions that may match, with None for each step that found none.
_Candidates = Iterator[Execution | None]
# A member of a list: its rank, and its id or its record. A rank is the serial as a number, negated
# for newest first, so that a join always moves upwards.
_Member = tuple[int, str | Execution]
# Gives the first member whose rank is at least this.
_Seek = Callable[[int], _Member | None]


@attrs.frozen(kw_only=True)
class Filter:
    """What executions must have in common. The defaults keep them all."""

    status: Status | None = None
    function: str | None = None
    # Other names that stand for that function.
    aliases: tuple[str, ...] = ()
    version: int | None = None
    target: str | None = None
    # The name of the class that rejected them, and how the reason that blocks them begins.
    error: str | None = None
    reason: str | None = None
    prefix: str = ""
    tags: Mapping[str, str] = attrs.Factory(dict)
    # Unix times. The start was stored at or after ``since``, and before ``until``.
    since: float | None = None
    until: float | None = None
    # The same for the end. Either keeps only those that have finished.
    finished_since: float | None = None
    finished_until: float | None = None
    roots: bool = False
    retrying: bool = False

    def matches(self, execution: Execution) -> bool:
        """Whether an execution passes every filter."""
        first, last = self.serials()
        return (
            self.status in (None, execution.status)
            and self.covers(execution.function)
            and self.version in (None, execution.version)
            and self.target in (None, execution.target)
            and self.error in (None, execution.error)
            and (self.reason is None or (execution.blocked_reason or "").startswith(self.reason))
            and execution.id.startswith(self.prefix)
            and self.tags.items() <= execution.tags.items()
            and first <= int.from_bytes(execution.serial) <= last
            and (self.order != "ending" or self._ended_within(execution))
            and not (self.roots and execution.origin.parent)
            and not (self.retrying and not execution.calls.retrying)
        )

    def covers(self, function: str) -> bool:
        """Whether executions that are stored under this name may match."""
        return self.function in (None, function) or function in self.aliases

    def _ended_within(self, execution: Execution) -> bool:
        low, high = self.endings()
        return execution.status in FINAL and low <= indexes.ending_of(execution) < high

    @property
    def order(self) -> Literal["creation", "ending", "id"]:
        """What its executions are listed by."""
        if self.finished_since is not None or self.finished_until is not None:
            return "ending"
        return "id" if self.prefix else "creation"

    def place_of(self, execution: Execution) -> Place:
        """What to give `find` for the executions that follow this one."""
        by_ending = self.order == "ending"
        return execution.id, indexes.ending_of(execution) if by_ending else execution.serial

    def serials(self) -> tuple[int, int]:
        """The first and last serial in the span of creation, as numbers."""
        return (
            0 if self.since is None else _first_serial_at(self.since),
            _LAST_SERIAL if self.until is None else _first_serial_at(self.until) - 1,
        )

    def endings(self) -> tuple[bytes, bytes]:
        """The bounds of the span of ending, in the lists of endings."""
        since, until = self.finished_since, self.finished_until
        return (
            b"" if since is None else keys.time(since - _ROUNDING),
            b"\xff" if until is None else keys.time(until - _ROUNDING),
        )


def _first_serial_at(time: float) -> int:
    nanoseconds = int(min(max(time * 1e9, 0), 2**63)) - int(_ROUNDING * 1e9)
    return max(nanoseconds, 0) << 32


def find(
    reader: Reader,
    filter: Filter,
    after: Place | None = None,
    limit: int = 200,
    newest_first: bool = False,
) -> list[Execution]:
    """Up to ``limit`` matching executions that follow a place, in `Filter.order` or its reverse."""
    if filter == Filter(status=filter.status, prefix=filter.prefix):
        return reader.executions(
            limit=limit,
            status=filter.status,
            prefix=filter.prefix,
            after=after,
            newest_first=newest_first,
        )
    if _is_impossible(filter):
        return []
    if filter.order == "creation":
        joined = _join(reader, filter, after[1] if after else None, limit, newest_first)
        return list(islice((each for each in joined if each and filter.matches(each)), limit))
    # The rival is shortest on the conditions that the walk doesn't narrow by.
    unordered = attrs.evolve(filter, finished_since=None, finished_until=None)
    rival: _Candidates | None = _join(reader, filter, None, limit, newest_first=False)
    if filter.order == "id":
        walk = _by_id(reader, filter.prefix, after, limit, newest_first)
    else:
        walk = _by_ending(reader, filter, after, limit, newest_first)
        if filter.prefix:
            rival = _by_id(reader, filter.prefix, None, limit, backwards=False)
        elif unordered == Filter():
            rival = None
    return _race(filter, walk, rival, after, limit, newest_first)


def count(reader: Reader, filter: Filter, limit: int) -> int:
    """How many executions match, counted no further than ``limit``."""
    if filter == Filter(status=filter.status):
        counts = reader.counts()
        return min(limit, counts[filter.status] if filter.status else sum(counts.values()))
    if filter.function is not None and filter.error is not None and _is_one_list(filter):
        return _count_endings(
            reader, indexes.failure_list(filter.function, filter.error), filter, limit
        )
    found, after = 0, None
    while found < limit and (page := find(reader, filter, after, min(limit - found, 2000))):
        found, after = found + len(page), filter.place_of(page[-1])
    return found


def _is_one_list(filter: Filter) -> bool:
    """Whether a function's list of failures has just what matches, so that no record is needed."""
    rest = attrs.evolve(filter, function=None, error=None, finished_since=None, finished_until=None)
    return rest in (Filter(), Filter(status=Status.REJECTED))


def _count_endings(reader: Reader, prefix: bytes, filter: Filter, limit: int) -> int:
    (after, high), found = filter.endings(), 0
    while page := reader.salvage(prefix, after=after or None, limit=min(limit - found, 5000)):
        found += bisect_left(page, high, key=itemgetter(0))
        if (after := page[-1][0]) >= high or found == limit:
            break
    return found


def _is_impossible(filter: Filter) -> bool:
    """Whether no status fits, which a search would find out only at the end of a long list."""
    fitting = set(Status) if filter.status is None else {filter.status}
    if filter.order == "ending":
        fitting &= FINAL
    if filter.retrying:
        fitting -= FINAL
    if filter.error is not None:
        fitting &= {Status.REJECTED}
    if filter.reason is not None:
        fitting &= {Status.BLOCKED}
    return not fitting


def _race(
    filter: Filter,
    walk: _Candidates,
    rival: _Candidates | None,
    after: Place | None,
    limit: int,
    backwards: bool,
) -> list[Execution]:
    """Take turns until ``walk``, which is in order, fills a page, or ``rival`` has given all."""
    page: list[Execution] = []
    everything: list[Execution] = []
    stride = limit
    while True:
        steps = 0
        for each in islice(walk, stride):
            steps += 1
            if each and filter.matches(each):
                page.append(each)
                if len(page) == limit:
                    return page
        if steps < stride:
            return page
        if rival is not None:
            found = list(islice(rival, stride))
            everything += [each for each in found if each and filter.matches(each)]
            if len(found) < stride:
                break
        stride = min(stride * 2, 4 * _LARGEST_FETCH)

    def key(place: Place) -> bytes:
        return place[0].encode() if filter.order == "id" else place[1]

    keyed = sorted(((key(filter.place_of(e)), e) for e in everything), key=itemgetter(0))
    if backwards:
        return [e for at, e in keyed[::-1] if after is None or at < key(after)][:limit]
    return [e for at, e in keyed if after is None or at > key(after)][:limit]


def _by_id(
    reader: Reader, prefix: str, after: Place | None, size: int, backwards: bool
) -> _Candidates:
    while True:
        page = reader.executions(limit=size, prefix=prefix, after=after, newest_first=backwards)
        yield from page
        if len(page) < size:
            return
        after, size = (page[-1].id, page[-1].serial), min(size * 2, 4 * _LARGEST_FETCH)


def _by_ending(
    reader: Reader, filter: Filter, after: Place | None, size: int, backwards: bool
) -> _Candidates:
    """The shortest list of endings that has every match."""
    if filter.error is not None and filter.function is not None and not filter.aliases:
        prefix = indexes.failure_list(filter.function, filter.error)
    elif status := Status.REJECTED if filter.error is not None else filter.status:
        prefix = indexes.ENDED_AS.get(status, keys.FINISHED)
    else:
        prefix = keys.FINISHED
    low, high = filter.endings()
    at = high if backwards else low
    if after is not None:
        at = min(at, after[1]) if backwards else max(at, after[1])
    while True:
        page = reader.scan(prefix, after=at or None, limit=size, backwards=backwards)
        page = [(at, id) for at, id in page if low <= at < high]
        records = reader.execution_many([id.decode(errors="replace") for _, id in page])
        for (at, _), execution in zip(page, records, strict=True):
            # The id may have been reused since, or its purge put off.
            yield execution if execution and indexes.ending_of(execution) == at else None
        if len(page) < size:
            return
        size = min(size * 2, _LARGEST_FETCH)


def _join(
    reader: Reader, filter: Filter, after: bytes | None, size: int, newest_first: bool
) -> _Candidates:
    """The executions that are in every list. Their records are fetched ``size`` or so at a time."""
    sign = -1 if newest_first else 1
    members, size = _leapfrog(reader, filter, after, sign), min(size, _LARGEST_FETCH)
    while batch := list(islice(members, size)):
        ids = [member[1] for member in batch if member and isinstance(member[1], str)]
        records = dict(zip(ids, reader.execution_many(ids), strict=True))
        for member in batch:
            if member is None:
                yield None
                continue
            rank, found = member
            it = records[found] if isinstance(found, str) else found
            # The lists of a damaged record can't be worked out, so its entries outlive its purge.
            yield it if it and sign * int.from_bytes(it.serial) == rank else None
        size = min(size * 2, _LARGEST_FETCH)


def _leapfrog(
    reader: Reader, filter: Filter, after: bytes | None, sign: int
) -> Iterator[_Member | None]:
    """The members of every list, and None for each round of seeks that found none."""
    first, last = filter.serials()
    rank, end = (-last, -first) if sign < 0 else (first, last)
    if after is not None:
        rank = max(rank, sign * int.from_bytes(after) + 1)
    lists = _lists(reader, filter, sign)
    while rank <= end:
        start = rank
        for seek in lists:
            member = seek(rank)
            if member is None or member[0] > end:
                return
            rank, found = member
            if seek is lists[0]:
                start = rank
        if rank != start:
            yield None
            continue
        yield rank, found
        rank += 1


def _lists(reader: Reader, filter: Filter, sign: int) -> list[_Seek]:
    status = filter.status if filter.reason is None else Status.BLOCKED

    def in_map(prefix: bytes) -> _Seek:
        def fetch(after: bytes | None, limit: int) -> list[_Member]:
            items = reader.scan(prefix, after=after, limit=limit, backwards=sign < 0)
            return [(sign * int.from_bytes(serial), id.decode()) for serial, id in items]

        return _Cursor(fetch, sign).seek

    def in_store(after: bytes | None, limit: int) -> list[_Member]:
        found = reader.executions(
            limit=limit,
            status=status,
            after=None if after is None else ("", after),
            newest_first=sign < 0,
        )
        return [(sign * int.from_bytes(each.serial), each) for each in found]

    lists = [in_map(indexes.tag_list(name, value)) for name, value in filter.tags.items()]
    if filter.retrying:
        lists.append(in_map(indexes.RETRYING))
    if filter.error is not None:
        lists.append(in_map(indexes.error_list(filter.error)))
    if filter.function is not None or filter.target is not None or filter.roots:
        lists.append(_union([in_map(part) for part in _route_lists(reader, filter)]))
    if status is not None or not lists:
        # It goes last, because the last list's member is used, and this one's are whole records.
        lists.append(_Cursor(in_store, sign).seek)
    return lists


def _route_lists(reader: Reader, filter: Filter) -> Iterator[bytes]:
    names = [] if filter.function is None else [filter.function, *filter.aliases]
    functions = [indexes.function_part(name) for name in names] or [b""]
    target = b"" if filter.target is None else indexes.target_part(filter.target)
    kinds = [indexes.ROOTS] if filter.roots else [indexes.ROOTS, indexes.CHILDREN]
    for kind, function in product(kinds, functions):
        if function and target:
            yield kind + function + target
        else:
            found = groups_under(reader, kind + function, -keys.SERIAL_BYTES)
            yield from (each for each in found if each.endswith(target))


def _union(parts: Sequence[_Seek]) -> _Seek:
    def seek(rank: int) -> _Member | None:
        members = (member for part in parts if (member := part(rank)))
        return min(members, key=itemgetter(0), default=None)

    return seek


class _Cursor:
    """Seeks through one list, never backwards. It fetches more at a time while most is used."""

    def __init__(self, fetch: Callable[[bytes | None, int], list[_Member]], sign: int) -> None:
        self._fetch = fetch
        self._sign = sign
        self._members: list[_Member] = []
        self._used: set[int] = set()
        self._size = 4
        self._ended = False

    def seek(self, rank: int) -> _Member | None:
        """The first member whose rank is at least this."""
        if not self._ended and (not self._members or self._members[-1][0] < rank):
            dense = len(self._used) * 4 > len(self._members)
            self._size = min(self._size * 2, _LARGEST_FETCH) if dense else max(self._size // 2, 4)
            before = self._sign * (rank - 1)
            after = before.to_bytes(keys.SERIAL_BYTES) if 0 <= before <= _LAST_SERIAL else None
            self._members, self._used = self._fetch(after, self._size), set()
            self._ended = len(self._members) < self._size
        index = bisect_left(self._members, rank, key=itemgetter(0))
        self._used.add(index)
        return self._members[index] if index < len(self._members) else None
