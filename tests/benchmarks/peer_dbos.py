"""DBOS as a contender: sync functions with four workflows in flight, and async for the fan-out."""

import asyncio
import sqlite3
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from dbos import DBOS

from . import orders
from .support import answer


@DBOS.step()
def increment(n):
    return n + 1


@DBOS.step()
async def increment_async(n):
    return n + 1


@DBOS.workflow()
def chain(steps):
    n = 0
    for _ in range(steps):
        n = increment(n)
    return n


@DBOS.workflow()
async def fan_out(width):
    return sum(await asyncio.gather(*(increment_async(0) for _ in range(width))))


@DBOS.step()
def amend(order):
    return orders.changed(order)


@DBOS.workflow()
def amendments(kind, lines, steps):
    order = orders.first(kind, lines)
    for _ in range(steps):
        order = amend(order)
    return int(order.customer)


def timed(work, expected):
    began = time.perf_counter()
    assert work() == expected
    return time.perf_counter() - began


def measure(workload):
    match workload.split():
        case ["many"]:
            with ThreadPoolExecutor(4) as threads:
                return timed(lambda: sum(threads.map(chain, [10] * 1000)), 10_000)
        case ["chain"]:
            return timed(lambda: chain(1000), 1000)
        case ["many", *order]:
            with ThreadPoolExecutor(4) as threads:
                steps = [orders.STEPS] * orders.WORKFLOWS
                results = lambda: threads.map(partial(amendments, *order), steps)  # noqa: E731
                return timed(lambda: sum(results()), sum(steps))
        case ["chain", *order]:
            return timed(lambda: amendments(*order, orders.CHAIN), orders.CHAIN)
        case ["fan-out"]:
            return timed(lambda: runner.run(fan_out(1000)), 1000)
        case ["one"]:
            return statistics.median(timed(lambda: chain(1), 1) for _ in range(200))


if __name__ == "__main__":
    url = sys.argv[1]
    if not url.startswith("postgresql:"):
        with closing(sqlite3.connect(url)) as database:
            database.execute("PRAGMA journal_mode=WAL")
        url = f"sqlite:///{url}"
    config = {"run_admin_server": False, "enable_otlp": False, "log_level": "ERROR"}
    DBOS(config={"name": "bench", "system_database_url": url, **config})
    DBOS.launch()
    with asyncio.Runner() as runner:
        answer(measure)
        DBOS.destroy()
