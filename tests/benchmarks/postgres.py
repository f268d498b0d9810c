"""What one PostgreSQL server spends on a step, and the rate with one, two and four workers."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import trio

import trio_durable as durable
from tests.postgres import Cluster, find_binaries

from . import orders
from .support import each
from .values import Order

STEPS = 10
# Workers, workflows in all, and how many each worker has going at once.
LOADS = [(1, 100, 1), (1, 2000, 200), (2, 2000, 200), (4, 2000, 200)]


@durable.function
async def change(order: Order) -> Order:
    return orders.changed(order)


@durable.function
async def process(ctx: durable.Context, order: Order) -> str:
    for _ in range(STEPS):
        order = await ctx.run(change, order)
    return order.customer


def work(url, name, count, at_once, barrier, spent):
    async def main():
        order = orders.first("order", 10)
        async with durable.open_engine(url, [process]) as engine:
            await engine.run(f"{name} first", process, order)
            await trio.to_thread.run_sync(barrier.wait)
            began = time.process_time()
            await each(count, lambda n: engine.run(f"{name} {n}", process, order), at_once)
            await trio.to_thread.run_sync(barrier.wait)
            spent.put(time.process_time() - began)
            await trio.to_thread.run_sync(barrier.wait)

    trio.run(main)


def server_seconds(cluster):
    """The CPU time of the server's processes, those that have ended included."""
    children = Path(f"/proc/{cluster.pid}/task/{cluster.pid}/children").read_text().split()
    stats = [Path(f"/proc/{pid}/stat").read_text() for pid in (cluster.pid, *children)]
    ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def readings(cluster):
    seconds, cpu = time.perf_counter(), server_seconds(cluster)
    return seconds, cpu, int(cluster.sql("SELECT pg_current_wal_lsn() - '0/0'")[0][0])


def measure(cluster, workers, workflows, at_once):
    processes = multiprocessing.get_context("spawn")
    url, barrier, spent = cluster.new_url(), processes.Barrier(workers + 1), processes.Queue()
    started = [
        processes.Process(target=work, args=(url, n, workflows // workers, at_once, barrier, spent))
        for n in range(workers)
    ]
    for worker in started:
        worker.start()
    barrier.wait(120)
    before = readings(cluster)
    barrier.wait(600)
    seconds, cpu, log = (b - a for a, b in zip(before, readings(cluster), strict=True))
    barrier.wait(120)
    own = sum(spent.get() for _ in started)
    for worker in started:
        worker.join()
    steps = workflows * STEPS
    print(
        f"  {workers} x {at_once} at once: {steps / seconds:,.0f} steps a second; for each step "
        f"{cpu / steps * 1e6:,.0f} µs of the server's CPU, {own / steps * 1e6:,.0f} µs of the "
        f"workers', and {log / steps:,.0f} bytes of log"
    )


def main():
    cluster = Cluster(find_binaries() or sys.exit("no PostgreSQL server is installed"))
    try:
        cluster.create()
        [(version,)] = cluster.sql("SHOW server_version")
        print(f"PostgreSQL {version}: workflows of {STEPS} steps, on an order of 10 lines")
        for load in LOADS:
            measure(cluster, *load)
    finally:
        cluster.destroy()
