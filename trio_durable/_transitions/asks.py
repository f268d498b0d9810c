"""Requests: storing them, answering them, and turning them away when their execution ends.

Every `Receipt` is settled exactly once, by `answer` or by `turn_away`. So an asker that finds
neither a receipt nor an answer knows that no handler began, and never waits for an execution that
has ended.
"""

from collections import Counter
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from .._errors import Blocked, Conflict, LimitExceeded
from .._records import keys
from .._records.execution import Execution, Parent, Status, encode_record
from .._records.items import (
    Receipt,
    Request,
    Signal,
    decode_receipt,
    decode_request,
    decode_signal,
    encode_json,
)
from .._records.journal import OutcomeKind
from .._records.requests import Answer, Question
from .._stores.damage import load, load_all, pages
from .._stores.interface import Reader, Transaction, topic_of
from .._values import Codec, digest_of, plain, same_digest, same_untyped_arguments, spellings
from .basics import existing
from .signals import is_late, post, refuse_if_finished, reply

KEYED_ANSWER_SECONDS = 30 * 86400
# Its asker is waiting for it, so this need only outlast a pause or an outage.
UNKEYED_ANSWER_SECONDS = 3600

# Once so many wait, a name that has its share is refused. Other names still get in, so requests
# that no block serves can't shut out those that one does.
MAX_WAITING = 10_000
SHARE_OF_EACH_NAME = 100

# More than one, so that the answers expire faster than they come.
_EXPIRED_PER_ANSWER = 16
_MOST_COUNTED = 1000
_CODEC = Codec()


class Asked(NamedTuple):
    """Where an asker outside any workflow looks for its answer."""

    receipt: bytes
    answer: bytes


def news_of(id: str, request_id: bytes) -> str:
    """What to watch, in place of an execution's id, so that no other's answer wakes an asker."""
    return f"{id}\0{request_id.hex()}"


def ask(txn: Transaction, question: Question, told: str | None = None) -> Asked | Signal:
    """Store a request from outside, unless its key is known. Give its answer if it has one.

    ``told`` is a worker that the caller will tell of the request, and which needs no notice.
    """
    execution = existing(txn, question.id)
    asked = _keys_of(execution, question.request_id)
    found = _earlier(txn, asked, question) if question.keyed else None
    if isinstance(found, Signal):
        return found
    _refuse_if_blocked(execution)
    if found is None:
        _add(txn, execution, question, (), told)
    return asked


def ask_from_workflow(txn: Transaction, question: Question, asker: Parent) -> Signal | None:
    """Like `ask`, but a later answer is posted to the asker. A repeat does nothing."""
    execution = existing(txn, question.id)
    asked = _keys_of(execution, question.request_id)
    found = _earlier(txn, asked, question)
    if is_late(txn, asker):
        return None
    if isinstance(found, Signal):
        return replace(found, at=txn.now, ending=_for_asker(found.ending))
    if found is None:
        _add(txn, execution, question, (asker,))
    elif asker not in found.askers:
        txn.put(asked.receipt, encode_record(replace(found, askers=(*found.askers, asker))))
    return None


def _refuse_if_blocked(execution: Execution) -> None:
    """Raise `Blocked`, so that an asker doesn't wait for someone to mend the code."""
    if execution.status is Status.BLOCKED:
        raise Blocked(f"execution {execution.id!r} is blocked: {execution.blocked_reason}")


def _keys_of(execution: Execution, request_id: bytes) -> Asked:
    return Asked(
        keys.of(execution.serial, keys.RECEIPT + request_id),
        keys.of(execution.key_space, keys.ANSWER + request_id),
    )


def _look_up(reader: Reader, asked: Asked) -> Signal | Receipt | None:
    receipt, answer = reader.get_many(asked)
    if answer is not None:
        return decode_signal(answer)
    return None if receipt is None else decode_receipt(receipt)


def _earlier(reader: Reader, asked: Asked, question: Question) -> Signal | Receipt | None:
    """What is kept of this request. `Conflict` if its key was used with other arguments."""
    found = _look_up(reader, asked)
    digests = map(_digests, spellings(question.arguments))
    first = found.arguments if found and question.keyed else b""
    if first and not any(same_untyped_arguments(first, each, _same_digest) for each in digests):
        raise Conflict(
            f"execution {question.id!r} was asked {question.name!r} under this key with other "
            "arguments, so this request was not stored; repeat those, or use another key"
        )
    return found


def _same_digest(a: str, b: str) -> bool:
    return same_digest(bytes.fromhex(a), bytes.fromhex(b))


def _digests(arguments: bytes) -> bytes:
    values = msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    names = plain(arguments)  # These leave out the tag of a call with keywords.
    return encode_json({name: digest_of(bytes(values[name])).hex() for name in names})


def _add(
    txn: Transaction,
    execution: Execution,
    question: Question,
    askers: tuple[Parent, ...],
    told: str | None = None,
) -> None:
    refuse_if_finished(execution)
    queue = keys.request_queue(question.name)
    if execution.asks.unanswered >= MAX_WAITING:
        own = txn.salvage(keys.of(execution.serial, queue), limit=SHARE_OF_EACH_NAME)
        if len(own) == SHARE_OF_EACH_NAME:
            raise LimitExceeded(
                f"{MAX_WAITING:,} requests already wait for execution {execution.id!r}; check "
                f"that it serves {question.name!r} and has a worker, then ask again"
            )
    keep = 0 if askers else UNKEYED_ANSWER_SECONDS
    keep = KEYED_ANSWER_SECONDS if question.keyed else keep
    digests = _digests(question.arguments) if question.keyed else b""
    receipt = Receipt(question.name, keep, askers, digests)
    txn.put(_keys_of(execution, question.request_id).receipt, encode_record(receipt))
    before = execution.asks
    execution.asks = replace(before, requests=before.requests + 1, unanswered=before.unanswered + 1)
    txn.save(execution)
    request = Request(question.request_id.hex(), question.name, msgspec.Raw(question.arguments))
    signal = Signal(txn.now, data=encode_json(request))
    number = keys.number(execution.asks.requests)
    if told is not None and execution.owner == told:
        txn.put(keys.of(execution.serial, queue + number), encode_record(signal))
    else:
        post(txn, execution, queue, signal, number)


def find_answer(reader: Reader, question: Question, asked: Asked) -> Signal | None:
    """A stored request's answer, or None if it is worth waiting for."""
    found = _look_up(reader, asked)
    if isinstance(found, Signal):
        return found
    if found is None:
        raise _never_served(question.id, question.name)
    _refuse_if_blocked(existing(reader, question.id))
    return None


def answer(txn: Transaction, execution: Execution, command: Answer) -> None:
    """A handler has ended. In a fork, whose history holds the request, nobody asked."""
    asked = _keys_of(execution, command.request_id)
    signal = Signal(txn.now, command.ending, command.data)
    if command.ending is OutcomeKind.CANCELLED:
        signal = _cut_off(txn, execution, command.name)
    damaged = partial(_in_place_of_damaged, command.name)
    if (receipt := load(txn, asked.receipt, decode_receipt, instead=damaged)) is not None:
        txn.delete(asked.receipt)
        execution.asks = replace(execution.asks, unanswered=max(execution.asks.unanswered - 1, 0))
        txn.save(execution)
        _drop_expired(txn, execution)
        _settle(txn, execution, command.request_id, receipt, signal)
    elif execution.mending.retries:
        # A retry has let a handler that was cut off finish after all.
        earlier = load(txn, asked.answer, decode_signal)
        if earlier is not None and earlier.ending is OutcomeKind.CANCELLED:
            txn.put(asked.answer, encode_record(replace(signal, arguments=earlier.arguments)))


def _in_place_of_damaged(name: str) -> Receipt:
    return Receipt(name, KEYED_ANSWER_SECONDS)


def _settle(
    txn: Transaction, execution: Execution, request_id: bytes, receipt: Receipt, signal: Signal
) -> None:
    if receipt.keep:
        space, expiry = execution.key_space, txn.now + receipt.keep
        kept = replace(signal, arguments=receipt.arguments)
        txn.put(keys.of(space, keys.ANSWER + request_id), encode_record(kept))
        txn.put(keys.of(space, keys.EXPIRY + keys.time(expiry) + request_id), b"")
        execution.asks = replace(
            execution.asks, answer_expiry=min(execution.asks.answer_expiry or expiry, expiry)
        )
        txn.topics.add(topic_of(news_of(execution.id, request_id)))
    for link in receipt.askers:
        # Even one that has failed gets it, or its retry would ask a second time.
        reply(txn, link, replace(signal, ending=_for_asker(signal.ending)))


def _for_asker(ending: OutcomeKind) -> OutcomeKind:
    """An answer that is marked as cancelled holds an error, which its askers raise."""
    return OutcomeKind.ERROR if ending is OutcomeKind.CANCELLED else ending


def _drop_expired(txn: Transaction, execution: Execution) -> None:
    """Only new answers push old ones out, so an execution that is left alone needs no alarm."""
    if execution.asks.answer_expiry is None or execution.asks.answer_expiry > txn.now:
        return
    prefix = keys.of(execution.key_space, keys.EXPIRY)
    execution.asks = replace(execution.asks, answer_expiry=None)
    for count, (key, _) in enumerate(txn.salvage(prefix, limit=_EXPIRED_PER_ANSWER + 1)):
        if (expiry := keys.time_at_start_of(key)) > txn.now or count == _EXPIRED_PER_ANSWER:
            execution.asks = replace(execution.asks, answer_expiry=expiry)
            return
        txn.delete(prefix + key)
        txn.delete(keys.of(execution.key_space, keys.ANSWER + key[8:]))


def turn_away(txn: Transaction, execution: Execution) -> None:
    """The execution has ended. Forget the requests that wait, so that no retry applies them."""
    queues = keys.of(execution.serial, keys.REQUEST)
    receipts = keys.of(execution.serial, keys.RECEIPT)
    queued = {id for _, id in pages(txn, queues, _request_id)}
    for request_id, stored in load_all(txn, receipts, decode_receipt):
        receipt = stored or _in_place_of_damaged("")
        if request_id.hex() in queued:
            # No answer is kept, so after a retry or a reuse the same key asks afresh.
            error = _CODEC.encode_error(_never_served(execution.id, receipt.name))
            receipt, signal = replace(receipt, keep=0), Signal(txn.now, OutcomeKind.ERROR, error)
        else:
            signal = _cut_off(txn, execution, receipt.name)
        _settle(txn, execution, request_id, receipt, signal)
    txn.clear(queues)
    txn.clear(receipts)
    execution.asks = replace(execution.asks, unanswered=0)
    txn.save(execution)


def _request_id(queued: bytes) -> str:
    return decode_request(decode_signal(queued).data).id


def _never_served(id: str, name: str) -> Conflict:
    return Conflict(
        f"execution {id!r} ended without serving this request for {name!r}; check the name, and "
        "ask while a ctx.serve block has that handler"
    )


def _cut_off(txn: Transaction, execution: Execution, name: str) -> Signal:
    error = Conflict(
        f"handler {name!r} of execution {execution.id!r} was cancelled before it answered, and "
        "may have done part of its work; see the execution's history"
    )
    return Signal(txn.now, OutcomeKind.CANCELLED, _CODEC.encode_error(error))


def waiting(reader: Reader, execution: Execution) -> dict[str, int]:
    """How many requests have no answer yet, by name. It counts no more than 1,000 in all."""
    if not execution.asks.unanswered:
        return {}
    prefix = keys.of(execution.serial, keys.RECEIPT)
    receipts = load_all(reader, prefix, decode_receipt, limit=_MOST_COUNTED)
    return dict(sorted(Counter(each.name for _, each in receipts if each).items()))
