"""Starts that do more than start: those that send a message, or take over a finished id.

A reused id gets a new execution, with a new serial. The old one leaves every listing, but keeps
its keys and its entry under `keys.FINISHED`, so its handles work until a purge would have taken it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from .._records import keys
from .._records.execution import FINAL, Execution, decode_execution, encode_record
from .._stores.interface import Reader, Transaction
from . import index, lifecycle, signals
from .basics import existing, load, pages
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
    if taken is None:
        lifecycle.start(txn, draft, arguments)
        is_new = True
    elif (
        is_new := draft.mail.reusable
        and taken.status in FINAL
        and not _repeats(txn, taken, messages)
    ):
        _start_afresh(txn, taken, draft, arguments)
    else:
        check_repeat(taken, first_arguments(txn, taken))
        for each in messages:
            if not signals.was_sent(txn, taken, each.topic, each.key):
                signals.refuse_if_closed(txn, taken, each.topic)
        if draft.mail.reusable and not taken.mail.reusable:
            taken.mail = replace(taken.mail, reusable=True)
            txn.save(taken)
    for each in messages:
        signals.send(txn, draft.id, *each)
    return existing(txn, draft.id).serial, is_new


def _repeats(txn: Transaction, finished: Execution, messages: Sequence[Message]) -> bool:
    """Whether there is nothing new to tell, so that a fresh execution would wait in vain."""
    return bool(messages) and all(
        signals.was_sent(txn, finished, each.topic, each.key) for each in messages
    )


def _start_afresh(txn: Transaction, old: Execution, draft: Execution, arguments: bytes) -> None:
    txn.put(keys.of(old.serial, keys.REPLACED), encode_record(old))
    index.unregister(txn, old)
    txn.remove(old)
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
    lifecycle.start(txn, heir, arguments)
    # Left behind, they would be neither read nor shown.
    _copy(txn, keys.MAIL, old.serial, existing(txn, draft.id).serial)
    txn.clear(keys.of(old.serial, keys.MAIL))


def _copy(txn: Transaction, part: bytes, source: bytes, target: bytes) -> None:
    for key, value in pages(txn, keys.of(source, part), bytes):
        if value is not None:
            txn.put(keys.of(target, part + key), value)


def replaced(reader: Reader, serial: bytes) -> Execution | None:
    """The last record of an execution whose id has been reused, unless it is purged."""
    return load(reader, keys.of(serial, keys.REPLACED), decode_execution)
