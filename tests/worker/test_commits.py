"""Work in turn waits for each commit, so their number is its latency."""

import trio_durable as durable
from tests.internals import runtime_of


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
