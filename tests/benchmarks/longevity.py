"""What waiting executions and old ones cost: in memory, at opening and on the disk."""

import gc
import statistics
import tempfile
import time
from pathlib import Path

import trio

import trio_durable as durable

from .support import anonymous_megabytes, chain, each, seconds, until_count, waiter


async def fill(store, count):
    async with durable.open_engine(store, [waiter], linger=0) as engine:
        gc.collect()
        before = anonymous_megabytes()
        await each(count, lambda n: engine.start(f"w{n}", waiter), at_once=200)
        await until_count(engine, "suspended", count)
        gc.collect()
        added, cpu = anonymous_megabytes() - before, time.process_time()
        await trio.sleep(3)
        idle = (time.process_time() - cpu) / 3
        print(f"  {count:,} suspended: {added:.1f} MB more anonymous memory, {idle:.2%} idle CPU")


async def visit(store, round):
    began = time.perf_counter()
    async with durable.open_engine(store, [waiter]) as engine:
        costs = {"opening": time.perf_counter() - began}

        async def wake(id):
            await engine.resolve(id, "go", None)
            await (await engine.get(id)).result()

        costs["waking one"] = await seconds(wake(f"w{round}"))
    return costs


async def churn(store):
    sizes = []
    async with durable.open_engine(store, [chain], retention=0.5) as engine:
        for round in range(8):
            for batch in range(30):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(trio.sleep, 0.1)
                    for n in range(100):
                        nursery.start_soon(engine.run, f"{round} {batch} {n}", chain, 2)
            sizes.append(Path(store, "data.mdb").stat().st_blocks / 2048)
    print("  MB on disk after each 3,000 executions, with retention:", *(f"{s:.1f}" for s in sizes))


def main():
    print("100,000 suspended executions, beside 1,000")
    with tempfile.TemporaryDirectory() as directory:
        stores = {count: f"{directory}/{count}" for count in (1000, 100_000)}
        for count, store in stores.items():
            trio.run(fill, store, count)
        rounds = [[trio.run(visit, store, n) for store in stores.values()] for n in range(21)]
        for name in rounds[0][0]:
            small, large = (statistics.median(each[i][name] for each in rounds) for i in (0, 1))
            print(
                f"  {name}: {small * 1000:.1f} and {large * 1000:.1f} ms, {large / small:.2f} times"
            )
        trio.run(churn, f"{directory}/churn")
