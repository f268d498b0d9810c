"""Input for an id that has no execution yet, kept until one starts or its time is up.

An id's list of `HeldInput` has one alarm, at its earliest expiry, and each value has a key of its
own. The id's lock guards both, whether or not an execution has it.
"""

from msgspec.structs import replace

from .._errors import LimitExceeded
from .._records import keys
from .._records.execution import Execution, encode_record
from .._records.items import HeldInput, Signal, decode_held_inputs, decode_signal
from .._records.journal import OutcomeKind
from .._stores.damage import load
from .._stores.interface import Transaction
from .._values import digest_of, same_plain
from . import signals
from .basics import move_alarm

MAX_SECONDS = 365 * 86400
MAX_INPUTS = 1000


def send(
    txn: Transaction, id: str, topic: str, data: bytes, key: str | None, hold: float | None
) -> None:
    """`signals.send`, which with ``hold`` doesn't need the execution to exist."""
    if hold is None or txn.execution(id) is not None:
        signals.send(txn, id, topic, data, key)
        return
    inputs = _unexpired(txn, id)
    used = b"" if key is None else keys.send_key(topic, key)
    refuse_if_key_is_taken(txn, id, topic, data, key)
    if not _hold_longer(txn, id, inputs, used, hold):
        _add(txn, id, inputs, used, Signal(txn.now, data=data, topic=topic), hold)


def refuse_if_key_is_taken(
    txn: Transaction, id: str, topic: str, data: bytes, key: str | None
) -> None:
    """Raise `Conflict` if another message is held under this key."""
    if key is not None:
        earlier = _held_under(txn, id, keys.send_key(topic, key))
        if earlier and not signals.is_repeat(digest_of(earlier.data), data):
            raise signals.key_is_taken(id, topic, key)


def _held_under(txn: Transaction, id: str, key: bytes) -> Signal | None:
    found = next((each for each in _unexpired(txn, id) if each.key == key), None)
    return None if found is None else load(txn, _value_key(id, found), decode_signal)


def settle_promise(
    txn: Transaction,
    id: str,
    name: str,
    ending: OutcomeKind,
    data: bytes,
    hold: float | None,
    same: signals.Same = same_plain,
) -> None:
    """`signals.settle_promise`, which with ``hold`` doesn't need the execution to exist."""
    if hold is None or txn.execution(id) is not None:
        signals.settle_promise(txn, id, name, ending, data, same)
        return
    inputs, key, signal = (
        _unexpired(txn, id),
        keys.promise(name),
        Signal(txn.now, ending, data, name),
    )
    if earlier := _held_under(txn, id, key):
        signals.check_repeat(id, name, earlier, signal, same)
        _hold_longer(txn, id, inputs, key, hold)
    else:
        _add(txn, id, inputs, key, signal, hold)


def hand_over(txn: Transaction, execution: Execution) -> None:
    """Give a new execution what was held for its id, in the order that it came."""
    id = execution.id
    if not (inputs := _load(txn, id)):
        return
    for each in inputs:
        if each.expiry <= txn.now or not (signal := load(txn, _value_key(id, each), decode_signal)):
            continue
        if not each.key.startswith(keys.REPLY):
            signals.add_message(txn, execution, replace(signal, send_key=each.key))
        else:
            signals.post(txn, execution, each.key, signal)
    _store(txn, id, [])


def on_alarm(txn: Transaction, id: str) -> int:
    """Some of what is held for an id has run out of time. Drop it, and say how much that was."""
    txn.execution(id)
    before, kept = _load(txn, id), _unexpired(txn, id)
    _store(txn, id, kept)
    return len(before) - len(kept)


def _add(
    txn: Transaction, id: str, inputs: list[HeldInput], key: bytes, signal: Signal, hold: float
) -> None:
    if len(inputs) >= MAX_INPUTS:
        raise LimitExceeded(
            f"{MAX_INPUTS:,} inputs are already held for the id {id!r}; start the execution, or "
            "send with start(...).with_message(...)"
        )
    new = HeldInput(inputs[-1].number + 1 if inputs else 0, txn.now + hold, key)
    # First, as this deletes expired values, and the new one may have the number of one of them.
    _store(txn, id, [*inputs, new])
    txn.put(_value_key(id, new), encode_record(signal))


def _hold_longer(
    txn: Transaction, id: str, inputs: list[HeldInput], key: bytes, hold: float
) -> bool:
    """Say whether this is a repeat. It is promised its time too, so the later expiry holds."""
    for index, each in enumerate(inputs):
        if key and each.key == key:
            inputs[index] = HeldInput(each.number, max(each.expiry, txn.now + hold), key)
            _store(txn, id, inputs)
            return True
    return False


def _load(txn: Transaction, id: str) -> list[HeldInput]:
    return load(txn, keys.held(id), decode_held_inputs) or []


def _unexpired(txn: Transaction, id: str) -> list[HeldInput]:
    return [each for each in _load(txn, id) if each.expiry > txn.now]


def _store(txn: Transaction, id: str, inputs: list[HeldInput]) -> None:
    """Replace the list, delete the values that it no longer has, and move its alarm."""
    before = _load(txn, id)
    old, new = (min((each.expiry for each in side), default=None) for side in (before, inputs))
    move_alarm(txn, keys.HELD + id.encode(), old, new)
    if not inputs:
        txn.clear(keys.held(id))
        return
    kept = {each.number for each in inputs}
    for each in before:
        if each.number not in kept:
            txn.delete(_value_key(id, each))
    txn.put(keys.held(id), encode_record(inputs))


def _value_key(id: str, held: HeldInput) -> bytes:
    return keys.held(id) + keys.number(held.number)
