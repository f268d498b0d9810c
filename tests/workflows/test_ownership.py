"""An engine that loses an execution while it runs it."""

import trio

import trio_durable as durable
from tests.internals import WORK, CommitInDoubt, take_from_owner

from .support import DAY


async def test_a_claim_whose_answer_is_lost_is_not_mistaken_for_an_earlier_one(world):
    begun, go_on = trio.Event(), trio.Event()

    @durable.function
    async def slow() -> int:
        begun.set()
        await go_on.wait()
        return 1

    @durable.function
    async def flow(ctx: durable.Context) -> int:
        return await ctx.run(slow)

    def lose_the_answer(change, ids=()):
        del world.store.write
        world.store.write(change, ids)
        raise CommitInDoubt("the connection was cut")

    async with world.engine([flow]) as engine:
        handle = await engine.start("x", flow)
        await begun.wait()
        await trio.sleep(1)
        # As when its lease lapses, and it is the first to find the execution in the queue.
        take_from_owner(world.store, "x")
        world.store.write = lose_the_answer
        world.writer.announce({WORK})
        await trio.sleep(60)
        go_on.set()
        with trio.fail_after(DAY):
            assert await handle.result() == 1
