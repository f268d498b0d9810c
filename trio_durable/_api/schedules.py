"""Checking and storing a cron schedule."""

import zoneinfo
from typing import Any, Self, get_args

from cronsim import CronSimError

from .._checks import MAX_NAME_BYTES, check_name
from .._commit.batcher import Batcher
from .._lazy import Lazy
from .._records.items import CatchUp, Overlap, Schedule
from .._transitions import schedules
from .._workflow.calls import DEFAULT_TARGET
from ..scheduling._policy import DEFAULT_PRIORITY, check_priority
from .starts import Invocation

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
            arguments=call.arguments,
            by_name=call.by_name,
            target=DEFAULT_TARGET,
            priority=DEFAULT_PRIORITY,
        )
        self._what = f"schedule {name!r}"
        self._forgettable = False

    def timezone(self, name: str | zoneinfo.ZoneInfo, /) -> Self:
        """Read the expression in this zone, such as ``"Europe/Paris"``, and not in UTC."""
        self._schedule.timezone = self._option(lambda: _check_zone(name))
        return self

    def overlap(self, policy: Overlap, /) -> Self:
        """While the last tick's execution is unfinished, ``"skip"`` a tick or ``"allow"`` it."""
        self._schedule.overlap = self._option(lambda: _check_choice("overlap", policy, Overlap))
        return self

    def catch_up(self, policy: CatchUp, /) -> Self:
        """Of the ticks missed while no worker ran, start ``"latest"``, ``"all"`` or ``"none"``."""
        self._schedule.catch_up = self._option(lambda: _check_choice("catch_up", policy, CatchUp))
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


def _check_cron(cron: str, now: float) -> str:
    text = " ".join(check_name(cron, "a cron expression").split())
    text = _NICKNAMES.get(text.lower(), text)
    try:
        if next(schedules.ticks(text, "UTC", now), None) is None:
            raise CronSimError("it never comes due")
    except CronSimError as error:
        raise ValueError(
            f"bad cron expression {cron!r} ({error}); write minute, hour, day of month, month and "
            "day of week, as in '30 2 * * mon-fri'"
        ) from None
    return text


def _check_zone(zone: str | zoneinfo.ZoneInfo) -> str:
    name = check_name(zone.key if isinstance(zone, zoneinfo.ZoneInfo) else zone, "a time zone")
    known = {each.lower(): each for each in zoneinfo.available_timezones()}
    if (found := known.get(name.strip().replace(" ", "_").lower())) is None:
        raise ValueError(f"unknown time zone {name!r}; give an IANA name such as 'Europe/Paris'")
    return found


def _check_choice(option: str, value: object, choices: object) -> Any:
    if value not in get_args(choices):
        raise ValueError(f"{option} must be one of {get_args(choices)}, got {value!r}")
    return value
