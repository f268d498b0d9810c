import contextlib
import itertools
import re
import time
from collections import Counter
from datetime import timedelta

import pytest
import trio

import trio_durable as durable
from trio_durable.testing import crash_test


class Bank:
    def __init__(self):
        self.entries = {}

    def post(self, key, amount):
        self.entries.setdefault(key, amount)

    @property
    def balance(self):
        return sum(self.entries.values())


@durable.function
async def post(info: durable.Info, amount: int) -> int:
    info.dependency(Bank).post(info.id, amount)
    return amount


@durable.function
async def post_unkeyed(info: durable.Info, amount: int) -> int:
    info.dependency(Bank).post(object(), amount)
    return amount


@durable.function
async def saga(ctx: durable.Context, fail: bool) -> int:
    async with ctx.compensation() as undo:
        undo.push(post, -30)
        amounts = await ctx.gather(ctx.run(post, 10), ctx.run(post, 20))
        await ctx.sleep(timedelta(days=30))
        if fail:
            raise ValueError("no stock")
    return sum(amounts)


async def test_a_sound_saga_passes_and_waits_for_no_sleep():
    bank, results = Bank(), []

    def check(result):
        results.append(result)
        assert bank.balance == 30

    crashes = await crash_test(
        saga, False, check=check, setup=bank.entries.clear, dependencies=[bank]
    )
    assert crashes >= 6
    assert len(results) > crashes and set(results) == {30}


@pytest.mark.parametrize("seed", range(3))
async def test_a_failure_goes_to_the_check(seed, autojump_clock):
    bank = Bank()

    async def check(result):
        assert isinstance(result, ValueError) and bank.balance == 0

    assert await crash_test(saga, True, check=check, seed=seed, dependencies=[bank]) >= 8


async def test_a_failure_with_no_check_fails_the_test():
    with pytest.raises(AssertionError, match=r"with no crash.*\n.*raised ValueError\('no stock'\)"):
        await crash_test(saga, True, dependencies=[Bank()])


@pytest.mark.parametrize("seed", range(10))
async def test_an_unkeyed_effect_is_caught_and_explained(seed):
    bank = Bank()

    @durable.function(name="pay")
    async def pay(ctx: durable.Context) -> None:
        await ctx.run(post, 1)
        await ctx.run(post_unkeyed, 10)

    with pytest.raises(AssertionError) as caught:
        await crash_test(
            pay,
            check=lambda _: bank.balance == 11,
            setup=bank.entries.clear,
            seed=seed,
            dependencies=[bank],
        )
    report = str(caught.value)
    assert re.match(rf"pay failed on a crash before commit 3 \(seed={seed}\)", report)
    assert "check(None) returned False" in report
    assert re.search(r"at the crash:\n.*post.*resolved, 1\n.*post_unkeyed.*pending", report)
    assert re.search(r"post_unkeyed, call \S+, ran 2 times", report)


@pytest.mark.parametrize("clock", [time.time_ns, lambda: int(trio.current_time() * 1e6)])
async def test_a_workflow_that_reads_the_clock_is_caught(clock, autojump_clock):
    @durable.function
    async def stamp(ctx: durable.Context, excused: bool) -> None:
        with ctx.unchecked() if excused else contextlib.nullcontext():
            now = clock()
        await ctx.run(post, now)
        await ctx.run(post, 1)

    with pytest.raises(AssertionError, match=r"(?s)with no crash.*reads the clock"):
        await crash_test(stamp, False, dependencies=[Bank()])
    with pytest.raises(AssertionError, match=r"(?s)seed=0.*no longer matches its history"):
        await crash_test(stamp, True, dependencies=[Bank()])


async def test_a_result_that_replay_would_change_is_caught():
    numbers = itertools.count()

    @durable.function
    async def fickle(ctx: durable.Context) -> int:
        return next(numbers)

    with pytest.raises(AssertionError, match=r"returned 0, and a replay .* returned 1"):
        await crash_test(fickle)


@durable.function
async def approval(ctx: durable.Context) -> str:
    with ctx.move_on_after(timedelta(days=3)):
        return await ctx.promise("answer", str) + await ctx.rpc(child).target("elsewhere")
    return "too late"


@durable.function
async def child(ctx: durable.Context) -> str:
    await ctx.sleep(60)
    return "!"


async def test_a_driver_plays_the_outside_world_and_children_need_no_listing(autojump_clock):
    async def drive(engine, id):
        await trio.sleep(timedelta(days=2).total_seconds())
        await engine.resolve(id, "answer", "yes")

    assert await crash_test(approval, drive=drive, check=lambda result: result == "yes!") > 8
    assert await crash_test(approval, check=lambda result: result == "too late") > 2


async def test_a_drivers_own_error_comes_out_bare():
    async def drive(engine, id):
        await engine.resolve("nobody", "answer", "yes")

    with pytest.raises(durable.NotFound):
        await crash_test(approval, drive=drive)


async def test_a_workflow_that_cannot_end_is_reported():
    @durable.function
    async def waits(ctx: durable.Context) -> None:
        await ctx.promise("never", None)

    @durable.function
    async def by_name(ctx: durable.Context) -> None:
        await ctx.rpc("child")

    with pytest.raises(AssertionError, match=r"(?s)never comes.*drive=.*promise never: pending"):
        await crash_test(waits)
    with pytest.raises(AssertionError, match="starts 'child' by name"):
        await crash_test(by_name)
    assert await crash_test(by_name, functions=[child]) > 2
    with pytest.raises(AssertionError, match="needs a dependency of type Bank"):
        await crash_test(saga, False)


async def test_steps_can_be_replaced_and_may_be_sync(autojump_clock):
    calls = Counter()

    def fake(info, amount):
        calls[info.id] += 1
        return amount * 2

    await crash_test(saga, False, replace={post: fake}, check=lambda result: result == 60)
    assert max(calls.values()) == 2
