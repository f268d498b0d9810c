"""A small application for the command line and the web page to show."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import trio

import trio_durable as durable

HOSTILE = "<img src=x onerror=alert(1)>\"'\x1b[2J\x9b[bold]:smile:"


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


@durable.function
async def reserve(item: str) -> str:
    await trio.sleep(0.4)
    return f"shelf-{len(item)}"


@durable.function(retry=durable.Retry(on=ConnectionError, initial=0.2, jitter=False))
async def charge(info: durable.Info, cents: int) -> str:
    await trio.sleep(0.1)
    if info.attempt == 1:
        raise ConnectionError("the bank hung up")
    return "receipt-1"


@durable.function
async def pack(ctx: durable.Context, item: str) -> str:
    shelf = await ctx.run(reserve, item)
    await ctx.publish({"packed": item})
    return shelf


@durable.function
async def approve(ctx: durable.Context) -> bool:
    return await ctx.promise("approval", bool)


@durable.function
async def checkout(ctx: durable.Context, item: str, cents: int = 100) -> str:
    async def pay() -> None:
        await ctx.run(charge, cents)
        await ctx.publish({"paid": cents})

    await ctx.gather(ctx.run(pack, item), pay)
    with ctx.fail_after(timedelta(days=3)):
        approved = await ctx.promise("approval", bool)
    return "shipped" if approved else "refused"


@durable.function
async def delegate(ctx: durable.Context) -> bool:
    return await ctx.rpc(approve)


@durable.function
async def echo(value: Any) -> Any:
    return value


@durable.function
async def fail(message: str) -> None:
    raise ValueError(message)


@durable.function
async def hostile(ctx: durable.Context, text: str) -> None:
    await ctx.publish(await ctx.run(echo, {text: text}))
    try:
        await ctx.run(fail, text)
    except ValueError:
        await ctx.promise(text, None)


@durable.function
async def adopt(ctx: durable.Context) -> str:
    return type(await ctx.receive("pet", Cat | Dog)).__name__


@durable.function
async def count(ctx: durable.Context, n: int, together: bool = False) -> None:
    if together:
        await ctx.gather(*(ctx.run(echo, i) for i in range(n)))
    else:
        for i in range(n):
            await ctx.run(echo, i)


@durable.function
async def careless(ctx: durable.Context) -> None:
    await trio.sleep(1)


functions = [checkout, approve, delegate, echo, fail, hostile, adopt, count, careless]


@durable.function(name="checkout")
async def checkout_edited(ctx: durable.Context, item: str, cents: int = 100, gift: bool = False):
    ctx.logger.info("a new line, a keyword and a parameter with a default")

    async def pay_now() -> None:
        await ctx.run(charge, cents=cents)
        await ctx.publish({"paid": cents})

    await ctx.gather(ctx.run(pack, item), pay_now)
    with ctx.fail_after(timedelta(days=3)):
        await ctx.promise("approval", bool)
    await ctx.run(reserve, "wrapping")


@durable.function(name="checkout")
async def checkout_reordered(ctx: durable.Context, item: str, cents: int = 100) -> None:
    await ctx.gather(ctx.run(charge, cents), ctx.run(pack, item))


async def fill(engine):
    """Leave an execution in each state. Trio's clock must be a virtual one."""
    await engine.start("order-17", checkout, "kettle", 2450)
    await engine.start("order-18", checkout, "teapot")
    await engine.resolve("order-18", "approval", True)
    await engine.start("order-19", checkout, "piano").target("warehouse")
    await engine.start("audit", delegate)
    await engine.start("broken", fail, "no such item")
    await engine.start("nap", careless)
    await engine.start("pet", adopt)
    await engine.start(HOSTILE, hostile, HOSTILE)
    await engine.schedule("yearly", "0 0 1 1 *", echo, 1)
    await trio.sleep(60)
