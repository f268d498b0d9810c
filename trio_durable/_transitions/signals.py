"""Promises, messages and answers: how news reaches an execution, wherever it is."""

from .._errors import Conflict
from .._records import keys
from .._records.execution import FINAL, Execution, Status, encode_record
from .._records.items import Signal, decode_signal
from .._records.journal import OutcomeKind
from .._stores.interface import WORK, Reader, Transaction
from .._values import describe_error, same_plain
from .basics import enqueue, existing, load, never_ran

_MESSAGES_PER_FETCH = 16


def notify_owner(txn: Transaction, execution: Execution, key: bytes = b"") -> None:
    """Leave word for the worker that runs an execution, which its next sweep picks up."""
    if execution.owner is not None:
        notice = keys.NOTICE + execution.owner.encode() + execution.serial + key
        txn.put(notice, execution.id.encode())
        txn.topics.add(WORK)


def post(
    txn: Transaction, execution: Execution, key: bytes, signal: Signal, number: bytes = b""
) -> None:
    """Store a signal, and wake the execution if it waits for this one."""
    txn.put(keys.of(execution.serial, key + number), encode_record(signal))
    if execution.status is not Status.SUSPENDED:
        notify_owner(txn, execution, key)
    elif _waits_for(txn, execution, key):
        enqueue(txn, execution)


def _waits_for(txn: Transaction, execution: Execution, key: bytes) -> bool:
    if never_ran(execution) or execution.permits_owed:
        return False
    # Waking it for nothing is harmless, so a damaged list of waits counts as a match.
    waits = load(txn, keys.of(execution.serial, keys.WAITS), bytes)
    return waits is None or key in waits


def fetch(
    reader: Reader, execution: Execution, watches: dict[bytes, bytes]
) -> list[tuple[bytes, bytes, Signal]]:
    """The signals that are under the watched keys."""
    replies = [key for key in watches if key.startswith(keys.REPLY)]
    stored = reader.get_many([keys.of(execution.serial, key) for key in replies])
    found = [
        (key, b"", decode_signal(data)) for key, data in zip(replies, stored, strict=True) if data
    ]
    for key, after in watches.items():
        if key.startswith(keys.MAIL):
            prefix = keys.of(execution.serial, key)
            for number, data in reader.scan(prefix, after=after or None, limit=_MESSAGES_PER_FETCH):
                found.append((key, number, decode_signal(data)))
    return found


def settle_promise(txn: Transaction, id: str, name: str, ending: OutcomeKind, data: bytes) -> None:
    """Resolve or reject a promise, once."""
    execution = existing(txn, id)
    key = keys.promise(name)
    if stored := txn.get(keys.of(execution.serial, key)):
        if not _same_outcome(decode_signal(stored), ending, data):
            raise Conflict(
                f"promise {name!r} of execution {id!r} is already settled differently, and a "
                "promise settles once; use a mailbox for values that come more than once"
            )
        return
    _refuse_if_finished(execution)
    post(txn, execution, key, Signal(txn.now, ending, data))


def send(txn: Transaction, id: str, topic: str, data: bytes, key: str | None = None) -> None:
    """Add a message to a mailbox, unless one was sent under the same key."""
    execution = existing(txn, id)
    mailbox = keys.mailbox(topic)
    if key is None:
        _refuse_if_finished(execution)
    else:
        seen = keys.of(execution.serial, keys.SEND_KEY + keys.digest(key, mailbox))
        if txn.get(seen) is not None:
            return
        _refuse_if_finished(execution)
        txn.put(seen, b"")
    execution.messages += 1
    txn.save(execution)
    post(txn, execution, mailbox, Signal(txn.now, data=data), keys.number(execution.messages))


def _same_outcome(stored: Signal, ending: OutcomeKind, data: bytes) -> bool:
    if stored.ending is not ending:
        return False
    if ending is OutcomeKind.VALUE:
        return same_plain(stored.data, data)
    # Tracebacks differ from one repeat to the next.
    old, new = describe_error(stored.data), describe_error(data)
    return (old.type, old.message) == (new.type, new.message)


def _refuse_if_finished(execution: Execution) -> None:
    if execution.status in FINAL:
        raise Conflict(
            f"execution {execution.id!r} is already {execution.status} and takes no more input; "
            "start or fork a new one"
        )
