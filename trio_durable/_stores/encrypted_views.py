"""A reader and a transaction that show plain values over a store that holds them encrypted.

Every value in the ordered map is encrypted and bound to its key, whatever it is, so a new kind of
record needs no change here. Only empty values and the keyring are not. In an execution's record
only the tags and the reason for a block are.
"""

import base64
import binascii
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

from msgspec import msgpack
from msgspec.structs import replace

from .._records import keys
from .._records.execution import Execution, Route, Status
from .._records.keys import KEYRING
from . import damage
from .cipher import Cipher, Encrypt, altered, key_id_of
from .interface import Damaged, Reader, Transaction
from .keyring import Keyring, read_keyring

# Then the encrypted reason, in base64.
_REASON_MARK = "\0encrypted "
# The one name in encrypted tags, whose value holds them all. A real name has no NUL.
_TAGS_MARK = "\0encrypted"

Salvaged = Sequence[tuple[bytes, bytes | None]]


def key_ids_in(stored: Execution) -> list[bytes | None]:
    """For each user's value in a record as it is stored, the id of its key, or None if plain."""
    ids = [key_id_of(_encrypted_tags(stored) or b"")] if stored.tags else []
    return [*ids, key_id_of(_encrypted_reason(stored) or b"")] if stored.blocked_reason else ids


def _encrypted_reason(stored: Execution) -> bytes | None:
    reason = stored.blocked_reason
    if reason is None or not reason.startswith(_REASON_MARK):
        return None
    return _from_base64(reason.removeprefix(_REASON_MARK))


def _encrypted_tags(stored: Execution) -> bytes | None:
    return _from_base64(stored.tags[_TAGS_MARK]) if _TAGS_MARK in stored.tags else None


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.encode())
    except binascii.Error:
        return b""


class DecryptingReader(Reader):
    """See `Reader` for what its methods promise."""

    def __init__(self, view: Reader, cipher: Cipher) -> None:
        self.now = view.now
        self._view = view
        self._cipher = cipher

    @cached_property
    def keyring(self) -> Keyring:
        """The store's keyring. Asking raises `MissingKey` unless we have all that it names."""
        keyring = read_keyring(self._view)
        keyring.check(self._cipher)
        return keyring

    def execution(self, id: str) -> Execution | None:
        """See `Reader.execution`."""
        execution = self._view.execution(id)
        return execution and self._revealed(execution)

    def executions(
        self,
        *,
        limit: int,
        status: Status | None = None,
        function: str | None = None,
        prefix: str = "",
        after: tuple[str, bytes] | None = None,
        newest_first: bool = False,
    ) -> list[Execution]:
        """See `Reader.executions`."""
        page = self._view.executions(
            limit=limit,
            status=status,
            function=function,
            prefix=prefix,
            after=after,
            newest_first=newest_first,
        )
        return list(map(self._revealed, page))

    def counts(self) -> dict[Status, int]:
        """See `Reader.counts`."""
        return self._view.counts()

    def get(self, key: bytes) -> bytes | None:
        """See `Reader.get`."""
        value = self._view.get(key)
        return value and self._decrypt(key, value)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """See `Reader.get_many`."""
        found = zip(keys, self._view.get_many(keys), strict=True)
        return [value and self._decrypt(key, value) for key, value in found]

    def scan(
        self,
        prefix: bytes,
        *,
        after: bytes | None = None,
        limit: int | None = None,
        backwards: bool = False,
    ) -> list[tuple[bytes, bytes]]:
        """See `Reader.scan`."""
        items = self._view.scan(prefix, after=after, limit=limit, backwards=backwards)
        return [(key, value and self._decrypt(prefix + key, value)) for key, value in items]

    def salvage(
        self, prefix: bytes, *, after: bytes | None = None, limit: int | None = None
    ) -> Salvaged:
        """See `Reader.salvage`."""
        return self._salvaged(prefix, self._view.salvage(prefix, after=after, limit=limit))

    def salvage_many(self, wanted: Sequence[tuple[bytes, int | None]]) -> list[Salvaged]:
        """See `Reader.salvage_many`."""
        found = zip(wanted, self._view.salvage_many(wanted), strict=True)
        return [self._salvaged(prefix, items) for (prefix, _), items in found]

    def _salvaged(self, prefix: bytes, items: Salvaged) -> Salvaged:
        return [(key, value and self._try_decrypt(prefix + key, value)) for key, value in items]

    def _try_decrypt(self, key: bytes, value: bytes) -> bytes | None:
        try:
            return self._decrypt(key, value)
        except Damaged as error:
            damage.report(str(error), key)
            return None

    def _decrypt(self, key: bytes, value: bytes) -> bytes:
        if key_id_of(value) in self._cipher.ids:
            return self._cipher.decrypt(value, key)
        if self.keyring.has_plain or _is_written_below(key):
            return value
        raise altered(key)

    def _revealed(self, execution: Execution) -> Execution:
        """The record itself, or a copy if anything in it had to be decrypted."""
        if execution.tags and (encrypted := _encrypted_tags(execution)) is not None:
            tags = self._try_decrypt(_tags_context(execution), encrypted)
            execution = replace(execution, tags=msgpack.decode(tags) if tags else {})
        if execution.blocked_reason and (encrypted := _encrypted_reason(execution)) is not None:
            reason = self._try_decrypt(_reason_context(execution), encrypted)
            text = reason.decode(errors="replace") if reason else "the stored reason is damaged"
            execution = replace(execution, blocked_reason=text)
        return execution


class EncryptingTransaction(DecryptingReader, Transaction):
    """See `Transaction` for what its methods promise. Call `finish` before the commit."""

    def __init__(self, txn: Transaction, cipher: Cipher) -> None:
        DecryptingReader.__init__(self, txn, cipher)
        self.tickets, self.topics = txn.tickets, txn.topics
        self._txn = txn
        self._key_id = self.keyring.writing_key(cipher)
        self._encryptor: Encrypt | None = None
        # The store below must never hold plain tags or a plain reason, as it may write a record to
        # its file at any time. So it and the caller each have their own copy of an execution that
        # has either. These are the caller's, and those of them that were saved.
        self._given: dict[str, Execution] = {}
        self._saved: dict[str, Execution] = {}

    def finish(self) -> bytes | None:
        """Prepare for the commit, and give the id of the key that was used, if any was."""
        self._hand_down()
        return self._key_id if self._encryptor else None

    def _hand_down(self) -> None:
        """Bring the store's copies up to date with what was changed after its `save`."""
        for each in list(self._saved.values()):
            if each.tags or each.blocked_reason or self._txn.execution(each.id) is not each:
                self.save(each)

    def execution(self, id: str) -> Execution | None:
        """See `Transaction`."""
        execution = self._txn.execution(id)
        return execution and self._locked(execution)

    def save(self, execution: Execution) -> None:
        """See `Transaction.save`."""
        self._given[execution.id] = self._saved[execution.id] = execution
        if execution.blocked_reason is not None:
            reason = self._encrypt(_reason_context(execution), execution.blocked_reason.encode())
            text = _REASON_MARK + base64.b64encode(reason).decode()
            execution = replace(execution, blocked_reason=text)
        if execution.tags:
            tags = self._encrypt(_tags_context(execution), msgpack.encode(execution.tags))
            execution = replace(execution, tags={_TAGS_MARK: base64.b64encode(tags).decode()})
        self._txn.save(execution)

    def remove(self, execution: Execution) -> None:
        """See `Transaction.remove`."""
        self._given.pop(execution.id, None)
        self._saved.pop(execution.id, None)
        self._txn.remove(execution)

    def put(self, key: bytes, value: bytes) -> None:
        """See `Transaction.put`."""
        self._txn.put(key, value and self._encrypt(key, value))

    def delete(self, key: bytes) -> None:
        """See `Transaction.delete`."""
        self._txn.delete(key)

    def clear(self, prefix: bytes, limit: int | None = None) -> int:
        """See `Transaction.clear`."""
        return self._txn.clear(prefix, limit)

    def lock(self, name: bytes) -> None:
        """See `Transaction.lock`."""
        self._txn.lock(name)

    def try_lock(self, name: bytes) -> bool:
        """See `Transaction.try_lock`."""
        return self._txn.try_lock(name)

    def queued(self, routes: Collection[Route], limit: int) -> Mapping[int, Iterator[Execution]]:
        """See `Transaction.queued`."""
        self._hand_down()
        queues = self._txn.queued(routes, limit)
        return {priority: map(self._locked, queue) for priority, queue in queues.items()}

    def owned_by(self, worker: str) -> list[Execution]:
        """See `Transaction.owned_by`."""
        self._hand_down()
        return list(map(self._locked, self._txn.owned_by(worker)))

    def orphans(self) -> list[Execution]:
        """See `Transaction.orphans`."""
        self._hand_down()
        return list(map(self._locked, self._txn.orphans()))

    def dead_workers(self, workers: Collection[str]) -> set[str]:
        """See `Transaction.dead_workers`."""
        return self._txn.dead_workers(workers)

    def _encrypt(self, key: bytes, value: bytes) -> bytes:
        if self._encryptor is None:
            self._encryptor = self._cipher.encryptor(self._key_id)
        return self._encryptor(value, key)

    def _revealed(self, execution: Execution) -> Execution:
        return self._given.get(execution.id) or super()._revealed(execution)

    def _locked(self, execution: Execution) -> Execution:
        given = self._given[execution.id] = self._revealed(execution)
        return given


def _reason_context(execution: Execution) -> bytes:
    # No key in the map begins with a zero byte.
    return b"\0" + execution.id.encode()


def _tags_context(execution: Execution) -> bytes:
    # Nor with this one.
    return b"\1" + execution.id.encode()


def _is_written_below(key: bytes) -> bool:
    """Whether the value is one that is put in the store without passing through encryption."""
    return key == KEYRING or key == keys.of(key[1:13], damage.ORIGINAL)
