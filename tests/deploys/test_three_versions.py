"""Three versions of one shop are deployed in turn, under load, with kills and no operator."""

import contextlib
import itertools
import random
import signal

import pytest
import trio

import trio_durable as durable
from tests.programs import worker
from tests.storm.effects import EffectLog

from . import v1, v2, v3

RELEASES = [
    (v1, v1.checkout, "USD"),
    (v2, v2.checkout, "EUR"),
    (v3, v3.purchase, "GBP"),
]
ORDERS_PER_STAGE = 8


class Shop:
    def __init__(self, engine):
        self.engine = engine
        self.chance = random.Random(1)
        self.numbers = itertools.count(1)
        self.expected = {}
        self.owed = []

    async def trade(self, *releases):
        """Take orders through these releases' code, and move half of the open ones on."""
        for _ in range(ORDERS_PER_STAGE):
            module, workflow, currency = self.chance.choice(releases)
            id = str(number := next(self.numbers))
            self.expected[id] = [f"charge {number} {currency}", f"ship {number}"]
            await self.engine.start(id, workflow, module.Order(number))
            self.owed += [(id, "packed"), (id, "delivered")]
        self.chance.shuffle(self.owed)
        await self.deliver(len(self.owed) // 2)

    async def blocked(self):
        """Those that are blocked, once the workers have nothing left to do."""
        with trio.fail_after(60):
            while True:
                listed = [each async for each in self.engine.executions()]
                if not {"queued", "running"} & {each.status for each in listed}:
                    return [each.id for each in listed if each.status == "blocked"]
                await trio.sleep(0.05)

    async def deliver(self, count):
        for _ in range(count):
            await self.engine.resolve(*self.owed.pop(), None)


@pytest.mark.slow
async def test_nothing_stays_blocked_and_no_recorded_step_repeats(location, tmp_path):
    store = f"{location}&lease=2" if location.startswith("postgresql:") else location
    log = EffectLog(tmp_path / "effects")

    async def hire(release):
        functions = f"{release[0].__name__}:functions"
        process = worker(store, functions, "--linger=0", EFFECTS=log.path)
        return await trio.to_thread.run_sync(processes.enter_context, process)

    async def kill_one_at_work(workers):
        start = log.size()
        with trio.move_on_after(0.3):
            while log.size() == start:
                await trio.sleep(0.002)
        at_work = {each.pid for each in log.events(start)}
        victim = max(workers, key=lambda each: each.pid in at_work)
        victim.kill()
        workers.remove(victim)

    with contextlib.closing(log), contextlib.ExitStack() as processes:
        async with durable.open_engine(store) as engine:
            shop = Shop(engine)
            old = [await hire(RELEASES[0]) for _ in range(2)]
            await shop.trade(RELEASES[0])
            for before, release in itertools.pairwise(RELEASES):
                new = [await hire(release)]
                await shop.trade(before, release)
                await kill_one_at_work(old)
                new.append(await hire(release))
                await shop.trade(before, release)
                await kill_one_at_work(new)
                await shop.trade(before, release)
                new.append(await hire(release))
                for _ in range(3):
                    await shop.trade(before, release)
                    # Asked now, as the next worker to start would try them again.
                    assert await shop.blocked() == []
                old[0].send_signal(signal.SIGTERM)
                await trio.to_thread.run_sync(old[0].communicate)
                old = new
            await shop.deliver(len(shop.owed))
            with trio.fail_after(60):
                results = {id: await (await engine.get(id)).result() for id in shop.expected}
        events = log.events()

    for id, receipts in results.items():
        # A step that a kill cut off runs again, but none runs after the run that was recorded.
        last_runs = {each.what: each.receipt for each in events if each.order == id}
        assert list(last_runs.values()) == receipts
        assert [what for what in last_runs if what != "screen"] == shop.expected[id]
    assert len({each.pid for each in events}) >= 5
