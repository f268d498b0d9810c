"""Group commit: many operations in one transaction, each with an outcome of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from .._errors import DurableError, StoreError
from .._stores.damage import UNREADABLE
from .._stores.interface import Busy, CommitInDoubt, Damaged, Store, Transaction, Unavailable

Operation = Callable[[Transaction], Any]


@attrs.define(eq=False)
class Batch:
    """What one engine has to write. A result that is an exception means that nothing was done."""

    operations: list[Operation]
    # It comes after the operations of every batch in the commit, so it sees the work they made.
    sweep: Operation | None
    ids: list[str]
    results: Sequence[Any] = ()
    swept: Any = None


def commit(store: Store, batches: Sequence[Batch]) -> set[int]:
    """Write the batches, fill in their results, and give the topics that they touched."""
    operations = [operation for batch in batches for operation in batch.operations]
    operations += [batch.sweep for batch in batches if batch.sweep is not None]
    topics: set[int] = set()
    ids = [id for batch in batches for id in batch.ids]
    results = _write(store, operations, ids, topics)
    start = 0
    for batch in batches:
        batch.results = results[start : start + len(batch.operations)]
        start += len(batch.operations)
    for batch in batches:
        if batch.sweep is not None:
            batch.swept = results[start]
            start += 1
    return topics


def _write(
    store: Store, operations: list[Operation], ids: list[str], topics: set[int]
) -> list[Any]:
    try:
        results, touched = store.write(lambda txn: (_apply(txn, operations), txn.topics), ids)
    except _SomeAreBusy as some:
        free = [each for n, each in enumerate(operations) if n not in some.busy]
        rest = iter(_write(store, free, ids, topics) if free else ())
        return [some.busy.get(n) or next(rest) for n in range(len(operations))]
    except Exception as error:
        outage = isinstance(error, CommitInDoubt | Unavailable)
        if len(operations) == 1 or outage or not _answers(store):
            return [as_store_error(error)] * len(operations)
        # One of them may be all that the store can't take, and it must harm no other.
        half = len(operations) // 2
        first = _write(store, operations[:half], [], topics)
        return first + _write(store, operations[half:], [], topics)
    topics |= touched
    return results


class _SomeAreBusy(Exception):
    """Undoes a transaction, in which the operations with these numbers stopped halfway."""

    def __init__(self, busy: dict[int, Busy]) -> None:
        self.busy = busy


def _apply(txn: Transaction, operations: list[Operation]) -> list[Any]:
    results = []
    busy: dict[int, Busy] = {}
    for number, operation in enumerate(operations):
        try:
            results.append(operation(txn))
        except Busy as error:
            # The rest still run, so that one pass finds all that must wait.
            busy[number] = error.with_traceback(None)
        except Exception as error:
            if busy:
                break
            if isinstance(error, StoreError) or not isinstance(error, DurableError):
                raise
            results.append(error.with_traceback(None))
    if busy:
        raise _SomeAreBusy(busy)
    return results


def _answers(store: Store) -> bool:
    try:
        store.write(lambda txn: txn.get(b"?"))
    except Exception:
        return False
    return True


def as_store_error(error: Exception) -> StoreError:
    """What to tell the user of a failure inside a transaction."""
    if isinstance(error, StoreError):
        return error
    failure: StoreError
    if isinstance(error, UNREADABLE):
        failure = Damaged(f"the store is damaged: a record is unreadable ({error}); restore it")
    else:
        failure = StoreError(f"the store holds something unexpected, which raised {error!r}")
    failure.__cause__ = error
    return failure
