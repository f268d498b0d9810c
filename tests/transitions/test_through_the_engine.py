"""What the transitions give to users, through the public calls."""

import logging
import random

import trio

import trio_durable as durable
from tests.internals import Run, claims, runtime_of, signals, take_from_owner
from tests.support import work
from tests.world import crash
from trio_durable._records.execution import Crashes
from trio_durable._transitions.basics import enqueue

from .support import items


async def test_a_growing_conversation_is_stored_about_once_and_read_whole(world):
    def reply_to(count):
        return random.Random(count).randbytes(1020).hex()

    @durable.function
    async def ask(turn: int, messages: list[str], model: str) -> str:
        return reply_to(len(messages))

    @durable.function
    async def judge(conversation: list[str], turn: int) -> str:
        return reply_to(len(conversation))

    @durable.function
    async def agent(ctx: durable.Context) -> int:
        messages = []
        for turn in range(200):
            call = ctx.run(judge, messages, turn) if turn % 2 else ctx.run(ask, turn, messages, "m")
            messages.append(await call)
            if turn % 70 == 69:
                await ctx.sleep(3600)
        return len(messages)

    async with world.engine([agent]) as engine:
        handle = await engine.start("it", agent)
        assert await handle.result() == 200
        history = await handle.history()
    assert history[-1].arguments["conversation"] == [reply_to(n) for n in range(199)]
    assert sum(len(value) for _, value in items(world, b"")) < 1_600_000


async def test_a_small_tenant_does_not_wait_for_a_large_ones_backlog(world):
    served = []

    @durable.function
    async def note(tenant: str) -> None:
        served.append(tenant)

    @durable.function
    async def job(ctx: durable.Context, tenant: str) -> None:
        async with ctx.limit("door", 1, fair_by=tenant):
            await ctx.run(note, tenant)
            await ctx.sleep(10)

    async with world.engine([job]) as engine:
        for n in range(20):
            await engine.start(str(n), job, "large")
        await trio.sleep(1)
        await engine.run("small", job, "small")
    assert served[:2] == ["large", "small"]


async def test_a_child_that_waits_for_its_parents_permit_is_logged(world, caplog):
    @durable.function
    async def nest(ctx: durable.Context) -> None:
        async with ctx.limit("door", 1):
            await ctx.rpc(nest)

    async with world.engine([nest]) as engine:
        await engine.start("top", nest)
        await trio.sleep(60)
    [warning] = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert "door" in warning and "top" in warning


async def test_a_killed_step_resumes_from_its_checkpoint_in_a_new_run(world):
    @durable.function
    async def load(info: durable.Info) -> None:
        for row in range(info.last_checkpoint(int) or 0, 4):
            await info.publish(row)
            await info.checkpoint(row + 1)
            await trio.sleep(10)

    async with world.engine([load]) as engine:
        await engine.start("it", load)
        await trio.sleep(15)
        crash(engine)
    async with world.engine([load]) as engine:
        await (await engine.get("it")).result()
        stream = [(each.value, each.attempt, each.run) async for each in engine.subscribe("it")]
    assert stream == [(0, 1, 1), (1, 1, 1), (2, 1, 2), (3, 1, 2)]


def make_suspect(world, id, crashes):
    def change(txn):
        (execution := txn.execution(id)).crashes = Crashes(crashes)
        txn.save(execution)

    world.store.write(change)


async def test_a_suspect_whose_suspension_is_called_off_still_has_its_slot(world, monkeypatch):
    @durable.function
    async def reader(ctx: durable.Context) -> int:
        return await ctx.receive("numbers", int)

    def suspend_too_late(run, suspend=Run.suspend):
        world.store.write(lambda txn: signals.send(txn, run.execution.id, "numbers", b"1"))
        suspend(run)

    async with world.engine([reader]) as engine:
        for id in ("first", "last"):
            await engine.start(id, reader)
        await trio.sleep(1)
    for id, crashes in [("first", 3), ("last", 4)]:
        world.store.write(lambda txn, id=id: enqueue(txn, txn.execution(id)))
        make_suspect(world, id, crashes)
    monkeypatch.setattr(Run, "suspend", suspend_too_late)
    async with world.engine([reader], concurrency=1) as engine:
        with trio.fail_after(600):
            assert [await engine.run(id, reader) for id in ("first", "last")] == [1, 1]


async def test_a_crash_stops_a_suspect_that_was_claimed_again_before_its_trial(world, log):
    async with world.engine([work], dependencies=[log], grace=0) as engine:
        for id in ("first", "second"):
            await engine.start(id, work, id, 3600)
            await trio.sleep(1)
    for id in ("first", "second"):
        make_suspect(world, id, 3)
    log.begun.clear()
    with trio.fail_after(600):
        async with world.engine([work], dependencies=[log]) as engine:
            await trio.sleep(1)
            [waiting] = {"first", "second"} - {*log.begun}
            earlier = claims(engine)[waiting]
            take_from_owner(world.store, waiting)
            runtime_of(engine).worker.sweeper.force()
            await trio.sleep(1)
            assert claims(engine)[waiting] is not earlier and earlier.done.is_set()
            crash(engine)
    assert waiting not in log.begun
