"""A retry in place reruns what failed, and what that cancelled, and nothing else."""

import random
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, suppress

import pytest
import trio

import trio_durable as durable
from trio_durable._records import keys
from trio_durable._records.journal import Finished, Retried, Settled
from trio_durable._transitions import limiters, queries
from trio_durable._transitions.rerun import retry

from .support import items, record


class Outside:
    """Which steps are broken, and what they have done."""

    def __init__(self, *broken):
        self.broken = set(broken)
        self.begun, self.done, self.keys = Counter(), Counter(), defaultdict(set)


@durable.function
async def act(info: durable.Info, label: str, seconds: float = 0, stubborn: bool = False) -> str:
    outside = info.dependency(Outside)
    outside.begun[label] += 1
    outside.keys[label].add(info.id)
    with trio.CancelScope(shield=stubborn):
        await trio.sleep(seconds)
    if label in outside.broken:
        raise ValueError(label)
    outside.done[label] += 1
    return label


@durable.function
async def pair(ctx: durable.Context, name: str, seconds: float = 0) -> str:
    return await ctx.run(act, name + "1") + await ctx.run(act, name + "2", seconds)


async def again(engine, id="it"):
    return await engine._batcher.write(lambda txn: retry(txn, id), id)


async def result(engine, id="it"):
    return await (await engine.get(id)).result()


@asynccontextmanager
async def failed(world, outside, flow, *args, timeout=None):
    """An engine on which the flow has failed as "it", and whose steps have since been fixed."""
    async with world.engine([flow, pair], dependencies=[outside]) as engine:
        with pytest.raises((ValueError, ExceptionGroup, trio.TooSlowError)):
            await engine.run("it", flow, *args).timeout(timeout or 1e6)
        outside.broken.clear()
        yield engine


async def test_the_failed_step_gets_its_key_and_all_its_attempts_again(world):
    @durable.function
    async def flow(ctx: durable.Context) -> str:
        first = await ctx.run(act, "a")
        return first + await ctx.run(act, "b").retry(durable.Retry(on=ValueError, attempts=3))

    outside = Outside("b")
    async with failed(world, outside, flow) as engine:
        outside.broken.add("b")
        await again(engine)
        with pytest.raises(ValueError, match="b"):
            await result(engine)
        outside.broken.clear()
        assert await again(engine) and await result(engine) == "ab"
        with pytest.raises(durable.Conflict, match="resolved"):
            await again(engine)
    assert outside.begun == {"a": 1, "b": 7} and len(outside.keys["b"]) == 1
    failures = world.store.read(lambda reader: queries.failures(reader, reader.execution("it")))
    kinds = [[type(entry) for entry in failure.entries] for failure in failures]
    assert kinds == [[Retried, Retried, Settled, Finished]] * 2
    assert len(items(world, keys.FINISHED)) == 1 and not record(world, "it").calls.retrying


async def test_siblings_run_again_only_if_the_failure_cancelled_them(world):
    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        async def late_success() -> str:
            return await ctx.run(act, "late", 5, True) + await ctx.run(act, "next")

        return await ctx.gather(
            ctx.run(act, "early"),
            ctx.run(pair, "sub", 2),
            ctx.run(act, "slow", 9),
            late_success(),
            ctx.run(act, "later", 6, True),
        )

    outside = Outside("sub2")
    async with failed(world, outside, flow) as engine:
        await again(engine)
        assert not await again(engine)
        assert await result(engine) == ["early", "sub1sub2", "slow", "latenext", "later"]
    assert set(outside.done.values()) == {1}
    assert {label for label, times in outside.begun.items() if times > 1} == {"sub2", "slow"}


@pytest.mark.parametrize("child_first", [False, True])
async def test_failed_and_cancelled_children_are_retried_under_their_ids(world, child_first):
    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        return await ctx.gather(*(ctx.rpc(pair, x, n) for x, n in [("a", 0), ("b", 5), ("c", 50)]))

    outside = Outside("b2")
    async with failed(world, outside, flow) as engine:
        if child_first:
            [child] = [e.id async for e in engine.executions(status="rejected", function="pair")]
            await again(engine, child)
        await again(engine)
        assert await result(engine) == ["a1a2", "b1b2", "c1c2"]
        assert [each.status async for each in engine.executions()] == ["resolved"] * 4
    assert set(outside.done.values()) == {1} == {len(each) for each in outside.keys.values()}


@pytest.mark.parametrize(
    "how", ["block", "except", "wrapped", "undo fails", "undo fails alike", "child", "timeout"]
)
async def test_calls_after_the_failure_forbid_a_retry(world, how):
    @durable.function
    async def flow(ctx: durable.Context, how: str) -> None:
        if how == "child":
            await ctx.rpc(flow, "block")
        elif how in ("except", "wrapped"):
            try:
                await ctx.run(act, "charge")
            except ValueError as error:
                await ctx.run(act, "refund")
                raise (ValueError("order failed") if how == "wrapped" else error)  # noqa: B904
        async with ctx.compensation() as undo:
            undo.push(act, "charge" if how == "undo fails alike" else "refund")
            await ctx.run(act, "charge", 10)

    outside = Outside("charge", *["refund"] * (how == "undo fails"))
    async with failed(world, outside, flow, how, timeout=5 * (how == "timeout")) as engine:
        before = items(world, keys.EXECUTION)
        with pytest.raises(durable.Conflict, match=r"made more calls.*fork"):
            await again(engine)
        assert items(world, keys.EXECUTION) == before


async def test_a_failure_that_was_dealt_with_stays_as_it_was(world):
    @durable.function
    async def flow(ctx: durable.Context) -> str:
        try:
            return await ctx.run(act, "primary")
        except ValueError:
            return await ctx.run(act, "fallback")

    outside = Outside("primary", "fallback")
    async with failed(world, outside, flow) as engine:
        await again(engine)
        assert await result(engine) == "fallback"


@pytest.mark.parametrize("limit", ["call", "scope", "execution"])
async def test_a_timeout_starts_over(world, limit):
    @durable.function
    async def flow(ctx: durable.Context) -> int:
        with ctx.fail_after(10 if limit == "scope" else 100):
            return await ctx.promise("n", int).timeout(10 if limit == "call" else 100)

    async with failed(world, Outside(), flow, timeout=10 * (limit == "execution")) as engine:
        await trio.sleep(1000)
        await again(engine)
        await trio.sleep(9)
        await engine.resolve("it", "n", 7)
        assert await result(engine) == 7


async def test_fixed_workflow_code_goes_on_inside_the_block_that_it_raised_in(world):
    outside = Outside("bug")

    @durable.function
    async def flow(ctx: durable.Context) -> str:
        async with ctx.limit("door", 1):
            with ctx.fail_after(60):
                await ctx.run(act, "a")
                if outside.broken:
                    raise ValueError
                return await ctx.run(act, "b")

    async with failed(world, outside, flow) as engine:
        await again(engine)
        assert await result(engine) == "b"
    assert outside.begun == {"a": 1, "b": 1} and items(world, keys.LIMIT) == []


async def test_a_retry_and_its_children_wait_for_the_permit_that_it_held(world):
    @durable.function
    async def flow(ctx: durable.Context, name: str, seconds: float) -> str:
        async with ctx.limit("door", 1):
            return await ctx.rpc(pair, name, seconds)

    outside = Outside("a2")
    async with failed(world, outside, flow, "a", 0) as engine:
        await engine.start("other", flow, "b", 100)
        await trio.sleep(1)
        await again(engine)
        await trio.sleep(50)
        assert world.store.read(lambda reader: limiters.usage(reader, "door").waiters) == ["it"]
        assert outside.begun["a2"] == 1
        assert await result(engine) == "a1a2"
    assert set(outside.done.values()) == {1}


async def test_a_purged_child_forbids_a_retry(world):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        await ctx.gather(ctx.rpc(pair, "a", 1), ctx.run(act, "slow", 100, True))

    async with failed(world, Outside("a2"), flow) as engine:
        assert await engine.purge(older_than=50) == 1
        with pytest.raises(durable.Conflict, match="purged"):
            await again(engine)


@durable.function
async def generated(ctx: durable.Context, path: str) -> str:
    """A tree of sequences, fan-outs, sub-workflows and children, which its path decides."""
    dice = random.Random(path)
    if len(path) > 4 or dice.random() < 0.1:
        return await ctx.run(act, path, dice.random() * 9, dice.random() < 0.4)

    async def part(n: int) -> str:
        kind = random.Random(f"{path} {n}").choice(["run", "rpc", "limit", "sleep"])
        if kind == "sleep":
            await ctx.sleep(n)
        if kind == "limit":
            async with ctx.limit(path, 2):
                return await ctx.run(generated, f"{path}{n}")
        return await (ctx.rpc if kind == "rpc" else ctx.run)(generated, f"{path}{n}")

    if dice.random() < 0.3:
        return await part(0) + await part(1)
    return "".join(await ctx.gather(*map(part, range(3)), limit=dice.choice([None, 2])))


async def test_generated_programs_finish_with_every_step_done_once(world):
    outside, retried = Outside(), 0
    async with world.engine([generated], dependencies=[outside]) as engine:
        for seed in (f"{n:03}" for n in range(12)):
            outside.done.clear()
            expected = await engine.run(f"clean {seed}", generated, seed)
            steps = sorted(outside.done)
            outside.done.clear()
            outside.broken = set(random.Random(seed).choices(steps, k=2))
            await engine.start(seed, generated, seed)
            with suppress(durable.Conflict):
                while True:
                    with suppress(ValueError, ExceptionGroup):
                        assert await result(engine, seed) == expected
                        break
                    outside.broken.remove(min(outside.broken))
                    await again(engine, seed)
                assert outside.done == dict.fromkeys(steps, 1)
                retried += 1
            outside.broken.clear()
    assert retried >= 8


async def test_a_kept_success_outlasts_a_retry_that_is_terminated(world):
    @durable.function
    async def child(ctx: durable.Context) -> None:
        await ctx.gather(ctx.run(act, "bad", 1), ctx.run(act, "charge", 5, True))

    @durable.function
    async def parent(ctx: durable.Context) -> None:
        await ctx.rpc(child)

    outside = Outside("bad")
    async with world.engine([parent, child], dependencies=[outside]) as engine:
        with pytest.raises(ExceptionGroup):
            await engine.run("it", parent)
    async with world.engine() as client:
        [call] = await (await client.retry("it")).history()
        await client.terminate(call.child_id)
    async with world.engine([parent, child], dependencies=[outside]) as engine:
        with pytest.raises(durable.ExecutionCancelled):
            await engine.run("it", parent)
        outside.broken.clear()
        await (await engine.retry("it")).result()
    assert outside.done == {"bad": 1, "charge": 1}


async def test_a_retry_that_has_blocked_is_to_be_resumed(world):
    @durable.function(name="flow")
    async def old(ctx: durable.Context) -> None:
        await ctx.run(act, "bad")

    @durable.function(name="flow")
    async def new(ctx: durable.Context) -> None:
        await ctx.sleep(1)

    async with world.engine([old], dependencies=[Outside("bad")]) as engine:
        with pytest.raises(ValueError):
            await engine.run("it", old)
    async with world.engine([new]) as engine:
        with pytest.raises(durable.Blocked):
            await (await engine.retry("it")).result()
        with pytest.raises(durable.Conflict, match="resume it"):
            await engine.retry("it")
