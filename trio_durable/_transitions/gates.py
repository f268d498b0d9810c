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
    Gate,
    GateWaiter,
    OwedPermit,
    Signal,
    Tie,
    decode_gate,
    decode_gate_waiter,
    decode_owed_permit,
    decode_signal,
    decode_tie,
)
from .._records.requests import Acquire
from .._stores.interface import Transaction
from ..scheduling._policy import PRIORITIES, Policy
from . import window
from .basics import enqueue, existing, set_alarm
from .signals import post

_QUEUE = b"q"  # Under a gate's own key, + priority + ticket.

_POLICY = Policy()


def acquire(txn: Transaction, execution: Execution, request: Acquire) -> None:
    """Join a gate's queue, and pass at once if there is room."""
    name, gate = _open(txn, request)
    gate.capacity, gate.per = request.capacity, request.per
    _admit(txn, name, gate, present=_join(txn, name, gate, execution, request))


def accept(txn: Transaction, execution: Execution, request: Acquire) -> None:
    """An invited call is ready to start. If the room has gone, it gets its old place back."""
    answer = keys.of(execution.serial, request.key)
    stored = txn.get(answer)
    if not stored or (invitation := decode_signal(stored).data) == PASSED:
        return
    name, gate = _open(txn, request)
    window.refund(txn, name, gate, invitation)
    window.expire(txn, name, gate)
    ticket = window.ticket_of(invitation)
    if window.may_start(gate, request.cost):
        window.charge(txn, name, gate, Charge(request.cost, started=True), ticket)
        txn.put(answer, encode_record(Signal(txn.now, data=PASSED)))
    else:
        txn.delete(answer)
        _join(txn, name, gate, execution, request, ticket)
    _admit(txn, name, gate)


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
    name, gate = _open(txn, request)
    _join(txn, name, gate, execution, request)
    _admit(txn, name, gate)


def tie(txn: Transaction, execution: Execution, key: bytes, new: Tie) -> None:
    """Remember something to undo if the execution ends."""
    txn.put(keys.of(execution.serial, keys.TIE + key), encode_record(new))
    execution.ties += 1
    txn.save(execution)


def untie(txn: Transaction, execution: Execution, key: bytes) -> None:
    """Forget a tie that exists."""
    txn.delete(keys.of(execution.serial, keys.TIE + key))
    execution.ties -= 1
    txn.save(execution)


def find_tie(txn: Transaction, execution: Execution, key: bytes) -> Tie | None:
    """The tie under a reply key."""
    data = txn.get(keys.of(execution.serial, keys.TIE + key)) if execution.ties else None
    return decode_tie(data) if data else None


def leave(txn: Transaction, ties: Iterable[Tie]) -> None:
    """Give up permits and places, all before any is granted again, so none returns to its giver."""
    gates: dict[bytes, Gate | None] = {}
    for each in ties:
        if each.gate not in gates:
            gates[each.gate] = _load(txn, each.gate)
        gate = gates[each.gate]
        assert gate is not None, "a gate exists while anything is tied to it"
        if each.place is None:
            gate.used -= 1
        else:
            txn.delete(each.gate + _QUEUE + each.place)
            gate.waiting[each.place[0]] -= 1
    for name, gate in gates.items():
        assert gate is not None
        _admit(txn, name, gate)


def on_alarm(txn: Transaction, name: bytes) -> None:
    """Some of a throttle's permits have come back."""
    if gate := _load(txn, name):
        _admit(txn, name, gate)


def _owed_key(execution: Execution, number: int) -> bytes:
    return keys.of(execution.serial, keys.OWED + keys.number(number))


def _load(txn: Transaction, name: bytes) -> Gate | None:
    txn.lock(name)
    data = txn.get(name)
    return decode_gate(data) if data else None


def _open(txn: Transaction, request: Acquire) -> tuple[bytes, Gate]:
    name = (keys.LIMIT if request.per is None else keys.RATE) + keys.digest(request.name)
    return name, _load(txn, name) or Gate(request.capacity, request.per, [0 for _ in PRIORITIES])


def _join(
    txn: Transaction,
    name: bytes,
    gate: Gate,
    execution: Execution,
    request: Acquire,
    ticket: bytes | None = None,
) -> GateWaiter:
    ticket = ticket or keys.number(txn.tickets.take(txn.now)) + txn.tickets.salt
    place = bytes([request.priority]) + ticket
    waiter = GateWaiter(execution.id, request.key, request.cost)
    txn.put(name + _QUEUE + place, encode_record(waiter))
    gate.waiting[request.priority] += 1
    tie(txn, execution, request.key, Tie(gate=name, place=place))
    return waiter


def _admit(txn: Transaction, name: bytes, gate: Gate, present: GateWaiter | None = None) -> None:
    """Grant what fits, then store the gate or, if it is unused, delete it.

    The ``present`` waiter is running just now, so it needs no invitation.
    """
    if gate.per is not None:
        window.expire(txn, name, gate)
    heads: dict[int, tuple[bytes, bytes]] = {}
    while any(gate.waiting) and gate.used < gate.capacity:
        for priority in PRIORITIES:
            if gate.waiting[priority] and priority not in heads:
                [heads[priority]] = txn.scan(name + _QUEUE + bytes([priority]), limit=1)
        waits = [(level, int.from_bytes(head[0][:8]) / 1e9) for level, head in heads.items()]
        priority, passed_over = _POLICY.choose(waits, txn.now, gate.passed_over)
        ticket, data = heads.pop(priority)
        waiter = decode_gate_waiter(data)
        if gate.used and gate.used + waiter.cost > gate.capacity + window.ROUNDING:
            break
        gate.passed_over = passed_over
        gate.waiting[priority] -= 1
        txn.delete(name + _QUEUE + bytes([priority]) + ticket)
        execution = existing(txn, waiter.id)
        if gate.per is None:
            gate.used += waiter.cost
            _give_permit(txn, name, execution, waiter.key)
        else:
            untie(txn, execution, waiter.key)
            starts = waiter == present
            key = window.charge(txn, name, gate, Charge(waiter.cost, starts), ticket)
            post(txn, execution, waiter.key, Signal(txn.now, data=PASSED if starts else key))
    if gate.per is not None:
        window.set_alarm(txn, name, gate)
    if gate.used or any(gate.waiting):
        txn.put(name, encode_record(gate))
    else:
        txn.delete(name)


def _give_permit(txn: Transaction, name: bytes, execution: Execution, key: bytes) -> None:
    txn.put(keys.of(execution.serial, keys.TIE + key), encode_record(Tie(gate=name)))
    if not execution.permits_owed:
        post(txn, execution, key, Signal(txn.now))
        return
    execution.permits_owed -= 1
    if execution.permits_owed:
        # It can't ask for the next from here, as that gate may be half-way through a change.
        set_alarm(txn, execution, txn.now)
    else:
        enqueue(txn, execution)
