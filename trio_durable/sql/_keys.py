"""Which encryption keys the two tables use."""

from .._stores.cipher import Cipher, key_id_of


class Keys:
    """Several sets of keys. The first that has any writes, and all read."""

    def __init__(self, *ciphers: Cipher) -> None:
        self._ciphers = [cipher for cipher in ciphers if cipher] or [Cipher()]

    def __bool__(self) -> bool:
        return bool(self._ciphers[0])

    def encrypt(self, data: bytes, *place: str) -> bytes:
        """Encrypt a value, so that only the row with these columns can hold it."""
        return self._ciphers[0].encrypt(data, "\0".join(place).encode())

    def decrypt(self, data: bytes, *place: str) -> bytes:
        """See `Cipher.decrypt`."""
        key_id = key_id_of(data)
        cipher = next((each for each in self._ciphers if key_id in each.ids), self._ciphers[0])
        return cipher.decrypt(data, "\0".join(place).encode())

    def is_stale(self, data: bytes) -> bool:
        """Whether a value is plain, or under another key than the one that writes."""
        return bool(self) and key_id_of(data) != self._ciphers[0].ids[0]
