"""Keeping an execution in the lists that `_records.indexes` says it belongs in."""

from .._records import indexes, keys
from .._records.execution import Execution
from .._stores.interface import Reader, Transaction


def register(txn: Transaction, execution: Execution) -> None:
    """List a new execution."""
    id = execution.id.encode()
    for key in indexes.keys_of(execution):
        txn.put(key, id)


def unregister(txn: Transaction, execution: Execution) -> None:
    """Take an execution that is being deleted out of every list."""
    for key in indexes.keys_of(execution):
        txn.delete(key)


def register_ending(txn: Transaction, execution: Execution) -> None:
    """List the end of an execution that has just been given its status and its error."""
    id = execution.id.encode()
    txn.put(keys.finished(execution.updated_at, execution.serial), id)
    for key in indexes.keys_of_ending(execution):
        txn.put(key, id)


def unregister_ending(txn: Transaction, execution: Execution) -> None:
    """Undo `register_ending`, before a retry changes the record."""
    txn.delete(keys.finished(execution.updated_at, execution.serial))
    for key in indexes.keys_of_ending(execution):
        txn.delete(key)


def add_tags(txn: Transaction, execution: Execution, tags: dict[str, str]) -> None:
    """Add or replace tags, or raise `LimitExceeded` and change none."""
    merged = execution.tags | tags
    indexes.check_tag_count(len(merged))
    for name, value in tags.items():
        if name in execution.tags:
            txn.delete(indexes.tag_list(name, execution.tags[name]) + execution.serial)
        txn.put(indexes.tag_list(name, value) + execution.serial, execution.id.encode())
    execution.tags = merged
    txn.save(execution)


def find_listed(reader: Reader, serial: bytes, id: bytes | None) -> Execution | None:
    """The execution that has this serial, if any, which a transaction then locks.

    ``id`` is the value of its entry in a list, and only a hint: it may be damaged or out of date.
    """
    if id and (execution := _if_serial(reader, id.decode(errors="replace"), serial)):
        return execution
    previous = max(0, int.from_bytes(serial) - 1).to_bytes(len(serial))
    for following in reader.executions(limit=1, after=("", previous)):
        if following.serial == serial:
            return _if_serial(reader, following.id, serial)
    return None


def _if_serial(reader: Reader, id: str, serial: bytes) -> Execution | None:
    execution = reader.execution(id)
    return execution if execution is not None and execution.serial == serial else None
