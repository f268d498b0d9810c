"""Checkpoints and heartbeats."""

import pytest
import trio

import trio_durable as durable
from tests.world import crash


async def test_a_heartbeat_times_out_only_an_attempt_that_goes_quiet(world):
    @durable.function(heartbeat=10, retry=durable.Retry(on=trio.TooSlowError, attempts=2))
    async def crawl(info: durable.Info, hangs: int) -> list[int]:
        pages = info.last_checkpoint(list[int]) or []
        for page in range(len(pages), 6):
            await trio.sleep(11 if page == 3 and info.attempt <= hangs else 9)
            pages.append(info.attempt)
            await (info.publish(page) if page == 2 else info.checkpoint(pages))
        return pages

    async with world.engine([crawl]) as engine:
        assert await engine.run("steady", crawl, 0) == [1] * 6
        assert await engine.run("once", crawl, 1) == [1, 1, 2, 2, 2, 2]
        with pytest.raises(trio.TooSlowError, match="heartbeat of 10 s"):
            await engine.run("twice", crawl, 2)


async def test_heartbeats_do_not_put_off_the_timeout(world):
    @durable.function(heartbeat=10, timeout=25)
    async def endless(info: durable.Info) -> None:
        while True:
            await info.checkpoint(None)
            await trio.sleep(1)

    async with world.engine([endless]) as engine:
        with pytest.raises(trio.TooSlowError, match="timeout of 25 s"):
            await engine.run("it", endless)


async def test_a_plain_step_checkpoints_from_its_thread_and_calls_keep_theirs_apart(world):
    @durable.function(retry=durable.Retry(on=KeyError))
    def count(info: durable.Info, start: int) -> int:
        if (done := info.last_checkpoint(int)) is not None:
            return done
        trio.from_thread.run(info.checkpoint, start + 1)
        raise KeyError

    @durable.function
    async def flow(ctx: durable.Context) -> list[int]:
        return await ctx.gather(ctx.run(count, 10), ctx.run(count, 20))

    async with world.engine([flow], linger=0) as engine:
        assert await engine.run("it", flow) == [11, 21]


async def test_a_checkpoint_that_cannot_be_stored_is_refused_and_the_last_stays(world):
    @durable.function
    async def step(info: durable.Info) -> int | None:
        await info.checkpoint(1)
        with pytest.raises(durable.SerializationError):
            await info.checkpoint(object())
        return info.last_checkpoint(int)

    async with world.engine([step]) as engine:
        assert await engine.run("it", step) == 1


@pytest.mark.parametrize(("resumes", "ends"), [(True, "resolved"), (False, "blocked")])
async def test_deaths_count_only_if_the_checkpoint_is_where_it_was(world, resumes, ends):
    @durable.function
    async def long(info: durable.Info) -> None:
        for n in range(resumes and (info.last_checkpoint(int) or 0), 100):
            await trio.sleep(1)
            await info.checkpoint(n + 1)

    for _ in range(7):
        async with world.engine([long]) as engine:
            await engine.start("it", long)
            await trio.sleep(5.5)
            crash(engine)
    async with world.engine([long]) as engine:
        await trio.sleep(200)
        assert await (await engine.get("it")).status() == ends
