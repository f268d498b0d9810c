"""A locked row holds up none of the executions that have to do with it."""

import time
from itertools import pairwise

import pytest
import trio

import trio_durable as durable
from tests.internals import runtime_of
from trio_durable._commit.writer import commit
from trio_durable._records import keys

from .test_conformance import WAIT


@durable.function
async def wait(ctx: durable.Context) -> str:
    return await ctx.promise("go", str)


@durable.function
async def parent(ctx: durable.Context, children: int) -> list[str]:
    return await ctx.gather(*[ctx.rpc(wait) for _ in range(children)])


@durable.function
async def limited(ctx: durable.Context) -> str:
    async with ctx.limit("door", 1):
        return await ctx.promise("go", str)


@durable.function
async def nothing() -> str:
    return "passed"


@durable.function
async def throttled(ctx: durable.Context) -> str:
    return await ctx.run(nothing).throttle("door", 1, per=1)


@durable.function
async def server(ctx: durable.Context) -> int:
    served = 0

    async def number() -> int:
        nonlocal served
        await ctx.promise("open", None)
        served += 1
        return served

    async with ctx.serve(number):
        await ctx.promise("close", None)
    return served


@durable.function
async def asker(ctx: durable.Context) -> int:
    return await ctx.ask("server", "number")


@pytest.fixture
async def engine(postgres_url):
    functions = [wait, parent, limited, throttled, server, asker]
    with trio.fail_after(WAIT):
        async with durable.open_engine(postgres_url, functions, linger=0) as engine:
            yield engine


@pytest.fixture
def lock(by_hand):
    """Lock an execution's row, and give the function that frees it."""
    return lambda id: by_hand(f"SELECT FROM executions WHERE id = '{id}' FOR UPDATE").rollback


async def until(engine, status, count, **filters):
    """The ids of the executions with a status, once there are so many."""
    while True:
        found = [each.id async for each in engine.executions(status=status, **filters)]
        if len(found) == count:
            return found
        await trio.sleep(0.01)


@pytest.mark.parametrize("then", ["nothing", "purge", "cancel"])
async def test_a_child_ends_while_its_parent_is_locked(engine, lock, then):
    handle = await engine.start("parent", parent, 1)
    [_, child] = await until(engine, "suspended", 2)
    unlock = lock("parent")
    await engine.resolve(child, "go", "done")
    assert await (await engine.get(child)).result() == "done"
    if then == "purge":
        assert await engine.purge(older_than=0) == 1
    unlock()
    if then == "cancel":
        await engine.cancel("parent")
        await until(engine, "suspended", 0)
    else:
        assert await handle.result() == ["done"]


async def test_many_children_of_a_locked_parent_leave_one_alarm(engine, lock, monkeypatch):
    monkeypatch.setattr("trio_durable._transitions.signals._LATE_AT_ONCE", 7)
    handle = await engine.start("parent", parent, 20)
    [_, *children] = await until(engine, "suspended", 21)
    unlock = lock("parent")
    async with trio.open_nursery() as nursery:
        for child in children:
            nursery.start_soon(engine.resolve, child, "go", child)
    await until(engine, "resolved", 20)
    assert len(await runtime_of(engine).batcher.read(lambda r: r.scan(keys.ALARM))) == 1
    unlock()
    assert await handle.result() == children


@pytest.mark.parametrize("action", ["cancel", "terminate", "pause"])
async def test_a_parent_and_its_other_children_are_steered_past_a_locked_child(
    engine, lock, action
):
    await engine.start("parent", parent, 3)
    [_, locked, *others] = await until(engine, "suspended", 4)
    unlock = lock(locked)
    status = "paused" if action == "pause" else "cancelled"
    async with trio.open_nursery() as nursery:
        nursery.start_soon(getattr(engine, action), "parent")
        assert await until(engine, status, 2, function="wait") == others
        if action != "cancel":  # A cancelled parent waits for its children.
            await until(engine, status, 1, function="parent")
        unlock()
    await until(engine, status, 4)


async def test_a_limit_passes_over_a_locked_waiter_and_comes_back_to_it(engine, lock):
    handles = {}
    for count, id in enumerate(["holder", "locked", "next"], 1):
        handles[id] = await engine.start(id, limited)
        await until(engine, "suspended", count)
    await engine.resolve("locked", "go", "locked")
    unlock = lock("locked")
    for id in "holder", "next":
        await engine.resolve(id, "go", id)
        assert await handles[id].result() == id
    unlock()
    assert await handles["locked"].result() == "locked"


async def test_a_throttle_passes_over_a_locked_waiter_and_comes_back_to_it(engine, lock):
    await engine.run("first", throttled)
    locked = await engine.start("locked", throttled)
    while await locked.status() not in ("suspended", "resolved"):
        await trio.sleep(0.01)
    unlock = lock("locked")
    assert await engine.run("next", throttled) == "passed"
    unlock()
    assert await locked.result() == "passed"


async def test_a_workflow_serves_others_while_one_asker_is_locked(engine, lock):
    serving = await engine.start("server", server)
    locked = await engine.start("locked", asker)
    while not await runtime_of(engine).batcher.read(
        lambda r: r.execution("server").asks.unanswered
    ):
        await trio.sleep(0.01)
    await until(engine, "suspended", 2)
    unlock = lock("locked")
    await engine.resolve("server", "open", None)
    assert await engine.run("next", asker) == 2
    await engine.resolve("server", "close", None)
    assert await serving.result() == 2
    unlock()
    assert await locked.result() == 1


@pytest.mark.parametrize("batch", [1, 200])
async def test_a_purge_leaves_only_the_locked_one_for_next_time(engine, lock, monkeypatch, batch):
    monkeypatch.setattr("trio_durable._api.runtime.FULL_BATCH", batch)
    for id in "abc":
        await engine.start(id, wait).delay(999)
        await engine.cancel(id)
    ended = (await (await engine.get("b")).describe()).finished_at
    unlock = lock("a")
    assert await engine.purge(older_than=0) == 2
    assert [each.id async for each in engine.executions(finished_until=ended)] == ["a"]
    unlock()
    assert await engine.purge(older_than=0) == 1


async def test_retrying_locked_alarms_keeps_no_sweep_out(engine, by_hand, monkeypatch):
    swept = []

    def slow_commit(store, batches):
        time.sleep(0.1)  # So that more retries fall due during each write.
        swept.append(any(batch.sweep for batch in batches))
        return commit(store, batches)

    for n in range(8):
        await engine.start(str(n), "elsewhere").delay(1 + n / 8)
    by_hand("SELECT FROM executions FOR UPDATE")
    monkeypatch.setattr("trio_durable._commit.writer.commit", slow_commit)
    assert await engine.run("by an alarm", parent, 0).delay(3) == []
    assert False in swept and (False, False) not in pairwise(swept)


async def test_a_schedule_ticks_while_its_last_execution_is_locked(engine, lock):
    await engine.schedule("often", "* * * * * *", parent, 0)
    while not (ended := [each.id async for each in engine.executions(status="resolved")]):
        await trio.sleep(0.01)
    lock(ended[-1])
    while len([each async for each in engine.executions(status="resolved")]) == len(ended):
        await trio.sleep(0.01)


async def test_a_worker_opens_beside_a_blocked_execution_that_is_locked(postgres_url, lock):
    @durable.function(name="wait")
    async def changed(ctx: durable.Context) -> str:
        return await ctx.promise("other", str)

    with trio.fail_after(WAIT):
        async with durable.open_engine(postgres_url, [wait], linger=0) as engine:
            await engine.start("locked", wait)
            await until(engine, "suspended", 1)
        async with durable.open_engine(postgres_url, [changed]) as engine:
            await engine.resolve("locked", "go", "done")
            await until(engine, "blocked", 1)
        unlock = lock("locked")
        async with durable.open_engine(postgres_url, [wait]) as engine:
            unlock()
            await until(engine, "resolved", 1)
