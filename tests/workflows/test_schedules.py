from datetime import UTC, datetime, timedelta

import pytest
import trio

import trio_durable as durable

from .support import DAY, work

HOUR = 3600


@durable.function
async def tick(ctx: durable.Context, seconds: float = 0) -> None:
    assert ctx.id.endswith(f"{ctx.scheduled_at:%H:%M:%S}Z")
    await ctx.sleep(seconds)


async def ticks(engine):
    return [each.id.partition("@")[2][5:16] async for each in engine.executions()]


@pytest.mark.parametrize("cron", ["30 1 * * *", "30 2 * * *"])
@pytest.mark.parametrize("day", ["2030-03-10", "2030-11-03"])
async def test_a_daily_job_fires_once_on_the_days_that_clocks_change(world, cron, day):
    world.set_time(datetime.fromisoformat(day).replace(tzinfo=UTC) - timedelta(days=1))
    async with world.engine([tick]) as engine, world.engine([tick]) as second:
        for each in (engine, second):
            await each.schedule("daily", cron, tick).timezone("America/New_York")
        await trio.sleep(3 * DAY)
        days = [when[:5] for when in await ticks(engine)]
        assert len(days) == len(set(days)) == 3 and days[1] == day[5:]
        assert {each.status async for each in engine.executions()} == {"resolved"}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("latest", ["02:00"]), ("all", ["00:30", "01:00", "01:30", "02:00"]), ("none", [])],
)
async def test_a_jump_of_the_clock_obeys_the_catch_up_policy(world, policy, expected):
    world.writer.poll_interval = 1
    async with world.engine([tick]) as engine:
        await trio.sleep(1)
        await engine.schedule("often", "*/30 * * * *", tick).catch_up(policy)
        world.set_time(datetime(2030, 1, 1, 2, 10, tzinfo=UTC))
        await trio.sleep(10)
        assert [when[6:] for when in await ticks(engine)] == expected
        world.set_time(datetime(2030, 1, 1, 0, 29, 55, tzinfo=UTC))
        await trio.sleep(10)
        assert len(await ticks(engine)) == len(expected)


@pytest.mark.parametrize(("policy", "count"), [("skip", 2), ("allow", 4)])
async def test_overlap(world, policy, count):
    async with world.engine([tick]) as engine:
        await trio.sleep(1)
        await engine.schedule("hourly", "0 * * * *", tick, 1.5 * HOUR).overlap(policy)
        await trio.sleep(4.2 * HOUR)
        await engine.unschedule("hourly")
        await trio.sleep(DAY)
        assert len(await ticks(engine)) == count


async def test_a_bad_expression_or_zone_is_refused(world):
    async with world.engine([tick]) as engine:
        with pytest.raises(ValueError, match="61"):
            await engine.schedule("bad", "61 * * * *", tick)
        with pytest.raises(ValueError, match="Mars"):
            await engine.schedule("bad", "0 * * * *", tick).timezone("Mars/Olympus")


@pytest.mark.parametrize(("policy", "hours"), [("all", "1234"), ("latest", "14")])
async def test_ticks_are_missed_while_only_other_functions_have_a_worker(world, policy, hours):
    async with world.engine([work]) as unrelated:
        await trio.sleep(1)
        await unrelated.schedule("hourly", "0 * * * *", tick).catch_up(policy)
        await trio.sleep(4.5 * HOUR)
        async with world.engine([tick]) as engine:
            await trio.sleep(60)
            assert "".join(when[7] for when in await ticks(engine)) == hours


async def test_a_slow_job_gets_to_the_end_of_its_backlog(world):
    async with world.engine() as client:
        await trio.sleep(1)
        await client.schedule("hourly", "0 * * * *", tick, 1.4 * HOUR).catch_up("all")
        await trio.sleep(3.5 * HOUR)
    async with world.engine([tick]) as engine:
        await trio.sleep(7 * HOUR)
        assert [int(when[6:8]) for when in await ticks(engine)] == [1, 2, 3, 8, 10]
