"""asyncio steps under either engine, and trio steps under asyncio."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import pytest
import trio
import trio.testing

import trio_durable as durable
from trio_durable import aio
from trio_durable._steps.loops import run_on_asyncio
from trio_durable.testing import crash_test


@durable.function(loop="asyncio")
async def which_loop() -> int:
    await asyncio.sleep(0.001)
    return id(asyncio.get_running_loop())


@durable.function
async def three_at_once(ctx: durable.Context) -> list[int]:
    return await ctx.gather(*(ctx.run(which_loop) for _ in range(3)))


async def test_under_trio_steps_share_one_loop_that_outlives_engines(tmp_path):
    loops = []
    for id in "ab":
        async with durable.open_engine(tmp_path, [three_at_once]) as engine:
            loops += await engine.run(id, three_at_once)
    assert len(set(loops)) == 1


@durable.function
async def undeclared() -> int:
    return await asyncio.sleep(0.001, 7)


async def test_the_test_tools_run_them():
    await crash_test(undeclared, check=lambda result: result == 7, loop="asyncio")
    await crash_test(three_at_once, check=lambda loops: len(set(loops)) == 1)


@durable.function(loop="asyncio")
async def report(info: durable.Info) -> str:
    await info.publish("half")
    await info.checkpoint(1)
    return (await info.dependency(dict)["engine"].start("child", which_loop)).id


async def test_a_step_awaits_its_info_and_its_engine(location):
    shared = {}
    async with durable.open_engine(location, [report, which_loop], dependencies=[shared]) as engine:
        shared["engine"] = engine
        assert await engine.run("one", report) == "child"
        assert [entry.value async for entry in engine.subscribe("one")] == ["half"]


async def test_cancellation_waits_for_cleanup_and_keeps_a_late_result():
    began, log = threading.Event(), []

    async def step(swallow):
        began.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0.01)
            log.append("cleaned up")
            if not swallow:
                raise
        return "kept"

    async def attempt(swallow):
        log.append(await run_on_asyncio(lambda: step(swallow)))

    for swallow, expected in [(False, ["cleaned up"]), (True, ["cleaned up", "kept"])]:
        began.clear()
        log.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(attempt, swallow)
            await trio.to_thread.run_sync(began.wait)
            nursery.cancel_scope.cancel()
        assert log == expected


async def test_a_step_cancelled_before_it_begins_never_does():
    held, release, log = threading.Event(), threading.Event(), []

    async def hog():
        held.set()
        release.wait()

    async def step():
        log.append("began")

    async with trio.open_nursery() as outer:
        outer.start_soon(run_on_asyncio, hog)
        await trio.to_thread.run_sync(held.wait)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_on_asyncio, step)
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
            with trio.CancelScope(shield=True):
                await trio.testing.wait_all_tasks_blocked()
            release.set()
    assert log == []


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_a_loop_of_its_own():
    def use():
        return trio.run(run_on_asyncio, lambda: asyncio.sleep(0, 7))

    use()
    if (child := os.fork()) == 0:
        try:
            os._exit(use())
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize("limit", ["timeout", "heartbeat"])
def test_a_time_limit_cancels_once_and_the_step_is_retried(on_asyncio, tmp_path, limit):
    log = []

    @durable.function(retry=durable.Retry(on=trio.TooSlowError, attempts=2), **{limit: 0.02})
    async def hangs(info: durable.Info) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.03)
            log.append(info.attempt)

    @on_asyncio
    async def main():
        async with aio.open_engine(tmp_path / "state", [hangs]) as engine:
            with pytest.raises(trio.TooSlowError, match=limit):
                await engine.run("it", hangs)

    assert log == [1, 2]


def test_each_report_puts_off_the_heartbeat(tmp_path):
    class Leaping(asyncio.SelectorEventLoop):
        ahead = 0

        def time(self):
            return super().time() + self.ahead

    @durable.function(heartbeat=100)
    async def crawl(info: durable.Info) -> str:
        for page in range(5):
            asyncio.get_running_loop().ahead += 60
            await info.checkpoint(page)
        return "done"

    async def main():
        async with aio.open_engine(tmp_path, [crawl]) as engine:
            return await engine.run("it", crawl)

    with asyncio.Runner(loop_factory=Leaping) as runner:
        assert runner.run(main()) == "done"


def test_a_program_that_dies_just_before_the_engine_stops_is_no_outcome(on_asyncio, tmp_path):
    died = asyncio.Event()

    @durable.function
    async def runs_a_program() -> None:
        died.set()
        raise subprocess.CalledProcessError(-signal.SIGTERM, "program")

    @on_asyncio
    async def main():
        async with aio.open_engine(tmp_path / "state", [runs_a_program]) as engine:
            await engine.start("it", runs_a_program)
            await died.wait()
        async with aio.open_engine(tmp_path / "state") as engine:
            assert await (await engine.get("it")).status() == "queued"


async def leave():
    sys.exit(0)


@durable.function(loop="asyncio")
async def stray(how: str) -> None:
    if how == "exit":
        await leave()
    if how == "exit in a task":
        await asyncio.create_task(leave())
    asyncio.current_task().cancel()
    await asyncio.sleep(60)


async def check_blocks_alone(engine, how):
    with pytest.raises(durable.Blocked, match="SystemExit" if "exit" in how else "CancelledError"):
        await engine.run(how, stray, how)
    assert await engine.run(f"after {how}", which_loop)


async def test_a_stray_exit_stops_no_loop_under_trio(tmp_path):
    async with durable.open_engine(tmp_path, [stray, which_loop]) as engine:
        for how in ("exit", "exit in a task", "cancel"):
            await check_blocks_alone(engine, how)


def test_a_stray_exit_stops_no_loop_under_asyncio(on_asyncio, tmp_path):
    @on_asyncio
    async def main():
        async with aio.open_engine(tmp_path / "state", [stray, which_loop]) as engine:
            for how in ("exit", "cancel"):
                await check_blocks_alone(engine, how)


async def asyncio_timeout():
    async with asyncio.timeout(1):
        pass


async def asyncio_task_group():
    async with asyncio.TaskGroup():
        pass


async def wrapped():
    try:
        await asyncio.sleep(0.001)
    except Exception as error:
        raise ConnectionError("the library's own message") from error


NEEDS_ASYNCIO = {
    "sleep": lambda: asyncio.sleep(0.001),
    "yield": lambda: asyncio.sleep(0),
    "event": lambda: asyncio.Event().wait(),
    "timeout": asyncio_timeout,
    "task group": asyncio_task_group,
    "wrapped": wrapped,
}
NEEDS_TRIO = {
    "sleep": lambda: trio.sleep(0.001),
    "yield": trio.lowlevel.cancel_shielded_checkpoint,
    "event": lambda: trio.Event().wait(),
    "thread": lambda: trio.to_thread.run_sync(int),
}


@durable.function(loop="trio")
async def wrongly_on_trio(name: str) -> None:
    await NEEDS_ASYNCIO[name]()


@durable.function(loop="asyncio")
async def wrongly_on_asyncio(name: str) -> None:
    await NEEDS_TRIO[name]()


async def check_advice(open_engine, store):
    cases = [(wrongly_on_trio, NEEDS_ASYNCIO, "asyncio"), (wrongly_on_asyncio, NEEDS_TRIO, "trio")]
    async with open_engine(store, [wrongly_on_trio, wrongly_on_asyncio]) as engine:
        for step, names, needed in cases:
            for name in names:
                with pytest.raises(Exception, match=f'loop="{needed}"'):
                    await engine.run(f"{needed} {name}", step, name)


async def test_the_wrong_loop_is_named_under_trio(tmp_path):
    await check_advice(durable.open_engine, tmp_path)


def test_the_wrong_loop_is_named_under_asyncio(on_asyncio, tmp_path):
    on_asyncio(lambda: check_advice(aio.open_engine, tmp_path / "state"))
