"""One bad member of a sweep or a purge stops only itself."""

import os

import psycopg
import pytest
import trio
from msgspec.structs import replace

import trio_durable as durable
from tests.support import status
from tests.world import crash
from trio_durable._records import keys
from trio_durable._records.execution import encode_record
from trio_durable._stores.lmdb import layout
from trio_durable._transitions import lifecycle, limiters, purge, schedules, sweep, workers

HOUR = 3600


@durable.function
async def job(ctx: durable.Context, seconds: float = 0, ballast: str = "") -> None:
    await ctx.sleep(seconds)


@durable.function
async def waiter(ctx: durable.Context) -> int:
    return await ctx.promise("go", int)


def damage(world, key):
    """Spoil a value: under its checksum where the store has one."""
    if world.store.local:
        with world.store._env.begin(write=True) as txn:
            txn.put(layout.MAP + key, b"\xc1 not what was written")
    else:
        world.store.write(lambda txn: txn.put(key, b"\xc1"))


def under(world, prefix):
    return [prefix + key for key, _ in world.store.read(lambda view: view.salvage(prefix))]


def logged(caplog, text):
    return [each.getMessage() for each in caplog.records if text in each.getMessage()]


def count_writes(world):
    writes, write = [], world.store.write
    world.store.write = lambda *args: writes.append(None) or write(*args)
    return writes


async def ids(engine, prefix):
    return [each.id async for each in engine.executions(prefix=prefix, status="resolved")]


async def problems(engine):
    return {each.name: each.problem async for each in engine.schedules() if each.problem}


async def add_spoiled_schedule(world, name, **fields):
    async with world.engine() as client:
        await client.schedule(name, "*/10 * * * *", job).catch_up("all")
    if not fields:
        damage(world, keys.schedule(name))
        return
    spoiled = replace(world.store.read(lambda view: schedules.existing(view, name)), **fields)
    world.store.write(lambda txn: txn.put(keys.schedule(name), encode_record(spoiled)))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"timezone": "Mars/Olympus"}, "Mars/Olympus"), ({"cron": "? ?"}, "'? ?'"), ({}, "damaged")],
)
@pytest.mark.parametrize("remedy", ["unschedule", "schedule"])
async def test_a_schedule_that_cant_be_loaded_stops_only_itself(
    world, caplog, fields, reason, remedy
):
    await add_spoiled_schedule(world, "bad", **fields)
    writes = count_writes(world)
    async with world.engine([job]) as engine:
        await engine.schedule("good", "*/10 * * * *", job)
        await engine.run("unrelated", job, 1850)
        assert len(await ids(engine, "good@")) == 3
        assert [each async for each in engine.executions(prefix="bad@")] == []
        [line] = logged(caplog, "schedule 'bad' is held up")
        assert reason in line and reason in (await problems(engine))["bad"]
        assert len(writes) < 120
        if remedy == "schedule":
            await engine.schedule("bad", "*/10 * * * *", job)
        else:
            await engine.unschedule("bad")
        await trio.sleep(600)
        assert await problems(engine) == {}
        assert len(await ids(engine, "bad@")) == (remedy == "schedule")
        assert len(under(world, keys.ALARM)) == 1 + (remedy == "schedule")


async def test_many_bad_schedules_are_named_a_few_at_a_time(world, caplog):
    for number in range(25):
        await add_spoiled_schedule(world, f"bad{number}")
    async with world.engine([job]) as engine:
        await trio.sleep(0.5)
        assert len(logged(caplog, "is held up")) == 10 and logged(caplog, "15 more")
        await engine.run("unrelated", job, 100)
    assert len(logged(caplog, "is held up")) == 25


async def test_a_worker_that_can_load_the_zone_fires_what_another_cannot(world, monkeypatch):
    async with world.engine([job]) as first:
        await first.schedule("s", "0 * * * *", job).timezone("Europe/Paris")
        with monkeypatch.context() as patch:
            patch.setattr(schedules, "ZoneInfo", {}.__getitem__)
            await trio.sleep(HOUR + 100)
            assert "Europe/Paris" in (await problems(first))["s"]
            with pytest.raises(ValueError, match="tzdata"):
                await first.resume_schedule("s")
        async with world.engine([job]) as second:
            await trio.sleep(0.001)
            assert await ids(second, "s@") == ["s@2030-01-01T01:00:00Z"]
            assert await problems(second) == {}


async def test_the_execution_of_a_damaged_schedule_can_finish(world):
    async with world.engine([job]) as engine:
        await engine.schedule("s", "@daily", job, 10)
        handle = await engine.trigger("s")
        damage(world, keys.schedule("s"))
        await handle.result()


@pytest.fixture
def small_map(monkeypatch):
    monkeypatch.setenv("TRIO_DURABLE_MAP_SIZE", str(16 << 20))


def leave_little_room(world, location):
    """Have the store refuse a megabyte, and give a function that makes room again."""
    if not world.store.local:
        schema = location.rpartition("schema=")[2].partition("&")[0]

        def alter(how):
            with psycopg.connect(location.partition("?")[0]) as connection:
                connection.execute(f'ALTER TABLE "{schema}".contents {how}')

        alter("ADD CONSTRAINT room CHECK (length(value) < 500000) NOT VALID")
        return lambda: alter("DROP CONSTRAINT room")
    with pytest.raises(durable.StoreError):
        for number in range(1000):
            key = b"~" + keys.number(number)
            world.store.write(lambda txn, key=key: txn.put(key, bytes(100_000)))
    world.store.write(lambda txn: txn.clear(b"~", 5))
    return lambda: world.store.write(lambda txn: txn.clear(b"~"))


async def test_a_tick_that_does_not_fit_waits_for_room(small_map, world, location, caplog):
    async with world.engine([job]) as engine:
        await engine.schedule("big", "*/10 * * * *", job, 0, "x" * 1_500_000)
        await engine.schedule("small", "*/10 * * * *", job)
        make_room = leave_little_room(world, location)
        writes = count_writes(world)
        began = world.now()
        await engine.run("unrelated", job, 1250)
        assert world.now() - began < 1251 and len(writes) < 200
        assert len(await ids(engine, "small@")) == 2
        assert list(await problems(engine)) == ["big"]
        assert len(logged(caplog, "schedule 'big' is held up")) == 1
        assert logged(caplog, "a write failed") == []
        make_room()
        await trio.sleep(61)
        assert await ids(engine, "big@") == ["big@2030-01-01T00:20:00Z"]
        assert await problems(engine) == {}


def fail_after(monkeypatch, module, name, id, error):
    """Have a transition raise for one execution, once it has made its changes."""
    real = getattr(module, name)

    def failing(txn, subject, *args, **kwargs):
        result = real(txn, subject, *args, **kwargs)
        if id in (subject, getattr(subject, "id", None), getattr(result, "id", None)):
            raise error
        return result

    monkeypatch.setattr(module, name, failing)


@pytest.mark.parametrize("error", [KeyError("odd"), durable.NotFound("odd")])
async def test_an_alarm_that_raises_changes_nothing(world, monkeypatch, caplog, error):
    fail_after(monkeypatch, lifecycle, "on_alarm", "bad", error)
    async with world.engine([job]) as engine:
        handles = [await engine.start(id, job).delay(10) for id in ("a", "bad", "c")]
        writes = count_writes(world)
        await trio.sleep(11)
        assert [await each.status() for each in handles] == ["resolved", "suspended", "resolved"]
        await trio.sleep(HOUR / 2)
        assert len(writes) < 100 and len(logged(caplog, "execution 'bad' is held up")) == 1
        assert len(logged(caplog, "a write failed")) == 1
        await engine.terminate("bad")
        assert under(world, keys.ALARM) == []


@pytest.mark.parametrize("name", [b"egone", b"Sgone", b"R" + bytes(16), b"eit"])
async def test_an_alarm_that_belongs_to_nothing_is_dropped(world, name):
    damage(world, keys.ALARM + keys.time(world.now()) + name)
    async with world.engine() as client:
        await client.start("it", "nobody_runs_this")
    async with world.engine([job]) as engine:
        await engine.run("unrelated", job, 10)
    assert under(world, keys.ALARM) == []


async def test_an_alarm_outlasts_a_chore_that_the_clock_has_made_early(world):
    async with world.engine([job], linger=0) as engine:
        await engine.start("it", job, HOUR)
        await trio.sleep(1)
    [alarm] = under(world, keys.ALARM)
    chore = sweep._alarm_chore(alarm.removeprefix(keys.ALARM))
    world.store.write(lambda txn: sweep.do_chore(txn, chore))
    assert under(world, keys.ALARM) == [alarm]


async def test_a_throttle_that_raises_stops_only_itself(world, monkeypatch, caplog):
    name = keys.RATE + keys.digest("api")
    fail_after(monkeypatch, limiters, "on_alarm", name, KeyError("odd"))
    world.store.write(lambda txn: txn.put(keys.ALARM + keys.time(world.now()) + name, b""))
    writes = count_writes(world)
    async with world.engine([job]) as engine:
        await engine.run("unrelated", job, 600)
    assert len(writes) < 60 and len(logged(caplog, "the throttle whose")) == 1
    monkeypatch.undo()
    async with world.engine([job]):
        assert under(world, keys.ALARM) == []


async def test_an_orphan_that_cant_be_released_leaves_the_others(world, monkeypatch, caplog):
    async with world.engine([job]) as engine:
        for id in ("a", "bad", "c"):
            await engine.start(id, job, 3)
        crash(engine)
    with monkeypatch.context() as patch:
        fail_after(patch, lifecycle, "release", "bad", KeyError("odd"))
        async with world.engine([job]) as engine:
            await trio.sleep(10)
            assert await ids(engine, "") == ["a", "c"]
            assert world.store.read(lambda view: view.execution("bad")).crashes.count == 0
    assert len(logged(caplog, "execution 'bad' is held up")) == 1
    async with world.engine([job]) as engine:
        await (await engine.get("bad")).result()


async def test_a_damaged_notice_still_reaches_its_execution(world):
    async with world.engine([waiter], linger=HOUR) as engine, world.engine() as client:
        handle = await engine.start("it", waiter)
        await trio.sleep(1)
        sweeper = engine._runtime.worker.sweeper
        sweeper.fill, request = lambda *_, **__: None, sweeper.fill
        await client.resolve("it", "go", 7)
        [notice] = under(world, keys.NOTICE)
        damage(world, notice)
        sweeper.fill = request
        sweeper.force()
        with trio.fail_after(1):
            assert await handle.result() == 7


async def test_a_damaged_load_is_written_again(world):
    async with world.engine([job]) as engine:
        [load] = under(world, keys.WORKER)
        damage(world, load)
        damage(world, keys.WORKER + b"0" * 16)
        with trio.fail_after(2):
            await (await engine.start("it", job).delay(1)).result()
        assert world.store.read(lambda view: view.get(load)) != b"\xc1"


async def test_a_damaged_journal_does_not_stop_the_other_claims(world):
    async with world.engine() as client:
        for id in ("a", "bad", "c"):
            await client.start(id, job)
    serial = world.store.read(lambda view: view.execution("bad")).serial
    [chunk] = under(world, keys.of(serial, keys.JOURNAL))
    damage(world, chunk)
    async with world.engine([job]) as engine:
        await trio.sleep(1)
        assert await ids(engine, "") == ["a", "c"]


async def test_what_a_dead_worker_left_is_cleared_though_it_owned_nothing(world):
    async with world.engine([waiter]) as engine:
        await engine.start("it", waiter)
        crash(engine)
    async with world.engine() as client:
        await client.terminate("it")
    assert under(world, keys.NOTICE) and world.store.read(workers.profiles)
    async with world.engine([job], concurrency=3):
        assert under(world, keys.NOTICE) == []
        [profile] = world.store.read(workers.profiles)
        assert (profile.pid, profile.concurrency) == (os.getpid(), 3)
        assert {route.function for route in profile.routes} == {"job"}
    assert world.store.read(workers.profiles) == []


async def test_the_notices_of_a_live_worker_are_kept(world):
    name = world.store.register()
    notice = keys.NOTICE + name.encode() + bytes(12)
    world.store.write(lambda txn: txn.put(notice, b"it"))
    async with world.engine([job]):
        assert under(world, keys.NOTICE) == [notice]


@pytest.mark.parametrize("fault", ["entry", "record", "journal"])
async def test_purge_clears_what_is_damaged_or_missing(world, fault):
    async with world.engine([job]) as engine:
        for id in ("a", "bad", "c"):
            await engine.run(id, job)
        serial = world.store.read(lambda view: view.execution("bad")).serial
        if fault == "record":
            world.store.write(lambda txn: txn.remove(txn.execution("bad")))
        else:
            prefix = keys.FINISHED if fault == "entry" else keys.of(serial, keys.JOURNAL)
            damage(world, next(key for key in under(world, prefix) if serial in key))
        assert await engine.purge(older_than=0) == (2 if fault == "record" else 3)
        assert [each async for each in engine.executions()] == []
    assert under(world, keys.FINISHED) == under(world, keys.EXECUTION) == []


async def test_purge_goes_past_an_execution_that_it_cant_delete(world, monkeypatch, caplog):
    async with world.engine([job]) as engine:
        for id in ("a", "bad", "c"):
            await engine.run(id, job)
        with monkeypatch.context() as patch:
            fail_after(patch, purge, "find_listed", "bad", KeyError("odd"))
            assert await engine.purge(older_than=0) == 2
        assert await status(engine, "bad") == "resolved"
        assert logged(caplog, "purge of execution 'bad'")
        await trio.sleep(60)
        assert await engine.purge(older_than=0) == 1
