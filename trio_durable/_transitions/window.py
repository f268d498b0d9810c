"""A throttle's window: what has started in the last ``per`` seconds, and who is invited to."""

from .._records import keys
from .._records.execution import encode_record
from .._records.items import Charge, Gate, decode_charge
from .._stores.interface import Transaction
from .basics import move_alarm

ROUNDING = 1e-9

_CHARGES = b"s"  # Under a gate's own key, + expiry + ticket.
_EXPIRIES_PER_SCAN = 32


def charge(txn: Transaction, name: bytes, gate: Gate, new: Charge, ticket: bytes) -> bytes:
    """Take room in the window, and give the charge's key."""
    assert gate.per is not None
    # A cost above the rate passes alone, and keeps the gate shut for longer.
    expiry = txn.now + gate.per * max(1, new.cost / gate.capacity)
    key = keys.time(expiry) + ticket
    txn.put(name + _CHARGES + key, encode_record(new))
    gate.used += new.cost
    gate.started += new.cost * new.started
    gate.last_expiry = max(gate.last_expiry, expiry)
    return key


def ticket_of(key: bytes) -> bytes:
    """The ticket that a charge was made with."""
    return key[8:]


def refund(txn: Transaction, name: bytes, gate: Gate, key: bytes) -> None:
    """Take a charge back, unless it has expired."""
    if data := txn.get(name + _CHARGES + key):
        _drop(txn, name, gate, key, data)


def may_start(gate: Gate, cost: float) -> bool:
    """Whether there is room, if those who are only invited don't count."""
    return gate.started <= ROUNDING or gate.started + cost <= gate.capacity + ROUNDING


def expire(txn: Transaction, name: bytes, gate: Gate) -> None:
    """Drop the charges that have left the window."""
    if gate.last_expiry <= txn.now and gate.used:
        txn.clear(name + _CHARGES)
    while gate.last_expiry > txn.now and (
        charges := txn.scan(name + _CHARGES, limit=_EXPIRIES_PER_SCAN)
    ):
        for key, data in charges:
            if keys.time_at_start_of(key) > txn.now:
                return
            _drop(txn, name, gate, key, data)
    gate.used = gate.started = 0


def set_alarm(txn: Transaction, name: bytes, gate: Gate) -> None:
    """Look again when there may be room for a waiter or, with none, when the window is empty."""
    at = gate.last_expiry if gate.used else None
    if any(gate.waiting):
        [(first, _)] = txn.scan(name + _CHARGES, limit=1)
        at = keys.time_at_start_of(first)
    move_alarm(txn, name, gate.alarm_at, at)
    gate.alarm_at = at


def _drop(txn: Transaction, name: bytes, gate: Gate, key: bytes, data: bytes) -> None:
    old = decode_charge(data)
    txn.delete(name + _CHARGES + key)
    gate.used -= old.cost
    gate.started -= old.cost * old.started
