"""The code behind the kept stores. It stands for a user's program, so never change it.

``python -m tests.formats.stored_app`` makes the stores of this release's format.
"""

import gzip
import tempfile
import zipfile
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import trio
import trio.testing

import trio_durable as durable
from tests.postgres import Cluster, find_binaries
from tests.world import World, crash
from trio_durable._records.execution import FORMAT
from trio_durable._stores.location import open_raw_store
from trio_durable._stores.migrate import migrate
from trio_durable._values import Codec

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


def _without_paths(codec, error, encode=Codec.encode_error):
    """Keep the checkout's location out of stored tracebacks."""
    return encode(codec, error).replace(f"{HERE.parent.parent}/".encode(), b"")


def main():
    clock = trio.testing.MockClock(autojump_threshold=0)
    cluster = Cluster(find_binaries())
    with tempfile.TemporaryDirectory() as path:
        with World(path, clock) as world, patch.object(Codec, "encode_error", _without_paths):
            trio.run(populate, world, clock=clock)
        with zipfile.ZipFile(HERE / f"{FORMAT}.lmdb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name in ("format", "data.mdb"):
                archive.write(Path(path, name), name)
        try:
            cluster.create()
            url = f"{cluster.url}?schema=kept"
            with (
                closing(open_raw_store(path, create=False)) as source,
                closing(open_raw_store(url, create=True)) as destination,
            ):
                migrate(source, destination)
            dump = cluster.dump(url)
        finally:
            cluster.destroy()
    (HERE / f"{FORMAT}.sql.gz").write_bytes(gzip.compress(dump.encode()))


if __name__ == "__main__":
    # Under its own name, as stored exceptions name their module.
    from tests.formats import stored_app

    stored_app.main()
