"""The keys and values that docs/format-lmdb.md describes. A change here needs a new format.

Everything is in one tree, because each named database would add dirty pages to every commit.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2b
from zlib import crc32

from ..._records.execution import Execution, Route, Status

SIGNATURE = b"!trio-durable"
COUNTS = b"c"
RECORDS = b"e"
MAP = b"k"
OWNED = b"o"
QUEUE = b"q"

# A status is stored as its place here, so a new one goes last.
_STATUSES = "queued running suspended blocked resolved rejected cancelled paused"
BY_STATUS = {Status(name): b"s%d" % number for number, name in enumerate(_STATUSES.split())}
_STATUS_BY_PREFIX = {prefix: status for status, prefix in BY_STATUS.items()}

_COUNT = struct.Struct(">Q")
_PLACE = struct.Struct(">BQ")

# Where the parts of a queue key end.
ROUTE_END = len(QUEUE) + 16
PRIORITY_END = ROUTE_END + 1
TICKET_END = ROUTE_END + _PLACE.size


def seal(key: bytes, value: bytes) -> bytes:
    """A value followed by its checksum, which also ties it to its key."""
    return value + crc32(value, crc32(key)).to_bytes(4)


def unseal(key: bytes, sealed: bytes) -> bytes | None:
    """The value, or None if it fails its checksum."""
    value = sealed[:-4]
    return value if crc32(value, crc32(key)).to_bytes(4) == sealed[-4:] else None


def pack_counts(counts: Mapping[Status, int]) -> bytes:
    """What is stored under `COUNTS`."""
    return b"".join(_COUNT.pack(counts.get(status, 0)) for status in BY_STATUS)


def unpack_counts(value: bytes) -> dict[Status, int]:
    """The inverse of `pack_counts`. Counts that it lacks at its end are zero."""
    stored = zip(BY_STATUS, _COUNT.iter_unpack(value), strict=False)
    return dict.fromkeys(BY_STATUS, 0) | {status: count for status, (count,) in stored}


def signature(format: int) -> bytes:
    """What is stored under `SIGNATURE`. Format 1 left its number out."""
    return seal(SIGNATURE, b"" if format == 1 else b"%d" % format)


def format_in(sealed: bytes | None) -> int | None:
    """The inverse of `signature`, or None for anything else."""
    text = unseal(SIGNATURE, sealed) if sealed else None
    if text == b"":
        return 1
    return int(text) if text and text.isdigit() else None


def past(prefix: bytes) -> bytes:
    """The least key that follows every key under a prefix."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])


@lru_cache(maxsize=4096)
def route_prefix(route: Route) -> bytes:
    """The prefix of a route's queue. It is a digest, since two names can outgrow a key."""
    target, function = route.target.encode(), route.function.encode()
    spelling = b"%d:%b%d:%b%d" % (len(target), target, len(function), function, route.version)
    return QUEUE + blake2b(spelling, digest_size=16).digest()


@lru_cache(maxsize=64)
def route_prefixes(routes: frozenset[Route]) -> tuple[bytes, ...]:
    """The prefixes of several routes' queues, in order."""
    return tuple(sorted(map(route_prefix, routes)))


def queue_key(execution: Execution) -> bytes:
    """Where a queued execution stands in its route's queue."""
    place = _PLACE.pack(execution.priority, execution.ticket)
    return route_prefix(execution.route) + place + execution.id.encode()


def owner_prefix(worker: str) -> bytes:
    """The prefix of the executions that a worker owns."""
    return OWNED + worker.encode() + b"\0"


def status_of(listing: bytes) -> Status:
    """The status that a key under `OWNED` or `BY_STATUS` stands for."""
    return _STATUS_BY_PREFIX.get(listing[:2], Status.RUNNING)


def index_keys(execution: Execution | None) -> tuple[bytes, ...]:
    """Every index key that leads to an execution. The first is its listing, which all have."""
    if execution is None:
        return ()
    if execution.owner is not None:
        listed = owner_prefix(execution.owner) + execution.serial
    else:
        listed = BY_STATUS[execution.status] + execution.serial
    return (listed, queue_key(execution)) if execution.status is Status.QUEUED else (listed,)
