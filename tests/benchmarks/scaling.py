"""Ten times the job should cost at most twelve times the time and the memory.

Name some of the jobs to run only those.
"""

import gc
import statistics
import tempfile
import tracemalloc

import trio

import trio_durable as durable

from .support import chain, each, fan_out, seconds


@durable.function
async def echo(text: str) -> str:
    return text


@durable.function
async def naps(ctx: durable.Context, count: int) -> None:
    for _ in range(count):
        await ctx.sleep(0.0002)


async def workflows(engine, n):
    return each(n, lambda i: engine.run(str(i), chain, 3))


async def steps(engine, n):
    return engine.run("it", chain, n)


async def width(engine, n):
    return engine.run("it", fan_out, n)


async def waits(engine, n):
    return engine.run("it", naps, n)


async def value_bytes(engine, n):
    text = "x" * n
    return each(5, lambda i: engine.run(str(i), echo, text), at_once=1)


async def finished_executions(engine, n):
    await each(n, lambda i: engine.run(f"old-{i}", chain, 0), at_once=500)
    return each(500, lambda i: engine.run(str(i), chain, 3))


SIZES = {
    workflows: 1000,
    steps: 1000,
    width: 1000,
    waits: 1000,
    value_bytes: 1_000_000,
    finished_executions: 5000,
}


async def cost(prepare, n, *, memory):
    with tempfile.TemporaryDirectory() as store:
        async with durable.open_engine(store, [chain, fan_out, naps, echo]) as engine:
            job = await prepare(engine, n)
            gc.collect()
            if not memory:
                return await seconds(job)
            tracemalloc.start()
            await job
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return peak


def growth(prepare, n, *, memory):
    small, large = (trio.run(lambda n=n: cost(prepare, n, memory=memory)) for n in (n, 10 * n))
    return large / small


def main(*jobs):
    print("The cost of ten times as much, in time (median of 3) and in Python's peak memory")
    for prepare, n in SIZES.items():
        if jobs and prepare.__name__ not in jobs:
            continue
        time = statistics.median(growth(prepare, n, memory=False) for _ in range(3))
        memory = growth(prepare, n, memory=True)
        print(f"  {prepare.__name__.replace('_', ' ')}, from {n:,}: {time:.1f} and {memory:.1f}")
