"""A step that misbehaves, or whose store does, harms nothing else and gets no false outcome."""

import queue
import sys
import threading

import pytest
import trio

import trio_durable as durable
from tests.internals import Step, runtime_of


@pytest.fixture
def outage(world, monkeypatch):
    """Gives an async function that has the store refuse every write for some seconds."""

    async def last(seconds):
        def refuse(change, ids=()):
            raise durable.StoreError("the disk is full")

        with monkeypatch.context() as patch:
            patch.setattr(world.store, "write", refuse)
            await trio.sleep(seconds)

    return last


async def within(kind):
    if kind == "nursery":
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep, 100)
            yield 1
    else:
        with trio.CancelScope(shield=True) if kind == "shield" else trio.move_on_after(1):
            yield 1


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("kind", ["deadline", "shield", "nursery"])
@pytest.mark.parametrize("priority", [5, 0])
async def test_a_scope_that_a_step_leaves_open_reaches_no_other_step(
    world, caplog, kind, waits, priority
):
    @durable.function
    async def first() -> int:
        if waits:
            await trio.sleep(0.5)
        async for value in within(kind):
            return value

    @durable.function(timeout=20)
    async def slow(seconds: float) -> str:
        try:
            await trio.sleep(seconds)
        except trio.Cancelled:
            return "cancelled"
        return "slept"

    @durable.function
    async def flow(ctx: durable.Context) -> list[int | str]:
        calls = ctx.run(first), ctx.run(slow, 10), ctx.run(first), ctx.run(slow, 30)
        return [*await ctx.gather(*calls), await ctx.run(first), await ctx.run(slow, 30)]

    async with world.engine([flow]) as engine:
        results = await engine.run("it", flow).priority(priority)
        assert results == [1, "slept", 1, "cancelled", 1, "cancelled"]
    assert "left a cancel scope or a nursery open" in caplog.text


async def test_a_fault_of_the_engine_after_an_attempt_blocks_only_its_execution(world, monkeypatch):
    @durable.function
    async def step(fails: bool) -> int:
        return 1 // (not fails)

    async with world.engine([step]) as engine:
        monkeypatch.setattr(Step, "_delay_after", lambda *_: [][0])
        with pytest.raises(durable.Blocked, match="IndexError"):
            await engine.run("it", step, True)
        assert await engine.run("neighbour", step, False) == 1


async def test_an_exit_as_a_result_is_encoded_blocks_only_its_execution(world, monkeypatch):
    @durable.function
    async def step() -> int:
        return 1

    async with world.engine([step]) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(Step, "_succeeded", lambda *_: sys.exit(3))
            with pytest.raises(durable.Blocked, match="SystemExit"):
                await engine.run("it", step)
        assert await engine.run("neighbour", step) == 1


async def test_waiting_for_a_checkpoints_flush_is_no_missed_heartbeat(world, outage):
    @durable.function(heartbeat=5)
    async def crawl(info: durable.Info, hangs: bool) -> str:
        for page in range(3):
            await trio.sleep(1)
            await info.checkpoint(page)
        await trio.sleep(6 if hangs else 4)
        return "done"

    async with world.engine([crawl]) as engine:
        steady = await engine.start("steady", crawl, False)
        hanging = await engine.start("hanging", crawl, True)
        await trio.sleep(2.5)
        await outage(30)
        await trio.sleep(30)
        assert await steady.result() == "done"
        with pytest.raises(trio.TooSlowError, match="heartbeat"):
            await hanging.result()


async def test_a_thread_is_told_that_its_checkpoint_was_never_stored(tmp_path, monkeypatch):
    sent, raised = threading.Event(), queue.SimpleQueue()

    def refuse(change, ids=()):
        sent.set()
        raise durable.StoreError("the disk is full")

    @durable.function
    def step(info: durable.Info) -> None:
        monkeypatch.setattr(runtime_of(engine).batcher.store, "write", refuse)
        try:
            raised.put(info.checkpoint_sync(1))
        except trio.ClosedResourceError as error:
            raised.put(error)

    async with durable.open_engine(tmp_path, [step], grace=0) as engine:
        await engine.start("it", step)
        await trio.to_thread.run_sync(sent.wait)
    assert "let this execution go" in str(await trio.to_thread.run_sync(raised.get, True, 60))
