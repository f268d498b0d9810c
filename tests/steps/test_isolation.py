"""A step sees the context that opened its engine, and nothing that other code left behind."""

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
async def test_each_step_begins_with_the_context_that_opened_the_engine(tmp_path, step):
    @durable.function
    async def flow(ctx: durable.Context) -> list[list[int | None]]:
        mark.set(-1)
        seen = [await ctx.run(step, n) for n in range(5)]
        return seen + await ctx.gather(*(ctx.run(step, n) for n in range(20)))

    mark.set(-2)
    with decimal.localcontext(prec=9) as settings:
        async with durable.open_engine(tmp_path, [flow], threads=1) as engine:
            mark.set(-3)
            settings.prec = 5
            assert await engine.run("it", flow) == [[-2, 9]] * 25


async def test_a_call_back_from_a_thread_has_the_context_that_plain_trio_gives(tmp_path):
    async def callback():
        seen = mark.get()
        mark.set(3)
        return seen

    def thread():
        mark.set(2)
        return trio.from_thread.run(callback)

    @durable.function
    async def step() -> list[int | None]:
        mark.set(1)
        return [await trio.to_thread.run_sync(thread), mark.get()]

    async with durable.open_engine(tmp_path, [step]) as engine:
        assert await engine.run("it", step) == await step() == [2, 1]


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
