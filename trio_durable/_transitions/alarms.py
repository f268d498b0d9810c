"""Firing the alarms that are due: those of executions, throttles and schedules."""

import math

import attrs

from .._records import keys
from .._stores.interface import Transaction
from . import lifecycle, limiters, schedules
from .savepoint import Items, savepoint
from .setbacks import Caution, Problem, alarm_problem, split_alarm

_ALARMS_PER_SWEEP = 500
# When to look again if another worker is firing them, in case that worker dies.
_LOCKED_OUT_SECONDS = 0.25


@attrs.define
class Fired:
    """What came of a look at the alarms."""

    again_at: float
    # Whether any was tried, so that what was read before may be out of date.
    acted: bool = False
    problems: list[Problem] = attrs.Factory(list)
    nominee: bytes | None = None


def lookahead(caution: Caution) -> int:
    """How many of the earliest alarms are sure to include one that isn't set aside."""
    return len(caution.set_aside) + 1


def fire(txn: Transaction, caution: Caution, earliest: Items) -> Fired:
    """Fire some of the alarms that are due. ``earliest`` are the first `lookahead` of all."""
    if caution.blamed is not None:
        _note(txn, caution.blamed)
    fired = Fired(_next_due(caution, earliest))
    if fired.again_at > txn.now:
        return fired
    if not txn.try_lock(keys.ALARM):
        return Fired(txn.now + _LOCKED_OUT_SECONDS)
    careful = txn.now < caution.careful_until
    for alarm, _ in txn.salvage(keys.ALARM, limit=len(caution.set_aside) + _ALARMS_PER_SWEEP):
        if _due_at(caution, alarm) > txn.now:
            continue
        is_schedule = split_alarm(alarm)[0] == keys.SCHEDULE
        if careful and is_schedule and alarm != caution.nominee:
            fired.nominee = fired.nominee or alarm
        elif careful or is_schedule or alarm in caution.set_aside:
            try:
                with savepoint(txn) as part:
                    _fire(part, alarm)
            except Exception as error:
                fired.problems.append(problem := alarm_problem(alarm, error))
                _note(txn, problem)
        else:
            _fire(txn, alarm)
    # After a problem this is still due, and the next sweep, which has it set aside, looks further.
    fired.again_at = _next_due(caution, txn.salvage(keys.ALARM, limit=lookahead(caution)))
    fired.acted = True
    return fired


def _due_at(caution: Caution, alarm: bytes) -> float:
    return caution.set_aside.get(alarm) or keys.time_at_start_of(alarm)


def _next_due(caution: Caution, alarms: Items) -> float:
    return min((_due_at(caution, alarm) for alarm, _ in alarms), default=math.inf)


def _fire(txn: Transaction, alarm: bytes) -> None:
    # An alarm whose record is gone, or names another time, would otherwise be due for ever.
    txn.delete(keys.ALARM + alarm)
    kind, name = split_alarm(alarm)
    if kind == keys.EXECUTION:
        lifecycle.on_alarm(txn, name.decode())
    elif kind == keys.RATE:
        limiters.on_alarm(txn, kind + name)
    else:
        schedules.on_alarm(txn, name.decode())


def _note(txn: Transaction, problem: Problem) -> None:
    kind, name = split_alarm(problem.alarm or b"")
    if kind == keys.SCHEDULE:
        schedules.note_problem(txn, name.decode(errors="replace"), problem.reason)
