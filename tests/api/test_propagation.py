"""Every kind of start stores its caller's context, and passes it on."""

from contextvars import ContextVar

import pytest
import trio

import trio_durable as durable

tenant = ContextVar("tenant", default="nobody")


@durable.function
async def whose() -> str:
    return tenant.get()


@durable.function
async def family(ctx: durable.Context, again: bool = True) -> list[str]:
    if again:
        await ctx.continue_as_new(False)
    return [tenant.get(), await ctx.run(whose), await ctx.rpc(whose)]


@pytest.mark.parametrize(
    "chain",
    [
        lambda start: start,
        lambda start: start.delay(60),
        lambda start: start.reuse(),
        lambda start: start.with_message("topic", 1),
    ],
)
async def test_a_start_carries_it_and_a_repeat_or_a_fork_changes_nothing(world, chain):
    async with world.engine([family, whose], propagate=[tenant]) as engine:
        tenant.set("acme")
        handle = await chain(engine.start("it", family))
        tenant.set("other")
        assert await engine.run("it", family) == ["acme"] * 3
        fork = await engine.fork("it", "fork", before=(await handle.history())[0].id)
        assert await fork.result() == ["acme"] * 3
        assert await engine.run("it", family).reuse() == ["other"] * 3


def test_a_client_takes_it_from_the_calling_thread(tmp_path):
    async def work():
        async with durable.open_engine(tmp_path, [whose], propagate=[tenant]) as engine:
            return [await engine.run(id, whose) for id in ("with", "without")]

    with durable.connect(tmp_path, propagate=[tenant]) as client:
        token = tenant.set("acme")
        client.start("with", whose)
        tenant.reset(token)
        client.start("without", whose)
    assert trio.run(work) == ["acme", "nobody"]
