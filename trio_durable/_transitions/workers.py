"""What the store keeps for each worker: its profile, its load, its notices and its refusals.

During a deploy, workers with different code serve the same functions. Nothing reliable says whose
code differs, so a worker whose run blocks *refuses* the execution, and the others get to try.
"""

import os
import socket
from collections.abc import Iterable
from functools import cached_property

from msgspec.structs import replace

from .._records import keys
from .._records.execution import Execution, Route, encode_record
from .._records.items import (
    Death,
    WorkerProfile,
    decode_death,
    decode_worker_profile,
)
from .._stores.damage import load, load_all
from .._stores.interface import WORK, Busy, Reader, Transaction
from .basics import enqueue, groups_under

_NAME_BYTES = 16
_DEATHS_KEPT = 50
_DEATHS_SHOWN_SECONDS = 86400


def own_profile(name: str, routes: Iterable[Route], concurrency: int, now: float) -> WorkerProfile:
    """The profile of a worker that is starting in this process."""
    return WorkerProfile(
        name=name,
        host=socket.gethostname().encode(errors="replace").decode(),
        pid=os.getpid(),
        started_at=now,
        concurrency=concurrency,
        routes=tuple(sorted(routes)),
    )


def profiles(reader: Reader) -> list[WorkerProfile]:
    """The profile of each worker, including any whose death nobody has noticed yet."""
    return [each for _, each in load_all(reader, keys.PROFILE, decode_worker_profile) if each]


def any_started_since(reader: Reader, route: Route, time: float) -> bool:
    """Whether a worker has begun to serve a route since then, perhaps with other code."""
    return any(each.started_at > time and route in each.routes for each in profiles(reader))


def deaths(reader: Reader) -> list[Death]:
    """The latest deaths that were noticed in the last day."""
    since = keys.time(reader.now - _DEATHS_SHOWN_SECONDS)
    return [each for _, each in load_all(reader, keys.DEATH, decode_death, after=since) if each]


def forget_loads(txn: Transaction) -> None:
    """Drop every load, as some may be of dead or stuck workers. The others write theirs again."""
    if txn.try_lock(keys.WORKER) and txn.clear(keys.WORKER):
        txn.topics.add(WORK)


def forget(txn: Transaction, worker: str) -> None:
    """Delete the notices and profile of a worker that has ended."""
    txn.clear(keys.NOTICE + worker.encode())
    txn.delete(keys.PROFILE + worker.encode())


def take_roll(txn: Transaction, own: WorkerProfile | None) -> None:
    """Store this worker's profile if it is missing, and delete what dead workers have left."""
    stored = dict(txn.salvage(keys.PROFILE))
    if own is not None and stored.get(own.name.encode()) != (record := encode_record(own)):
        txn.put(keys.PROFILE + own.name.encode(), record)
    noticed = [key.removeprefix(keys.NOTICE) for key in groups_under(txn, keys.NOTICE, _NAME_BYTES)]
    names = {name.decode(errors="replace") for name in (*stored, *noticed)}
    for worker in txn.dead_workers(names) if names else ():
        # A worker whose lease has lapsed can come back, and then needs the notices of whatever it
        # still owns. So it must own nothing, and notices that come after that check must stay.
        prefix = keys.NOTICE + worker.encode()
        notices = txn.salvage(prefix)
        if not _may_own(txn, worker):
            _record_death(txn, worker.encode())
            for key, _ in notices:
                txn.delete(prefix + key)


def _may_own(txn: Transaction, worker: str) -> bool:
    try:
        return bool(txn.owned_by(worker))
    except Busy:
        return True


def _record_death(txn: Transaction, worker: bytes) -> None:
    if profile := load(txn, keys.PROFILE + worker, decode_worker_profile):
        txn.put(keys.DEATH + keys.time(txn.now) + worker, encode_record(Death(profile, txn.now)))
        for key, _ in txn.salvage(keys.DEATH)[:-_DEATHS_KEPT]:
            txn.delete(keys.DEATH + key)
    txn.delete(keys.PROFILE + worker)


def pass_on(txn: Transaction, execution: Execution) -> bool:
    """The owner's code can't go on. Queue the execution if a live worker has yet to refuse it."""
    assert execution.owner is not None
    live = _live(txn)
    refusers = {execution.owner, *execution.mending.refused_by} & {each.name for each in live}
    execution.mending = replace(execution.mending, refused_by=tuple(sorted(refusers)))
    txn.save(execution)
    if passed := execution.owner in refusers and _has_taker(execution, live):
        enqueue(txn, execution, keep_place=True)
    return passed


class Refusals:
    """Tells one sweep which queued executions its worker must leave to others, and counts them."""

    def __init__(self, txn: Transaction, worker: str) -> None:
        self.count = 0
        self._txn = txn
        self._worker = worker

    @cached_property
    def _live(self) -> list[WorkerProfile]:
        return _live(self._txn)

    def leaves(self, execution: Execution) -> bool:
        """Whether it has refused the execution. With nobody left to try, it runs it, to block."""
        left = self._worker in execution.mending.refused_by and _has_taker(execution, self._live)
        self.count += left
        return left


def _live(txn: Transaction) -> list[WorkerProfile]:
    known = profiles(txn)
    dead = txn.dead_workers([each.name for each in known])
    return [each for each in known if each.name not in dead]


def _has_taker(execution: Execution, live: Iterable[WorkerProfile]) -> bool:
    refusers, route = execution.mending.refused_by, execution.route
    return any(each.name not in refusers and route in each.routes for each in live)
