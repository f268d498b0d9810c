"""Workflows that give an operator trouble, beside those of the shop."""

import datetime as dt
import enum
import os
from contextlib import suppress
from dataclasses import dataclass

import trio

import trio_durable as durable
from tests import shop

ORDINARY = ["سفارش\u200cها-۱۷", "注文\u3000十七", "👩\u200d💻-🫨"]  # noqa: RUF001
LONG_ID = "invoice-" + "0123456789abcdef" * 9


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclass
class Address:
    street: str
    floor: int
    due: dt.date


@durable.function
async def survey(ctx: durable.Context) -> list[str]:
    waits = [ctx.promise("speed", Speed), ctx.promise("address", Address), ctx.promise("note", str)]
    return [str(answer) for answer in await ctx.gather(*waits)]


@durable.function
async def tally(ctx: durable.Context) -> list[int]:
    """It pauses after each number, and ends at a zero."""
    numbers = []
    while number := await ctx.receive("numbers", int):
        numbers.append(number)
        await ctx.sleep(1)
    return numbers


@durable.function
async def crowded(ctx: durable.Context) -> None:
    """Its promise is neither among the oldest open calls nor among the latest entries."""
    naps = [ctx.sleep(86_400) for _ in range(450)]
    await ctx.gather(*naps[:30], ctx.promise("buried", bool), *naps[30:])


@durable.function(retry=durable.Retry(on=OSError, attempts=99, initial=10, jitter=False))
async def ring(info: durable.Info) -> None:
    raise OSError(f"no answer to ring {info.attempt}")


@durable.function
async def caller(ctx: durable.Context) -> None:
    await ctx.run(ring)


@durable.function
async def convert(item: int) -> int:
    if not os.environ.get("MENDED"):
        raise ValueError(f"can't convert {item}")
    return item


@durable.function
async def job(ctx: durable.Context, item: int) -> int:
    return await ctx.run(convert, item)


@durable.function
async def compensated(ctx: durable.Context) -> None:
    try:
        await ctx.run(convert, 0)
    finally:
        await ctx.run(shop.echo, "refund")


@durable.function
async def haystack(ctx: durable.Context, document: str, last: str) -> None:
    await ctx.gather(*(ctx.run(shop.echo, n) for n in range(100)))
    with suppress(ValueError):
        await ctx.run(shop.fail, "the needle")
    await ctx.gather(*(ctx.run(shop.echo, n) for n in range(101, 330)))


@durable.function
async def hog(ctx: durable.Context) -> None:
    async with ctx.limit("gpu", 1):
        await ctx.promise("done", None)


@durable.function
async def spawner(ctx: durable.Context) -> str:
    return await ctx.detach(shop.approve)


@durable.function
async def cart(ctx: durable.Context) -> None:
    items = []

    async def add(item: str, count: int = 1) -> int:
        if count < 1:
            raise ValueError("add at least one")
        items.extend([item] * count)
        await ctx.set_state("items", items)
        return len(items)

    await ctx.set_state("phase", "shopping")
    async with ctx.serve(add):
        await ctx.promise("paid", None)


functions = [
    *shop.functions,
    survey,
    tally,
    crowded,
    caller,
    job,
    compensated,
    haystack,
    hog,
    spawner,
    cart,
]


async def fill(engine):
    await engine.start("survey", survey)
    await engine.start("tally", tally)
    await engine.start("crowded", crowded)
    await engine.start("caller", caller).tags(tenant="acme")
    await engine.start("compensated", compensated).tags(batch="7")
    for n in range(3):
        await engine.start(f"job-{n}", job, n).tags(batch="7", note=shop.HOSTILE)
    await engine.run("haystack", haystack, "x" * 50_000, "the end")
    for id in ("hog-1", "hog-2"):
        await engine.start(id, hog)
        await trio.sleep(1)
    await engine.start("cart", cart)
    await engine.send("cart", "coupons", "SPRING")
    await engine.start("spawner", spawner)
    for id in [*ORDINARY, LONG_ID]:
        await engine.start(id, shop.approve)
    await shop.fill(engine)
