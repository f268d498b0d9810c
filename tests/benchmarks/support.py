import time
from pathlib import Path

import trio

import trio_durable as durable
from tests.internals import inspector_of

from . import orders
from .values import Order, OrderModel


@durable.function
async def increment(n: int) -> int:
    return n + 1


@durable.function(durability="deferred")
async def increment_deferred(n: int) -> int:
    return n + 1


@durable.function
async def chain(
    ctx: durable.Context, steps: int, deferred: bool = False, wait: bool = False
) -> int:
    n, step = 0, increment_deferred if deferred else increment
    for _ in range(steps):
        n = await ctx.run(step, n)
    if wait:
        await ctx.publish("waiting")
        await ctx.promise("go", None)
    return n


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


@durable.function
async def fan_out(ctx: durable.Context, width: int) -> int:
    return sum(await ctx.gather(*(ctx.run(increment, 0) for _ in range(width))))


@durable.function
async def waiter(ctx: durable.Context) -> float:
    await ctx.promise("go", None)
    with ctx.unchecked():
        return time.perf_counter()


async def each(count, action, at_once=None):
    """Await ``action(n)`` for every n, all together or so many at once."""
    numbers = iter(range(count))

    async def lane():
        for n in numbers:
            await action(n)

    async with trio.open_nursery() as nursery:
        for _ in range(at_once or count):
            nursery.start_soon(lane)


async def seconds(awaitable):
    began = time.perf_counter()
    await awaitable
    return time.perf_counter() - began


async def until_count(engine, status, count):
    while (await inspector_of(engine).counts())[status] < count:
        await trio.sleep(0.01)


def anonymous_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024
