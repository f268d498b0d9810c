"""A throttle's window: what has started in the last ``per`` seconds, and who is invited to."""

from .._records import keys
from .._records.execution import encode_record
from .._records.items import Charge, Limiter, decode_charge
from .._stores.interface import Transaction
from .basics import load, load_all, move_alarm

ROUNDING = 1e-9

_EXPIRIES_PER_SCAN = 32


def charge(txn: Transaction, name: bytes, limiter: Limiter, new: Charge, ticket: bytes) -> bytes:
    """Take room in the window, and give the charge's key."""
    assert limiter.per is not None
    # A cost above the rate passes alone, and keeps the limiter shut for longer.
    expiry = txn.now + limiter.per * max(1, new.cost / limiter.capacity)
    key = keys.time(expiry) + ticket
    txn.put(name + keys.CHARGE + key, encode_record(new))
    limiter.used += new.cost
    limiter.started += new.cost * new.started
    limiter.last_expiry = max(limiter.last_expiry, expiry)
    return key


def ticket_of(key: bytes) -> bytes:
    """The ticket that a charge was made with."""
    return key[8:]


def refund(txn: Transaction, name: bytes, limiter: Limiter, key: bytes) -> None:
    """Take a charge back, unless it has expired."""
    if old := load(txn, name + keys.CHARGE + key, decode_charge):
        _drop(txn, name, limiter, key, old)


def may_start(limiter: Limiter, cost: float) -> bool:
    """Whether there is room, if those who are only invited don't count."""
    return limiter.started <= ROUNDING or limiter.started + cost <= limiter.capacity + ROUNDING


def expire(txn: Transaction, name: bytes, limiter: Limiter) -> None:
    """Drop the charges that have left the window."""
    if limiter.last_expiry <= txn.now and limiter.used:
        txn.clear(name + keys.CHARGE)
    while limiter.last_expiry > txn.now and (
        charges := load_all(txn, name + keys.CHARGE, decode_charge, limit=_EXPIRIES_PER_SCAN)
    ):
        for key, old in charges:
            if keys.time_at_start_of(key) > txn.now:
                return
            # What a damaged charge took comes back when the window is empty.
            _drop(txn, name, limiter, key, old or Charge(0, started=False))
    limiter.used = limiter.started = 0


def set_alarm(txn: Transaction, name: bytes, limiter: Limiter) -> None:
    """Look again when there may be room for a waiter or, with none, when the window is empty."""
    at = limiter.last_expiry if limiter.used else None
    if any(limiter.waiting):
        [(first, _)] = txn.salvage(name + keys.CHARGE, limit=1)
        at = keys.time_at_start_of(first)
    move_alarm(txn, name, limiter.alarm_at, at)
    limiter.alarm_at = at


def _drop(txn: Transaction, name: bytes, limiter: Limiter, key: bytes, old: Charge) -> None:
    txn.delete(name + keys.CHARGE + key)
    limiter.used -= old.cost
    limiter.started -= old.cost * old.started
