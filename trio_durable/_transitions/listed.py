"""Following an entry in a list of executions, which may be damaged or out of date."""

from .._records.execution import Execution
from .._stores.interface import Transaction


def find_listed(txn: Transaction, serial: bytes, id: bytes | None) -> Execution | None:
    """The locked execution that has this serial, if any. ``id`` is the entry's value, as a hint."""
    if id and (execution := _if_serial(txn, id.decode(errors="replace"), serial)):
        return execution
    previous = max(0, int.from_bytes(serial) - 1).to_bytes(len(serial))
    for following in txn.executions(limit=1, after=("", previous)):
        if following.serial == serial:
            return _if_serial(txn, following.id, serial)
    return None


def _if_serial(txn: Transaction, id: str, serial: bytes) -> Execution | None:
    execution = txn.execution(id)
    return execution if execution is not None and execution.serial == serial else None
