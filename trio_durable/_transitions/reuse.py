"""A start from outside, which may attach, send messages, or take over a finished id.

A reused id gets a new execution, with a new serial. If the old one resolved, it leaves every
listing, but keeps its keys and its entry under `keys.FINISHED`, so its handles work until a purge
would have taken it. Any other has work left undone, so it is relisted under an id of its own.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from .._records import keys
from .._records.execution import FINAL, Execution, Status, decode_execution, encode_record
from .._stores.damage import load, pages
from .._stores.interface import Reader, Transaction
from .._values import digest_of, same_digest
from . import held, lifecycle, signals
from .basics import add_to_lists, existing, remove_from_lists
from .queries import first_arguments

# What makes a repeat harmless, or has yet to be seen, and so must outlive each execution of the id.
_INHERITED = (keys.SEND_KEY, keys.ANSWER, keys.EXPIRY, keys.ACTION, keys.UNFIT)


class Message(NamedTuple):
    """One ``.with_message()``."""

    topic: str
    data: bytes
    key: str | None


def start(
    txn: Transaction,
    draft: Execution,
    arguments: bytes,
    messages: Sequence[Message],
    check_repeat: Callable[[Execution, bytes], object],
) -> tuple[bytes, bool]:
    """Start or attach, and send. Give the execution's serial, and whether that is new.

    ``check_repeat`` raises `Conflict` if the start isn't the one that the id's holder had.
    """
    taken = txn.execution(draft.id)
    news = _new_messages(txn, draft.id, taken, messages)
    # With only repeats to tell, a fresh execution would wait in vain.
    afresh = draft.mail.reusable and (bool(news) or not messages)
    if taken is None:
        lifecycle.start(txn, draft, arguments)
    elif afresh and taken.status in FINAL:
        _start_afresh(txn, taken, draft, arguments)
    else:
        check_repeat(taken, first_arguments(txn, taken))
        for each in news:
            signals.refuse_if_closed(txn, taken, each.topic)
        if draft.mail.reusable and not taken.mail.reusable:
            taken.mail = replace(taken.mail, reusable=True)
            txn.save(taken)
    for each in news:
        signals.send(txn, draft.id, *each)
    serial = existing(txn, draft.id).serial
    return serial, taken is None or serial != taken.serial


def _new_messages(
    txn: Transaction, id: str, taken: Execution | None, messages: Sequence[Message]
) -> list[Message]:
    """Those that the id hasn't had yet. A key that is taken is refused before anything changes."""
    firsts: dict[tuple[str, str], bytes] = {}
    for topic, data, key in messages:
        if key is not None:
            first = firsts.setdefault((topic, key), data)
            if first != data and not same_digest(digest_of(first), digest_of(data)):
                raise signals.key_is_taken(id, topic, key)
        if taken is None:
            held.refuse_if_key_is_taken(txn, id, topic, data, key)
    return [each for each in messages if not (taken and signals.was_sent(txn, taken, *each))]


def _start_afresh(txn: Transaction, old: Execution, draft: Execution, arguments: bytes) -> None:
    remove_from_lists(txn, old)
    txn.remove(old)
    last = old if old.status is Status.RESOLVED else _relist(txn, old)
    txn.put(keys.of(old.serial, keys.REPLACED), encode_record(last))
    # No execution has this serial, so no purge takes its keys but that of the id's last holder.
    lineage = old.origin.lineage or lifecycle.new_serial(txn)
    if not old.origin.lineage:
        for part in _INHERITED:
            _copy(txn, part, old.serial, lineage)
    heir = replace(
        draft,
        origin=replace(draft.origin, lineage=lineage),
        mail=replace(draft.mail, messages=old.mail.messages),
        asks=replace(draft.asks, answer_expiry=old.asks.answer_expiry),
    )
    # Left behind, messages would be neither read nor shown.
    _copy(txn, keys.MAIL, old.serial, lifecycle.start(txn, heir, arguments).serial)
    txn.clear(keys.of(old.serial, keys.MAIL))


def _relist(txn: Transaction, old: Execution) -> Execution:
    moved = replace(
        old,
        id=keys.relisted_id(old.id, old.token),
        # The lineage and the mailboxes go with the id.
        origin=replace(old.origin, first_id=old.own_id, lineage=b""),
        mail=replace(old.mail, reusable=False),
    )
    if txn.execution(moved.id) is not None:
        return old  # Only the stand-ins of damaged records share a token.
    txn.save(moved)
    add_to_lists(txn, moved)
    txn.put(keys.finished(moved.updated_at, moved.serial), moved.id.encode())
    return moved


def _copy(txn: Transaction, part: bytes, source: bytes, target: bytes) -> None:
    for key, value in pages(txn, keys.of(source, part), bytes):
        if value is not None:
            txn.put(keys.of(target, part + key), value)


def replaced(reader: Reader, serial: bytes) -> Execution | None:
    """The record of an execution whose id has been reused, unless it is purged."""
    last = load(reader, keys.of(serial, keys.REPLACED), decode_execution)
    listed = last and reader.execution(last.id)
    return listed if listed and listed.serial == serial else last
