"""Where a waiter stands in a limiter's queue, which is served in order of place.

A throttle's place is the priority and a ticket. A limit's is the priority, a *turn*, a ticket and,
if the waiter has a ``fair_by`` key, the key's digest. A key's waiters take turns two apart, and a
key with none waiting takes the turn after the one last served. So it goes between the waiters of
any backlog, and a stream of new keys still moves the turns on and can't starve that backlog.
Waiters without a key count as one key. No waiter's turn is below the one last served.
"""

from .._records import keys
from .._records.execution import encode_record
from .._records.items import KeyTurns, Limiter, decode_key_turns
from .._records.requests import Acquire
from .._stores.interface import Transaction
from .basics import load

# The lengths of a place without a turn, and of one with a turn but no key.
_PLAIN = 1 + 12
_UNKEYED = _PLAIN + 8


def take(txn: Transaction, name: bytes, limiter: Limiter, request: Acquire, ticket: bytes) -> bytes:
    """The place of a new waiter."""
    priority = request.priority
    level = bytes([priority])
    if request.per is not None:
        return level + ticket
    # Turns begin at a ticket's number, so they sort after the plain places of format 1.
    limiter.first_turn = limiter.first_turn or int.from_bytes(ticket[:8])
    turn = max(limiter.served.get(priority, 0) + 1, limiter.first_turn)
    if request.fair_by is None:
        turn = limiter.unkeyed[priority] = max(turn, limiter.unkeyed.get(priority, 0) + 2)
        return level + keys.number(turn) + ticket
    digest = keys.digest(request.fair_by)
    key = name + keys.TURNS + level + digest
    taken = load(txn, key, decode_key_turns) or KeyTurns(0, 0)
    # The key that was served last has just had its turn, so others that come go first.
    turn = max(turn + (digest == limiter.served_key), taken.latest + 2)
    txn.put(key, encode_record(KeyTurns(taken.waiting + 1, turn)))
    return level + keys.number(turn) + ticket + digest


def give_back(txn: Transaction, name: bytes, place: bytes) -> None:
    """A waiter has left the queue. Its key leaves nothing behind once it has no others."""
    if len(place) > _UNKEYED:
        key = name + keys.TURNS + place[:1] + place[_UNKEYED:]
        taken = load(txn, key, decode_key_turns)
        if taken and taken.waiting > 1:
            txn.put(key, encode_record(KeyTurns(taken.waiting - 1, taken.latest)))
        else:
            txn.delete(key)


def serve(limiter: Limiter, place: bytes) -> None:
    """The first waiter of a priority has had its turn."""
    if len(place) > _PLAIN:
        limiter.served[place[0]] = int.from_bytes(place[1:9])
        limiter.served_key = place[_UNKEYED:]


def served_before(limiter: Limiter, priority: int) -> bytes | None:
    """Where to begin looking for a priority's first waiter.

    PostgreSQL keeps deleted rows in its index until a vacuum, so a scan from the very start would
    step over every waiter that has been served.
    """
    turn = limiter.served.get(priority)
    return None if turn is None else keys.number(turn)


def joined_at(place: bytes) -> float:
    """When the waiter joined the queue."""
    return int.from_bytes(place[1:9] if len(place) == _PLAIN else place[9:17]) / 1e9
