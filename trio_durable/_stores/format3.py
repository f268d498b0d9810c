"""From format 2 to 3: the execution's record in parts, and what format 2 didn't store."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import msgpack

from .._records import indexes, keys
from .._records.execution import Execution, Status, decode_execution, encode_record, error_name
from .._records.journal import Finished, decode_entries
from . import damage
from .format2 import each_execution
from .interface import Damaged, Transaction

# The one flat array of formats 1 and 2, with each field's place in today's record. A record of
# format 1 stops early.
_FLAT = """
    id serial token function version target priority status created_at starts_at updated_at ticket
    owner epoch position deadline alarm_at cancelled_at blocked_reason calls.positions calls.count
    crashes.count crashes.position crashes.on_trial by_name generation mail.messages
    progress.published holds.cleanups holds.permits_owed origin.parent origin.schedule
    origin.scheduled_at origin.fork_point origin.trace tags origin.started_by origin.forked_from
    calls.retrying mending.retries progress.has_saved asks.requests asks.unanswered
    asks.answer_expiry mail.has_closed mail.reusable mail.has_read origin.lineage
    crashes.checkpoints
"""
_PLACES = [name.rpartition(".") for name in _FLAT.split()]
_PARTS = {field.name: field.type for field in msgspec.structs.fields(Execution)}


def regrouped(record: bytes) -> bytes:
    """An execution's record of format 1 or 2, as format 3 has it. Damaged bytes stay as they are.

    A store does this to every record first, since the upgrades read them as today's.
    """
    fields: dict[str, Any] = {}
    parts: dict[str, dict[str, Any]] = {}
    try:
        for (part, _, name), value in zip(_PLACES, msgpack.decode(record, type=list), strict=False):
            (parts.setdefault(part, {}) if part else fields)[name] = value
        fields |= {part: _PARTS[part](**values) for part, values in parts.items()}
        converted = encode_record(Execution(**fields))
        decode_execution(converted)  # A constructor checks no types.
        return converted
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
        return record


def upgrade(txn: Transaction) -> Iterator[None]:
    """Bring every execution up to date, yielding after each page of them."""
    # The first two were by function alone, and an upgrade from format 1 knew no errors.
    for lists in (indexes.ROOTS, indexes.CHILDREN, indexes.ERRORS, indexes.FAILURES):
        while txn.clear(lists, 5000):
            yield
    yield from each_execution(txn, _upgrade)
    after = None
    while finished := txn.salvage(keys.FINISHED, after=after, limit=500):
        after = finished[-1][0]
        for key, _ in finished:
            _regroup_replaced(txn, keys.of(key[-keys.SERIAL_BYTES :], keys.REPLACED))
        yield


def _upgrade(txn: Transaction, execution: Execution) -> None:
    if execution.status is Status.REJECTED:
        _name_error(txn, execution)
    for key in indexes.keys_of(execution):
        txn.put(key, execution.id.encode())


def _name_error(txn: Transaction, execution: Execution) -> None:
    try:
        for _, chunk in txn.scan(keys.of(execution.serial, keys.JOURNAL), limit=1, backwards=True):
            if isinstance(last := decode_entries(chunk)[-1], Finished):
                execution.error = error_name(last.ending, last.data)
                txn.save(execution)
    except (Damaged, msgspec.DecodeError, UnicodeDecodeError) as error:
        damage.report(f"execution {execution.id!r} is damaged: {error}", execution.serial)


def _regroup_replaced(txn: Transaction, key: bytes) -> None:
    for _, record in txn.salvage(key, limit=1):
        if record is not None:
            txn.put(key, regrouped(record))
