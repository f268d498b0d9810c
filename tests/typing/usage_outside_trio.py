"""Both checkers must report each line that ends in "# wrong", and no other."""

import asyncio
from collections.abc import Iterator
from typing import assert_type

import trio_durable as durable
from trio_durable import aio


@durable.function(loop="asyncio")
async def double(n: int) -> int:
    return 2 * n


async def on_asyncio() -> None:
    async with aio.open_engine("state", [double], grace=1) as engine:
        assert_type(engine, durable.Engine)
        assert_type(await asyncio.create_task(engine.run("a", double, 1).priority(9)), int)
        assert_type(await (await engine.start("a", double, 1)).result(), int)
        await engine.run("a", double, "1")  # wrong
    aio.open_engine("state", concurrency="many")  # wrong
    aio.open_engine("state", colour=1)  # wrong


def blocking(client: durable.Client) -> None:
    assert_type(client.with_options(wait=1).run("a", double, 1), int)
    assert_type(client.fork("a", "b", before="1"), str)
    assert_type(client.describe("a"), durable.Description)
    assert_type(client.executions(prefix="a"), Iterator[durable.ExecutionInfo])
    assert_type(client.purge(older_than=1), int)
    client.run("a", double, "1")  # wrong
    client.send("a", "topic", 1, key=2)  # wrong
    client.describe(1)  # wrong
    assert_type(client.trigger("a"), str)
