"""Small moves that the other transitions are made of."""

from collections.abc import Sequence

from msgspec.structs import replace

from .._errors import NotFound
from .._records import indexes, keys
from .._records.execution import Execution, Parent, Status, encode_record
from .._records.journal import Entry, Retried, Settled
from .._records.schedule import record_key
from .._stores.interface import WORK, Reader, Transaction
from . import activity

# Reading one entry decodes its chunk, so chunks stay small.
_CHUNK_ENTRIES = 128
_CHUNK_BYTES = 1 << 20


def existing(reader: Reader, id: str) -> Execution:
    """The execution with this id, or `NotFound`."""
    execution = reader.execution(id)
    if execution is None:
        raise NotFound(f"no execution has the id {id!r}; check the id and the store")
    return execution


def linked(reader: Reader, link: Parent) -> Execution | None:
    """The execution that a link names, even if a reuse has listed it under another id since."""
    execution = reader.execution(link.id)
    if execution is None or execution.token != link.token:
        execution = reader.execution(keys.relisted_id(link.id, link.token))
    return execution if execution is not None and execution.token == link.token else None


def never_ran(execution: Execution) -> bool:
    """Whether it has nothing to clean up. A fork may have, before anyone has claimed it."""
    return execution.epoch == 0 and execution.position == 1


def is_paused(execution: Execution) -> bool:
    """Whether it is to start nothing. One that is cancelled must run, to clean up."""
    return execution.paused and execution.cancelled_at is None


def set_status(txn: Transaction, execution: Execution, status: Status) -> None:
    """Move to a status that has no owner."""
    activity.count_move(txn, execution.status, status)
    execution.status = status
    execution.owner = None
    execution.blocked_reason = execution.error = None
    execution.updated_at = txn.now
    txn.save(execution)


def enqueue(txn: Transaction, execution: Execution, *, keep_place: bool = False) -> None:
    """Make an execution claimable, unless it is paused."""
    if is_paused(execution):
        set_status(txn, execution, Status.PAUSED)
        set_alarm(txn, execution, None)
        return
    set_status(txn, execution, Status.QUEUED)
    if not keep_place:
        execution.ticket = txn.tickets.take(txn.now)
    # Its deadline must pass even if no worker ever serves it.
    set_alarm(txn, execution, execution.deadline if never_ran(execution) else None)
    txn.topics.add(WORK)


def move_alarm(txn: Transaction, name: bytes, old: float | None, new: float | None) -> None:
    """Change when a sweep looks at something. ``name`` begins with the alarm's kind."""
    if old == new:
        return
    if old is not None:
        txn.delete(keys.ALARM + keys.time(old) + name)
    if new is not None:
        txn.put(keys.ALARM + keys.time(new) + name, b"")
        txn.topics.add(WORK)


def set_alarm(txn: Transaction, execution: Execution, at: float | None) -> None:
    """Change when a sweep looks at an execution."""
    if execution.alarm_at != at:
        move_alarm(txn, keys.EXECUTION + execution.id.encode(), execution.alarm_at, at)
        execution.alarm_at = at
    txn.save(execution)


def wake_schedule(txn: Transaction, name: str) -> None:
    """Have a sweep look at a schedule. Its record isn't read, so damage to it stops nothing."""
    move_alarm(txn, record_key(name), None, txn.now)


def chunk_key(execution: Execution, end: int) -> bytes:
    """The key of the journal chunk whose last entry is at ``end - 1``."""
    return keys.EXECUTION + execution.serial + keys.JOURNAL + keys.number(end)


def write_entries(txn: Transaction, execution: Execution, entries: Sequence[Entry]) -> None:
    """Add to the end of a journal."""
    retrying = execution.calls.retrying
    for entry in entries:
        if type(entry) is Settled:
            if entry.attempts > 1:
                retrying -= 1
        elif type(entry) is Retried and entry.attempt == 1:
            retrying += 1
    if retrying != execution.calls.retrying:
        set_retrying(txn, execution, max(retrying, 0))
    _write_chunks(txn, execution, entries)


def set_retrying(txn: Transaction, execution: Execution, steps: int) -> None:
    """Change the count of retrying steps, and the index with it. The caller saves the record."""
    if steps and not execution.calls.retrying:
        txn.put(indexes.RETRYING + execution.serial, execution.id.encode())
    elif execution.calls.retrying and not steps:
        txn.delete(indexes.RETRYING + execution.serial)
    execution.calls = replace(execution.calls, retrying=steps)


def _write_chunks(txn: Transaction, execution: Execution, entries: Sequence[Entry]) -> None:
    if len(entries) > _CHUNK_ENTRIES:
        for start in range(0, len(entries), _CHUNK_ENTRIES):
            _write_chunks(txn, execution, entries[start : start + _CHUNK_ENTRIES])
        return
    chunk = encode_record(entries)
    if len(chunk) > _CHUNK_BYTES and len(entries) > 1:
        for entry in entries:
            _write_chunks(txn, execution, [entry])
        return
    execution.position += len(entries)
    execution.updated_at = txn.now
    txn.put(chunk_key(execution, execution.position), chunk)
    txn.save(execution)
