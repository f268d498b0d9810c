"""Firing the alarms that are due: those of executions, held input, throttles and schedules."""

import math

from .._records import keys
from .._stores.interface import Transaction
from . import held, lifecycle, limiters, schedules
from .savepoint import Items, savepoint
from .setbacks import Caution, Problem, alarm_problem, split_alarm

_ALARMS_PER_SWEEP = 500
# When to look again if another worker is firing them, in case that worker dies.
_LOCKED_OUT_SECONDS = 0.25


def lookahead(caution: Caution) -> int:
    """How many of the earliest alarms are sure to include one that isn't set aside."""
    return len(caution.set_aside) + 1


def fire(txn: Transaction, caution: Caution, problems: list[Problem]) -> tuple[float, bytes | None]:
    """Fire some of the alarms that are due, and add to ``problems`` those that fail.

    Say when to look again, and which schedule's alarm, if any, is to be the next nominee.
    """
    if not txn.try_lock(keys.ALARM):
        return txn.now + _LOCKED_OUT_SECONDS, None
    nominee = None
    careful = txn.now < caution.careful_until
    for alarm, _ in txn.salvage(keys.ALARM, limit=len(caution.set_aside) + _ALARMS_PER_SWEEP):
        if _due_at(caution, alarm) > txn.now:
            continue
        is_schedule = split_alarm(alarm)[0] == keys.SCHEDULE
        if careful and is_schedule and alarm != caution.nominee:
            nominee = nominee or alarm
        elif careful or is_schedule or alarm in caution.set_aside:
            try:
                with savepoint(txn) as part:
                    _fire(part, alarm)
            except Exception as error:
                problems.append(problem := alarm_problem(alarm, error))
                note(txn, problem)
        else:
            _fire(txn, alarm)
    # After a problem this is still due, and the next sweep, which has it set aside, looks further.
    return next_due(caution, txn.salvage(keys.ALARM, limit=lookahead(caution))), nominee


def _due_at(caution: Caution, alarm: bytes) -> float:
    return caution.set_aside.get(alarm) or keys.time_at_start_of(alarm)


def next_due(caution: Caution, alarms: Items) -> float:
    """When the next alarm is due for this worker, given the first `lookahead` of them."""
    return min([_due_at(caution, alarm) for alarm, _ in alarms]) if alarms else math.inf


def _fire(txn: Transaction, alarm: bytes) -> None:
    # An alarm whose record is gone, or names another time, would otherwise be due for ever.
    txn.delete(keys.ALARM + alarm)
    kind, name = split_alarm(alarm)
    if kind == keys.EXECUTION:
        lifecycle.on_alarm(txn, name.decode())
    elif kind == keys.HELD:
        held.on_alarm(txn, name.decode())
    elif kind == keys.RATE:
        limiters.on_alarm(txn, kind + name)
    else:
        schedules.on_alarm(txn, name.decode())


def note(txn: Transaction, problem: Problem) -> None:
    """Store a problem for operators to see, if it is a schedule's."""
    kind, name = split_alarm(problem.alarm or b"")
    if kind == keys.SCHEDULE:
        schedules.note_problem(txn, name.decode(errors="replace"), problem.reason)
