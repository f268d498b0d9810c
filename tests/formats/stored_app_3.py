"""More of that program, for what format 3 can store and format 2 can't. Never change it either."""

import asyncio
import contextvars
from contextlib import suppress

import pydantic
import trio

import trio_durable as durable
from tests.world import crash

from .stored_app import DAY, Declined

tenant = contextvars.ContextVar("tenant", default="nobody")


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr
    region: str = "north"


@durable.function
async def whose(text: str) -> str:
    return f"{text} of {tenant.get()}"


@durable.function
async def account(ctx: durable.Context, login: Login, currency: str = "USD") -> list[str]:
    seats = await ctx.promise("seats", int)
    owned = await ctx.run(whose, f"{seats} seats")
    return [login.password.get_secret_value(), login.region, currency, owned, ctx.tags["edition"]]


@durable.function
async def household(ctx: durable.Context) -> list[str]:
    return await ctx.rpc(account, Login(password="child")).target("third")


@durable.function
async def insert(info: durable.Info, row: str) -> str:
    if not info.dependency(bool):
        raise Declined("table is locked")
    return row


@durable.function
async def batch(ctx: durable.Context) -> str:
    return await ctx.run(insert, await ctx.receive("rows", str))


@durable.function(loop="asyncio")
async def tasks(ctx: durable.Context) -> list[str]:
    async def later(seconds, text):
        await asyncio.sleep(seconds)
        return await ctx.run(whose, text)

    async with asyncio.timeout(30 * DAY):
        return list(await asyncio.gather(later(DAY, "late"), later(1, "early")))


@durable.function(name="ticket")
async def first_ticket(ctx: durable.Context) -> str:
    issued = await ctx.run(whose, "first")
    await ctx.promise("go", None)
    return issued


@durable.function
async def ticket(ctx: durable.Context) -> str:
    issued = await ctx.run(whose, "second")
    await ctx.promise("go", None)
    return issued


@durable.function
async def endless(ctx: durable.Context) -> None:
    await ctx.promise("never", None)


functions = [account, household, batch, tasks, ticket, endless]
options = {"targets": ["third"], "propagate": [tenant]}


async def populate(world):
    before = [first_ticket if each is ticket else each for each in functions]
    async with world.engine(before, dependencies=[False], **options) as engine:

        def start(id, *call):
            return engine.start(id, *call).target("third").tags(edition="3")

        token = tenant.set("acme")
        await start("account", account, Login(password="hunter2"))
        await start("household", household)
        await start("tasks", tasks)
        await start("ticket", first_ticket)
        tenant.reset(token)
        for row in ("one", "two"):
            await start("batch", batch).reuse().with_message("rows", row, key=row)
            await trio.sleep(1)
        await engine.schedule("overlapping", "* * * * *", endless).target("third")
        await trio.sleep(200)
        await engine.pause_schedule("overlapping")
        await engine.set_priority("household", 9)
        await engine.pause("household", key="freeze")
        crash(engine)
    async with world.engine() as client:
        await client.resolve("account", "seats", "many")
        await client.resolve("ticket", "go", None)
    async with world.engine(functions, dependencies=[False], **options) as engine:
        with suppress(durable.Blocked):
            await (await engine.get("ticket")).result()
        await trio.sleep(10)
    async with world.engine() as client:
        await client.resume("ticket", trust_history=True)
