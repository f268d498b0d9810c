"""Keys as users give them, and the encryption of one value. See docs/encryption.md.

An encrypted value is the mark (2 bytes), the key's id (6), a salt (16), a number (4), and then
AES-256-GCM's ciphertext and tag. The salt is random and new for each transaction, and the AES key
is derived from it and the user's key. So the number can be the nonce, and no count of values wears
a user's key out, as 2**32 random nonces would.
"""

import base64
import binascii
import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import count
from typing import TYPE_CHECKING, Self

from .._errors import StoreError
from .interface import Damaged, Unavailable

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEYS_VARIABLE = "TRIO_DURABLE_KEYS"

_KEY_BYTES = 32
# Neither MessagePack nor UTF-8 ever begins with the first of these bytes.
_MARK = b"\xc1e"
_ID_END, _SALT_END, _NUMBER_END = 8, 24, 28
_NONCE_PADDING = bytes(8)
_CACHED_AES_KEYS = 1024
_NEW_KEY = "make one with `openssl rand -base64 32`"

Encrypt = Callable[[bytes, bytes], bytes]


class BadKey(StoreError, ValueError):
    """What was given as a key isn't one."""


class MissingKey(Unavailable):
    """This process lacks a key that the store needs. Nothing was stored, and nothing is damaged."""


def key_id_of(data: bytes) -> bytes | None:
    """The id of the key that encrypted a value, or None if it isn't marked as encrypted."""
    return data[len(_MARK) : _ID_END] if data.startswith(_MARK) else None


class Cipher:
    """A process's keys, of which the first writes and all read. Without any, it changes nothing."""

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self._keys = {_identify(key): key for key in keys}
        self.ids = tuple(self._keys)
        """What a store calls the keys. An id tells nothing about its key."""
        self._aes = lru_cache(_CACHED_AES_KEYS)(self._derive)
        if keys:
            try:
                from cryptography.exceptions import InvalidTag
                from cryptography.hazmat.primitives.ciphers.aead import AESGCM
            except ImportError as error:
                raise StoreError(
                    f"keys need cryptography ({error}); install trio-durable[encryption]"
                ) from error
            self._new_aes, self._invalid_tag = AESGCM, InvalidTag

    @classmethod
    def from_keys(cls, keys: "Sequence[str] | Self | None") -> Self:
        """The cipher for the option ``keys``. None means those in the environment.

        :raises BadKey: if a key isn't 32 bytes in base64. No error shows one.
        """
        if isinstance(keys, cls):
            return keys
        source = "keys"
        if keys is None:
            # An env file's quotes often reach the process.
            source, text = KEYS_VARIABLE, os.environ.get(KEYS_VARIABLE, "").strip().strip("\"'")
            keys = [each for each in text.split(",") if each.strip()]
        if not isinstance(keys, list | tuple):
            raise TypeError(
                f"keys must be a list of keys, such as keys=[key], got {type(keys).__name__}"
            )
        return cls([_parse(key, f"key {n} of {source}") for n, key in enumerate(keys, 1)])

    def to_keys(self) -> list[str]:
        """The option ``keys`` that gives another process this cipher."""
        return [base64.b64encode(key).decode() for key in self._keys.values()]

    def __bool__(self) -> bool:
        return bool(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cipher) and self.ids == other.ids

    def __hash__(self) -> int:
        return hash(self.ids)

    def encrypt(self, data: bytes, context: bytes) -> bytes:
        """Encrypt with the first key. Only the same ``context``, such as a row's key, decrypts."""
        return self.encryptor(self.ids[0])(data, context) if self.ids else data

    def encryptor(self, key_id: bytes) -> Encrypt:
        """A quicker `encrypt`, with the key of this id, for the values of one transaction."""
        header = _MARK + key_id + os.urandom(_SALT_END - _ID_END)
        seal, numbers = self._aes(header).encrypt, count()

        def encrypt(data: bytes, context: bytes) -> bytes:
            number = next(numbers).to_bytes(_NUMBER_END - _SALT_END)
            return header + number + seal(_NONCE_PADDING + number, data, context)

        return encrypt

    def decrypt(self, data: bytes, context: bytes) -> bytes:
        """The inverse of `encrypt`. Data that was never encrypted is given back as it is.

        :raises MissingKey: if it was encrypted with another key.
        :raises Damaged: if it has changed since, or had another context.
        """
        key_id = key_id_of(data)
        if key_id is None:
            return data
        if key_id not in self._keys:
            raise MissingKey(
                f"A value is encrypted with a key that this process lacks (id {key_id.hex()}). "
                f"Add it to keys= or {KEYS_VARIABLE}."
            )
        nonce = _NONCE_PADDING + data[_SALT_END:_NUMBER_END]
        try:
            return self._aes(data[:_SALT_END]).decrypt(nonce, data[_NUMBER_END:], context)
        except self._invalid_tag:
            raise altered(context) from None

    def _derive(self, header: bytes) -> "AESGCM":
        key = self._keys[header[len(_MARK) : _ID_END]]
        return self._new_aes(blake2b(header, key=key, digest_size=32, person=b"AES key").digest())


def altered(context: bytes) -> Damaged:
    """The error for an encrypted value that isn't as it was written."""
    return Damaged(
        f"The store is damaged: the encrypted value at {context.hex()} isn't as it was written. "
        "Restore a backup."
    )


def _identify(key: bytes) -> bytes:
    return blake2b(key=key, digest_size=_ID_END - len(_MARK), person=b"key id").digest()


def _parse(text: object, name: str) -> bytes:
    if isinstance(text, bytes):  # As `b64encode` gives it.
        text = text.decode("latin-1")
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str in base64, got {type(text).__name__}")
    digits = text.strip().strip("\"'").rstrip("=").encode("ascii", "replace")
    digits = digits.replace(b"-", b"+").replace(b"_", b"/")  # The alphabet for URLs.
    try:
        key = base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error:
        raise BadKey(f"{name} isn't base64; {_NEW_KEY}") from None
    if len(key) != _KEY_BYTES:
        raise BadKey(f"{name} has {len(key)} bytes, and a key has {_KEY_BYTES}; {_NEW_KEY}")
    return key
