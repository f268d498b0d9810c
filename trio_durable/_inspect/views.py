"""What users are told about executions. None of it needs their code."""

from datetime import datetime
from typing import Any

import attrs

from .._records.execution import Execution, Status
from .._records.items import StreamItem
from .._records.journal import Finished, OutcomeKind, Started
from .._stores.interface import Reader
from .._transitions import mailboxes, queries
from .._transitions.basics import existing
from .._values import ErrorSummary, plain
from .history import History, HistoryEntry, error_of, history_entry, moment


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


@attrs.frozen(kw_only=True)
class Description(ExecutionInfo):
    """An execution in full, apart from its history. Values are plain data."""

    arguments: Any
    """By parameter name or, if it was started by name, by position."""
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
        run=item.run or item.attempt,
    )


def describe(reader: Reader, id: str) -> Description:
    """An execution's description, at a cost that doesn't grow with its history."""
    execution = existing(reader, id)
    # The stand-in for a damaged record may have no journal, and must still be shown.
    started = queries.entry_at(reader, execution, 0) if execution.position else None
    _, latest = queries.stream(reader, id, max(execution.progress.published - 1, 0), 1)
    finished = queries.outcome(reader, execution)
    resolved = finished is not None and finished.ending is OutcomeKind.VALUE
    ends = [
        e
        for failure in queries.failures(reader, execution)
        for e in failure.entries
        if isinstance(e, Finished)
    ]
    return Description(
        **_listed(execution),
        arguments=plain(started.arguments) if isinstance(started, Started) else None,
        waiting_for=tuple(history_entry(*each) for each in queries.open_calls(reader, execution)),
        waiting_count=execution.calls.count,
        starts_at=moment(execution.starts_at),
        deadline=None if execution.deadline is None else moment(execution.deadline),
        cancel_requested=execution.cancelled_at is not None,
        last_published=plain(latest[0][1].data) if latest else None,
        result=plain(finished.data) if finished and resolved else None,
        error=error_of(finished),
        earlier_errors=tuple(filter(None, map(error_of, ends))),
        unread={
            topic: [plain(data) for data in each.values]
            for topic, each in mailboxes.unread(reader, execution).items()
        },
        forked_from=execution.origin.forked_from,
        started_by=execution.origin.started_by
        or (execution.origin.parent.id if execution.origin.parent else None),
    )


def history(reader: Reader, id: str) -> History:
    """An execution's whole history."""
    execution = existing(reader, id)
    return History(
        execution,
        [entry for _, entry in queries.entries(reader, execution)],
        queries.failures(reader, execution),
    )
