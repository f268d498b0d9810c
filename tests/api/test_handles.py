import collections
import contextlib

import pytest
import trio
import trio.testing

import trio_durable as durable
from tests.support import work


@pytest.mark.parametrize("reused", [False, True])
async def test_a_handle_ends_with_its_execution(world, log, reused):
    async with world.engine([work], dependencies=[log]) as engine:
        started = await engine.start("it", work, "old")
        attached = await engine.start("it", work, "old")
        found = await engine.get("it")
        assert await started.result() == "old"
        forked = await engine.fork("it", "fork", before=(await found.history())[0].id)
        await forked.result()
        assert await engine.purge(older_than=0) == 2
        for id in ["it", "fork"] * reused:
            assert await engine.run(id, work, "new") == "new"
        for handle in (started, attached, found, forked):
            for call in (handle.result, handle.status, handle.history, handle.describe):
                with pytest.raises(durable.NotFound):
                    await call()


async def test_a_handle_follows_its_execution_as_it_continues_or_is_retried(world):
    failures = [ValueError("once")]

    @durable.function
    async def flaky() -> str:
        if failures:
            raise failures.pop()
        return "done"

    @durable.function
    async def countdown(ctx: durable.Context, n: int) -> str:
        if n:
            await ctx.continue_as_new(n - 1)
        return await ctx.run(flaky)

    async with world.engine([countdown]) as engine:
        handle = await engine.start("it", countdown, 2)
        with pytest.raises(ValueError, match="once"):
            await handle.result()
        await engine.retry("it")
        assert await handle.result() == "done"


async def test_a_read_that_outlasts_the_engine_says_that_it_is_closed(postgres_url, postgres_proxy):
    async def read(engine):
        with pytest.raises(trio.ClosedResourceError, match="use it inside its block"):
            await engine.get("it")

    async with (
        trio.open_nursery() as nursery,
        durable.open_engine(postgres_proxy.route(postgres_url)) as engine,
    ):
        postgres_proxy.hang()
        nursery.start_soon(read, engine)
        await trio.testing.wait_all_tasks_blocked()


async def test_a_reuse_never_gets_the_result_of_the_execution_before_it(location):
    """It is tried at each moment while that one's end is written. Too soon, it is a conflict."""
    results, returning = [], collections.defaultdict(trio.Event)

    @durable.function
    async def echo(ctx: durable.Context, n: int) -> int:
        returning[ctx.id].set()
        return n

    async with durable.open_engine(location, [echo]) as engine:
        for ticks in range(10):
            await engine.start(id := f"it-{ticks}", echo, 1).reuse()
            await returning[id].wait()
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
            with contextlib.suppress(durable.Conflict):
                results.append(await engine.run(id, echo, 2).reuse())
    assert set(results) == {2}


async def test_a_start_that_is_repeated_under_a_new_name_attaches(world):
    @durable.function(name="old")
    async def old(n: int) -> int:
        return n

    @durable.function(name="new", aliases=["old"])
    async def new(n: int) -> int:
        return -n

    async with world.engine([old]) as engine:
        await engine.run("it", old, 1)
    async with world.engine([new]) as engine:
        assert await engine.run("it", new, 1) == await engine.run("it", "new", 1) == 1
        with pytest.raises(durable.Conflict, match="arguments"):
            await engine.run("it", new, 2)
