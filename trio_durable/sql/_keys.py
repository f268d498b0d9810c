"""Which encryption keys the two tables use, and how their rows move to another."""

import logging
from typing import Any

import sqlalchemy as sa

from .._stores.cipher import Cipher, key_id_of
from .._stores.interface import Damaged
from ._connections import begin
from ._tables import outbox, receipts

logger = logging.getLogger("trio_durable")

# Enough of a value to tell which key encrypted it.
_HEAD_BYTES = 8
# Other writers may wait while a page is rewritten, so it is small.
_PAGE = 200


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
        cipher = self.holder(data) or self._ciphers[0]
        return cipher.decrypt(data, "\0".join(place).encode())

    def holder(self, data: bytes) -> Cipher | None:
        """The set that has the key of an encrypted value."""
        return next((each for each in self._ciphers if key_id_of(data) in each.ids), None)

    def is_stale(self, data: bytes) -> bool:
        """Whether a value is plain, or under another key than the one that writes."""
        return key_id_of(data) != self._ciphers[0].ids[0]


def head_of(value: sa.Column[bytes]) -> sa.Label[bytes]:
    """Selects as much of a value as `Keys.holder` and `Keys.is_stale` need."""
    return sa.func.substr(value, 1, _HEAD_BYTES, type_=sa.LargeBinary).label("head")


def rekey(keys: Keys, engine: sa.Engine) -> int:
    """Bring both tables under the key that writes, and say how many rows that changed."""
    with engine.connect() as connection:
        with begin(connection) as transaction:
            # The message of a row that failed before there were keys may quote its arguments.
            errors = sa.select(outbox.c.id, outbox.c.error).where(outbox.c.error.contains(":"))
            for id, error in connection.execute(errors).all():
                same_error = outbox.update().where(outbox.c.id == id, outbox.c.error == error)
                connection.execute(same_error.values(error=error.partition(":")[0]))
            transaction.commit()
        return sum(
            _rekey_table(connection, keys, value, place)
            for value, *place in [
                (outbox.c.payload, outbox.c.key, outbox.c.execution_id),
                (receipts.c.result, receipts.c.call, receipts.c.step),
            ]
        )


def _rekey_table(
    connection: sa.Connection, keys: Keys, value: sa.Column[bytes], place: list[sa.Column[Any]]
) -> int:
    order = list(value.table.primary_key)
    first_page = sa.select(head_of(value), *order).order_by(*order).limit(_PAGE)
    next_page, rewritten = first_page, 0
    while True:
        with begin(connection) as transaction:
            if not (page := connection.execute(next_page).all()):
                return rewritten
            for head, *id in page:
                if head and keys.is_stale(head):
                    row = sa.tuple_(*order) == sa.tuple_(*id)
                    rewritten += _rekey_row(connection, keys, row, value, place)
            transaction.commit()
        next_page = first_page.where(sa.tuple_(*order) > sa.tuple_(*page[-1][1:]))


def _rekey_row(
    connection: sa.Connection,
    keys: Keys,
    row: sa.ColumnElement[bool],
    value: sa.Column[bytes],
    place: list[sa.Column[Any]],
) -> bool:
    if not (stored := connection.execute(sa.select(value, *place).where(row)).first()):
        return False
    try:
        data = keys.encrypt(keys.decrypt(*stored), *stored[1:])
    except Damaged:
        logger.error("row %r of %s is damaged, and is left as it is", stored[1:], value.table.name)
        return False
    connection.execute(value.table.update().where(row).values({value: data}))
    return True
