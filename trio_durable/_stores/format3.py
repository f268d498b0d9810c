"""From format 2 to 3: the execution's record in parts, and what format 2 didn't store."""

import base64
import binascii
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import msgpack
from msgspec.structs import replace

from .._records import indexes, keys
from .._records.execution import Execution, Status, decode_execution, encode_record, error_name
from .._records.items import (
    decode_cleanup,
    decode_limiter,
    decode_limiter_waiter,
    decode_signal,
    decode_stream_item,
)
from .._records.journal import Called, Finished, Kind, decode_entries
from .cipher import key_id_of
from .damage import load, pages, passed_over
from .encryption import EncryptingTransaction
from .format2 import each_execution
from .interface import Transaction

# Format 1's place in a limit's queue: a priority and a ticket.
_PLACE_WITHOUT_TURN = 1 + 12
# Where format 2's record of a limiter had the turn that its queue began at.
_FIRST_TURN = 11
# In format 2, an encrypted reason follows this and a space, and encrypted tags are under this name.
_ENCRYPTED = "\0encrypted"
# The one flat array of formats 1 and 2, with each field's place in today's record. A record of
# format 1 stops early.
_FLAT = """
    id serial token function version target priority status created_at starts_at updated_at ticket
    owner epoch position deadline alarm_at cancelled_at blocked_reason calls.positions calls.count
    crashes.count crashes.position crashes.on_trial by_name generation mail.messages
    progress.published holds.cleanups holds.permits_owed origin.parent origin.schedule
    origin.scheduled_at origin.fork_point origin.trace tags origin.started_by origin.forked_from
    calls.retrying mending.retries progress.has_saved asks.requests asks.unanswered
    asks.answer_expiry mail.has_closed mail.reusable mail.has_read origin.lineage
    crashes.checkpoints
"""
_PLACES = [name.rpartition(".") for name in _FLAT.split()]
_PARTS = {field.name: field.type for field in msgspec.structs.fields(Execution)}


def regrouped(record: bytes) -> bytes:
    """An execution's record of format 1 or 2, as format 3 has it. Damaged bytes stay as they are.

    A store does this to every record first, since the upgrades read them as today's.
    """
    fields: dict[str, Any] = {}
    parts: dict[str, dict[str, Any]] = {}
    try:
        for (part, _, name), value in zip(_PLACES, msgpack.decode(record, type=list), strict=False):
            (parts.setdefault(part, {}) if part else fields)[name] = value
        fields |= {part: _PARTS[part](**values) for part, values in parts.items()}
        converted = encode_record(Execution(**fields))
        decode_execution(converted)  # A constructor checks no types.
        return converted
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
        return record


def upgrade(txn: Transaction) -> Iterator[None]:
    """Convert everything, yielding after each page of work."""
    yield from _upgrade_limiters(txn)
    after = None
    while finished := txn.salvage(keys.FINISHED, after=after, limit=500):
        after = finished[-1][0]
        for key, _ in finished:
            _upgrade_replaced(txn, key[-keys.SERIAL_BYTES :])
        yield
    for lists in (indexes.ROOTS, indexes.CHILDREN):  # They were by function alone.
        while txn.clear(lists, 5000):
            yield
    yield from each_execution(txn, _upgrade)


def _upgrade(txn: Transaction, execution: Execution) -> None:
    _name_topics(txn, execution)
    _number_runs(txn, execution)
    if execution.status is Status.REJECTED:
        _name_error(txn, execution)
    for key in indexes.keys_of(execution):
        txn.put(key, execution.id.encode())


def _name_error(txn: Transaction, execution: Execution) -> None:
    journal = keys.of(execution.serial, keys.JOURNAL)
    with passed_over(journal):
        for _, chunk in txn.scan(journal, limit=1, backwards=True):
            if isinstance(last := decode_entries(chunk)[-1], Finished):
                execution.error = error_name(last.ending, last.data)
                txn.save(execution)


def _upgrade_limiters(txn: Transaction) -> Iterator[None]:
    """Give a turn to each of format 1's waiters, ahead of all who came later."""
    for kind in (keys.LIMIT, keys.RATE):
        after = None
        while first := txn.salvage(kind, after=after, limit=1):
            digest = first[0][0][:16]
            with passed_over(kind + digest):
                _give_turns(txn, kind + digest)
            # A damaged record moves as an empty one, and is rebuilt at its next use.
            if (record := load(txn, kind + digest, bytes, instead=bytes)) is not None:
                txn.delete(kind + digest)
                txn.put(kind + digest + keys.LIMITER + keys.time(0), record)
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


def _number_runs(txn: Transaction, execution: Execution) -> None:
    """Format 1 didn't count a step's runs in its stream, so its attempts stand for them."""
    prefix = keys.of(execution.serial, keys.STREAM)
    for key, item in pages(txn, prefix, decode_stream_item) if execution.progress.published else ():
        if item and item.run:
            return
        if item:
            txn.put(prefix + key, encode_record(replace(item, run=item.attempt)))


def _upgrade_replaced(txn: Transaction, serial: bytes) -> None:
    """Convert the record whose id a reuse took, and list it again unless it resolved."""
    key = keys.of(serial, keys.REPLACED)
    if (record := load(txn, key, regrouped)) is None:
        return
    txn.put(key, record)
    old = load(txn, key, decode_execution)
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


def seal(view: EncryptingTransaction, txn: Transaction, execution: Execution) -> None:
    """Save a record of format 2, which encrypted its tags and reason each in its own place."""

    def decrypted(kind: bytes, text: str) -> bytes | None:
        plain = None
        with suppress(binascii.Error):
            data = base64.b64decode(text.encode())
            if key_id_of(data):
                plain = view.try_decrypt(kind + execution.id.encode(), data)
        if plain is None:
            execution.sealed += text.encode()
        return plain

    if _ENCRYPTED in execution.tags:
        tags = decrypted(b"\1", execution.tags[_ENCRYPTED])
        execution.tags = {}
        with passed_over(execution.serial):
            execution.tags = msgpack.decode(tags, type=dict[str, str]) if tags else {}
    if (reason := execution.blocked_reason) and reason.startswith(_ENCRYPTED):
        plain = decrypted(b"\0", reason.removeprefix(_ENCRYPTED + " "))
        execution.blocked_reason = (plain or b"the stored reason is damaged").decode(
            errors="replace"
        )
    txn.save(execution)
