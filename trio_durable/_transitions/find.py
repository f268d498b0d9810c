"""Finding executions by any mix of filters, at a cost that follows the page and not the store.

Each filter is a list in order of serial. They are joined by leapfrogging: each in turn seeks to the
serial that the one before it stopped at, until all agree. So the rarest list sets the cost.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from operator import itemgetter

import attrs

from .._records import indexes, keys
from .._records.execution import Execution, Status
from .._stores.interface import Reader

_LAST_SERIAL = 2 ** (8 * keys.SERIAL_BYTES) - 1
_LARGEST_FETCH = 512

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
    prefix: str = ""
    tags: Mapping[str, str] = attrs.Factory(dict)
    # Unix times. The start was stored at or after ``since``, and before ``until``.
    since: float | None = None
    until: float | None = None
    roots: bool = False
    retrying: bool = False

    def matches(self, execution: Execution) -> bool:
        """Whether an execution passes every filter."""
        first, last = self.serials()
        return (
            self.status in (None, execution.status)
            and self.function in (None, execution.function)
            and execution.id.startswith(self.prefix)
            and self.tags.items() <= execution.tags.items()
            and first <= int.from_bytes(execution.serial) <= last
            and not (self.roots and execution.origin.parent)
            and not (self.retrying and not execution.calls.retrying)
        )

    def serials(self) -> tuple[int, int]:
        """The first and last serial in the span of time, as numbers."""
        return (
            0 if self.since is None else _first_serial_at(self.since),
            _LAST_SERIAL if self.until is None else _first_serial_at(self.until) - 1,
        )


def _first_serial_at(time: float) -> int:
    # A datetime rounds to microseconds. An execution must be found since its own created_at.
    nanoseconds = int(min(max(time * 1e9, 0), 2**63)) - 1000
    return max(nanoseconds, 0) << 32


def find(
    reader: Reader,
    filter: Filter,
    after: tuple[str, bytes] | None = None,
    limit: int = 200,
    newest_first: bool = False,
) -> list[Execution]:
    """Up to ``limit`` matching executions that follow the id and serial in ``after``.

    They are in order of creation or, given a prefix, of id. ``newest_first`` reverses either.
    """
    if filter == Filter(status=filter.status, prefix=filter.prefix):
        return reader.executions(
            limit=limit,
            status=filter.status,
            prefix=filter.prefix,
            after=after,
            newest_first=newest_first,
        )
    if filter.prefix:
        return _by_id(reader, filter, after, limit, newest_first)
    joined = _join(reader, filter, after[1] if after else None, newest_first)
    return list(islice((each for each in joined if each and filter.matches(each)), limit))


def count(reader: Reader, filter: Filter, limit: int) -> int:
    """How many executions match, counted no further than ``limit``."""
    if filter == Filter(status=filter.status):
        counts = reader.counts()
        return min(limit, counts[filter.status] if filter.status else sum(counts.values()))
    found, after = 0, None
    while found < limit and (page := find(reader, filter, after, min(limit - found, 2000))):
        found, after = found + len(page), (page[-1].id, page[-1].serial)
    return found


def _by_id(
    reader: Reader, filter: Filter, after: tuple[str, bytes] | None, limit: int, backwards: bool
) -> list[Execution]:
    """Walk the ids and the join side by side, since either may be by far the shorter way."""
    joined = _join(reader, filter, None, newest_first=False)
    from_join: list[Execution] = []
    page: list[Execution] = []
    stride = max(limit, 16)
    while True:
        walked = reader.executions(
            limit=stride, prefix=filter.prefix, after=after, newest_first=backwards
        )
        page += [each for each in walked if filter.matches(each)]
        if len(page) >= limit or len(walked) < stride:
            return page[:limit]
        after = walked[-1].id, walked[-1].serial
        steps = list(islice(joined, stride))
        from_join += [each for each in steps if each and filter.matches(each)]
        if len(steps) < stride:
            # Python orders text as UTF-8 orders its bytes.
            rest = [e for e in from_join if (e.id < after[0] if backwards else e.id > after[0])]
            return (page + sorted(rest, key=lambda each: each.id, reverse=backwards))[:limit]
        stride = min(stride * 2, 4 * _LARGEST_FETCH)


def _join(
    reader: Reader, filter: Filter, after: bytes | None, newest_first: bool
) -> Iterator[Execution | None]:
    """The executions that are in every list, and None for each round of seeks that found none."""
    sign = -1 if newest_first else 1
    first, last = filter.serials()
    rank, end = (-last, -first) if newest_first else (first, last)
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
        execution = reader.execution(found) if isinstance(found, str) else found
        # The lists of a damaged record can't be worked out, so its entries outlive its purge.
        yield execution if execution and sign * int.from_bytes(execution.serial) == rank else None
        rank += 1


def _lists(reader: Reader, filter: Filter, sign: int) -> list[_Seek]:
    def in_map(prefix: bytes) -> _Seek:
        def fetch(after: bytes | None, limit: int) -> list[_Member]:
            items = reader.scan(prefix, after=after, limit=limit, backwards=sign < 0)
            return [(sign * int.from_bytes(serial), id.decode()) for serial, id in items]

        return _Cursor(fetch, sign).seek

    def in_store(after: bytes | None, limit: int) -> list[_Member]:
        found = reader.executions(
            limit=limit,
            status=filter.status,
            after=None if after is None else ("", after),
            newest_first=sign < 0,
        )
        return [(sign * int.from_bytes(each.serial), each) for each in found]

    lists = [in_map(indexes.tag_list(name, value)) for name, value in filter.tags.items()]
    if filter.retrying:
        lists.append(in_map(indexes.RETRYING))
    if filter.function is not None:
        kinds = [True] if filter.roots else [True, False]
        parts = [indexes.function_list(filter.function, roots=roots) for roots in kinds]
        lists.append(_union([in_map(part) for part in parts]))
    elif filter.roots:
        lists.append(_union([in_map(part) for part in _lists_of_roots(reader)]))
    if filter.status is not None or not lists:
        # It goes last, because the last list's member is used, and this one's are whole records.
        lists.append(_Cursor(in_store, sign).seek)
    return lists


def _lists_of_roots(reader: Reader) -> Iterator[bytes]:
    after = None
    while first := reader.salvage(indexes.ROOTS, after=after, limit=1):
        digest = first[0][0][: -keys.SERIAL_BYTES]
        yield indexes.ROOTS + digest
        after = digest + b"\xff"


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
