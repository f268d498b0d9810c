"""A real store, behind a disk and a network that misbehave as the seed says."""

import math
from collections import Counter

import outcome
import trio

from tests.world import Retimed
from trio_durable import StoreError
from trio_durable._commit.writer import Writer, commit
from trio_durable._records.execution import FINAL
from trio_durable._records.requests import Ack, PutQuestion, Send
from trio_durable._stores.interface import ORPHANS, WORK, Busy, CommitInDoubt
from trio_durable._transitions import queries

EPOCH = 2e9
# Those of a worker, and those that a client meets too.
WORKERS_FAULTS = ("crash before", "crash after", "stall", "late answer")
FAULTS = (*WORKERS_FAULTS, "failure", "lost answer", "jump", "lock")


class Locked:
    """A transaction as on PostgreSQL, when another session keeps some executions locked."""

    def __init__(self, txn, ids):
        self._txn, self._ids = txn, ids

    def __getattr__(self, name):
        return getattr(self._txn, name)

    def execution(self, id):
        if id in self._ids:
            raise Busy(id)
        return self._txn.execution(id)

    def save(self, execution):
        self.execution(execution.id)
        self._txn.save(execution)

    def owned_by(self, worker):
        return [self.execution(each.id) for each in self._txn.owned_by(worker)]

    def orphans(self):
        return [each for each in self._txn.orphans() if each.id not in self._ids]

    def queued(self, routes, limit):
        lanes = self._txn.queued(routes, limit + len(self._ids)).items()
        return {n: (each for each in lane if each.id not in self._ids) for n, lane in lanes}


class Leased(Retimed):
    """The workers in ``lapsed`` look dead to the others, as when a lease runs out."""

    def __init__(self, store, clock):
        super().__init__(store, clock)
        self.lapsed = []
        self.locked = []
        self._lapses = Counter()

    def lapse(self, worker):
        self.lapsed.append(worker)
        self._lapses[worker] += 1

    def tenure(self, worker):
        return None if worker in self.lapsed else self._lapses[worker]

    def write(self, change, ids=()):
        def with_lapsed(txn):
            dead = txn.orphans
            txn.orphans = lambda: dead() + [e for w in self.lapsed for e in txn.owned_by(w)]
            gone = txn.dead_workers
            txn.dead_workers = lambda names: gone(names) | {*names} & {*self.lapsed}
            return change(Locked(txn, self.locked) if self.locked else txn)

        return super().write(with_lapsed, ids)


async def virtual_thread(threads):
    """Stands in for `Threads._keep_thread`. The queue is real, and the work takes time."""
    with trio.CancelScope(shield=True):
        while call := threads._take(trio.CancelScope()):
            await trio.sleep(0.002)
            result = outcome.capture(call.context.run, call.work)
            await trio.sleep(0.4)
            threads._finish(call, result)
    threads.post(threads._thread_ended)


def addressee(command):
    """The execution that a command is sent to, if any."""
    if isinstance(command, PutQuestion):
        return command.question.id
    return command.id if isinstance(command, Send) else None


class FaultyWriter(Writer):
    def __init__(self, store, random, referee, nursery):
        super().__init__(Leased(store, self.now))
        self.runtimes = {}
        self.injected = Counter()
        self.log = []
        self.fault_rate = random.choice([0.02, 0.1, 0.25])
        self._faults = random.sample(FAULTS, random.randint(1, len(FAULTS)))
        self._skew = EPOCH
        self._random = random
        self._referee = referee
        self._nursery = nursery

    def now(self):
        return self._skew + trio.lowlevel.current_clock().current_time()

    def stored(self, id):
        if execution := self.store.read(lambda reader: reader.execution(id)):
            self._referee.follow_retry(execution, self._journal)
        return execution

    def _journal(self, execution):
        return self.store.read(lambda reader: [e for _, e in queries.entries(reader, execution)])

    def submit(self, member, batch):
        self._nursery.start_soon(self._carry, member, batch)

    async def _carry(self, member, batch):
        with trio.CancelScope(shield=True):
            random, runtime = self._random, self.runtimes.get(member)
            fault = random.choice(self._faults) if random.random() < self.fault_rate else None
            if runtime is None and fault in WORKERS_FAULTS:
                fault = None
            self.injected[fault] += 1
            await trio.sleep(random.choice([0.001, 0.001, 0.01, 0.3]))
            if fault == "jump":
                self._jump(random.choice([-5, -0.5, 2, 3600]))
            elif fault == "lock":
                self._nursery.start_soon(self._lock)
            elif fault == "stall":
                await self._stall(runtime)

            topics = set() if fault in ("failure", "crash before") else self._write(batch)
            self.log.append((self.now(), fault, batch.ids))
            self.announce(topics, but=[member])
            await trio.sleep(random.choice([0, 0, 0.01]))
            if fault in ("failure", "lost answer"):
                error = (StoreError if fault == "failure" else CommitInDoubt)("injected")
                batch.results, batch.swept = [error] * len(batch.operations), batch.sweep and error
            elif fault in ("crash before", "crash after"):
                batch.results = [StoreError("dead")] * len(batch.operations)
                runtime.halt()
            elif fault == "late answer":
                await self._stall(runtime)
            member.committed(batch, topics, True)

    def _write(self, batch):
        requests = [getattr(each, "keywords", {}).get("request") for each in batch.operations]
        before = [request and self.stored(request.id) for request in requests]
        topics = commit(self.store, [batch])
        for request, stored, result in zip(requests, before, batch.results, strict=True):
            if isinstance(result, Ack):
                self._referee.committed(request, stored)
            elif request and isinstance(result, Busy):
                is_own = str(result) in {request.id, *map(addressee, request.commands)}
                self._referee.expect(is_own, "a lock holds up only its own", request.id, result)
        for result in *batch.results, batch.swept:
            failed = isinstance(result, StoreError) and not isinstance(result, Busy)
            self._referee.expect(not failed, "no write raises", result)
        return topics

    async def _lock(self):
        """Keep a quarter of the live executions locked for a while."""
        stored = self.store.read(lambda reader: reader.executions(limit=200))
        live = [each.id for each in stored if each.status not in FINAL]
        ids = self._random.sample(live, math.ceil(len(live) / 4))
        self.store.locked += ids
        await trio.sleep(self._random.choice([0.05, 1, 4]))
        for id in ids:
            self.store.locked.remove(id)
        self.announce({WORK, ORPHANS})  # In place of the engines' poll.

    async def _stall(self, runtime):
        self.store.lapse(name := runtime.worker.name)
        self.announce({ORPHANS}, but=[runtime.batcher])
        await trio.sleep(self._random.choice([0.005, 0.5, 20]))
        self.store.lapsed.remove(name)

    def _jump(self, seconds):
        self._skew += seconds
        for runtime in self.runtimes.values():
            if runtime.timers.next_due < math.inf:
                runtime.timers.clock_jumped()
