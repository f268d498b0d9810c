"""Work on a whole store, a batch at a time: changing its key, and moving it to PostgreSQL."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from .._errors import StoreError
from .._records.execution import Execution, encode_record
from .._records.keys import KEYRING
from . import damage
from .cipher import KEYS_VARIABLE, key_id_of
from .encryption import EncryptingTransaction, KeyedStore, enrol, is_sealed_with, read_keyring
from .interface import Damaged, Reader, Store, Transaction
from .lmdb import LmdbStore

# Other writers wait while a batch is rewritten, so it is small.
_REWRITTEN_AT_ONCE = 500
_EXECUTIONS_COPIED_AT_ONCE = 1000
_ITEMS_COPIED_AT_ONCE = 10_000
_BYTES_PER_BATCH = 2 << 20
# Few, because their sizes aren't known until they have been read.
_ITEMS_PER_SCAN = 16

_Read = Callable[[Callable[[Reader], Any]], Any]
_Items = list[tuple[bytes, bytes | None]]


def rekey(store: Store, progress: Callable[[int], None] = lambda seen: None) -> int:
    """Encrypt every value with the store's first key, and say how many had to be rewritten.

    The first commit makes every writer stop using the other keys, and the last says that they are
    no longer needed. At any point between, the store is whole under the old keys and the new, and a
    second run skips what the first has done. What is damaged is logged, and left as it is.

    :param progress: Called with the number of values and records looked at so far.
    :raises StoreError: if there is no key, or a rekey to another key starts meanwhile.
    """
    if not (isinstance(store, KeyedStore) and store.cipher):
        raise StoreError(
            f"There is no key to encrypt with. Set {KEYS_VARIABLE} to the new key, followed by "
            "any old ones, separated by commas."
        )
    raw, cipher = store.raw, store.cipher
    begun = raw.write_alone(partial(enrol, cipher=cipher, rotate=True))

    def unless_overtaken(change: Callable[[EncryptingTransaction], Any], txn: Transaction) -> Any:
        if read_keyring(txn).rotation != begun.rotation:
            raise StoreError(
                "Another rekey has started on this store, so this one stopped. Nothing is lost; "
                "let that one finish."
            )
        return change(EncryptingTransaction(txn, cipher))

    seen = rewritten = 0
    for looked_at, stale, rewrite in _stale_batches(raw, begun.target):
        if stale:
            # Alone, since items take no locks: it could put back a value that has just changed.
            rewritten += raw.write_alone(partial(unless_overtaken, partial(rewrite, stale)))
        progress(seen := seen + looked_at)
    raw.write_alone(partial(unless_overtaken, _drop_old_keys))
    return rewritten


def _stale_batches(raw: Store, target: bytes) -> Iterator[tuple[int, Any, Callable[..., int]]]:
    """For each stretch of the store: its length, what in it is stale, and how to rewrite that."""
    for items in _item_batches(raw.read, _REWRITTEN_AT_ONCE):
        keys = [key for key, it in items if it and key != KEYRING and key_id_of(it) != target]
        yield len(items), keys, _rewrite_items
    for page in _execution_batches(raw.read, _REWRITTEN_AT_ONCE):
        yield len(page), [it.id for it in page if not is_sealed_with(it, target)], _rewrite_records


def _rewrite_items(stored_keys: Sequence[bytes], txn: EncryptingTransaction) -> int:
    keys = list(map(txn.plain_key, stored_keys))
    try:
        values = txn.get_many(keys)
    except Damaged:
        values = [damage.load(txn, key, bytes) for key in keys]
    items = [(key, value) for key, value in zip(keys, values, strict=True) if value]
    for key, value in items:
        txn.put(key, value)
    return len(items)


def _rewrite_records(ids: Sequence[str], txn: EncryptingTransaction) -> int:
    rewritten = 0
    for id in ids:
        stored, execution = txn.raw.execution(id), txn.execution(id)
        if stored and execution and not (stored.sealed and stored.sealed == execution.sealed):
            txn.save(execution)
            rewritten += 1
    return rewritten


def _drop_old_keys(txn: EncryptingTransaction) -> None:
    txn.raw.put(KEYRING, encode_record(txn.keyring.rotated()))


def migrate(
    source: Store, destination: Store, progress: Callable[[int, int], None] = lambda *_: None
) -> int:
    """Copy every execution and key, in one transaction, and say how many executions there were.

    Open both stores raw: encrypted values are copied as they are, and the keyring with them.

    :param progress: Called with the executions copied so far and their total. It starts again
        from zero if the connection is lost.
    :raises StoreError: if the source isn't LMDB or has live workers, or the destination isn't
        PostgreSQL or isn't empty. Neither store is changed.
    """
    if not isinstance(source, LmdbStore):
        raise StoreError("The source of a migration must be an LMDB store: give its directory.")
    if isinstance(destination, LmdbStore):
        raise StoreError("The destination of a migration must be a postgresql:// URL.")
    _require_stopped(source)
    # Only now, because it needs psycopg.
    from .postgres.transaction import PostgresTransaction

    def copy(into: Transaction, reader: Reader) -> int:
        assert isinstance(into, PostgresTransaction)
        if not into.seize_if_empty():
            raise StoreError(
                "The destination store isn't empty. Migrate into a new database, or a new schema "
                "with ?schema=NAME in the URL."
            )
        progress(copied := 0, total := sum(reader.counts().values()))
        for items in _item_batches(lambda query: query(reader), _ITEMS_COPIED_AT_ONCE):
            # For a damaged value, `get` raises.
            into.load(items=[(key, value or reader.get(key) or b"") for key, value in items])
        for page in _execution_batches(lambda query: query(reader), _EXECUTIONS_COPIED_AT_ONCE):
            into.load(executions=page)
            progress(copied := copied + len(page), total)
        _require_stopped(source)
        return copied

    return destination.write_alone(lambda into: source.read(partial(copy, into)))


def _require_stopped(source: LmdbStore) -> None:
    if source.workers():
        raise StoreError("The source store has live workers. Stop them all, then migrate.")


def _item_batches(read: _Read, most: int) -> Iterator[_Items]:
    def next_batch(reader: Reader) -> _Items:
        items: _Items = []
        last, size = after, 0
        while len(items) < most and size < _BYTES_PER_BATCH:
            if not (page := reader.salvage(b"", after=last, limit=_ITEMS_PER_SCAN)):
                break
            items += page
            last, size = page[-1][0], size + sum(len(value or b"") for _, value in page)
        return items

    after = None
    while batch := read(next_batch):
        after = batch[-1][0]
        yield batch


def _execution_batches(read: _Read, most: int) -> Iterator[list[Execution]]:
    after = None
    while batch := read(partial(Reader.executions, limit=most, after=after)):
        after = batch[-1].id, batch[-1].serial
        yield batch
