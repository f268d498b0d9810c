"""When a cron expression ticks."""

import itertools
from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError


class UnusableTiming(ValueError):
    """This process can't load a zone or an expression, though another one may."""


def ticks(cron: str, timezone: str, after: float) -> Iterator[float]:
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
