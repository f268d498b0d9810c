"""Every kind of block has a way out, on which no step runs twice."""

import asyncio
import contextlib
import dataclasses
import sys
import time
import uuid

import pytest
import trio

import trio_durable as durable
from tests.support import Log, assert_blocked, finish, start_and_crash, status, work
from tests.world import crash
from trio_durable import testing


def flow_of(middle):
    @durable.function(name="flow")
    async def flow(ctx: durable.Context) -> str:
        await ctx.run(work, "before")
        await middle(ctx)
        await ctx.sleep(100)
        return await ctx.run(work, "after")

    return flow


async def nothing(ctx):
    pass


async def reads_the_clock(ctx):
    time.time()


async def deadlocks(ctx):
    await ctx.semaphore(0).acquire()


async def exits(ctx):
    sys.exit(1)


async def abandons_a_generator(ctx):
    async def numbers():
        async with ctx.open_nursery():
            yield 1

    async for _ in numbers():
        break


async def calls_namesakes(ctx):
    await ctx.run(durable.function(name=work.name)(lambda: None))


async def under_a_plain_deadline(ctx):
    with trio.CancelScope(deadline=1e9):
        await ctx.sleep(1)


MISTAKES = {
    "reads the clock": reads_the_clock,
    "isn't durable": lambda ctx: trio.sleep(1),
    "plain trio deadline": under_a_plain_deadline,
    "directly": lambda ctx: work(None, "direct"),
    "every branch waits": deadlocks,
    "SystemExit": exits,
    "async generator": abandons_a_generator,
    "two different functions": calls_namesakes,
}


@pytest.mark.parametrize("reason", MISTAKES)
async def test_a_mistake_is_mended_by_correcting_the_code(world, log, reason):
    async with world.engine([flow := flow_of(MISTAKES[reason])], dependencies=[log]) as engine:
        with pytest.raises(durable.Blocked, match=reason):
            await engine.run("it", flow)
    assert await finish(world, flow_of(nothing), dependencies=[log]) == "after"
    assert log.begun == ["before", "after"]


@dataclasses.dataclass
class Old:
    qty: int


@dataclasses.dataclass
class New:
    quantity: int


@durable.renamed(qty="quantity")
@dataclasses.dataclass
class Declared:
    quantity: int


def counting(kind, name="count", **options):
    @durable.function(name=name, **options)
    async def count(info: durable.Info) -> kind:
        info.dependency(Log).begun.append("count")
        return kind(3)

    return lambda ctx: ctx.run(count)


async def patched(ctx):
    if await ctx.patched("more"):
        await ctx.sleep(1)


def serving(*names):
    async def first() -> None: ...
    async def second() -> None: ...

    async def middle(ctx):
        async with ctx.serve(*({"first": first, "second": second}[name] for name in names)):
            await ctx.sleep(0.5)

    return middle


# By the reason: the code as it was, as it was changed, and as it was then mended.
CHANGES = {
    "ctx.patched": (nothing, lambda ctx: ctx.run(work, "more"), patched),
    "renamed": (counting(Old), counting(New), counting(Declared)),
    r"aliases=\['count'\]": (
        counting(Old),
        counting(Old, "tally"),
        counting(Old, "tally", aliases=["count"]),
    ),
    "Restore the handler": (serving("first"), serving("second"), serving("first", "second")),
}


@pytest.mark.parametrize("reason", CHANGES)
async def test_a_change_is_mended_as_the_reason_says(world, log, reason):
    old, changed, mended = map(flow_of, CHANGES[reason])
    async with world.engine([old], dependencies=[log]) as engine:
        await engine.start("it", old)
        if "handler" in reason:
            await engine.ask("it", "first")
        await trio.sleep(1)
        crash(engine)
    await assert_blocked(world, changed, reason, dependencies=[log])
    assert await finish(world, mended, dependencies=[log]) == "after"
    assert len(log.begun) == len(set(log.begun))


@pytest.mark.parametrize("seconds", [1, 3, 30])
async def test_a_block_lets_a_sibling_step_finish_and_keeps_its_result(world, log, seconds):
    def version(mistake):
        @durable.function(name="flow")
        async def flow(ctx: durable.Context) -> list[str]:
            async def careless():
                await ctx.run(work, "first", 1)
                await mistake(ctx)
                return await ctx.run(work, "next")

            return await ctx.gather(careless, ctx.run(work, "sibling", seconds))

        return flow

    async with world.engine([flow := version(reads_the_clock)], dependencies=[log]) as engine:
        began = trio.current_time()
        with pytest.raises(durable.Blocked):
            await engine.run("it", flow)
        assert trio.current_time() - began < 10
    assert await finish(world, version(nothing), dependencies=[log]) == ["next", "sibling"]
    # One that outlasts the grace is cancelled, and so has not finished.
    assert sorted(log.done) == ["first", "next", "sibling"]
    assert log.begun.count("sibling") == (2 if seconds == 30 else 1)


async def by_uuid4(ctx):
    with ctx.unchecked():
        return str(uuid.uuid4())


async def by_context(ctx):
    return f"{await ctx.uuid()} {await ctx.now()} {await ctx.random()}"


async def trusting(world, functions, log):
    async with world.engine(functions, dependencies=[log], linger=0) as engine:
        await trio.sleep(1)
        handle = await engine.get("it")
        assert "--trust-history" in (await handle.describe()).blocked_reason
        await engine.resume("it", trust_history=True)
        await trio.sleep(1)
        with contextlib.suppress(durable.Blocked):
            await handle.result()
        return await handle.history(), await handle.describe()


@pytest.mark.parametrize("mended", [by_uuid4, by_context])
@pytest.mark.parametrize("call", ["run", "rpc", "sub-workflow"])
async def test_trusted_calls_stand_and_one_in_flight_runs_as_recorded(world, log, mended, call):
    seen = []

    @durable.function
    async def inner(ctx: durable.Context, label: str, seconds: float) -> str:
        return await ctx.run(work, label, seconds)

    def version(make):
        @durable.function(name="flow")
        async def flow(ctx: durable.Context) -> None:
            start = ctx.rpc if call == "rpc" else ctx.run
            for seconds in (0, 10):
                seen.append(label := await make(ctx))
                await start(inner if call == "sub-workflow" else work, label, seconds)
            await ctx.sleep(100)
            await ctx.run(work, str(await ctx.uuid()))

        return flow

    async with world.engine([old := version(by_uuid4), work], dependencies=[log]) as engine:
        await engine.start("it", old)
        await trio.sleep(1)
        crash(engine)
    first, in_flight = seen
    history, description = await trusting(world, [new := version(mended), work], log)
    assert description.status == "resolved"
    assert log.done[:2] == [first, in_flight] and len(log.done) == 3
    seen.clear()
    for _ in range(2):
        await testing.replay([new], history.export())
    assert (seen[:2] == seen[2:]) is (mended is by_context)


async def test_an_asyncio_workflow_is_mended_by_trust_too(world, log):
    def version(make):
        @durable.function(name="flow", loop="asyncio")
        async def flow(ctx: durable.Context) -> None:
            async def part():
                await ctx.now()  # On record, behind another task's call.
                await ctx.run(work, await make(ctx))

            await asyncio.gather(ctx.run(work, "first"), part(), part())
            await asyncio.sleep(100)
            await ctx.run(work, str(await ctx.uuid()))

        return flow

    await start_and_crash(world, version(by_uuid4), after=1, dependencies=[log])
    history, description = await trusting(world, [new := version(by_context), work], log)
    assert description.status == "resolved"
    assert len(log.begun) == 4
    await testing.replay([new], history.export())


async def test_trust_ends_where_the_history_then_ended(world, log):
    def version(first, second):
        @durable.function(name="flow")
        async def flow(ctx: durable.Context) -> None:
            for label in (first, second):
                await ctx.run(work, label)
                await ctx.sleep(100)

        return flow

    await start_and_crash(world, version("a", "b"), after=1, dependencies=[log])
    async with world.engine([version("x", "b")], dependencies=[log]) as engine:
        await trio.sleep(1)
        await engine.resume("it", trust_history=True)
        await trio.sleep(150)
        assert await status(engine) == "suspended"
    await assert_blocked(world, version("x", "y"), '"b".*"y"')
    assert log.begun == ["a", "b"]


@pytest.mark.parametrize(("in_flight", "ends"), [(False, "resolved"), (True, "blocked")])
async def test_trusted_arguments_that_do_not_fit_are_never_run(world, log, in_flight, ends):
    @durable.function(name=work.name)
    async def narrower(size: int) -> str:
        raise AssertionError

    old = flow_of(lambda ctx: ctx.run(work, "middle", 10 * in_flight))

    @durable.function(name="flow")
    async def new(ctx: durable.Context) -> str:
        await ctx.run(narrower, 1)
        await ctx.run(narrower, 2)
        await ctx.sleep(100)
        return "done"

    await start_and_crash(world, old, after=1, dependencies=[log])
    _, description = await trusting(world, [new], log)
    assert description.status == ends
