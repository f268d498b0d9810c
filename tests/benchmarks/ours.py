"""This library as a contender, with the yardsticks that it is held to."""

import statistics
import sys
import tempfile
import time
from uuid import uuid4

import lmdb
import trio

import trio_durable as durable

from . import orders
from .support import answer, chain, each, fan_out, seconds, until_count
from .values import Order, OrderModel


@durable.function
async def amend_order(order: Order) -> Order:
    return orders.changed(order)


@durable.function
async def amend_model(order: OrderModel) -> OrderModel:
    return orders.changed(order)


@durable.function
async def amendments(ctx: durable.Context, kind: str, lines: str, steps: int) -> int:
    order = orders.first(kind, lines)
    for _ in range(steps):
        order = await ctx.run(amend_order if kind == "order" else amend_model, order)
    return int(order.customer)


async def run(engine, expected, fn, *args):
    assert await engine.run(uuid4().hex, fn, *args) == expected


async def replay(engine):
    handle = await engine.start(uuid4().hex, chain, 10_000, True, True)
    await until_count(engine, "suspended", 1)
    await engine.resolve(handle.id, "go", None)
    return await seconds(handle.result())


async def checkpoints():
    for _ in range(10_000):
        await trio.lowlevel.checkpoint()


async def raw_commits():
    with tempfile.TemporaryDirectory() as path, lmdb.open(path) as environment:
        began = time.perf_counter()
        for n in range(1000):
            with environment.begin(write=True) as txn:
                txn.put(n.to_bytes(8), bytes(64))
        return time.perf_counter() - began


async def worst_stall(load):
    """The longest that a task which wants to run every millisecond was kept waiting."""
    worst = 0

    async def watch():
        nonlocal worst
        while True:
            worst = max(worst, await seconds(trio.sleep(0.001)) - 0.001)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        await trio.lowlevel.checkpoint()
        await load
        nursery.cancel_scope.cancel()
    return worst


async def measure(engine, workload):
    match workload.split():
        case ["many"]:
            return await seconds(each(1000, lambda _: run(engine, 10, chain, 10)))
        case ["chain"]:
            return await seconds(run(engine, 1000, chain, 1000))
        case ["many", *order]:
            work = lambda _: run(engine, orders.STEPS, amendments, *order, orders.STEPS)  # noqa: E731
            return await seconds(each(orders.WORKFLOWS, work))
        case ["chain", *order]:
            return await seconds(run(engine, orders.CHAIN, amendments, *order, orders.CHAIN))
        case ["fan-out"]:
            return await seconds(run(engine, 1000, fan_out, 1000))
        case ["one"]:
            return statistics.median([await seconds(run(engine, 1, chain, 1)) for _ in range(200)])
        case ["deferred"]:
            return await seconds(run(engine, 10_000, chain, 10_000, True))
        case ["replay"]:
            return await replay(engine)
        case ["checkpoints"]:
            return await seconds(checkpoints())
        case ["commits"]:
            return await raw_commits()
        case ["stall", load]:
            return await worst_stall(measure(engine, load))


async def main(store, *keys):
    async with durable.open_engine(
        store, [chain, fan_out, amendments], linger=0.5, keys=keys
    ) as engine:
        await trio.to_thread.run_sync(
            answer, lambda name: trio.from_thread.run(measure, engine, name)
        )


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
