"""How many executions started and ended in each minute of the last week, and how many were queued.

Each open store counts in a tally of its own, in the commit that it counts. So the numbers are
exact, and no two writers share a key. Workers fold past tallies into one record for each hour.
The queue is counted by its changes, and its length is worked out backwards from the present.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable
from operator import add
from typing import NamedTuple

import msgspec

from .._records import keys
from .._records.execution import Status, encode_record
from .._stores.damage import load, load_all, pages
from .._stores.interface import Reader, Transaction

KEPT_SECONDS = 7 * 86400

# By then every write that began in a tally's minute has ended.
_SETTLED_MINUTES = 3
_FOLDED_AT_ONCE = 2000


class Counts(NamedTuple):
    """One minute's numbers. As stored, ``queued`` is by how much the queue grew."""

    started: int = 0
    resolved: int = 0
    rejected: int = 0
    cancelled: int = 0
    queued: int = 0


_NOTHING = Counts()
_PACKED = struct.Struct(">5i")
_decode_hour = msgspec.msgpack.Decoder(dict[int, Counts]).decode


def count(
    txn: Transaction,
    started: int = 0,
    resolved: int = 0,
    rejected: int = 0,
    cancelled: int = 0,
    queued: int = 0,
) -> None:
    """Add to this minute's numbers."""
    key = keys.TALLY + keys.number(_minute_of(txn.now)) + txn.tickets.salt
    a, b, c, d, e = load(txn, key, _unpack) or _NOTHING
    txn.put(key, _PACKED.pack(a + started, b + resolved, c + rejected, d + cancelled, e + queued))


def count_move(txn: Transaction, old: Status, new: Status) -> None:
    """Count a change of status."""
    queued = (new is Status.QUEUED) - (old is Status.QUEUED)
    ending = new is Status.RESOLVED, new is Status.REJECTED, new is Status.CANCELLED
    if queued or True in ending:
        count(txn, 0, *ending, queued)


def fold(txn: Transaction) -> None:
    """Add some of the settled tallies to their hours, and delete what is over a week old."""
    now = _minute_of(txn.now)
    if not txn.try_lock(keys.HOUR):
        return
    hours: dict[int, dict[int, Counts]] = {}
    for key, tally in load_all(txn, keys.TALLY, _unpack, limit=_FOLDED_AT_ONCE):
        if (minute := int.from_bytes(key[:8])) > now - _SETTLED_MINUTES:
            break
        txn.delete(keys.TALLY + key)
        if (hour := minute // 60) not in hours:
            hours[hour] = load(txn, keys.HOUR + keys.number(hour), _decode_hour) or {}
        hours[hour][minute] = _sum(hours[hour].get(minute, _NOTHING), tally or _NOTHING)
    for hour, minutes in hours.items():
        txn.put(keys.HOUR + keys.number(hour), encode_record(minutes))
    for key, _ in pages(txn, keys.HOUR, bytes):
        if (int.from_bytes(key) + 1) * 3600 > txn.now - KEPT_SECONDS:
            break
        txn.delete(keys.HOUR + key)


def read(reader: Reader, since: float) -> list[tuple[float, Counts]]:
    """Each minute's start and numbers, up to the present. ``queued`` is the length at its end."""
    if since > reader.now:
        return []
    first, last = _minute_of(max(since, reader.now - KEPT_SECONDS + 60)), _minute_of(reader.now)
    stored: defaultdict[int, Counts] = defaultdict(lambda: _NOTHING)
    for _, hour in load_all(reader, keys.HOUR, _decode_hour, after=_just_before(first // 60)):
        stored.update(hour or {})
    for key, tally in load_all(reader, keys.TALLY, _unpack, after=_just_before(first)):
        # Another process's clock may be a moment ahead.
        minute = min(int.from_bytes(key[:8]), last)
        stored[minute] = _sum(stored[minute], tally or _NOTHING)
    length, found = reader.counts().get(Status.QUEUED, 0), []
    for minute in range(last, first - 1, -1):
        counts = stored[minute]
        found.append((minute * 60.0, Counts(*counts[:4], max(length, 0))))
        length -= counts.queued
    return found[::-1]


def _minute_of(time: float) -> int:
    return int(time // 60) if time > 0 else 0


def _just_before(number: int) -> bytes | None:
    return keys.number(number - 1) + b"\xff" * 5 if number else None


def _sum(first: Iterable[int], second: Iterable[int]) -> Counts:
    return Counts(*map(add, first, second))


def _unpack(data: bytes) -> tuple[int, ...]:
    if len(data) != _PACKED.size:
        raise msgspec.DecodeError("it isn't a tally")
    return _PACKED.unpack(data)
