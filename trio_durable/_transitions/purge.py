"""Deleting finished executions, a bounded amount at a time.

No live execution needs a finished one: a child's result is copied to its parent when it ends.
"""

from typing import NamedTuple

from .._records import keys
from .._records.execution import FINAL, Execution
from .._stores.damage import is_stand_in
from .._stores.interface import Busy, Transaction
from .basics import find_listed, remove_from_lists

FULL_BATCH = 200

_KEYS_PER_EXECUTION = 20
# One that can't be purged is listed again as if it had finished this much later than now.
_POSTPONEMENT_SECONDS = 60


class Purged(NamedTuple):
    """One batch: how many executions went, and whether another batch is due."""

    deleted: int
    more: bool
    oldest_left: float | None = None


def purge(txn: Transaction, finished_by: float, size: int = FULL_BATCH) -> Purged:
    """Delete up to ``size`` of the executions that had finished by a time."""
    txn.lock(keys.FINISHED)
    purged = _purge(txn, finished_by, size)
    if purged.deleted and not purged.more and txn.salvage(keys.TRASH, limit=1):
        return purged._replace(more=True)
    return purged


def postpone(txn: Transaction, finished_by: float) -> str | None:
    """Put off the purge of the oldest execution, if that is due, and give its name."""
    txn.lock(keys.FINISHED)
    for key, id in txn.salvage(keys.FINISHED, limit=1):
        if keys.time_at_start_of(key) <= finished_by:
            txn.delete(keys.FINISHED + key)
            txn.put(keys.finished(txn.now + _POSTPONEMENT_SECONDS, key[8:]), id or b"")
            return id.decode(errors="replace") if id else key[8:].hex()
    return None


def _purge(txn: Transaction, finished_by: float, size: int) -> Purged:
    budget = size * _KEYS_PER_EXECUTION
    for serial, _ in txn.salvage(keys.TRASH):
        budget -= txn.clear(keys.of(serial), budget)
        if not budget:
            return Purged(0, more=True)
        txn.delete(keys.TRASH + serial)
    deleted, after = 0, None
    locked: list[float] = []
    # Another round only makes up for those that were locked, which stay for the next purge.
    while oldest := txn.salvage(keys.FINISHED, after=after, limit=size):
        after, is_full, size = oldest[-1][0], len(oldest) == size, 0
        for key, id in oldest:
            if (finished_at := keys.time_at_start_of(key)) > finished_by:
                return Purged(deleted, False, min([finished_at, *locked]))
            serial = key[8:]
            try:
                execution = find_listed(txn, serial, id)
            except Busy:
                locked.append(finished_at)
                size += 1
                continue
            txn.delete(keys.FINISHED + key)
            if execution and not _remove_record(txn, execution, finished_at):
                continue
            deleted += execution is not None
            budget -= txn.clear(keys.of(serial), budget)
            if not budget:
                txn.put(keys.TRASH + serial, b"")
                return Purged(deleted, more=True)
        if not (is_full and size):
            return Purged(deleted, is_full, min(locked, default=None))
    return Purged(deleted, False, min(locked, default=None))


def _remove_record(txn: Transaction, execution: Execution, finished_at: float) -> bool:
    if not is_stand_in(execution):
        # It may have been retried since the entry was read, and may even have finished again.
        if execution.status not in FINAL:
            return False
        if execution.updated_at > finished_at:
            txn.put(keys.finished(execution.updated_at, execution.serial), execution.id.encode())
            return False
    remove_from_lists(txn, execution)
    txn.remove(execution)
    if execution.origin.lineage:
        txn.put(keys.TRASH + execution.origin.lineage, b"")
    return True
