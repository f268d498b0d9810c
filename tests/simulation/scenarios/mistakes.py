"""Input that doesn't fit, and a batcher whose failure is replaced and then retried."""

import trio

import trio_durable as durable
from trio_durable._transitions import signals
from trio_durable._values import plain

from ..scenario import Scenario, persist

ROWS = 4
PAUSES = [0, 0.005, 0.5, 2]
PATIENCE = 15_000


class Outage(Exception):
    pass


@durable.function
async def fussy(ctx: durable.Context) -> list[int]:
    numbers = [await ctx.receive("numbers", int) for _ in range(2)]
    return [*numbers, await ctx.promise("last", int)]


@durable.function
async def store_row(info: durable.Info, source: str, row: int) -> None:
    mistakes = info.dependency(Mistakes)
    if row == 1 and not mistakes.mended:
        raise Outage
    mistakes.rows[info.id] = source, row


@durable.function
async def batcher(ctx: durable.Context) -> None:
    await ctx.run(store_row, ctx.id, await ctx.receive("rows", int))


class Mistakes(Scenario):
    functions = (fussy, batcher)

    def __init__(self, simulation):
        super().__init__(simulation)
        self.rows, self.mended = {}, False

    async def drive(self):
        with trio.move_on_after(PATIENCE):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.feed_fussy)
                nursery.start_soon(self.feed_batcher)

    async def feed_fussy(self):
        client = self.client
        # Held, so that no sender can be refused.
        await persist(lambda: client.resolve("fussy", "last", "three", hold=1e6))
        await persist(lambda: client.start("fussy", fussy))
        for value in (1, "two", 2):
            await trio.sleep(self.random.choice(PAUSES))
            await persist(
                lambda value=value: client.send("fussy", "numbers", value, key=str(value))
            )
        while "three" not in self.set_aside():
            await self.pause()
        await persist(lambda: client.resolve("fussy", "last", 3))

    async def feed_batcher(self):
        client = self.client
        for row in range(ROWS):
            await trio.sleep(self.random.choice(PAUSES))
            await persist(lambda row=row: self.add(row))
        while not (failed := [e.id async for e in client.executions(**FAILED)]):
            await self.pause()
        await persist(lambda: self.add(ROWS))
        [relisted] = [e.id async for e in client.executions(**FAILED)]
        self.expect(relisted != "batcher", "a failure that is replaced is relisted", failed)
        self.mended = True
        await persist(lambda: client.retry(relisted, key="once"))

    def add(self, row):
        return self.client.start("batcher", batcher).reuse().with_message("rows", row, str(row))

    async def pause(self):
        await trio.sleep(1 + trio.current_time() / 4)

    def set_aside(self):
        store = self.simulation.writer.store
        found = store.read(lambda view: signals.set_aside(view, view.execution("fussy")))
        return {plain(each.data) for each in found}

    async def judge(self):
        result = (await (await self.client.get("fussy")).describe()).result
        self.expect(result == [1, 2, 3], "input that doesn't fit ends nothing", result)
        shown = self.set_aside()
        self.expect(shown == {"two", "three"}, "input that doesn't fit is shown", shown)
        rows = sorted(self.rows.values())
        self.expect(rows == [("batcher", n) for n in range(ROWS + 1)], "no row is lost", rows)


FAILED = {"function": batcher, "status": "rejected"}
