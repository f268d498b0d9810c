"""A healthy worker that is cut off from PostgreSQL, with steps that have yet to start."""

import threading

import pytest

import trio_durable as durable
from tests.internals import claims

from .support import eventually

WIDTH = 12


class Agency:
    """The outside world of one worker. A booking takes until the desk opens."""

    def __init__(self):
        self.effects = []
        self.desk = threading.Event()


@durable.function
def book(info: durable.Info, n: int) -> int:
    agency = info.dependency(Agency)
    agency.effects.append(n)
    assert agency.desk.wait(90)
    return n


@durable.function
async def unbook(info: durable.Info) -> None:
    info.dependency(Agency).effects.append("undo")


@durable.function
async def fan_out(ctx: durable.Context) -> list[int]:
    async with ctx.compensation() as undo:
        undo.push(unbook)
        return await ctx.gather(*(ctx.run(book, n) for n in range(WIDTH)))


async def cut_off(proxy, engine):
    """Cut the network, and return when the worker knows that its lease may have lapsed."""
    claim = claims(engine)["it"]
    proxy.disconnect(refuse=True)
    await eventually(lambda: not claim.is_owner())
    return claim


@pytest.fixture
def url(postgres_url):
    return f"{postgres_url}&lease=1"


async def test_no_queued_step_starts_after_a_successor_has_compensated(url, postgres_proxy):
    first, second = Agency(), Agency()
    second.desk.set()
    route = postgres_proxy.route(url)
    async with durable.open_engine(route, [fan_out], dependencies=[first], threads=2) as engine:
        await engine.start("it", fan_out)
        await eventually(lambda: len(first.effects) == 2)
        claim = await cut_off(postgres_proxy, engine)
        async with durable.open_engine(url) as client:
            await client.cancel("it")
        async with durable.open_engine(url, [fan_out], dependencies=[second]) as successor:
            with pytest.raises(durable.ExecutionCancelled):
                await successor.run("it", fan_out)
        first.desk.set()
        await eventually(lambda: not claim.has_running_steps)
        postgres_proxy.resume()  # A new lease doesn't make the execution its own again.
        await eventually(lambda: not claims(engine))
    assert len(first.effects) == 2 and second.effects == ["undo"]


async def test_it_goes_on_if_it_is_back_before_anyone_takes_over(url, postgres_proxy):
    agency, route = Agency(), postgres_proxy.route(url)
    async with durable.open_engine(route, [fan_out], dependencies=[agency], threads=2) as engine:
        handle = await engine.start("it", fan_out)
        await eventually(lambda: len(agency.effects) == 2)
        claim = await cut_off(postgres_proxy, engine)
        agency.desk.set()
        await eventually(lambda: not claim.has_running_steps)
        assert len(agency.effects) == 2
        postgres_proxy.resume()
        assert await handle.result() == list(range(WIDTH))
        assert {call.attempts for call in await handle.history()} == {1}
    assert sorted(agency.effects) == list(range(WIDTH))


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
async def test_a_deferred_step_does_not_run_ahead_of_the_lease(url, postgres_proxy, loop):
    agency, route = Agency(), postgres_proxy.route(url)

    @durable.function(durability="deferred")
    def wait() -> None:
        agency.effects.append("wait")
        assert agency.desk.wait(90)

    @durable.function(durability="deferred", loop=loop)
    async def act() -> None:
        agency.effects.append("act")

    @durable.function
    async def chain(ctx: durable.Context) -> None:
        await ctx.run(wait)
        agency.effects.append("between")
        await ctx.run(act)

    async with durable.open_engine(route, [chain]) as engine:
        handle = await engine.start("it", chain)
        await eventually(lambda: agency.effects)
        claim = await cut_off(postgres_proxy, engine)
        agency.desk.set()
        await eventually(lambda: "between" in agency.effects and not claim.has_running_steps)
        assert agency.effects == ["wait", "between"]
        postgres_proxy.resume()
        await handle.result()
    assert agency.effects == ["wait", "between", "act"]
