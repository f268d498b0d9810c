"""A worker keeps to its `concurrency` when the store has no room."""

import trio

import trio_durable as durable
from tests.durability.test_room import LARGE, Room


class Gauge:
    begun = running = peak = 0


@durable.function
async def busy(info: durable.Info, size: int) -> str:
    gauge = info.dependency(Gauge)
    gauge.begun += 1
    gauge.running += 1
    gauge.peak = max(gauge.peak, gauge.running)
    await trio.sleep(1 if size else 30)
    gauge.running -= 1
    return "x" * size


@durable.function
async def job(ctx: durable.Context) -> int:
    text = await ctx.run(busy, LARGE)
    await ctx.run(busy, 0)
    return len(text)


async def test_neither_the_wait_for_room_nor_its_end_overruns_the_limit(world, monkeypatch):
    room, gauge = Room(world.store, monkeypatch), Gauge()
    async with world.engine([job], dependencies=[gauge], concurrency=2) as engine:
        handles = [await engine.start(str(n), job) for n in range(8)]
        await trio.sleep(30)
        # Two have lent their slots, and two more keep theirs.
        assert gauge.begun == 4
        room.short = False
        await trio.sleep(300)
        assert [await each.result() for each in handles] == [LARGE] * 8
    assert (gauge.peak, gauge.begun) == (2, 16)
