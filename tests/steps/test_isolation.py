"""Steps may share a task or a thread, one after another, but none can tell."""

import contextvars
import decimal

import pytest
import trio

import trio_durable as durable

mark = contextvars.ContextVar("mark", default=None)


def look_and_leave_traces(n):
    seen = [mark.get(), decimal.getcontext().prec]
    mark.set(n)
    decimal.getcontext().prec = 3
    return seen


@durable.function
def in_thread(n: int) -> list[int | None]:
    return look_and_leave_traces(n)


@durable.function
async def on_trio(n: int) -> list[int | None]:
    return look_and_leave_traces(n)


@durable.function(loop="asyncio")
async def on_asyncio(n: int) -> list[int | None]:
    return look_and_leave_traces(n)


@pytest.mark.parametrize("step", [in_thread, on_trio, on_asyncio], ids=lambda step: step.name)
async def test_each_step_begins_with_empty_context_variables(tmp_path, step):
    @durable.function
    async def flow(ctx: durable.Context) -> list[list[int | None]]:
        mark.set(-1)
        seen = [await ctx.run(step, n) for n in range(5)]
        return seen + await ctx.gather(*(ctx.run(step, n) for n in range(20)))

    mark.set(-2)
    async with durable.open_engine(tmp_path, [flow], threads=1) as engine:
        assert await engine.run("it", flow) == [[None, decimal.DefaultContext.prec]] * 25


async def test_a_lock_or_token_that_one_step_keeps_is_not_anothers(world):
    lock, limiter = trio.Lock(), trio.CapacityLimiter(10)

    @durable.function
    async def step() -> str:
        limiter.acquire_nowait()
        try:
            lock.acquire_nowait()
        except trio.WouldBlock:
            return "waits"
        return "holds"

    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        return await ctx.gather(*(ctx.run(step) for _ in range(5)))

    async with world.engine([flow]) as engine:
        assert sorted(await engine.run("it", flow)) == ["holds"] + ["waits"] * 4


async def test_one_steps_deadline_or_cancel_reaches_no_other(world):
    @durable.function(timeout=1)
    async def timed() -> None:
        pass

    @durable.function
    async def slow() -> float:
        deadline = trio.current_effective_deadline()
        await trio.sleep(10)
        return deadline

    @durable.function
    async def instant() -> None:
        pass

    @durable.function
    async def flow(ctx: durable.Context) -> list[float | None]:
        await ctx.race(ctx.run(instant), ctx.run(instant), ctx.run(slow))
        return await ctx.gather(ctx.run(timed), ctx.run(instant).timeout(1), ctx.run(slow))

    async with world.engine([flow]) as engine:
        assert await engine.run("it", flow) == [None, None, float("inf")]
