"""What an answer costs: beside a one-step workflow, and after many earlier requests."""

import statistics
import tempfile

import trio

import trio_durable as durable

from .support import chain, each, seconds

EARLIER = 20_000
ROUNDS = 500


@durable.function
async def counter(ctx: durable.Context) -> None:
    total = 0

    async def add(amount: int) -> int:
        nonlocal total
        total += amount
        return total

    async def read() -> int:
        return total

    async with ctx.serve(add, read):
        await ctx.promise("end", None)


async def measure(store):
    async with durable.open_engine(store, [counter, chain], linger=3600) as engine:
        for id in ("new", "old"):
            await engine.start(id, counter)
        took = await seconds(each(EARLIER, lambda n: engine.ask("old", "add", 1), at_once=100))
        assert await engine.ask("old", "read") == EARLIER
        work = {
            "a one-step workflow": lambda n: engine.run(f"one {n}", chain, 1),
            "an answer": lambda n: engine.ask("new", "add", 1),
            f"an answer after {EARLIER:,} requests": lambda n: engine.ask("old", "add", 1),
        }
        times = {name: [] for name in work}
        for n in range(ROUNDS):
            for name, action in work.items():
                times[name].append(await seconds(action(n)))
                await trio.sleep(0.001)  # So that none pays for what the last left to do.
    base = statistics.median(times["a one-step workflow"])
    for name, samples in times.items():
        median = statistics.median(samples)
        print(f"  {name}: {median * 1000:.2f} ms, {median / base:.2f} times")
    print(f"  100 askers of one execution: {EARLIER / took:,.0f} answers a second")
    async with durable.open_engine(store, [counter]) as engine:
        cold = await seconds(engine.ask("old", "read"))
    print(f"  the first answer after a restart, which replays them all: {cold:.2f} s")


def main():
    print("Requests to a warm workflow whose handler has no step")
    with tempfile.TemporaryDirectory() as directory:
        trio.run(measure, directory)
