"""A cron schedule's record, and the keys that belong to it."""

from typing import Literal

import msgspec

from . import keys
from .execution import Route

Overlap = Literal["skip", "allow"]
CatchUp = Literal["latest", "all", "none"]

_BACKFILL = b"B"
_PROBLEM = b"P"


class Schedule(msgspec.Struct, array_like=True, kw_only=True, gc=False):
    """A cron schedule. Times are Unix seconds on the store's clock."""

    name: str
    cron: str
    timezone: str
    overlap: Overlap
    catch_up: CatchUp
    function: str
    version: int
    arguments: bytes
    by_name: bool
    target: str
    priority: int
    # The earliest tick that has been neither started nor dropped.
    next_at: float | None = None
    alarm_at: float | None = None
    # The execution that must finish before the next may start, under "skip".
    last_id: str | None = None
    # Ticks up to this time were missed, so they don't count as overlapping.
    missed_until: float = 0
    paused_at: float | None = None
    # The start and end of past pauses, kept while ticks from before them are still owed.
    pauses: tuple[tuple[float, float], ...] = ()
    # Whether a backfill started ``last_id``. Ticks that come during it are missed, not skipped.
    last_is_backfill: bool = False
    # Ticks that its overlap or catch-up policy has dropped: all, those since one last started, and
    # when the latest was.
    dropped: int = 0
    dropped_in_a_row: int = 0
    dropped_at: float | None = None

    @property
    def route(self) -> Route:
        """What an engine must serve to run its ticks."""
        return Route(self.target, self.function, self.version)


def record_key(name: str) -> bytes:
    """The key of a schedule's record, which is also the name of its lock and of its alarm."""
    return keys.SCHEDULE + name.encode()


def backfill_prefix(name: str) -> bytes:
    """Under this, by serial, are the ids of the backfilled executions that take turns."""
    return _BACKFILL + keys.digest(name)


def problem_key(name: str) -> bytes:
    """The key of why a worker failed to fire a schedule, whose record may be past writing."""
    return _PROBLEM + name.encode()


decode_schedule = msgspec.msgpack.Decoder(Schedule).decode
