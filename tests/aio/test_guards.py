"""Workflow code that reaches for asyncio's own tools is blocked, and told which of ours to use."""

import asyncio
import gc

import pytest

import trio_durable as durable
from trio_durable import aio

undone = []


@durable.function
async def undo() -> None:
    undone.append(True)


@durable.function
async def complain() -> None:
    raise RuntimeError("Timeout should be used inside a task")


@durable.function
async def misuse(ctx: durable.Context, tool: str) -> None:
    async with ctx.compensation() as compensation:
        compensation.push(undo)
        if tool == "timeout":
            async with asyncio.timeout(5):
                await ctx.sleep(0)
        elif tool == "group":
            async with asyncio.TaskGroup():
                await ctx.sleep(0)
        elif tool == "gather":
            await asyncio.gather(ctx.sleep(0))
        else:
            await ctx.run(complain)


# In a thread with no loop, Python 3.14's gather drops a coroutine of its own as it fails.
@pytest.mark.filterwarnings("ignore:coroutine 'ensure_future.*never awaited:RuntimeWarning")
@pytest.mark.parametrize(
    ("tool", "remedy"),
    [("timeout", "ctx.fail_after"), ("group", "ctx.open_nursery"), ("gather", "ctx.gather")],
)
def test_it_is_blocked_and_nothing_is_undone(on_asyncio, tmp_path, tool, remedy):
    undone.clear()

    @on_asyncio
    async def main():
        async with aio.open_engine(tmp_path / "store", [misuse]) as engine:
            with pytest.raises(durable.Blocked, match=rf"test_guards.py:\d+.*{remedy}"):
                await engine.run("it", misuse, tool)

    assert not undone
    if tool == "gather":
        gc.collect()


def test_a_steps_error_in_the_same_words_is_an_outcome(on_asyncio, tmp_path):
    @on_asyncio
    async def main():
        async with aio.open_engine(tmp_path / "store", [misuse]) as engine:
            with pytest.raises(RuntimeError, match="inside a task"):
                await engine.run("it", misuse, "step")
