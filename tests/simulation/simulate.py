"""One seeded run of several real engines on one store, with faults and then without."""

import contextlib
import logging
import tempfile
from random import Random

import pytest
import trio
import trio.testing

import trio_durable as durable
from tests.generated.programs import is_expected, seen
from trio_durable._api.runtime import open_runtime
from trio_durable._records.execution import FINAL
from trio_durable._steps.threads import Threads
from trio_durable._stores.interface import ORPHANS
from trio_durable._stores.lmdb import LmdbStore
from trio_durable._transitions import lifecycle
from trio_durable._worker.options import Options
from trio_durable._workflow import turns
from trio_durable.testing import replay

from .faults import FaultyWriter, virtual_thread
from .referee import Referee
from .scenario import tenant
from .scenarios import SCENARIOS

# Virtual seconds with faults, and then without. Nothing polls, so a lost wake-up is a hang.
STORM = 40
CALM = 20_000


def simulate(seed, scenarios=SCENARIOS):
    """Give the violations, the faults that were injected, and a log of the commits."""
    seen.traces.clear()
    seen.attempts.clear()
    with (
        seeded(seed),
        tempfile.TemporaryDirectory() as path,
        contextlib.closing(LmdbStore(path, throwaway=True)) as store,
    ):
        simulation = Simulation(Random(seed), scenarios)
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
        patch.setattr("trio_durable.scheduling._gate.perf_counter", lambda: 1.0)
        patch.setattr(lifecycle, "CHILDREN_AT_ONCE", 1)
        patch.setattr(Threads, "_keep_thread", virtual_thread)
        patch.setattr(logging.getLogger("trio_durable"), "disabled", True)
        yield


class Simulation:
    def __init__(self, random, scenarios):
        self.kinds = scenarios
        self.functions = [fn for each in scenarios for fn in each.functions]
        self.older = [fn for each in scenarios for fn in each.older or each.functions]
        self.random = random
        self.referee = Referee()

    async def run(self, store):
        async with trio.open_nursery() as disk:
            self.writer = FaultyWriter(store, self.random, self.referee, disk)
            async with (
                open_runtime(self.writer, Options(propagate=[tenant])) as runtime,
                trio.open_nursery() as workers,
            ):
                self.client = durable.Engine(runtime)
                self.scenarios = [each(self) for each in self.kinds]
                for _ in range(self.random.randint(1, 3)):
                    workers.start_soon(self.work)
                async with trio.open_nursery() as clients:
                    for scenario in self.scenarios:
                        clients.start_soon(scenario.drive)
                    await trio.sleep(STORM)
                    self.writer.fault_rate = 0
                    # A scenario may still be waiting for an execution whose child is a suspect.
                    await trio.sleep(CALM / 20)
                    await self.resume_suspects()
                await trio.sleep(CALM)
                await self.resume_suspects()
                await trio.sleep(CALM)
                await self.judge()
                workers.cancel_scope.cancel()

    async def work(self):
        random, writer = self.random, self.writer
        while True:
            is_old = writer.fault_rate and random.random() < 0.3
            options = Options(
                self.older if is_old else self.functions,
                propagate=[tenant],
                linger=random.choice([0, 0.5, 5]),
                concurrency=random.choice([1, 2, 1000]),
                grace=random.choice([0, 5]),
                threads=random.choice([1, 2]),
                dependencies=self.scenarios,
            )
            options.intercept = self.around_step
            with contextlib.suppress(durable.StoreError):
                async with open_runtime(writer, options) as runtime:
                    writer.runtimes[runtime.batcher] = runtime
                    await trio.sleep(random.uniform(0, 2 * STORM))
                    if not (writer.fault_rate or is_old):
                        await trio.sleep_forever()
            writer.announce({ORPHANS})
            await trio.sleep(random.choice([0.01, 1, 4]))

    def around_step(self, attempt, code):
        if attempt.fn.on_loop:  # A plain step reports from its thread.
            self.step_begins(attempt)
        return code()

    def step_begins(self, attempt):
        self.referee.step_begins(attempt, self.writer.stored(attempt.execution.id))

    async def resume_suspects(self):
        """So many crashes in a row can get an innocent execution blocked."""
        async for each in self.client.executions(status="blocked"):
            if self.writer.stored(each.id).crashes.count:
                await self.client.resume(each.id)

    async def judge(self):
        expect = self.referee.expect
        async for each in self.client.executions():
            if each.status not in FINAL:
                expect(False, "everything finishes", each.id, each.status, each.blocked_reason)
                continue
            handle = await self.client.get(each.id)
            try:
                await handle.result()
                code = [fn for fn in self.functions if fn.name == each.function]
                await replay(code, await handle.history())
            except Exception as error:
                may_end_so = is_expected(error) or any(
                    scenario.may_end_with(each.id, error) for scenario in self.scenarios
                )
                expect(may_end_so, "it ends as its code says", each.id, error)
        for scenario in self.scenarios:
            await scenario.judge()
