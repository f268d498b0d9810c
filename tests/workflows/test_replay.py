import asyncio
import contextvars
import functools
import random
from collections import Counter
from functools import partial

import pytest
import trio

import trio_durable as durable
from tests.support import assert_blocked, finish, start_and_crash, status, work
from tests.world import crash
from trio_durable.testing import crash_test, open_test_engine


@pytest.mark.parametrize("seed", range(3))
async def test_branches_get_their_own_results_at_every_crash(seed, log, autojump_clock):
    @durable.function
    async def flow(ctx: durable.Context) -> list[list[str]]:
        async def branch(name):
            return [await ctx.run(work, f"{name}{i}", await ctx.random()) for i in range(3)]

        return await ctx.gather(*(partial(branch, name) for name in "abc"))

    def check(result):
        assert result == [[f"{name}{i}" for i in range(3)] for name in "abc"]
        again = [label for label, times in Counter(log.begun).items() if times > 1]
        assert len({label[0] for label in again}) == len(again), "more than was in flight reran"

    crashes = await crash_test(
        flow, check=check, setup=log.begun.clear, seed=seed, dependencies=[log]
    )
    assert crashes >= 18


async def test_replay_keeps_the_order_in_which_branches_ended(world, log):
    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        order = []

        async def branch(label, seconds):
            order.append(await ctx.run(work, label, seconds))

        await ctx.gather(partial(branch, "slow", 2), partial(branch, "fast", 1))
        await ctx.sleep(10)
        return order

    await start_and_crash(world, flow, after=3, dependencies=[log])
    assert await finish(world, flow) == ["fast", "slow"]
    assert len(log.begun) == 2


async def test_a_harmless_edit_resumes_and_a_swap_blocks_until_restored(world, log):
    def flow(first, second, *, keyword=False):
        @durable.function(name="flow")
        async def workflow(ctx: durable.Context) -> str:
            await (ctx.run(work, label=first, seconds=0) if keyword else ctx.run(work, first))
            await ctx.run(work, second)
            await ctx.sleep(100)
            return "done"

        return workflow

    await start_and_crash(world, flow("a", "b"), after=1, dependencies=[log])
    async with world.engine([flow("a", "b", keyword=True)], linger=0) as engine:
        await trio.sleep(1)
        assert await status(engine) == "suspended"
    await assert_blocked(world, flow("b", "a"), r'expected call 0.1.*"a".*but .*"b"')
    assert await finish(world, flow("a", "b")) == "done"
    assert log.begun == ["a", "b"]


async def test_two_functions_with_one_name_are_refused(world):
    one, other = (durable.function(name="same")(lambda: None) for _ in range(2))
    for functions in ([one, other], [other, one]):
        with pytest.raises(ValueError, match="two functions are named 'same'"):
            async with world.engine(functions):
                pass


async def test_a_missing_dependency_blocks_until_it_is_supplied(world, log):
    await start_and_crash(world, work, "a", 5, after=1, dependencies=[log])
    await assert_blocked(world, work, "dependency of type Log")
    assert await finish(world, work, dependencies=[log]) == "a"


async def test_a_context_is_refused_in_a_step_and_after_the_end(world, log):
    leaked = []

    @durable.function
    async def meddle() -> None:
        await leaked[0].run(work, "meddled")

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        leaked.append(ctx)
        with pytest.raises(RuntimeError, match="step"):
            await ctx.run(meddle)
        await ctx.run(work, "next")

    async with world.engine([flow], dependencies=[log]) as engine:
        await engine.run("it", flow)
        assert [call.id for call in await (await engine.get("it")).history()] == ["0.1", "0.2"]
        with pytest.raises(RuntimeError, match="ended"):
            await leaked[0].sleep(1)
    assert log.begun == ["next"]


async def _in_a_plain_nursery(ctx):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep, 1)


async def _under_a_plain_deadline(ctx):
    with trio.move_on_after(1):
        await ctx.sleep(2)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda ctx: trio.sleep(1), "ctx.sleep"),
        (lambda ctx: trio.Semaphore(0).acquire(), "ctx.semaphore"),
        (lambda ctx: work(None, "direct"), "step 'work' directly.*ctx.run"),
        (_in_a_plain_nursery, "ctx.open_nursery"),
        (_under_a_plain_deadline, "ctx.move_on_after"),
    ],
)
async def test_a_non_durable_await_blocks_with_the_line_and_the_remedy(world, mistake, remedy):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        await mistake(ctx)

    async with world.engine([flow]) as engine:
        with pytest.raises(durable.Blocked, match=rf"test_replay.py:\d+.*{remedy}"):
            await engine.run("it", flow)


async def test_callers_context_variables_are_never_seen(world):
    tenant = contextvars.ContextVar("tenant", default="nobody")

    @durable.function
    async def peek() -> str:
        return tenant.get()

    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        before = await ctx.run(peek)
        await ctx.sleep(5)
        return [before, tenant.get(), await ctx.run(peek)]

    async with world.engine([flow]) as engine:
        for name in ("first", "second"):
            tenant.set(name)
            await engine.start(name, flow)
        assert await engine.run("second", flow) == ["nobody"] * 3
        await engine.start("it", flow)
        await trio.sleep(1)
        crash(engine)
    tenant.set("nobody")  # An engine passes on the context that opens it.
    assert await finish(world, flow) == ["nobody"] * 3


async def test_simultaneous_starts_run_once_and_other_arguments_conflict(world, log):
    async with (
        world.engine([work], dependencies=[log]) as first,
        world.engine([work], dependencies=[log]) as second,
    ):
        async with trio.open_nursery() as nursery:
            for engine in [first, second] * 25:
                nursery.start_soon(engine.run, "it", work, "a", 1)
        with pytest.raises(durable.Conflict):
            await first.start("it", work, "b")
        assert await second.run("it", work, "a", seconds=1) == "a"
    assert log.begun == ["a"]


async def test_an_unused_call_warns_and_a_senseless_option_is_refused(world):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        with pytest.warns(RuntimeWarning, match="never awaited"):
            ctx.run(work, "forgotten")
        with pytest.raises(TypeError):
            ctx.sleep(1).target("elsewhere")

    async with world.engine([flow]) as engine:
        await engine.run("it", flow)
        assert await (await engine.get("it")).history() == []


async def test_time_and_chance_replay_and_the_logger_is_silent(world, caplog):
    seen = []

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        ctx.logger.warning("said once")
        seen.append((await ctx.now(), await ctx.random(), await ctx.uuid()))
        await ctx.sleep(10)

    await start_and_crash(world, flow, after=1)
    await finish(world, flow)
    assert len(seen) > 1 and len(set(seen)) == 1
    assert caplog.text.count("said once") == 1


async def test_tags_replay_as_they_were_when_the_code_read_them(world, log):
    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        await ctx.tag(stage="first")
        seen = [await ctx.run(work, ctx.tags["stage"])]
        await ctx.tag(stage="second")
        await ctx.sleep(10)
        return [*seen, ctx.tags["stage"]]

    await start_and_crash(world, flow, after=1, dependencies=[log])
    assert await finish(world, flow) == ["first", "second"]


@pytest.mark.parametrize(("overflow", "kept"), [("slide", [3, 4]), ("drop", [0, 1])])
async def test_a_full_channel_loses_the_same_values_at_every_crash(overflow, kept, autojump_clock):
    @durable.function
    async def flow(ctx: durable.Context) -> tuple[list[int], int]:
        send, receive = ctx.open_channel(2, overflow=overflow)
        async with send:
            for n in range(5):
                await send.send(n)
                await ctx.sleep(1)
        return [n async for n in receive], receive.statistics().dropped

    await crash_test(flow, check=lambda result: result == (kept, 3))


async def converse(open_channel, size, script):
    """What each action gives. Sends and receives that wait are left to finish later."""
    ends, log = list(open_channel(size)), []

    async def act(number, action, end):
        try:
            if action == "clone":
                ends.append(end.clone())
            elif action == "close":
                end.close()
            else:
                log.append(
                    (number, await (end.send(number) if action == "send" else end.receive()))
                )
        except (trio.ClosedResourceError, trio.BrokenResourceError, trio.EndOfChannel) as error:
            log.append((number, type(error).__name__))

    for number, (action, pick) in enumerate(script):
        able = [end for end in ends if hasattr(end, action)]
        yield functools.partial(act, number, action, able[pick % len(able)])
    yield sorted(log, key=str)


@pytest.mark.parametrize("size", [0, 1, 2])
async def test_a_channel_between_branches_does_what_trios_does(size, autojump_clock):
    async def play(open_nursery, open_channel, sleep, script):
        async with open_nursery() as nursery:
            async for each in converse(open_channel, size, script):
                if callable(each):
                    nursery.start_soon(each)
                    await sleep(1)
            nursery.cancel_scope.cancel()
        return str(each)

    @durable.function
    async def flow(ctx: durable.Context, script: list[tuple[str, int]]) -> str:
        return await play(ctx.open_nursery, ctx.open_channel, ctx.sleep, script)

    chance, actions = random.Random(size), ["send", "receive"] * 3 + ["clone", "close"]
    async with open_test_engine([flow]) as engine:
        for number in range(20):
            script = [(chance.choice(actions), chance.randrange(6)) for _ in range(12)]
            expected = await play(trio.open_nursery, trio.open_memory_channel, trio.sleep, script)
            assert await engine.run(str(number), flow, script) == expected


async def test_a_semaphore_admits_its_branches_in_turn(world):
    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        one, order = ctx.semaphore(1), []

        async def branch(name, seconds):
            async with one:
                await ctx.sleep(seconds)
                order.append(name)

        await ctx.gather(branch("slow", 2), branch("fast", 1))
        return order

    await start_and_crash(world, flow, after=2.5)
    assert await finish(world, flow) == ["slow", "fast"]


async def test_steps_share_no_context_variables_and_none_waits_for_another(world):
    mark, seen, gate = contextvars.ContextVar("mark", default=None), [], trio.Event()

    @durable.function
    async def step(n: int) -> None:
        seen.append(mark.get())
        mark.set(n)
        if n % 2:
            await gate.wait()
        elif n == 40:
            gate.set()
        assert mark.get() == n

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        for _ in range(2):
            await ctx.gather(*(ctx.run(step, n) for n in range(41)))

    async with world.engine([flow]) as engine:
        await engine.run("it", flow)
    assert seen == [None] * 82


async def test_a_step_that_awaits_asyncio_fails_alone(world, log):
    @durable.function
    async def alien() -> None:
        await asyncio.sleep(0)

    async with world.engine([alien, work], dependencies=[log]) as engine:
        with pytest.raises(TypeError, match="asyncio"):
            await engine.run("it", alien)
        assert await engine.run("next", work, "a") == "a"


async def test_an_rpc_to_an_unlisted_function_is_warned_of_once(world, caplog):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        await ctx.gather(ctx.rpc(work, "a"), ctx.rpc(work, "b"))

    await start_and_crash(world, flow, after=1)
    assert caplog.text.count("doesn't list function 'work'") == 1


def test_an_engine_works_while_its_caller_handles_ctrl_c(tmp_path):
    @durable.function
    async def flow(ctx: durable.Context) -> str:
        await ctx.sleep(0)
        return "cleaned up"

    async def clean_up():
        try:
            async with durable.open_engine(tmp_path, [flow]) as engine:
                return await engine.run("it", flow)
        except KeyboardInterrupt:
            return "interrupted again"

    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert trio.run(clean_up) == "cleaned up"
