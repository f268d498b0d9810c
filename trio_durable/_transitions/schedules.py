"""Cron schedules. A tick starts and the schedule moves on in one commit, so it starts once."""

from collections.abc import Iterator
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim
from msgspec.structs import replace

from .._errors import NotFound
from .._records import keys
from .._records.execution import FINAL, Route, draft, encode_record, new_token
from .._records.items import Schedule, decode_schedule
from .._stores.interface import Transaction
from . import lifecycle
from .basics import move_alarm, never_ran

# A tick later than this was missed, as far as catching up goes.
ON_TIME_SECONDS = 60

_TICKS_PER_ALARM = 100


def ticks(cron: str, timezone: str, after: float) -> Iterator[float]:
    """The ticks that follow a time."""
    for tick in CronSim(cron, datetime.fromtimestamp(after, ZoneInfo(timezone))):
        # In the hour that repeats when clocks go back, cronsim may offer the first pass again.
        if tick.timestamp() > after:
            yield tick.timestamp()


def upsert(txn: Transaction, new: Schedule) -> None:
    """Create or replace a schedule. With the same timing, it still owes the ticks it missed."""
    schedule = replace(new, next_at=_tick_after(new, txn.now))
    if old := _load(txn, new.name):
        schedule.alarm_at, schedule.last_id = old.alarm_at, old.last_id
        if (old.cron, old.timezone) == (new.cron, new.timezone):
            schedule.next_at, schedule.missed_until = old.next_at, old.missed_until
    _save(txn, schedule, schedule.next_at)


def remove(txn: Transaction, name: str) -> None:
    """Delete a schedule, leaving the executions that it started."""
    schedule = _load(txn, name)
    if schedule is None:
        raise NotFound(f"no schedule has the name {name!r}; check the name and the store")
    move_alarm(txn, _key(name), schedule.alarm_at, None)
    txn.delete(_key(name))


def on_alarm(txn: Transaction, name: str) -> None:
    """Start or drop the ticks that are due."""
    schedule = _load(txn, name)
    if schedule is None:
        return
    for _ in range(_TICKS_PER_ALARM):
        _drop_missed(schedule, txn.now)
        tick = schedule.next_at
        if tick is None or tick > txn.now:
            break
        last = None
        if schedule.overlap == "skip" and schedule.last_id is not None:
            last = txn.execution(schedule.last_id)
        if last is None or (last.status in FINAL and last.updated_at <= tick):
            schedule.missed_until = txn.now
            _start(txn, schedule, tick)
        elif last.status not in FINAL and never_ran(last):
            # No worker has taken it, so the ticks that come meanwhile are missed too.
            if last.created_at < txn.now:
                schedule.missed_until = txn.now
            _save(txn, schedule, _tick_after(schedule, txn.now))
            return
        elif tick <= schedule.missed_until:
            if last.status not in FINAL:
                _save(txn, schedule, None)  # It takes its turn when that one ends.
                return
            _start(txn, schedule, tick)
        schedule.next_at = _tick_after(schedule, tick)
    _save(txn, schedule, schedule.next_at)


def _tick_after(schedule: Schedule, time: float) -> float | None:
    return next(ticks(schedule.cron, schedule.timezone, time), None)


def _drop_missed(schedule: Schedule, now: float) -> None:
    if schedule.catch_up == "all" or schedule.next_at is None or schedule.next_at > now:
        return
    # Look back ever further for the latest tick, rather than walking through a year of them.
    window = 1.0
    while (since := now - window) > schedule.next_at:
        if next(ticks(schedule.cron, schedule.timezone, since), now + 1) <= now:
            break
        window *= 2
    for tick in ticks(schedule.cron, schedule.timezone, max(since, schedule.next_at)):
        if tick > now:
            break
        schedule.next_at = tick
    if schedule.catch_up == "none" and now - schedule.next_at > ON_TIME_SECONDS:
        schedule.next_at = _tick_after(schedule, now)


def tick_id(name: str, tick: float) -> str:
    """The id of the execution that a tick starts."""
    return f"{name}@{datetime.fromtimestamp(tick, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _start(txn: Transaction, schedule: Schedule, tick: float) -> None:
    id = schedule.last_id = tick_id(schedule.name, tick)
    execution = draft(
        id,
        Route(schedule.target, schedule.function, schedule.version),
        token=new_token(),
        priority=schedule.priority,
        now=txn.now,
        by_name=schedule.by_name,
    )
    execution.schedule, execution.scheduled_at = schedule.name, tick
    lifecycle.start(txn, execution, schedule.arguments)


def _key(name: str) -> bytes:
    return keys.SCHEDULE + name.encode()


def _load(txn: Transaction, name: str) -> Schedule | None:
    txn.lock(_key(name))
    data = txn.get(_key(name))
    return decode_schedule(data) if data else None


def _save(txn: Transaction, schedule: Schedule, alarm_at: float | None) -> None:
    move_alarm(txn, _key(schedule.name), schedule.alarm_at, alarm_at)
    schedule.alarm_at = alarm_at
    txn.put(_key(schedule.name), encode_record(schedule))
