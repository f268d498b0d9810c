"""What an execution stores as it goes, beside its journal: its stream, checkpoints and state."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b

from msgspec.structs import replace

from .._records import keys
from .._records.execution import Execution, encode_record
from .._records.items import (
    NamedValue,
    SavedCall,
    StreamItem,
    StreamRun,
    decode_named_value,
    decode_stream_run,
)
from .._records.journal import Entry, Settled
from .._records.requests import Publish
from .._stores.damage import load, pages
from .._stores.interface import Reader, Transaction, topic_of
from . import queries


def publish(
    txn: Transaction, execution: Execution, request: Publish, runs: dict[tuple[str, int], int]
) -> None:
    """Add to the stream. ``runs`` remembers, for one append, the run of each call and attempt."""
    attempt = request.call_id, request.attempt
    if attempt not in runs:
        runs[attempt] = 1 if request.once else _run_of(txn, execution, *attempt)
    execution.progress = replace(execution.progress, published=execution.progress.published + 1)
    item = StreamItem(txn.now, request.data, *attempt, runs[attempt])
    key = keys.of(execution.serial, keys.STREAM + keys.number(execution.progress.published))
    txn.put(key, encode_record(item))
    txn.save(execution)
    txn.topics.add(topic_of(execution.id))


def _run_of(txn: Transaction, execution: Execution, call_id: str, attempt: int) -> int:
    # A call's code starts once for each attempt in each claim, and every claim has a new epoch.
    # The record lasts as long as the stream does, so the count goes on over a retry in place.
    key = keys.of(execution.serial, keys.STREAM_RUN + keys.digest(call_id))
    last = load(txn, key, decode_stream_run)
    if last and (last.epoch, last.attempt) == (execution.epoch, attempt):
        return last.run
    run = max(last.run + 1 if last else 1, attempt)
    txn.put(key, encode_record(StreamRun(execution.epoch, attempt, run)))
    return run


def save(
    txn: Transaction, execution: Execution, call_id: str, data: bytes, *, done: bool = False
) -> None:
    """Keep a checkpoint or, if ``done``, a result, until the journal settles the call."""
    record = SavedCall(call_id, txn.now, data, done)
    txn.put(keys.saved(execution.serial, call_id), encode_record(record))
    if not execution.progress.has_saved:
        execution.progress = replace(execution.progress, has_saved=True)
        txn.save(execution)


def checkpoints_digest(txn: Transaction, execution: Execution) -> bytes:
    """What tells whether the open steps have got any further."""
    if not execution.progress.has_saved:
        return b""
    checkpoints = queries.saved(txn, execution).checkpoints
    return blake2b(encode_record(checkpoints), digest_size=16, key=execution.token).digest()


def drop_settled(txn: Transaction, execution: Execution, entries: Sequence[Entry]) -> None:
    """Delete what was saved for the calls that these new entries settle."""
    for entry in entries:
        if type(entry) is Settled:
            txn.delete(keys.saved(execution.serial, entry.id))
    if not execution.calls.count:
        execution.progress = replace(execution.progress, has_saved=False)
        txn.save(execution)


# State: the named values that it shows to anyone.


def set_state(txn: Transaction, execution: Execution, name: str, data: bytes) -> None:
    """Set one named value."""
    _write_state(txn, execution, NamedValue(name, data, execution.generation))


def read_state(reader: Reader, execution: Execution) -> dict[str, bytes]:
    """Every value, in order of name."""
    return dict(sorted((each.name, each.data) for each in _stored_state(reader, execution)))


def inherit_state(txn: Transaction, source: Execution, fork: Execution) -> None:
    """Give a fork the values from before its source's present history that still stand."""
    for each in list(_stored_state(txn, source)):
        if each.generation < source.generation:
            _write_state(txn, fork, NamedValue(each.name, each.data, -1))


def _write_state(txn: Transaction, execution: Execution, value: NamedValue) -> None:
    txn.put(keys.of(execution.serial, keys.STATE + keys.digest(value.name)), encode_record(value))


def _stored_state(reader: Reader, execution: Execution) -> Iterable[NamedValue]:
    found = pages(reader, keys.of(execution.serial, keys.STATE), decode_named_value)
    return (each for _, each in found if each is not None)
