"""An owner's write: journal entries, the commands that go with them, and perhaps an exit."""

from collections.abc import Sequence
from typing import Any, assert_never

from msgspec.structs import replace

from .._errors import Conflict, DurableError, LimitExceeded, NotFound
from .._records import keys, requests
from .._records.execution import FINAL, Calls, Crashes, Execution, Parent, Status
from .._records.items import Cleanup, Signal
from .._records.journal import OutcomeKind
from .._stores.damage import is_stand_in
from .._stores.interface import Transaction
from .._values import Codec
from . import asks, lifecycle, limiters, progress, rerun, signals, workers
from .basics import (
    add_cleanup,
    add_tags,
    find_cleanup,
    is_paused,
    remove_cleanup,
    set_alarm,
    set_status,
    write_entries,
)

_CODEC = Codec()


class NotOwner(DurableError):
    """The execution has moved on without this writer."""


def append(txn: Transaction, request: requests.Append) -> requests.Ack:
    """Apply an append whole, or refuse it whole."""
    execution = txn.execution(request.id)
    if execution is None and request.create is not None:
        execution = lifecycle.insert(txn, request.create)
    if (
        execution is None
        or execution.status is not Status.RUNNING
        or execution.epoch != request.epoch
        or execution.token != request.token
        or execution.position != request.position
    ):
        raise NotOwner(request.id)
    if request.entries:
        retrying = execution.calls.retrying
        execution.calls = Calls(request.open_calls, request.open_count, retrying)
        write_entries(txn, execution, request.entries)
    self_waits = _apply_commands(txn, execution, request.commands) if request.commands else ()
    if execution.progress.has_saved and request.entries:
        progress.drop_settled(txn, execution, request.entries)
    if execution.crashes.count and (
        request.entries or isinstance(request.exit_reason, requests.Suspend)
    ):
        execution.crashes = Crashes()
        txn.save(execution)
    found = signals.fetch(txn, execution, request.watches) if request.watches else ()
    news = _exit(txn, execution, request, has_signals=bool(found)) if request.exit_reason else {}
    owned = execution.owner is not None
    return requests.Ack(
        txn.now,
        found,
        execution.cancelled_at,
        owned,
        self_waits,
        execution.serial,
        paused=is_paused(execution),
        priority=execution.priority,
        **news,
    )


def _exit(
    txn: Transaction, execution: Execution, request: requests.Append, *, has_signals: bool
) -> dict[str, Any]:
    """Take the exit, and give the fields of the `Ack` that say what came of it."""
    match request.exit_reason:
        case requests.Finish(ending, data):
            returned = ending is OutcomeKind.VALUE
            if returned and (unread := lifecycle.restart_for_unread(txn, execution)) is not None:
                return {"restarted": True, "unread": unread}
            told = lifecycle.finish(txn, execution, ending, data)
            return {"reached_parent": told, "unread": signals.unread_warning(txn, execution)}
        case requests.Suspend(wake_at, cancel_seen):
            if is_paused(execution):
                lifecycle.release(txn, execution, crashed=False)
            elif not has_signals and (cancel_seen or execution.cancelled_at is None):
                txn.put(keys.of(execution.serial, keys.WAITS), b"".join(request.watches))
                set_status(txn, execution, Status.SUSPENDED)
                set_alarm(txn, execution, wake_at)
        case requests.Release(crashed):
            lifecycle.release(txn, execution, crashed=crashed)
        case requests.Block(reason, portable):
            if portable and workers.pass_on(txn, execution):
                return {"passed_on": True}
            lifecycle.block(txn, execution, reason)
        case requests.Continue():
            return {"unread": lifecycle.continue_as_new(txn, execution, request.exit_reason)}
    return {}


def _apply_commands(
    txn: Transaction, execution: Execution, commands: Sequence[requests.Command]
) -> list[tuple[str, list[str]]]:
    """Apply the commands in order, and give `Ack.self_waits`."""
    runs: dict[tuple[str, int], int] = {}
    queued: dict[str, requests.Acquire] = {}
    cancels = 0
    for command in commands:
        match command:
            case requests.Consume(key):
                txn.delete(keys.of(execution.serial, key))
                if not execution.mail.has_read and key.startswith(keys.MAIL):
                    execution.mail = replace(execution.mail, has_read=True)
                    txn.save(execution)
            case requests.Expect():
                signals.expect(txn, execution, command)
            case requests.SetAside():
                signals.put_aside(txn, execution, command)
            case requests.Answer():
                asks.answer(txn, execution, command)
            case requests.SetState(name, data):
                progress.set_state(txn, execution, name, data)
            case requests.CloseMailbox(topic):
                signals.close_mailbox(txn, execution, topic)
            case requests.Publish():
                progress.publish(txn, execution, command, runs)
            case requests.Checkpoint(call_id, data, done):
                progress.save(txn, execution, call_id, data, done=done)
            case requests.StartChild() | requests.Send() | requests.PutQuestion() | requests.Tag():
                if not _already_applied(txn, execution, command.key):
                    _answer(txn, execution, command)
            case requests.Acquire():
                if not _already_applied(txn, execution, command.key):
                    is_full = limiters.acquire(txn, execution, command)
                    if is_full and command.per is None:
                        queued[command.name] = command
            case requests.CancelChild(key):
                _cancel_child(txn, execution, key, cancels)
                cancels += 1
            case requests.Accept(request):
                limiters.accept(txn, execution, request)
            case requests.LeaveLimiter(key):
                limiters.give_up(txn, execution, key)
            case requests.BeginTrial():
                execution.crashes = replace(execution.crashes, on_trial=True)
                txn.save(execution)
            case _:
                assert_never(command)
    return [
        (name, holders)
        for name, request in queued.items()
        if (holders := limiters.holders_that_wait(txn, execution, request))
    ]


def _already_applied(txn: Transaction, execution: Execution, key: bytes) -> bool:
    answer, cleanup = keys.of(execution.serial, key), keys.of(execution.serial, keys.CLEANUP + key)
    return any(txn.get_many([answer, cleanup]))


def _answer(
    txn: Transaction,
    execution: Execution,
    command: requests.StartChild | requests.Send | requests.PutQuestion | requests.Tag,
) -> None:
    answer = Signal(txn.now)
    if isinstance(command, requests.StartChild):
        child = replace(
            command.child,
            tags=execution.tags | command.child.tags,
            context=execution.context,
            paused=is_paused(execution) and command.child.origin.parent is not None,
            origin=replace(command.child.origin, started_by=execution.id),
        )
        taken = txn.execution(child.id)
        if taken is None:
            lifecycle.start(txn, child, command.arguments)
        if child.origin.parent is None:
            answer = Signal(txn.now, data=_CODEC.encode_untyped(child.id))
        elif taken is None:
            add_cleanup(txn, execution, command.key, Cleanup(child=child.id))
            return
        else:
            rerun.await_again(txn, execution, command.key, taken)
            return
    else:
        try:
            if isinstance(command, requests.Tag):
                add_tags(txn, execution, command.tags)
            elif isinstance(command, requests.PutQuestion):
                asker = Parent(execution.id, execution.token, command.key)
                if (known := asks.ask_from_workflow(txn, command.question, asker)) is None:
                    return
                answer = known
            else:
                signals.send(txn, command.id, command.topic, command.data)
        except (NotFound, Conflict, LimitExceeded) as error:
            answer = Signal(
                txn.now, OutcomeKind.ERROR, _CODEC.encode_error(error.with_traceback(None))
            )
    signals.post(txn, execution, command.key, answer)


def _cancel_child(txn: Transaction, execution: Execution, key: bytes, cancelled: int) -> None:
    cleanup = find_cleanup(txn, execution, key)
    if cleanup is None or cleanup.child is None:
        return
    if lifecycle.put_off(txn, lifecycle.Steer.CANCEL, execution, cleanup.child, cancelled):
        return
    child = txn.execution(cleanup.child)
    if child is None or child.status in FINAL or is_stand_in(child):
        if signals.is_late(txn, Parent(execution.id, execution.token, key)):
            return
        # Its record was lost or damaged, and its link to this parent too, so it will never answer.
        remove_cleanup(txn, execution, key)
        signals.post(txn, execution, key, Signal(txn.now, OutcomeKind.CANCELLED, b""))
    else:
        lifecycle.cancel(txn, child.id)
