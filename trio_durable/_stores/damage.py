"""Stored bytes that can't be read, and how their harm is kept small.

Code that acts for one execution catches nothing: what it can't read reaches its caller as
`Damaged`. Code that serves many reads through this module, which logs the damage once and passes
over it. In place of an execution's own record a store gives a blocked stand-in, so that an operator
can find it, and `terminate` and `purge` it like any other.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar

import msgspec

from .._records import keys
from .._records.execution import ANY_VERSION, Execution, Holds, Status
from .interface import Damaged, Reader

T = TypeVar("T")

_logger = logging.getLogger("trio_durable")

# A store without checksums shows damage only when a value is decoded.
UNREADABLE = (Damaged, msgspec.DecodeError, UnicodeDecodeError)

ORIGINAL = b"!"
"""Under `keys.of(serial, ...)`: the bytes that a stand-in replaced, kept for a repair by hand."""

# No function has this name, so no worker can claim a stand-in.
_NO_FUNCTION = ""
_FIRST_PAGE = 8


@contextmanager
def passed_over(key: bytes) -> Iterator[None]:
    """End the block, and log that once, if what it reads under a key is damaged."""
    try:
        yield
    except UNREADABLE as error:
        _report_record(key, error)


def load(
    reader: Reader,
    key: bytes,
    decode: Callable[[bytes], T],
    instead: Callable[[], T | None] = lambda: None,
) -> T | None:
    """The record under a key. One that is damaged is logged, and replaced or taken for absent."""
    try:
        data = reader.get(key)
        return None if data is None else decode(data)
    except UNREADABLE as error:
        _report_record(key, error)
    return instead()


def exists(reader: Reader, key: bytes) -> bool:
    """Whether a key has a value, readable or not."""
    return load(reader, key, bytes, instead=bytes) is not None


def load_all(
    reader: Reader,
    prefix: bytes,
    decode: Callable[[bytes], T],
    *,
    after: bytes | None = None,
    limit: int | None = None,
) -> list[tuple[bytes, T | None]]:
    """The records under a prefix. One that is damaged is logged, and given as None."""
    return decoded(prefix, reader.salvage(prefix, after=after, limit=limit), decode)


def decoded(
    prefix: bytes, items: Iterable[tuple[bytes, bytes | None]], decode: Callable[[bytes], T]
) -> list[tuple[bytes, T | None]]:
    """Like `load_all`, for what has been salvaged already."""
    records: list[tuple[bytes, T | None]] = []
    for key, data in items:
        try:
            records.append((key, None if data is None else decode(data)))
        except UNREADABLE as error:
            _report_record(prefix + key, error)
            records.append((key, None))
    return records


def pages(
    reader: Reader, prefix: bytes, decode: Callable[[bytes], T], largest: int = 256
) -> Iterator[tuple[bytes, T | None]]:
    """Like `load_all`, but read as they are asked for, a few at first."""
    after, limit = None, _FIRST_PAGE
    while True:
        page = load_all(reader, prefix, decode, after=after, limit=limit)
        yield from page
        if len(page) < limit:
            return
        after, limit = page[-1][0], min(2 * limit, largest)


def stand_in(reader: Reader, id: str, serial: bytes, detail: str) -> Execution:
    """A blocked execution with the id and serial of a damaged one. The damage is logged once.

    ``detail`` completes "its record ...". All that only the record knew is gone, the link to a
    parent included. The journal can still be read, and ending the stand-in frees its permits and
    cancels its children.
    """
    reason = (
        f"its record in the store is damaged: it {detail}; restore a backup, or terminate the "
        "execution and purge it"
    )
    report(f"Execution {id!r} is blocked: {reason}", serial)
    # A serial begins with the time of creation, in nanoseconds.
    created_at = int.from_bytes(serial[:8]) / 1e9
    chunks = pages(reader, keys.of(serial, keys.JOURNAL), len, largest=16)
    return Execution(
        id=id,
        serial=serial,
        token=bytes(16),
        function=_NO_FUNCTION,
        version=ANY_VERSION,
        target="",
        priority=0,
        status=Status.BLOCKED,
        created_at=created_at,
        starts_at=created_at,
        updated_at=created_at,
        epoch=1,
        position=max((int.from_bytes(end) for end, _ in chunks), default=0),
        blocked_reason=reason,
        # It may have some, and only a count above zero makes its end look for them.
        holds=Holds(cleanups=1),
    )


def is_stand_in(execution: Execution) -> bool:
    """Whether an execution replaces a damaged one. It must never be queued, resumed or forked."""
    return execution.function == _NO_FUNCTION


@lru_cache(maxsize=4096)
def report(message: str, subject: bytes) -> None:
    """Log damage as an error, once in this process for each message about a serial or key."""
    _logger.error("%s", message)


def _report_record(key: bytes, error: Exception) -> None:
    report(f"the damaged record under {key!r} is passed over: {error}", key)
