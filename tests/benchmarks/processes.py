"""Work and news between processes."""

import os
import signal
import statistics
import tempfile
import time
from pathlib import Path
from uuid import uuid4

import trio

import trio_durable as durable

from .support import each, seconds, until_count, waiter


@durable.function
async def compute() -> int:
    return sum(n * n for n in range(500_000))


@durable.function
async def hang(info: durable.Info) -> None:
    await info.publish(os.getpid())
    await trio.sleep_forever()


functions = [compute, hang, waiter]


def pool(store, size):
    options = {"size": size, "concurrency": 10, "linger": 0, "grace": 0}
    return durable.open_worker_pool(store, f"{__name__}:functions", **options)


def cpu_seconds(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


async def crunch(store, size):
    async with pool(store, size), durable.open_engine(store) as engine:
        return await seconds(each(100, lambda _: engine.run(uuid4().hex, compute)))


async def news(store):
    async with pool(store, 2) as workers, durable.open_engine(store) as engine:
        handles = [await engine.start(f"w{n}", waiter) for n in range(100)]
        await until_count(engine, "suspended", 100)
        cpu = sum(map(cpu_seconds, workers.pids))
        await trio.sleep(5)
        print(f"  an idle worker: {(sum(map(cpu_seconds, workers.pids)) - cpu) / 10:.2%} CPU")
        delays = []
        for handle in handles:
            began = time.perf_counter()
            await engine.resolve(handle.id, "go", None)
            delays.append(await handle.result() - began)
        print(
            f"  from a resolve to its suspended workflow: {statistics.median(delays) * 1000:.1f} ms"
        )
        await engine.start("hang", hang)
        stream = engine.subscribe("hang")
        os.kill((await anext(stream)).value, signal.SIGKILL)
        print(f"  from a kill to the step's rerun elsewhere: {await seconds(anext(stream)):.2f} s")


def main():
    print("Several processes on LMDB")
    with tempfile.TemporaryDirectory() as store:
        gains = [trio.run(crunch, store, 1) / trio.run(crunch, store, 2) for _ in range(5)]
        print(f"  CPU-bound steps on two processes: {statistics.median(gains):.2f} times as fast")
        trio.run(news, store)
