"""The engine's calls on cron schedules."""

import functools
import itertools
import math
import zoneinfo
from collections.abc import AsyncIterator, Callable
from datetime import datetime
from typing import Any, ParamSpec, Self, TypeVar, overload

import trio

from .._checks import MAX_NAME_BYTES, check_choice, check_name, check_time
from .._commit.batcher import Batcher
from .._errors import LimitExceeded
from .._functions.function import Function
from .._functions.registry import Registry
from .._inspect.views import ScheduleInfo
from .._lazy import Lazy
from .._portal import portable
from .._records.execution import ANY_VERSION, Execution, Status
from .._records.items import CatchUp, Overlap, Schedule
from .._stores.interface import Reader, Transaction
from .._transitions import schedules
from .._transitions.schedules import UnusableTiming, cron_ticks
from .._values import as_written
from .._workflow.calls import DEFAULT_TARGET
from ..scheduling._policy import DEFAULT_PRIORITY, check_priority
from .handle import Handle
from .runtime import Runtime
from .starts import Invocation

P = ParamSpec("P")
T = TypeVar("T")

MAX_BACKFILL_TICKS = 10_000

_PAGE = 200

# A tick's execution id is the name and then the time.
_MAX_NAME_BYTES = MAX_NAME_BYTES - len(schedules.tick_id("", 0))

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


@portable(lambda self: self._batcher.token)
class ScheduleCalls:
    """The part of `Engine` that deals with schedules.

    A call that takes the name of a schedule raises :exc:`NotFound` if there is none.
    """

    __slots__ = ()

    _batcher: Batcher
    _registry: Registry
    _runtime: Runtime

    @overload
    def schedule(
        self, name: str, cron: str, fn: Function[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> "Scheduling": ...
    @overload
    def schedule(
        self, name: str, cron: str, fn: str, /, *args: Any, **kwargs: Any
    ) -> "Scheduling": ...
    def schedule(
        self, name: str, cron: str, fn: object, /, *args: Any, **kwargs: Any
    ) -> "Scheduling":
        """Create or replace a schedule, which starts one execution for each tick.

        Their ids are the name and the tick in UTC: ``nightly@2030-01-31T02:00:00Z``. If it now
        names another function, version or target, so do the ticks that no worker has taken yet.
        A paused schedule stays paused.

        :raises ValueError: If the expression or time zone is bad.
        """
        call = Invocation.of(self._registry, fn, args, kwargs)
        return Scheduling(self._batcher, name, cron, call)

    def schedules(self) -> AsyncIterator[ScheduleInfo]:
        """Every schedule, by name."""
        return self._runtime.inspector.schedules()

    async def unschedule(self, name: str, /) -> None:
        """Delete a schedule. The executions that it has started or backfilled go on."""
        await self._change_schedule(name, schedules.remove)

    async def pause_schedule(self, name: str, /) -> None:
        """Drop a schedule's ticks until `resume_schedule`. Its executions go on."""
        await self._change_schedule(name, schedules.pause)

    async def resume_schedule(self, name: str, /) -> None:
        """End a pause. If the schedule isn't paused, nothing happens.

        :raises ValueError: If this process can't load its time zone or expression.
        """
        schedule = await _stored_schedule(self._batcher, name)
        cron_ticks(schedule.cron, schedule.timezone, self._batcher.store.now())
        await self._change_schedule(name, schedules.resume)

    async def trigger(self, name: str, /, *, key: str | None = None) -> Handle[Any]:
        """Start one execution of a schedule, scheduled at the present time, and give its handle.

        It starts even in a pause, or while the last one is unfinished. Each call starts another,
        whose id has the time to the microsecond: ``nightly@2030-01-31T09:15:42.000123Z``.

        :param key: Makes it safe to repeat: the same key gives the same execution, until that is
            purged. The id then comes from the key.
        """
        key = None if key is None else check_name(key, "a key")
        context = self._runtime.options.contexts.capture()
        start = functools.partial(schedules.trigger, key=key, context=context)
        return Handle(self._runtime, *await self._change_schedule(name, start))

    async def backfill(self, name: str, start: datetime, end: datetime, /) -> int:
        """Run a schedule's ticks from ``start`` up to but not including ``end``, even in a pause.

        They have their usual ids and `Context.scheduled_at`. Under ``"skip"`` they are stored
        suspended, and run one after another. A tick whose id exists is left out, so a call that
        was interrupted can be repeated. It returns, with how many it added, once they are stored.
        Ticks that are still to come are left to the schedule.

        :raises ValueError: If a time has no zone, or ``end`` is before ``start``.
        :raises LimitExceeded: If that is more than 10,000 ticks. None is added.
        """
        wanted = await past_ticks(self._batcher, name, start, end)
        total = 0
        while wanted:
            add = functools.partial(schedules.backfill, ticks=wanted)
            done, added = await self._change_schedule(name, add)
            wanted, total = wanted[done:], total + added
        return total

    async def _change_schedule(self, name: str, transition: Callable[[Transaction, str], T]) -> T:
        name = check_name(name, "a schedule's name")
        return await self._batcher.write(lambda txn: transition(txn, name))


class Scheduling(Lazy[None]):
    """What `Engine.schedule` gives: chain options on it, then await it."""

    def __init__(self, batcher: Batcher, name: str, cron: str, call: Invocation) -> None:
        self._batcher = batcher
        self._schedule = Schedule(
            name=check_name(name, "a schedule's name", _MAX_NAME_BYTES),
            cron=_check_cron(cron, batcher.store.now()),
            timezone="UTC",
            overlap="skip",
            catch_up="latest",
            function=call.name,
            version=call.version,
            # Each tick takes the defaults of the code that first runs it.
            arguments=as_written(call.arguments),
            by_name=call.version == ANY_VERSION,
            target=DEFAULT_TARGET,
            priority=DEFAULT_PRIORITY,
        )
        self._what = f"schedule {name!r}"
        self._forgettable = False

    def timezone(self, name: str | zoneinfo.ZoneInfo, /) -> Self:
        """Read the expression in this zone, such as ``"Europe/Paris"``, and not in UTC.

        A time of day that a clock change skips fires right after it. One that comes twice fires
        the first time.
        """
        self._schedule.timezone = self._option(lambda: _check_zone(name))
        return self

    def overlap(self, policy: Overlap, /) -> Self:
        """While the last execution is neither finished nor blocked, ``"skip"`` or ``"allow"``.

        Under ``"skip"``, missed ticks start one after another, and a tick counts as missed while
        the last execution has yet to begin, or is a backfill's. Once any other has begun, every
        tick is dropped until it ends, even if the workers are down.
        """
        self._schedule.overlap = self._option(lambda: check_choice(policy, "overlap", Overlap))
        return self

    def catch_up(self, policy: CatchUp, /) -> Self:
        """Of the ticks missed while no worker ran, start ``"latest"``, ``"all"`` or ``"none"``.

        A tick that is at most a minute late starts under any of them.
        """
        self._schedule.catch_up = self._option(lambda: check_choice(policy, "catch_up", CatchUp))
        return self

    def priority(self, priority: int, /) -> Self:
        """Set the priority, 0 to 10, of its executions."""
        self._schedule.priority = self._option(lambda: check_priority(priority))
        return self

    def target(self, name: str, /) -> Self:
        """Have its executions run on workers that serve this target."""
        self._schedule.target = self._option(lambda: check_name(name, "a target"))
        return self

    async def _perform(self) -> None:
        await self._batcher.write(lambda txn: schedules.upsert(txn, self._schedule))
        for status in (Status.SUSPENDED, Status.QUEUED):
            await self._reroute(status)

    async def _reroute(self, status: Status) -> None:
        """Mend the ticks that wait for code which the schedule no longer names."""
        name, after = self._schedule.name, None

        def query(reader: Reader) -> list[Execution]:
            return reader.executions(limit=_PAGE, status=status, prefix=f"{name}@", after=after)

        while page := await self._batcher.read(query):
            ids = [each.id for each in page if schedules.is_stranded(self._schedule, each)]
            while ids:
                reroute = functools.partial(schedules.reroute, name=name, ids=ids)
                ids = ids[await self._batcher.write(reroute) :]
            after = page[-1].id, page[-1].serial


async def _stored_schedule(batcher: Batcher, name: str) -> Schedule:
    name = check_name(name, "a schedule's name")
    return await batcher.peek(lambda reader: schedules.existing(reader, name))


async def past_ticks(batcher: Batcher, name: str, start: datetime, end: datetime) -> list[float]:
    """The ticks that a backfill covers, whether or not they have run."""
    since, until = _check_time(start, "start"), _check_time(end, "end")
    if until < since:
        raise ValueError(f"end ({end}) is before start ({start}); give the earlier time first")
    schedule = await _stored_schedule(batcher, name)
    # One that ran early would take its id, and so not run when its time came.
    until = min(until, math.nextafter(batcher.store.now(), math.inf))
    # Ticks are whole seconds.
    following = cron_ticks(schedule.cron, schedule.timezone, math.ceil(since) - 1)
    found: list[float] = []
    for tick in itertools.takewhile(lambda tick: tick < until, following):
        if len(found) == MAX_BACKFILL_TICKS:
            raise LimitExceeded(
                f"a backfill may have {MAX_BACKFILL_TICKS:,} ticks, and this one of "
                f"{schedule.name!r} has more; backfill in parts, the first ending at "
                f"{schedules.tick_id('', tick)[1:]}"
            )
        found.append(tick)
        if not len(found) % _PAGE:
            await trio.lowlevel.checkpoint()
    return found


def _check_time(time: datetime, what: str) -> float:
    seconds = check_time(time, what)
    # cronsim looks up to 50 years ahead, and must stay within what a datetime can hold.
    if not 1900 <= time.year < 9900:
        raise ValueError(f"{what} must be in the years 1900 to 9899, got {time}")
    return seconds


def _check_cron(cron: str, now: float) -> str:
    text = " ".join(check_name(cron, "a cron expression").split())
    text = _NICKNAMES.get(text.lower(), text)
    try:
        if next(cron_ticks(text, "UTC", now), None) is not None:
            return text
        fault = "it never comes due"
    except UnusableTiming as error:
        fault = str(error.__cause__)
    raise ValueError(
        f"bad cron expression {cron!r} ({fault}); write minute, hour, day of month, month and "
        "day of week, as in '30 2 * * mon-fri'"
    )


def _check_zone(zone: str | zoneinfo.ZoneInfo) -> str:
    name = check_name(zone.key if isinstance(zone, zoneinfo.ZoneInfo) else zone, "a time zone")
    if name == "UTC":
        return name
    known = {each.lower(): each for each in zoneinfo.available_timezones()}
    if (found := known.get(name.strip().replace(" ", "_").lower())) is None:
        raise ValueError(f"unknown time zone {name!r}; give an IANA name such as 'Europe/Paris'")
    return found
