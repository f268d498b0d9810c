from datetime import timedelta

import pytest
import trio

import trio_durable as durable
from tests.internals import delay_after
from tests.support import DAY, Log, finish, start_and_crash, status, work
from trio_durable.testing import open_test_engine


@durable.function
async def patient(ctx: durable.Context, seconds: float) -> str:
    try:
        answer = repr(await ctx.promise("answer", str | None).timeout(seconds))
    except trio.TooSlowError:
        answer = "fallback"
    await ctx.sleep(10)
    return answer


async def test_a_timeout_stays_one_after_a_late_answer_and_a_crash(world):
    await start_and_crash(world, patient, 60, after=61)
    async with world.engine() as client:
        await client.resolve("it", "answer", "late")
    assert await finish(world, patient) == "fallback"


async def test_a_restart_keeps_the_time_that_remains(world):
    began = trio.current_time()
    await start_and_crash(world, patient, 60, after=40)
    assert await finish(world, patient) == "fallback"
    assert trio.current_time() - began == pytest.approx(70, abs=0.01)


@pytest.mark.parametrize(("day", "expected"), [(2, "None"), (3.5, "fallback")])
async def test_what_came_first_wins_though_no_worker_was_up(world, day, expected):
    await start_and_crash(world, patient, 3 * DAY, after=1)
    async with world.engine() as client:
        await trio.sleep(day * DAY)
        await client.resolve("it", "answer", None)
        await trio.sleep(2 * DAY)
    assert await finish(world, patient) == expected


async def test_long_waits_are_not_cut_short(world):
    @durable.function
    async def flow(ctx: durable.Context) -> list[float]:
        times = [await ctx.now()]
        await ctx.sleep(timedelta(days=3))
        times.append(await ctx.now())
        await ctx.promise("first", None)
        times.append(await ctx.now())
        await ctx.race(ctx.promise("second", None), ctx.sleep(3600))
        return [(time - times[0]).total_seconds() for time in [*times[1:], await ctx.now()]]

    async with world.engine([flow]) as engine:
        handle = await engine.start("it", flow)
        await trio.sleep(33 * DAY)
        await engine.resolve("it", "first", None)
        await trio.sleep(60)
        await engine.resolve("it", "second", None)
        assert await handle.result() == pytest.approx([3 * DAY, 33 * DAY, 33 * DAY + 60], abs=0.01)


async def test_a_30_day_approval_with_daily_reminders(autojump_clock):
    @durable.function
    async def approval(ctx: durable.Context) -> bool:
        with ctx.move_on_after(timedelta(days=30)):
            while True:
                with ctx.move_on_after(timedelta(days=1)):
                    return await ctx.promise("approval", bool)
                await ctx.run(work, "reminder", 1)
        return False

    async with open_test_engine([approval], dependencies=[log := Log()]) as engine:
        assert await engine.run("ignored", approval) is False
        assert len(log.done) == 29
        handle = await engine.start("answered", approval)
        await trio.sleep(10.5 * DAY)
        await engine.resolve("answered", "approval", True)
        assert await handle.result() is True and len(log.done) == 39


async def test_attempts_and_backoff_survive_a_crash(world):
    attempts, began = [], trio.current_time()
    policy = durable.Retry(on=OSError, attempts=4, initial=10, jitter=False)

    @durable.function(retry=policy)
    async def flaky(info: durable.Info) -> None:
        attempts.append((info.attempt, round(trio.current_time() - began)))
        raise OSError("down")

    await start_and_crash(world, flaky, after=15)
    with pytest.raises(OSError, match="down"):
        await finish(world, flaky)
    assert attempts == [(1, 0), (2, 10), (3, 30), (4, 70)]
    assert (
        delay_after(durable.Retry(on=OSError, attempts=9999, jitter=False), 2000, OSError()) == 60
    )


async def test_a_delay_and_a_deadline(world, log):
    async with world.engine([work], dependencies=[log]) as engine:
        handle = await engine.start("it", work, "a", 100).delay(DAY).timeout(10)
        await trio.sleep(DAY - 1)
        assert await status(engine) == "suspended" and log.begun == []
        with pytest.raises(trio.TooSlowError):
            await handle.result()
    assert (log.begun, log.done) == (["a"], [])


async def test_a_loop_of_timers_that_are_due_starves_no_step(world, log):
    @durable.function
    async def flow(ctx: durable.Context) -> bool:
        done = []

        async def branch():
            done.append(await ctx.run(work, "a"))

        async with ctx.open_nursery() as nursery:
            nursery.start_soon(branch)
            for _ in range(20_000):
                await ctx.sleep(0)
                if done:
                    break
            return bool(done)

    async with world.engine([flow], dependencies=[log]) as engine:
        assert await engine.run("it", flow)
