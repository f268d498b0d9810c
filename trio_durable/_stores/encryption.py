"""The store that the engine sees: another store, under the keys of this process.

Encryption lies below every transition, so everything that compares values sees them plain.
"""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .._records.execution import encode_record
from .._records.keys import KEYRING
from .cipher import Cipher, MissingKey
from .encrypted_views import DecryptingReader, EncryptingTransaction
from .interface import Reader, Store, Transaction
from .keyring import Keyring, read_keyring

T = TypeVar("T")

_logger = logging.getLogger("trio_durable")


class _UnlistedKey(Exception):
    """A transaction used a key that the keyring doesn't name yet, so it must not commit."""


class KeyedStore(Store):
    """Encrypts if it has keys. With none it still looks, in every transaction, for a need of them.

    A key is entered in the keyring when it first writes, so a process that only reads never makes
    others need its key. A store that meets a key it lacks is shut out for good, and ends the lives
    of its workers: they could write nothing, yet would keep their executions from those that can.

    :raises MissingKey: here or in any later call, if the store needs a key that ``cipher`` lacks.
    """

    def __init__(self, raw: Store, cipher: Cipher) -> None:
        self.raw = raw
        self.cipher = cipher
        self.local, self.poll_interval = raw.local, raw.poll_interval
        # Asked several times a step, so it skips this layer.
        self.now = raw.now  # type: ignore[method-assign]
        self._workers: set[str] = set()
        self._shut_out: str | None = None
        raw.read(self._check)

    def __repr__(self) -> str:
        return repr(self.raw)

    def read(self, query: Callable[[Reader], T]) -> T:
        """See `Store.read`."""

        def checked(reader: Reader) -> T:
            # The keys are checked after the query, whose first round trip brings the keyring along.
            try:
                return query(DecryptingReader(reader, self.cipher) if self.cipher.ids else reader)
            finally:
                self._check(reader)

        return self._guarded(partial(self.raw.read, checked))

    def write(self, change: Callable[[Transaction], T], ids: Collection[str] = ()) -> T:
        """See `Store.write`."""
        return self._guarded(partial(self.raw.write, partial(self._apply, change), ids))

    def write_alone(self, change: Callable[[Transaction], T]) -> T:
        """See `Store.write_alone`."""
        return self._guarded(partial(self.raw.write_alone, partial(self._apply, change)))

    def _guarded(self, use: Callable[[], T]) -> T:
        """Use the raw store, listing our key if it is new, or shutting us out if we lack one."""
        if self._shut_out:
            raise MissingKey(self._shut_out)
        try:
            while True:
                try:
                    return use()
                except _UnlistedKey:
                    pass
                if self.raw.write_alone(self._list_key).has_plain:
                    _logger.warning(
                        "The store is encrypted from now on, but what it already holds is plain. "
                        "Run `trio-durable rekey` to encrypt that too."
                    )
        except MissingKey as error:
            self._shut_out = str(error)
            for worker in list(self._workers):
                _logger.error("This worker must be restarted, and gives up its work. %s", error)
                self.unregister(worker)
            raise

    def _check(self, reader: Reader) -> None:
        if (keyring := read_keyring(reader)).needed:
            keyring.check(self.cipher)

    def _apply(self, change: Callable[[Transaction], T], txn: Transaction) -> T:
        if not self.cipher.ids:
            self._check(txn)
            return change(txn)
        encrypting = EncryptingTransaction(txn, self.cipher)
        result = change(encrypting)
        if encrypting.finish() not in (None, *encrypting.keyring.needed):
            raise _UnlistedKey
        return result

    def _list_key(self, txn: Transaction) -> Keyring:
        keyring = read_keyring(txn)
        keyring.check(self.cipher)
        if not (keyring.needed or txn.salvage(b"", limit=1) or any(txn.counts().values())):
            keyring = Keyring(has_plain=False)
        keyring = keyring.with_key(keyring.writing_key(self.cipher))
        txn.put(KEYRING, encode_record(keyring))
        return keyring

    def now(self) -> float:
        """See `Store.now`."""
        return self.raw.now()

    def register(self) -> str:
        """See `Store.register`."""
        worker = self._guarded(self.raw.register)
        self._workers.add(worker)
        return worker

    def unregister(self, worker: str) -> None:
        """See `Store.unregister`."""
        with suppress(KeyError):
            self._workers.remove(worker)
            self.raw.unregister(worker)

    def workers(self) -> set[str]:
        """See `Store.workers`."""
        return self.raw.workers()

    def tenure(self, worker: str) -> int | None:
        """See `Store.tenure`."""
        return None if self._shut_out else self.raw.tenure(worker)

    def listen(self, callback: Callable[[set[int]], None]) -> None:
        """See `Store.listen`."""
        self.raw.listen(callback)

    def on_flush(self, callback: Callable[[], None]) -> None:
        """See `Store.on_flush`."""
        self.raw.on_flush(callback)

    def close(self) -> None:
        """See `Store.close`."""
        self.raw.close()


def cipher_of(store: Store) -> Cipher:
    """The keys with which a store was opened. They are none if it was opened raw."""
    return store.cipher if isinstance(store, KeyedStore) else Cipher()
