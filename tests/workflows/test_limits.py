"""Slots, priorities, limits and throttles."""

from contextlib import aclosing, suppress
from itertools import pairwise

import pytest
import trio

import trio_durable as durable
from tests.support import status, work
from tests.world import crash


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
    assert left_over(world) == []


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


def metered(times):
    @durable.function
    async def call() -> None:
        times.append(trio.current_time())

    @durable.function(name="metered")
    async def flow(ctx: durable.Context) -> None:
        await ctx.run(call).throttle("api", 1, per=10)

    return flow


@pytest.mark.parametrize("linger", [0, 1000])
@pytest.mark.parametrize("obstacle", ["no slot", "no worker"])
async def test_waiters_that_cannot_run_for_a_while_make_no_burst(world, log, obstacle, linger):
    flow = metered(times := [])
    async with world.engine([work], targets=["other"]) as unrelated:
        async with world.engine(
            [flow, work], dependencies=[log], concurrency=1, linger=linger
        ) as engine:
            for number in range(6):
                await engine.start(str(number), flow)
            await trio.sleep(1)
            if obstacle == "no slot":
                await engine.run("hog", work, "hog", 95)
                await trio.sleep(100)
        await trio.sleep(95)
        async with world.engine([flow]):
            await trio.sleep(100)
        await unrelated.purge(older_than=0)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert gaps[0] > 90 and gaps[1:] == pytest.approx([10] * 4, abs=0.1)
    assert left_over(world) == []


async def test_waiters_without_a_worker_do_not_keep_a_throttle_shut(world):
    flow = metered(times := [])
    async with world.engine([flow], targets=["gone"]) as engine:
        for number in range(3):
            await engine.start(str(number), flow).target("gone")
        await trio.sleep(1)
    async with world.engine([flow]) as engine:
        with trio.fail_after(31):
            await engine.run("it", flow)
    assert len(times) == 2


async def test_a_fork_takes_its_permits_in_the_order_of_its_code(world, log):
    @durable.function
    async def flow(ctx: durable.Context, pause: float) -> None:
        async with ctx.limit("outer", 1):
            await ctx.sleep(pause)
            async with ctx.limit("inner", 1):
                await ctx.run(work, ctx.id)

    async with world.engine([flow], dependencies=[log]) as engine:
        await engine.run("source", flow, 0)
        await engine.start("rival", flow, 10)
        await trio.sleep(1)
        with trio.fail_after(60):
            await (await engine.fork("source", "fork", before="0.4")).result()
        await engine.purge(older_than=0)
    assert log.done == ["source", "rival", "fork"]
    assert left_over(world) == []


async def test_a_fork_does_not_undo_a_resize(world, log):
    @durable.function
    async def flow(ctx: durable.Context, size: int) -> None:
        async with ctx.limit("printer", size):
            await ctx.run(work, ctx.id, 10)

    async with world.engine([flow], dependencies=[log]) as engine:
        await engine.run("source", flow, 5)
        await engine.start("holder", flow, 1)
        await trio.sleep(1)
        fork = await engine.fork("source", "fork", before="0.2")
        await trio.sleep(1)
        assert log.begun == ["source", "holder"]
        await fork.result()


@pytest.mark.filterwarnings("ignore:Async generator")
async def test_a_limit_in_an_abandoned_generator_blocks_with_the_remedy(world):
    @durable.function
    async def flow(ctx: durable.Context, careful: bool) -> None:
        async def pages():
            async with ctx.limit(ctx.id, 1):
                yield

        if careful:
            async with aclosing(pages()) as generator:
                await anext(generator)
        else:
            await anext(pages())
        async with ctx.limit(ctx.id, 1):
            pass

    async with world.engine([flow]) as engine:
        await engine.run("careful", flow, True)
        with pytest.raises(durable.Blocked, match="aclosing"), trio.fail_after(60):
            await engine.run("careless", flow, False)


def left_over(world):
    """All that is stored, but for the counts of activity, which outlast a purge."""
    everything = world.store.read(lambda reader: reader.scan(b""))
    return [item for item in everything if not item[0].startswith(b"M")]
