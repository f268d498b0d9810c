"""A new execution from the first part of another's history."""

from msgspec.structs import replace

from .._errors import Conflict, NotFound
from .._records import keys
from .._records.execution import Execution, Mending, draft, encode_record
from .._records.items import Signal
from .._records.journal import Called, Entry, Kind, OutcomeKind, Retried, Settled
from .._stores.interface import Transaction
from . import lifecycle, limiters, progress, queries, signals
from .basics import existing, write_entries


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
