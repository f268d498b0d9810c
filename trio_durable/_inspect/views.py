"""What users are told about executions and schedules."""

from datetime import datetime
from itertools import islice, takewhile
from typing import Any

import attrs

from .._errors import SerializationError
from .._functions.registry import Registry
from .._records import keys
from .._records.execution import ANY_VERSION, FINAL, Execution, Status
from .._records.items import (
    CatchUp,
    Overlap,
    Schedule,
    StreamItem,
    decode_schedule,
    decode_stream_item,
)
from .._records.journal import Completed, Finished, Kind, OutcomeKind, Started
from .._stores.damage import load_all
from .._stores.interface import Damaged, Reader
from .._transitions import queries, schedules, signals
from .._transitions.basics import never_ran
from .._transitions.schedules import DAMAGED, ON_TIME_SECONDS
from .._values import ErrorSummary, masked, plain
from .history import History, HistoryEntry, add_retries, error_of, moment, open_call

# The first run records the arguments as it read them before it makes a call.
_OPENING_ENTRIES = 4
_RECENT_TICKS = 12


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


@attrs.frozen
class Health:
    """What `Engine.health` found."""

    ok: bool
    """Whether there are no problems."""
    problems: list[str]
    """A sentence for each."""


def _moment_if_any(at: float | None) -> datetime | None:
    return None if at is None else moment(at)


def execution_info(execution: Execution) -> ExecutionInfo:
    """A record, for a listing."""
    return ExecutionInfo(
        id=execution.id,
        function=execution.function,
        version=execution.version or None,
        status=execution.status,
        target=execution.target,
        priority=execution.priority,
        created_at=moment(execution.created_at),
        updated_at=moment(execution.updated_at),
        parent_id=execution.origin.parent.id if execution.origin.parent else None,
        blocked_reason=execution.blocked_reason,
        tags=dict(execution.tags),
        finished_at=_moment_if_any(execution.finished_at),
    )


def stream_entry(seq: int, item: StreamItem) -> StreamEntry:
    """A stream's item, for a subscriber."""
    return StreamEntry(
        seq=seq, value=plain(item.data), call_id=item.call_id, attempt=item.attempt, run=item.run
    )


def describe(reader: Reader, execution: Execution) -> Description:
    """An execution's description, at a cost that doesn't grow with its history."""
    before_last = keys.number(max(execution.progress.published - 1, 0))
    latest = reader.scan(keys.of(execution.serial, keys.STREAM), after=before_last, limit=1)
    finished = queries.outcome(reader, execution)
    resolved = finished is not None and finished.ending is OutcomeKind.VALUE
    failures = queries.failures(reader, execution)
    ends = [each for failure in failures for each in failure.entries if isinstance(each, Finished)]
    waiting = [open_call(*each) for each in queries.open_calls(reader, execution)]
    add_retries(waiting, failures)
    return Description(
        **attrs.asdict(execution_info(execution), recurse=False),
        arguments=_arguments(reader, execution),
        waiting_for=tuple(each.entry() for each in waiting),
        waiting_count=execution.calls.count,
        starts_at=moment(execution.starts_at),
        deadline=_moment_if_any(execution.deadline),
        cancel_requested=execution.cancelled_at is not None,
        last_published=masked(decode_stream_item(latest[0][1]).data) if latest else None,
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


def history(reader: Reader, execution: Execution) -> History:
    """An execution's whole history."""
    journal = [entry for _, entry in queries.entries(reader, execution)]
    return History(execution, journal, queries.failures(reader, execution))


def has_arrived(reader: Reader, execution: Execution, kind: str, name: str) -> bool:
    """Whether a promise is settled, or a mailbox has a message that is yet to be read."""
    if kind == Kind.PROMISE:
        return reader.get(keys.of(execution.serial, keys.promise(name))) is not None
    return bool(reader.scan(keys.of(execution.serial, keys.mailbox(name)), limit=1))


# Schedules.


@attrs.frozen(kw_only=True)
class ScheduleInfo:
    """One schedule, as `Engine.schedules` lists it. Times are in UTC.

    If its record is damaged, only `name` and `problem` mean anything.
    """

    name: str
    """The name that it was scheduled under."""
    cron: str = ""
    """Its cron expression."""
    timezone: str = ""
    """The zone in which the expression is read."""
    function: str = ""
    """The name of the function that its ticks run."""
    version: int | None = None
    """That function's version; None if it was scheduled by name, and so runs the newest."""
    arguments: Any = None
    """Plain data, by parameter name or, if it was scheduled by name, by position."""
    target: str = ""
    """The target that a worker must serve to run its ticks."""
    priority: int = 0
    """The priority of its executions."""
    overlap: Overlap = "skip"
    """What becomes of a tick while the last execution is unfinished."""
    catch_up: CatchUp = "latest"
    """Which of the missed ticks are started."""
    paused: bool = False
    """Whether its ticks are being dropped."""
    next_at: datetime | None = None
    """Its next tick, which is in the past if it is behind. None in a pause, or after the last."""
    last_id: str | None = None
    """The execution that it started last."""
    backfilling: bool = False
    """Whether backfilled executions are still taking their turns."""
    dropped: int = 0
    """How many ticks its overlap and catch-up policies dropped. An outage adds 1,000 at most."""
    dropped_in_a_row: int = 0
    """How many of those came since a tick last started."""
    dropped_at: datetime | None = None
    """When it last dropped one."""
    failed_in_a_row: int = 0
    """How many of the ticks that finished last were rejected, among its latest 12."""
    problem: str | None = None
    """Why it is stuck, and the remedy. None if it isn't."""


def stored_schedules(
    reader: Reader, after: str | None = None, limit: int | None = None
) -> list[tuple[str, Schedule | None]]:
    """The schedules that follow a name, each with its record or, if that is damaged, None."""
    start = after.encode() if after else None
    page = load_all(reader, keys.SCHEDULE, decode_schedule, after=start, limit=limit)
    return [(name.decode(errors="replace"), schedule) for name, schedule in page]


def recent_ticks(reader: Reader, name: str) -> list[Execution]:
    """The executions of a schedule's latest ticks, latest first."""
    # The colon follows the digits, and so leaves out the ids that a trigger's key gives.
    after = f"{name}@:", b""
    found = reader.executions(
        limit=_RECENT_TICKS, prefix=f"{name}@", after=after, newest_first=True
    )
    return [each for each in found if each.origin.schedule == name]


def schedule_infos(
    reader: Reader, after: str | None = None, limit: int | None = None
) -> list[ScheduleInfo]:
    """The schedules that follow a name, in order."""
    return [
        _schedule_info(reader, stored) if stored else ScheduleInfo(name=name, problem=DAMAGED)
        for name, stored in stored_schedules(reader, after, limit)
    ]


def objection(registry: Registry, schedule: Schedule | None) -> str | None:
    """Why this process, with these functions, couldn't run a schedule's ticks. None if it could."""
    if schedule is None:
        return DAMAGED
    try:
        schedules.cron_ticks(schedule.cron, schedule.timezone, schedule.next_at or 0)
    except schedules.UnusableTiming as error:
        return str(error)
    name, version = schedule.function, schedule.version
    if (name, ANY_VERSION) not in registry.functions:
        return (
            f"{name!r} isn't listed; keep it listed or, if it was renamed, as one of the new "
            "function's aliases; or else schedule another function, or unschedule"
        )
    if (fn := registry.functions.get((name, version))) is None:
        return f"version {version} of {name!r} isn't listed; keep it listed, or schedule it again"
    try:
        fn.signature(registry.codec).decode(schedule.arguments)
    except SerializationError as error:
        return f"its arguments don't fit ({error}); schedule it again with others"
    return None


def _schedule_info(reader: Reader, schedule: Schedule) -> ScheduleInfo:
    paused = schedule.paused_at is not None
    ends = [each.status for each in recent_ticks(reader, schedule.name) if each.status in FINAL]
    try:
        arguments, problem = masked(schedule.arguments), _problem(reader, schedule)
    except (SerializationError, ValueError):
        arguments, problem = None, DAMAGED
    return ScheduleInfo(
        name=schedule.name,
        cron=schedule.cron,
        timezone=schedule.timezone,
        function=schedule.function,
        version=None if schedule.version == ANY_VERSION else schedule.version,
        arguments=arguments,
        target=schedule.target,
        priority=schedule.priority,
        overlap=schedule.overlap,
        catch_up=schedule.catch_up,
        paused=paused,
        next_at=None if paused else _moment_if_any(schedule.next_at),
        last_id=schedule.last_id,
        backfilling=bool(reader.salvage(keys.backfill(schedule.name), limit=1)),
        dropped=schedule.dropped,
        dropped_in_a_row=schedule.dropped_in_a_row,
        dropped_at=_moment_if_any(schedule.dropped_at),
        failed_in_a_row=len(list(takewhile(Status.REJECTED.__eq__, ends))),
        problem=problem,
    )


def _problem(reader: Reader, schedule: Schedule) -> str | None:
    try:
        if noted := reader.get(keys.problem(schedule.name)):
            return noted.decode(errors="replace")
    except Damaged:
        return "a worker failed to fire it; its log says why"
    if schedule.paused_at is not None:
        return None
    long_ago = reader.now - ON_TIME_SECONDS
    last = None if schedule.last_id is None else reader.execution(schedule.last_id)
    if last is not None and last.status is Status.BLOCKED:
        return f"its latest execution {last.id!r} is blocked: {last.blocked_reason}"
    if last and last.status is Status.QUEUED and never_ran(last) and last.updated_at < long_ago:
        version = "" if last.version == ANY_VERSION else f"version {last.version} of "
        return (
            f"no worker has taken {last.id!r}; run one that lists {version}{last.function!r} and "
            f"serves target {last.target!r}, or schedule it again with the code that you run"
        )
    if schedule.alarm_at is not None and max(schedule.alarm_at, schedule.next_at or 0) < long_ago:
        return "no worker has fired its tick; run one"
    return None
