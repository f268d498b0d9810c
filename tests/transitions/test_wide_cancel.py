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
