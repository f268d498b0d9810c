"""A store's record of the keys that its values need. It holds their ids, never a key."""

from functools import lru_cache

import msgspec
from msgspec.structs import replace

from .._errors import StoreError
from .._records.keys import KEYRING
from .cipher import KEYS_VARIABLE, Cipher, MissingKey
from .interface import Damaged, Reader


class Keyring(msgspec.Struct, array_like=True, frozen=True):
    """Which keys the stored values may be encrypted with.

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
        # Not `Damaged`, which would be blamed on whatever execution was at hand.
        raise StoreError(
            "The store is damaged: its record of encryption keys can't be read. Restore a backup."
        ) from error
