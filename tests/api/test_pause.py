"""Pausing an execution, and changing its priority."""

import pytest
import trio

import trio_durable as durable
from tests.internals import claims
from tests.support import DAY, status, work
from tests.world import crash
from trio_durable._transitions import lifecycle


@durable.function
async def steps(ctx: durable.Context, name: str, count: int = 3) -> None:
    for number in range(count):
        await ctx.run(work, f"{name}{number}", 10)


@durable.function
async def tree(ctx: durable.Context, name: str, depth: int) -> None:
    if not depth:
        return await ctx.run(steps, name)
    await ctx.gather(*[ctx.rpc(tree, name + side, depth - 1) for side in "lr"])


@durable.function
async def guarded(ctx: durable.Context, name: str, fair_by: str | None = None) -> None:
    async with ctx.limit("door", 1, fair_by=fair_by):
        await ctx.run(steps, name, 2)


async def statuses(engine):
    return {each.status async for each in engine.executions()}


@pytest.mark.parametrize("at_once", [500, 1])
@pytest.mark.parametrize("crashes", [False, True])
async def test_a_tree_records_what_runs_and_starts_nothing(
    world, log, monkeypatch, crashes, at_once
):
    monkeypatch.setattr(lifecycle, "CHILDREN_AT_ONCE", at_once)
    async with world.engine([tree], dependencies=[log]) as engine, world.engine() as client:
        await engine.start("it", tree, "", 2)
        await trio.sleep(5)
        await client.pause("it")
        await trio.sleep(1 if crashes else DAY)
        assert len(log.begun) == 4 and len(log.done) == 4 * (not crashes)
        if crashes:
            crash(engine)
    async with world.engine([tree], dependencies=[log]) as engine:
        await trio.sleep(DAY)
        assert await statuses(engine) == {"paused"} and not claims(engine)
        assert len(log.begun) == 4
        assert len([each async for each in engine.executions(status="paused")]) == 7
        await engine.resume("it")
        await (await engine.get("it")).result()
    assert len(log.done) == len(set(log.done)) == 12


async def test_a_child_that_is_started_as_the_pause_arrives_is_paused_too(world, log):
    async with world.engine([tree], dependencies=[log]) as engine:
        await engine.start("it", tree, "", 3)
        await engine.pause("it")
        await trio.sleep(DAY)
        assert await statuses(engine) == {"paused"} and log.begun == []


@pytest.mark.parametrize("linger", [0, DAY])
async def test_input_is_kept_and_timers_fire_late(world, log, linger):
    @durable.function
    async def flow(ctx: durable.Context) -> list[int]:
        first = await ctx.receive("n", int).timeout(60)
        await ctx.sleep(1)
        return [first, await ctx.promise("last", int)]

    async with world.engine([flow], linger=linger) as engine:
        handle = await engine.start("it", flow)
        await trio.sleep(1)
        await engine.pause("it")
        await trio.sleep(1)
        await engine.send("it", "n", 1)
        await engine.resolve("it", "last", 2)
        await trio.sleep(3600)
        assert await handle.status() == "paused"
        await engine.resume("it")
        assert await handle.result() == [1, 2]


async def test_a_delay_still_holds_and_a_deadline_passes_at_the_resume(world, log):
    async with world.engine([steps], dependencies=[log]) as engine:
        await engine.start("delayed", steps, "d", 1).delay(DAY)
        timed = await engine.start("timed", steps, "t").timeout(100)
        await trio.sleep(1)
        for action in (engine.pause, engine.resume):
            for id in ("delayed", "timed"):
                await action(id)
            await trio.sleep(200)
        assert await status(engine, "delayed") == "suspended"
        with pytest.raises(trio.TooSlowError):
            await timed.result()
        await trio.sleep(DAY)
    assert log.begun == ["t0", "d0"]


@pytest.mark.parametrize("after", [1, 60])
@pytest.mark.parametrize("how", ["cancel", "terminate"])
async def test_it_can_be_cancelled_without_another_step(world, log, how, after):
    async with world.engine([tree], dependencies=[log]) as engine:
        await engine.start("it", tree, "", 1)
        await trio.sleep(1)
        await engine.pause("it")
        await trio.sleep(after)
        await getattr(engine, how)("it")
        await trio.sleep(1)
        assert await statuses(engine) == {"cancelled"}
        await engine.pause("it")
    assert sorted(log.begun) == ["l0", "r0"]


@pytest.mark.parametrize("linger", [0, DAY])
async def test_it_keeps_its_permits_and_gives_up_its_places(world, log, linger):
    async with world.engine([guarded], dependencies=[log], linger=linger) as engine:
        for name in "abc":
            await engine.start(name, guarded, name)
            await trio.sleep(1)
        await engine.pause("a")
        await engine.pause("b")
        await trio.sleep(3600)
        assert log.begun == ["a0"]
        for name in "ab":
            await engine.resume(name)
            await trio.sleep(3600)
        assert await statuses(engine) == {"resolved"}
    assert log.done == ["a0", "a1", "c0", "c1", "b0", "b1"]


async def test_a_new_priority_holds_in_the_queue_and_for_children(world, log):
    @durable.function
    async def parent(ctx: durable.Context, name: str) -> None:
        await ctx.rpc(steps, name, 1)

    async with world.engine([parent]) as engine:
        for name in "ab":
            await engine.start(name, parent, name)
        await trio.sleep(1)
        await engine.set_priority("b", 10)
        with pytest.raises(ValueError, match="priority"):
            await engine.set_priority("b", 11)
    async with world.engine([steps], dependencies=[log], concurrency=1):
        await trio.sleep(60)
    assert log.done == ["b0", "a0"]


@pytest.mark.parametrize("fair_by", [None, "tenant"])
@pytest.mark.parametrize("linger", [0, DAY])
async def test_a_new_priority_holds_in_a_limit(world, log, linger, fair_by):
    async with world.engine([guarded], dependencies=[log], linger=linger) as engine:
        for name in "abcd":
            await engine.start(name, guarded, name, fair_by).priority(1)
        await trio.sleep(1)
        await engine.set_priority("c", 10)
        await engine.set_priority("d", 10)
        await engine.cancel("d")
        await trio.sleep(3600)
    assert log.done[::2] == ["a0", "c0", "b0"]
    assert world.store.read(lambda view: view.scan(b"L")) == []


async def test_a_run_in_memory_gives_its_new_priority_to_later_calls(world, log):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        await ctx.run(work, "first", 10)
        await ctx.gather(ctx.rpc(work, "inherits"), ctx.rpc(work, "own").priority(1))

    async with world.engine([flow, work], dependencies=[log]) as engine:
        handle = await engine.start("it", flow)
        await trio.sleep(1)
        await engine.set_priority("it", 9)
        await handle.result()
        assert [each.priority async for each in engine.executions()] == [9, 9, 1]
    assert log.begun.count("first") == 1


async def test_a_key_with_other_arguments_is_refused(world, log):
    async with world.engine() as client:
        handle = await client.start("it", steps, "it")
        await client.set_priority("it", 1, key="k")
        await client.set_priority("it", 2)
        await client.set_priority("it", 1, key="k")
        with pytest.raises(durable.Conflict, match="other arguments"):
            await client.set_priority("it", 3, key="k")
        assert (await handle.describe()).priority == 2
        await client.resume("it", key="k")
        with pytest.raises(durable.Conflict, match="other arguments"):
            await client.resume("it", trust_history=True, key="k")
