"""Reading an execution's records."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from .._errors import StoreError
from .._records import keys
from .._records.deltas import Expander
from .._records.execution import FINAL, Execution
from .._records.items import (
    Signal,
    StreamItem,
    decode_saved_call,
    decode_stream_item,
)
from .._records.journal import (
    Called,
    Entry,
    Failure,
    Finished,
    Retried,
    Started,
    decode_entries,
    decode_failure,
)
from .._stores.damage import is_stand_in, load_all
from .._stores.interface import Reader
from .basics import existing

_CHUNKS_PER_SCAN = 256


def chunks(reader: Reader, execution: Execution) -> list[bytes]:
    """A whole journal, for `Deltas.replay` to decode."""
    return [data for _, data in reader.scan(keys.of(execution.serial, keys.JOURNAL))]


def entries(reader: Reader, execution: Execution, start: int = 0) -> Iterator[tuple[int, Entry]]:
    """A journal's entries with their positions, from ``start``, read as they are asked for."""
    expander = Expander(lambda position: _stored_entry(reader, execution, position))
    for position, entry in stored_entries(reader, execution, start):
        yield position, expander.expand(position, entry) if type(entry) is Called else entry


def stored_entries(
    reader: Reader, execution: Execution, start: int = 0
) -> Iterator[tuple[int, Entry]]:
    """Like `entries`, but large arguments may be differences. It suits those who ignore them."""
    prefix = keys.of(execution.serial, keys.JOURNAL)
    position, limit = start, 1
    while position < execution.position:
        page = reader.scan(prefix, after=keys.number(position), limit=limit)
        if not page:
            raise _missing_entry(execution, position)
        for key, data in page:
            chunk = decode_entries(data)
            first = int.from_bytes(key) - len(chunk)
            if first > position:
                raise _missing_entry(execution, position)
            yield from enumerate(chunk[position - first :], position)
            position = first + len(chunk)
        limit = min(limit * 8, _CHUNKS_PER_SCAN)


def _missing_entry(execution: Execution, position: int) -> StoreError:
    """The error for a journal with a hole."""
    return StoreError(
        f"the store is damaged: the journal of execution {execution.id!r} lacks entry "
        f"{position}; restore a backup"
    )


def entry_at(reader: Reader, execution: Execution, position: int) -> Entry:
    """One entry of a journal."""
    return next(entries(reader, execution, position))[1]


def _stored_entry(reader: Reader, execution: Execution, position: int) -> Entry:
    return next(stored_entries(reader, execution, position))[1]


def open_calls(
    reader: Reader, execution: Execution, limit: int | None = None, *, arguments: bool = True
) -> list[tuple[Called, Retried | None]]:
    """The oldest few open calls, each with its last failed attempt. Retrying steps come first.

    Without ``arguments``, each call's are given as ``{}``, which saves reading large ones.
    """
    positions = (
        execution.calls.positions if execution.calls.retrying else execution.calls.positions[:limit]
    )
    latest = [(at, _stored_entry(reader, execution, at)) for at in positions]
    latest.sort(key=lambda each: not isinstance(each[1], Retried))
    expander = Expander(lambda position: _stored_entry(reader, execution, position))
    found = []
    for position, entry in latest[:limit]:
        retried = entry if isinstance(entry, Retried) else None
        call = entry if retried is None else _stored_entry(reader, execution, retried.called)
        assert isinstance(call, Called)
        if arguments:
            call = expander.expand(retried.called if retried else position, call)
        else:
            call = replace(call, arguments=b"{}", base=None)
        found.append((call, retried))
    return found


class Saved(NamedTuple):
    """What is kept for an execution's open calls, by call id."""

    checkpoints: dict[str, bytes]
    # Calls that succeeded after a failure that has been retried. They must not run again.
    results: dict[str, Signal]


def saved(reader: Reader, execution: Execution) -> Saved:
    """What a run needs besides its journal. There is nothing unless ``has_saved`` is set."""
    found = Saved({}, {})
    for _, each in load_all(reader, keys.of(execution.serial, keys.SAVED), decode_saved_call):
        if each and each.done:
            found.results[each.call_id] = Signal(each.at, data=each.data)
        elif each:
            found.checkpoints[each.call_id] = each.data
    return found


def failures(reader: Reader, execution: Execution) -> list[Failure]:
    """What each retry in place took out of the journal, oldest first."""
    if not execution.mending.retries:
        return []
    stored = reader.scan(keys.of(execution.serial, keys.FAILURE))
    return [decode_failure(data) for _, data in stored]


def first_arguments(reader: Reader, execution: Execution) -> bytes:
    """The arguments that an execution was started with, however often it has continued as new."""
    if is_stand_in(execution):
        return b"{}"
    if execution.generation:
        return reader.get(keys.of(execution.serial, keys.FIRST_ARGUMENTS)) or b"{}"
    started = entry_at(reader, execution, 0)
    assert isinstance(started, Started)
    return started.arguments


def outcome(reader: Reader, execution: Execution) -> Finished | None:
    """How an execution ended, if it has."""
    if execution.status not in FINAL:
        return None
    finished = entry_at(reader, execution, execution.position - 1)
    assert isinstance(finished, Finished)
    return finished


def stream(
    reader: Reader, id: str, after: int, limit: int
) -> tuple[Execution, list[tuple[int, StreamItem]]]:
    """An execution, and the items of its progress stream that follow number ``after``."""
    execution = existing(reader, id)
    prefix = keys.of(execution.serial, keys.STREAM)
    page = reader.scan(prefix, after=keys.number(after), limit=limit)
    return execution, [(int.from_bytes(key), decode_stream_item(data)) for key, data in page]
