"""Which encryption keys the two tables use, and how their rows move to another."""

import logging
from functools import partial
from typing import Any

from .._stores.cipher import Cipher, key_id_of
from .._stores.interface import Damaged
from .connector import AppConnector, AppTransaction

logger = logging.getLogger("trio_durable")

# Enough of a value for `TableKeys.holder` and `TableKeys.is_stale`.
HEAD_BYTES = 8
# Other writers may wait while a page is rewritten, so it is small.
_PAGE = 200

# Engines that have keys leave a row among the receipts, for the processes that have no engine.
# It belongs to no store, so none sweeps it.
_NOTICE = "call = '' AND step = 'encrypted'"


class TableKeys:
    """Several sets of keys. The first that has any writes, and all read."""

    def __init__(self, *ciphers: Cipher) -> None:
        self._ciphers = [cipher for cipher in ciphers if cipher] or [Cipher()]

    def __bool__(self) -> bool:
        return bool(self._ciphers[0])

    def encrypt(self, data: bytes, *place: str) -> bytes:
        """Encrypt a value, so that only the row with these columns can hold it."""
        return self._ciphers[0].encrypt(data, "\0".join(place).encode())

    def decrypt(self, data: bytes, *place: str) -> bytes:
        """The inverse of `encrypt`, with whichever set has the key."""
        cipher = self.holder(data) or self._ciphers[0]
        return cipher.decrypt(data, "\0".join(place).encode())

    def holder(self, data: bytes) -> Cipher | None:
        """The set that has the key of an encrypted value."""
        return next((each for each in self._ciphers if key_id_of(data) in each.ids), None)

    def is_stale(self, data: bytes) -> bool:
        """Whether a value is plain, or under another key than the one that writes."""
        return key_id_of(data) != self._ciphers[0].ids[0]


def announce(connector: AppConnector, *, has_keys: bool) -> None:
    """Leave word of whether the engines have keys."""
    found = connector.read(lambda txn: txn.query(f"SELECT 1 FROM {{receipts}} WHERE {_NOTICE}"))
    if has_keys and not found:
        connector.write(
            lambda txn: txn.change(
                "INSERT INTO {receipts} (call, step, store, execution_id, run, check_at) "
                "VALUES ('', 'encrypted', '', '', '', :never) ON CONFLICT DO NOTHING",
                never=txn.timestamp(0),
            )
        )
    elif found and not has_keys:
        connector.write(lambda txn: txn.change(f"DELETE FROM {{receipts}} WHERE {_NOTICE}"))


def ask_about_keys(txn: AppTransaction) -> tuple[bool, bool]:
    """Whether the engines have keys, and whether the application's transaction is serializable.

    A serializable transaction that has asked may conflict with a step, so it should ask seldom.
    """
    found = f"EXISTS (SELECT 1 FROM {{receipts}} WHERE {_NOTICE})"
    if not txn.is_sqlite:
        [row] = txn.query(f"SELECT {found}, current_setting('transaction_isolation')")
        return row[0], row[1] == "serializable"
    if txn.driver.in_transaction:
        # After a read, the transaction's first write would fail rather than wait for the lock.
        return bool(txn.change(f"UPDATE {{receipts}} SET run = run WHERE {_NOTICE}")), False
    return bool(txn.query(f"SELECT {found}")[0][0]), False


def rekey(connector: AppConnector, keys: TableKeys) -> int:
    """Bring both tables under the key that writes, and say how many rows that changed."""
    connector.write(_drop_messages)
    announce(connector, has_keys=True)
    tables = [
        _Encrypted("{outbox}", "payload", order=("id", "key"), place=("key", "execution_id")),
        _Encrypted("{receipts}", "result", order=("call", "step"), place=("call", "step")),
    ]
    return sum(table.rekey(connector, keys) for table in tables)


def _drop_messages(txn: AppTransaction) -> None:
    """The message of a row that failed before there were keys may quote its arguments."""
    colon = "instr(error, :colon)" if txn.is_sqlite else "strpos(error, :colon)"
    txn.change(
        f"UPDATE {{outbox}} SET error = substr(error, 1, {colon} - 1) WHERE {colon} > 0", colon=":"
    )


class _Encrypted:
    """A table's encrypted column. Two columns name and order a row, and two give its place."""

    def __init__(
        self, table: str, column: str, *, order: tuple[str, str], place: tuple[str, str]
    ) -> None:
        self._table, self._column = table, column
        self._order, self._place = ", ".join(order), ", ".join(place)

    def rekey(self, connector: AppConnector, keys: TableKeys) -> int:
        rewritten, last = 0, None
        while page := connector.read(partial(self._page, last)):
            last = page[-1][1:]
            if stale := [row[1:] for row in page if row[0] and keys.is_stale(row[0])]:
                rewritten += connector.write(partial(self._rewrite, keys, stale))
        return rewritten

    def _page(self, last: tuple[Any, ...] | None, txn: AppTransaction) -> list[tuple[Any, ...]]:
        heads = f"SELECT substr({self._column}, 1, {HEAD_BYTES}), {self._order} FROM {self._table}"
        page = f"ORDER BY {self._order} LIMIT {_PAGE}"
        if last is None:
            return txn.query(f"{heads} {page}")
        return txn.query(f"{heads} WHERE ({self._order}) > (:a, :b) {page}", a=last[0], b=last[1])

    def _rewrite(self, keys: TableKeys, rows: list[tuple[Any, ...]], txn: AppTransaction) -> int:
        where = f"WHERE ({self._order}) = (:a, :b)"
        select = f"SELECT {self._column}, {self._place} FROM {self._table} {where}"
        update = f"UPDATE {self._table} SET {self._column} = :data {where}"
        rewritten = 0
        for a, b in rows:
            for data, *place in txn.query(select, a=a, b=b):
                try:
                    data = keys.encrypt(keys.decrypt(data, *place), *place)
                except Damaged:
                    table = self._table.strip("{}")
                    logger.error("row %r of durable_%s is damaged, and is left as is", place, table)
                else:
                    rewritten += txn.change(update, data=data, a=a, b=b)
        return rewritten
