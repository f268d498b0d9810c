"""One seeded run of several real engines on one store, with faults and then without."""

import contextlib
import logging
import tempfile
from random import Random

import pytest
import trio
import trio.testing

import trio_durable as durable
from tests.generated.programs import TOPICS, interpret, is_expected, seen
from trio_durable._api.runtime import open_runtime
from trio_durable._records.execution import FINAL
from trio_durable._steps import runners
from trio_durable._steps.info import attempt_of
from trio_durable._steps.threads import Thread
from trio_durable._stores.interface import ORPHANS
from trio_durable._stores.lmdb import LmdbStore
from trio_durable._worker.options import Options
from trio_durable._workflow import turns
from trio_durable.testing import replay

from . import workloads
from .faults import FaultyWriter, in_virtual_thread
from .referee import Referee

# Virtual seconds with faults, and then without. Nothing polls, so a lost wake-up is a hang.
STORM = 40
CALM = 20_000
MESSAGES = 4
RELAYS = ("relay-a", "relay-b")


def simulate(seed):
    """Give the violations, the faults that were injected, and a log of the commits."""
    seen.traces.clear()
    seen.attempts.clear()
    with (
        seeded(seed),
        tempfile.TemporaryDirectory() as path,
        contextlib.closing(LmdbStore(path, throwaway=True)) as store,
    ):
        simulation = Simulation(Random(seed))
        trio.run(simulation.run, store, clock=trio.testing.MockClock(autojump_threshold=0))
    return simulation.referee.violations, simulation.writer.injected, simulation.writer.log


@contextlib.contextmanager
def seeded(seed):
    with pytest.MonkeyPatch.context() as patch:
        # Trio has no public way to seed its scheduler. These are the names that pytest-trio sets.
        patch.setattr("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)
        patch.setattr("trio._core._run._r", Random(seed))
        patch.setattr("os.urandom", Random(seed).randbytes)
        patch.setattr(turns, "perf_counter", lambda: 0)
        patch.setattr(runners, "perf_counter", lambda: 0)
        patch.setattr(Thread, "run", in_virtual_thread)
        patch.setattr(logging.getLogger("trio_durable"), "disabled", True)
        yield


async def persist(request):
    """Repeat a request until it is acknowledged, as a careful client does."""
    while True:
        with contextlib.suppress(durable.StoreError):
            return await request()
        await trio.sleep(0.1)


class Simulation:
    def __init__(self, random):
        self.random = random
        self.referee = Referee()

    async def run(self, store):
        async with trio.open_nursery() as disk:
            self.writer = FaultyWriter(store, self.random, self.referee, disk)
            async with (
                open_runtime(self.writer, Options()) as runtime,
                trio.open_nursery() as workers,
            ):
                self.client = durable.Engine(runtime)
                for _ in range(self.random.randint(1, 3)):
                    workers.start_soon(self.work)
                async with trio.open_nursery() as clients:
                    clients.start_soon(self.feed_relays)
                    clients.start_soon(persist, lambda: self.client.start("crowd", workloads.crowd))
                    for number in range(self.random.randint(1, 3)):
                        clients.start_soon(self.run_program, f"program-{number}")
                    await trio.sleep(STORM)
                    self.writer.fault_rate = 0
                await trio.sleep(CALM)
                await self.resume_suspects()
                await trio.sleep(CALM)
                await self.judge()
                workers.cancel_scope.cancel()

    async def work(self):
        random, writer = self.random, self.writer
        while True:
            options = Options(
                workloads.functions,
                linger=random.choice([0, 0.5, 5]),
                concurrency=random.choice([1, 2, 1000]),
                grace=random.choice([0, 5]),
                threads=random.choice([1, 2]),
                dependencies=[workloads.Witness(lambda info: self.step_begins(attempt_of(info)))],
            )
            options.around_step = self.around_step
            with contextlib.suppress(durable.StoreError):
                async with open_runtime(writer, options) as runtime:
                    writer.runtimes[runtime.batcher] = runtime
                    await trio.sleep(random.uniform(0, 2 * STORM))
                    if not writer.fault_rate:
                        await trio.sleep_forever()
            writer.announce({ORPHANS})
            await trio.sleep(random.choice([0.01, 1, 4]))

    def around_step(self, attempt, code):
        if attempt.fn.is_async:  # The others report from their threads.
            self.step_begins(attempt)
        return code()

    def step_begins(self, attempt):
        self.referee.step_begins(attempt, self.writer.stored(attempt.execution.id))

    async def feed_relays(self):
        client, senders = self.client, list(RELAYS) * MESSAGES
        await persist(lambda: client.start("collector", workloads.collector, senders, []))
        for id in RELAYS:
            await persist(lambda id=id: client.start(id, workloads.relay, MESSAGES))
        for n, id in enumerate(senders):
            await trio.sleep(self.random.choice([0, 0.005, 0.5, 1, 5]))
            try:
                await persist(lambda n=n, id=id: client.send(id, "numbers", n, key=str(n)))
            except durable.Conflict as ended_early:
                self.referee.expect(False, "each message arrives once, in order", ended_early)

    async def run_program(self, id):
        client, random, program = self.client, self.random, workloads.program(self.random)
        await persist(lambda: client.start(id, interpret, program, id))
        for n in range(random.randint(0, 3)):
            await trio.sleep(random.choice([0, 0.5, 2]))
            send = lambda n=n: client.send(id, TOPICS[n % 2], n, key=str(n))  # noqa: E731
            requests = [send, send, lambda: client.resolve(id, "answer", 42)]
            with contextlib.suppress(durable.Conflict):
                await persist(random.choice([*requests, lambda: client.cancel(id)]))

    async def resume_suspects(self):
        """So many crashes in a row can get an innocent execution blocked."""
        async for each in self.client.executions(status="blocked"):
            if self.writer.stored(each.id).crashes:
                await self.client.resume(each.id)

    async def judge(self):
        expect = self.referee.expect
        async for each in self.client.executions():
            if each.status not in FINAL:
                expect(False, "everything finishes", each.id, each.status, each.blocked_reason)
                continue
            handle = await self.client.get(each.id)
            try:
                result = await handle.result()
                await replay(workloads.functions, await handle.history())
            except Exception as error:
                expect(is_expected(error), "it ends as its code says", each.id, error)
            else:
                whole = each.id != "collector" or result == list(range(len(RELAYS) * MESSAGES))
                expect(whole, "each message arrives once, in order", result)
        bugs = [i for runs in seen.traces.values() for r in runs for i in r.items if i[2] == "BUG"]
        expect(not bugs, "no fault shows in workflow code", bugs[:1])
