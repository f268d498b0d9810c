"""The store that the engine sees: another store, under the keys of this process.

Encryption lies below every transition. So those compare plain values, and a new kind of record is
encrypted without a word about it: every value in the ordered map is, bound to its key. Only empty
values and the keyring are not. In an execution's record, users' data is moved into ``sealed``.
"""

import logging
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, Self, TypeVar

import msgspec
from msgspec.structs import replace

from .._errors import StoreError
from .._records import keys
from .._records.execution import Execution, Route, Status, encode_record
from .._records.keys import KEYRING
from . import damage
from .cipher import KEYS_VARIABLE, Cipher, Encrypt, MissingKey, altered, key_id_of
from .interface import Damaged, Reader, Selection, Store, Transaction

T = TypeVar("T")
Salvaged = Sequence[tuple[bytes, bytes | None]]

_logger = logging.getLogger("trio_durable")

# Where the digests of users' names lie in the keys that docs/format.md lists: each is a group. A
# change here needs a new format. Ids and functions' names are plain, so theirs are left out.
_DIGESTS = re.compile(
    rb"""
      e.{12} (?: [gkmqruvxy] | i. | tr | z.{8} ) (.{16}) # An execution's own
    | N.{28} [mqrx] (.{16})                             # A notice
    | I[tef] (.{16})                                    # The list of a tag or an error
    | A.{8}[LR] (.{16})                                 # A limiter's alarm
    | [LR] (.{16}) (?: (?: f. | q.{21} ) (.{16}) )?     # A limiter, and its fair_by keys
    | Om (.{16})                                        # A row of the outbox
    """,
    re.VERBOSE | re.DOTALL,
)
_has_digest = _DIGESTS.match
# No other key begins with this.
_MOVING = b"\xff"
_ITEMS_PER_SCAN = 64
_SECRET_BYTES = 32


class Keyring(msgspec.Struct, array_like=True, frozen=True):
    """Which keys the stored values may be encrypted with. It holds their ids, never a key.

    A store that was never encrypted has none. Every transaction reads it, and it changes only in
    `Store.write_alone`. So no value is ever written with a key that isn't in ``needed``, nor plain
    once there is one, and a process that lacks a key learns so before it takes a value for damage.
    """

    needed: tuple[bytes, ...] = ()
    # Whether values from before the first key may remain.
    has_plain: bool = True
    # Keys that a rekey has replaced. A process that lists one first writes with `target` instead,
    # or it would undo the rekey.
    retired: tuple[bytes, ...] = ()
    target: bytes = b""
    # Counts changes of the target, so that a rekey can tell that another has overtaken it.
    rotation: int = 0
    # The secret of the `_Disguise`, encrypted. It is made with the first key, and never changes.
    secret: bytes = b""

    def check(self, cipher: Cipher) -> Self:
        """This keyring, unless a process with these keys couldn't read every value."""
        missing = self.needed and [id.hex() for id in self.needed if id not in cipher.ids]
        if not missing:
            return self
        # Raised `from None`, as an error that a query made of ciphertext would only mislead.
        if not cipher:
            raise MissingKey(
                f"The store is encrypted, and no key was given. Pass keys= or set {KEYS_VARIABLE}."
            ) from None
        raise MissingKey(
            f"The store is encrypted with a key that wasn't given: it needs the key with id "
            f"{' and '.join(missing)}, and got {', '.join(id.hex() for id in cipher.ids)}. Add it "
            f"to keys= or {KEYS_VARIABLE}; an old key must stay there until `trio-durable rekey` "
            "has finished."
        ) from None

    def writing_key(self, cipher: Cipher) -> bytes:
        """The id of the key with which a process is to write."""
        return self.target if cipher.ids[0] in self.retired else cipher.ids[0]

    def rotating_to(self, id: bytes) -> "Keyring":
        """This keyring, once a rekey has begun and nothing is written with its other keys."""
        others = dict.fromkeys(each for each in self.retired + self.needed if each != id)
        rotation = self.rotation + (id != self.target or tuple(others) != self.retired)
        return replace(self, retired=tuple(others), target=id, rotation=rotation)

    def rotated(self) -> "Keyring":
        """This keyring, once a rekey has rewritten every value."""
        needed = tuple(id for id in self.needed if id not in self.retired)
        return replace(self, needed=needed, has_plain=False)


_NEVER_ENCRYPTED = Keyring()
_decode = lru_cache(maxsize=16)(msgspec.msgpack.Decoder(Keyring).decode)


def read_keyring(reader: Reader) -> Keyring:
    """The keyring in a view of the store as it is stored."""
    try:
        data = reader.get(KEYRING)
        return _NEVER_ENCRYPTED if data is None else _decode(data)
    except (Damaged, msgspec.DecodeError) as error:
        raise _unreadable() from error


def enrol(txn: Transaction, cipher: Cipher, *, rotate: bool = False) -> Keyring:
    """In `Store.write_alone`, store a keyring that lets this process write.

    The first time, it also makes the store's secret, and disguises every digest with it.

    :param rotate: Whether to retire every key but the process's first.
    """
    keyring = read_keyring(txn).check(cipher)
    if not (keyring.needed or txn.salvage(b"", limit=1) or any(txn.counts().values())):
        keyring = replace(keyring, has_plain=False)
    if rotate:
        keyring = keyring.rotating_to(cipher.ids[0])
    encrypt = cipher.encryptor(key_id := keyring.writing_key(cipher))
    if keyring.secret:
        secret = _unwrapped(keyring.secret, cipher)
    else:
        secret = os.urandom(_SECRET_BYTES)
        _disguise_all(txn, _Disguise(secret), unreadable=encrypt(b"", b"damaged"))
    needed = tuple(dict.fromkeys([*keyring.needed, key_id]))
    keyring = replace(keyring, needed=needed, secret=encrypt(secret, KEYRING))
    txn.put(KEYRING, encode_record(keyring))
    return keyring


class _Disguise:
    """Turns the map's keys into those that are stored, and back. A digest is one block of AES.

    Anyone could confirm a guess at a user's name by its digest, so each is permuted by the store's
    own secret. A user's key only wraps that secret, so a rekey moves nothing. A key keeps its
    length and prefixes, and its order among the keys that have the same digest.
    """

    def __init__(self, secret: bytes) -> None:
        from cryptography.hazmat.primitives import ciphers

        aes = ciphers.Cipher(ciphers.algorithms.AES(secret), ciphers.modes.ECB())
        self._lock = threading.Lock()
        self.hide = partial(self._permuted, aes.encryptor().update)
        self.reveal = partial(self._permuted, aes.decryptor().update)

    def _permuted(self, permute: Callable[[bytes], bytes], key: bytes) -> bytes:
        if found := _has_digest(key):
            for group, digest in enumerate(found.groups(), 1):
                if digest:
                    with self._lock:
                        key = key[: found.start(group)] + permute(digest) + key[found.end(group) :]
        return key


@lru_cache(maxsize=16)
def _disguise_of(secret: bytes, cipher: Cipher) -> _Disguise:
    return _Disguise(_unwrapped(secret, cipher))


def _unwrapped(secret: bytes, cipher: Cipher) -> bytes:
    if key_id_of(secret) in cipher.ids:
        with suppress(Damaged):
            return cipher.decrypt(secret, KEYRING)
    raise _unreadable()


def _unreadable() -> StoreError:
    # Not `Damaged`, which would be blamed on whatever execution was at hand.
    return StoreError(
        "The store is damaged: its record of encryption keys can't be read. Restore a backup."
    )


def _disguise_all(txn: Transaction, disguise: _Disguise, unreadable: bytes) -> None:
    """Move every item that has a digest, by way of `_MOVING`, or the scan would meet it again."""
    for key, value in damage.pages(txn, b"", bytes, largest=_ITEMS_PER_SCAN):
        if _has_digest(key):
            # A damaged value stays where it is, and whatever needs it still finds damage.
            txn.put(_MOVING + disguise.hide(key), unreadable if value is None else value)
            if value is not None:
                txn.delete(key)
    for key, value in damage.pages(txn, _MOVING, bytes, largest=_ITEMS_PER_SCAN):
        if value is not None and _has_digest(key):
            txn.put(key, value)
            txn.delete(_MOVING + key)


class _Private(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The users' data in an execution's record."""

    blocked_reason: str | None = None
    error: str | None = None
    tags: dict[str, str] = {}
    context: bytes = b""
    checkpoints: bytes = b""
    # What was found damaged in place of all this. It is kept for a repair by hand.
    damaged: bytes = b""

    @classmethod
    def of(cls, it: Execution) -> "_Private":
        return cls(
            it.blocked_reason, it.error, it.tags, it.context, it.crashes.checkpoints, it.sealed
        )

    def into(self, execution: Execution) -> Execution:
        """A copy of a record, with this data in place of its own."""
        copy = replace(execution)
        copy.blocked_reason, copy.error, copy.tags = self.blocked_reason, self.error, self.tags
        copy.context, copy.sealed = self.context, self.damaged
        if copy.crashes.checkpoints != self.checkpoints:
            copy.crashes = replace(copy.crashes, checkpoints=self.checkpoints)
        return copy


_BLANK = _Private()
_decode_private = msgspec.msgpack.Decoder(_Private).decode


def is_sealed_with(stored: Execution, key_id: bytes) -> bool:
    """Whether all the users' data in a record as it is stored, if any, is under this key."""
    return key_id_of(stored.sealed) == key_id or _Private.of(stored) == _BLANK


class DecryptingReader(Reader):
    """Shows plain keys and values over a view that has them encrypted."""

    def __init__(self, raw: Reader, cipher: Cipher) -> None:
        self.now = raw.now
        self._view = raw
        self._cipher = cipher

    @cached_property
    def keyring(self) -> Keyring:
        """The store's keyring. Asking raises `MissingKey` unless we have all that it names."""
        return read_keyring(self._view).check(self._cipher)

    @cached_property
    def _disguise(self) -> _Disguise | None:
        return _disguise_of(self.keyring.secret, self._cipher) if self.keyring.secret else None

    def stored_key(self, key: bytes) -> bytes:
        """A key, or a prefix, as the view below has it."""
        return self._disguise.hide(key) if _has_digest(key) and self._disguise else key

    def plain_key(self, key: bytes) -> bytes:
        """The inverse of `stored_key`."""
        return self._disguise.reveal(key) if _has_digest(key) and self._disguise else key

    def execution(self, id: str) -> Execution | None:
        execution = self._view.execution(id)
        return execution and self._revealed(execution)

    def execution_many(self, ids: Sequence[str]) -> list[Execution | None]:
        return [each and self._revealed(each) for each in self._view.execution_many(ids)]

    def select(self, selection: Selection) -> list[Execution]:
        return list(map(self._revealed, self._current().select(selection)))

    def counts(self) -> dict[Status, int]:
        return self._current().counts()

    def queues(self) -> dict[Route, tuple[int, float]]:
        return self._current().queues()

    def _current(self) -> Reader:
        """The view below, for a query that depends on the records as they are now."""
        return self._view

    def get(self, key: bytes) -> bytes | None:
        value = self._view.get(self.stored_key(key))
        return value and self._decrypt(key, value)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        found = zip(keys, self._view.get_many(list(map(self.stored_key, keys))), strict=True)
        return [value and self._decrypt(key, value) for key, value in found]

    def scan(
        self,
        prefix: bytes,
        *,
        after: bytes | None = None,
        limit: int | None = None,
        backwards: bool = False,
    ) -> list[tuple[bytes, bytes]]:
        stored, after = self._stored_range(prefix, after)
        items = self._view.scan(stored, after=after, limit=limit, backwards=backwards)
        return self._plain(stored, items, self._decrypt)

    def salvage(
        self, prefix: bytes, *, after: bytes | None = None, limit: int | None = None
    ) -> Salvaged:
        stored, after = self._stored_range(prefix, after)
        items = self._view.salvage(stored, after=after, limit=limit)
        return self._plain(stored, items, self.try_decrypt)

    def salvage_many(self, wanted: Sequence[tuple[bytes, int | None]]) -> list[Salvaged]:
        wanted = [(self.stored_key(prefix), limit) for prefix, limit in wanted]
        found = zip(wanted, self._view.salvage_many(wanted), strict=True)
        return [self._plain(stored, items, self.try_decrypt) for (stored, _), items in found]

    def _stored_range(self, prefix: bytes, after: bytes | None) -> tuple[bytes, bytes | None]:
        return self.stored_key(prefix), after and self.stored_key(prefix + after)[len(prefix) :]

    def _plain(
        self, prefix: bytes, items: Salvaged, decrypt: Callable[[bytes, bytes], object]
    ) -> list[tuple[bytes, Any]]:
        whole = ((self.plain_key(prefix + key), value) for key, value in items)
        return [(key[len(prefix) :], value and decrypt(key, value)) for key, value in whole]

    def try_decrypt(self, context: bytes, value: bytes) -> bytes | None:
        """A plain value, or None if it is damaged, which is logged."""
        try:
            return self._decrypt(context, value)
        except Damaged as error:
            damage.report(str(error), context)
            return None

    def _decrypt(self, key: bytes, value: bytes) -> bytes:
        if key_id_of(value) in self._cipher.ids:
            return self._cipher.decrypt(value, key)
        # The last two are put in the store without passing through encryption.
        if self.keyring.has_plain or key in (KEYRING, keys.of(key[1:13], damage.ORIGINAL)):
            return value
        raise altered(key)

    def _revealed(self, stored: Execution) -> Execution:
        """A record with its users' data. If that is damaged, the bytes stay in ``sealed``."""
        if not stored.sealed:
            return stored
        context = _record_context(stored)
        with damage.passed_over(context):
            return _decode_private(self._decrypt(context, stored.sealed)).into(stored)
        reason = "the stored reason is damaged" if stored.status is Status.BLOCKED else None
        return replace(stored, blocked_reason=reason)


class EncryptingTransaction(DecryptingReader, Transaction):
    """Encrypts what is written to the transaction ``raw``. Call `hand_down` before the commit."""

    def __init__(self, raw: Transaction, cipher: Cipher) -> None:
        DecryptingReader.__init__(self, raw, cipher)
        self.tickets, self.topics = raw.tickets, raw.topics
        self.raw = raw
        self.key_id = self.keyring.writing_key(cipher)
        self.used_key = False
        # The store below must never hold plain data, as it may write a record to its file at any
        # time. So the caller has copies of its own, and these are they.
        self._given: dict[str, Execution] = {}
        # Each of them as it was last saved.
        self._saved: dict[str, Execution] = {}

    @cached_property
    def _encrypt(self) -> Encrypt:
        self.used_key = True
        return self._cipher.encryptor(self.key_id)

    def hand_down(self) -> Transaction:
        """The transaction below, once it has what was changed in a record after its `save`."""
        for id, saved in self._saved.items():
            if self._given[id] != saved:
                self.save(self._given[id])
        return self.raw

    _current = hand_down

    def forget(self) -> None:
        """Hand down, and keep no execution in memory."""
        self.hand_down()
        self._given.clear()
        self._saved.clear()

    def execution(self, id: str) -> Execution | None:
        execution = self.raw.execution(id)
        return execution and self._locked(execution)

    def execution_many(self, ids: Sequence[str]) -> list[Execution | None]:
        return [self.execution(id) for id in ids]

    def save(self, execution: Execution) -> None:
        self._given[execution.id], self._saved[execution.id] = execution, replace(execution)
        stored = _BLANK.into(execution)
        if (private := _Private.of(execution)) != _BLANK:
            stored.sealed = self._encrypt(encode_record(private), _record_context(execution))
        self.raw.save(stored)

    def remove(self, execution: Execution) -> None:
        self._given.pop(execution.id, None)
        self._saved.pop(execution.id, None)
        self.raw.remove(_BLANK.into(execution))

    def put(self, key: bytes, value: bytes) -> None:
        self.used_key = True  # Even with an empty value, the key may need its disguise.
        self.raw.put(self.stored_key(key), value and self._encrypt(value, key))

    def delete(self, key: bytes) -> None:
        self.raw.delete(self.stored_key(key))

    def clear(self, prefix: bytes, limit: int | None = None) -> int:
        return self.raw.clear(self.stored_key(prefix), limit)

    def lock(self, name: bytes) -> None:
        self.raw.lock(self.stored_key(name))

    def try_lock(self, name: bytes) -> bool:
        return self.raw.try_lock(self.stored_key(name))

    def queued(self, routes: Collection[Route], limit: int) -> Mapping[int, Iterator[Execution]]:
        queues = self.hand_down().queued(routes, limit)
        return {priority: map(self._locked, queue) for priority, queue in queues.items()}

    def owned_by(self, worker: str) -> list[Execution]:
        return list(map(self._locked, self.hand_down().owned_by(worker)))

    def orphans(self) -> list[Execution]:
        return list(map(self._locked, self.hand_down().orphans()))

    def dead_workers(self, workers: Collection[str]) -> set[str]:
        return self.raw.dead_workers(workers)

    def _revealed(self, stored: Execution) -> Execution:
        return self._given.get(stored.id) or replace(super()._revealed(stored))

    def _locked(self, stored: Execution) -> Execution:
        given = self._given[stored.id] = self._revealed(stored)
        return given


def _record_context(execution: Execution) -> bytes:
    # No key in the map begins with this byte, nor did any context of format 2.
    return b"\2" + execution.id.encode()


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
        raw.read(read_keyring).check(cipher)
        if cipher:
            raw.reveal = partial(reveal, cipher)

    def __repr__(self) -> str:
        return repr(self.raw)

    def read(self, query: Callable[[Reader], T]) -> T:
        def checked(reader: Reader) -> T:
            # The keys are checked after the query, whose first round trip brings the keyring along.
            try:
                return query(DecryptingReader(reader, self.cipher) if self.cipher.ids else reader)
            finally:
                read_keyring(reader).check(self.cipher)

        return self._guarded(partial(self.raw.read, checked))

    def write(self, change: Callable[[Transaction], T], ids: Collection[str] = ()) -> T:
        return self._guarded(partial(self.raw.write, partial(self._apply, change), ids))

    def write_alone(self, change: Callable[[Transaction], T]) -> T:
        return self._guarded(partial(self.raw.write_alone, partial(self._apply, change)))

    def _guarded(self, use: Callable[[], T]) -> T:
        """Use the raw store, listing our key if it is new, or shutting us out if we lack one."""
        if self._shut_out:
            raise MissingKey(self._shut_out)
        try:
            while True:
                with suppress(_UnlistedKey):
                    return use()
                if self.raw.write_alone(partial(enrol, cipher=self.cipher)).has_plain:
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

    def _apply(self, change: Callable[[Transaction], T], txn: Transaction) -> T:
        if not self.cipher.ids:
            read_keyring(txn).check(self.cipher)
            return change(txn)
        encrypting = EncryptingTransaction(txn, self.cipher)
        result = change(encrypting)
        encrypting.hand_down()
        if encrypting.used_key and encrypting.key_id not in encrypting.keyring.needed:
            raise _UnlistedKey
        return result

    def now(self) -> float:
        return self.raw.now()

    def register(self) -> str:
        worker = self._guarded(self.raw.register)
        self._workers.add(worker)
        return worker

    def unregister(self, worker: str) -> None:
        with suppress(KeyError):
            self._workers.remove(worker)
            self.raw.unregister(worker)

    def workers(self) -> set[str]:
        return self.raw.workers()

    def tenure(self, worker: str) -> int | None:
        return None if self._shut_out else self.raw.tenure(worker)

    def listen(self, callback: Callable[[set[int]], None]) -> None:
        self.raw.listen(callback)

    def close(self) -> None:
        self.raw.close()


def reveal(cipher: Cipher, key: bytes, value: bytes) -> bytes:
    """`Store.reveal`, for a key that has no digest. What can't be decrypted is given as it is."""
    try:
        return cipher.decrypt(value, key)
    except (Damaged, MissingKey):
        return value


def cipher_of(store: Store) -> Cipher:
    """The keys with which a store was opened. They are none if it was opened raw."""
    return store.cipher if isinstance(store, KeyedStore) else Cipher()
