"""Running a rejected execution again, in place, from the calls that failed.

The execution keeps its token, and so its idempotency keys and the ids of its children.
"""

from msgspec.structs import replace

from .._errors import Conflict
from .._records import keys
from .._records.execution import (
    FINAL,
    OPEN_CALLS_LISTED,
    Crashes,
    Execution,
    Mending,
    Status,
    encode_record,
)
from .._records.items import Cleanup, Signal
from .._records.journal import Finished, Kind, OutcomeKind, Settled
from .._stores.damage import is_stand_in
from .._stores.interface import Transaction, topic_of
from . import lifecycle, limiters, progress, queries, signals
from .basics import UNREADABLE, existing, write_entries
from .rewind import Rewound, rewind

# Calls that succeeded after the cut must not happen twice. Those that the store answers get their
# answer again, and the run is handed the results of these. Any other kind is harmless to repeat.
_ANSWERED = (Kind.RPC, Kind.DETACH, Kind.SEND, Kind.ASK, Kind.TAG)
_HANDED_OVER = (Kind.STEP, Kind.RECEIVE, Kind.CLOSE, Kind.PUBLISH)

_FAILED = (Status.REJECTED, Status.CANCELLED)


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


def await_again(txn: Transaction, parent: Execution, key: bytes, child: Execution) -> None:
    """A retried parent has come to a child that it started before. Retry that too if it failed."""
    try:
        if child.status in _FAILED:
            _restart(txn, child, _plan(txn, child))
    except (Conflict, *UNREADABLE):
        pass  # The child has changed since the parent's retry was accepted. Its failure stands.
    _await(txn, parent, key, child)


def _await(txn: Transaction, parent: Execution, key: bytes, child: Execution) -> None:
    if (link := child.origin.parent) and link.id != parent.id and link.token == parent.token:
        # A reuse has relisted the parent.
        moved = replace(link, id=parent.id)
        child.origin = replace(child.origin, parent=moved, started_by=parent.id)
        txn.save(child)
    try:
        finished = queries.outcome(txn, child)
    except UNREADABLE:
        finished = Finished(txn.now, OutcomeKind.CANCELLED)  # Its outcome is lost.
    if finished:
        signals.post(txn, parent, key, Signal(txn.now, finished.ending, finished.data))
    else:
        limiters.add_cleanup(txn, parent, key, Cleanup(child=child.id))


def _plan(txn: Transaction, root: Execution) -> dict[str, Rewound]:
    """Rewind an execution and every failed child below it, by id, without changing anything."""
    plans: dict[str, Rewound] = {}
    to_plan = [root]
    while to_plan:
        execution = to_plan.pop()
        lifecycle.refuse_if_damaged(execution)
        journal = [entry for _, entry in queries.stored_entries(txn, execution)]
        plan = plans[execution.id] = rewind(
            execution.id, journal, txn.now, execution.mending.trusted
        )
        for call, outcome in plan.reopened.values():
            if call.kind is not Kind.RPC or call.child is None or _succeeded(outcome):
                continue
            child = txn.execution(call.child)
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


def _restart(txn: Transaction, root: Execution, plans: dict[str, Rewound]) -> None:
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
                    _reopen(txn, child, plans[child.id])
                    parents.append(child)
                _await(txn, parent, keys.reply(call.id), child)


def _reopen(txn: Transaction, execution: Execution, plan: Rewound) -> None:
    serial = execution.serial
    txn.delete(keys.finished(execution.updated_at, serial))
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
