"""What users are told about schedules."""

from datetime import datetime
from itertools import takewhile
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
    decode_schedule,
)
from .._stores.damage import load_all
from .._stores.interface import Damaged, Reader
from .._transitions import schedules
from .._transitions.basics import never_ran
from .._transitions.schedules import DAMAGED, ON_TIME_SECONDS
from .._values import masked
from .history import moment

_RECENT = 12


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
    found = reader.executions(limit=_RECENT, prefix=f"{name}@", after=after, newest_first=True)
    return [each for each in found if each.origin.schedule == name]


def schedule_infos(
    reader: Reader, after: str | None = None, limit: int | None = None
) -> list[ScheduleInfo]:
    """The schedules that follow a name, in order."""
    return [
        ScheduleInfo(name=name, problem=DAMAGED) if schedule is None else _info(reader, schedule)
        for name, schedule in stored_schedules(reader, after, limit)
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


def _info(reader: Reader, schedule: Schedule) -> ScheduleInfo:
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
        next_at=None if paused or schedule.next_at is None else moment(schedule.next_at),
        last_id=schedule.last_id,
        backfilling=bool(reader.salvage(keys.backfill(schedule.name), limit=1)),
        dropped=schedule.dropped,
        dropped_in_a_row=schedule.dropped_in_a_row,
        dropped_at=None if schedule.dropped_at is None else moment(schedule.dropped_at),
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
