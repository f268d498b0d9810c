"""An operator's work: a failure retried in place, found by its tag, and a schedule's backfill."""

import contextlib
from collections import defaultdict
from datetime import UTC, datetime

import trio

import trio_durable as durable

from ..scenario import Scenario, persist

YEARS = (2020, 2021)


class Broken(Exception):
    pass


@durable.function
async def long_haul(info: durable.Info) -> int:
    steering, done = info.dependency(Steering), info.last_checkpoint(int) or 0
    steering.expect(done >= steering.checkpointed, "a checkpoint is kept", done)
    for done in range(done + 1, 3):  # noqa: B020
        await info.checkpoint(done)
        steering.checkpointed = done
        await trio.sleep(0.5)
    return done


@durable.function
async def fragile(info: durable.Info) -> str:
    steering = info.dependency(Steering)
    steering.keys.add(info.id)
    if not steering.fixed:
        raise Broken
    return info.tags["team"]


@durable.function
async def mended(ctx: durable.Context) -> str:
    done = await ctx.run(long_haul)
    await ctx.tag(team="data")
    return await ctx.rpc(fragile) * done


@durable.function
async def tick(ctx: durable.Context) -> None:
    async with ctx.limit("limit", 1, fair_by=str(ctx.scheduled_at.year)):
        await ctx.sleep(0.1)


class Steering(Scenario):
    functions = (mended, fragile, tick)

    def __init__(self, simulation):
        super().__init__(simulation)
        self.fixed, self.checkpointed, self.keys = False, 0, set()

    async def drive(self):
        client = self.client
        handle = await persist(lambda: client.start("mended", mended).tags(kind="mend"))
        await persist(lambda: client.schedule("yearly", "0 0 1 1 *", tick))
        await persist(lambda: client.pause_schedule("yearly"))
        span = [datetime(year, 1, 1, tzinfo=UTC) for year in (YEARS[0], YEARS[-1] + 1)]
        await persist(lambda: client.backfill("yearly", *span))
        with trio.move_on_after(20_000):
            while not self.fixed:
                try:
                    await persist(handle.result)
                except durable.Blocked:
                    await persist(lambda: client.resume("mended"))
                except Broken:
                    self.fixed = True
            # If its answer is lost, the retry may have finished before it is repeated.
            with contextlib.suppress(durable.Conflict):
                await persist(lambda: client.retry("mended"))

    async def judge(self):
        client, expect = self.client, self.expect
        result = (await (await client.get("mended")).describe()).result
        expect(result == "datadata", "a retry finishes the work", result)
        expect(len(self.keys) == 1, "a retry keeps its idempotency keys", self.keys)
        tagged = defaultdict(list)
        for name, value in [("kind", "mend"), ("team", "data")]:
            async for each in client.executions(tags={name: value}, status="resolved"):
                tagged[name].append(each.function)
        both = ["mended", "fragile"]
        expect(tagged == {"kind": both, "team": both}, "tags find their executions", tagged)
        ticks = [each.id async for each in client.executions(function="tick")]
        wanted = [f"yearly@{year}-01-01T00:00:00Z" for year in YEARS]
        expect(ticks == wanted, "each tick starts once", ticks)
