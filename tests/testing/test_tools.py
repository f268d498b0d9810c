"""Virtual time and fakes, for tests on trio, on asyncio and with no event loop."""

import asyncio
import dataclasses
import re
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest
import trio

import trio_durable as durable
from tests.programs import ROOT, environment
from trio_durable.testing import (
    _time,
    advance,
    crash_test,
    fake_info,
    open_test_engine,
    replay,
    run,
)

DAY = timedelta(days=1)


def test_an_asyncio_users_tests_pass_under_pytest_asyncio(tmp_path):
    settings = ["asyncio_mode=auto", "asyncio_default_fixture_loop_scope=function"]
    (tmp_path / "pytest.ini").write_text("\n".join(["[pytest]", *settings, "filterwarnings=error"]))
    (tmp_path / "test_it.py").write_text(
        (ROOT / "tests/testing/under_pytest_asyncio.py").read_text()
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_asyncio.plugin"]
    variables = environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, timeout=120)
    assert b"8 passed" in done.stdout, done.stdout.decode()


@durable.function(timeout=10)
def stamp(info: durable.Info, day: int) -> int:
    time.sleep(0.002)
    info.dependency(list).append(day)
    return day


@durable.function
async def daily(ctx: durable.Context, days: int) -> str:
    for day in range(days):
        await ctx.sleep(DAY)
        await ctx.run(stamp, day)
    return f"{await ctx.now():%d %B}"


@durable.function
async def approval(ctx: durable.Context) -> str:
    return await ctx.promise("answer", str)


def test_run_gives_the_result_or_the_exception():
    days, start = [], datetime(2030, 1, 1, tzinfo=UTC)
    assert run(daily, 3, dependencies=[days], start=start) == "04 January" and days == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        run(daily, 1, replace={stamp: lambda info, day: 1 / day})


def test_run_says_why_a_workflow_cannot_finish():
    with pytest.raises(AssertionError, match=r"approval can't finish.*drive="):
        run(approval)
    with pytest.raises(durable.Blocked, match="dependency of type list"):
        run(daily, 1)


def test_run_has_steps_and_its_driver_on_asyncio():
    @durable.function(timeout=10)
    async def shout(text: str) -> str:
        return await asyncio.sleep(0.002, text.upper())

    @durable.function
    async def flow(ctx: durable.Context) -> str:
        return await ctx.run(shout, await ctx.run(approval))

    async def drive(engine, id):
        await asyncio.sleep(0)
        await engine.resolve(id, "answer", "yes")

    assert run(flow, drive=drive, loop="asyncio") == "YES"


async def test_misuse_is_refused_with_a_remedy(tmp_path):
    with pytest.raises(RuntimeError, match="use open_test_engine"):
        run(approval)
    with pytest.raises(TypeError, match="must be a function"):
        async with open_test_engine([daily], replace={stamp: 5}):
            pass
    with pytest.raises(TypeError, match="no option 'dependences'; did you mean 'dependencies'"):
        await crash_test(approval, dependences=[])
    async with durable.open_engine(tmp_path) as engine:
        with pytest.raises(TypeError, match="open it with open_test_engine"):
            await advance(engine, 1)


@pytest.mark.parametrize("clock", [None, {}, {"autojump_threshold": 0}], ids=str)
def test_advance_runs_what_falls_due_on_any_of_trios_clocks(clock):
    async def main():
        days = []
        async with open_test_engine([daily], dependencies=[days]) as engine:
            handle = await engine.start("it", daily, 5)
            await advance(engine, 3.5 * DAY)
            assert days == [0, 1, 2]
            await advance(engine, 2 * DAY)
            assert await handle.status() == "resolved"

    trio.run(main, clock=None if clock is None else trio.testing.MockClock(**clock))


async def test_a_timer_at_the_very_end_falls_due(mock_clock):
    days = []
    async with open_test_engine([daily], dependencies=[days]) as engine:
        await engine.start("it", daily, 2)
        await advance(engine, DAY - timedelta(seconds=1))
        assert days == []
        await advance(engine, 1)
        assert days == [0]


def test_advance_takes_a_step_that_hangs_to_its_timeout(monkeypatch):
    monkeypatch.setattr(_time, "PATIENCE_SECONDS", 0.05)

    @durable.function(timeout=3600)
    async def hang() -> None:
        await asyncio.Event().wait()

    async def main():
        async with open_test_engine([hang]) as engine:
            handle = await engine.start("it", hang)
            await advance(engine, 3500)
            assert await handle.status() == "running"
            await advance(engine, 200)
            assert await handle.status() == "rejected"

    asyncio.run(main())


@dataclasses.dataclass
class Cursor:
    pages: list[int]


def test_a_fake_info_keeps_copies_and_refuses_what_an_engine_would():
    info = fake_info(attempt=2, tags={"shop": "east"})
    assert isinstance(info, durable.Info) and info.id != fake_info().id
    assert (info.attempt, info.tags, info.last_checkpoint(Cursor)) == (2, {"shop": "east"}, None)
    info.checkpoint_sync(cursor := Cursor([1]))
    cursor.pages.append(2)
    assert info.checkpoints == [info.last_checkpoint(Cursor)] == [Cursor([1])]
    with pytest.raises(durable.SerializationError):
        info.publish_sync(object())
    with pytest.raises(durable.NotFound, match=r"fake_info\(dependencies"):
        info.dependency(Cursor)
    public = {name for name in vars(durable.Info) if not name.startswith("_")}
    assert public <= vars(type(info)).keys()


@durable.function
def greet(name: str) -> None:
    pass


@durable.function
async def greet_all(ctx: durable.Context, names: list[str]) -> None:
    for name in set(names):
        await ctx.run(greet, name)


@durable.function
async def greet_in_order(ctx: durable.Context, names: list[str]) -> None:
    for name in sorted(set(names)):
        await ctx.run(greet, name)


def test_every_tool_catches_a_workflow_that_depends_on_a_sets_order(tmp_path):
    names = ["ada", "bo", "cy"]

    async def opening():
        async with open_test_engine([greet_all]):
            pass

    async def replaying():
        async with durable.open_engine(tmp_path, [greet_all]) as engine:
            await engine.run("it", greet_all, names)
            await replay([greet_all], await (await engine.get("it")).history())

    for tool in (
        lambda: run(greet_all, names),
        lambda: asyncio.run(crash_test(greet_all, names)),
        lambda: asyncio.run(opening()),
        lambda: trio.run(replaying),
    ):
        with pytest.raises(AssertionError, match=r"test_tools.py:\d+.*sorted"):
            tool()
    run(greet_in_order, names)


DEBUGGED = """
import asyncio, sys, trio
import trio_durable as durable
from trio_durable import aio

@durable.function
async def on_loop() -> None:
    await {library}.sleep(0.001)

@durable.function
def in_thread() -> None:
    pass

@durable.function
async def flow(ctx: durable.Context) -> None:
    breakpoint()
    await ctx.run(on_loop)
    await ctx.run(in_thread)
    await ctx.sleep(0.001)
    return None

async def main():
    async with {opener}.open_engine("state", [flow]) as engine:
        await engine.run("it", flow)

{start}
"""


@pytest.mark.parametrize(
    ("library", "opener", "start"),
    [("trio", "durable", "trio.run(main)"), ("asyncio", "aio", "asyncio.run(main())")],
    ids=["trio", "asyncio"],
)
def test_pdb_steps_over_a_durable_call_to_the_next_line(tmp_path, library, opener, start):
    (tmp_path / "app.py").write_text(DEBUGGED.format(library=library, opener=opener, start=start))
    typed = "until 17\n" * (sys.version_info >= (3, 13)) + "next\n" * 3 + "continue\n"
    done = subprocess.run(
        [sys.executable, "app.py"],
        cwd=tmp_path,
        env=environment(),
        input=typed,
        text=True,
        capture_output=True,
        check=True,
        timeout=60,
    )
    stops = re.findall(r"(\w+\.py)\((\d+)\)", done.stdout)
    assert stops[-4:] == [("app.py", str(line)) for line in range(17, 21)], done.stdout
