"""What users are told about executions. None of it needs their code."""

from datetime import datetime
from itertools import islice
from typing import Any

import attrs

from .._records import keys
from .._records.execution import Execution, Status
from .._records.items import StreamItem
from .._records.journal import Completed, Finished, Kind, OutcomeKind, Started
from .._stores.interface import Reader
from .._transitions import queries, signals
from .._transitions.basics import existing
from .._values import ErrorSummary, masked, plain
from .history import History, HistoryEntry, add_retries, error_of, moment, open_call

# The first run records the arguments as it read them before it makes a call.
_OPENING_ENTRIES = 4


@attrs.frozen(kw_only=True)
class ExecutionInfo:
    """One execution, as `Engine.executions` lists it. Times are in UTC."""

    id: str
    """The id that it was started under."""
    function: str
    """The name of its function."""
    version: int | None
    """Its function's version; None if it was started by name and no worker has taken it yet."""
    status: Status
    """Where it is in its life."""
    target: str
    """The target that a worker must serve to run it."""
    priority: int
    """From 0 to 10, higher first."""
    created_at: datetime
    """When it was started."""
    updated_at: datetime
    """When its status or history last changed."""
    parent_id: str | None
    """The execution that awaits it through `Context.rpc`."""
    blocked_reason: str | None
    """Why it is blocked, and the remedy."""
    tags: dict[str, str] = attrs.field(factory=dict, hash=False)
    """Its own, and those that it inherited."""
    finished_at: datetime | None = None
    """When it ended, if it has."""


@attrs.frozen(kw_only=True)
class SetAsideInput:
    """A promise's value or a message that the workflow didn't take."""

    kind: str
    """``promise`` or ``receive``."""
    name: str
    """The promise or the topic."""
    value: Any
    """What was given, as plain data."""
    at: datetime
    """When it was given."""
    reason: str
    """Why it wasn't taken."""


@attrs.frozen(kw_only=True)
class Description(ExecutionInfo):
    """An execution in full, apart from its history. Values are plain data with secrets masked."""

    arguments: Any
    """By parameter name or, until a worker has read a start by name, perhaps by position."""
    waiting_for: tuple[HistoryEntry, ...]
    """Its pending calls: the oldest 20, if there are more."""
    waiting_count: int
    """How many calls are pending."""
    starts_at: datetime
    """When its delay ends."""
    deadline: datetime | None
    """When the timeout that it was started with runs out."""
    cancel_requested: bool
    """Whether it has been asked to stop."""
    last_published: Any
    """The latest value in its progress stream, or None."""
    result: Any
    """Its value, if it is resolved."""
    error: ErrorSummary | None
    """Why it was rejected."""
    earlier_errors: tuple[ErrorSummary, ...] = ()
    """Why it had been rejected before each `Engine.retry`, oldest first."""
    forked_from: str | None = None
    """The id of the execution that it is a fork of."""
    started_by: str | None = None
    """The id of the execution that started it, whether that awaits it or detached it."""
    unread: dict[str, list[Any]] = attrs.field(factory=dict, hash=False)
    """Its unread messages by topic, also after the end: the oldest 1,000 of each, and fewer once
    they come to 4 MiB."""
    set_aside: tuple[SetAsideInput, ...] = ()
    """The latest 100 inputs that it didn't take, such as those of the wrong type, newest first."""


@attrs.frozen(kw_only=True)
class StreamEntry:
    """One value of a progress stream."""

    seq: int
    """Its number, from 1. Give it as ``after`` to go on from here."""
    value: Any
    """What was published, as plain data."""
    call_id: str
    """The call that published it."""
    attempt: int
    """The attempt of that call. A step that runs again publishes again."""
    run: int = 1
    """Rises each time that the call's code starts again, after a crash as well as a retry."""


@attrs.frozen(kw_only=True)
class FailureGroup:
    """The executions of one function that one class of exception rejected."""

    function: str
    """The function's name."""
    error: str
    """The name of the class."""
    count: int
    """How many there are."""
    latest: datetime
    """When the last of them ended."""
    example: str
    """The id of that one."""


@attrs.frozen(kw_only=True)
class Activity:
    """One minute of a store's life. An execution that is retried ends more than once."""

    at: datetime
    """The start of the minute."""
    started: int
    """How many executions were started in it, children included."""
    resolved: int
    """How many were resolved in it."""
    rejected: int
    """How many were rejected in it."""
    cancelled: int
    """How many were cancelled or terminated in it."""
    queued: int
    """How many were in the queue at its end or, for the present minute, are now."""


def _listed(execution: Execution) -> dict[str, Any]:
    return {
        "id": execution.id,
        "function": execution.function,
        "version": execution.version or None,
        "status": execution.status,
        "target": execution.target,
        "priority": execution.priority,
        "created_at": moment(execution.created_at),
        "updated_at": moment(execution.updated_at),
        "parent_id": execution.origin.parent.id if execution.origin.parent else None,
        "blocked_reason": execution.blocked_reason,
        "tags": dict(execution.tags),
        "finished_at": None if execution.finished_at is None else moment(execution.finished_at),
    }


def execution_info(execution: Execution) -> ExecutionInfo:
    """A record, for a listing."""
    return ExecutionInfo(**_listed(execution))


def stream_entry(seq: int, item: StreamItem) -> StreamEntry:
    """A stream's item, for a subscriber."""
    return StreamEntry(
        seq=seq,
        value=plain(item.data),
        call_id=item.call_id,
        attempt=item.attempt,
        run=item.run,
    )


def describe(reader: Reader, id: str) -> Description:
    """An execution's description, at a cost that doesn't grow with its history."""
    execution = existing(reader, id)
    _, latest = queries.stream(reader, id, max(execution.progress.published - 1, 0), 1)
    finished = queries.outcome(reader, execution)
    resolved = finished is not None and finished.ending is OutcomeKind.VALUE
    failures = queries.failures(reader, execution)
    ends = [each for failure in failures for each in failure.entries if isinstance(each, Finished)]
    waiting = [open_call(*each) for each in queries.open_calls(reader, execution)]
    add_retries(waiting, failures)
    return Description(
        **_listed(execution),
        arguments=_arguments(reader, execution),
        waiting_for=tuple(each.entry() for each in waiting),
        waiting_count=execution.calls.count,
        starts_at=moment(execution.starts_at),
        deadline=None if execution.deadline is None else moment(execution.deadline),
        cancel_requested=execution.cancelled_at is not None,
        last_published=masked(latest[0][1].data) if latest else None,
        result=masked(finished.data) if finished and resolved else None,
        error=error_of(finished),
        earlier_errors=tuple(filter(None, map(error_of, ends))),
        unread={
            topic: [masked(data) for data in each.values]
            for topic, each in signals.unread(reader, execution).items()
        },
        set_aside=tuple(
            SetAsideInput(
                kind=each.kind.value,
                name=each.name,
                value=masked(each.data),
                at=moment(each.at),
                reason=each.reason,
            )
            for each in signals.set_aside(reader, execution)
        ),
        forked_from=execution.origin.forked_from,
        started_by=execution.origin.started_by,
    )


def _arguments(reader: Reader, execution: Execution) -> Any:
    """As the code read them, if it has: only then are the secrets in a start by name marked."""
    # The stand-in for a damaged record may have no journal, and must still be shown.
    data = b"null"
    for _, entry in islice(queries.stored_entries(reader, execution), _OPENING_ENTRIES):
        if isinstance(entry, Started):
            data = entry.arguments
        elif isinstance(entry, Completed) and not entry.id:
            return masked(entry.data)
    return masked(data)


def history(reader: Reader, id: str) -> History:
    """An execution's whole history."""
    execution = existing(reader, id)
    return History(
        execution,
        [entry for _, entry in queries.entries(reader, execution)],
        queries.failures(reader, execution),
    )


def has_arrived(reader: Reader, execution: Execution, kind: str, name: str) -> bool:
    """Whether a promise is settled, or a mailbox has a message that is yet to be read."""
    if kind == Kind.PROMISE:
        return reader.get(keys.of(execution.serial, keys.promise(name))) is not None
    return bool(reader.scan(keys.of(execution.serial, keys.mailbox(name)), limit=1))
