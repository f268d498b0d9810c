"""Which encryption keys the two tables use, and how their rows move to another."""

import logging
from typing import Self

from .._stores.cipher import KEYS_VARIABLE, Cipher, key_id_of
from .._stores.encryption import cipher_of
from .._stores.interface import Damaged, Store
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

    @classmethod
    def of(cls, given: Cipher, store: Store) -> Self:
        """Those with which an engine on this store reads and writes the tables."""
        return cls(given, cipher_of(store))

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
    found = connector.query(f"SELECT 1 FROM {{receipts}} WHERE {_NOTICE}")
    if has_keys and not found:
        connector.change(
            "INSERT INTO {receipts} (call, step, store, execution_id, run, check_at) "
            "VALUES ('', 'encrypted', '', '', '', :check_at) ON CONFLICT DO NOTHING",
            check_at=0,
        )
    elif found and not has_keys:
        connector.change(f"DELETE FROM {{receipts}} WHERE {_NOTICE}")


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
    if not keys:
        raise ValueError(
            f"there is no key to encrypt with; set {KEYS_VARIABLE}, or the option keys, to the "
            "new key followed by any old ones"
        )
    connector.transact(_drop_messages)
    announce(connector, has_keys=True)
    rows = _rekey(connector, keys, "{outbox}", "payload", "id, key", "key, execution_id")
    return rows + _rekey(connector, keys, "{receipts}", "result", "call, step", "call, step")


def _drop_messages(txn: AppTransaction) -> None:
    """The message of a row that failed before there were keys may quote its arguments."""
    colon = "instr(error, :colon)" if txn.is_sqlite else "strpos(error, :colon)"
    txn.change(
        f"UPDATE {{outbox}} SET error = substr(error, 1, {colon} - 1) WHERE {colon} > 0", colon=":"
    )


def _rekey(
    connector: AppConnector, keys: TableKeys, table: str, column: str, order: str, place: str
) -> int:
    """Rewrite a column. The two of ``order`` name a row, and those of ``place`` bind its value."""
    heads = f"SELECT substr({column}, 1, {HEAD_BYTES}), {order} FROM {table}"
    limit, this_row = f"ORDER BY {order} LIMIT {_PAGE}", f"WHERE ({order}) = (:a, :b)"

    def rewrite(txn: AppTransaction) -> int:
        # On SQLite, a transaction that has only read would fail rather than wait for the lock.
        changed = txn.change(f"DELETE FROM {table} WHERE 1 = 0")
        select = f"SELECT {column}, {place} FROM {table} {this_row}"
        update = f"UPDATE {table} SET {column} = :data {this_row}"
        for a, b in stale:
            for data, *at in txn.query(select, a=a, b=b):
                try:
                    data = keys.encrypt(keys.decrypt(data, *at), *at)
                except Damaged:
                    logger.error(
                        "row %r of durable_%s is damaged, and is left as is", at, table.strip("{}")
                    )
                else:
                    changed += txn.change(update, data=data, a=a, b=b)
        return changed

    rewritten, page = 0, connector.query(f"{heads} {limit}")
    while page:
        if stale := [row[1:] for row in page if row[0] and keys.is_stale(row[0])]:
            rewritten += connector.transact(rewrite)
        _, a, b = page[-1]
        page = connector.query(f"{heads} WHERE ({order}) > (:a, :b) {limit}", a=a, b=b)
    return rewritten
