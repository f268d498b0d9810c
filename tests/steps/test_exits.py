"""Code that raises something like `SystemExit` blocks its own execution. Signals still stop all."""

import argparse
import asyncio
import functools
import signal
import sys

import pytest
import trio

import trio_durable as durable
from tests.support import Log, work


def exit_quietly():
    sys.exit(0)


def parse_bad_arguments():
    argparse.ArgumentParser().parse_args(["--unknown"])


def leak_a_cancel():
    raise asyncio.CancelledError


def exit_in_a_group():
    raise BaseExceptionGroup("tasks", [ValueError(), SystemExit(3)])


def close_a_generator():
    raise GeneratorExit


PLACES = ["def step", "trio step", "asyncio step", "workflow", "branch", "sub-workflow"]


def workflow_that(act, place):
    """A workflow that calls ``act`` in that place, and would make any failure its outcome."""

    def in_thread() -> None:
        act()

    async def on_loop() -> None:
        act()

    @durable.function
    async def inner(ctx: durable.Context) -> None:
        act()

    retry = durable.Retry(on=Exception)
    steps = {
        "def step": durable.function(in_thread, retry=retry),
        "trio step": durable.function(on_loop, retry=retry),
        "asyncio step": durable.function(on_loop, retry=retry, loop="asyncio"),
        "sub-workflow": inner,
    }

    @durable.function
    async def flow(ctx: durable.Context) -> str:
        async with ctx.compensation() as undo:
            undo.push(work, "undo")
            await ctx.run(work, "before")
            if place == "workflow":
                act()
            elif place == "branch":
                await ctx.gather(on_loop, ctx.sleep(0.01))
            else:
                await ctx.run(steps[place])
        return "done"

    return flow


@pytest.mark.parametrize("place", PLACES)
async def test_an_exit_blocks_only_its_execution_and_says_why(location, place):
    cases = [
        (exit_quietly, r"SystemExit\(0\) at .*test_exits.py"),
        (parse_bad_arguments, r"SystemExit\(2\)"),
        (leak_a_cancel, "CancelledError"),
        (exit_in_a_group, "BaseExceptionGroup|SystemExit"),
        (close_a_generator, "GeneratorExit"),
    ]
    faults = []
    flow, log = workflow_that(lambda: faults and faults[0](), place), Log()
    async with durable.open_engine(location, [flow, work], dependencies=[log]) as engine:
        for fault, reason in cases:
            id = fault.__name__
            faults.append(fault)
            with pytest.raises(durable.Blocked, match=reason):
                await engine.run(id, flow)
            assert await engine.run(f"neighbour of {id}", work, "other") == "other"
            faults.clear()
            await engine.resume(id)
            assert await engine.run(id, flow) == "done"
    assert log.done == ["before", "other"] * len(cases)


def stop(number, frame):
    sys.exit(7)


class Stopper:
    def __call__(self, number, frame):
        sys.exit(7)

    def method(self, number, frame):
        sys.exit(7)


@pytest.mark.parametrize("place", ["trio step", "workflow", "branch"])
@pytest.mark.parametrize(
    "handler",
    [None, stop, functools.partial(stop), Stopper().method, Stopper()],
    ids=["ctrl-c", "function", "partial", "method", "object"],
)
def test_a_signal_that_interrupts_the_code_stops_the_engine(tmp_path, place, handler):
    signals, log = [signal.SIGINT if handler is None else signal.SIGUSR1], Log()
    flow = workflow_that(lambda: signals and signal.raise_signal(signals.pop()), place)

    async def main():
        async with durable.open_engine(tmp_path, [flow], dependencies=[log]) as engine:
            result = await engine.run("it", flow)
            await trio.lowlevel.checkpoint()
            return result

    previous = signal.signal(signal.SIGUSR1, handler or signal.SIG_IGN)
    try:
        with pytest.raises(KeyboardInterrupt if handler is None else SystemExit):
            trio.run(main)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    with durable.connect(tmp_path) as client:
        assert client.status("it") in ("queued", "suspended", "resolved")
    assert trio.run(main) == "done" and log.done == ["before"]


async def test_an_exit_in_a_retry_rule_ends_only_the_retries(world):
    @durable.function(retry=durable.Retry(on=lambda error: sys.exit(1)))
    async def step() -> None:
        raise KeyError

    async with world.engine([step]) as engine:
        with pytest.raises(KeyError, match="the retry rule raised SystemExit"):
            await engine.run("it", step)
