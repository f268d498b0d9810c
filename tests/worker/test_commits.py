"""Work in turn waits for each commit, so their number is its latency."""

import pytest
import trio

import trio_durable as durable
from tests.internals import batcher, runtime_of
from trio_durable._stores.interface import Busy


@durable.function
async def step() -> None:
    pass


@durable.function
async def steps(ctx: durable.Context, count: int) -> None:
    for _ in range(count):
        await ctx.run(step)


@durable.function
async def children(ctx: durable.Context, count: int) -> None:
    for _ in range(count):
        await ctx.rpc(steps, 1)


async def test_a_step_takes_one_commit_and_a_child_with_one_step_three(world):
    async with world.engine([steps, children]) as engine:

        async def commits(fn, count):
            sizes = []
            runtime_of(engine).batcher.on_commit = lambda size, seconds: sizes.append(size)
            await engine.run(f"{fn.name} {count}", fn, count)
            return len(sizes)

        assert await commits(steps, 6) - await commits(steps, 1) == 5
        assert await commits(children, 6) - await commits(children, 1) == 3 * 5


async def test_a_lone_workflow_of_one_step_takes_two_commits_and_its_repeat_none(world):
    ran, sizes = [], []

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        ran.append(ctx.id)
        await ctx.run(step)

    async with world.engine([flow]) as engine:
        await trio.testing.wait_all_tasks_blocked()
        runtime_of(engine).batcher.on_commit = lambda size, seconds: sizes.append(size)
        for _ in range(2):
            await engine.run("it", flow)
            await trio.testing.wait_all_tasks_blocked()
    assert ran == ["it"] and len(sizes) == 2 + 1  # The last says that the worker has left.


async def test_a_start_whose_id_stays_locked_ends_with_an_error(world, monkeypatch):
    def locked(change, ids=()):
        raise Busy("another session has the id")

    monkeypatch.setattr(batcher, "_BUSY_SECONDS", 0)
    async with world.engine([steps]) as engine:
        with monkeypatch.context() as patch, trio.fail_after(100):
            patch.setattr(world.store, "write", locked)
            with pytest.raises(durable.StoreError, match="another session"):
                await engine.run("it", steps, 1)
        await engine.run("it", steps, 1)
