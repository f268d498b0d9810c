"""The code behind every kept store. It stands for a user's program, so never change it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import trio

import trio_durable as durable
from tests.world import crash

HERE = Path(__file__).parent
DAY = 86400


@dataclass
class Invoice:
    total: Decimal
    due: datetime
    lines: dict[int, tuple[str, bytes]]


class Declined(Exception):
    pass


INVOICE = Invoice(Decimal("12.50"), datetime(2030, 6, 1, tzinfo=UTC), {1: ("tea", b"\xff")})


@durable.function
async def echo(invoice: Invoice, seconds: float = 0) -> Invoice:
    await trio.sleep(seconds)
    return invoice


@durable.function(retry=durable.Retry(on=Declined, attempts=2, initial=DAY, maximum=DAY))
async def decline() -> None:
    raise Declined("no funds")


@durable.function
async def refuse() -> None:
    raise Declined("closed account")


@durable.function
async def needy(info: durable.Info) -> str:
    return info.dependency(str)


@durable.function
async def key(info: durable.Info) -> None:
    await info.publish(info.id)
    await trio.sleep(1000)


@durable.function
async def holder(ctx: durable.Context) -> str:
    async with ctx.limit("printer", 1):
        return await ctx.promise("go", str)


@durable.function
async def everything(ctx: durable.Context, generation: int) -> list[str]:
    if not generation:
        await ctx.continue_as_new(1)
    assert await ctx.patched("patch")
    await ctx.publish(await ctx.uuid())
    for _ in range(2):
        await ctx.run(echo, INVOICE).throttle("api", 1, per=DAY)
    with ctx.fail_after(30 * DAY):
        await ctx.sleep(DAY)
    return [await ctx.receive("mail", str), await ctx.promise("early", str)]


@durable.function
async def parent(ctx: durable.Context) -> str:
    return await ctx.rpc(needy).target("far")


functions = [echo, decline, refuse, needy, key, holder, everything, parent]


async def populate(world):
    async with world.engine(functions) as engine:
        await engine.start("resolved", echo, INVOICE)
        await engine.start("running", key)
        await engine.start("rejected", refuse)
        await engine.start("retrying", decline)
        await engine.start("blocked", needy)
        await engine.start("holder", holder)
        await trio.sleep(1)
        for id in ("waiter", "cancelling", "cancelled"):
            await engine.start(id, holder)
        await engine.start("everything", everything, 0)
        await engine.start("parent", parent)
        await engine.start("delayed", echo, INVOICE).delay(DAY)
        await engine.schedule("yearly", "0 0 1 1 *", echo, INVOICE)
        await trio.sleep(10)
        await engine.send("everything", "mail", "letter", key="once")
        await engine.resolve("everything", "early", "answer")
        await engine.terminate("cancelled")
        await trio.sleep(10)
        crash(engine)
    async with world.engine() as client:
        await client.cancel("cancelling")
        await client.start("by name", "echo", INVOICE)
