"""A day of mixed work, to look at the page with.

``python -m tests.operations.day DIRECTORY`` makes such a store.
"""

import logging
import math
import sys

import trio

import trio_durable as durable
from tests import shop
from tests.operations.conftest import prepare

REPLY = "Order 4127 left the warehouse on Monday.\n\nIt is with the courier, and is due tomorrow."


class CardDeclined(Exception):
    pass


@durable.function
async def reserve(order: int) -> str:
    await trio.sleep(0.3)
    if order % 97 == 5:
        raise KeyError(f"sku-{order}")
    return f"shelf-{order % 9}"


@durable.function(retry=durable.Retry(on=ConnectionError, attempts=3, initial=2, jitter=False))
async def charge(info: durable.Info, order: int, cents: int) -> str:
    await trio.sleep(1.2)
    if cents < 0:
        raise ConnectionError("payments.internal:443 refused the connection")
    if order % 41 == 3:
        raise CardDeclined("insufficient funds")
    return f"ch_{order:06x}"


@durable.function
async def fulfil(ctx: durable.Context, order: int, cents: int) -> str:
    await ctx.run(reserve, order)
    return await ctx.run(charge, order, cents)


@durable.function
async def ask_model(info: durable.Info, question: str, seconds: float) -> str:
    for word in (words := REPLY.split(" ")):
        await trio.sleep(seconds / len(words))
        await info.publish({"event": "text", "text": word + " "})
    return REPLY


@durable.function(retry=durable.Retry(on=TimeoutError, initial=4, jitter=False))
async def search(info: durable.Info, query: str, seconds: float) -> list[str]:
    await trio.sleep(seconds)
    if "courier" in query and info.attempt == 1:
        raise TimeoutError("the courier's API gave no answer")
    return [query]


@durable.function
async def agent(ctx: durable.Context, question: str) -> str:
    await ctx.run(ask_model, question, 8)
    await ctx.gather(ctx.run(search, "order 4127", 0.3), ctx.run(search, "courier status", 6))
    await ctx.publish({"event": "approval", "tool": "refund"})
    await ctx.promise("approval", bool)
    await ctx.run(ask_model, "and the refund?", 40)
    return await ctx.receive("user", str)


@durable.function
async def export() -> None:
    raise PermissionError("the bucket 'reports' refuses this key")


functions = [fulfil, agent, export, shop.careless]


async def fill(engine, steps=288):
    """Orders through the day, with an outage of the bank, and a spell in which a queue grew."""
    await engine.schedule("hourly-export", "0 * * * *", export)
    order = 4000
    for step in range(steps):
        for _ in range(round(3.5 + 2.5 * math.sin(step / 42 - 2)) + step * 7 % 3):
            order += 1
            cents = -1 if 200 <= step < 212 else 1990
            tenant = ("acme", "zenith", "globex")[order % 3]
            await engine.start(f"order-{order}", fulfil, order, cents).tags(tenant=tenant)
        if step > steps - 60 and step % 3 == 0:
            await engine.start(f"label-{step}", "print_label", step).target("warehouse")
        if step == steps - 40:
            await engine.start("chat-88", agent, "Where is my order?").tags(tenant="acme")
            await engine.start("nap", shop.careless)
        if step == steps - 4:
            await engine.resolve("chat-88", "approval", True)
        await trio.sleep(300)


if __name__ == "__main__":
    logging.disable()
    prepare(sys.argv[1], functions, fill, ago=86_500)
