"""An asyncio user's tests, which import no trio. test_tools.py runs them under pytest-asyncio."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import trio_durable as durable
from trio_durable.testing import advance, crash_test, fake_info, open_test_engine, replay

DAY = timedelta(days=1)


class Mailer:
    def __init__(self):
        self.loop = asyncio.get_running_loop()
        self.sent = {}


@durable.function(timeout=30)
async def send(info: durable.Info, text: str) -> None:
    mailer = info.dependency(Mailer)
    assert asyncio.get_running_loop() is mailer.loop
    await asyncio.sleep(0.002)
    await info.publish(text)
    mailer.sent[info.id] = text


@durable.function
async def trial(ctx: durable.Context) -> str:
    await ctx.run(send, "welcome")
    with ctx.move_on_after(7 * DAY):
        return await ctx.promise("plan", str)
    await ctx.run(send, "reminder")
    await ctx.sleep(23 * DAY)
    return f"lapsed on {await ctx.now():%d %B}"


@pytest.fixture
async def mailer():
    return Mailer()


@pytest.fixture
async def engine(mailer):
    start = datetime(2030, 1, 1, tzinfo=UTC)
    async with open_test_engine([trial], dependencies=[mailer], start=start) as engine:
        yield engine


async def test_time_skips_while_a_result_is_awaited(engine, mailer):
    assert await engine.run("one", trial) == "lapsed on 31 January"
    assert list(mailer.sent.values()) == ["welcome", "reminder"]
    await replay([trial], await (await engine.get("one")).history())


async def test_time_does_not_skip_otherwise(engine):
    handle = await engine.start("one", trial)
    for _ in range(10):
        await asyncio.sleep(0.01)
        await handle.describe()
    await engine.resolve("one", "plan", "gold")
    assert await handle.result() == "gold"


async def test_advance_runs_what_falls_due_and_no_more(engine, mailer):
    handle = await engine.start("one", trial)
    await advance(engine, 6 * DAY)
    assert list(mailer.sent.values()) == ["welcome"]
    await advance(engine, DAY + timedelta(minutes=1))
    assert list(mailer.sent.values()) == ["welcome", "reminder"]
    assert await handle.status() == "suspended"
    await advance(engine, 23 * DAY)
    assert await handle.status() == "resolved"


async def test_a_wait_can_be_given_up():
    @durable.function
    async def forever(ctx: durable.Context) -> None:
        await ctx.promise("never", None)

    async with open_test_engine([forever]) as engine:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.run("one", forever), 0.05)


async def test_steps_are_replaced_by_fakes_of_either_kind():
    async def later(info, text):
        await asyncio.sleep(0)
        raise ConnectionError(text)

    for fake, expected in [(later, ConnectionError), (lambda info, text: 1 / 0, ZeroDivisionError)]:
        async with open_test_engine([trial], replace={send: fake}) as engine:
            with pytest.raises(expected):
                await engine.run("one", trial)


@pytest.mark.parametrize("beside", [None, "engine"])
async def test_crashes_with_hooks_that_use_asyncio(mailer, beside):
    async def drive(engine, id):
        await asyncio.sleep(0.001)
        await advance(engine, DAY)
        await engine.resolve(id, "plan", "gold")

    async def check(result):
        assert asyncio.get_running_loop() is mailer.loop
        assert (result, list(mailer.sent.values())) == ("gold", ["welcome"])

    options = {"setup": mailer.sent.clear, "check": check, "dependencies": [mailer]}
    if beside is None:
        assert await crash_test(trial, drive=drive, **options) >= 4
    else:
        async with open_test_engine():
            with pytest.raises(AssertionError, match="lapsed"):
                await crash_test(trial, **options)


async def test_a_step_is_called_directly(mailer):
    info = fake_info(id="key", dependencies=[mailer])
    await send(info, "hello")
    assert mailer.sent == {"key": "hello"} and info.published == ["hello"]
