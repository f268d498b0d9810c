"""What the store keeps for `sql`: its own name, and a mark for each outbox row that it has taken.

No transaction spans the store and the application's database. So a row's effect and its mark
commit together in the store, and only then does the row leave the outbox. Whoever reads the row
in between, after a crash or on another engine, finds the mark and only repeats the removal.

A mark is forgotten after its row has left. An engine that read the row before that, and then
stalled, would carry it out again. So forgetting raises the *generation*, and rows are accepted
only from an engine that read the present generation before it read them.
"""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from .._errors import Conflict, LimitExceeded, NotFound, SerializationError
from .._records.execution import encode_record
from .._stores.interface import Reader, Transaction
from .._transitions.basics import UNREADABLE, load_all
from .._transitions.savepoint import savepoint

_NAME = b"On"
_GENERATION = b"Og"
_MARK = b"Om"  # + digest of the row's key and its count of failures

_MOST_EXPIRED = 10_000
_ERROR_CHARACTERS = 2000


class Mark(msgspec.Struct, array_like=True, frozen=True):
    """When a row was taken and, if it was refused, the error's class and message."""

    at: float
    error: tuple[str, str] | None = None


_decode_mark = msgspec.msgpack.Decoder(Mark).decode


class Refused(Exception):
    """A row can't be read. Its argument is the reason."""


# Anything else is the store's trouble, and the rows wait for it to pass.
_ROWS_OWN_FAULTS = (Refused, Conflict, NotFound, SerializationError, LimitExceeded, *UNREADABLE)


class Job(NamedTuple):
    """One row: the name of its mark, and its effect on the store."""

    mark: bytes
    effect: Callable[[Transaction], object]


def store_name(reader: Reader) -> str | None:
    """What tells this store's receipts from those of another on the same database."""
    name = reader.get(_NAME)
    return None if name is None else name.hex()


def name_store(txn: Transaction) -> None:
    """Give the store a name, unless it has one."""
    txn.lock(_NAME)
    if txn.get(_NAME) is None:
        txn.put(_NAME, os.urandom(16))


def generation(reader: Reader) -> bytes | None:
    """Read this before the rows that go to `carry_out`."""
    return reader.get(_GENERATION)


def carry_out(txn: Transaction, read_in: bytes | None, jobs: Sequence[Job]) -> list[Mark] | None:
    """Take each row that has no mark, in order. None means that they must be read again."""
    txn.lock(_GENERATION)
    if generation(txn) != read_in:
        return None
    stored = txn.get_many([_MARK + job.mark for job in jobs])
    return [
        _take(txn, job) if data is None else _decode_mark(data)
        for job, data in zip(jobs, stored, strict=True)
    ]


def _take(txn: Transaction, job: Job) -> Mark:
    mark = Mark(txn.now)
    try:
        with savepoint(txn) as part:
            job.effect(part)
    except _ROWS_OWN_FAULTS as error:
        cause = error.args[0] if isinstance(error, Refused) else error
        message = str(cause)[:_ERROR_CHARACTERS].encode(errors="replace").decode()
        mark = Mark(txn.now, (type(cause).__name__, message.replace("\0", " ")))
    txn.put(_MARK + job.mark, encode_record(mark))
    return mark


def forget(txn: Transaction, marks: Sequence[bytes]) -> None:
    """Drop the marks of rows that no longer wait in the outbox."""
    txn.lock(_GENERATION)
    txn.put(_GENERATION, (int.from_bytes(generation(txn) or b"") + 1).to_bytes(8))
    for mark in marks:
        txn.delete(_MARK + mark)


def older_than(reader: Reader, time: float) -> list[bytes]:
    """Marks that an engine stopped too soon to forget."""
    found = load_all(reader, _MARK, _decode_mark, limit=_MOST_EXPIRED)
    return [name for name, mark in found if mark is not None and mark.at < time]
