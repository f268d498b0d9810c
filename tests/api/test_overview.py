"""Finding failures, and counting what has happened."""

from datetime import timedelta

import pytest
import trio

import trio_durable as durable
from tests.world import START


class Shop:
    class Closed(Exception):
        pass


@durable.function
async def order(ctx: durable.Context, seconds: float, fault: str) -> None:
    await ctx.sleep(seconds)
    if fault:
        raise {"closed": Shop.Closed, "key": KeyError}[fault]


async def test_failures_are_grouped_and_filtered(world):
    async def ids(**filters):
        return "".join([each.id async for each in engine.executions(**filters)])

    async with world.engine([order], targets=["default", "eu"]) as engine:
        await engine.start("a", order, 200, "closed")
        await engine.start("b", order, 100, "closed").target("eu")
        await engine.start("c", order, 10, "key")
        await engine.start("d", order, 10, "")
        await trio.sleep(300)
        groups = [(each.error, each.count, each.example) for each in await engine.failures()]
        assert groups == [("Shop.Closed", 2, "a"), ("KeyError", 1, "c")]
        assert [each.count for each in await engine.failures(target="eu", function=order)] == [1]
        assert await ids(error=Shop.Closed) == await ids(error="Shop.Closed") == "ab"
        assert await ids(newest_first=True, status=None) == "dcba"
        assert await ids(finished_since=START + timedelta(seconds=50)) == "ba"
        assert await ids(finished_until=START + timedelta(seconds=150), error=KeyError) == "c"
        with pytest.raises(TypeError, match="no filter 'eror'"):
            engine.executions(eror="KeyError")
        with pytest.raises(ValueError, match="rejected"):
            await engine.failures(status="blocked")


async def test_a_function_finds_the_executions_of_its_aliases(world):
    async def ids(**filters):
        return "".join([each.id async for each in engine.executions(**filters)])

    purchase = durable.function(order.__wrapped__, name="purchase", aliases=["order"])
    other = durable.function(order.__wrapped__, name="other")
    async with world.engine([purchase, other]) as engine:
        for id, fn in zip("abcd", [order, purchase, other, order], strict=True):
            await engine.start(id, fn, 1, "" if id == "d" else "key")
            await trio.sleep(5)
        assert await ids(function=purchase) == "abd"
        assert await ids(function=purchase, target="default", newest_first=True) == "dba"
        assert await ids(function=purchase, error=KeyError, finished_since=START) == "ab"
        assert (await ids(function="order"), await ids(function="purchase")) == ("ad", "b")
        groups = await engine.failures(function=purchase)
        assert [(each.function, each.count) for each in groups] == [("purchase", 1), ("order", 1)]


async def test_activity_is_counted_by_the_minute_and_outlasts_a_purge(world):
    async with world.engine([order]) as engine:
        await engine.start("a", order, 70, "key")
        await engine.start("b", order, 10, "")
        await engine.start("c", order, 0, "").target("unserved")
        await trio.sleep(130)
        await engine.purge(older_than=0)
        minutes = await engine.activity(since=START)
        counts = [(each.started, each.resolved, each.rejected, each.queued) for each in minutes]
        assert counts == [(3, 1, 0, 1), (0, 0, 1, 1), (0, 0, 0, 1)]
        assert await engine.activity(since=timedelta(minutes=2)) == minutes
        assert len(await engine.activity(since=float("inf"))) == 7 * 24 * 60
