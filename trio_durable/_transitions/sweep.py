"""A worker's round: recover the dead, fire alarms, collect notices, and claim work.

A sweep is one change, so a member that raises, or that the store has no room for, fails it all.
A member that may do so is handed to the worker as a `Chore` instead, to be a change of its own:
a schedule's alarm, whatever has failed before, and everything once a sweep has failed.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple, TypeVar

import attrs
from msgspec.structs import replace

from .._errors import DurableError, StoreError
from .._records import keys
from .._records.execution import Execution, Route, Status, encode_record
from .._records.items import WorkerLoad, WorkerProfile, decode_worker_load
from .._stores.damage import decoded
from .._stores.interface import WORK, Busy, Transaction
from ..scheduling._policy import Policy
from . import activity, held, lifecycle, limiters, schedules, signals, workers
from .basics import find_listed, set_alarm

T = TypeVar("T")

# How long work is left for a less busy worker before anyone may take it.
HANDOFF_SECONDS = 0.25

_POLICY = Policy()
_NOTICES_PER_SWEEP = 2000
_ALARMS_PER_SWEEP = 500
_SHORT_JOURNAL = 32
_MOST_LEFT = 1000
_LONGEST_LAG_SECONDS = 2
# When to look again if another worker is firing the alarms, in case that worker dies.
_LOCKED_OUT_SECONDS = 0.25

_Items = Sequence[tuple[bytes, bytes | None]]

# A ticket, and either a queued execution or the id of one that the worker has in memory.
_Candidate = tuple[int, Execution | str]


@attrs.frozen(kw_only=True)
class Sweep:
    """What a worker can do just now."""

    worker: str
    # Each route that it serves, and the version that it would run.
    routes: Mapping[Route, int]
    load: WorkerLoad
    slots: int
    # Its own idle executions that need a slot again: tickets and ids, for each priority.
    woken: Mapping[int, Sequence[tuple[int, str]]]
    passed_over: int
    # Unless forced, it acts only if something earlier in the transaction made work.
    forced: bool
    # Whether to look for orphans, and whether a worker is known to have come or gone.
    recover: bool
    recount: bool
    # The token and epoch of each execution that it runs. If given, it has lost track of whatever
    # else it owns. An id wouldn't do: it may still run an earlier claim of the same execution.
    in_memory: frozenset[tuple[bytes, int]] | None
    # Whether every member is to be a chore.
    careful: bool = False
    # The chores that have failed, by key, and when to try each again.
    set_aside: Mapping[bytes, float] = attrs.Factory(dict)
    # How many queued executions its last sweep left to workers with other code.
    left: int = 0
    profile: WorkerProfile | None = None
    # Whether to leave the alarms that are due, as urgent work shares the commit.
    brief: bool = False


@attrs.define
class Swept:
    """What a sweep found. A claim comes with the chunks of its journal, if that is short."""

    passed_over: int
    claims: list[tuple[Execution, list[bytes] | None]] = attrs.Factory(list)
    granted: list[str] = attrs.Factory(list)
    notices: list[tuple[str, bytes]] = attrs.Factory(list)
    recovered: list[str] = attrs.Factory(list)
    again_at: float = math.inf
    backlog: bool = True
    has_peers: bool = False
    # Whether a lock kept it from checking what the worker owns.
    lost_track: bool = False
    left: int = 0
    chores: list["Chore"] = attrs.Factory(list)
    # Those whose deadline passed in the queue, with no parent to hear of it.
    timed_out: list[Execution] = attrs.Factory(list)
    # Ids that never started, and how many inputs that were held for each are dropped.
    expired: list[tuple[str, int]] = attrs.Factory(list)
    # What to log of each schedule that dropped ticks.
    dropped: list[str] = attrs.Factory(list)


class Chore(NamedTuple):
    """One member of a sweep. ``key`` is an alarm's, without `keys.ALARM`, or an orphan's serial."""

    key: bytes
    subject: str
    act: Callable[[Transaction, Swept], None]
    # The schedule that it fires, if any.
    schedule: str | None = None


def sweep(txn: Transaction, request: Sweep) -> Swept | None:
    """Do a worker's round, if there may be anything to do."""
    if not request.forced and WORK not in txn.topics:
        return None
    return _never_refused(lambda: _sweep(txn, request))


def do_chore(txn: Transaction, chore: Chore) -> Swept:
    """Do one member of a sweep, unless another worker has since."""
    swept = Swept(0)
    _never_refused(lambda: chore.act(txn, swept))
    return swept


def _never_refused(change: Callable[[], T]) -> T:
    try:
        return change()
    except StoreError:
        raise
    except DurableError as error:
        # Taken for a refusal, it would let the changes that were made before it be committed.
        raise StoreError(f"the store holds something unexpected: {error}") from error


def leave(txn: Transaction, worker: str) -> None:
    """A worker stops in good order."""
    for execution in txn.owned_by(worker):
        lifecycle.release(txn, execution, crashed=False)
    workers.forget(txn, worker)
    _withdraw_load(txn, worker, txn.salvage(keys.WORKER))
    txn.topics.add(WORK)


def _sweep(txn: Transaction, request: Sweep) -> Swept:
    swept = Swept(request.passed_over)
    if request.recover:
        _recover(txn, request, swept)
    if request.recount or swept.recovered:
        workers.forget_loads(txn)
        workers.take_roll(txn, request.profile)
    if (in_memory := request.in_memory) is not None:
        try:
            owned = txn.owned_by(request.worker)
        except Busy:
            owned, swept.lost_track = [], True
        for execution in owned:
            if (execution.token, execution.epoch) not in in_memory:
                lifecycle.release(txn, execution, crashed=False)
    inbox = keys.NOTICE + request.worker.encode()
    earliest, notices, loads = txn.salvage_many(
        [(keys.ALARM, len(request.set_aside) + 1), (inbox, _NOTICES_PER_SWEEP), (keys.WORKER, None)]
    )
    swept.again_at = _next_due(request, earliest)
    if swept.again_at <= txn.now and not request.brief:
        swept.again_at = _fire_alarms(txn, request, swept)
        notices = txn.salvage(inbox, limit=_NOTICES_PER_SWEEP)  # The alarms may have left more.
    if notices:
        _take_notices(txn, request.worker, notices, swept)
    _claim(txn, request, loads, swept)
    return swept


# Orphans.


def _recover(txn: Transaction, request: Sweep, swept: Swept) -> None:
    for orphan in txn.orphans():
        if not (request.careful or orphan.serial in request.set_aside):
            lifecycle.release(txn, orphan, crashed=True)
            swept.recovered.append(orphan.id)
        elif request.set_aside.get(orphan.serial, 0) <= txn.now:
            act = partial(_recover_alone, orphan.id)
            swept.chores.append(Chore(orphan.serial, f"execution {orphan.id!r}", act))


def _recover_alone(id: str, txn: Transaction, swept: Swept) -> None:
    execution = txn.execution(id)
    if execution and execution.owner is not None and txn.dead_workers([execution.owner]):
        lifecycle.release(txn, execution, crashed=True)
        swept.recovered.append(id)


# Alarms. The key of one is its time, its kind and a name.


def _due_at(request: Sweep, alarm: bytes) -> float:
    return request.set_aside.get(alarm) or keys.time_at_start_of(alarm)


def _next_due(request: Sweep, alarms: _Items) -> float:
    """When this worker's next alarm is due, given enough of them to include one not set aside."""
    return min([_due_at(request, alarm) for alarm, _ in alarms]) if alarms else math.inf


def _fire_alarms(txn: Transaction, request: Sweep, swept: Swept) -> float:
    """Fire some of those that are due, and say when to look again."""
    if not txn.try_lock(keys.ALARM):
        return txn.now + _LOCKED_OUT_SECONDS
    aside = request.set_aside
    for alarm, _ in txn.salvage(keys.ALARM, limit=len(aside) + _ALARMS_PER_SWEEP):
        if _due_at(request, alarm) > txn.now:
            continue
        if request.careful or alarm in aside or alarm[8:9] == keys.SCHEDULE:
            swept.chores.append(_alarm_chore(alarm))
        else:
            _fire(alarm, txn, swept)
    return _next_due(request, txn.salvage(keys.ALARM, limit=len(aside) + 1))


def _alarm_chore(alarm: bytes) -> Chore:
    kind, name = alarm[8:9], alarm[9:].decode(errors="replace")
    subject = {
        keys.SCHEDULE: f"schedule {name!r}",
        keys.CHILD: f"the steering of execution {alarm[18:].decode(errors='replace')!r}",
        keys.HELD: f"the input held for {name!r}",
        keys.LATE: "what came for a workflow while it was locked",
        keys.LIMIT: f"the limit whose name has the digest {alarm[9:].hex()}",
        keys.RATE: f"the throttle whose name has the digest {alarm[9:].hex()}",
    }.get(kind, f"execution {name!r}")
    return Chore(
        alarm, subject, partial(_fire_alone, alarm), name if kind == keys.SCHEDULE else None
    )


def _fire_alone(alarm: bytes, txn: Transaction, swept: Swept) -> None:
    if keys.time_at_start_of(alarm) > txn.now:
        return  # The clock has gone back since the sweep. Fired early, the alarm would be lost.
    txn.lock(keys.ALARM)
    # Not `get`, as a damaged alarm is due all the same.
    if any(not rest for rest, _ in txn.salvage(keys.ALARM + alarm, limit=1)):
        _fire(alarm, txn, swept)


def _fire(alarm: bytes, txn: Transaction, swept: Swept) -> None:
    # An alarm whose record is gone, or names another time, would otherwise be due for ever.
    txn.delete(keys.ALARM + alarm)
    kind, name = alarm[8:9], alarm[9:]
    if kind == keys.EXECUTION:
        if unheard := lifecycle.on_alarm(txn, name.decode()):
            swept.timed_out.append(unheard)
    elif kind == keys.CHILD:
        lifecycle.on_child_alarm(txn, name)
    elif kind == keys.HELD:
        if dropped := held.on_alarm(txn, name.decode()):
            swept.expired.append((name.decode(), dropped))
    elif kind == keys.LATE:
        signals.deliver_late(txn, kind + name)
    elif kind in (keys.LIMIT, keys.RATE):
        limiters.on_alarm(txn, kind + name)
    elif line := schedules.on_alarm(txn, name.decode()):
        swept.dropped.append(line)


# Notices and claims.


def _take_notices(txn: Transaction, worker: str, notices: _Items, swept: Swept) -> None:
    prefix = keys.NOTICE + worker.encode()
    for key, id in decoded(prefix, notices, bytes.decode):
        txn.delete(prefix + key)
        serial, wait_key = key[: keys.SERIAL_BYTES], key[keys.SERIAL_BYTES :]
        if id:
            swept.notices.append((id, wait_key))
        elif execution := find_listed(txn, serial, None):  # Its value is damaged.
            swept.notices.append((execution.id, wait_key))
    if len(notices) == _NOTICES_PER_SWEEP:
        swept.again_at = txn.now


def _claim(txn: Transaction, request: Sweep, stored: _Items, swept: Swept) -> None:
    # A damaged load counts as absent, so its worker writes it again.
    loads = {key[8:]: it for key, it in decoded(keys.WORKER, stored, decode_worker_load) if it}
    published = loads.pop(name := request.worker.encode(), None)
    peers = [load for load in loads.values() if load.group == request.load.group]
    swept.has_peers = bool(peers)
    chosen = _choose(txn, request, swept) if request.slots else []
    swept.granted = [item for item in chosen if isinstance(item, str)]
    queued = [item for item in chosen if not isinstance(item, str)]
    mine = _fair_share(txn, queued, request.load, peers)
    if len(mine) < len(queued):
        swept.backlog = True
        swept.again_at = min(swept.again_at, txn.now + HANDOFF_SECONDS)
    if mine and loads and swept.backlog:
        txn.topics.add(WORK)  # Others may have passed over what this one had locked.
    for execution in mine:
        execution.status, execution.owner = Status.RUNNING, request.worker
        execution.version = request.routes[execution.route]
        execution.epoch += 1
        execution.updated_at = txn.now
        set_alarm(txn, execution, None)
    load = request.load
    if mine:
        activity.count(txn, queued=-len(mine))
        journals = _short_journals(txn, mine)
        swept.claims = [(replace(each), journals.get(each.serial)) for each in mine]
        load = replace(load, busy=load.busy + len(mine))
    if published is None or (peers and published != load) or _lags(stored, name):
        _withdraw_load(txn, request.worker, stored)
        txn.put(keys.WORKER + keys.time(txn.now) + name, encode_record(load))


def _lags(loads: _Items, worker: bytes) -> bool:
    """Whether its load is far the oldest, so that PostgreSQL walks many replaced ones after it."""
    oldest, newest = loads[0][0], loads[-1][0]
    lag = keys.time_at_start_of(newest) - keys.time_at_start_of(oldest)
    return oldest.endswith(worker) and lag > _LONGEST_LAG_SECONDS


def _withdraw_load(txn: Transaction, worker: str, loads: _Items) -> None:
    for key, _ in loads:
        if key.endswith(worker.encode()):
            txn.delete(keys.WORKER + key)


def _short_journals(txn: Transaction, executions: list[Execution]) -> dict[bytes, list[bytes]]:
    """By serial. The worker reads the others by itself, and so finds any that is damaged."""
    short = [each.serial for each in executions if each.position < _SHORT_JOURNAL]
    found = txn.salvage_many([(keys.of(serial, keys.JOURNAL), None) for serial in short])
    return {
        serial: [chunk for _, chunk in items if chunk]
        for serial, items in zip(short, found, strict=True)
        if items and all(chunk for _, chunk in items)
    }


def _choose(txn: Transaction, request: Sweep, swept: Swept) -> list[Execution | str]:
    """Fill the slots from the store's queue and the worker's own, by one policy."""
    stored = txn.queued(request.routes.keys(), request.slots + 1 + request.left)
    refused = workers.Refusals(txn, request.worker)
    lanes: dict[int, Iterator[_Candidate]] = {}
    heads: dict[int, _Candidate] = {}
    for priority in {*stored, *request.woken}:
        lane: Iterator[_Candidate] = (
            (e.ticket, e) for e in stored.get(priority, ()) if not refused.leaves(e)
        )
        if priority in request.woken:
            lane = heapq.merge(lane, request.woken[priority], key=itemgetter(0))
        if head := next(lane, None):
            lanes[priority], heads[priority] = lane, head
    chosen: list[Execution | str] = []
    while heads and len(chosen) < request.slots:
        waits = [(priority, head[0] / 1e9) for priority, head in heads.items()]
        priority, swept.passed_over = _POLICY.choose(waits, txn.now, swept.passed_over)
        chosen.append(heads.pop(priority)[1])
        if head := next(lanes[priority], None):
            heads[priority] = head
    swept.backlog = bool(heads)
    if refused.count:
        swept.left = min(refused.count, _MOST_LEFT)
        swept.again_at = min(swept.again_at, txn.now + HANDOFF_SECONDS)
    return chosen


def _fair_share(
    txn: Transaction, queued: list[Execution], load: WorkerLoad, peers: list[WorkerLoad]
) -> list[Execution]:
    """Leave enough for workers that serve the same routes to end up about as busy."""
    share = len(queued)
    while share:
        level = load.busy + share - 1
        room = sum(max(0, min(level, peer.capacity) - peer.busy) for peer in peers)
        if room <= len(queued) - share:
            break
        share -= 1
    if share < len(queued) and _left_too_long(txn, queued[share:]):
        workers.forget_loads(txn)
        return queued
    return queued[:share]


def _left_too_long(txn: Transaction, left: list[Execution]) -> bool:
    return any(execution.updated_at + HANDOFF_SECONDS <= txn.now for execution in left)
