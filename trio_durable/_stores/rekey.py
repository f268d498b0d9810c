"""Rewriting a store under one key, while it is in use.

The first commit makes every writer stop using the other keys. Then each value that has another
key, or none, is rewritten, and the last commit says that those keys are no longer needed. At any
point between, the store is whole under the old keys and the new, and a second run skips what the
first has done. What is damaged is logged, and left as it is.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from .._errors import StoreError
from .._records.execution import Execution, encode_record
from .._records.keys import KEYRING
from . import damage
from .cipher import KEYS_VARIABLE, key_id_of
from .encryption import EncryptingTransaction, KeyedStore, is_sealed_with
from .interface import Damaged, Reader, Store, Transaction
from .keyring import enrol, read_keyring

# Other writers wait while a batch is rewritten, so it is small.
_ITEMS_PER_BATCH = 500
_BYTES_PER_BATCH = 2 << 20
# Few, because their sizes aren't known until they have been read.
_ITEMS_PER_SCAN = 16


def rekey(store: Store, progress: Callable[[int], None] | None = None) -> int:
    """Encrypt every value with the store's first key, and say how many had to be rewritten.

    :param progress: Called with the number of values and records looked at so far.
    :raises StoreError: if there is no key, or a rekey to another key starts meanwhile.
    """
    if not (isinstance(store, KeyedStore) and store.cipher):
        raise StoreError(
            f"There is no key to encrypt with. Set {KEYS_VARIABLE} to the new key, followed by "
            "any old ones, separated by commas."
        )
    rotation = _Rotation(store)
    seen = rewritten = 0
    for looked_at, rewrite in rotation.batches():
        if rewrite is not None:
            rewritten += store.raw.write_alone(rewrite)
        seen += looked_at
        if progress:
            progress(seen)
    store.raw.write_alone(rotation.finish)
    return rewritten


class _Rotation:
    """One run of a rekey.

    It rewrites in `write_alone`, since items take no locks: it could otherwise put back a value
    that another writer has just changed or deleted.
    """

    def __init__(self, store: KeyedStore) -> None:
        self._store = store
        self._target = store.cipher.ids[0]
        self._number = store.raw.write_alone(self._begin)

    def _begin(self, txn: Transaction) -> int:
        keyring = read_keyring(txn)
        keyring.check(self._store.cipher)
        return enrol(txn, keyring.rotating_to(self._target), self._store.cipher).rotation

    def finish(self, txn: Transaction) -> None:
        """Let go of the other keys."""
        self._check_not_overtaken(txn)
        txn.put(KEYRING, encode_record(read_keyring(txn).rotated()))

    def _check_not_overtaken(self, txn: Transaction) -> None:
        if read_keyring(txn).rotation != self._number:
            raise StoreError(
                "Another rekey has started on this store, so this one stopped. Nothing is lost; "
                "let that one finish."
            )

    def batches(self) -> Iterator[tuple[int, Callable[[Transaction], int] | None]]:
        """For each stretch of the store, its length and the change that it needs."""
        raw = self._store.raw
        last_key = None
        while items := raw.read(partial(self._next_items, last_key)):
            last_key = items[-1][0]
            keys = [key for key, is_stale in items if is_stale]
            yield len(items), partial(self._rewrite_items, keys) if keys else None
        last = None
        while page := raw.read(partial(_next_records, last)):
            last = page[-1].id, page[-1].serial
            ids = [each.id for each in page if not is_sealed_with(each, self._target)]
            yield len(page), partial(self._rewrite_records, ids) if ids else None

    def _is_stale(self, stored: bytes) -> bool:
        return key_id_of(stored) != self._target

    def _next_items(self, after: bytes | None, reader: Reader) -> list[tuple[bytes, bool]]:
        found: list[tuple[bytes, bool]] = []
        size = 0
        while len(found) < _ITEMS_PER_BATCH and size < _BYTES_PER_BATCH:
            page = reader.salvage(b"", after=after, limit=_ITEMS_PER_SCAN)
            if not page:
                break
            after = page[-1][0]
            for key, value in page:
                found.append((key, bool(value and key != KEYRING and self._is_stale(value))))
                size += len(value or b"")
        return found

    def _rewrite_items(self, stored_keys: Sequence[bytes], raw: Transaction) -> int:
        self._check_not_overtaken(raw)
        txn = EncryptingTransaction(raw, self._store.cipher)
        keys = list(map(txn.plain_key, stored_keys))
        try:
            values = txn.get_many(keys)
        except Damaged:
            values = [damage.load(txn, key, bytes) for key in keys]
        items = [(key, value) for key, value in zip(keys, values, strict=True) if value]
        for key, value in items:
            txn.put(key, value)
        return len(items)

    def _rewrite_records(self, ids: Sequence[str], raw: Transaction) -> int:
        self._check_not_overtaken(raw)
        txn = EncryptingTransaction(raw, self._store.cipher)
        rewritten = 0
        for id in ids:
            stored, execution = raw.execution(id), txn.execution(id)
            if stored and execution and not (stored.sealed and stored.sealed == execution.sealed):
                txn.save(execution)
                rewritten += 1
        return rewritten


def _next_records(after: tuple[str, bytes] | None, reader: Reader) -> list[Execution]:
    return reader.executions(limit=_ITEMS_PER_BATCH, after=after)
