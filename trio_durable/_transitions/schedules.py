"""Cron schedules. A tick starts and the schedule moves on in one commit, so it starts once.

Everything that belongs to a schedule is guarded by the lock on its record's key.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec.structs import replace

from .._checks import MAX_NAME_BYTES
from .._errors import NotFound
from .._records import keys
from .._records.execution import FINAL, Execution, Status, draft, encode_record, new_token
from .._records.items import Schedule, decode_schedule
from .._records.journal import Started
from .._stores.damage import exists, load, passed_over
from .._stores.interface import Damaged, Reader, Transaction
from . import basics, lifecycle
from .basics import (
    add_to_lists,
    enqueue,
    find_listed,
    move_alarm,
    never_ran,
    remove_from_lists,
    set_status,
    wake_schedule,
    write_entries,
)

# A tick later than this was missed, as far as catching up goes.
ON_TIME_SECONDS = 60

DAMAGED = "its record is damaged; schedule it again, or unschedule it"

_TICKS_PER_COMMIT = 100
# Of the ticks of one outage. Walking through a year of them would hold up every other write.
_MOST_COUNTED = 1000
_ARGUMENT_BYTES_PER_COMMIT = 1 << 20


def upsert(txn: Transaction, new: Schedule) -> None:
    """Create or replace a schedule. With the same timing, it still owes the ticks it missed."""
    schedule = replace(new, next_at=_tick_after(new, txn.now))
    txn.lock(key := keys.schedule(new.name))
    if (old := load(txn, key, decode_schedule)) is not None:
        schedule.alarm_at, schedule.paused_at = old.alarm_at, old.paused_at
        schedule.last_id, schedule.last_is_backfill = old.last_id, old.last_is_backfill
        schedule.dropped, schedule.dropped_at = old.dropped, old.dropped_at
        schedule.dropped_in_a_row = old.dropped_in_a_row
        if (old.cron, old.timezone) == (new.cron, new.timezone):
            schedule.next_at, schedule.missed_until = old.next_at, old.missed_until
            schedule.pauses = old.pauses
    txn.delete(keys.problem(new.name))
    _save_and_look(txn, schedule)


def remove(txn: Transaction, name: str) -> None:
    """Delete a schedule, leaving the executions that it started."""
    # The alarm of a damaged one can't be found, but an alarm without a record is harmless.
    with passed_over(keys.schedule(name)):
        move_alarm(txn, keys.schedule(name), _locked(txn, name).alarm_at, None)
    txn.delete(keys.schedule(name))
    txn.delete(keys.problem(name))
    if txn.salvage(keys.backfill(name), limit=1):
        wake_schedule(txn, name)


def pause(txn: Transaction, name: str) -> None:
    """Start no ticks until `resume`."""
    schedule = _locked(txn, name)
    if schedule.paused_at is None:
        schedule.paused_at = txn.now
        _save_and_look(txn, schedule)


def resume(txn: Transaction, name: str) -> None:
    """Drop the ticks that came in a pause, and go on."""
    schedule = _locked(txn, name)
    if (paused_at := schedule.paused_at) is None:
        return
    schedule.paused_at = None
    schedule.pauses += ((paused_at, txn.now),)
    if schedule.next_at is not None and paused_at < schedule.next_at <= txn.now:
        schedule.next_at = _tick_after(schedule, txn.now)
    _save_and_look(txn, schedule)


def trigger(
    txn: Transaction, name: str, key: str | None = None, context: bytes = b""
) -> tuple[str, bytes]:
    """Start one execution now, unless this key has started one. Give its id and serial."""
    schedule = _locked(txn, name)
    if key is not None:
        id = _trigger_id(name, "run-" + keys.digest(repr((name, key)))[:10].hex())
    else:
        # The fraction sets it apart from every tick.
        moment = datetime.fromtimestamp(txn.now, UTC)
        while txn.execution(id := _trigger_id(name, f"{moment:%Y-%m-%dT%H:%M:%S.%fZ}")):
            moment += timedelta(microseconds=1)
    if _start(txn, schedule, id, txn.now, context) and _unfinished_last(txn, schedule) is None:
        schedule.last_id, schedule.last_is_backfill = id, False
        _save(txn, schedule, schedule.alarm_at)
    return id, basics.existing(txn, id).serial


def backfill(txn: Transaction, name: str, ticks: Sequence[float]) -> tuple[int, int]:
    """Add the first few ticks. Say how many it has dealt with, and how many of those were new.

    Under "skip" they are stored suspended, with no alarm, and `on_alarm` queues each in its turn.
    """
    schedule = _locked(txn, name)
    ticks = ticks[: _ticks_per_commit(schedule)]
    added = 0
    for tick in ticks:
        if (execution := _start(txn, schedule, tick_id(name, tick), tick)) is None:
            continue
        added += 1
        if schedule.overlap == "skip":
            set_status(txn, execution, Status.SUSPENDED)
            txn.put(keys.backfill(name) + execution.serial, execution.id.encode())
            wake_schedule(txn, name)
    return len(ticks), added


def is_stranded(schedule: Schedule, execution: Execution) -> bool:
    """Whether it is a tick that waits for a worker of code which the schedule no longer names."""
    return (
        execution.origin.schedule == schedule.name
        and execution.status in (Status.QUEUED, Status.SUSPENDED)
        and never_ran(execution)
        and execution.route != schedule.route
    )


def reroute(txn: Transaction, name: str, ids: Sequence[str]) -> int:
    """Have the first few stranded ticks run what the schedule now names. Say how many it saw."""
    schedule = _load(txn, name)
    if schedule is None:
        return len(ids)
    ids = ids[: _ticks_per_commit(schedule)]
    for execution in map(txn.execution, ids):
        if execution is not None and is_stranded(schedule, execution):
            _reroute(txn, schedule, execution)
    return len(ids)


def on_alarm(txn: Transaction, name: str) -> str | None:
    """Start or drop the ticks that are due, and let a backfill go on. It is harmless at any time.

    Besides the alarm that the record names, one is set whenever one of its executions ends. If it
    dropped ticks, it gives what to log.
    """
    schedule = _load(txn, name)
    txn.delete(keys.problem(name))
    if schedule is None:
        if _advance_backfill(txn, name, None):
            wake_schedule(txn, name)
        return None
    before = replace(schedule)
    alarm_at = None if schedule.paused_at is not None else _start_due_ticks(txn, schedule)
    if _advance_backfill(txn, name, schedule):
        alarm_at = txn.now
    if schedule != before or alarm_at != before.alarm_at:
        _save(txn, schedule, alarm_at)
    else:
        # The sweep has deleted the alarm that it fired, which may be the one that is still wanted.
        move_alarm(txn, keys.schedule(name), None, alarm_at)
    if schedule.dropped == before.dropped:
        return None
    if schedule.dropped_in_a_row and (last := _unfinished_last(txn, schedule)):
        return f"schedule {name!r} drops its ticks until {last.id!r} has finished"
    return f"schedule {name!r} dropped ticks, as its overlap and catch-up policies say"


def note_problem(txn: Transaction, name: str, reason: str) -> None:
    """Keep why a worker failed to fire a schedule, until one succeeds or it is replaced."""
    txn.lock(keys.schedule(name))
    is_new = load(txn, keys.problem(name), bytes) != reason.encode()
    if is_new and exists(txn, keys.schedule(name)):
        txn.put(keys.problem(name), reason.encode())


def existing(reader: Reader, name: str) -> Schedule:
    """The schedule with this name, or `NotFound`."""
    schedule = _read(reader, name)
    if schedule is None:
        raise NotFound(f"no schedule has the name {name!r}; check the name and the store")
    return schedule


def tick_id(name: str, tick: float) -> str:
    """The id of the execution that a tick starts."""
    return f"{name}@{datetime.fromtimestamp(tick, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _trigger_id(name: str, mark: str) -> str:
    """The longest names must make room for the mark."""
    suffix = f"@{mark}"
    return name.encode()[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix


def _start_due_ticks(txn: Transaction, schedule: Schedule) -> float | None:
    """Say when to look again."""
    for _ in range(_ticks_per_commit(schedule)):
        _drop_missed(schedule, txn.now)
        tick = schedule.next_at
        if tick is None or tick > txn.now:
            break
        last = _last(txn, schedule)
        if last is not None and schedule.last_is_backfill:
            ended_at = last.updated_at if last.status in FINAL else txn.now
            schedule.missed_until = max(schedule.missed_until, ended_at)
        if last is None or (last.status in FINAL and last.updated_at <= tick):
            schedule.missed_until = txn.now
            _start_tick(txn, schedule, tick)
        elif last.status not in FINAL and never_ran(last):
            if is_stranded(schedule, last):
                _reroute(txn, schedule, last)
            # No worker has taken it, so the ticks that come meanwhile are missed too.
            if last.created_at < txn.now:
                schedule.missed_until = txn.now
            return _tick_after(schedule, txn.now)
        elif tick <= schedule.missed_until:
            if last.status not in FINAL:
                # It takes its turn when that one ends. If that one's record is damaged first,
                # its end sets no alarm, so there must be another.
                return _tick_after(schedule, txn.now)
            _start_tick(txn, schedule, tick)
        else:
            _count_dropped(schedule, 1, txn.now)
        schedule.next_at = _tick_after(schedule, tick)
    return schedule.next_at


def _advance_backfill(txn: Transaction, name: str, schedule: Schedule | None) -> bool:
    """Queue the next backfilled execution, if it is its turn. Say whether to look again at once.

    Each stays at the head of the line until it has finished, so they take turns even after the
    schedule is deleted.
    """
    prefix = keys.backfill(name)
    line = txn.salvage(prefix, limit=_TICKS_PER_COMMIT)
    for serial, id in line:
        execution = find_listed(txn, serial, id)
        if execution is None or execution.status in FINAL:
            txn.delete(prefix + serial)
            continue
        held = execution.status is Status.SUSPENDED and never_ran(execution)
        if held and (schedule is None or _unfinished_last(txn, schedule) is None):
            enqueue(txn, execution)
            if schedule is not None:
                schedule.last_id, schedule.last_is_backfill = execution.id, True
        return False
    return len(line) == _TICKS_PER_COMMIT


def _last(txn: Transaction, schedule: Schedule) -> Execution | None:
    """The execution that the next must not overlap. A blocked one does nothing, so it is none."""
    if schedule.overlap == "allow" or schedule.last_id is None:
        return None
    last = basics.glance(txn, schedule.last_id)
    if last is None or last.status is Status.BLOCKED:
        return None
    # After a purge, the id may be another's.
    return last if last.origin.schedule == schedule.name else None


def _unfinished_last(txn: Transaction, schedule: Schedule) -> Execution | None:
    last = _last(txn, schedule)
    return None if last is None or last.status in FINAL else last


def _ticks_per_commit(schedule: Schedule) -> int:
    fitting = _ARGUMENT_BYTES_PER_COMMIT // (len(schedule.arguments) + 1)
    return max(1, min(_TICKS_PER_COMMIT, fitting))


def _ticks(schedule: Schedule, after: float) -> Iterator[float]:
    """The ticks that follow a time, without those that came in a pause."""
    for start, end in schedule.pauses:
        if after < end:
            following = cron_ticks(schedule.cron, schedule.timezone, after)
            yield from itertools.takewhile(start.__ge__, following)
            after = end
    yield from cron_ticks(schedule.cron, schedule.timezone, after)


def _tick_after(schedule: Schedule, time: float) -> float | None:
    return next(_ticks(schedule, time), None)


def _drop_missed(schedule: Schedule, now: float) -> None:
    if schedule.catch_up == "all" or schedule.next_at is None or schedule.next_at > now:
        return
    first = schedule.next_at
    # Look back ever further for the latest tick, rather than walking through a year of them.
    window = 1.0
    while (since := now - window) > schedule.next_at:
        if next(_ticks(schedule, since), now + 1) <= now:
            break
        window *= 2
    for tick in _ticks(schedule, max(since, schedule.next_at)):
        if tick > now:
            break
        schedule.next_at = tick
    if schedule.catch_up == "none" and now - schedule.next_at > ON_TIME_SECONDS:
        schedule.next_at = _tick_after(schedule, now)
    if (kept := schedule.next_at or math.inf) != first:
        between = itertools.takewhile(kept.__gt__, _ticks(schedule, first))
        _count_dropped(schedule, 1 + len(list(itertools.islice(between, _MOST_COUNTED - 1))), now)


def _count_dropped(schedule: Schedule, ticks: int, now: float) -> None:
    schedule.dropped += ticks
    schedule.dropped_in_a_row += ticks
    schedule.dropped_at = now


def _start_tick(txn: Transaction, schedule: Schedule, tick: float) -> None:
    schedule.dropped_in_a_row = 0
    if execution := _start(txn, schedule, tick_id(schedule.name, tick), tick):
        schedule.last_id, schedule.last_is_backfill = execution.id, False


def _start(
    txn: Transaction, schedule: Schedule, id: str, scheduled_at: float, context: bytes = b""
) -> Execution | None:
    """Start an execution, unless the id is taken."""
    if txn.execution(id) is not None:
        return None
    new = draft(
        id,
        schedule.route,
        token=new_token(),
        priority=schedule.priority,
        now=txn.now,
        by_name=schedule.by_name,
    )
    new.origin = replace(new.origin, schedule=schedule.name, scheduled_at=scheduled_at)
    new.context = context
    return lifecycle.start(txn, new, schedule.arguments)


def _reroute(txn: Transaction, schedule: Schedule, execution: Execution) -> None:
    """Change it in place, so that its handles, and messages sent to it, stay good."""
    remove_from_lists(txn, execution)
    execution.target, execution.function, execution.version = schedule.route
    add_to_lists(txn, execution)
    execution.priority, execution.by_name = schedule.priority, schedule.by_name
    execution.position = 0
    write_entries(txn, execution, [Started(execution.created_at, schedule.arguments)])
    if execution.status is Status.QUEUED:
        enqueue(txn, execution, keep_place=True)


def _read(reader: Reader, name: str) -> Schedule | None:
    def refuse() -> Schedule:
        raise Damaged(f"schedule {name!r} can't be used: {DAMAGED}")

    return load(reader, keys.schedule(name), decode_schedule, instead=refuse)


def _load(txn: Transaction, name: str) -> Schedule | None:
    txn.lock(keys.schedule(name))
    return _read(txn, name)


def _locked(txn: Transaction, name: str) -> Schedule:
    txn.lock(keys.schedule(name))
    return existing(txn, name)


def _save_and_look(txn: Transaction, schedule: Schedule) -> None:
    """Store it, with an alarm that is due: a new one, which no worker has set aside."""
    _save(txn, schedule, txn.now)


def _save(txn: Transaction, schedule: Schedule, alarm_at: float | None) -> None:
    key = keys.schedule(schedule.name)
    # In two moves, so that the alarm is written even if the sweep has just deleted the same one.
    move_alarm(txn, key, schedule.alarm_at, None)
    move_alarm(txn, key, None, alarm_at)
    schedule.alarm_at = alarm_at
    owed_from = schedule.next_at or txn.now
    schedule.pauses = tuple(pause for pause in schedule.pauses if pause[1] >= owed_from)
    txn.put(key, encode_record(schedule))


# When a cron expression ticks.


class UnusableTiming(ValueError):
    """This process can't load a zone or an expression, though another one may."""


def cron_ticks(cron: str, timezone: str, after: float) -> Iterator[float]:
    """The ticks that follow a time."""
    zone = _load_zone(timezone)
    try:
        times = _times(cron, zone, after)
    except CronSimError as error:
        raise UnusableTiming(
            f"the cron expression {cron!r} can't be read here ({error}); upgrade cronsim, or "
            "schedule it again with another"
        ) from error
    # In the hour that repeats when clocks go back, cronsim may offer the first pass again.
    return (time for time in times if time > after)


def _load_zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (LookupError, ValueError, OSError) as error:
        raise UnusableTiming(
            f"the time zone {name!r} can't be loaded here; upgrade tzdata, or schedule it again "
            "in another zone"
        ) from error


def _times(cron: str, zone: tzinfo, after: float) -> Iterator[float]:
    fields = cron.split()
    if len(fields) != 6:
        return map(datetime.timestamp, CronSim(cron, datetime.fromtimestamp(after, zone)))
    # cronsim makes a fixed time of day come once across a clock change only if there are five
    # fields. So it gets those, from the minute that has begun, and the seconds are added here.
    one_minute = CronSim(f"{fields[0]} * * * * *", datetime.fromtimestamp(59, UTC))
    seconds = [tick.second for tick in itertools.takewhile(lambda t: t.minute == 1, one_minute)]
    minutes = _times(" ".join(fields[1:]), zone, after - 60)
    return (minute + second for minute in minutes for second in seconds)
