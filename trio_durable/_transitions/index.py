"""Keeping an execution in the lists that `_records.indexes` says it belongs in."""

from .._records import indexes
from .._records.execution import Execution
from .._records.tags import check_tag_count
from .._stores.interface import Transaction


def register(txn: Transaction, execution: Execution) -> None:
    """List a new execution."""
    id = execution.id.encode()
    for key in indexes.keys_of(execution):
        txn.put(key, id)


def unregister(txn: Transaction, execution: Execution) -> None:
    """Take an execution that is being deleted out of every list."""
    for key in indexes.keys_of(execution):
        txn.delete(key)


def add_tags(txn: Transaction, execution: Execution, tags: dict[str, str]) -> None:
    """Add or replace tags, or raise `LimitExceeded` and change none."""
    merged = execution.tags | tags
    check_tag_count(len(merged))
    for name, value in tags.items():
        if name in execution.tags:
            txn.delete(indexes.tag_list(name, execution.tags[name]) + execution.serial)
        txn.put(indexes.tag_list(name, value) + execution.serial, execution.id.encode())
    execution.tags = merged
    txn.save(execution)
