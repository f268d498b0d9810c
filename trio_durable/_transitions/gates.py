"""Limits and throttles: queues, shared by all executions, that grant by priority.

A limit's permit comes back when its holder leaves. A throttle's comes back ``per`` seconds after
it was granted, so no window of that length ever holds more than the rate.
"""

from collections.abc import Iterable

from .._records import keys
from .._records.execution import Execution, Status, encode_record
from .._records.items import (
    Gate,
    GateWaiter,
    Signal,
    Tie,
    decode_cost,
    decode_gate,
    decode_gate_waiter,
    decode_tie,
)
from .._records.requests import Acquire
from .._stores.interface import Transaction
from ..scheduling._policy import PRIORITIES, Policy
from .basics import enqueue, existing, move_alarm
from .signals import post

# Under a gate's own key:
_QUEUE = b"q"  # + priority + ticket
_SPENT = b"s"  # + expiry + ticket

_POLICY = Policy()
_ROUNDING = 1e-9
_EXPIRIES_PER_SCAN = 32


def acquire(txn: Transaction, execution: Execution, request: Acquire) -> None:
    """Join a gate's queue, and pass at once if there is room."""
    name = (keys.LIMIT if request.per is None else keys.RATE) + keys.digest(request.name)
    gate = _load(txn, name) or Gate(0, None, [0 for _ in PRIORITIES])
    gate.capacity, gate.per = request.capacity, request.per
    place = bytes([request.priority]) + keys.number(txn.tickets.take(txn.now)) + txn.tickets.salt
    waiter = GateWaiter(execution.id, request.key, request.cost)
    txn.put(name + _QUEUE + place, encode_record(waiter))
    gate.waiting[request.priority] += 1
    tie(txn, execution, request.key, Tie(gate=name, place=place))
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


def _load(txn: Transaction, name: bytes) -> Gate | None:
    txn.lock(name)
    data = txn.get(name)
    return decode_gate(data) if data else None


def _admit(txn: Transaction, name: bytes, gate: Gate) -> None:
    """Grant what fits, then store the gate or, if it is unused, delete it."""
    if gate.per is not None:
        _expire(txn, name, gate)
    heads: dict[int, tuple[bytes, bytes]] = {}
    while any(gate.waiting) and gate.used < gate.capacity:
        for priority in PRIORITIES:
            if gate.waiting[priority] and priority not in heads:
                [heads[priority]] = txn.scan(name + _QUEUE + bytes([priority]), limit=1)
        waits = [(level, int.from_bytes(head[0][:8]) / 1e9) for level, head in heads.items()]
        priority, passed_over = _POLICY.choose(waits, txn.now, gate.passed_over)
        ticket, data = heads.pop(priority)
        waiter = decode_gate_waiter(data)
        if gate.used and gate.used + waiter.cost > gate.capacity + _ROUNDING:
            break
        gate.passed_over = passed_over
        gate.waiting[priority] -= 1
        txn.delete(name + _QUEUE + bytes([priority]) + ticket)
        _grant(txn, name, gate, waiter, ticket)
    if gate.per is not None:
        _set_alarm(txn, name, gate)
    if gate.used or any(gate.waiting):
        txn.put(name, encode_record(gate))
    else:
        txn.delete(name)


def _grant(txn: Transaction, name: bytes, gate: Gate, waiter: GateWaiter, ticket: bytes) -> None:
    execution = existing(txn, waiter.id)
    gate.used += waiter.cost
    if gate.per is None:
        txn.put(keys.of(execution.serial, keys.TIE + waiter.key), encode_record(Tie(gate=name)))
    else:
        untie(txn, execution, waiter.key)
        # A cost above the rate passes alone, and keeps the gate shut for longer.
        expiry = txn.now + gate.per * max(1, waiter.cost / gate.capacity)
        txn.put(name + _SPENT + keys.time(expiry) + ticket, encode_record(float(waiter.cost)))
        gate.last_expiry = max(gate.last_expiry, expiry)
    if not execution.permits_owed:
        post(txn, execution, waiter.key, Signal(txn.now))
        return
    execution.permits_owed -= 1
    txn.save(execution)
    if not execution.permits_owed and execution.status is Status.SUSPENDED:
        enqueue(txn, execution)


def _expire(txn: Transaction, name: bytes, gate: Gate) -> None:
    if gate.last_expiry <= txn.now:
        if gate.used:
            txn.clear(name + _SPENT)
        gate.used = 0
        return
    while True:
        for key, data in txn.scan(name + _SPENT, limit=_EXPIRIES_PER_SCAN):
            if keys.time_at_start_of(key) > txn.now:
                return
            txn.delete(name + _SPENT + key)
            gate.used -= decode_cost(data)


def _set_alarm(txn: Transaction, name: bytes, gate: Gate) -> None:
    at = gate.last_expiry if gate.used else None
    if any(gate.waiting):
        [(first, _)] = txn.scan(name + _SPENT, limit=1)
        at = keys.time_at_start_of(first)
    move_alarm(txn, name, gate.alarm_at, at)
    gate.alarm_at = at
