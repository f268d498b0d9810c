"""Reading an execution's records."""

from collections.abc import Iterator

from .._errors import StoreError
from .._records import keys
from .._records.execution import FINAL, Execution
from .._records.items import Schedule, StreamItem, decode_schedule, decode_stream_item
from .._records.journal import Entry, Finished, Started, decode_entries
from .._stores.interface import Reader
from .basics import existing

_CHUNKS_PER_SCAN = 256


def chunks(reader: Reader, execution: Execution) -> list[bytes]:
    """A whole journal, not yet decoded."""
    return [data for _, data in reader.scan(keys.of(execution.serial, keys.JOURNAL))]


def entries(reader: Reader, execution: Execution, start: int = 0) -> Iterator[tuple[int, Entry]]:
    """A journal's entries with their positions, from ``start``, read as they are asked for."""
    prefix = keys.of(execution.serial, keys.JOURNAL)
    position, limit = start, 1
    while position < execution.position:
        page = reader.scan(prefix, after=keys.number(position), limit=limit)
        if not page:
            raise missing_entry(execution, position)
        for key, data in page:
            chunk = decode_entries(data)
            first = int.from_bytes(key) - len(chunk)
            if first > position:
                raise missing_entry(execution, position)
            yield from enumerate(chunk[position - first :], position)
            position = first + len(chunk)
        limit = min(limit * 8, _CHUNKS_PER_SCAN)


def missing_entry(execution: Execution, position: int) -> StoreError:
    """The error for a journal with a hole."""
    return StoreError(
        f"the store is damaged: the journal of execution {execution.id!r} lacks entry "
        f"{position}; restore a backup"
    )


def entry_at(reader: Reader, execution: Execution, position: int) -> Entry:
    """One entry of a journal."""
    return next(entries(reader, execution, position))[1]


def first_arguments(reader: Reader, execution: Execution) -> bytes:
    """The arguments that an execution was started with, however often it has continued as new."""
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


def schedules(reader: Reader) -> list[Schedule]:
    """Every schedule, by name."""
    return [decode_schedule(data) for _, data in reader.scan(keys.SCHEDULE)]
