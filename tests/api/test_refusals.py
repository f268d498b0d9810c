"""Input far past any sense gets a short refusal, and harms nothing."""

import sys

import pytest

import trio_durable as durable
from tests.support import work

HUGE = 10**400
LONG = "x" * 2**20
REFUSAL = (ValueError, TypeError, durable.LimitExceeded)


async def assert_refused(use):
    with pytest.raises(REFUSAL) as caught:
        await use()
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    "value", [HUGE, -HUGE, 10**5000, LONG], ids=["huge", "-huge", "vast", "text"]
)
async def test_options(tmp_path, value):
    async def open_with(option):
        async with durable.open_engine(tmp_path, [work], **{option: value}):
            pass

    for option in ("linger", "grace", "retention", "concurrency", "threads", "loop"):
        await assert_refused(lambda option=option: open_with(option))
    for option in ("timeout", "heartbeat", "version", "durability", "loop", "retry", "name"):
        await assert_refused(lambda option=option: durable.function(**{option: value})(lambda: 0))
    for option in ("on", "attempts", "initial"):
        await assert_refused(lambda option=option: durable.Retry(**{"on": OSError, option: value}))
    async with durable.open_engine(tmp_path) as engine:
        for option in ("timeout", "delay", "priority", "target"):
            await assert_refused(lambda o=option: getattr(engine.start("it", "f"), o)(value))
        for option in ("status", "function", "prefix", "since", "tags"):
            await assert_refused(lambda option=option: engine.executions(**{option: value}))
        await assert_refused(lambda: engine.purge(older_than=value))
        await assert_refused(lambda: engine.subscribe("it", after=value))
        await assert_refused(lambda: engine.start("it", value))
        assert [each async for each in engine.executions()] == []


@pytest.mark.parametrize("value", [HUGE, LONG], ids=["huge", "text"])
async def test_calls_of_a_workflow(world, value):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        for use in [
            lambda: ctx.sleep(value),
            lambda: ctx.sleep_until(value),
            lambda: ctx.fail_after(value),
            lambda: ctx.run(work, "a").timeout(value),
            lambda: ctx.run(work, "a").priority(value),
            lambda: ctx.run(work, "a").retry(value),
            lambda: ctx.run(work, "a").throttle("name", value),
            lambda: ctx.limit("name", value),
            lambda: ctx.gather(limit=value),
            lambda: ctx.run(value),
        ]:
            await assert_refused(use)

    async with world.engine([flow]) as engine:
        await engine.run("it", flow)


async def test_the_longest_durations_that_are_accepted_work(location):
    @durable.function(timeout=1e308)
    async def flow(ctx: durable.Context) -> None:
        with ctx.move_on_after(1e308):
            await ctx.race(ctx.sleep(1e308), ctx.promise("go", None).timeout(1e308))

    options = {"linger": 1e308, "grace": 1e308, "retention": 1e308}
    async with durable.open_engine(location, [flow], **options) as engine:
        late = await engine.start("late", flow).delay(1e308)
        handle = await engine.start("it", flow).timeout(1e308)
        await late.describe()
        await engine.resolve("it", "go", None)
        await handle.result()
        assert await engine.purge(older_than=1e308) == 0


@durable.function
async def nest(ctx: durable.Context, depth: int) -> int:
    if depth:
        return 1 + await ctx.run(nest, depth - 1)
    await ctx.sleep(100)
    return 0


@pytest.mark.slow
async def test_sub_workflows_nest_nearly_as_deep_as_the_recursion_limit(world):
    limit = sys.getrecursionlimit()
    async with world.engine([nest]) as engine:
        assert await engine.run("deep", nest, limit - 100) == limit - 100
        with pytest.raises(durable.LimitExceeded, match=f"recursion limit, {limit}"):
            await engine.run("too deep", nest, limit)
