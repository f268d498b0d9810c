"""An engine that loses an execution while it runs it."""

import pytest
import trio

import trio_durable as durable
from tests.internals import WORK, CommitInDoubt, Unavailable, take_from_owner
from tests.support import DAY
from tests.support import work as logged_work


async def test_a_claim_whose_answer_is_lost_is_not_mistaken_for_an_earlier_one(world):
    begun, go_on = trio.Event(), trio.Event()

    @durable.function
    async def slow() -> int:
        begun.set()
        await go_on.wait()
        return 1

    @durable.function
    async def flow(ctx: durable.Context) -> int:
        return await ctx.run(slow)

    def lose_the_answer(change, ids=()):
        del world.store.write
        world.store.write(change, ids)
        raise CommitInDoubt("the connection was cut")

    async with world.engine([flow]) as engine:
        handle = await engine.start("x", flow)
        await begun.wait()
        await trio.sleep(1)
        # As when its lease lapses, and it is the first to find the execution in the queue.
        take_from_owner(world.store, "x")
        world.store.write = lose_the_answer
        world.writer.announce({WORK})
        await trio.sleep(60)
        go_on.set()
        with trio.fail_after(DAY):
            assert await handle.result() == 1


async def test_an_outage_does_not_raise_the_concurrency(world, monkeypatch):
    at_work, peak = 0, 0

    @durable.function
    async def work() -> None:
        nonlocal at_work, peak
        at_work += 1
        peak = max(peak, at_work)
        await trio.sleep(1)
        at_work -= 1

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        for _ in range(8):
            await ctx.run(work)

    def refuse(*_):
        raise Unavailable("the database is down")

    async with world.engine([flow], concurrency=4) as engine:
        handles = [await engine.start(str(n), flow) for n in range(20)]
        for _ in range(3):
            await trio.sleep(2.5)
            with monkeypatch.context() as patch:
                patch.setattr(world.store, "write", refuse)
                await trio.sleep(5)
            await trio.sleep(11)
        for handle in handles:
            await handle.result()
    assert peak == 4


@pytest.mark.parametrize("stored", [True, False])
async def test_a_result_whose_commit_is_in_doubt_does_not_run_again(world, log, stored):
    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        return [await ctx.run(logged_work, label, 1) for label in "ab"]

    def doubt(change, ids=()):
        if "it" not in ids:
            return type(world.store).write(world.store, change, ids)
        del world.store.write
        if stored:
            world.store.write(change, ids)
        raise CommitInDoubt("the connection was cut")

    async with world.engine([flow], dependencies=[log]) as engine:
        await engine.start("it", flow)
        await trio.sleep(0.5)
        world.store.write = doubt
        await trio.sleep(60)
        assert await engine.run("it", flow) == ["a", "b"]
    assert log.begun == ["a", "b"]
