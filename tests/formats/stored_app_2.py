"""More of that program, for what format 2 can store and format 1 can't. Never change it either."""

from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pydantic
import trio

import trio_durable as durable
from tests.world import crash

from .stored_app import DAY, Declined

TURNS = [f"turn {n} " * 400 for n in range(20)]
VECTOR = np.array([[1.5, -0.0], [np.inf, 4]], dtype="float32")


class Basket(pydantic.BaseModel):
    items: set[str]
    total: Decimal = Decimal("0.00")


BASKET = Basket(items={"tea", "jam", "\u00e9clair"}, total=Decimal("7.10"))


@durable.function
async def count(turns: list[str]) -> int:
    return len(turns)


@durable.function
async def embed(basket: Basket) -> np.ndarray:
    return VECTOR


@durable.function
async def conversation(ctx: durable.Context, basket: Basket) -> tuple[int, np.ndarray]:
    counts = [await ctx.run(count, TURNS[:n]) for n in range(len(TURNS) + 1)]
    vector = await ctx.run(embed, basket)
    await ctx.promise("go", bool)
    return sum(counts), vector


@durable.function
async def cart(ctx: durable.Context) -> list[str]:
    items = []

    async def add(item: str) -> int:
        items.append(item)
        await ctx.set_state("items", items)
        return len(items)

    await ctx.close_mailbox("coupons", str)
    async with ctx.serve(add):
        await ctx.promise("paid", None)
    return items


@durable.function
async def reader(ctx: durable.Context) -> str:
    return await ctx.receive("mail", str)


@durable.function
async def export(info: durable.Info) -> int:
    if (row := info.last_checkpoint(int)) is not None:
        return row
    await info.checkpoint(41)
    await trio.sleep_forever()


@durable.function
async def pay(info: durable.Info) -> str:
    if not info.dependency(bool):
        raise Declined("bank is down")
    return "paid"


@durable.function
async def purchase(ctx: durable.Context) -> str:
    return await ctx.run(pay)


@durable.function
async def tenant(ctx: durable.Context, name: str) -> datetime:
    async with ctx.limit("api", 1, fair_by=name):
        await ctx.promise("go", None)
        await ctx.sleep(1)
        return await ctx.now()


functions = [count, conversation, cart, reader, export, purchase, tenant]


async def populate(world):
    async with world.engine(functions, dependencies=[False], targets=["second"]) as engine:

        def start(id, *call):
            return engine.start(id, *call).target("second").tags(edition="2")

        await start("conversation", conversation, BASKET)
        await start("cart", cart)
        await engine.ask("cart", "add", "tea").key("first")
        await start("export", export)
        await start("purchase", purchase)
        for id in ("big 1", "big 2", "big 3", "small 1"):
            await start(id, tenant, id.split()[0])
            await trio.sleep(1)
        for letter in ("one", "two"):
            await start("reused", reader).reuse().with_message("mail", letter, key=letter)
            await trio.sleep(1)
        await engine.retry("purchase")
        await engine.send("early", "mail", "held", hold=30 * DAY)
        await engine.schedule("paused", "0 0 1 * *", count, ["a"])
        await engine.pause_schedule("paused")
        await trio.sleep(10)
        crash(engine)
    async with world.engine() as client:
        await client.send("cart", "notes", "unread")
        await client.backfill(
            "paused", datetime(2029, 1, 1, tzinfo=UTC), datetime(2029, 3, 1, tzinfo=UTC)
        )
        with trio.move_on_after(1):
            await client.ask("cart", "add", "jam").key("second")
