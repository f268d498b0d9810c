"""More plain steps than there are threads, so some are still queued when a lease lapses."""

import trio_durable as durable
from trio_durable._steps.attempt import attempt_of

from ..scenario import Scenario, persist


@durable.function
def in_thread(info: durable.Info, number: int) -> int:
    info.dependency(Threads).simulation.step_begins(attempt_of(info))
    return number


@durable.function
async def crowd(ctx: durable.Context) -> None:
    for _ in range(2):
        assert await ctx.gather(*(ctx.run(in_thread, n) for n in range(5))) == [*range(5)]


class Threads(Scenario):
    functions = (crowd,)

    async def drive(self):
        await persist(lambda: self.client.start("crowd", crowd))
