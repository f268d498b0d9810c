"""Worker processes on one store, which are killed and paused while customers keep them busy."""

import multiprocessing
import os
import random
import signal
from collections import Counter

import trio

import trio_durable as durable

from . import flows
from .audit import audit
from .customers import Customers
from .effects import EffectLog

LEASE = 0.5
WORKERS = 3
CUSTOMERS = 6
KILLS_PER_PAUSE = 5

# Its server has imported everything and opened no store, so a new worker costs only a fork.
processes = multiprocessing.get_context("forkserver")


class Storm:
    def __init__(self, store, directory, seed, bug):
        self._has_leases = store.startswith("postgresql:")
        self._store = f"{store}&lease={LEASE}" if self._has_leases else store
        self._arguments = self._store, directory, bug
        self._log = EffectLog(directory / "effects")
        self._seed = seed
        self._chance = random.Random(seed)
        self._workers = []
        self._paused = set()
        self.violations = []
        self.counts = Counter()

    async def run(self, kills, patience):
        """Kill so many workers, then give what is left ``patience`` seconds to finish."""
        async with durable.open_engine(self._store) as engine:
            customers, finished = Customers(engine, self._log), False
            try:
                for _ in range(WORKERS):
                    self._hire()
                async with trio.open_nursery() as outer:
                    outer.start_soon(customers.resume_the_blamed)
                    async with trio.open_nursery() as nursery:
                        for n in range(CUSTOMERS):
                            chance = random.Random(f"{self._seed} {n}")
                            nursery.start_soon(customers.shop, f"order {n}", chance)
                        await self._rage(kills)
                        customers.closing = True
                        outer.cancel_scope.deadline = trio.current_time() + patience
                    self._log.add("closing")
                    await customers.collect_walk_ins()
                    finished = True
                    outer.cancel_scope.cancel()
            finally:
                for worker in self._workers[:]:
                    self._kill(worker)
        if not finished:
            self.violations.append(f"everything finishes: not in {patience} s")
        self._judge(customers)

    def _judge(self, customers):
        # Workers take orders to the last. Those that came after the closing aren't followed up.
        events = self._log.events()
        self._log.close()
        closing = next((n for n, each in enumerate(events) if each.kind == "closing"), len(events))
        events = [
            each
            for n, each in enumerate(events)
            if not hasattr(each, "order")
            or each.order in customers.calls
            or (each.kind == "acknowledged" and n < closing)
        ]
        self.violations += customers.violations
        self.violations += audit(events, customers.calls, has_leases=self._has_leases)
        steps = [each for each in events if each.kind == "step"]
        runs = Counter((each.order, each.label, each.attempt) for each in steps)
        self.counts.update(
            orders=len(customers.calls),
            steps=len(steps),
            reruns=len(steps) - len(runs),
            resumed=customers.resumed,
        )

    async def _rage(self, kills):
        async with trio.open_nursery() as nursery:
            for n in range(kills):
                if n % KILLS_PER_PAUSE == 0 and not self._paused:
                    await nursery.start(self._pause, await self._catch_in_fan_out())
                self._kill(await self._choose_victim())
                self.counts["kills"] += 1
                self._hire()

    async def _choose_victim(self):
        """Wait for some work to be done, however slow the machine, then mostly pick its doer."""
        start, wanted = self._log.size(), self._chance.randrange(200, 6000)
        with trio.move_on_after(1):
            while self._log.size() < start + wanted:
                await trio.sleep(0.005)
        await trio.sleep(self._chance.uniform(0, 0.01))
        running = {each.pid: each for each in self._workers if each not in self._paused}
        busy = [running[each.pid] for each in self._log.events(start) if each.pid in running]
        anyone = self._chance.choice(list(running.values()))
        return busy[-1] if self._chance.random() < 0.7 and busy else anyone

    async def _catch_in_fan_out(self):
        """A worker with steps in its queue for threads, if one soon has any."""
        start = self._log.size()
        with trio.move_on_after(1):
            while True:
                await trio.sleep(0.005)
                events = self._log.events(start)
                pids = {each.pid for each in events if getattr(each, "label", "") == "book 1"}
                for worker in self._workers:
                    if worker.pid in pids:
                        return worker
        return self._chance.choice(self._workers)

    async def _pause(self, worker, task_status):
        seconds = LEASE * self._chance.choice([0.1, 0.9, 3, 3])
        self.counts.update(pauses=1, long_pauses=seconds > LEASE)
        self._paused.add(worker)
        self._signal(worker, signal.SIGSTOP)
        task_status.started()
        await trio.sleep(seconds)
        self._log.add("resumed", worker=worker.pid)
        self._signal(worker, signal.SIGCONT)
        # It stays out of harm's way for long enough to do harm of its own.
        await trio.sleep(0.2)
        self._paused.remove(worker)

    def _hire(self):
        worker = processes.Process(target=flows.work, args=self._arguments)
        worker.start()
        self._workers.append(worker)

    def _signal(self, worker, number):
        if worker.is_alive():
            os.kill(worker.pid, number)

    def _kill(self, worker):
        self._signal(worker, signal.SIGKILL)
        worker.join()
        if worker.exitcode != -signal.SIGKILL:
            self.violations.append(f"a worker stays up: one left with status {worker.exitcode}")
        self._workers.remove(worker)
        worker.close()
