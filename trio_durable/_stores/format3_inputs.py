"""From format 2 to 3: waiters without a turn, messages without a topic, and replaced failures."""

from collections.abc import Iterator

from msgspec import msgpack
from msgspec.structs import replace

from .._records import keys
from .._records.execution import Execution, Status, decode_execution, encode_record
from .._records.items import decode_cleanup, decode_limiter, decode_limiter_waiter, decode_signal
from .._records.journal import Called, Kind, decode_entries
from .damage import load, pages, passed_over
from .format2 import each_execution
from .format3 import regrouped
from .interface import Transaction

# Format 1's place in a limit's queue: a priority and a ticket.
_PLACE_WITHOUT_TURN = 1 + 12
# Where format 2's record of a limiter had the turn that its queue began at.
_FIRST_TURN = 11


def upgrade(txn: Transaction) -> Iterator[None]:
    """Convert them, yielding after each page. `format3.upgrade` then indexes what is relisted."""
    yield from _upgrade_limiters(txn)
    yield from each_execution(txn, _name_topics)
    after = None
    while finished := txn.salvage(keys.FINISHED, after=after, limit=500):
        after = finished[-1][0]
        for key, _ in finished:
            _relist(txn, key[-keys.SERIAL_BYTES :])
        yield


def _upgrade_limiters(txn: Transaction) -> Iterator[None]:
    """Give a turn to each of format 1's waiters, ahead of all who came later."""
    for kind in (keys.LIMIT, keys.RATE):
        after = None
        while first := txn.salvage(kind, after=after, limit=1):
            digest = first[0][0][:16]
            with passed_over(kind + digest):
                _give_turns(txn, kind + digest)
            after = digest + b"\xff"
            yield


def _give_turns(txn: Transaction, name: bytes) -> None:
    fields = msgpack.decode(txn.get(name) or b"", type=list)
    # Format 2 began its turns at a ticket's number, which leaves room below.
    end = (len(fields) > _FIRST_TURN + 1 and fields.pop(_FIRST_TURN)) or txn.tickets.take(txn.now)
    limiter = decode_limiter(msgpack.encode(fields))
    queue = name + keys.QUEUE
    for priority in range(len(limiter.waiting)) if limiter.per is None else ():
        level = bytes([priority])
        waiters = list(pages(txn, queue + level, decode_limiter_waiter))
        old = [each for each in waiters if len(level + each[0]) == _PLACE_WITHOUT_TURN]
        turn = end - 2 * len(old)
        if waiters:
            limiter.served.setdefault(priority, turn - 1)
        for ticket, waiter in old:
            txn.delete(queue + level + ticket)
            if waiter is not None and (execution := txn.execution(waiter.id)):
                place = level + keys.number(turn) + ticket
                txn.put(queue + place, encode_record(waiter))
                key = keys.of(execution.serial, keys.CLEANUP + waiter.key)
                if cleanup := load(txn, key, decode_cleanup):
                    txn.put(key, encode_record(replace(cleanup, place=place)))
                limiter.unkeyed[priority] = max(limiter.unkeyed.get(priority, 0), turn)
            turn += 2
    txn.put(name, encode_record(limiter))


def _name_topics(txn: Transaction, execution: Execution) -> None:
    """Give each of format 1's messages its topic, or its digest if no wait has named that."""
    if not execution.mail.messages:
        return
    prefix = keys.of(execution.serial, keys.MAIL)
    nameless = [(key, it) for key, it in pages(txn, prefix, decode_signal) if it and not it.topic]
    if not nameless:
        return
    topics = {
        entry.name
        for _, chunk in pages(txn, keys.of(execution.serial, keys.JOURNAL), decode_entries)
        for entry in chunk or ()
        if isinstance(entry, Called) and entry.kind is Kind.RECEIVE
    }
    # Looked up by topic, since an encrypted store doesn't give a digest back as it was.
    named = set()
    for topic in topics:
        mailbox = keys.of(execution.serial, keys.mailbox(topic))
        for number, message in list(pages(txn, mailbox, decode_signal)):
            if message and not message.topic:
                txn.put(mailbox + number, encode_record(replace(message, topic=topic)))
                named.add(number)
    for key, message in nameless:
        if key[16:] not in named:
            txn.put(prefix + key, encode_record(replace(message, topic=f"#{key[:16].hex()}")))


def _relist(txn: Transaction, serial: bytes) -> None:
    """List an unresolved execution again, if a reuse took its id."""
    old = load(txn, keys.of(serial, keys.REPLACED), lambda it: decode_execution(regrouped(it)))
    if old is None or old.status is Status.RESOLVED:
        return
    moved = replace(
        old,
        id=keys.relisted_id(old.id, old.token),
        origin=replace(old.origin, first_id=old.id, lineage=b""),
        mail=replace(old.mail, reusable=False),
    )
    if txn.execution(moved.id) is None:
        txn.save(moved)
        txn.put(keys.finished(moved.updated_at, serial), moved.id.encode())
