"""What an encrypted store knows of its keys, and the secret that disguises its digests.

The keys of the ordered map hold digests of users' names, such as tags and topics. Anyone could
confirm a guess by one, so an encrypted store keeps each permuted by a secret of its own. A user's
key only wraps that secret, so a rekey moves nothing.
"""

import os
import re
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from .._errors import StoreError
from .._records.execution import encode_record
from .._records.keys import KEYRING
from .cipher import KEYS_VARIABLE, Cipher, MissingKey, key_id_of
from .interface import Damaged, Reader, Transaction

# Where the digests of users' names lie in the keys that docs/format.md lists: each is a group. A
# change here needs a new format. Ids and functions' names are plain, so theirs are left out.
_DIGESTS = re.compile(
    rb"""
      e.{12} (?: [gikmqruvxy] | tr | z.{8} ) (.{16})     # An execution's own
    | N.{28} [mqrx] (.{16})                             # A notice
    | I[tef] (.{16})                                    # The list of a tag or an error
    | A.{8}[LR] (.{16})                                 # A limiter's alarm
    | [LR] (.{16}) (?: (?: f. | q.{21} ) (.{16}) )?     # A limiter, and its fair_by keys
    | Om (.{16})                                        # A row of the outbox
    """,
    re.VERBOSE | re.DOTALL,
)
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
    # The secret of the `Disguise`, encrypted. It is made with the first key, and never changes.
    secret: bytes = b""

    def check(self, cipher: Cipher) -> None:
        """Refuse a process that couldn't read every value."""
        missing = [id.hex() for id in self.needed if id not in cipher.ids]
        # Raised `from None`, as an error that a query made of ciphertext would only mislead.
        if missing and not cipher:
            raise MissingKey(
                f"The store is encrypted, and no key was given. Pass keys= or set {KEYS_VARIABLE}."
            ) from None
        if missing:
            raise MissingKey(
                f"The store is encrypted with a key that wasn't given: it needs the key with id "
                f"{' and '.join(missing)}, and got {', '.join(id.hex() for id in cipher.ids)}. "
                f"Add it to keys= or {KEYS_VARIABLE}; an old key must stay there until "
                "`trio-durable rekey` has finished."
            ) from None

    def writing_key(self, cipher: Cipher) -> bytes:
        """The id of the key with which a process is to write."""
        return self.target if cipher.ids[0] in self.retired else cipher.ids[0]

    def with_key(self, id: bytes) -> "Keyring":
        """This keyring, once values may be written with a key."""
        return self if id in self.needed else replace(self, needed=(*self.needed, id))

    def rotating_to(self, id: bytes) -> "Keyring":
        """This keyring, once a rekey has begun and nothing is written with its other keys."""
        others = dict.fromkeys(each for each in self.retired + self.needed if each != id)
        rotation = self.rotation + (id != self.target or tuple(others) != self.retired)
        return replace(self.with_key(id), retired=tuple(others), target=id, rotation=rotation)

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


def enrol(txn: Transaction, keyring: Keyring, cipher: Cipher) -> Keyring:
    """In `Store.write_alone`, store a keyring that lets this process write.

    The first time, it also makes the store's secret, and disguises every digest with it.
    """
    key_id = keyring.writing_key(cipher)
    encrypt = cipher.encryptor(key_id)
    if not (read_keyring(txn).needed or txn.salvage(b"", limit=1) or any(txn.counts().values())):
        keyring = replace(keyring, has_plain=False)
    if keyring.secret:
        secret = _unwrapped(keyring.secret, cipher)
    else:
        secret = os.urandom(_SECRET_BYTES)
        _disguise_all(txn, Disguise(secret), unreadable=encrypt(b"", b"damaged"))
    keyring = replace(keyring.with_key(key_id), secret=encrypt(secret, KEYRING))
    txn.put(KEYRING, encode_record(keyring))
    return keyring


class Disguise:
    """Turns the map's keys into those that are stored, and back. A digest is one block of AES.

    It keeps a key's length and prefixes, and its order among the keys that have the same digest.
    """

    def __init__(self, secret: bytes) -> None:
        from cryptography.hazmat.primitives import ciphers

        aes = ciphers.Cipher(ciphers.algorithms.AES(secret), ciphers.modes.ECB())
        self._hide, self._reveal = aes.encryptor(), aes.decryptor()
        self._lock = threading.Lock()

    def hide(self, key: bytes) -> bytes:
        """The stored form of a key, or of a prefix that doesn't end inside a digest."""
        return self._permuted(key, self._hide.update)

    def reveal(self, stored: bytes) -> bytes:
        """The inverse of `hide`."""
        return self._permuted(stored, self._reveal.update)

    def _permuted(self, key: bytes, permute: Callable[[bytes], bytes]) -> bytes:
        if found := _DIGESTS.match(key):
            for group, digest in enumerate(found.groups(), 1):
                if digest:
                    with self._lock:
                        key = key[: found.start(group)] + permute(digest) + key[found.end(group) :]
        return key


has_digest = _DIGESTS.match


@lru_cache(maxsize=16)
def disguise_of(secret: bytes, cipher: Cipher) -> Disguise:
    """The disguise for a `Keyring.secret`."""
    return Disguise(_unwrapped(secret, cipher))


def _unwrapped(secret: bytes, cipher: Cipher) -> bytes:
    if key_id_of(secret) not in cipher.ids:
        raise _unreadable()
    try:
        return cipher.decrypt(secret, KEYRING)
    except Damaged as error:
        raise _unreadable() from error


def _unreadable() -> StoreError:
    # Not `Damaged`, which would be blamed on whatever execution was at hand.
    return StoreError(
        "The store is damaged: its record of encryption keys can't be read. Restore a backup."
    )


def _disguise_all(txn: Transaction, disguise: Disguise, unreadable: bytes) -> None:
    """Move every item that has a digest, by way of `_MOVING`, or the scan would meet it again."""
    for key, value in _items(txn, b""):
        if has_digest(key):
            # A damaged value stays where it is, and whatever needs it still finds damage.
            txn.put(_MOVING + disguise.hide(key), unreadable if value is None else value)
            if value is not None:
                txn.delete(key)
    for key, value in _items(txn, _MOVING):
        if value is not None and has_digest(key):
            txn.put(key, value)
            txn.delete(_MOVING + key)


def _items(reader: Reader, prefix: bytes) -> Iterator[tuple[bytes, bytes | None]]:
    after = None
    while page := reader.salvage(prefix, after=after, limit=_ITEMS_PER_SCAN):
        after = page[-1][0]
        yield from page
