"""Running a history again: in place, as a retry, or under a new id, as a fork.

A retried execution keeps its token, and so its idempotency keys and the ids of its children.
Its journal is cut just before the failure was delivered. What stays is a prefix of a real history,
so it replays as it ran, and ends with the failed calls open. No call may have been made after the
cut, because the code that made it saw the failure, and won't again.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from .._errors import Conflict, NotFound
from .._records import keys
from .._records.execution import (
    FINAL,
    OPEN_CALLS_LISTED,
    Crashes,
    Execution,
    Mending,
    Status,
    draft,
    encode_record,
)
from .._records.items import Cleanup, Signal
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
from .._stores.damage import is_stand_in, passed_over
from .._stores.interface import Reader, Transaction, topic_of
from .._values import ErrorRecord, parse_error
from . import lifecycle, limiters, progress, queries, signals
from .basics import add_cleanup, existing, is_paused, unlist_ending, write_entries

# Calls that succeeded after the cut must not happen twice. Those that the store answers get their
# answer again, and the run is handed the results of these. Any other kind is harmless to repeat.
_ANSWERED = (Kind.RPC, Kind.DETACH, Kind.SEND, Kind.ASK, Kind.TAG)
_HANDED_OVER = (Kind.STEP, Kind.RECEIVE, Kind.CLOSE, Kind.PUBLISH)

_FAILED = (Status.REJECTED, Status.CANCELLED)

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


def retry(txn: Transaction, id: str) -> bool:
    """Retry an execution and its failed children. False if a retry is under way already."""
    execution = existing(txn, id)
    if execution.mending.retries and execution.status not in {*FINAL, Status.BLOCKED}:
        return False
    if execution.status is not Status.REJECTED:
        remedy = "fork it to run it again" if execution.status in FINAL else "it hasn't ended"
        if execution.status is Status.BLOCKED:
            remedy = "resume it"
        raise Conflict(
            f"execution {id!r} is {execution.status}, and only a rejected one can be retried; "
            + remedy
        )
    _restart(txn, execution, _plan(txn, execution))
    return True


def refusal(reader: Reader, execution: Execution) -> str | None:
    """Why a rejected execution can't be retried, if it can't."""
    try:
        _plan(reader, execution)
    except Conflict as error:
        return str(error)
    return None


def await_again(txn: Transaction, parent: Execution, key: bytes, child: Execution) -> None:
    """A retried parent has come to a child that it started before. Retry that too if it failed."""
    # If the child has changed since the parent's retry was accepted, its failure stands.
    with suppress(Conflict), passed_over(keys.of(child.serial, keys.JOURNAL)):
        if child.status in _FAILED:
            _restart(txn, child, _plan(txn, child), paused=is_paused(parent))
    _await(txn, parent, key, child)


def _await(txn: Transaction, parent: Execution, key: bytes, child: Execution) -> None:
    if (link := child.origin.parent) and link.id != parent.id and link.token == parent.token:
        # A reuse has relisted the parent.
        moved = replace(link, id=parent.id)
        child.origin = replace(child.origin, parent=moved, started_by=parent.id)
        txn.save(child)
    if link:  # An outcome from before the retry may still be on its way.
        txn.delete(signals.late_key(link))
    finished: Finished | None = Finished(txn.now, OutcomeKind.CANCELLED)  # If its outcome is lost.
    with passed_over(keys.of(child.serial, keys.JOURNAL)):
        finished = queries.outcome(txn, child)
    if finished:
        signals.post(txn, parent, key, Signal(txn.now, finished.ending, finished.data))
    else:
        add_cleanup(txn, parent, key, Cleanup(child=child.id))


def _plan(reader: Reader, root: Execution) -> dict[str, Rewound]:
    """Rewind an execution and every failed child below it, by id, without changing anything."""
    plans: dict[str, Rewound] = {}
    to_plan = [root]
    while to_plan:
        execution = to_plan.pop()
        lifecycle.refuse_if_damaged(execution)
        journal = [entry for _, entry in queries.stored_entries(reader, execution)]
        plan = plans[execution.id] = _rewind(
            execution.id, journal, reader.now, execution.mending.trusted
        )
        for call, outcome in plan.reopened.values():
            if call.kind is not Kind.RPC or call.child is None or _succeeded(outcome):
                continue
            child = reader.execution(call.child)
            if child is None and outcome is not None:
                raise Conflict(
                    f"child {call.child!r} of execution {execution.id!r} has been purged, so its "
                    f"finished steps would run again; to allow that, fork before call {call.id}"
                )
            if child is None:
                continue
            if child.status in _FAILED or is_stand_in(child):
                to_plan.append(child)
            elif child.status not in FINAL and child.cancelled_at is not None:
                raise Conflict(
                    f"child {child.id!r} of execution {execution.id!r} is still being cancelled; "
                    "retry once it has ended"
                )
    return plans


def _succeeded(outcome: Settled | None) -> bool:
    return outcome is not None and outcome.ending is OutcomeKind.VALUE


def _restart(
    txn: Transaction, root: Execution, plans: dict[str, Rewound], *, paused: bool = False
) -> None:
    root.paused = paused
    _reopen(txn, root, plans[root.id])
    parents = [root]
    while parents:
        parent = parents.pop()
        if parent.holds.permits_owed:
            # Its children must not run outside the limit. It retries them itself, by
            # `await_again`, once it has its permits.
            continue
        for call, outcome in plans[parent.id].reopened.values():
            if call.kind is not Kind.RPC or call.child is None or _succeeded(outcome):
                continue
            if child := txn.execution(call.child):
                if child.id in plans:
                    child.paused = paused
                    _reopen(txn, child, plans[child.id])
                    parents.append(child)
                _await(txn, parent, keys.reply(call.id), child)


def _reopen(txn: Transaction, execution: Execution, plan: Rewound) -> None:
    serial = execution.serial
    unlist_ending(txn, execution)
    execution.mending = Mending(execution.mending.retries + 1, plan.trusted)
    failure = keys.of(serial, keys.FAILURE + keys.number(execution.mending.retries))
    txn.put(failure, encode_record(plan.failure))
    txn.clear(keys.of(serial, keys.JOURNAL))
    execution.position = 0
    write_entries(txn, execution, plan.kept)
    listed = tuple(plan.reopened)[:OPEN_CALLS_LISTED]
    execution.calls = replace(execution.calls, positions=listed, count=len(plan.reopened))
    execution.cancelled_at = None
    execution.crashes = Crashes()
    # The execution's timeout, and its function's, count from here.
    if execution.deadline is not None:
        execution.deadline += txn.now - execution.starts_at
    execution.starts_at = txn.now
    for call, outcome in plan.reopened.values():
        answer = keys.of(serial, keys.reply(call.id))
        if outcome is not None and _succeeded(outcome):
            if call.kind in _ANSWERED:
                txn.put(answer, encode_record(Signal(txn.now, data=outcome.data)))
                continue
            if call.kind in _HANDED_OVER:
                progress.save(txn, execution, call.id, outcome.data, done=True)
        if call.kind in (Kind.LIMIT, Kind.RPC):
            # A terminate leaves answers unread: a permit that has gone back, or a child's failure.
            txn.delete(answer)
    limiters.queue_with_permits(txn, execution, plan.kept)
    txn.topics.add(topic_of(execution.id))


# The part of a failed journal that a retry keeps. Nothing from here on touches the store.


def _rewind(id: str, journal: Sequence[Entry], now: float, trusted: int = 0) -> Rewound:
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
    if (error.name, error.message) == ("TimeoutError", ""):
        return _TIMED_OUT  # It is how asyncio code sees one.
    # The messages of these two are made up on delivery, and aren't in the journal.
    bare = error.name, ""
    return bare if bare in (_TIMED_OUT, _CANCELLED) else (error.name, error.message)


def _too_late(id: str, failure: str, fork_before: Called) -> Conflict:
    return Conflict(
        f"execution {id!r} made more calls after {failure}, which may have undone its work, so it "
        f"can't be retried in place; fork it before call {fork_before.id} or an earlier one"
    )


# Forks.


def fork(txn: Transaction, id: str, new_id: str, before: str, token: bytes) -> None:
    """Copy the journal up to a call. Calls that were open there are made anew."""
    source = existing(txn, id)
    lifecycle.refuse_if_damaged(source)
    history, cut_at = _history_before(txn, source, before)
    origin = f"{source.serial.hex()} {source.generation} {before}"
    if taken := txn.execution(new_id):
        if taken.origin.fork_point == origin:
            return
        raise Conflict(f"execution {new_id!r} already exists; give the fork an unused id")
    execution = draft(new_id, source.route, token=token, priority=source.priority, now=txn.now)
    # Every timer that was running at the cut has as long left as it had then.
    shift = txn.now - cut_at
    execution.starts_at = source.starts_at + shift
    execution.deadline = None if source.deadline is None else source.deadline + shift
    execution.tags, execution.context = source.tags, source.context
    execution.origin = replace(
        execution.origin,
        scheduled_at=source.origin.scheduled_at,
        forked_from=source.id,
        fork_point=origin,
    )
    execution.mending = Mending(trusted=min(source.mending.trusted, len(history)))
    execution = lifecycle.insert(txn, execution)
    settled = {entry.called: entry for entry in history if isinstance(entry, Settled)}
    for position, call in enumerate(history):
        if isinstance(call, Retried) and call.called not in settled:
            history[position] = replace(call, retry_at=call.retry_at + shift)
        if not isinstance(call, Called):
            continue
        if (outcome := settled.get(position)) is None:
            history[position] = _reopened(call, shift, token)
        elif call.kind is Kind.PROMISE and outcome.ending in (OutcomeKind.VALUE, OutcomeKind.ERROR):
            signal = Signal(outcome.at, outcome.ending, outcome.data)
            txn.put(keys.of(execution.serial, keys.promise(call.name)), encode_record(signal))
    write_entries(txn, execution, history)
    progress.inherit_state(txn, source, execution)
    _redo_own_changes(txn, execution, history)
    limiters.queue_with_permits(txn, execution, history)


def _redo_own_changes(txn: Transaction, execution: Execution, history: list[Entry]) -> None:
    """Set the state and close the mailboxes as the copied calls did, since replay won't."""
    latest: dict[str, int] = {}
    for entry in history:
        if isinstance(entry, Settled) and entry.ending is OutcomeKind.VALUE:
            call = history[entry.called]
            if isinstance(call, Called) and call.kind is Kind.STATE:
                latest[call.name] = entry.called
            elif isinstance(call, Called) and call.kind is Kind.CLOSE:
                signals.close_mailbox(txn, execution, call.name)
    for name, position in latest.items():
        whole = queries.entry_at(txn, execution, position)
        assert isinstance(whole, Called)
        progress.set_state(txn, execution, name, whole.arguments.removeprefix(b'{"value":')[:-1])


def _history_before(txn: Transaction, source: Execution, before: str) -> tuple[list[Entry], float]:
    # Entries keep their positions in the copy, so arguments stored as differences stay valid.
    history: list[Entry] = []
    for _, entry in queries.stored_entries(txn, source):
        if isinstance(entry, Called) and entry.id == before:
            return history, entry.at
        history.append(entry)
    raise NotFound(
        f"execution {source.id!r} made no call with the id {before!r}; take one from its history"
    )


def _reopened(call: Called, shift: float, token: bytes) -> Called:
    if call.child is not None:
        call = replace(call, child=keys.call_key(call.id, token))
    if call.deadline is not None:
        call = replace(call, deadline=call.deadline + shift)
    if call.wake_at is not None and call.name != "sleep_until":
        call = replace(call, wake_at=call.wake_at + shift)
    return call
