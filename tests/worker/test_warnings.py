"""What would otherwise go wrong in silence is logged."""

import pytest
import trio

import trio_durable as durable
from tests.durability.support import eventually
from tests.programs import COMMAND, environment
from tests.support import work


@durable.function
async def takes_a_permit(ctx: durable.Context) -> None:
    async with ctx.limit("printer", 1):
        await ctx.sleep(1)


@durable.function
async def asks_twice(ctx: durable.Context, how: str) -> None:
    async with ctx.limit("printer", 1):
        await getattr(ctx, how)(takes_a_permit)


@pytest.mark.parametrize("how", ["run", "rpc"])
async def test_a_wait_for_a_permit_that_the_waiter_or_its_parent_holds(world, caplog, how):
    async with world.engine([asks_twice, takes_a_permit]) as engine:
        await engine.start("it", asks_twice, how)
        await trio.sleep(100)
    [warning] = caplog.messages
    assert "waits for limit 'printer'" in warning and "('it')" in warning


async def test_show_names_the_holder(location, caplog):
    async with durable.open_engine(location, [asks_twice, takes_a_permit]) as engine:
        await engine.start("the-parent", asks_twice, "rpc")
        await eventually(lambda: "waits for limit" in caplog.text)
    command = [*COMMAND, "show", "the-parent", "--store", location]
    shown = await trio.run_process(command, capture_stdout=True, env=environment())
    assert "Held by the-parent" in shown.stdout.decode()


async def test_an_ordinary_wait_for_a_permit_is_silent(world, caplog):
    async with world.engine([asks_twice, takes_a_permit]) as engine:
        await engine.start("other", takes_a_permit)
        await engine.run("it", asks_twice, "detach")
        await trio.sleep(100)
    assert caplog.messages == []


@durable.function
async def breaks(ctx: durable.Context) -> None:
    raise LookupError("no such report")


@durable.function
async def calls(ctx: durable.Context, how: str) -> None:
    await getattr(ctx, how)(breaks)


@pytest.mark.parametrize("how", ["schedule", "trigger", "detach", "start"])
async def test_a_failure_that_nobody_awaits_is_logged_with_its_traceback(world, caplog, how):
    async with world.engine([breaks, calls]) as engine:
        if how == "detach":
            await engine.run("it", calls, "detach")
        elif how == "start":
            await engine.start("it", breaks)
        else:
            await engine.schedule(
                "report", "1 * * * *" if how == "schedule" else "0 9 * * *", breaks
            )
        if how == "trigger":
            await engine.trigger("report")
        await trio.sleep(100)
    [record] = caplog.records
    assert record.levelname == "ERROR"
    for text in ("'breaks' failed", "test_warnings.py", "LookupError: no such report"):
        assert text in record.getMessage()


async def test_a_failure_that_reaches_a_parent_is_logged_only_as_the_parents(world, caplog):
    async with world.engine([breaks, calls]) as engine:
        with pytest.raises(LookupError):
            await engine.run("it", calls, "rpc")
    [line] = caplog.messages
    assert "'it' of 'calls' failed" in line


async def test_closures_of_one_def_are_one_step(world, caplog):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        for _ in range(2):

            @durable.function
            async def step() -> None:
                pass

            await ctx.run(step)

    async with world.engine([flow]) as engine:
        await engine.run("it", flow)
    assert caplog.messages == []


async def test_an_engine_with_functions_and_no_targets_is_refused(world):
    with pytest.raises(ValueError, match="targets is empty"):
        async with world.engine([work], targets=[]):
            pass
