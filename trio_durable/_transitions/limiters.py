"""Limits and throttles: queues, shared by all executions, that grant by priority.

A limit's permit comes back when its holder leaves. A throttle's comes back ``per`` seconds after
its call started. A waiter may be slow to run once it is woken, so a throttle only invites it, and
decides when it comes: invitations can't pile up into a burst, and an unanswered one just expires.
"""

from collections.abc import Iterable, Sequence

from .._records import keys
from .._records.execution import Execution, encode_record
from .._records.items import (
    PASSED,
    Charge,
    Cleanup,
    Limiter,
    LimiterWaiter,
    OwedPermit,
    Signal,
    decode_cleanup,
    decode_limiter,
    decode_limiter_waiter,
    decode_owed_permit,
    decode_signal,
)
from .._records.requests import Acquire
from .._stores.interface import Transaction
from ..scheduling._policy import PRIORITIES, Policy
from . import window
from .basics import enqueue, existing, set_alarm
from .signals import post

_QUEUE = b"q"  # Under a limiter's own key, + priority + ticket.

_POLICY = Policy()


def acquire(txn: Transaction, execution: Execution, request: Acquire) -> None:
    """Join a limiter's queue, and pass at once if there is room."""
    name, limiter = _open(txn, request)
    limiter.capacity, limiter.per = request.capacity, request.per
    _admit(txn, name, limiter, present=_join(txn, name, limiter, execution, request))


def accept(txn: Transaction, execution: Execution, request: Acquire) -> None:
    """An invited call is ready to start. If the room has gone, it gets its old place back."""
    answer = keys.of(execution.serial, request.key)
    stored = txn.get(answer)
    if not stored or (invitation := decode_signal(stored).data) == PASSED:
        return
    name, limiter = _open(txn, request)
    window.refund(txn, name, limiter, invitation)
    window.expire(txn, name, limiter)
    ticket = window.ticket_of(invitation)
    if window.may_start(limiter, request.cost):
        window.charge(txn, name, limiter, Charge(request.cost, started=True), ticket)
        txn.put(answer, encode_record(Signal(txn.now, data=PASSED)))
    else:
        txn.delete(answer)
        _join(txn, name, limiter, execution, request, ticket)
    _admit(txn, name, limiter)


def owe(txn: Transaction, execution: Execution, permits: Sequence[OwedPermit]) -> None:
    """Get a suspended fork its permits in the order given, as its code would, and then queue it."""
    for number, permit in enumerate(reversed(permits), 1):
        txn.put(_owed_key(execution, number), encode_record(permit))
    execution.permits_owed = len(permits)
    ask_for_owed(txn, execution)


def ask_for_owed(txn: Transaction, execution: Execution) -> None:
    """Queue a fork for its next permit. An old history doesn't resize a limit that is in use."""
    key = _owed_key(execution, execution.permits_owed)
    stored = txn.get(key)
    assert stored is not None
    permit = decode_owed_permit(stored)
    txn.delete(key)
    set_alarm(txn, execution, None)
    request = Acquire(permit.key, permit.name, execution.priority, permit.capacity)
    name, limiter = _open(txn, request)
    _join(txn, name, limiter, execution, request)
    _admit(txn, name, limiter)


def add_cleanup(txn: Transaction, execution: Execution, key: bytes, new: Cleanup) -> None:
    """Remember something to undo if the execution ends."""
    txn.put(keys.of(execution.serial, keys.CLEANUP + key), encode_record(new))
    execution.cleanups += 1
    txn.save(execution)


def remove_cleanup(txn: Transaction, execution: Execution, key: bytes) -> None:
    """Forget a cleanup that exists."""
    txn.delete(keys.of(execution.serial, keys.CLEANUP + key))
    execution.cleanups -= 1
    txn.save(execution)


def find_cleanup(txn: Transaction, execution: Execution, key: bytes) -> Cleanup | None:
    """The cleanup under a reply key."""
    data = txn.get(keys.of(execution.serial, keys.CLEANUP + key)) if execution.cleanups else None
    return decode_cleanup(data) if data else None


def leave(txn: Transaction, cleanups: Iterable[Cleanup]) -> None:
    """Give up permits and places, all before any is granted again, so none returns to its giver."""
    limiters: dict[bytes, Limiter | None] = {}
    for each in cleanups:
        if each.limiter not in limiters:
            limiters[each.limiter] = _load(txn, each.limiter)
        limiter = limiters[each.limiter]
        assert limiter is not None, "a limiter exists while anything is tied to it"
        if each.place is None:
            limiter.used -= 1
        else:
            txn.delete(each.limiter + _QUEUE + each.place)
            limiter.waiting[each.place[0]] -= 1
    for name, limiter in limiters.items():
        assert limiter is not None
        _admit(txn, name, limiter)


def on_alarm(txn: Transaction, name: bytes) -> None:
    """Some of a throttle's permits have come back."""
    if limiter := _load(txn, name):
        _admit(txn, name, limiter)


def _owed_key(execution: Execution, number: int) -> bytes:
    return keys.of(execution.serial, keys.OWED + keys.number(number))


def _load(txn: Transaction, name: bytes) -> Limiter | None:
    txn.lock(name)
    data = txn.get(name)
    return decode_limiter(data) if data else None


def _open(txn: Transaction, request: Acquire) -> tuple[bytes, Limiter]:
    name = (keys.LIMIT if request.per is None else keys.RATE) + keys.digest(request.name)
    return name, _load(txn, name) or Limiter(request.capacity, request.per, [0 for _ in PRIORITIES])


def _join(
    txn: Transaction,
    name: bytes,
    limiter: Limiter,
    execution: Execution,
    request: Acquire,
    ticket: bytes | None = None,
) -> LimiterWaiter:
    ticket = ticket or keys.number(txn.tickets.take(txn.now)) + txn.tickets.salt
    place = bytes([request.priority]) + ticket
    waiter = LimiterWaiter(execution.id, request.key, request.cost)
    txn.put(name + _QUEUE + place, encode_record(waiter))
    limiter.waiting[request.priority] += 1
    add_cleanup(txn, execution, request.key, Cleanup(limiter=name, place=place))
    return waiter


def _admit(
    txn: Transaction, name: bytes, limiter: Limiter, present: LimiterWaiter | None = None
) -> None:
    """Grant what fits, then store the limiter or, if it is unused, delete it.

    The ``present`` waiter is running just now, so it needs no invitation.
    """
    if limiter.per is not None:
        window.expire(txn, name, limiter)
    heads: dict[int, tuple[bytes, bytes]] = {}
    while any(limiter.waiting) and limiter.used < limiter.capacity:
        for priority in PRIORITIES:
            if limiter.waiting[priority] and priority not in heads:
                [heads[priority]] = txn.scan(name + _QUEUE + bytes([priority]), limit=1)
        waits = [(level, int.from_bytes(head[0][:8]) / 1e9) for level, head in heads.items()]
        priority, passed_over = _POLICY.choose(waits, txn.now, limiter.passed_over)
        ticket, data = heads.pop(priority)
        waiter = decode_limiter_waiter(data)
        if limiter.used and limiter.used + waiter.cost > limiter.capacity + window.ROUNDING:
            break
        limiter.passed_over = passed_over
        limiter.waiting[priority] -= 1
        txn.delete(name + _QUEUE + bytes([priority]) + ticket)
        execution = existing(txn, waiter.id)
        if limiter.per is None:
            limiter.used += waiter.cost
            _give_permit(txn, name, execution, waiter.key)
        else:
            remove_cleanup(txn, execution, waiter.key)
            starts = waiter == present
            key = window.charge(txn, name, limiter, Charge(waiter.cost, starts), ticket)
            post(txn, execution, waiter.key, Signal(txn.now, data=PASSED if starts else key))
    if limiter.per is not None:
        window.set_alarm(txn, name, limiter)
    if limiter.used or any(limiter.waiting):
        txn.put(name, encode_record(limiter))
    else:
        txn.delete(name)


def _give_permit(txn: Transaction, name: bytes, execution: Execution, key: bytes) -> None:
    txn.put(keys.of(execution.serial, keys.CLEANUP + key), encode_record(Cleanup(limiter=name)))
    if not execution.permits_owed:
        post(txn, execution, key, Signal(txn.now))
        return
    execution.permits_owed -= 1
    if execution.permits_owed:
        # It can't ask for the next from here, as that limiter may be half-way through a change.
        set_alarm(txn, execution, txn.now)
    else:
        enqueue(txn, execution)
