"""The engine's own threads. These tests are in real time, which is all that a thread knows."""

import threading
import time

import pytest
import trio

import trio_durable as durable
from tests.durability.support import eventually
from tests.internals import attempt, claims
from trio_durable.testing import open_test_engine


class Desk:
    """Steps note that they have begun, and then wait until it opens."""

    def __init__(self):
        self.begun = []
        self.open = threading.Event()


@pytest.fixture
def desk():
    yield (desk := Desk())
    desk.open.set()


@durable.function
def queue_up(info: durable.Info, label: str) -> str:
    desk = info.dependency(Desk)
    desk.begun.append(label)
    assert desk.open.wait(90)
    return label


@durable.function
async def crowd(ctx: durable.Context, count: int) -> None:
    await ctx.gather(*(ctx.run(queue_up, str(n)) for n in range(count)))


async def has_queued(engine, id):
    await eventually(lambda: id in claims(engine) and claims(engine)[id].has_running_steps)
    await trio.testing.wait_all_tasks_blocked()


@pytest.mark.parametrize(("option", "count"), [(None, 40), (3, 3), (60, 60)])
async def test_steps_that_fill_them_leave_trios_threads_free(tmp_path, desk, option, count):
    async with durable.open_engine(
        tmp_path, [crowd], dependencies=[desk], threads=option
    ) as engine:
        handle = await engine.start("it", crowd, 70)
        await eventually(lambda: len(desk.begun) >= count)
        assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
        assert await trio.Path(tmp_path).exists()
        assert len(desk.begun) == count
        desk.open.set()
        await handle.result()


async def test_a_step_runs_while_the_application_has_all_of_trios(tmp_path, desk):
    limiter = trio.to_thread.current_default_thread_limiter()
    while limiter.available_tokens:
        limiter.acquire_on_behalf_of_nowait(object())
    desk.open.set()
    async with durable.open_engine(tmp_path, [queue_up], dependencies=[desk]) as engine:
        assert await engine.run("it", queue_up, "a") == "a"


async def test_the_most_urgent_step_gets_the_next_thread(location, desk):
    @durable.function
    async def urgent_call(ctx: durable.Context) -> None:
        await ctx.run(queue_up, "urgent call").priority(8)

    functions = [queue_up, urgent_call]
    async with durable.open_engine(location, functions, dependencies=[desk], threads=1) as engine:
        for label, priority in [("first", 5), ("low", 1), ("a", 5), ("b", 5), ("high", 9)]:
            await engine.start(label, queue_up, label).priority(priority)
            await has_queued(engine, label)
        await engine.start("call", urgent_call).priority(1)
        await has_queued(engine, "call")
        desk.open.set()
        await eventually(lambda: len(desk.begun) == 6)
    assert desk.begun == ["first", "high", "urgent call", "a", "b", "low"]


@pytest.mark.parametrize("option", ["timeout", "heartbeat"])
def test_an_attempt_is_timed_from_its_start(tmp_path, desk, option):
    clock = trio.testing.MockClock(rate=1)

    @durable.function(**{option: 100})
    def brief() -> str:
        return "in time"

    async def main():
        options = {"dependencies": [desk], "threads": 1}
        async with durable.open_engine(tmp_path, [queue_up, brief], **options) as engine:
            await engine.start("first", queue_up, "first")
            await has_queued(engine, "first")
            handle = await engine.start("it", brief)
            await has_queued(engine, "it")
            clock.jump(1000)
            await trio.testing.wait_all_tasks_blocked()
            desk.open.set()
            return await handle.result()

    assert trio.run(main, clock=clock) == "in time"


async def test_a_step_that_is_cancelled_in_the_queue_never_starts(location, desk):
    async with durable.open_engine(location, [queue_up], dependencies=[desk], threads=1) as engine:
        for id in ("first", "cancelled", "terminated", "last"):
            await engine.start(id, queue_up, id)
            await has_queued(engine, id)
        await engine.cancel("cancelled")
        await engine.terminate("terminated")
        await eventually(lambda: len(claims(engine)) == 2)
        desk.open.set()
        assert await engine.run("last", queue_up, "last") == "last"
    assert desk.begun == ["first", "last"]


async def test_leaving_starts_no_queued_step_and_fails_none(location, desk):
    options = {"dependencies": [desk], "threads": 1, "grace": 90}
    async with durable.open_engine(location, [crowd], **options) as engine:
        await engine.start("it", crowd, 5)
        await eventually(lambda: desk.begun)
        desk.open.set()
    assert len(desk.begun) == 1
    async with durable.open_engine(location, [crowd], **options) as engine:
        await engine.run("it", crowd, 5)
    assert sorted(desk.begun) == list("01234")


async def test_a_thread_that_outlasts_its_timeout_delivers_its_result(
    tmp_path, desk, monkeypatch, caplog
):
    @durable.function(timeout=0.5)
    def late() -> str:
        assert desk.open.wait(90)
        return "late"

    monkeypatch.setattr(attempt, "_SLOW_STOP_SECONDS", 0)
    async with durable.open_engine(tmp_path, [late]) as engine:
        handle = await engine.start("it", late)
        await eventually(lambda: "its thread goes on" in caplog.text)
        desk.open.set()
        assert await handle.result() == "late"


async def test_a_thread_that_checks_for_a_cancel_stops_and_frees_its_place(tmp_path):
    @durable.function(timeout=0.05)
    def endless() -> None:
        while True:
            trio.from_thread.check_cancelled()
            time.sleep(0.001)

    async with durable.open_engine(tmp_path, [endless], threads=1) as engine:
        for id in "ab":
            with pytest.raises(trio.TooSlowError):
                await engine.run(id, endless)


async def test_a_thread_that_was_told_to_stop_takes_no_other_step(tmp_path, desk):
    @durable.function
    def looks() -> str:
        trio.from_thread.check_cancelled()
        return threading.current_thread().name

    functions = [queue_up, looks]
    async with durable.open_engine(tmp_path, functions, dependencies=[desk], threads=1) as engine:
        await engine.start("first", queue_up, "first")
        await eventually(lambda: desk.begun)
        handle = await engine.start("next", looks)
        await has_queued(engine, "next")
        await engine.terminate("first")
        await eventually(lambda: "first" not in claims(engine))
        assert await handle.status() == "running"  # The abandoned thread still counts.
        desk.open.set()
        assert await handle.result() == looks.name
    assert trio.testing.active_thread_count() == 0


async def test_a_step_fails_if_the_system_has_no_thread_for_it(tmp_path, desk, monkeypatch):
    async def refuse(*args, **options):
        raise RuntimeError("can't start new thread")

    desk.open.set()
    async with durable.open_engine(tmp_path, [queue_up], dependencies=[desk], threads=1) as engine:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
            patch.setattr(trio.to_thread, "run_sync", refuse)
            await engine.run("it", queue_up, "a")
        assert await engine.run("next", queue_up, "b") == "b"


async def test_a_thread_that_outlives_the_grace_overlaps_its_rerun(tmp_path, desk):
    for runs in (1, 2):
        async with durable.open_engine(
            tmp_path, [queue_up], dependencies=[desk], grace=0
        ) as engine:
            await engine.start("it", queue_up, "a")
            await eventually(lambda runs=runs: len(desk.begun) == runs)
    assert desk.begun == ["a", "a"] and not desk.open.is_set()


async def test_an_autojump_clock_skips_past_a_thread(autojump_clock):
    @durable.function(timeout=3600)
    def waits() -> None:
        while True:
            trio.from_thread.check_cancelled()
            time.sleep(0.001)

    async with open_test_engine([waits]) as engine:
        with pytest.raises(trio.TooSlowError):
            await engine.run("it", waits)
