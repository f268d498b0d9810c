"""This library as a contender, with its default settings."""

import asyncio
import sys
import time
from uuid import uuid4

import trio_durable as durable
from trio_durable import aio

from . import orders
from .contender import STEP_SECONDS, TIMEOUT_SECONDS, serve
from .values import Order

RETRY = durable.Retry(on=ConnectionError)


@durable.function(retry=RETRY, timeout=TIMEOUT_SECONDS)
async def amend(order: Order) -> Order:
    await asyncio.sleep(STEP_SECONDS)
    return orders.changed(order)


@durable.function(retry=RETRY)
def amend_in_thread(order: Order) -> Order:
    time.sleep(STEP_SECONDS)
    return orders.changed(order)


@durable.function
async def increment(n: int) -> int:
    return n + 1


@durable.function
async def async_steps(ctx: durable.Context, order: Order, length: int) -> Order:
    for _ in range(length):
        order = await ctx.run(amend, order)
    return order


@durable.function
async def def_steps(ctx: durable.Context, order: Order, length: int) -> Order:
    for _ in range(length):
        order = await ctx.run(amend_in_thread, order)
    return order


@durable.function
async def children(ctx: durable.Context, order: Order, length: int) -> Order:
    for _ in range(length):
        order = await ctx.rpc(async_steps, order, 1)
    return order


@durable.function
async def integers(ctx: durable.Context, n: int, length: int) -> int:
    for _ in range(length):
        n = await ctx.run(increment, n)
    return n


WORKFLOWS = {each.name: each for each in (async_steps, def_steps, children, integers)}


async def main(store):
    async with aio.open_engine(store, WORKFLOWS.values()) as engine:
        await serve(lambda name, *args: engine.run(uuid4().hex, WORKFLOWS[name], *args))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
