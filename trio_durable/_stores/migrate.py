"""Copying a stopped LMDB store into an empty PostgreSQL one."""

from collections.abc import Callable, Iterator

from .._errors import StoreError
from .._records.execution import Execution
from .encryption import KeyedStore
from .interface import Reader, Store, Transaction
from .lmdb import LmdbStore

_EXECUTIONS_PER_BATCH = 1000
_BYTES_PER_BATCH = 2 << 20
# Few, because their sizes aren't known until they have been read.
_ITEMS_PER_SCAN = 8
# Roughly what Python spends on an item, apart from its bytes.
_ITEM_OVERHEAD = 128


def migrate(
    source: Store, destination: Store, progress: Callable[[int, int], None] | None = None
) -> int:
    """Copy every execution and key, in one transaction, and say how many executions there were.

    :param progress: Called with the executions copied so far and their total. It starts again
        from zero if the connection is lost.
    :raises StoreError: if the source isn't LMDB or has live workers, or the destination isn't
        PostgreSQL or isn't empty. Neither store is changed.
    """
    # Encrypted values are copied as they are, and the keyring with them.
    source, destination = _raw(source), _raw(destination)
    if not isinstance(source, LmdbStore):
        raise StoreError("The source of a migration must be an LMDB store: give its directory.")
    if isinstance(destination, LmdbStore):
        raise StoreError("The destination of a migration must be a postgresql:// URL.")
    _require_stopped(source)
    # Only now, because it needs psycopg.
    from .postgres.transaction import PostgresTransaction

    report = progress or (lambda copied, total: None)

    def copy(transaction: Transaction, reader: Reader) -> int:
        assert isinstance(transaction, PostgresTransaction)
        if not transaction.seize_if_empty():
            raise StoreError(
                "The destination store isn't empty. Migrate into a new database, or a new schema "
                "with ?schema=NAME in the URL."
            )
        copied, total = 0, sum(reader.counts().values())
        report(copied, total)
        for items in _item_batches(reader):
            transaction.load(items=items)
        for executions in _execution_batches(reader):
            transaction.load(executions=executions)
            copied += len(executions)
            report(copied, total)
        _require_stopped(source)
        return copied

    return destination.write_alone(lambda into: source.read(lambda reader: copy(into, reader)))


def _raw(store: Store) -> Store:
    return store.raw if isinstance(store, KeyedStore) else store


def _require_stopped(source: LmdbStore) -> None:
    if source.workers():
        raise StoreError("The source store has live workers. Stop them all, then migrate.")


def _item_batches(reader: Reader) -> Iterator[list[tuple[bytes, bytes]]]:
    batch: list[tuple[bytes, bytes]] = []
    size = 0
    after = None
    while items := reader.scan(b"", after=after, limit=_ITEMS_PER_SCAN):
        after = items[-1][0]
        batch += items
        size += sum(len(key) + len(value) + _ITEM_OVERHEAD for key, value in items)
        if size >= _BYTES_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _execution_batches(reader: Reader) -> Iterator[list[Execution]]:
    after = None
    while batch := reader.executions(limit=_EXECUTIONS_PER_BATCH, after=after):
        after = batch[-1].id, batch[-1].serial
        yield batch
