"""A worker's round: recover the dead, fire alarms, collect notices, and claim work."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter

import attrs
from msgspec.structs import replace

from .._errors import DurableError, StoreError
from .._records import keys
from .._records.execution import Execution, Route, Status, encode_record
from .._records.items import WorkerLoad
from .._records.worker import WorkerProfile
from .._stores.interface import WORK, Damaged, Transaction
from ..scheduling._policy import Policy
from . import alarms, lifecycle, workers
from .basics import chunk_key, existing, set_alarm
from .listed import find_listed
from .savepoint import Items, savepoint
from .setbacks import Caution, Problem, reason_for

# How long work is left for a less busy worker before anyone may take it.
HANDOFF_SECONDS = 0.25

_POLICY = Policy()
_NOTICES_PER_SWEEP = 2000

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
    caution: Caution = attrs.Factory(Caution)
    profile: WorkerProfile | None = None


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
    # For `Setbacks.swept`.
    problems: list[Problem] = attrs.Factory(list)
    nominee: bytes | None = None


def sweep(txn: Transaction, request: Sweep) -> Swept | None:
    """Do a worker's round, if there may be anything to do. See `setbacks` for how it may fail."""
    if not request.forced and WORK not in txn.topics:
        return None
    try:
        return _sweep(txn, request)
    except StoreError:
        raise
    except DurableError as error:
        # Taken for a refusal, it would let the changes that were made before it be committed.
        raise StoreError(f"the store holds something unexpected: {error}") from error


def leave(txn: Transaction, worker: str) -> None:
    """A worker stops in good order. Whatever it can't release, others find as an orphan."""
    _release(txn, txn.owned_by(worker), Swept(0), crashed=False)
    workers.forget(txn, worker)
    txn.delete(keys.WORKER + worker.encode())
    txn.topics.add(WORK)


def _sweep(txn: Transaction, request: Sweep) -> Swept:
    swept = Swept(request.passed_over)
    if request.recover:
        swept.recovered = _release(txn, txn.orphans(), swept, crashed=True)
    if request.recount or swept.recovered:
        workers.forget_loads(txn)
        workers.take_roll(txn, request.profile)
    if (in_memory := request.in_memory) is not None:
        lost = [e for e in txn.owned_by(request.worker) if (e.token, e.epoch) not in in_memory]
        _release(txn, lost, swept, crashed=False)
    inbox = keys.NOTICE + request.worker.encode()
    earliest, notices, loads = txn.salvage_many(
        [
            (keys.ALARM, alarms.lookahead(request.caution)),
            (inbox, _NOTICES_PER_SWEEP),
            (keys.WORKER, None),
        ]
    )
    swept.again_at = alarms.next_due(request.caution, earliest)
    if request.caution.blamed is not None:
        alarms.note(txn, request.caution.blamed)
    if swept.again_at <= txn.now:
        swept.again_at, swept.nominee = alarms.fire(txn, request.caution, swept.problems)
        notices = txn.salvage(inbox, limit=_NOTICES_PER_SWEEP)  # The alarms may have left more.
    if notices:
        _take_notices(txn, request.worker, notices, swept)
    _claim(txn, request, workers.loads(loads), swept)
    return swept


def _release(
    txn: Transaction, executions: list[Execution], swept: Swept, *, crashed: bool
) -> list[str]:
    """Take executions from their owners, and give the ids of those that it could."""
    released = []
    for execution in executions:
        try:
            with savepoint(txn) as part:
                lifecycle.release(part, existing(part, execution.id), crashed=crashed)
        except Exception as error:
            swept.problems.append(Problem(f"execution {execution.id!r}", reason_for(error)))
        else:
            released.append(execution.id)
    return released


def _take_notices(txn: Transaction, worker: str, notices: Items, swept: Swept) -> None:
    prefix = keys.NOTICE + worker.encode()
    for key, value in notices:
        txn.delete(prefix + key)
        if (id := _noticed_id(txn, key[: keys.SERIAL_BYTES], value)) is not None:
            swept.notices.append((id, key[keys.SERIAL_BYTES :]))
    if len(notices) == _NOTICES_PER_SWEEP:
        swept.again_at = txn.now


def _noticed_id(txn: Transaction, serial: bytes, value: bytes | None) -> str | None:
    """Whom a notice is for. If its value is damaged, the serial in its key still tells."""
    if value:
        try:
            return value.decode()
        except UnicodeError:
            pass
    execution = find_listed(txn, serial, None)
    return None if execution is None else execution.id


def _claim(txn: Transaction, request: Sweep, loads: dict[bytes, WorkerLoad], swept: Swept) -> None:
    published = loads.pop(request.worker.encode(), None)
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
        journals = iter(_first_chunks(txn, [e for e in mine if e.position == 1]))
        swept.claims = [(replace(e), next(journals) if e.position == 1 else None) for e in mine]
        load = replace(load, busy=load.busy + len(mine))
    if published is None or (peers and published != load):
        txn.put(keys.WORKER + request.worker.encode(), encode_record(load))


def _first_chunks(txn: Transaction, executions: list[Execution]) -> Sequence[bytes | None]:
    try:
        return txn.get_many([chunk_key(each, 1) for each in executions]) if executions else ()
    except Damaged:
        # The worker reads each journal by itself instead, so only the damaged one fails.
        return [None] * len(executions)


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
        workers.forget_loads(txn)
        return queued
    return queued[:share]


def _left_too_long(txn: Transaction, left: list[Execution]) -> bool:
    return any(execution.updated_at + HANDOFF_SECONDS <= txn.now for execution in left)
