"""Workers with different code serve one function, and each execution finds code that fits."""

from collections import Counter

import pytest
import trio

import trio_durable as durable
from tests.support import status, work
from tests.world import crash

runs = Counter()


@pytest.fixture(autouse=True)
def _no_runs_yet():
    runs.clear()


@durable.function(name="signup")
async def old(ctx: durable.Context) -> int:
    runs["old", ctx.id] += 1
    return sum([await ctx.receive("points", int) for _ in range(3)])


@durable.function(name="signup")
async def new(ctx: durable.Context) -> int:
    if await ctx.patched("screening"):
        await ctx.run(work, ctx.id)
    return sum([await ctx.receive("points", int) for _ in range(3)])


async def begin(world, log, workflow, ids):
    async with world.engine([workflow], dependencies=[log], linger=0) as engine:
        for id in ids:
            await engine.start(id, workflow)
        await trio.sleep(1)
    runs.clear()


async def test_old_code_tries_each_execution_once_and_leaves_it_to_the_new(world, log, caplog):
    ids = list(map(str, range(20)))
    await begin(world, log, new, ids)
    async with world.engine([new], linger=0), world.engine([old], linger=0) as stale:
        for points in (1, 2, 3):
            for id in ids:
                await stale.send(id, "points", points)
            await trio.sleep(5)
        assert [await (await stale.get(id)).result() for id in ids] == [6] * 20
    assert set(runs.values()) == {1}
    assert sorted(log.begun) == sorted(ids)
    assert "ERROR" not in [each.levelname for each in caplog.records]


async def test_it_blocks_once_every_live_worker_has_refused_it(world, log, caplog):
    await begin(world, log, new, ["it"])
    async with world.engine([old]) as first, world.engine([old]), world.engine([old]):
        await first.send("it", "points", 1)
        await trio.sleep(100)
        assert await status(first) == "blocked" and runs["old", "it"] == 3
        assert caplog.text.count("'it' is blocked") == 1
        async with world.engine([new]) as fresh:
            for points in (2, 3):
                await first.send("it", "points", points)
            assert await (await fresh.get("it")).result() == 6
    assert runs["old", "it"] == 3


async def test_what_waits_for_a_busy_worker_holds_up_nothing_else(world, log):
    ids = list(map(str, range(10)))
    await begin(world, log, new, ids)
    options = {"dependencies": [log], "concurrency": 1}
    async with world.engine([new, work], **options) as fresh:
        await fresh.start("long", work, "long", 1000)
        async with world.engine([old], concurrency=1) as stale:
            for id in ids:
                await stale.send(id, "points", 1)
            await trio.sleep(10)
            assert [await status(stale, id) for id in ids] == ["queued"] * 10
            handle = await stale.start("later", old)
            for points in (1, 2, 3):
                await stale.send("later", "points", points)
            with trio.fail_after(10):
                assert await handle.result() == 6


async def test_it_blocks_if_the_worker_that_it_waits_for_dies(world, log):
    await begin(world, log, new, ["it"])
    async with world.engine([old]) as stale:
        async with world.engine([new, work], dependencies=[log], concurrency=1) as fresh:
            await fresh.start("long", work, "long", 1000)
            await trio.sleep(1)
            await stale.send("it", "points", 1)
            await trio.sleep(10)
            assert await status(stale) == "queued"
            crash(fresh)
        await trio.sleep(10)
        assert await status(stale) == "blocked"
