"""A plain ``def`` decorator around async code behaves as it would in a direct call."""

import asyncio
import contextvars
import functools
import threading

import pytest
import trio

import trio_durable as durable
from tests.support import work

user = contextvars.ContextVar("user", default=None)


def around(behaviour):
    """A decorator whose plain wrapper calls ``behaviour(call)``."""

    def decorate(fn):
        @functools.wraps(fn)
        def wrapper(*args, **kwargs):
            return behaviour(functools.partial(fn, *args, **kwargs))

        return wrapper

    return decorate


async def results(store, fn, *arguments, **options):
    async with durable.open_engine(store, [fn], **options) as engine:
        return [await engine.run(f"{n}", fn, each) for n, each in enumerate(arguments)]


@pytest.mark.parametrize("loop", [trio, asyncio], ids=["trio", "asyncio"])
@pytest.mark.parametrize("named", [True, False], ids=["on the loop", "in a thread"])
async def test_one_that_hands_the_coroutine_on(tmp_path, loop, named):
    calls = []

    def as_alice(call):
        calls.append(user.get())
        user.set("alice")
        return call()

    @durable.function(loop=loop.__name__ if named else None)
    @around(as_alice)
    async def step(n: int) -> str:
        await loop.sleep(0)
        return f"{user.get()} {n}"

    assert await results(tmp_path, step, 1, 2, loop=loop.__name__) == ["alice 1", "alice 2"]
    assert calls == [None, None]


@pytest.mark.parametrize(
    "run", [lambda call: asyncio.run(call()), trio.run], ids=["asyncio", "trio"]
)
async def test_one_that_blocks_has_a_thread(tmp_path, run):
    @durable.function
    @around(run)
    async def step(n: int) -> bool:
        return threading.current_thread() is threading.main_thread()

    assert await results(tmp_path, step, 1, 2) == [False, False]


@pytest.mark.parametrize("order", [(0, 1, 0), (1, 0, 1)])
async def test_one_that_sometimes_answers_by_itself(tmp_path, order):
    @durable.function
    @around(lambda call: call() if call.args[0] else "cached")
    async def step(n: int) -> str:
        await trio.lowlevel.checkpoint()
        return "fresh"

    assert await results(tmp_path, step, *order) == [["cached", "fresh"][n] for n in order]


@pytest.mark.parametrize(
    ("loop", "look"),
    [
        ("trio", trio.current_time),
        ("trio", trio.lowlevel.current_task),
        ("asyncio", asyncio.get_running_loop),
        ("asyncio", asyncio.current_task),
    ],
)
async def test_one_that_needs_the_event_loop(tmp_path, loop, look):
    ran = []

    @durable.function(loop=loop)
    @around(lambda call: (look(), call())[1])
    async def step(n: int) -> int:
        ran.append(n)
        return n

    assert await results(tmp_path, step, 1, 2) == ran == [1, 2]


@pytest.mark.parametrize("late", [False, True])
async def test_one_that_misses_the_event_loop_is_called_once_and_told_why(tmp_path, late):
    calls = []

    def wrapper(call):
        calls.append("wrapper")
        if late:
            asyncio.run(call())
        asyncio.get_running_loop()

    @durable.function
    @around(wrapper)
    async def step(n: int) -> None:
        calls.append("step")

    with pytest.raises(RuntimeError, match="make it `async def`, or give the step a loop="):
        await results(tmp_path, step, 1)
    assert calls == ["wrapper", "step"][: 1 + late]


async def test_the_steps_own_error_about_event_loops_does_not_repeat_it(tmp_path):
    ran = []

    @durable.function
    @around(trio.run)
    async def step(n: int) -> None:
        ran.append(n)
        asyncio.get_running_loop()

    with pytest.raises(RuntimeError, match="no running event loop"):
        await results(tmp_path, step, 1)
    assert ran == [1]


async def test_an_async_wrapper_around_a_plain_function_is_on_the_loop(tmp_path):
    def in_a_thread(fn):
        @functools.wraps(fn)
        async def wrapper(n):
            return await trio.to_thread.run_sync(fn, n)

        return wrapper

    @durable.function
    @in_a_thread
    def step(n: int) -> int:
        return n + 1

    assert await results(tmp_path, step, 1, 2) == [2, 3]


async def test_one_around_a_workflow_may_hand_on_or_answer_by_itself(world, log):
    @durable.function
    @around(lambda call: "pretended" if call.keywords.get("dry_run") else call())
    async def erase(ctx: durable.Context, dry_run: bool = False) -> str:
        return await ctx.run(work, "erased")

    @durable.function
    async def both(ctx: durable.Context) -> list[str]:
        answers = [await ctx.run(erase, dry_run=True), await ctx.run(erase)]
        await ctx.sleep(100)  # So that it is replayed.
        return answers

    async with world.engine([erase, both], dependencies=[log]) as engine:
        assert await engine.run("top", erase, dry_run=True) == "pretended"
        assert await engine.run("nested", both) == ["pretended", "erased"]
    assert log.done == ["erased"]
