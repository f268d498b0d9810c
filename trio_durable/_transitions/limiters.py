"""Limits and throttles: queues, shared by all executions, that grant by priority.

A limit's permit comes back when its holder leaves. A throttle's comes back ``per`` seconds after
its call started. A waiter may be slow to run once it is woken, so a throttle only invites it, and
decides when it comes: invitations can't pile up into a burst, and an unanswered one just expires.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from .._records import keys
from .._records.execution import FINAL, Execution, Status, encode_record
from .._records.items import (
    PASSED,
    Charge,
    Cleanup,
    Holder,
    KeyTurns,
    Limiter,
    LimiterWaiter,
    OwedPermit,
    Signal,
    decode_charge,
    decode_holder,
    decode_key_turns,
    decode_limiter,
    decode_limiter_waiter,
    decode_owed_permit,
    decode_signal,
)
from .._records.journal import Called, Entry, Kind, OutcomeKind, Released, Settled
from .._records.requests import Acquire
from .._stores.damage import exists, is_stand_in, load, load_all
from .._stores.interface import Reader, Transaction
from .._values import plain
from ..scheduling._policy import PRIORITIES, Policy
from .basics import (
    add_cleanup,
    cleanups_of,
    enqueue,
    find_cleanup,
    glance,
    groups_under,
    is_locked,
    move_alarm,
    remove_cleanup,
    set_alarm,
    set_status,
)
from .signals import post

_POLICY = Policy()

_TICKET_BYTES = 12
# The length of a place in a limit's queue, but for the digest of a key.
_UNKEYED = 1 + 8 + _TICKET_BYTES

_ROUNDING = 1e-9

_EXPIRIES_PER_SCAN = 32
_IDS_SHOWN = 20
# Waiters that another session keeps locked are passed over, up to so many, and soon tried again.
_MOST_PASSED = 100
_LOCKED_SECONDS = 0.25


def acquire(txn: Transaction, execution: Execution, request: Acquire) -> bool:
    """Join a limiter's queue, and pass at once if there is room. Say whether any still wait."""
    name, limiter = _open(txn, request)
    limiter.capacity, limiter.per = request.capacity, request.per
    _admit(txn, name, limiter, present=_join(txn, name, limiter, execution, request))
    return any(limiter.waiting)


def accept(txn: Transaction, execution: Execution, request: Acquire) -> None:
    """An invited call is ready to start. If the room has gone, it gets its old place back."""
    answer = keys.of(execution.serial, request.key)
    stored = txn.get(answer)
    if not stored or (invitation := decode_signal(stored).data) == PASSED:
        return
    name, limiter = _open(txn, request)
    _refund(txn, name, limiter, invitation)
    _expire(txn, name, limiter)
    ticket = _ticket_of(invitation)
    if _may_start(limiter, request.cost):
        _charge(txn, name, limiter, Charge(request.cost, started=True), ticket)
        txn.put(answer, encode_record(Signal(txn.now, data=PASSED)))
    else:
        txn.delete(answer)
        _join(txn, name, limiter, execution, request, ticket)
    _admit(txn, name, limiter)


def queue_with_permits(txn: Transaction, execution: Execution, history: Sequence[Entry]) -> None:
    """Queue a fork or a retry, once it has the permits that its history says it holds.

    It asks for them one at a time, in the order that its code did, so it can't cause a deadlock
    that the code wouldn't.
    """
    held: dict[str, Called] = {}
    for entry in history:
        if isinstance(entry, Settled) and entry.ending is OutcomeKind.VALUE:
            if isinstance(call := history[entry.called], Called) and call.kind is Kind.LIMIT:
                held[call.id] = call
        elif isinstance(entry, Released):
            held.pop(entry.id, None)
    if not held:
        enqueue(txn, execution)
        return
    set_status(txn, execution, Status.SUSPENDED)
    for number, call in enumerate(reversed(held.values()), 1):
        asked = plain(call.arguments)
        permit = OwedPermit(
            keys.reply(call.id), call.name, asked["n"], asked.get("fair_by"), call.id
        )
        txn.put(_owed_key(execution, number), encode_record(permit))
    execution.holds = replace(execution.holds, permits_owed=len(held))
    ask_for_owed(txn, execution)


def ask_for_owed(txn: Transaction, execution: Execution) -> None:
    """Ask for the next owed permit. An old history doesn't resize a limit that is in use."""
    key = _owed_key(execution, execution.holds.permits_owed)
    stored = txn.get(key)
    assert stored is not None
    permit = decode_owed_permit(stored)
    txn.delete(key)
    set_alarm(txn, execution, None)
    request = Acquire(
        permit.key,
        permit.name,
        execution.priority,
        permit.capacity,
        fair_by=permit.fair_by,
        call_id=permit.call_id,
    )
    name, limiter = _open(txn, request)
    _join(txn, name, limiter, execution, request)
    _admit(txn, name, limiter)


def leave_queues(txn: Transaction, execution: Execution) -> None:
    """Give up every place, as a permit would lie idle. Its next run asks again."""
    places = [(key, each) for key, each in cleanups_of(txn, execution) if each and each.place]
    for key, _ in places:
        remove_cleanup(txn, execution, key)
    leave(txn, execution, places)


def move_places(txn: Transaction, execution: Execution) -> None:
    """Move each of its places to its present priority, with the time that it has waited."""
    priority, moved = execution.priority, set()
    for key, cleanup in cleanups_of(txn, execution):
        if cleanup is None or (old := cleanup.place) is None or old[0] == priority:
            continue
        name = cleanup.limiter
        limiter = _load(txn, name)
        if limiter and (waiter := load(txn, name + keys.QUEUE + old, decode_limiter_waiter)):
            _dequeue(txn, name, limiter, old)
            place = _take_place(txn, name, limiter, priority, _ticket_in(old), old[_UNKEYED:])
            txn.put(name + keys.QUEUE + place, encode_record(waiter))
            limiter.waiting[priority] += 1
            _store(txn, name, limiter)
            new = replace(cleanup, place=place)
            txn.put(keys.of(execution.serial, keys.CLEANUP + key), encode_record(new))
            moved.add(name)
    # Only now, as a grant changes the cleanups. A cheaper call may have come to a throttle's head.
    for name in sorted(moved):
        on_alarm(txn, name)


def give_up(txn: Transaction, execution: Execution, key: bytes) -> None:
    """Give up the permit, grant or place that is under a reply key, if there is one."""
    txn.delete(keys.of(execution.serial, key))
    if cleanup := find_cleanup(txn, execution, key):
        remove_cleanup(txn, execution, key)
        leave(txn, execution, [(key, cleanup)])


def leave(
    txn: Transaction, execution: Execution, cleanups: Iterable[tuple[bytes, Cleanup | None]]
) -> None:
    """Give up permits and places, all before any is granted again, so none returns to its giver.

    Each cleanup comes with its reply key, and is None if it is damaged.
    """
    limiters: dict[bytes, Limiter | None] = {}
    for key, cleanup in cleanups:
        holder = keys.HOLDER + execution.serial + key
        each = cleanup or _find_permit(txn, holder)
        if each is None or each.child is not None:
            continue
        if each.limiter not in limiters:
            limiters[each.limiter] = _load(txn, each.limiter)
        if (limiter := limiters[each.limiter]) is None:
            continue
        if each.place is None:
            txn.delete(each.limiter + holder)
            limiter.used = max(limiter.used - 1, 0)
        elif exists(txn, each.limiter + keys.QUEUE + each.place):
            _dequeue(txn, each.limiter, limiter, each.place)
    for name, limiter in limiters.items():
        if limiter is not None:
            _admit(txn, name, limiter)


def on_alarm(txn: Transaction, name: bytes) -> None:
    """Some of a throttle's permits have come back, or a waiter may no longer be locked."""
    if limiter := _load(txn, name):
        _admit(txn, name, limiter)


def _find_permit(txn: Transaction, holder: bytes) -> Cleanup | None:
    """What a damaged cleanup said, if it was for a permit."""
    held = (
        name
        for name in groups_under(txn, keys.LIMIT, keys.DIGEST_BYTES)
        if exists(txn, name + holder)
    )
    return next((Cleanup(limiter=name) for name in held), None)


def _owed_key(execution: Execution, number: int) -> bytes:
    return keys.of(execution.serial, keys.OWED + keys.number(number))


def _load(txn: Transaction, name: bytes) -> Limiter | None:
    txn.lock(name)
    stored = load_all(txn, name + keys.LIMITER, decode_limiter)
    return stored[-1][1] or _rebuild(txn, name) if stored else None


def _store(txn: Transaction, name: bytes, limiter: Limiter) -> None:
    """Replace a limiter's record or, if it is unused, delete it."""
    for time, _ in txn.salvage(name + keys.LIMITER):
        txn.delete(name + keys.LIMITER + time)
    if limiter.used or any(limiter.waiting):
        txn.put(name + keys.LIMITER + keys.time(txn.now), encode_record(limiter))


def _rebuild(txn: Transaction, name: bytes) -> Limiter:
    """Count a damaged limiter's holders and waiters. It is strict until a caller sizes it."""
    limiter = Limiter(1, None if name.startswith(keys.LIMIT) else 1, [0 for _ in PRIORITIES])
    limiter.used = len(txn.salvage(name + keys.HOLDER))
    for place, _ in txn.salvage(name + keys.QUEUE):
        limiter.waiting[place[0]] += 1
    txn.clear(name + keys.CHARGE)
    return limiter


def _open(txn: Transaction, request: Acquire) -> tuple[bytes, Limiter]:
    name = (keys.LIMIT if request.per is None else keys.RATE) + keys.digest(request.name)
    limiter = _load(txn, name) or Limiter(request.capacity, request.per, [0 for _ in PRIORITIES])
    limiter.name = request.name
    return name, limiter


def _join(
    txn: Transaction,
    name: bytes,
    limiter: Limiter,
    execution: Execution,
    request: Acquire,
    ticket: bytes | None = None,
) -> LimiterWaiter:
    ticket = ticket or keys.number(txn.tickets.take(txn.now)) + txn.tickets.salt
    digest = b"" if request.fair_by is None else keys.digest(request.fair_by)
    place = _take_place(txn, name, limiter, request.priority, ticket, digest)
    waiter = LimiterWaiter(execution.id, request.key, request.cost, request.call_id)
    txn.put(name + keys.QUEUE + place, encode_record(waiter))
    limiter.waiting[request.priority] += 1
    add_cleanup(txn, execution, request.key, Cleanup(limiter=name, place=place))
    return waiter


def _dequeue(txn: Transaction, name: bytes, limiter: Limiter, place: bytes) -> None:
    txn.delete(name + keys.QUEUE + place)
    limiter.waiting[place[0]] -= 1
    _give_place_back(txn, name, place)


def _admit(
    txn: Transaction, name: bytes, limiter: Limiter, present: LimiterWaiter | None = None
) -> None:
    """Grant what fits, and store the limiter.

    The ``present`` waiter is running just now, so it needs no invitation.
    """
    if limiter.per is not None:
        _expire(txn, name, limiter)
    heads: dict[int, tuple[bytes, LimiterWaiter | None]] = {}
    locked: list[bytes] = []
    while limiter.used < limiter.capacity and _find_heads(txn, name, limiter, heads, locked):
        waits = [(priority, _joined_at(place)) for priority, (place, _) in heads.items()]
        priority, passed_over = _POLICY.choose(waits, txn.now, limiter.passed_over)
        place, waiter = heads.pop(priority)
        cost = waiter.cost if waiter else 0
        if limiter.used and limiter.used + cost > limiter.capacity + _ROUNDING:
            break
        if waiter and is_locked(txn, waiter.id):
            locked.append(place)
            continue
        limiter.passed_over = passed_over
        _dequeue(txn, name, limiter, place)
        _serve(limiter, place)
        execution = txn.execution(waiter.id) if waiter else None
        if not waiter or not execution or execution.status in FINAL or is_stand_in(execution):
            continue  # Its records are damaged or lost, so it would never give a permit back.
        if limiter.per is None:
            limiter.used += cost
            _give_permit(txn, name, execution, waiter)
        else:
            remove_cleanup(txn, execution, waiter.key)
            starts = waiter == present
            key = _charge(txn, name, limiter, Charge(cost, starts), place[1:])
            post(txn, execution, waiter.key, Signal(txn.now, data=PASSED if starts else key))
    at = _window_alarm(txn, name, limiter) if limiter.per is not None and limiter.used else None
    if locked:
        at = min(at or math.inf, txn.now + _LOCKED_SECONDS)
    move_alarm(txn, name, limiter.alarm_at, at)
    limiter.alarm_at = at
    _store(txn, name, limiter)


def _find_heads(
    txn: Transaction,
    name: bytes,
    limiter: Limiter,
    heads: dict[int, tuple[bytes, LimiterWaiter | None]],
    locked: list[bytes],
) -> bool:
    """Fill in each priority's first waiter past the ``locked`` places. Say whether any is left."""
    for priority in PRIORITIES:
        if limiter.waiting[priority] and priority not in heads:
            level = bytes([priority])
            after = max((place[1:] for place in locked if place[0] == priority), default=None)
            first = load_all(
                txn, name + keys.QUEUE + level, decode_limiter_waiter, after=after, limit=1
            )
            if first:
                heads[priority] = level + first[0][0], first[0][1]
            elif after is None:
                limiter.waiting[priority] = 0
    return bool(heads) and len(locked) < _MOST_PASSED


def _give_permit(
    txn: Transaction, name: bytes, execution: Execution, waiter: LimiterWaiter
) -> None:
    key = waiter.key
    holder = Holder(execution.id, waiter.call_id)
    txn.put(name + keys.HOLDER + execution.serial + key, encode_record(holder))
    txn.put(keys.of(execution.serial, keys.CLEANUP + key), encode_record(Cleanup(limiter=name)))
    if not execution.holds.permits_owed:
        post(txn, execution, key, Signal(txn.now))
        return
    execution.holds = replace(execution.holds, permits_owed=execution.holds.permits_owed - 1)
    if execution.holds.permits_owed:
        # It can't ask for the next from here, as that limiter may be half-way through a change.
        set_alarm(txn, execution, txn.now)
    else:
        enqueue(txn, execution)


# Places. A queue is served in order of place. A throttle's is the priority and a ticket. A limit's
# is the priority, a *turn*, a ticket and, if the waiter has a ``fair_by`` key, the key's digest.
#
# A key's waiters take turns two apart, and a key with none waiting takes the turn after the one
# last served. So it goes between the waiters of any backlog, and a stream of new keys still moves
# the turns on and can't starve that backlog. Waiters without a key count as one key.


def _take_place(
    txn: Transaction, name: bytes, limiter: Limiter, priority: int, ticket: bytes, digest: bytes
) -> bytes:
    """The place of a new waiter. ``digest`` is that of its ``fair_by`` key, if it has one."""
    level = bytes([priority])
    if limiter.per is not None:
        return level + ticket
    turn = limiter.served.get(priority, 0) + 1
    if not digest:
        turn = limiter.unkeyed[priority] = max(turn, limiter.unkeyed.get(priority, 0) + 2)
        return level + keys.number(turn) + ticket
    key = name + keys.TURNS + level + digest
    taken = load(txn, key, decode_key_turns) or KeyTurns(0, 0)
    # The key that was served last has just had its turn, so others that come go first.
    turn = max(turn + (digest == limiter.served_key), taken.latest + 2)
    txn.put(key, encode_record(KeyTurns(taken.waiting + 1, turn)))
    return level + keys.number(turn) + ticket + digest


def _give_place_back(txn: Transaction, name: bytes, place: bytes) -> None:
    """A waiter has left the queue. Its key leaves nothing behind once it has no others."""
    if len(place) > _UNKEYED:
        key = name + keys.TURNS + place[:1] + place[_UNKEYED:]
        taken = load(txn, key, decode_key_turns)
        if taken and taken.waiting > 1:
            txn.put(key, encode_record(KeyTurns(taken.waiting - 1, taken.latest)))
        else:
            txn.delete(key)


def _serve(limiter: Limiter, place: bytes) -> None:
    """The first waiter of a priority has had its turn."""
    if limiter.per is None:
        # One that was passed over while it was locked has an earlier turn.
        limiter.served[place[0]] = max(int.from_bytes(place[1:9]), limiter.served.get(place[0], 0))
        limiter.served_key = place[_UNKEYED:]


def _joined_at(place: bytes) -> float:
    """When the waiter joined the queue."""
    return int.from_bytes(_ticket_in(place)[:8]) / 1e9


def _ticket_in(place: bytes) -> bytes:
    return place[:_UNKEYED][-_TICKET_BYTES:]


# A throttle's window: what has started in the last ``per`` seconds, and who is invited to.


def _charge(txn: Transaction, name: bytes, limiter: Limiter, new: Charge, ticket: bytes) -> bytes:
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


def _ticket_of(key: bytes) -> bytes:
    """The ticket that a charge was made with."""
    return key[8:]


def _refund(txn: Transaction, name: bytes, limiter: Limiter, key: bytes) -> None:
    """Take a charge back, unless it has expired."""
    if old := load(txn, name + keys.CHARGE + key, decode_charge):
        _drop_charge(txn, name, limiter, key, old)


def _may_start(limiter: Limiter, cost: float) -> bool:
    """Whether there is room, if those who are only invited don't count."""
    return limiter.started <= _ROUNDING or limiter.started + cost <= limiter.capacity + _ROUNDING


def _expire(txn: Transaction, name: bytes, limiter: Limiter) -> None:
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
            _drop_charge(txn, name, limiter, key, old or Charge(0, started=False))
    limiter.used = limiter.started = 0


def _window_alarm(txn: Transaction, name: bytes, limiter: Limiter) -> float:
    """When there may be room for a waiter or, with none, when the window is empty."""
    if not any(limiter.waiting):
        return limiter.last_expiry
    [(first, _)] = txn.salvage(name + keys.CHARGE, limit=1)
    return keys.time_at_start_of(first)


def _drop_charge(txn: Transaction, name: bytes, limiter: Limiter, key: bytes, old: Charge) -> None:
    txn.delete(name + keys.CHARGE + key)
    limiter.used -= old.cost
    limiter.started -= old.cost * old.started


# Who holds a limit's permits, and who waits for them.


class LimitUsage(NamedTuple):
    """A limit or, with ``per``, a throttle, which has no holders."""

    name: str
    capacity: float
    per: float | None
    used: float
    waiting: int
    # The ids of the first few, once for each permit or place. Higher priorities wait in front.
    holders: list[str]
    waiters: list[str]


def usage(reader: Reader, name: str) -> LimitUsage | None:
    """The limit with this name, if it is in use, with its first few holders and waiters."""
    return _usage(reader, keys.LIMIT + keys.digest(name))


def in_use(reader: Reader, limit: int = 100) -> list[LimitUsage]:
    """Up to ``limit`` of the limits and throttles that are in use, sorted by name."""
    found = (
        key
        for kind in (keys.LIMIT, keys.RATE)
        for key in groups_under(reader, kind, keys.DIGEST_BYTES)
    )
    usages = (_usage(reader, key) for key in islice(found, limit))
    return sorted(filter(None, usages), key=lambda each: each.name)


def _usage(reader: Reader, key: bytes) -> LimitUsage | None:
    stored = load_all(reader, key + keys.LIMITER, decode_limiter)
    if not (limiter := stored and stored[-1][1]):
        return None
    waiters: list[str] = []
    for priority in sorted(PRIORITIES, reverse=True):
        if limiter.waiting[priority] and (room := _IDS_SHOWN - len(waiters)):
            queue = key + keys.QUEUE + bytes([priority])
            places = load_all(reader, queue, decode_limiter_waiter, limit=room)
            waiters += [waiter.id for _, waiter in places if waiter]
    holders = [holder.id for holder in _holders(reader, key, _IDS_SHOWN)]
    waiting = sum(limiter.waiting)
    return LimitUsage(
        limiter.name, limiter.capacity, limiter.per, limiter.used, waiting, holders, waiters
    )


def _holders(reader: Reader, key: bytes, most: int | None) -> list[Holder]:
    found = load_all(reader, key + keys.HOLDER, decode_holder, limit=most)
    return [holder for _, holder in found if holder]


def holders_that_wait(txn: Transaction, execution: Execution, request: Acquire) -> list[str]:
    """The holders of a limit that this request waits for, if they all may be waiting for it.

    That is so if each is the execution itself or an ancestor that awaits it. Branches that only
    queue behind their siblings don't count, because those give their permits back.
    """
    if execution.origin.parent is None and execution.holds.cleanups < 2:
        return []
    key = keys.LIMIT + keys.digest(request.name)
    line = _line_of(txn, execution)
    if not any(holder.id in line for holder in _holders(txn, key, 1)):
        return []
    cleanup = find_cleanup(txn, execution, request.key)
    if cleanup is None or cleanup.place is None:
        return []
    holders = _holders(txn, key, None)
    if all(holder.id in line for holder in holders) and any(
        holder.id != execution.id or _encloses(holder.call_id, request.call_id)
        for holder in holders
    ):
        return sorted({holder.id for holder in holders})
    return []


def _line_of(txn: Transaction, execution: Execution) -> set[str]:
    """The ids of an execution and of the ancestors that await it."""
    line = {execution.id}
    while (link := execution.origin.parent) and link.id not in line:
        parent = glance(txn, link.id)
        if parent is None or parent.token != link.token:
            break
        line.add(parent.id)
        execution = parent
    return line


def _encloses(holder: str, waiter: str) -> bool:
    """Whether one call was made later in another's branch, or in a branch that it then started."""
    if not holder or not waiter:
        return True
    branch, _, number = holder.rpartition(".")
    if not waiter.startswith(branch + "."):
        return False
    return int(waiter[len(branch) + 1 :].partition(".")[0]) > int(number)
