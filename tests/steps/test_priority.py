"""Trio steps below the default priority give way to all other work, and still advance."""

import time

import pytest
import trio

import trio_durable as durable


class Crowd:
    def __init__(self):
        self.members, self.turns, self.over = set(), 0, False


@durable.function
async def grind(info: durable.Info, number: int) -> None:
    crowd = info.dependency(Crowd)
    while not crowd.over:
        crowd.members.add(number)
        crowd.turns += 1
        time.sleep(0.0005)
        await trio.lowlevel.checkpoint()


async def turns_during_ten_yields(crowd):
    before = crowd.turns
    for _ in range(10):
        await trio.lowlevel.checkpoint()
    return crowd.turns - before


@durable.function
async def urgent(info: durable.Info) -> int:
    return await turns_during_ten_yields(info.dependency(Crowd))


@durable.function
async def crush(ctx: durable.Context, count: int) -> None:
    await ctx.gather(*(ctx.run(grind, number) for number in range(count)))


@pytest.mark.parametrize("priority", [0, 5])
async def test_background_steps_give_way_to_other_steps_and_to_the_application(tmp_path, priority):
    crowd = Crowd()
    async with durable.open_engine(tmp_path, [crush, urgent], dependencies=[crowd]) as engine:
        handle = await engine.start("crowd", crush, 50).priority(priority)
        while len(crowd.members) < 50:
            await trio.lowlevel.checkpoint()
        turns = [await engine.run("it", urgent), await turns_during_ten_yields(crowd)]
        crowd.over = True
        await handle.result()
    assert all(each <= 33 if priority == 0 else each >= 450 for each in turns), turns


async def test_they_can_be_cancelled_and_time_out(world):
    @durable.function(timeout=5)
    async def nap() -> None:
        await trio.sleep(10)

    async with world.engine([nap]) as engine:
        handles = [await engine.start(id, nap).priority(1) for id in ("late", "unwanted")]
        await trio.sleep(1)
        await engine.cancel("unwanted")
        for handle, error in zip(
            handles, [trio.TooSlowError, durable.ExecutionCancelled], strict=True
        ):
            with pytest.raises(error):
                await handle.result()
