from contextlib import suppress

import pytest
import trio

import trio_durable as durable
from tests.internals import claims
from tests.support import DAY, finish, status, work


@durable.function
async def wait(ctx: durable.Context, depth: int) -> str:
    return await (ctx.run(wait, depth - 1) if depth else ctx.promise("go", str))


@pytest.mark.parametrize("depth", [0, 2])
async def test_it_suspends_only_once_every_local_child_has_settled(world, log, depth):
    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        return await ctx.gather(ctx.run(work, "slow", 60), ctx.run(wait, depth))

    async with world.engine([flow], dependencies=[log], linger=0) as engine:
        handle = await engine.start("it", flow)
        await trio.sleep(59)
        assert await status(engine) == "running"
        await trio.sleep(2)
        assert await status(engine) == "suspended" and not claims(engine)
        await engine.resolve("it", "go", "now")
        assert await handle.result() == ["slow", "now"]
    assert log.begun == ["slow"]


@pytest.mark.parametrize("linger", [0, DAY])
async def test_neither_suspension_nor_shutdown_runs_cleanup_or_gives_a_result(world, log, linger):
    @durable.function
    async def flow(ctx: durable.Context) -> str:
        try:
            async with ctx.compensation() as undo:
                undo.push(work, "undo")
                try:
                    return await ctx.promise("go", str)
                finally:
                    await ctx.run(work, "finally")
        except BaseException:
            with suppress(BaseException):
                await ctx.run(work, "except")
            return "swallowed"

    async with world.engine([flow], dependencies=[log], linger=linger) as engine:
        await engine.start("it", flow)
        await trio.sleep(10)
    async with world.engine() as client:
        assert await status(client) == "suspended" and log.begun == []
        await client.resolve("it", "go", "real")
    assert await finish(world, flow, dependencies=[log]) == "real"
    assert log.begun == ["finally"]


async def test_a_workflow_outlasts_what_it_spawned(world, log):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        ctx.run(work, "spawned", 60).spawn()

    async with world.engine([flow], dependencies=[log]) as engine:
        await engine.run("it", flow)
        assert log.done == ["spawned"]


@pytest.mark.parametrize(("seconds", "begun"), [(4, ["a", "b"]), (6, ["a", "a", "b"])])
async def test_shutdown_gives_running_steps_their_grace(world, log, seconds, begun):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        await ctx.run(work, "a", seconds)
        await ctx.run(work, "b")

    async with world.engine([flow], dependencies=[log], grace=5) as engine:
        await engine.start("it", flow)
        await trio.sleep(0.1)
    assert log.begun == ["a"]
    await finish(world, flow, dependencies=[log])
    assert log.begun == begun and len(set(log.keys)) == 2


async def test_the_blocks_own_error_comes_out_bare(world):
    with pytest.raises(KeyError):
        async with world.engine([wait]) as engine:
            await engine.start("it", wait, 0)
            raise KeyError
