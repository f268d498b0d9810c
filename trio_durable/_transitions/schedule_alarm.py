"""How the end of an execution reaches its schedule."""

from .._records.schedule import record_key
from .._stores.interface import Transaction
from .basics import move_alarm


def wake(txn: Transaction, name: str) -> None:
    """Have a sweep look at a schedule. Its record isn't read, so damage to it stops nothing."""
    move_alarm(txn, record_key(name), None, txn.now)
