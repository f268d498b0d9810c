"""Working out which part of a failed journal a retry keeps. Nothing here touches the store.

The journal is cut just before the failure was delivered. What stays is a prefix of a real history,
so it replays as it ran, and ends with the failed calls open. No call may have been made after the
cut, because the code that made it saw the failure, and won't again.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from .._errors import Conflict
from .._records.journal import (
    Called,
    Completed,
    Entry,
    Failure,
    Finished,
    Interrupted,
    Kind,
    OutcomeKind,
    Retried,
    Settled,
)
from .._values import ErrorRecord, parse_error

# An error's class and message, by which a failed call is recognized in the execution's own error.
_Mark = tuple[str, str]
_TIMED_OUT = ("TooSlowError", "")
_CANCELLED = ("ExecutionCancelled", "")

_ENCLOSING = (Kind.WORKFLOW, Kind.DEADLINE, Kind.SERVE, Kind.HANDLER)


class Rewound(NamedTuple):
    """A journal, split for a retry."""

    kept: list[Entry]
    # Each call that is open in what is kept, by its new position, with the outcome that it had.
    reopened: dict[int, tuple[Called, Settled | None]]
    failure: Failure
    # `Mending.trusted`, as a position in what is kept.
    trusted: int


def rewind(id: str, journal: Sequence[Entry], now: float, trusted: int = 0) -> Rewound:
    """Split the journal of a finished execution, or raise `Conflict` if it is too late."""
    last_call = max((at for at, it in enumerate(journal) if isinstance(it, Called)), default=0)
    _refuse_if_it_went_on(id, journal, last_call)
    cut = _cut(journal, last_call)
    outcomes = {it.called: it for it in journal if isinstance(it, Settled)}
    closed = {it.called for it in journal[:cut] if isinstance(it, Settled)}
    paused = now - journal[cut].at
    kept: list[Entry] = []
    taken_out: list[Entry] = []
    reopened: dict[int, tuple[Called, Settled | None]] = {}
    moved: dict[int, int] = {}
    for position, stored in enumerate(journal[:cut]):
        entry = stored
        if isinstance(entry, Called):
            moved[position] = len(kept)
            if entry.base is not None:
                entry = replace(entry, base=moved[entry.base])
            if position not in closed:
                entry = _with_fresh_timers(entry, outcomes.get(position), now, paused)
                reopened[len(kept)] = entry, outcomes.get(position)
        elif isinstance(entry, Retried) and entry.called not in closed:
            # The step gets all its attempts again. A failed attempt wakes no branch, so replay
            # doesn't miss the entry.
            taken_out.append(entry)
            continue
        elif isinstance(entry, Settled | Retried):
            entry = replace(entry, called=moved[entry.called])
        kept.append(entry)
    kept += [entry for entry in journal[cut:] if isinstance(entry, Completed)]
    taken_out += [
        entry
        for entry in journal[cut:]
        if isinstance(entry, Retried | Finished) or _is_failure(entry)
    ]
    ids = {entry.id for entry in taken_out if isinstance(entry, Settled | Retried)}
    calls = [replace(it, arguments=b"{}", base=None) for it, _ in reopened.values() if it.id in ids]
    trusted = max((new + 1 for old, new in moved.items() if old < trusted), default=0)
    return Rewound(kept, reopened, Failure(now, calls, taken_out), trusted)


def _is_failure(entry: Entry) -> bool:
    return isinstance(entry, Settled | Interrupted) and entry.ending is not OutcomeKind.VALUE


def _call_of(journal: Sequence[Entry], outcome: Settled) -> Called:
    call = journal[outcome.called]
    assert isinstance(call, Called)
    return call


def _cut(journal: Sequence[Entry], last_call: int) -> int:
    """The position of the first entry to drop."""
    cut = last_call + 1
    for position in range(cut, len(journal)):
        entry = journal[position]
        if _is_failure(entry):
            break
        # The code itself records that it has left a block or a sub-workflow. It may have left by
        # raising, and once it is fixed it won't, so such entries are kept only before a delivery.
        if isinstance(entry, Settled) and _call_of(journal, entry).kind not in _ENCLOSING:
            cut = position + 1
    return cut


def _with_fresh_timers(call: Called, outcome: Settled | None, now: float, paused: float) -> Called:
    """A timeout starts over. A sleep that hadn't ended has as long left as it had at the cut."""
    ended = outcome is not None and outcome.ending is OutcomeKind.VALUE
    if call.wake_at is not None and call.name != "sleep_until" and not ended:
        call = replace(call, wake_at=call.wake_at + paused)
    if call.deadline is not None:
        call = replace(call, at=now, deadline=now + (call.deadline - call.at))
    return call


def _refuse_if_it_went_on(id: str, journal: Sequence[Entry], last_call: int) -> None:
    """Raise `Conflict` if the execution ended by a failure that came before its last call.

    Earlier failures that the code dealt with don't count, so the execution's error is traced to
    the calls that raised it.
    """
    finished = journal[-1]
    assert isinstance(finished, Finished)
    earlier: dict[_Mark, Called] = {}
    later: Counter[_Mark] = Counter()
    for position, entry in enumerate(journal):
        if isinstance(entry, Interrupted) and position < last_call:
            was = "was cancelled" if entry.ending is OutcomeKind.CANCELLED else "ran out of time"
            after = next(it for it in journal[position:] if isinstance(it, Called))
            raise _too_late(id, f"it {was}", after)
        if isinstance(entry, Settled) and _is_failure(entry):
            call = _call_of(journal, entry)
            if position < last_call:
                earlier |= dict.fromkeys(_marks(call, entry), call)
            else:
                later.update(_marks(call, entry))
    if finished.ending is not OutcomeKind.ERROR or not earlier:
        return
    errors = [parse_error(finished.data)]
    while errors:
        error = errors.pop()
        mark = _mark(error)
        if error.exceptions:
            errors += error.exceptions
        elif later[mark]:
            later[mark] -= 1
        elif mark in earlier:
            call = earlier[mark]
            raise _too_late(id, f"call {call.id}, {call.kind} {call.name!r}, failed", call)
        elif behind := error.cause or error.context:
            errors.append(behind)


def _marks(call: Called, outcome: Settled) -> list[_Mark]:
    """What a failed call raised. A sub-workflow only passes on what was raised inside it.

    The failure of a request or its handler goes to the asker, and never to the workflow.
    """
    if call.kind in (Kind.WORKFLOW, Kind.REQUEST, Kind.HANDLER):
        return []
    if outcome.ending is OutcomeKind.TIMED_OUT:
        return [_TIMED_OUT]
    if outcome.ending is OutcomeKind.CANCELLED:
        return [_CANCELLED] if call.kind is Kind.RPC else []
    marks, errors = [], [parse_error(outcome.data)]
    while errors:
        error = errors.pop()
        errors += error.exceptions
        marks.append(_mark(error))
    return marks


def _mark(error: ErrorRecord) -> _Mark:
    # The messages of these two are made up on delivery, and aren't in the journal.
    bare = error.name, ""
    return bare if bare in (_TIMED_OUT, _CANCELLED) else (error.name, error.message)


def _too_late(id: str, failure: str, fork_before: Called) -> Conflict:
    return Conflict(
        f"execution {id!r} made more calls after {failure}, which may have undone its work, so it "
        f"can't be retried in place; fork it before call {fork_before.id} or an earlier one"
    )
