"""The named values that an execution shows to anyone."""

from collections.abc import Iterable

from .._records import keys
from .._records.execution import Execution, encode_record
from .._records.items import NamedValue, decode_named_value
from .._stores.interface import Reader, Transaction
from .basics import pages


def put(txn: Transaction, execution: Execution, name: str, data: bytes) -> None:
    """Set one value."""
    _write(txn, execution, NamedValue(name, data, execution.generation))


def read(reader: Reader, execution: Execution) -> dict[str, bytes]:
    """Every value, in order of name."""
    return dict(sorted((each.name, each.data) for each in _stored(reader, execution)))


def copy_inherited(txn: Transaction, source: Execution, fork: Execution) -> None:
    """Give a fork the values from before its source's present history that still stand."""
    for each in list(_stored(txn, source)):
        if each.generation < source.generation:
            _write(txn, fork, NamedValue(each.name, each.data, -1))


def _write(txn: Transaction, execution: Execution, value: NamedValue) -> None:
    txn.put(keys.of(execution.serial, keys.STATE + keys.digest(value.name)), encode_record(value))


def _stored(reader: Reader, execution: Execution) -> Iterable[NamedValue]:
    found = pages(reader, keys.of(execution.serial, keys.STATE), decode_named_value)
    return (each for _, each in found if each is not None)
