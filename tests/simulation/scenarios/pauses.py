"""A tree that is paused, given another priority and resumed, while its leaves share a limit."""

import contextlib
from functools import partial

import trio

import trio_durable as durable

from ..scenario import Scenario, persist

LEAVES = 2
STEPS = 2


@durable.function
async def inch(info: durable.Info, leaf: int, number: int) -> None:
    pauses = info.dependency(Pauses)
    stored = pauses.simulation.writer.stored(info.execution_id)
    pauses.expect(stored.status != "paused", "a paused execution starts no step", leaf, number)
    pauses.done.add((leaf, number))
    await trio.sleep(0.3)


@durable.function
async def leaf(ctx: durable.Context, index: int) -> None:
    for number in range(STEPS):
        async with ctx.limit("limit", 1):
            await ctx.run(inch, index, number)


@durable.function
async def trunk(ctx: durable.Context) -> None:
    await ctx.gather(*[ctx.rpc(leaf, index) for index in range(LEAVES)])


class Pauses(Scenario):
    functions = (trunk, leaf)

    def __init__(self, simulation):
        super().__init__(simulation)
        self.done = set()

    async def drive(self):
        client, random = self.client, self.random
        await persist(lambda: client.start("trunk", trunk))
        for key in "ab":
            await trio.sleep(random.choice([0, 0.01, 0.5, 3]))
            await persist(pause := partial(client.pause, "trunk", key=key))
            await persist(lambda: client.set_priority("trunk", random.randrange(11)))
            before = set(self.done)
            await trio.sleep(random.choice([0, 0.01, 10]))
            # A leaf may have had one step on its way, whose write came before the pause.
            late = [index for index, _ in self.done - before]
            self.expect(len(late) == len(set(late)), "a paused execution starts no step", late)
            if self.simulation.writer.stored("trunk").paused:
                await persist(self.resume)
            await persist(pause)  # A late repeat, which must do nothing.

    async def resume(self):
        with contextlib.suppress(durable.Conflict):  # It has finished.
            await self.client.resume("trunk")

    async def judge(self):
        self.expect(len(self.done) == LEAVES * STEPS, "a resumed tree finishes", self.done)
