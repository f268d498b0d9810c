"""An operator's day, through the trio engine, the asyncio engine and the blocking client."""

import asyncio
import inspect
from collections.abc import Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial

import anyio
import pytest
import trio

import trio_durable as durable
from trio_durable import aio

tenant = ContextVar("tenant", default="nobody")
deployed = {}


@durable.function
async def charge(reference: str) -> str:
    return f"{tenant.get()} {reference}"


@durable.function
async def order(ctx: durable.Context) -> str:
    async def quote(count: int) -> int:
        return count * 10

    receipt = await ctx.run(charge, deployed["reference"])
    async with ctx.serve(quote):
        count = await ctx.receive("count", int)
        if not await ctx.promise("approval", bool):
            raise PermissionError
    return f"{receipt} x{count}"


OPTIONS = {"functions": [order], "propagate": [tenant], "linger": 0}


class Calls:
    """An engine's calls in the client's form: by id, with lists, and with a key for `ask`."""

    def __init__(self, engine):
        self.engine = engine

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            if name in ("status", "describe", "result"):
                return await getattr(await self.engine.get(*args), name)()
            if name == "ask":
                return await self.engine.ask(*args).key(kwargs["key"])
            found = getattr(self.engine, name)(*args, **kwargs)
            return await found if inspect.isawaitable(found) else [it async for it in found]

        return call


class OnAThread:
    def __init__(self, client):
        self.client = client

    def __getattr__(self, name):
        def call(*args, **kwargs):
            client = self.client.with_options(key=kwargs.pop("key", None))
            found = getattr(client, name)(*args, **kwargs)
            return list(found) if isinstance(found, Iterator) else found

        return lambda *args, **kwargs: trio.to_thread.run_sync(partial(call, *args, **kwargs))


@asynccontextmanager
async def opened(surface, location):
    async with (aio if surface == "asyncio" else durable).open_engine(location, **OPTIONS) as it:
        if surface != "client":
            yield Calls(it)
            return
        with durable.connect(location, propagate=[tenant]) as client:
            yield OnAThread(client)


async def day(surface, location):
    async def reaches(id, status):
        while await calls.status(id) != status:
            await anyio.sleep(0.01)

    began, deployed["reference"] = datetime.now(UTC), "old"
    async with opened(surface, location) as calls:
        tenant.set("acme")
        for id in ("good", "bad"):
            await calls.start(id, order)
            for count in ("many", 2, 2):
                await calls.send(id, "count", count, key=str(count))
        tenant.set("other")
        with pytest.raises(durable.Conflict, match="another message"):
            await calls.send("good", "count", 3, key="2")
        assert await calls.ask("good", "quote", 1, key="k") == 10
        with pytest.raises(durable.Conflict, match="other arguments"):
            await calls.ask("good", "quote", 999, key="k")
        await reaches("good", "suspended")
        with pytest.raises(durable.SerializationError, match="approval"):
            await calls.resolve("good", "approval", "yes")
        assert [each.value for each in (await calls.describe("good")).set_aside] == ["many"]
        await calls.resolve("bad", "approval", False)
        await reaches("bad", "rejected")

        await calls.pause("good")
        await calls.set_priority("good", 9)
        await calls.resolve("good", "approval", True)
        [paused] = await calls.executions(status="paused")
        assert (paused.id, paused.priority) == ("good", 9)
        deployed["reference"] = "new"
        await calls.resume("good")
        await reaches("good", "blocked")
        [blocked] = await calls.executions(version=1, reason="")
        assert await calls.executions(reason=blocked.blocked_reason) == [blocked]
        assert await calls.executions(version=2) == await calls.executions(reason="other") == []
        await calls.resume("good", trust_history=True)
        assert await calls.result("good") == "acme old x2"

        ended = await calls.executions(finished_since=began, target="default", newest_first=True)
        assert [each.id for each in ended] == ["good", "bad"]
        assert [each.id for each in await calls.executions(error=PermissionError)] == ["bad"]
        [group] = await calls.failures(function=order)
        assert (group.error, group.count, group.example) == ("PermissionError", 1, "bad")
        counts = [(it.started, it.resolved, it.rejected) for it in await calls.activity(since=600)]
        assert list(map(sum, zip(*counts, strict=True))) == [2, 1, 1]
        assert await calls.health() == durable.Health(ok=True, problems=[])


@pytest.mark.parametrize("surface", ["trio", "asyncio", "client"])
def test_an_operators_day(surface, location):
    if surface == "asyncio":
        asyncio.run(day(surface, location))
    else:
        trio.run(day, surface, location)


def test_a_clients_wait_for_a_result_ends_though_the_store_is_silent(postgres_proxy, postgres_url):
    with durable.connect(postgres_proxy.route(postgres_url)) as client:
        client.start("it", "elsewhere")
        postgres_proxy.hang()
        for timeout in (None, 0.05):
            with pytest.raises(TimeoutError):
                client.with_options(wait=0.05).result("it", timeout=timeout)
        postgres_proxy.resume()
        postgres_proxy.disconnect()
