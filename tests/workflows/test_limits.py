"""Slots, priorities, limits and throttles."""

from contextlib import suppress

import pytest
import trio

import trio_durable as durable
from tests.world import crash

from .support import status, work


@durable.function
async def hold(ctx: durable.Context, label: str, seconds: float, fail: bool = False) -> None:
    async with ctx.limit("printer", 1):
        await ctx.run(work, label)
        await ctx.sleep(seconds)
        if fail:
            raise ValueError


async def test_a_parent_awaits_its_child_with_one_slot(world, log):
    @durable.function
    async def parent(ctx: durable.Context) -> str:
        return await ctx.rpc(work, "child")

    async with world.engine([parent, work], dependencies=[log], concurrency=1) as engine:
        assert await engine.run("it", parent) == "child"


async def test_a_limit_holds_over_a_sleep_and_a_crash_and_goes_by_priority(world, log):
    async with world.engine([hold], dependencies=[log]) as engine:
        await engine.start("first", hold, "first", 100)
        await trio.sleep(1)
        await engine.start("low", hold, "low", 1).priority(0)
        await engine.start("high", hold, "high", 1).priority(10)
        await trio.sleep(1)
        crash(engine)
    async with world.engine([hold], dependencies=[log]) as engine:
        await trio.sleep(90)
        assert log.done == ["first"] and await status(engine, "high") == "suspended"
        await engine.run("low", hold, "low", 1)
    assert log.done == ["first", "high", "low"]


@pytest.mark.parametrize("ending", ["fail", "cancel", "time out", "terminate"])
async def test_a_permit_returns_and_the_parent_wakes_however_its_holder_ends(world, log, ending):
    @durable.function
    async def parent(ctx: durable.Context) -> None:
        with suppress(ValueError, trio.TooSlowError, durable.ExecutionCancelled):
            await ctx.rpc(hold, "holder", 100, True).timeout(50 if ending == "time out" else 999)
        await ctx.rpc(hold, "next", 0)

    async with world.engine([parent, hold], dependencies=[log]) as engine:
        handle = await engine.start("it", parent)
        await trio.sleep(10)
        if ending in ("cancel", "terminate"):
            await getattr(engine, ending)((await handle.history())[0].child_id)
        with trio.fail_after(100 if ending == "fail" else 50):
            await handle.result()
        await trio.sleep(1)
        await engine.purge(older_than=0)
    assert log.done == ["holder", "next"]
    assert world.store.read(lambda reader: reader.scan(b"")) == []


async def test_a_throttle_is_shared_and_weighted(world):
    times, began = [], trio.current_time()

    @durable.function
    async def call() -> None:
        times.append(trio.current_time() - began)

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        for _ in range(3):
            await ctx.run(call).throttle("api", 4, per=60, cost=2)

    async with world.engine([flow]) as one, world.engine([flow]) as other:
        handle = await one.start("one", flow)
        await other.run("other", flow)
        await handle.result()
    assert times == pytest.approx([0, 0, 60, 60, 120, 120], abs=0.1)


@durable.function(retry=durable.Retry(on=OSError, initial=1.5, jitter=False))
async def flaky(info: durable.Info) -> None:
    await work(info, f"urgent attempt {info.attempt}")
    if info.attempt == 1:
        raise OSError


@durable.function
async def urgent(ctx: durable.Context) -> None:
    await ctx.run(flaky)
    await ctx.sleep(1.5)
    await ctx.run(work, "urgent after a timer")
    await ctx.promise("go", None)
    await ctx.rpc(work, "urgent child")


@pytest.mark.slow
async def test_an_urgent_execution_takes_the_next_slot_each_time(world, log):
    async with world.engine() as client:
        for first in range(0, 10_000, 500):
            async with trio.open_nursery() as nursery:
                for n in range(first, first + 500):
                    nursery.start_soon(client.start(f"low-{n}", work, str(n), 1).priority, 1)
        queued = [each.id.removeprefix("low-") async for each in client.executions()]

    options = {"dependencies": [log], "concurrency": 1}
    async with world.engine([work, urgent], **options) as engine:
        await trio.sleep(1.5)
        await engine.start("it", urgent).priority(9)
        await engine.start("elsewhere", work, "elsewhere").target("other")
        await trio.sleep(5)
        crash(engine)
    async with world.engine([work], dependencies=[log], targets=["other"]) as other:
        assert await other.run("elsewhere", work, "elsewhere") == "elsewhere"
        await other.resolve("it", "go", None)
    async with world.engine([work, urgent], **options) as engine:
        await engine.run("it", urgent)

    places = [place for place, label in enumerate(log.begun) if label.startswith("urgent")]
    assert places[:3] == [2, 5, 8] and places[3] <= 13
    lows = list(dict.fromkeys(label for label in log.begun if label.isdigit()))
    assert lows == queued[: len(lows)]
