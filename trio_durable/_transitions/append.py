"""An owner's write: journal entries, the commands that go with them, and perhaps a exit_reason."""

from typing import assert_never

from .._errors import Conflict, DurableError, NotFound
from .._records import keys, requests
from .._records.execution import Execution, Status, encode_record
from .._records.items import Cleanup, Signal, StreamItem
from .._records.journal import OutcomeKind
from .._stores.interface import Transaction, topic_of
from .._values import Codec
from . import lifecycle, limiters, signals
from .basics import set_alarm, set_status, write_entries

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
        execution.open_calls, execution.open_count = request.open_calls, request.open_count
        write_entries(txn, execution, request.entries)
    for command in request.commands:
        _apply_command(txn, execution, command)
    if execution.crashes and (request.entries or isinstance(request.exit_reason, requests.Suspend)):
        execution.crashes, execution.on_trial = 0, False
        txn.save(execution)
    found = signals.fetch(txn, execution, request.watches) if request.watches else ()
    if request.exit_reason is not None:
        _part(txn, execution, request, has_signals=bool(found))
    return requests.Ack(txn.now, found, execution.cancelled_at, execution.owner is not None)


def _part(
    txn: Transaction, execution: Execution, request: requests.Append, *, has_signals: bool
) -> None:
    match request.exit_reason:
        case requests.Finish(ending, data):
            lifecycle.finish(txn, execution, ending, data)
        case requests.Suspend(wake_at, cancel_seen):
            if not has_signals and (cancel_seen or execution.cancelled_at is None):
                txn.put(keys.of(execution.serial, keys.WAITS), b"".join(request.watches))
                set_status(txn, execution, Status.SUSPENDED)
                set_alarm(txn, execution, wake_at)
        case requests.Release(crashed):
            lifecycle.release(txn, execution, crashed=crashed)
        case requests.Block(reason):
            lifecycle.block(txn, execution, reason)
        case requests.Continue():
            lifecycle.continue_as_new(txn, execution, request.exit_reason)


def _apply_command(txn: Transaction, execution: Execution, command: requests.Command) -> None:
    match command:
        case requests.Consume(key):
            txn.delete(keys.of(execution.serial, key))
        case requests.Publish(data, call_id, attempt):
            execution.published += 1
            key = keys.of(execution.serial, keys.STREAM + keys.number(execution.published))
            txn.put(key, encode_record(StreamItem(txn.now, data, call_id, attempt)))
            txn.save(execution)
            txn.topics.add(topic_of(execution.id))
        case requests.StartChild() | requests.Send() | requests.Acquire():
            if not _already_applied(txn, execution, command.key):
                _begin(txn, execution, command)
        case requests.CancelChild(key):
            if (
                cleanup := limiters.find_cleanup(txn, execution, key)
            ) and cleanup.child is not None:
                lifecycle.cancel(txn, cleanup.child)
        case requests.Accept(request):
            limiters.accept(txn, execution, request)
        case requests.LeaveLimiter(key):
            txn.delete(keys.of(execution.serial, key))
            if cleanup := limiters.find_cleanup(txn, execution, key):
                limiters.remove_cleanup(txn, execution, key)
                limiters.leave(txn, [cleanup])
        case requests.BeginTrial():
            execution.on_trial = True
            txn.save(execution)
        case _:
            assert_never(command)


def _already_applied(txn: Transaction, execution: Execution, key: bytes) -> bool:
    answer, cleanup = keys.of(execution.serial, key), keys.of(execution.serial, keys.CLEANUP + key)
    return any(txn.get_many([answer, cleanup]))


def _begin(
    txn: Transaction,
    execution: Execution,
    command: requests.StartChild | requests.Send | requests.Acquire,
) -> None:
    answer = Signal(txn.now)
    if isinstance(command, requests.Acquire):
        limiters.acquire(txn, execution, command)
        return
    if isinstance(command, requests.StartChild):
        child = command.child
        lifecycle.start(txn, child, command.arguments)
        if child.parent is not None:
            limiters.add_cleanup(txn, execution, command.key, Cleanup(child=child.id))
            return
        answer = Signal(txn.now, data=_CODEC.encode_untyped(child.id))
    else:
        try:
            signals.send(txn, command.id, command.topic, command.data)
        except (NotFound, Conflict) as error:
            answer = Signal(
                txn.now, OutcomeKind.ERROR, _CODEC.encode_error(error.with_traceback(None))
            )
    signals.post(txn, execution, command.key, answer)
