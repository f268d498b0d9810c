"""Deleting finished executions, a bounded amount at a time.

No live execution needs a finished one: a child's result is copied to its parent when it ends.
"""

from typing import NamedTuple

from .._records import keys
from .._stores.interface import Transaction

_EXECUTIONS_PER_BATCH = 200
_KEYS_PER_BATCH = 4000


class Purged(NamedTuple):
    """One batch: how many executions went, and whether another batch is due."""

    deleted: int
    more: bool
    oldest_left: float | None = None


def purge(txn: Transaction, finished_by: float) -> Purged:
    """Delete some of the executions that had finished by a time."""
    txn.lock(keys.FINISHED)
    budget = _KEYS_PER_BATCH
    for serial, _ in txn.scan(keys.TRASH):
        budget -= txn.clear(keys.of(serial), budget)
        if not budget:
            return Purged(0, more=True)
        txn.delete(keys.TRASH + serial)
    oldest = txn.scan(keys.FINISHED, limit=_EXECUTIONS_PER_BATCH)
    for deleted, (key, id) in enumerate(oldest):
        if (finished_at := keys.time_at_start_of(key)) > finished_by:
            return Purged(deleted, more=False, oldest_left=finished_at)
        execution = txn.execution(id.decode())
        assert execution is not None, "only a purge deletes an execution, and its index entry"
        txn.delete(keys.FINISHED + key)
        txn.remove(execution)
        budget -= txn.clear(keys.of(execution.serial), budget)
        if not budget:
            txn.put(keys.TRASH + execution.serial, b"")
            return Purged(deleted + 1, more=True)
    return Purged(len(oldest), more=len(oldest) == _EXECUTIONS_PER_BATCH)
