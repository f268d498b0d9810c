"""Changing code, forking and purging."""

import pytest
import trio

import trio_durable as durable
from tests.support import DAY, finish, start_and_crash, status, work


def versioned(version):
    @durable.function(name="flow", version=version)
    async def flow(ctx: durable.Context) -> int:
        await ctx.sleep(10)
        return version

    return flow


async def test_an_execution_stays_on_its_version_and_waits_for_a_worker_that_has_it(world):
    old, new = versioned(1), versioned(2)
    await start_and_crash(world, old, after=1)
    async with world.engine([new]) as engine:
        assert await engine.run("fresh", "flow") == 2
        assert await status(engine) == "queued"
        assert await finish(world, old) == 1


async def test_a_patch_is_false_for_old_histories_and_true_for_new(world, log):
    @durable.function(name="flow")
    async def old(ctx: durable.Context) -> bool:
        await ctx.sleep(10)
        return False

    @durable.function(name="flow")
    async def new(ctx: durable.Context) -> bool:
        if await ctx.patched("greet"):
            await ctx.run(work, ctx.id)
        await ctx.sleep(10)
        return await ctx.patched("greet")

    await start_and_crash(world, old, after=1)
    async with world.engine([new], dependencies=[log], linger=0) as engine:
        assert [await engine.run(id, new) for id in ("it", "fresh")] == [False, True]
    assert log.done == ["fresh"]


async def test_a_fork_keeps_earlier_results_and_has_new_keys(world, log):
    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        return [await ctx.run(work, "a"), await ctx.run(work, "b")]

    async with world.engine([flow], dependencies=[log]) as engine:
        await engine.run("it", flow)
        assert await (await engine.fork("it", "again", before="0.2")).result() == ["a", "b"]
        with pytest.raises(durable.NotFound):
            await engine.fork("it", "other", before="0.9")
    assert log.done == ["a", "b", "b"] and len(set(log.keys)) == 3


async def test_retention_spares_what_a_live_execution_needs(world, log):
    @durable.function
    async def parent(ctx: durable.Context) -> str:
        child = ctx.rpc(work, "child", 10).target("other").spawn()
        await ctx.sleep(10 * DAY)
        return await child

    await start_and_crash(world, parent, after=1)
    async with world.engine([work], dependencies=[log], targets=["other"], retention=DAY) as engine:
        await trio.sleep(2 * DAY)
        assert [each.id async for each in engine.executions()] == ["it"]
    assert await finish(world, parent) == "child" and log.done == ["child"]


async def test_a_fork_whose_deadline_passes_in_the_queue_compensates(world, log):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        async with ctx.compensation() as undo:
            undo.push(work, "refund")
            await ctx.run(work, "charge")
            await ctx.sleep(1)

    async with world.engine([flow], dependencies=[log]) as engine:
        await engine.run("first", flow).timeout(10)
    async with world.engine() as client:
        await client.fork("first", "it", before="0.2")
        await trio.sleep(20)
    with pytest.raises(trio.TooSlowError):
        await finish(world, flow, dependencies=[log])
    assert log.done == ["charge", "refund"]


async def test_a_fork_has_as_much_backoff_left_as_there_was(world):
    @durable.function(retry=durable.Retry(on=OSError, initial=100, maximum=100, jitter=False))
    async def flaky(info: durable.Info) -> None:
        if info.attempt == 1:
            raise OSError

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        retrying = ctx.run(flaky).spawn()
        await ctx.sleep(30)
        await ctx.sleep(0)
        await retrying

    async with world.engine([flow]) as engine:
        await engine.run("it", flow)
        began = trio.current_time()
        await (await engine.fork("it", "again", before="0.3")).result()
    assert trio.current_time() - began == pytest.approx(70, abs=1)


async def test_continuing_as_new_is_off_if_a_failure_takes_its_place(world):
    @durable.function
    async def flow(ctx: durable.Context, again: bool) -> str:
        async def fails_in_cleanup():
            try:
                await ctx.sleep(99)
            finally:
                raise ValueError

        if again:
            return "continued"
        with pytest.raises(ExceptionGroup):
            async with ctx.open_nursery() as nursery:
                nursery.start_soon(fails_in_cleanup)
                await ctx.sleep(1)
                await ctx.continue_as_new(True)
        return "handled"

    async with world.engine([flow]) as engine:
        assert await engine.run("it", flow, False) == "handled"
