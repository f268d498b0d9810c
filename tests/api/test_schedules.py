from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
import trio

import trio_durable as durable
from tests.internals import Options, objection, stored_schedules
from tests.support import DAY, work
from tests.world import START, crash
from trio_durable._transitions.schedules import cron_ticks

HOUR = 3600


@durable.function
async def tick(ctx: durable.Context, seconds: float = 0) -> None:
    assert ctx.id.endswith(f"{ctx.scheduled_at:%H:%M:%S}Z")
    await ctx.sleep(seconds)


async def ticks(engine):
    return [each.id.partition("@")[2][5:16] async for each in engine.executions()]


@pytest.mark.parametrize("cron", ["30 1 * * *", "30 2 * * *", "15 30 1 * * *", "15 30 2 * * *"])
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


@pytest.mark.parametrize(
    ("cron", "seconds"),
    [("*/20 * * * * *", [40, 60, 80]), ("5,50 0 0 * * *", [50, DAY + 5, DAY + 50])],
)
def test_six_fields_go_on_from_the_middle_of_a_minute(cron, seconds):
    following = cron_ticks(cron, "Europe/London", START.timestamp() + 20)
    assert [next(following) - START.timestamp() for _ in seconds] == seconds


def report(version=1, name="report"):
    async def body(ctx: durable.Context, label: str = "") -> str:
        return f"{name} {version} {label}"

    return durable.function(body, name=name, version=version)


async def results(engine):
    found = [each async for each in engine.executions()]
    assert {each.status for each in found} == {"resolved"}
    return [await (await engine.get(each.id)).result() for each in found]


async def listed(engine):
    [only] = [each async for each in engine.schedules()]
    return only


@pytest.mark.parametrize("overlap", ["skip", "allow"])
@pytest.mark.parametrize("change", ["version", "name", "target", "version, unscheduled first"])
async def test_a_deploy_over_missed_ticks_runs_them_on_the_new_code(world, overlap, change):
    new = {"name": report(name="other"), "target": report()}.get(change, report(2))
    target = "elsewhere" if change == "target" else "default"
    async with world.engine() as client:
        await trio.sleep(1)
        await client.schedule("s", "0 * * * *", report(), "old").overlap(overlap).catch_up("all")
    await trio.sleep(2.5 * HOUR)
    async with world.engine([new], targets=[target]) as engine:
        handle = await engine.get("s@2030-01-01T01:00:00Z")
        if "unscheduled" in change:
            await engine.unschedule("s")
        again = engine.schedule("s", "0 * * * *", new, "new").target(target)
        await again.overlap(overlap).catch_up("all")
        await trio.sleep(HOUR)
        expected = f"{new.name} {new.version} new"
        count = 2 if "unscheduled" in change and overlap == "skip" else 3
        assert await results(engine) == [expected] * count
        assert await handle.result() == expected


async def test_a_schedule_whose_code_is_gone_says_so(world):
    async with world.engine([report(2)]) as engine:
        await trio.sleep(1)
        await engine.schedule("s", "0 * * * *", report(1))
        assert (await listed(engine)).problem is None
        await trio.sleep(1.5 * HOUR)
        assert "lists version 1 of 'report'" in (await listed(engine)).problem


@durable.function
async def misbehaves(ctx: durable.Context) -> None:
    await trio.sleep(1)


async def test_a_blocked_execution_or_a_lack_of_workers_is_the_problem(world):
    async with world.engine() as client:
        await trio.sleep(1)
        await client.schedule("s", "0 * * * *", misbehaves)
        await trio.sleep(1.5 * HOUR)
        assert "no worker has fired" in (await listed(client)).problem
    async with world.engine([misbehaves]) as engine:
        await trio.sleep(5)
        assert "01:00:00Z' is blocked" in (await listed(engine)).problem


async def test_whether_given_code_can_run_a_schedule(world):
    async with world.engine() as client:
        await client.schedule("pinned", "@daily", report(1))
        await client.schedule("unfit", "@daily", "report", 17)
    stored = dict(world.store.read(stored_schedules))

    def why(name, *functions):
        return objection(Options(functions).registry, stored[name])

    assert why("pinned", report(1), report(2)) is None
    assert "version 1 of 'report' isn't listed" in why("pinned", report(2))
    assert why("pinned", tick).startswith("'report' isn't listed")
    assert "arguments don't fit" in why("unfit", report(1))
    stored["pinned"].timezone = "Mars/Olympus"
    assert "Mars/Olympus" in why("pinned", report(1))


async def test_an_id_that_someone_else_took_does_not_hold_up_the_schedule(world):
    async with world.engine([tick]) as engine:
        await engine.start("s@2030-01-01T01:00:00Z", "nobody_runs_this")
        await trio.sleep(1)
        await engine.schedule("s", "0 * * * *", tick)
        await trio.sleep(3.5 * HOUR)
        assert await hours(engine) == [1, 2, 3]


async def hours(engine):
    return sorted(int(when[6:8]) for when in await ticks(engine))


async def test_schedules_are_listed_by_name(world):
    async with world.engine() as client:
        assert [each async for each in client.schedules()] == []
        names = [f"s{number:03}" for number in range(205)]
        async with trio.open_nursery() as nursery:
            for name in names:
                nursery.start_soon(client.schedule, name, "@daily", tick, 5)
        found = [each async for each in client.schedules()]
    assert [each.name for each in found] == names
    first = found[0]
    assert (first.cron, first.function, first.paused) == ("0 0 * * *", "tick", False)
    assert (first.next_at, first.arguments) == (START + timedelta(days=1), {"seconds": 5})


@pytest.mark.parametrize("policy", ["all", "latest"])
async def test_ticks_in_a_pause_are_dropped(world, policy):
    async with world.engine([tick]) as engine:
        await trio.sleep(1)
        await engine.schedule("s", "0 * * * *", tick).catch_up(policy)
        await trio.sleep(1.5 * HOUR)
        await engine.pause_schedule("s")
        await trio.sleep(HOUR)
        await engine.pause_schedule("s")
        crash(engine)
    async with world.engine([tick]) as engine:
        await engine.schedule("s", "0 * * * *", tick).catch_up(policy)
        await trio.sleep(HOUR)
        paused = await listed(engine)
        assert (paused.paused, paused.next_at, paused.problem) == (True, None, None)
        for _ in range(2):
            await engine.resume_schedule("s")
        assert (await listed(engine)).next_at == START + timedelta(hours=4)
        await trio.sleep(HOUR)
        assert await hours(engine) == [1, 4]


async def test_ticks_missed_before_a_pause_are_still_owed(world):
    async with world.engine() as client:
        await trio.sleep(1)
        await client.schedule("s", "0 * * * *", tick).catch_up("all")
        for call in [client.pause_schedule, client.resume_schedule] * 2:
            await trio.sleep(2 * HOUR)
            await call("s")
    async with world.engine([tick]) as engine:
        await trio.sleep(1.5 * HOUR)
        assert await hours(engine) == [1, 2, 5, 6, 9]
    assert dict(world.store.read(stored_schedules))["s"].pauses == ()


@durable.function
async def span(ctx: durable.Context, seconds: float = 0) -> list[datetime]:
    began = await ctx.now()
    await ctx.sleep(seconds)
    return [ctx.scheduled_at, began, await ctx.now()]


@pytest.mark.parametrize("name", ["s", "é" * 117])
async def test_each_trigger_starts_an_execution_even_in_a_pause(world, name):
    async with world.engine([span]) as engine:
        await engine.schedule(name, "* * * * *", span)
        await engine.pause_schedule(name)
        first, second = await engine.trigger(name), await engine.trigger(name)
        assert first.id != second.id
        assert (await first.result())[0] == (await second.result())[0] == START


async def test_ticks_are_skipped_while_a_triggered_execution_runs(world):
    async with world.engine([span]) as engine:
        await trio.sleep(1)
        await engine.schedule("s", "0 * * * *", span, 1.5 * HOUR)
        await engine.trigger("s")
        await trio.sleep(2.5 * HOUR)
        assert await hours(engine) == [0, 2]


def at(hour):
    return START + timedelta(hours=hour)


def assert_no_overlap(spans):
    ordered = sorted(spans, key=lambda each: each[1])
    assert all(one[2] <= other[1] for one, other in pairwise(ordered))


@pytest.mark.parametrize("overlap", ["skip", "allow"])
async def test_a_backfill_adds_each_tick_once(world, overlap):
    async with world.engine([span]) as engine:
        await engine.schedule("s", "0 * * * *", span, 60).overlap(overlap)
        await engine.pause_schedule("s")
        assert await engine.backfill("s", at(-5), at(-2)) == 3
        assert await engine.backfill("s", at(-5.5), at(-0.5)) == 2
        assert await engine.backfill("s", at(-1), at(-1)) == 0
        last = await engine.get("s@2029-12-31T23:00:00Z")
        assert (await last.result())[2] == START + timedelta(minutes=5 if overlap == "skip" else 1)
        await trio.sleep(1)
        assert [each[0] for each in await results(engine)] == [at(h) for h in range(-5, 0)]
        assert not (await listed(engine)).backfilling


@pytest.mark.parametrize("unschedule", [False, True])
async def test_a_backfill_takes_turns_through_crashes_and_cancels(world, unschedule):
    async with world.engine() as client:
        await client.schedule("s", "@yearly", span, 60)
        assert await client.backfill("s", at(-6 * 366 * 24), at(0)) == 6
        assert (await listed(client)).backfilling
        await client.cancel("s@2026-01-01T00:00:00Z")
        await client.purge(older_than=0)
        if unschedule:
            await client.unschedule("s")
    for _ in range(4):
        async with world.engine([span]) as engine:
            await trio.sleep(45)
            crash(engine)
    async with world.engine([span]) as engine:
        await trio.sleep(HOUR)
        spans = await results(engine)
    assert [each[0].year for each in spans] == [2024, 2025, 2027, 2028, 2029]
    assert_no_overlap(spans)


async def test_live_ticks_get_their_turn_during_a_backfill(world):
    async with world.engine([span]) as engine:
        await trio.sleep(1)
        await engine.schedule("s", "0 * * * *", span, 25 * 60)
        await engine.backfill("s", at(-4), at(0))
        await trio.sleep(2.9 * HOUR)
        spans = await results(engine)
    order = [each[0] for each in sorted(spans, key=lambda each: each[1])]
    assert order == [at(hour) for hour in (-4, -3, -2, 1, -1, 2)]
    assert_no_overlap(spans)


async def test_an_interrupted_backfill_can_be_repeated(world):
    async with world.engine() as client:
        await client.schedule("s", "* * * * *", tick)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.backfill, "s", at(-4), at(0))
            while not (stored := sum(world.store.read(lambda view: view.counts()).values())):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        assert stored == 100
        assert await client.backfill("s", at(-4), at(0)) == 140
        async for each in client.executions():
            if each.id < "s@2029-12-31T23:59":
                await client.cancel(each.id)
        await client.pause_schedule("s")
    async with world.engine([tick]) as engine:
        with trio.fail_after(1):
            await (await engine.get("s@2029-12-31T23:59:00Z")).result()


async def test_bad_calls_on_a_schedule_are_refused(world):
    async with world.engine() as client:
        for call in (client.pause_schedule, client.resume_schedule, client.trigger):
            with pytest.raises(durable.NotFound, match="'s'"):
                await call("s")
        with pytest.raises(durable.NotFound):
            await client.backfill("s", at(0), at(1))
        await client.schedule("s", "* * * * *", tick)
        with pytest.raises(durable.LimitExceeded, match=r"10,000.*2029-01-07T22:40:00Z"):
            await client.backfill("s", at(-365 * 24), at(0))
        with pytest.raises(ValueError, match="no time zone"):
            await client.backfill("s", at(-1).replace(tzinfo=None), at(0))
        with pytest.raises(ValueError, match="before start"):
            await client.backfill("s", at(0), at(-1))
        with pytest.raises(TypeError, match="datetime"):
            await client.backfill("s", "2029-01-01", at(0))
        assert await ticks(client) == []


async def test_ticks_that_skip_drops_are_counted_and_logged(world, caplog):
    async with world.engine([tick]) as engine:
        await engine.schedule("hourly", "0 * * * *", tick, 3.5 * HOUR)
        await trio.sleep(4.2 * HOUR)
        it = await listed(engine)
        assert (it.dropped, it.dropped_in_a_row) == (3, 3)
        assert it.dropped_at == START + timedelta(hours=4)
        assert "'hourly' drops its ticks until 'hourly@2030-01-01T01:00:00Z'" in caplog.text
        await trio.sleep(HOUR)
        await engine.schedule("hourly", "0 * * * *", tick, 1)
        it = await listed(engine)
        assert (it.dropped, it.dropped_in_a_row) == (3, 0)


@pytest.mark.parametrize(("policy", "dropped"), [("latest", 4), ("none", 5), ("all", 0)])
async def test_ticks_that_catching_up_drops_are_counted(world, caplog, policy, dropped):
    async with world.engine() as client:
        await client.schedule("hourly", "0 * * * *", tick).catch_up(policy)
    await trio.sleep(5.5 * HOUR)
    async with world.engine([tick]) as engine:
        await trio.sleep(60)
        assert (await listed(engine)).dropped == dropped
        assert len(await ticks(engine)) == 5 - dropped
    assert ("'hourly' dropped ticks" in caplog.text) == bool(dropped)


async def test_a_blocked_tick_does_not_overlap_the_next(world):
    @durable.function
    async def blocks_once(ctx: durable.Context) -> None:
        if ctx.scheduled_at.hour == 1:
            await trio.sleep(1)

    async with world.engine([blocks_once]) as engine:
        await engine.schedule("hourly", "0 * * * *", blocks_once)
        await trio.sleep(3.5 * HOUR)
        statuses = [each.status async for each in engine.executions()]
    assert statuses == ["blocked", "resolved", "resolved"]


async def test_a_trigger_with_a_key_starts_one_execution_across_restarts(world, log):
    async with world.engine([work], dependencies=[log]) as engine:
        await engine.schedule("yearly", "@yearly", work, "report")
        first = await engine.trigger("yearly", key="monday")
        await first.result()
    async with world.engine([work], dependencies=[log]) as engine:
        assert (await engine.trigger("yearly", key="monday")).id == first.id
        await (await engine.trigger("yearly", key="tuesday")).result()
    assert log.done == ["report"] * 2
