"""How an execution begins, is steered, and ends."""

from collections.abc import Callable
from enum import Enum
from typing import TypeVar

from msgspec.structs import replace

from .._errors import Conflict
from .._records import keys
from .._records.execution import FINAL, Crashes, Execution, Holds, Mending, Status, error_name
from .._records.items import Signal
from .._records.journal import Finished, OutcomeKind, Started
from .._records.requests import Continue
from .._stores.damage import is_stand_in
from .._stores.interface import Transaction, topic_of
from . import activity, asks, held, limiters, progress, queries, signals
from .basics import (
    add_to_lists,
    cleanups_of,
    enqueue,
    existing,
    is_locked,
    is_paused,
    linked,
    list_ending,
    move_alarm,
    never_ran,
    set_alarm,
    set_retrying,
    set_status,
    wake_schedule,
    write_entries,
)

T = TypeVar("T")

# After this many deaths without progress an execution is run alone, and only deaths while it is
# alone count further.
SUSPECT_AFTER = 2
BLOCK_AFTER = 5

# A change steers so many children itself, and leaves the rest to later commits.
CHILDREN_AT_ONCE = 500

_STATUS_OF = {
    OutcomeKind.VALUE: Status.RESOLVED,
    OutcomeKind.ERROR: Status.REJECTED,
    OutcomeKind.TIMED_OUT: Status.REJECTED,
    OutcomeKind.CANCELLED: Status.CANCELLED,
}


class Steer(Enum):
    """What may be left for a later change to do to an execution. Alarms store the values."""

    CANCEL = b"c"
    PAUSE = b"p"
    PRIORITY = b"q"
    UNBLOCK = b"u"


def new_serial(txn: Transaction) -> bytes:
    """A serial that no execution has."""
    return keys.number(txn.tickets.take(txn.now)) + txn.tickets.salt


def insert(txn: Transaction, draft: Execution) -> Execution:
    """Store a copy of a draft, whose id is locked and free, with an empty journal."""
    serial = new_serial(txn)
    execution = replace(draft, serial=serial, ticket=int.from_bytes(serial[:8]))
    txn.save(execution)
    add_to_lists(txn, execution)
    activity.count(txn, started=1, queued=execution.status is Status.QUEUED)
    if execution.origin.started_by is None:  # Nobody knows a child's id before it has started.
        held.hand_over(txn, execution)
    return execution


def start(txn: Transaction, draft: Execution, arguments: bytes) -> Execution:
    """Start an execution, whose id is locked and free."""
    execution = insert(txn, draft)
    # Listings select by the time in the serial, so the time that they show must be the same.
    execution.created_at = txn.now
    write_entries(txn, execution, [Started(txn.now, arguments)])
    if execution.starts_at > max(txn.now, draft.created_at):
        set_status(txn, execution, Status.SUSPENDED)
        set_alarm(txn, execution, execution.starts_at)
    else:
        enqueue(txn, execution, keep_place=True)
    return execution


def on_alarm(txn: Transaction, id: str) -> Execution | None:
    """A timer of an execution that nobody runs is due. Give it if that rejects it unheard."""
    execution = txn.execution(id)
    if execution is None or execution.alarm_at is None or execution.alarm_at > txn.now:
        return None
    if execution.holds.permits_owed:
        limiters.ask_for_owed(txn, execution)
    elif never_ran(execution) and execution.deadline is not None and execution.deadline <= txn.now:
        if not finish(txn, execution, OutcomeKind.TIMED_OUT):
            return replace(execution)
    else:
        enqueue(txn, execution)
    return None


def once(
    txn: Transaction, id: str, action: str, key: str | None, change: Callable[[], T], how: str = ""
) -> T | None:
    """Make a change to an execution, unless this action has been taken on it under this key.

    ``how`` stands for the action's arguments. A repeat with others is a `Conflict`.
    """
    if key is None:
        return change()
    mark = keys.of(existing(txn, id).key_space, keys.ACTION + keys.digest(f"{action} {key}"))
    if (first := txn.get(mark)) is None:
        result = change()
        txn.put(mark, how.encode())
        return result
    if first != how.encode():
        raise Conflict(
            f"the key {key!r} was used to {action} execution {id!r} with other arguments, so "
            "nothing was done; repeat those, or use another key"
        )
    return None


def cancel(txn: Transaction, id: str) -> None:
    """Ask an execution to stop. It is harmless to repeat, or to ask too late."""
    execution = existing(txn, id)
    if execution.status in FINAL or execution.cancelled_at is not None:
        return
    execution.cancelled_at = txn.now
    txn.save(execution)
    if never_ran(execution):
        finish(txn, execution, OutcomeKind.CANCELLED)
    elif execution.status is Status.RUNNING:
        signals.notify_owner(txn, execution)
    elif _may_retry(execution) or (
        execution.status in (Status.SUSPENDED, Status.PAUSED) and not execution.holds.permits_owed
    ):
        enqueue(txn, execution)


def terminate(txn: Transaction, id: str) -> None:
    """End an execution as cancelled, without its code."""
    execution = existing(txn, id)
    if execution.status not in FINAL:
        signals.notify_owner(txn, execution)
        execution.epoch += 1
        execution.cancelled_at = None  # Which tells it from one that was cancelled.
        finish(txn, execution, OutcomeKind.CANCELLED)


def resume(txn: Transaction, id: str, *, trust_history: bool = False) -> bool:
    """End a pause, and queue a blocked execution. Say whether any children are left for later."""
    execution = existing(txn, id)
    if execution.status in FINAL:
        raise Conflict(f"execution {id!r} is already {execution.status}; fork it to run it again")
    refuse_if_damaged(execution)
    if trust_history:
        execution.mending = replace(execution.mending, trusted=execution.position)
        txn.save(execution)
    if execution.status is Status.BLOCKED:
        execution.crashes = replace(execution.crashes, count=0)
        execution.mending = replace(execution.mending, refused_by=())
        enqueue(txn, execution)
    if not execution.paused:
        return False
    _set_paused(txn, execution, paused=False)
    return _pass_down(txn, Steer.PAUSE, execution)


def refuse_if_damaged(execution: Execution) -> None:
    """Raise `Conflict` for the stand-in of a damaged record, which has no code to run."""
    if is_stand_in(execution):
        reason = execution.blocked_reason or "its record was damaged"
        raise Conflict(f"execution {execution.id!r} can't run again: {reason}")


def retry_blocked(txn: Transaction, ids: list[str]) -> None:
    """Queue the executions that are blocked by something that new code may have put right."""
    for id in ids:
        if is_locked(txn, id):
            _steer_later(txn, Steer.UNBLOCK, id)
        elif (execution := txn.execution(id)) and _may_retry(execution):
            enqueue(txn, execution)


def _may_retry(execution: Execution) -> bool:
    return (
        execution.status is Status.BLOCKED
        and execution.crashes.count < BLOCK_AFTER
        and not is_stand_in(execution)
    )


def block(txn: Transaction, execution: Execution, reason: str) -> None:
    """Set an execution aside."""
    set_status(txn, execution, Status.BLOCKED)
    execution.blocked_reason = reason
    txn.save(execution)
    txn.topics.add(topic_of(execution.id))


def release(txn: Transaction, execution: Execution, *, crashed: bool) -> None:
    """Take an execution from its owner, and count it if the owner's process died."""
    if crashed:
        # Checkpoints are compared from death to death, and not as they are written. A step that
        # always starts over, and dies at the same place, changes them without getting further.
        reached = execution.position, progress.checkpoints_digest(txn, execution)
        before = execution.crashes
        if not before.count or reached != (before.position, before.checkpoints):
            execution.crashes = Crashes(1, *reached)
        elif before.count < SUSPECT_AFTER or before.on_trial:
            execution.crashes = Crashes(before.count + 1, *reached)
    execution.crashes = replace(execution.crashes, on_trial=False)
    if execution.crashes.count < BLOCK_AFTER:
        enqueue(txn, execution, keep_place=True)
        if execution.status is Status.PAUSED:
            limiters.leave_queues(txn, execution)
        return
    reason = (
        f"its process died {execution.crashes.count} times without the execution making "
        "progress, the last time while it was tried alone; put right the step in flight, then "
        "resume it"
    )
    block(txn, execution, reason)


def finish(txn: Transaction, execution: Execution, ending: OutcomeKind, data: bytes = b"") -> bool:
    """Record an execution's outcome, and free what it holds. Say whether a parent is told."""
    write_entries(txn, execution, [Finished(txn.now, ending, data)])
    set_status(txn, execution, _STATUS_OF[ending])
    execution.error, execution.paused = error_name(ending, data), False
    # A retry that is cut off may not have recorded the successes that were kept for it, and the
    # next retry must not repeat those.
    cut_off = bool(execution.mending.retries) and ending is OutcomeKind.CANCELLED
    _forget_open_calls(txn, execution, keep_saved=cut_off)
    set_alarm(txn, execution, None)
    list_ending(txn, execution)
    txn.topics.add(topic_of(execution.id))
    _clean_up(txn, execution)
    if execution.asks.unanswered or is_stand_in(execution):
        asks.turn_away(txn, execution)
    if execution.origin.schedule is not None:
        wake_schedule(txn, execution.origin.schedule)
    link = execution.origin.parent
    return bool(link and signals.reply(txn, link, Signal(txn.now, ending, data), of_child=True))


def continue_as_new(txn: Transaction, execution: Execution, request: Continue) -> str:
    """Replace the journal and promises. Messages, requests, keys, state and the stream stay.

    Give what to log, if a promise had a value that was never read.
    """
    unread = signals.put_aside_unread_promises(txn, execution)
    if execution.generation == 0:
        # A repeat of the original start must still be harmless.
        original = queries.first_arguments(txn, execution)
        txn.put(keys.of(execution.serial, keys.FIRST_ARGUMENTS), original)
    _clean_up(txn, execution)
    _forget_open_calls(txn, execution)
    if execution.mending.retries:
        txn.clear(keys.of(execution.serial, keys.FAILURE))
    txn.clear(keys.of(execution.serial, keys.JOURNAL))
    txn.clear(keys.of(execution.serial, keys.REPLY))
    txn.clear(keys.of(execution.serial, keys.EXPECTED))
    execution.generation += 1
    execution.token = request.token
    execution.position = 0
    execution.by_name = False
    execution.mending = Mending(retries=execution.mending.retries)
    write_entries(txn, execution, [Started(txn.now, request.arguments)])
    enqueue(txn, execution)
    return unread


def restart_for_unread(txn: Transaction, execution: Execution) -> str | None:
    """Begin a reusable execution again, in place of its return, if it has left messages unread.

    One that has read none would only return again, so it ends, and this gives None. Otherwise it
    gives what `continue_as_new` does.
    """
    wanted = execution.mail.reusable and execution.mail.has_read and execution.cancelled_at is None
    if not (wanted and signals.has_unread(txn, execution)):
        return None
    execution.mail = replace(execution.mail, has_read=False)
    signals.reopen_mailboxes(txn, execution)
    if execution.deadline is not None:
        execution.deadline += txn.now - execution.starts_at
    execution.starts_at = txn.now
    token = keys.digest("restart", execution.token)
    return continue_as_new(txn, execution, Continue(token, queries.first_arguments(txn, execution)))


def _forget_open_calls(txn: Transaction, execution: Execution, keep_saved: bool = False) -> None:
    execution.calls = replace(execution.calls, positions=(), count=0)
    if execution.calls.retrying:
        set_retrying(txn, execution, 0)
    if execution.progress.has_saved and not keep_saved:
        txn.clear(keys.of(execution.serial, keys.SAVED))
        execution.progress = replace(execution.progress, has_saved=False)


def _clean_up(txn: Transaction, execution: Execution) -> None:
    if not execution.holds.cleanups:
        return
    cleanups = cleanups_of(txn, execution)
    txn.clear(keys.of(execution.serial, keys.CLEANUP))
    execution.holds = Holds()
    txn.save(execution)
    limiters.leave(txn, execution, cleanups)
    # This goes one level down: a child that has run cancels its own children when it runs again.
    children = [each.child for _, each in cleanups if each and each.child is not None]
    for number, child in enumerate(children):
        if not put_off(txn, Steer.CANCEL, execution, child, number) and txn.execution(child):
            cancel(txn, child)


# Pauses and priorities.


def pause(txn: Transaction, id: str) -> bool:
    """Have an execution and its children start nothing. Say whether any are left for later."""
    execution = existing(txn, id)
    if execution.status in FINAL:
        return False
    _set_paused(txn, execution, paused=True)
    return _pass_down(txn, Steer.PAUSE, execution)


def _set_paused(txn: Transaction, execution: Execution, *, paused: bool) -> None:
    execution.paused = paused
    txn.save(execution)
    if execution.status is Status.PAUSED and not paused:
        if never_ran(execution) and execution.starts_at > txn.now:
            set_status(txn, execution, Status.SUSPENDED)
            set_alarm(txn, execution, execution.starts_at)
        else:
            enqueue(txn, execution)  # Its run finds what has come, and what has fallen due.
    elif is_paused(execution):
        signals.notify_owner(txn, execution)
        # These wait for their permits or their schedule, and pause when that queues them.
        is_led = execution.holds.permits_owed or (never_ran(execution) and not execution.alarm_at)
        if execution.status is Status.QUEUED or (
            execution.status is Status.SUSPENDED and not is_led
        ):
            enqueue(txn, execution)
            limiters.leave_queues(txn, execution)


def set_priority(txn: Transaction, id: str, priority: int) -> bool:
    """Change the priority of an execution and its children. Say whether any are left for later."""
    execution = existing(txn, id)
    if execution.status in FINAL:
        return False
    _set_priority(txn, execution, priority)
    return _pass_down(txn, Steer.PRIORITY, execution)


def _set_priority(txn: Transaction, execution: Execution, priority: int) -> None:
    if execution.priority != priority:
        execution.priority = priority
        txn.save(execution)
        signals.notify_owner(txn, execution)
    limiters.move_places(txn, execution)


# Children. Those that are locked, or don't fit in one change, each get an alarm, which comes before
# every other.


def _pass_down(txn: Transaction, steer: Steer, root: Execution, steered: int = 0) -> bool:
    parents, left = [root], False
    while parents:
        parent = parents.pop()
        for _, cleanup in cleanups_of(txn, parent):
            if cleanup is None or cleanup.child is None:
                continue
            if put_off(txn, steer, parent, cleanup.child, steered):
                left = True
            elif (child := txn.execution(cleanup.child)) and child.status not in FINAL:
                _follow(txn, steer, parent, child)
                parents.append(child)
            steered += 1
    return left


def _follow(txn: Transaction, steer: Steer, parent: Execution, child: Execution) -> None:
    if steer is Steer.PAUSE:
        _set_paused(txn, child, paused=parent.paused)
    else:
        _set_priority(txn, child, parent.priority)


def put_off(txn: Transaction, steer: Steer, parent: Execution, child: str, steered: int) -> bool:
    """Leave a child to a later change if this one, having ``steered`` so many, can't take it."""
    if later := steered >= CHILDREN_AT_ONCE or is_locked(txn, child):
        _steer_later(txn, steer, child, parent.mending.retries)
    return later


def _steer_later(txn: Transaction, steer: Steer, id: str, retries: int = 0) -> None:
    move_alarm(txn, keys.CHILD + steer.value + keys.number(retries) + id.encode(), None, 0)


def on_child_alarm(txn: Transaction, name: bytes) -> None:
    """Steer a child that was left for later, by what its parent is now."""
    steer, retries, child = Steer(name[:1]), name[1:9], txn.execution(name[9:].decode())
    if child is None or child.status in FINAL:
        return
    if steer is Steer.UNBLOCK:
        retry_blocked(txn, [child.id])
        return
    parent = child.origin.parent and linked(txn, child.origin.parent)
    if steer is Steer.CANCEL:
        # A parent that has been retried since awaits it again.
        if not parent or parent.mending.retries == int.from_bytes(retries):
            cancel(txn, child.id)
    elif parent and parent.status not in FINAL:
        _follow(txn, steer, parent, child)
        _pass_down(txn, steer, child, CHILDREN_AT_ONCE)


def steer_the_rest(txn: Transaction) -> bool:
    """Steer some of the children that were left for later, and say whether there may be more.

    It leaves a locked one to the workers. Only a pause waits for it, to keep its promise.
    """
    prefix = keys.ALARM + keys.time(0) + keys.CHILD
    left = [
        name
        for name, _ in txn.salvage(prefix, limit=CHILDREN_AT_ONCE)
        if name[:1] == Steer.PAUSE.value or not is_locked(txn, name[9:].decode())
    ]
    for name in left:
        txn.delete(prefix + name)
        on_child_alarm(txn, name)
    return bool(left)
