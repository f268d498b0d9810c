"""A full store, a full thread pool, endless restarts, and every stated limit."""

import random
import subprocess
import sys

import pytest
import trio

import trio_durable as durable
from tests.internals import Run
from tests.programs import environment
from tests.world import crash


@durable.function
async def make(size: int) -> str:
    return "x" * size


@durable.function
async def with_fallback(ctx: durable.Context) -> int:
    try:
        return len(await ctx.run(make, 4_000_000))
    except BaseException:
        return len(await ctx.run(make, 1))


async def test_a_full_store_records_no_fallback_and_harms_no_neighbour(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIO_DURABLE_MAP_SIZE", str(2 << 20))
    async with durable.open_engine(tmp_path, [with_fallback, make]) as engine:
        with pytest.raises(durable.StoreError, match="full"):
            await engine.run("it", with_fallback)
        assert await engine.run("neighbour", make, 2) == "xx"
        assert [call.state for call in await (await engine.get("it")).history()] == ["pending"]
    monkeypatch.delenv("TRIO_DURABLE_MAP_SIZE")
    async with durable.open_engine(tmp_path, [with_fallback]) as engine:
        assert await engine.run("it", with_fallback) == 4_000_000


@durable.function
async def sleeper(ctx: durable.Context, seconds: float) -> str:
    await ctx.sleep(seconds)
    return "rested"


async def test_writes_under_cancellation_and_a_full_thread_pool(location):
    chance, acknowledged = random.Random(0), []
    threads = trio.to_thread.current_default_thread_limiter()

    async def write(n):
        async with trio.open_nursery() as nursery:

            async def start():
                acknowledged.append((await engine.start(f"w{n}", make, n)).id)

            nursery.start_soon(start)
            for _ in range(chance.choice([0, 1, 2, 5, 50, 500])):
                await trio.lowlevel.checkpoint()
            if n % 5:
                nursery.cancel_scope.cancel()

    async with durable.open_engine(location, [make, sleeper]) as engine:
        while threads.available_tokens:
            threads.acquire_on_behalf_of_nowait(object())
        async with trio.open_nursery() as nursery:
            for n in range(500):
                nursery.start_soon(write, n)
            assert await engine.run("timer", sleeper, 0.01) == "rested"
        stored = [each.id async for each in engine.executions(prefix="w")]
        assert set(acknowledged) <= set(stored) and 100 <= len(acknowledged) < 500
        for id in stored:
            assert await (await engine.get(id)).result() == "x" * int(id[1:])


async def test_a_sleeper_lives_through_200_crashes(world):
    for _ in range(200):
        async with world.engine([sleeper], linger=1000) as engine:
            await engine.start("it", sleeper, 1000)
            await trio.sleep(1)
            crash(engine)
    async with world.engine([sleeper]) as engine:
        assert await engine.run("it", sleeper, 1000) == "rested"


async def test_a_fault_of_the_engine_is_never_the_workflows_outcome(world, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Run, "_rest", lambda *_: 1 / 0)
        async with world.engine([sleeper]) as engine:
            with pytest.raises(durable.Blocked, match="ZeroDivisionError"):
                await engine.run("it", sleeper, 1)
    async with world.engine([sleeper]) as engine:
        assert await engine.run("it", sleeper, 1) == "rested"


async def test_at_most_100_deferred_steps_run_again(world):
    ran = []

    @durable.function(durability="deferred")
    async def step(n: int) -> None:
        ran.append(n)
        if len(ran) == 450:
            crash(engine)

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        for n in range(500):
            await ctx.run(step, n)

    for _ in range(2):
        async with world.engine([flow]) as engine:
            await engine.run("it", flow)
    assert set(ran) == set(range(500)) and len(ran) <= 500 + 100 + 1


async def test_ids_and_names_just_below_and_far_above_the_limit(world):
    @durable.function
    async def flow(ctx: durable.Context, name: str) -> int:
        async with ctx.limit(name, 1):
            return await ctx.promise(name, int) + await ctx.receive(name, int)

    longest = "é" * 128
    async with world.engine([flow]) as engine:
        handle = await engine.start(longest, flow, longest)
        await engine.resolve(longest, longest, 1)
        await engine.send(longest, longest, 2, key=longest)
        assert await handle.result() == 3
        for name in (longest + "x", "x" * 10**7):
            with pytest.raises(durable.LimitExceeded):
                await engine.start(name, flow, "")
            with pytest.raises(durable.LimitExceeded):
                await engine.send(longest, name, 1)
            with pytest.raises(durable.LimitExceeded):
                await engine.run(f"long {len(name)}", flow, name)


ENDLESS = """
import resource, sys, trio, trio_durable as durable
from tests.internals import Run
resource.setrlimit(resource.RLIMIT_DATA, (500 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (150,) * 2)

@durable.function
async def endless(ctx: durable.Context) -> int:
    calls = 0
    try:
        while True:
            await ctx.random()
            calls += 1
    except durable.LimitExceeded:
        return calls

async def main():
    async with durable.open_engine(sys.argv[1], [endless]) as engine:
        print(await engine.run("it", endless))

trio.run(main)
"""


@pytest.mark.slow
def test_a_history_takes_a_million_calls_and_no_more(tmp_path):
    command = [sys.executable, "-c", ENDLESS, tmp_path]
    assert subprocess.check_output(command, env=environment()) == b"1000000\n"


async def test_a_task_of_the_engine_that_fails_ends_the_block_with_its_error(world, monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.RaisesGroup(ZeroDivisionError, flatten_subgroups=True),
    ):
        async with world.engine([make]) as engine:
            await engine.run("before", make, 1)
            patch.setattr("trio_durable._worker.worker.Claim._write_exit", lambda *_: 1 / 0)
            await engine.run("it", make, 2)
    async with world.engine([make]) as engine:
        assert await engine.run("it", make, 2) == "xx"
