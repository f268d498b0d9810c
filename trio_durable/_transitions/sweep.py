"""A worker's round: recover the dead, fire alarms, collect notices, and claim work."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter

import attrs
from msgspec.structs import replace

from .._records import keys
from .._records.execution import Execution, Route, Status, encode_record
from .._records.items import WorkerLoad, decode_worker_load
from .._stores.interface import WORK, Transaction
from ..scheduling._policy import Policy
from . import lifecycle, limiters, schedules
from .basics import chunk_key, set_alarm

# How long work is left for a less busy worker before anyone may take it.
PATIENCE = 0.25

_POLICY = Policy()
_ALARMS_PER_SWEEP = 500
_NOTICES_PER_SWEEP = 2000
_SERIAL_BYTES = 12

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


@attrs.define
class Swept:
    """What a sweep found. A claim comes with its journal if that is a single entry."""

    passed_over: int
    claims: list[tuple[Execution, bytes | None]] = attrs.Factory(list)
    granted: list[str] = attrs.Factory(list)
    notices: list[tuple[str, bytes]] = attrs.Factory(list)
    recovered: list[str] = attrs.Factory(list)
    again_at: float = math.inf
    backlog: bool = True
    has_peers: bool = False


def sweep(txn: Transaction, request: Sweep) -> Swept | None:
    """Do a worker's round, if there may be anything to do."""
    if not request.forced and WORK not in txn.topics:
        return None
    swept = Swept(request.passed_over)
    if request.recover:
        _recover(txn, swept)
    if request.recount or swept.recovered:
        _forget_workers(txn)
    if request.in_memory is not None:
        for execution in txn.owned_by(request.worker):
            if (execution.token, execution.epoch) not in request.in_memory:
                lifecycle.release(txn, execution, crashed=False)
    _fire_alarms(txn, swept)
    _take_notices(txn, request.worker, swept)
    _claim(txn, request, swept)
    return swept


def leave(txn: Transaction, worker: str) -> None:
    """A worker stops in good order."""
    for execution in txn.owned_by(worker):
        lifecycle.release(txn, execution, crashed=False)
    txn.clear(keys.NOTICE + worker.encode())
    txn.delete(keys.WORKER + worker.encode())
    txn.topics.add(WORK)


def _recover(txn: Transaction, swept: Swept) -> None:
    orphans = txn.orphans()
    for owner in {execution.owner for execution in orphans if execution.owner}:
        txn.clear(keys.NOTICE + owner.encode())
    for execution in orphans:
        lifecycle.release(txn, execution, crashed=True)
        swept.recovered.append(execution.id)


def _forget_workers(txn: Transaction) -> None:
    """Some may be dead or stuck. The others write their load again when they hear of this."""
    if txn.try_lock(keys.WORKER) and txn.clear(keys.WORKER):
        txn.topics.add(WORK)


def _fire_alarms(txn: Transaction, swept: Swept) -> None:
    limit = 1
    while first := txn.scan(keys.ALARM, limit=limit):
        swept.again_at = keys.time_at_start_of(first[0][0])
        if swept.again_at > txn.now:
            return
        if not txn.try_lock(keys.ALARM):
            swept.again_at = txn.now + PATIENCE  # In case the worker that is at it dies.
            return
        if limit > 1:
            break
        limit = _ALARMS_PER_SWEEP
    for key, _ in first:
        if keys.time_at_start_of(key) > txn.now:
            break
        kind, name = key[8:9], key[9:]
        if kind == keys.EXECUTION:
            lifecycle.on_alarm(txn, name.decode())
        elif kind == keys.RATE:
            limiters.on_alarm(txn, kind + name)
        else:
            schedules.on_alarm(txn, name.decode())
    if first:
        rest = txn.scan(keys.ALARM, limit=1)
        swept.again_at = keys.time_at_start_of(rest[0][0]) if rest else math.inf


def _take_notices(txn: Transaction, worker: str, swept: Swept) -> None:
    prefix = keys.NOTICE + worker.encode()
    for key, id in txn.scan(prefix, limit=_NOTICES_PER_SWEEP):
        txn.delete(prefix + key)
        swept.notices.append((id.decode(), key[_SERIAL_BYTES:]))
    if len(swept.notices) == _NOTICES_PER_SWEEP:
        swept.again_at = txn.now


def _claim(txn: Transaction, request: Sweep, swept: Swept) -> None:
    loads = {name: decode_worker_load(data) for name, data in txn.scan(keys.WORKER)}
    published = loads.pop(request.worker.encode(), None)
    peers = [load for load in loads.values() if load.group == request.load.group]
    swept.has_peers = bool(peers)
    chosen = _choose(txn, request, swept) if request.slots else []
    swept.granted = [item for item in chosen if isinstance(item, str)]
    queued = [item for item in chosen if not isinstance(item, str)]
    mine = _fair_share(txn, queued, request.load, peers)
    if len(mine) < len(queued):
        swept.backlog = True
        swept.again_at = min(swept.again_at, txn.now + PATIENCE)
    if mine and loads and swept.backlog:
        txn.topics.add(WORK)  # Others may have passed over what this one had locked.
    for execution in mine:
        execution.status, execution.owner = Status.RUNNING, request.worker
        execution.version = request.routes[execution.route]
        execution.epoch += 1
        execution.updated_at = txn.now
        set_alarm(txn, execution, None)
    fresh = [execution for execution in mine if execution.position == 1]
    journals = iter(txn.get_many([chunk_key(execution, 1) for execution in fresh]) if fresh else ())
    swept.claims = [(replace(e), next(journals) if e.position == 1 else None) for e in mine]
    load = replace(request.load, busy=request.load.busy + len(mine))
    if published is None or (peers and published != load):
        txn.put(keys.WORKER + request.worker.encode(), encode_record(load))


def _choose(txn: Transaction, request: Sweep, swept: Swept) -> list[Execution | str]:
    """Fill the slots from the store's queue and the worker's own, by one policy."""
    stored = txn.queued(request.routes.keys(), request.slots + 1)
    lanes: dict[int, Iterator[_Candidate]] = {}
    heads: dict[int, _Candidate] = {}
    for priority in {*stored, *request.woken}:
        lane: Iterator[_Candidate] = ((e.ticket, e) for e in stored.get(priority, ()))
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
        _forget_workers(txn)
        return queued
    return queued[:share]


def _left_too_long(txn: Transaction, left: list[Execution]) -> bool:
    return any(execution.updated_at + PATIENCE <= txn.now for execution in left)
