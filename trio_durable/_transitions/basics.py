"""The moves that other transitions are made of: status, alarms, journal, lists and cleanups."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from .._errors import NotFound
from .._records import indexes, keys
from .._records.execution import Execution, Parent, Status, encode_record
from .._records.items import Cleanup, decode_cleanup
from .._records.journal import Entry, Retried, Settled
from .._stores.damage import exists, load, load_all
from .._stores.interface import MAX_KEY_BYTES, WORK, Busy, Reader, Transaction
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


def is_locked(txn: Transaction, id: str) -> bool:
    """Whether another session keeps an execution locked. If not, this transaction now has it."""
    try:
        txn.execution(id)
    except Busy:
        return True
    return False


def glance(txn: Transaction, id: str) -> Execution | None:
    """The execution with this id, even if another session keeps it locked. Don't change it."""
    if not is_locked(txn, id):
        return txn.execution(id)
    return next((each for each in txn.executions(limit=1, prefix=id) if each.id == id), None)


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
    move_alarm(txn, keys.schedule(name), None, txn.now)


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


# The lists that `_records.indexes` says an execution belongs in.


def add_to_lists(txn: Transaction, execution: Execution) -> None:
    """List a new execution."""
    id = execution.id.encode()
    for key in indexes.keys_of(execution):
        txn.put(key, id)


def remove_from_lists(txn: Transaction, execution: Execution) -> None:
    """Take an execution that is being deleted out of every list."""
    for key in indexes.keys_of(execution):
        txn.delete(key)


def list_ending(txn: Transaction, execution: Execution) -> None:
    """List the end of an execution that has just been given its status and its error."""
    id = execution.id.encode()
    txn.put(keys.finished(execution.updated_at, execution.serial), id)
    for key in indexes.keys_of_ending(execution):
        txn.put(key, id)


def unlist_ending(txn: Transaction, execution: Execution) -> None:
    """Undo `list_ending`, before a retry changes the record."""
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


def groups_under(reader: Reader, prefix: bytes, end: int) -> Iterator[bytes]:
    """The longer prefixes that keys have, at one seek each. ``end`` cuts what follows this one."""
    after = None
    while first := reader.salvage(prefix, after=after, limit=1):
        name = first[0][0][:end]
        yield prefix + name
        after = name.ljust(MAX_KEY_BYTES - len(prefix), b"\xff")


# Cleanups: the children that an execution awaits, and the permits that it holds or wants.


def add_cleanup(txn: Transaction, execution: Execution, key: bytes, new: Cleanup) -> None:
    """Remember something to undo if the execution ends."""
    txn.put(keys.of(execution.serial, keys.CLEANUP + key), encode_record(new))
    execution.holds = replace(execution.holds, cleanups=execution.holds.cleanups + 1)
    txn.save(execution)


def remove_cleanup(txn: Transaction, execution: Execution, key: bytes) -> None:
    """Forget a cleanup that exists."""
    txn.delete(keys.of(execution.serial, keys.CLEANUP + key))
    execution.holds = replace(execution.holds, cleanups=execution.holds.cleanups - 1)
    txn.save(execution)


def has_cleanup(txn: Transaction, execution: Execution, key: bytes) -> bool:
    """Whether there is a cleanup under a reply key, readable or not."""
    return bool(execution.holds.cleanups) and exists(
        txn, keys.of(execution.serial, keys.CLEANUP + key)
    )


def find_cleanup(txn: Transaction, execution: Execution, key: bytes) -> Cleanup | None:
    """The cleanup under a reply key."""
    if not execution.holds.cleanups:
        return None
    return load(txn, keys.of(execution.serial, keys.CLEANUP + key), decode_cleanup)


def cleanups_of(reader: Reader, execution: Execution) -> list[tuple[bytes, Cleanup | None]]:
    """Each cleanup with its reply key. One that is damaged is None."""
    if not execution.holds.cleanups:
        return []
    return load_all(reader, keys.of(execution.serial, keys.CLEANUP), decode_cleanup)
