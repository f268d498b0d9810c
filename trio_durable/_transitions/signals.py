"""Promises, messages and answers: how news reaches an execution, wherever it is."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from .._errors import Conflict, SerializationError
from .._records import keys
from .._records.execution import FINAL, Execution, Parent, Status, encode_record
from .._records.items import (
    Expected,
    LateReply,
    Signal,
    UnfitInput,
    decode_expected,
    decode_late_reply,
    decode_signal,
    decode_unfit_input,
)
from .._records.journal import Called, Kind, OutcomeKind, Settled
from .._records.requests import Expect, SetAside
from .._stores.damage import decoded, exists, is_stand_in, load, pages
from .._stores.interface import WORK, Busy, Reader, Transaction
from .._values import Expectation, describe_error, digest_of, same_digest, same_plain, spellings
from . import queries
from .basics import (
    enqueue,
    existing,
    groups_under,
    has_cleanup,
    linked,
    move_alarm,
    never_ran,
    remove_cleanup,
)

_MESSAGES_PER_FETCH = 16
_LATE_AT_ONCE = 200
_DELIVERED = (OutcomeKind.VALUE, OutcomeKind.ERROR)

# Whether a stored value and a new one mean the same.
Same = Callable[[bytes, bytes], bool]
# A wait key, a number if the key is a queue's, and a signal.
Found = tuple[bytes, bytes, Signal]

MOST_PER_TOPIC = 1000
# Past these, each further topic shows only its oldest message, and then no more topics are shown.
_MOST_BYTES = 4 << 20
_MOST_TOPICS = 1000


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
    if never_ran(execution) or execution.holds.permits_owed:
        return False
    # Waking it for nothing is harmless, so a damaged list of waits counts as a match.
    waits = load(txn, keys.of(execution.serial, keys.WAITS), bytes)
    return waits is None or key in waits


def reply(txn: Transaction, link: Parent, signal: Signal, *, of_child: bool = False) -> bool:
    """Give a workflow an answer, or its child's outcome. Say whether it is there to take that.

    What comes for a locked one waits in a list, which has one alarm and a lock of its own.
    """
    late = LateReply(link, signal, of_child)
    try:
        return _deliver(txn, late)
    except Busy:
        txn.lock(name := keys.LATE + keys.digest(link.id))
        txn.put(late_key(link), encode_record(late))
        move_alarm(txn, name, None, 0)
        return True


def _deliver(txn: Transaction, late: LateReply) -> bool:
    execution, key = linked(txn, late.link), late.link.key
    # A child that was retried alone ends again after its parent has stopped waiting for it.
    if execution is None or (late.of_child and not has_cleanup(txn, execution, key)):
        return False
    if late.of_child:
        remove_cleanup(txn, execution, key)
    post(txn, execution, key, late.signal)
    return True


def deliver_late(txn: Transaction, name: bytes) -> None:
    """Deliver some of what came for an execution while it was locked."""
    txn.lock(name)
    for key, late in islice(pages(txn, name, decode_late_reply), _LATE_AT_ONCE):
        if late:
            _deliver(txn, late)
        txn.delete(name + key)
    if txn.salvage(name, limit=1):
        move_alarm(txn, name, None, 0)


def late_key(link: Parent) -> bytes:
    """The key under which a reply waits for a locked workflow."""
    return keys.LATE + keys.digest(link.id) + keys.digest(link.key.hex(), link.token)


def is_late(reader: Reader, link: Parent) -> bool:
    """Whether a reply has been given, and has yet to arrive."""
    return exists(reader, late_key(link))


def fetch(txn: Transaction, execution: Execution, watches: dict[bytes, bytes]) -> list[Found]:
    """The signals that are under the watched keys."""
    replies = [key for key in watches if key.startswith(keys.REPLY)]
    stored = txn.get_many([keys.of(execution.serial, key) for key in replies])
    found = [
        (key, b"", decode_signal(data)) for key, data in zip(replies, stored, strict=True) if data
    ]
    for key, after in watches.items():
        if key.startswith(keys.MAIL):
            prefix = keys.of(execution.serial, key)
            for number, data in txn.scan(prefix, after=after or None, limit=_MESSAGES_PER_FETCH):
                found.append((key, number, decode_signal(data)))
        elif key.startswith(keys.CLOSED):
            found.append((key, b"", _whole_mailbox(txn, execution, key)))
    if execution.asks.unanswered:
        found += _requests(txn, execution, [key for key in watches if key.startswith(keys.REQUEST)])
    return found


def _whole_mailbox(txn: Transaction, execution: Execution, closed: bytes) -> Signal:
    prefix = keys.of(execution.serial, keys.MAIL + closed.removeprefix(keys.CLOSED))
    messages = [(number, each.data) for number, each in pages(txn, prefix, decode_signal) if each]
    return Signal(txn.now, data=encode_record(messages))


def _requests(txn: Transaction, execution: Execution, queues: list[bytes]) -> list[Found]:
    """The head of each queue, in one round trip. The run passes over those that it has."""
    scans = [(keys.of(execution.serial, key), _MESSAGES_PER_FETCH) for key in queues]
    while scans:
        found: list[Found] = []
        heads = txn.salvage_many(scans)
        for key, head in zip(queues, heads, strict=True):
            prefix = keys.of(execution.serial, key)
            for number, signal in decoded(prefix, head, decode_signal):
                if signal is not None:
                    found.append((key, number, signal))
                else:  # It would stand in front of the rest for ever. Its asker is told at the end.
                    txn.delete(prefix + number)
        if len(found) == sum(map(len, heads)):
            return found
    return []


def settle_promise(
    txn: Transaction, id: str, name: str, ending: OutcomeKind, data: bytes, same: Same = same_plain
) -> None:
    """Resolve or reject a promise, once, unless its wait is sure to refuse the value."""
    execution = existing(txn, id)
    key, signal = keys.promise(name), Signal(txn.now, ending, data, name)
    if stored := txn.get(keys.of(execution.serial, key)):
        check_repeat(id, name, decode_signal(stored), signal, same)
        return
    refuse_if_finished(execution)
    if ending is OutcomeKind.VALUE:
        _refuse_if_unfit(txn, execution, name, data)
    post(txn, execution, key, signal)


def expect(txn: Transaction, execution: Execution, command: Expect) -> None:
    """Keep what the owner's code accepts in a wait."""
    assert execution.owner is not None
    record = Expected(execution.owner, command.call_id, command.expects)
    txn.put(keys.of(execution.serial, keys.EXPECTED + command.key), encode_record(record))


def expected_by(reader: Reader, execution: Execution, wait: Called) -> bytes:
    """What a promise or a receive accepts in the code that last ran it, as `Called.expects`."""
    key = keys.promise(wait.name) if wait.kind is Kind.PROMISE else keys.mailbox(wait.name)
    latest = _expected(reader, execution, key)
    return latest.expects if latest and latest.call_id == wait.id else wait.expects


def _expected(reader: Reader, execution: Execution, key: bytes) -> Expected | None:
    return load(reader, keys.of(execution.serial, keys.EXPECTED + key), decode_expected)


def _refuse_if_unfit(txn: Transaction, execution: Execution, name: str, data: bytes) -> None:
    expected = _expected(txn, execution, keys.promise(name))
    if expected is None or not expected.expects:
        return
    try:
        Expectation(expected.expects).check(data, f"promise {name!r}")
    except SerializationError:
        # Once that worker has gone, the code may have another type, so the next run must judge.
        if not txn.dead_workers([expected.worker]):
            raise


def put_aside(txn: Transaction, execution: Execution, command: SetAside) -> None:
    """Keep input that doesn't fit where it can be seen, and let its sender put it right."""
    key = keys.of(execution.serial, command.key)
    if (signal := load(txn, key, decode_signal)) is None:
        return
    txn.delete(key)
    if signal.send_key:
        txn.delete(keys.of(execution.key_space, signal.send_key))
    kind = Kind.RECEIVE if command.key.startswith(keys.MAIL) else Kind.PROMISE
    _keep(txn, execution, UnfitInput(kind, command.name, signal.data, signal.at, command.reason))


def settled_promises(reader: Reader, execution: Execution) -> dict[str, Signal]:
    """The promises of its present history that have been settled from outside, by name."""
    replies = pages(reader, keys.of(execution.serial, keys.REPLY), decode_signal)
    return {each.topic: each for _, each in replies if each and each.topic}


def put_aside_unread_promises(txn: Transaction, execution: Execution) -> str:
    """Its history is ending, and its promises with it. Give what to log of those never read."""
    if not (unread := settled_promises(txn, execution)):
        return ""
    waits: dict[int, str] = {}
    for position, entry in queries.stored_entries(txn, execution):
        if type(entry) is Called and entry.kind is Kind.PROMISE:
            waits[position] = entry.name
        elif type(entry) is Settled and entry.called in waits and entry.ending in _DELIVERED:
            unread.pop(waits[entry.called], None)
    reason = "the execution continued as new without reading it, and promises don't carry over"
    for name, signal in unread.items():
        _keep(txn, execution, UnfitInput(Kind.PROMISE, name, signal.data, signal.at, reason))
    names = ", ".join(map(repr, list(unread)[:10]))
    return names and f"execution {execution.id!r} set aside the value of {names}: {reason}"


def _keep(txn: Transaction, execution: Execution, unfit: UnfitInput) -> None:
    number = keys.number(txn.tickets.take(txn.now))
    txn.put(keys.of(execution.key_space, keys.UNFIT + number), encode_record(unfit))


def set_aside(reader: Reader, execution: Execution, limit: int = 100) -> list[UnfitInput]:
    """The latest inputs that didn't fit, newest first."""
    found = reader.scan(keys.of(execution.key_space, keys.UNFIT), limit=limit, backwards=True)
    return [decode_unfit_input(data) for _, data in found]


def check_repeat(id: str, name: str, stored: Signal, new: Signal, same: Same) -> None:
    """Raise `Conflict` unless a promise is being settled as it was before."""
    if stored.ending is new.ending is OutcomeKind.VALUE:
        if same(stored.data, new.data):
            return
    elif stored.ending is new.ending:
        # Tracebacks differ from one repeat to the next.
        first, second = describe_error(stored.data), describe_error(new.data)
        if (first.type, first.message) == (second.type, second.message):
            return
    raise Conflict(
        f"promise {name!r} of execution {id!r} is already settled differently, and a "
        "promise settles once; use a mailbox for values that come more than once"
    )


def send(txn: Transaction, id: str, topic: str, data: bytes, key: str | None = None) -> None:
    """Add a message to a mailbox, unless it has been sent under the same key."""
    execution = existing(txn, id)
    if not was_sent(txn, execution, topic, data, key):
        refuse_if_closed(txn, execution, topic)
        used = b"" if key is None else keys.send_key(topic, key)
        add_message(txn, execution, Signal(txn.now, data=data, topic=topic, send_key=used))


def add_message(txn: Transaction, execution: Execution, message: Signal) -> None:
    """Store a message that has been accepted."""
    if message.send_key:
        # A key outlasts its message, and may last for ever, so it keeps only a digest.
        txn.put(keys.of(execution.key_space, message.send_key), digest_of(message.data))
    number = execution.mail.messages + 1
    execution.mail = replace(execution.mail, messages=number)
    txn.save(execution)
    post(txn, execution, keys.mailbox(message.topic), message, keys.number(number))


def was_sent(
    reader: Reader, execution: Execution, topic: str, data: bytes, key: str | None
) -> bool:
    """Whether this message has been accepted under this key. `Conflict` if another has."""
    if key is None:
        return False
    first = reader.get(keys.of(execution.key_space, keys.send_key(topic, key)))
    # Earlier formats kept no digest.
    if first and not is_repeat(first, data):
        raise key_is_taken(execution.id, topic, key)
    return first is not None


def is_repeat(digest: bytes, data: bytes) -> bool:
    """Whether a message is the one that had this digest, perhaps before a field was renamed."""
    return any(same_digest(digest, digest_of(each)) for each in spellings(data))


def key_is_taken(id: str, topic: str, key: str) -> Conflict:
    """The error for a send key that is repeated with another value."""
    return Conflict(
        f"execution {id!r} was sent another message on {topic!r} under the key {key!r}, so this "
        "one was not stored; repeat the same value, or use another key"
    )


def refuse_if_closed(reader: Reader, execution: Execution, topic: str) -> None:
    """Raise `Conflict` if a message on this topic could never be read."""
    refuse_if_finished(execution)
    closed = keys.of(execution.serial, keys.closed(topic))
    if execution.mail.has_closed and reader.get(closed) is not None:
        raise Conflict(
            f"execution {execution.id!r} has closed its mailbox {topic!r}, so the message was not "
            "stored; send it to another execution"
        )


def refuse_if_finished(execution: Execution) -> None:
    """Raise `Conflict` if the execution takes no more input."""
    if execution.status in FINAL:
        raise Conflict(
            f"execution {execution.id!r} is already {execution.status} and takes no more input; "
            "start or fork a new one"
        )


# What is left in the mailboxes.


class Unread(NamedTuple):
    """The oldest unread messages of a topic, and whether there are others."""

    values: list[bytes]
    more: bool


def unread(reader: Reader, execution: Execution) -> dict[str, Unread]:
    """The unread messages, by topic, at a cost that doesn't grow with a long backlog."""
    found: dict[str, Unread] = {}
    if not (execution.mail.messages or is_stand_in(execution)):
        return found
    mail, room = keys.of(execution.serial, keys.MAIL), _MOST_BYTES
    for mailbox in islice(groups_under(reader, mail, keys.DIGEST_BYTES), _MOST_TOPICS):
        values: list[bytes] = []
        # It has this name only if its first message is damaged.
        topic, more = f"#{mailbox.removeprefix(mail).hex()}", False
        for _, message in pages(reader, mailbox, decode_signal):
            if message is None or (values and (room <= 0 or len(values) == MOST_PER_TOPIC)):
                more = True
                break
            topic = message.topic
            values.append(message.data)
            room -= len(message.data)
        found[topic] = Unread(values, more)
    return dict(sorted(found.items()))


def unread_warning(reader: Reader, execution: Execution) -> str:
    """What to log of an execution that has just ended, if it has left messages unread."""
    topics = unread(reader, execution)
    if not topics:
        return ""
    counts = [
        f"{'over ' * each.more}{len(each.values):,} on {topic!r}"
        for topic, each in list(topics.items())[:10]
    ]
    return (
        f"execution {execution.id!r} ended with unread messages: {', '.join(counts)}"
        f"{', ...' * (len(topics) > len(counts))}. Its description shows them; to leave none, "
        "use ctx.close_mailbox or start it with .reuse()"
    )


def has_unread(reader: Reader, execution: Execution) -> bool:
    """Whether any message is unread."""
    prefix = keys.of(execution.serial, keys.MAIL)
    return bool(execution.mail.messages and reader.salvage(prefix, limit=1))


def close_mailbox(txn: Transaction, execution: Execution, topic: str) -> None:
    """Refuse every later send on a topic."""
    txn.put(keys.of(execution.serial, keys.closed(topic)), b"")
    execution.mail = replace(execution.mail, has_closed=True)
    txn.save(execution)


def reopen_mailboxes(txn: Transaction, execution: Execution) -> None:
    """Undo every `close_mailbox`. The caller saves the record."""
    if execution.mail.has_closed:
        txn.clear(keys.of(execution.serial, keys.CLOSED))
        execution.mail = replace(execution.mail, has_closed=False)
