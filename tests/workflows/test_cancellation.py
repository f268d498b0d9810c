import threading

import pytest
import trio

import trio_durable as durable
from tests.support import finish, start_and_crash, status, work
from trio_durable.testing import crash_test, replay


@durable.function
async def loop(ctx: durable.Context) -> None:
    async with ctx.compensation() as undo:
        undo.push(work, "undo 2", 1)
        undo.push(work, "undo 1", 1)
        for i in range(4):
            await ctx.run(work, str(i), 1)
        await ctx.promise("never", None)


@pytest.mark.parametrize("worker_is_up", [True, False])
async def test_a_cancel_at_any_boundary_ends_it_cancelled(world, log, worker_is_up):
    for half_seconds in range(10):
        id = f"at-{half_seconds}"
        log.done.clear()
        async with world.engine([loop], dependencies=[log], grace=0) as engine:
            await engine.start(id, loop)
            await trio.sleep(half_seconds / 2)
            if worker_is_up:
                await engine.cancel(id)
        async with world.engine() as client:
            await client.cancel(id)
            await client.cancel(id)
        async with world.engine([loop], dependencies=[log]) as engine:
            handle = await engine.get(id)
            with pytest.raises(durable.ExecutionCancelled):
                await handle.result()
            await replay([loop], await handle.history())
        assert log.done[-2:] == ["undo 1", "undo 2"] or (not half_seconds and not log.done)


async def test_compensation_finishes_after_any_crash(log, autojump_clock):
    async def drive(engine, id):
        await trio.sleep(2.5)
        await engine.cancel(id)

    def check(result):
        assert isinstance(result, durable.ExecutionCancelled)
        assert list(dict.fromkeys(log.done))[-2:] == ["undo 1", "undo 2"]

    await crash_test(loop, drive=drive, check=check, setup=log.done.clear, dependencies=[log])


async def test_terminate_runs_no_cleanup(world, log):
    await start_and_crash(world, loop, after=1.5, dependencies=[log])
    async with world.engine() as client:
        await client.terminate("it")
    with pytest.raises(durable.ExecutionCancelled):
        await finish(world, loop, dependencies=[log])
    assert log.begun == ["0", "1"]


async def test_a_cancel_goes_through_a_tree_leaves_first_and_spares_the_detached(world, log):
    @durable.function
    async def tree(ctx: durable.Context, depth: int) -> None:
        async with ctx.compensation() as undo:
            undo.push(work, f"undo {depth}", 1)
            if depth == 2:
                await ctx.detach(work, "detached", 100)
            await (ctx.rpc(tree, depth - 1) if depth else ctx.promise("never", None))

    async with world.engine([tree, work], dependencies=[log], linger=0) as engine:
        await engine.start("it", tree, 2)
        await trio.sleep(10)
        await engine.cancel("it")
        await trio.sleep(200)
        assert await status(engine) == "cancelled"
    assert log.done == ["undo 0", "undo 1", "undo 2", "detached"]


async def test_a_step_in_a_thread_ends_before_it_is_undone(location, log):
    began, release = threading.Event(), threading.Event()

    @durable.function
    def charge() -> None:
        began.set()
        release.wait()
        log.done.append("charge")

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        async with ctx.compensation() as undo:
            undo.push(work, "refund")
            await ctx.run(charge)
            await ctx.promise("never", None)

    async with durable.open_engine(location, [flow], dependencies=[log]) as engine:
        handle = await engine.start("it", flow)
        await trio.to_thread.run_sync(began.wait)
        await engine.cancel("it")
        for i in range(5):
            await engine.send("it", "idle", i)  # Each is a commit, in which a refund could start.
        release.set()
        with pytest.raises(durable.ExecutionCancelled):
            await handle.result()
    assert log.done == ["charge", "refund"]


async def test_compensation_waits_for_what_its_block_spawned(world, log):
    @durable.function
    async def charge(info: durable.Info) -> None:
        with trio.CancelScope(shield=True):
            await work(info, "charge", 10)

    @durable.function
    async def flow(ctx: durable.Context) -> str:
        outside = ctx.run(work, "outside", 20).spawn()
        with pytest.raises(ValueError):
            async with ctx.compensation() as undo:
                undo.push(work, "refund")
                async with ctx.compensation():
                    ctx.run(charge).spawn()
                ctx.promise("never", None).spawn()
                await ctx.sleep(1)
                raise ValueError
        return await outside

    async with world.engine([flow], dependencies=[log]) as engine:
        with trio.fail_after(60):
            await engine.run("it", flow)
    assert log.done == ["charge", "refund", "outside"]


async def test_a_race_cancels_futures_that_lose(world):
    @durable.function
    async def flow(ctx: durable.Context) -> list[int]:
        winner, loser = ctx.receive("a", int).spawn(), ctx.receive("b", int).spawn()
        first = await ctx.race(winner, loser)
        with pytest.raises(durable.ExecutionCancelled):
            await loser
        return [first, await ctx.receive("b", int)]

    async with world.engine([flow], linger=0) as engine:
        handle = await engine.start("it", flow)
        for topic, number in [("a", 1), ("b", 2)]:
            await trio.sleep(1)
            await engine.send("it", topic, number)
        assert await handle.result() == [1, 2]
