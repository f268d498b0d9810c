"""What succeeded while a failure was on its way up stays done, however the retry goes."""

import pytest
import trio

import trio_durable as durable


@pytest.mark.parametrize("failed_retries", [0, 1, 2])
async def test_a_retry_that_fails_again_forgets_no_success(world, failed_retries):
    charged, broken = [], [True]

    @durable.function
    async def pause(seconds: float) -> None:
        await trio.sleep(seconds)

    @durable.function
    async def charge() -> str:
        with trio.CancelScope(shield=True):  # As a plain `def` step can't be stopped.
            await trio.sleep(5)
        charged.append("card")
        return "paid"

    @durable.function
    async def flow(ctx: durable.Context) -> str:
        async def check():
            await ctx.run(pause, 1)
            if broken:
                raise KeyError("a bug in the workflow")

        return (await ctx.gather(check, ctx.run(pause, 3), ctx.run(charge)))[2]

    async with world.engine([flow]) as engine:
        handle = await engine.start("it", flow)
        for retries in range(failed_retries + 1):
            with pytest.raises(ExceptionGroup):
                await handle.result()
            if retries == failed_retries:
                broken.clear()
            handle = await engine.retry("it")
        assert await handle.result() == "paid"
    assert charged == ["card"]
