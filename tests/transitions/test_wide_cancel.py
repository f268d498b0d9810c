"""Many children are cancelled a batch at a time, and none is missed."""

import pytest
import trio

import trio_durable as durable
from tests.support import DAY
from tests.transitions.support import items
from trio_durable._records import keys
from trio_durable._transitions import lifecycle

CHILDREN = 11


@durable.function
async def child(ctx: durable.Context) -> None:
    await ctx.sleep(DAY)


@durable.function
async def parent(ctx: durable.Context, target: str) -> None:
    await ctx.gather(*[ctx.rpc(child).target(target) for _ in range(CHILDREN)])


@pytest.fixture
def cancels(world, monkeypatch):
    """How many executions each commit cancelled."""
    monkeypatch.setattr(lifecycle, "CHILDREN_AT_ONCE", 3)
    monkeypatch.setattr("trio_durable._transitions.sweep._ALARMS_PER_SWEEP", 3)
    totals, write = [0], world.store.write

    def counting(*args):
        result = write(*args)
        everything = world.store.read(lambda view: view.executions(limit=100))
        totals.append(sum(each.cancelled_at is not None for each in everything) - sum(totals))
        return result

    world.store.write = counting
    return totals


async def statuses(engine):
    return {each.status async for each in engine.executions()}


@pytest.mark.parametrize("target", ["default", "unserved"])
@pytest.mark.parametrize("how", ["cancel", "terminate"])
async def test_each_commit_cancels_a_bounded_number(world, cancels, how, target):
    async with world.engine([parent, child]) as engine:
        await engine.start("it", parent, target)
        await trio.sleep(60)
        await getattr(engine, how)("it")
        await trio.sleep(1)
        assert await statuses(engine) == {"cancelled"}
    # A commit has the change itself, and a sweep.
    assert sum(cancels) >= CHILDREN and max(cancels) <= 6
    assert items(world, keys.ALARM) == []


async def test_terminating_needs_no_worker(world, cancels):
    async with world.engine([parent]) as engine:
        await engine.start("it", parent, "unserved")
        await trio.sleep(60)
    async with world.engine() as client:
        await client.terminate("it")
        assert await statuses(client) == {"cancelled"}


async def test_a_worker_finishes_what_an_interrupted_terminate_began(world, cancels):
    async with world.engine([parent]) as engine:
        await engine.start("it", parent, "unserved")
        await trio.sleep(60)
    world.store.write(lambda txn: lifecycle.terminate(txn, "it"))
    async with world.engine([parent]) as engine:
        await trio.sleep(1)
        assert await statuses(engine) == {"cancelled"}


@durable.function
async def instant() -> None:
    pass


@durable.function
async def urgent(ctx: durable.Context, steps: int) -> None:
    for _ in range(steps):
        await ctx.run(instant)


@pytest.fixture
def long_writes(world, monkeypatch):
    """The commits that moved a child on, each of which takes 0.125 s on the store's clock."""
    monkeypatch.setattr(lifecycle, "CHILDREN_AT_ONCE", 1)
    monkeypatch.setattr("trio_durable._transitions.sweep._ALARMS_PER_SWEEP", 1)
    seen, write = [], world.store.write

    def slowly(*args):
        result = write(*args)
        everything = world.store.read(lambda view: view.executions(limit=100))
        children = [each for each in everything if each.origin.parent]
        progress = sum((each.cancelled_at is not None) + each.position for each in children)
        if [progress] != seen[-1:]:
            seen.append(progress)
            world.clock.jump(0.125)
        return result

    world.store.write = slowly
    return seen


async def test_urgent_work_goes_between_long_writes(world, long_writes):
    async with world.engine([parent, child, urgent]) as engine:
        await engine.start("it", parent, "default")
        await trio.sleep(60)
        before = len(long_writes)
        await engine.cancel("it")
        while len(long_writes) == before:
            await trio.lowlevel.checkpoint()
        before = len(long_writes)
        await engine.run("urgent", urgent, 5).priority(10)
        assert len(long_writes) - before <= 1
        await trio.sleep(60)
        assert len(long_writes) - before > 5
        assert await statuses(engine) == {"cancelled", "resolved"}


async def test_urgent_work_holds_the_rest_back_only_so_long(world, long_writes):
    @durable.function
    async def restless(ctx: durable.Context) -> None:
        for _ in range(1000):
            await ctx.sleep(0.04)

    async with world.engine([parent, child, restless]) as engine:
        handle = await engine.start("it", parent, "default")
        await trio.sleep(60)
        await engine.start("restless", restless).priority(10)
        await engine.cancel("it")
        with pytest.raises(durable.ExecutionCancelled):
            await handle.result()
        assert "resolved" not in await statuses(engine)
