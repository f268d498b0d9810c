"""How one bad member of a sweep is kept from stopping the others.

A worker that fails to fire an alarm leaves it in the store, where a worker that can will find it,
and only remembers not to try again for a while. A sweep is a transition, so it can neither log nor
remember: it is given a `Caution`, and gives back its `Problem`s. The worker's `Setbacks` turns
those into log lines and into the next `Caution`.

A healthy sweep spends nothing on this. A member that raises fails the whole sweep once, and the
sweeps that follow are *careful*: each member gets a savepoint. A tick that the store has no room
for fails only at the commit, which doesn't say why, so a careful sweep also fires no schedule but
its *nominee*. If that sweep fails, the nominee is to blame.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from .._errors import DurableError
from .._records import keys
from .._stores.interface import CommitInDoubt, Unavailable
from .cron import UnusableTiming

_FIRST_DELAY = 1.0
_LONGEST_DELAY = 60.0
# Longer than the longest delay, so that a schedule which is blamed is tried again as a nominee.
_CAREFUL_SECONDS = 2 * _LONGEST_DELAY
_REPEAT_LOG_SECONDS = 3600
_LINES_AT_ONCE = 10
_LONGEST_REASON = 500


class Problem(NamedTuple):
    """What was passed over, and why. ``alarm`` is its alarm's key, without `keys.ALARM`."""

    subject: str
    reason: str
    alarm: bytes | None = None

    def __str__(self) -> str:
        return f"{self.subject} is held up: {self.reason}"


def reason_for(error: Exception) -> str:
    """An exception in a few words."""
    text = str(error) if isinstance(error, DurableError | UnusableTiming) else repr(error)
    return text[:_LONGEST_REASON].encode(errors="replace").decode()


def split_alarm(alarm: bytes) -> tuple[bytes, bytes]:
    """The kind and name in an alarm's key, which follow its time."""
    return alarm[8:9], alarm[9:]


def alarm_problem(alarm: bytes, error: Exception) -> Problem:
    """The problem of an alarm that couldn't be fired."""
    kind, name = split_alarm(alarm)
    if kind == keys.RATE:
        subject = f"the throttle whose name has the digest {name.hex()}"
    else:
        noun = {keys.SCHEDULE: "schedule", keys.HELD: "the input held for"}.get(kind, "execution")
        subject = f"{noun} {name.decode(errors='replace')!r}"
    return Problem(subject, reason_for(error), alarm)


@attrs.frozen(kw_only=True)
class Caution:
    """What earlier sweeps have taught a worker."""

    # Alarms that it failed to fire, and when to try each again.
    set_aside: Mapping[bytes, float] = attrs.Factory(dict)
    careful_until: float = -math.inf
    nominee: bytes | None = None
    # The last nominee's problem, for this sweep to store, as the sweep that failed could not.
    blamed: Problem | None = None


class Setbacks:
    """One worker's memory of what its sweeps couldn't do."""

    def __init__(self) -> None:
        # It is replaced and never changed, since the writer's thread may be reading it.
        self.caution = Caution()
        self._delays: dict[bytes, float] = {}
        self._logged_at: dict[tuple[str, str], float] = {}

    def swept(self, problems: Sequence[Problem], nominee: bytes | None, now: float) -> list[str]:
        """Take in a sweep that was committed, and give the errors to log."""
        old = self.caution
        if problems or nominee or old.nominee or old.blamed or old.set_aside:
            set_aside = self._set_aside(problems, now)
            self.caution = attrs.evolve(old, set_aside=set_aside, nominee=nominee, blamed=None)
        return self._lines(problems, now) if problems else []

    def failed(self, error: Exception, now: float) -> list[str] | None:
        """Take in a sweep that failed.

        If one schedule is to blame, give the errors to log, and the next sweep may go at once.
        """
        nominee, blamed = self.caution.nominee, None
        if nominee is not None and not isinstance(error, Unavailable | CommitInDoubt):
            blamed = alarm_problem(nominee, error)
        problems = [] if blamed is None else [blamed]
        self.caution = Caution(
            set_aside=self._set_aside(problems, now),
            careful_until=now + _CAREFUL_SECONDS,
            blamed=blamed,
        )
        return self._lines(problems, now) if problems else None

    def _set_aside(self, problems: Sequence[Problem], now: float) -> dict[bytes, float]:
        # One that is long overdue and hasn't failed again has been fired, or is gone.
        until = {a: at for a, at in self.caution.set_aside.items() if at + _LONGEST_DELAY > now}
        self._delays = {alarm: self._delays[alarm] for alarm in until}
        for _, _, alarm in problems:
            if alarm is not None:
                delay = min(2 * self._delays.get(alarm, _FIRST_DELAY / 2), _LONGEST_DELAY)
                self._delays[alarm], until[alarm] = delay, now + delay
        return until

    def _lines(self, problems: Sequence[Problem], now: float) -> list[str]:
        """Name each problem once an hour. Those that don't fit now get their turn at a retry."""
        logged = {k: at for k, at in self._logged_at.items() if at + _REPEAT_LOG_SECONDS > now}
        news = list({p[:2]: p for p in problems if p[:2] not in logged}.values())
        named, rest = news[:_LINES_AT_ONCE], news[_LINES_AT_ONCE:]
        self._logged_at = logged | {problem[:2]: now for problem in named}
        return [*map(str, named), *([f"{len(rest)} more are held up"] if rest else [])]
