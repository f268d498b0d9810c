"""What asyncio code can do in a workflow, and that it keeps the rules of any other."""

import asyncio
import contextlib
import gc
import socket
import time
import weakref

import anyio
import pytest
import trio

import trio_durable as durable
from tests.support import DAY, Log, assert_blocked, finish, start_and_crash, status, work
from trio_durable import aio
from trio_durable.testing import crash_test, replay

workflow = durable.function(loop="asyncio")


@durable.function
async def stubborn(info: durable.Info, label: str) -> None:
    """It takes five seconds to stop."""
    try:
        await trio.sleep(DAY)
    finally:
        with trio.CancelScope(shield=True):
            await trio.sleep(5)
        info.dependency(Log).done.append(f"{label} stopped")


@durable.function
async def fail(info: durable.Info, seconds: float = 0) -> None:
    await trio.sleep(seconds)
    if "mended" not in info.dependency(Log).done:
        raise OSError("down")


@pytest.fixture
def run(world, log):
    """Run a workflow that suspends at every wait, and check that its history replays."""

    async def run(fn, *args, drive=None):
        async with world.engine([fn], dependencies=[log], linger=0) as engine:
            handle = await engine.start("it", fn, *args)
            if drive is not None:
                await drive(engine)
            try:
                return await handle.result()
            finally:
                run.history = await handle.history()
                if await handle.status() != "blocked":
                    await replay([fn], run.history)

    return run


@workflow
async def fan_out(ctx: durable.Context) -> list[str]:
    both = await asyncio.gather(ctx.run(work, "a", 2), ctx.run(work, "b", 1))
    async with asyncio.TaskGroup() as group:
        third = group.create_task(ctx.run(work, "c", 3))
        group.create_task(asyncio.sleep(DAY))
    return [*both, third.result(), await asyncio.wait_for(ctx.run(work, "d", 1), 10)]


@pytest.mark.parametrize("after", [2.5, 100])
async def test_it_goes_on_after_a_crash_and_repeats_no_finished_step(world, log, after):
    await start_and_crash(world, fan_out, after=after, dependencies=[log])
    assert await finish(world, fan_out, dependencies=[log]) == ["a", "b", "c", "d"]
    assert log.done == ["b", "a", "c", "d"]
    assert trio.current_time() == pytest.approx(DAY + 3, abs=30)


@durable.function
async def double(n: int) -> int:
    return 2 * n


@durable.function
async def on_trio(ctx: durable.Context, depth: int) -> int:
    with ctx.fail_after(DAY):
        return await ctx.run(double, await ctx.run(on_asyncio, depth - 1))


@workflow
async def on_asyncio(ctx: durable.Context, depth: int) -> int:
    await asyncio.sleep(1)
    if not depth:
        return 1
    async with asyncio.timeout(DAY), ctx.limit(f"level {depth}", 1):
        return sum(await asyncio.gather(ctx.run(on_trio, depth), ctx.rpc(on_trio, 1)))


async def test_it_calls_and_is_called_by_trio_workflows_through_every_crash():
    assert await crash_test(on_asyncio, 1, functions=[on_trio], check=lambda n: n == 4) > 10


def test_it_runs_on_an_engine_that_shares_a_thread_with_asyncio(location):
    @workflow
    async def flow(ctx: durable.Context) -> list[int]:
        assert asyncio.get_running_loop() is not outer[0]
        await asyncio.sleep(0.01)
        return await asyncio.gather(*(ctx.run(double, n) for n in range(3)))

    async def main():
        outer.append(asyncio.get_running_loop())
        async with aio.open_engine(location, [flow], linger=0) as engine:
            results = await asyncio.gather(engine.run("a", flow), engine.run("b", flow))
        assert asyncio.get_running_loop() is outer[0]
        return results

    outer = []
    assert asyncio.run(main()) == [[0, 2, 4]] * 2


async def test_time_is_recorded_and_sleeping_for_no_time_records_nothing(world, run, monkeypatch):
    monkeypatch.setattr("trio_durable._workflow.asyncio_workflow._BUSY_RUNS", 2)

    @workflow
    async def flow(ctx: durable.Context) -> float:
        began = asyncio.get_running_loop().time()
        for _ in range(300):
            await asyncio.sleep(0)
        await asyncio.sleep(DAY)
        await ctx.run(work, str(asyncio.get_running_loop().time()), 5)
        return asyncio.get_running_loop().time() - began

    assert await run(flow) == pytest.approx(DAY + 5, abs=0.1)
    assert [call.kind for call in run.history] == ["sleep", "step"]


async def test_a_timeout_that_a_library_takes_from_the_real_clock_never_blocks(world, run):
    delays = iter([-1, 60, 30, 0.5] * 10)

    @workflow
    async def flow(ctx: durable.Context) -> str:
        done, _ = await asyncio.wait([asyncio.create_task(asyncio.sleep(0))], timeout=next(delays))
        assert done
        return await asyncio.wait_for(ctx.run(work, "a", 1), 10 + next(delays))

    assert await run(flow) == "a"


async def test_the_time_in_the_queue_counts_against_no_deadline(world, log):
    @workflow
    async def flow(ctx: durable.Context) -> str:
        deadline = asyncio.get_running_loop().time() + 10
        await ctx.run(work, "a", 1)
        async with asyncio.timeout_at(deadline):
            return await ctx.run(work, "b", 5)

    async with world.engine() as client:
        await client.start("it", flow)
    await trio.sleep(DAY)
    assert await finish(world, flow, dependencies=[log]) == "b"


async def with_timeout(call):
    async with asyncio.timeout(1):
        await call


async def with_anyio(call):
    with anyio.fail_after(1):
        await call


@pytest.mark.parametrize(
    "limited",
    [with_timeout, with_anyio, lambda call: asyncio.wait_for(call, 1), lambda it: it.timeout(1)],
)
async def test_a_step_that_times_out_has_stopped_before_the_task_goes_on(world, run, log, limited):
    @workflow
    async def flow(ctx: durable.Context) -> None:
        with contextlib.suppress(TimeoutError):
            await limited(ctx.run(stubborn, "a"))
        await ctx.run(work, "next")

    await run(flow)
    assert log.done == ["a stopped", "next"]
    assert len(run.history) <= 3


@durable.function
async def unstoppable() -> str:
    with trio.CancelScope(shield=True):
        await trio.sleep(5)
    return "paid"


async def test_a_result_that_a_cancel_came_too_late_for_is_kept_and_so_is_the_cancel(
    world, run, log
):
    @workflow
    async def flow(ctx: durable.Context) -> list[str]:
        async with asyncio.timeout(1):
            results = [await ctx.run(unstoppable)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                results.append(await ctx.run(unstoppable))
                await ctx.run(work, "too late")
        return results

    assert await run(flow) == ["paid", "paid"]
    assert log.begun == []


async def test_a_cancel_from_outside_is_asyncios_and_cleanup_may_make_calls(world, run, log):
    @workflow
    async def flow(ctx: durable.Context) -> None:
        try:
            await ctx.run(stubborn, "a")
        except asyncio.CancelledError:
            await asyncio.sleep(60)
            await ctx.run(work, "cleanup")
            raise

    async def cancel(engine):
        await trio.sleep(1)
        await engine.cancel("it")

    with pytest.raises(durable.ExecutionCancelled):
        await run(flow, drive=cancel)
    assert log.done == ["a stopped", "cleanup"]


async def test_tasks_that_are_left_are_cancelled_and_spawned_calls_are_waited_for(world, run, log):
    @workflow
    async def flow(ctx: durable.Context) -> str:
        asyncio.create_task(ctx.run(stubborn, "left"))  # noqa: RUF006
        asyncio.get_running_loop().call_later(DAY, print)
        ctx.run(work, "spawned", 10).spawn()
        return await ctx.run(work, "a", 1).spawn()

    assert await run(flow) == "a"
    assert log.done == ["a", "spawned", "left stopped"]
    assert trio.current_time() < 60


async def test_errors_of_what_is_left_are_not_lost(world, run):
    async def untidy():
        try:
            await asyncio.sleep(DAY)
        finally:
            raise ValueError("untidy")

    @workflow
    async def flow(ctx: durable.Context) -> None:
        asyncio.create_task(untidy())  # noqa: RUF006
        ctx.run(fail).spawn()

    with pytest.RaisesGroup(ValueError, OSError):
        await run(flow)


async def test_a_late_failure_of_what_gather_has_left_stays_handled(world, run):
    @durable.function
    async def fail_late() -> None:
        with trio.CancelScope(shield=True):
            await trio.sleep(5)
        raise OSError("late")

    @workflow
    async def flow(ctx: durable.Context) -> str:
        with contextlib.suppress(OSError):
            await asyncio.gather(ctx.run(fail, 1), ctx.run(fail_late))
        return "handled"

    assert await run(flow) == "handled"


async def test_compensation_first_stops_what_gather_has_left_running(world, run, log):
    @workflow
    async def flow(ctx: durable.Context) -> None:
        async with ctx.compensation() as undo:
            undo.push(work, "undo 1")
            undo.push(work, "undo 2")
            await asyncio.gather(ctx.run(stubborn, "a"), ctx.run(fail, 1))

    with pytest.raises(OSError, match="down"):
        await run(flow)
    assert log.done == ["a stopped", "undo 2", "undo 1"]


async def test_no_cancel_reaches_a_compensation(world, run, log):
    @workflow
    async def flow(ctx: durable.Context) -> None:
        async def slow_undo():
            await asyncio.gather(asyncio.sleep(DAY), ctx.run(work, "undoing", 5))
            await ctx.run(work, "undone")

        with anyio.move_on_after(1):
            async with ctx.compensation() as undo:
                undo.push(slow_undo)
                await ctx.promise("never", int)
        await ctx.run(work, "after")

    async def cancel(engine):
        await trio.sleep(60)
        await engine.cancel("it")

    with pytest.raises(durable.ExecutionCancelled):
        await run(flow, drive=cancel)
    assert log.done == ["undoing", "undone"]


async def test_suspension_is_no_cancellation_and_leaves_nothing_in_memory(world, log):
    seen, loops = [], weakref.WeakSet()

    @workflow
    async def flow(ctx: durable.Context) -> None:
        async def wait(awaitable):
            try:
                await awaitable()
            except (asyncio.CancelledError, Exception) as error:
                seen.append(error)

        loops.add(asyncio.get_running_loop())
        async with ctx.compensation() as undo, anyio.create_task_group() as group:
            undo.push(work, "undone")
            group.start_soon(wait, asyncio.Event().wait)
            group.start_soon(wait, lambda: asyncio.sleep(DAY))
            await wait(lambda: ctx.promise("never", int))

    async with world.engine([flow], dependencies=[log], linger=0) as engine:
        await engine.start("it", flow)
        await trio.sleep(60)
        assert await status(engine) == "suspended"
        gc.collect()
        assert (seen, log.begun, len(loops)) == ([], [], 0)


async def test_a_limit_is_held_for_its_block_by_any_task(world, run, log):
    @workflow
    async def flow(ctx: durable.Context) -> None:
        limit = ctx.limit("one", 1)

        async def use(label, patience):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience), limit:
                    await ctx.run(work, label, 10)

        await asyncio.gather(use("a", 60), use("queued", 5), use("cut", 15), use("d", 60))

    await run(flow)
    assert (log.begun, log.done) == (["a", "cut", "d"], ["a", "d"])


async def test_handlers_are_tasks_that_share_the_workflows_queues(world, run):
    @workflow
    async def flow(ctx: durable.Context) -> list[int]:
        queue = asyncio.Queue()

        async def add(n: int) -> int:
            await asyncio.sleep(1)
            await queue.put(await ctx.run(double, n))
            if n < 0:
                raise ValueError("negative")
            return n + 1

        async with ctx.serve(add):
            return [await queue.get(), await queue.get()]

    async def ask(engine):
        with pytest.raises(ValueError, match="negative"):
            await engine.ask("it", "add", -1)
        assert await engine.ask("it", "add", 2) == 3

    assert await run(flow, drive=ask) == [-2, 4]


async def test_a_timeout_around_a_serving_block_stops_its_handler(world, run, log):
    @workflow
    async def flow(ctx: durable.Context) -> None:
        async def slow() -> None:
            await ctx.run(stubborn, "handler")

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(10), ctx.serve(slow):
                await asyncio.Event().wait()
        await ctx.run(work, "after")

    async def ask(engine):
        with pytest.raises(durable.DurableError):
            await engine.ask("it", "slow")

    await run(flow, drive=ask)
    assert log.done == ["handler stopped", "after"]


async def test_the_contexts_own_gather_and_race_work(world, run, log):
    @workflow
    async def flow(ctx: durable.Context) -> list[str]:
        calls = [ctx.run(work, "a", 2), ctx.run(fail), ctx.run(work, "b", 1)]
        results = await ctx.gather(*calls, limit=1, return_exceptions=True)
        loser = ctx.run(stubborn, "loser").spawn()
        return [*map(str, results), await ctx.race(loser, ctx.sleep(60), ctx.run(work, "c", 1))]

    assert await run(flow) == ["a", "down", "b", "c"]
    assert log.done == ["a", "b", "c", "loser stopped"]


async def test_it_continues_as_new_from_inside_a_task_group(world, run):
    @workflow
    async def flow(ctx: durable.Context, n: int) -> int:
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.sleep(1))
            if n < 3:
                await ctx.continue_as_new(n + 1)
        return n

    assert await run(flow, 0) == 3


async def test_code_that_polls_without_waiting_still_gets_its_outcome(world, run):
    @workflow
    async def flow(ctx: durable.Context) -> str:
        task = asyncio.create_task(ctx.run(work, "a", 0.01))
        while not task.done():
            await asyncio.sleep(0)
        return task.result()

    assert await run(flow) == "a"


@pytest.mark.parametrize(("first", "error"), [(fail, OSError), (work, TimeoutError)])
async def test_a_retry_repeats_no_success_and_starts_a_timeout_over(world, log, first, error):
    @durable.function
    async def slow(info: durable.Info) -> None:
        await trio.sleep(1 if "mended" in info.dependency(Log).done else DAY)

    @workflow
    async def flow(ctx: durable.Context) -> str:
        async with asyncio.timeout(60):
            faulty = ctx.run(fail, 5) if first is fail else ctx.run(slow)
            await asyncio.gather(ctx.run(work, "a", 1), faulty)
        return await ctx.run(work, "b")

    async with world.engine([flow], dependencies=[log]) as engine:
        with pytest.raises(error):
            await engine.run("it", flow)
        log.done.append("mended")
        await trio.sleep(DAY)
        assert await (await engine.retry("it")).result() == "b"
    assert log.done == ["a", "mended", "b"]


async def test_a_fork_keeps_what_came_before(world, log):
    async with world.engine([fan_out], dependencies=[log]) as engine:
        await engine.run("it", fan_out)
        [call] = [
            call
            for call in await (await engine.get("it")).history()
            if call.kind == "step" and call.result == "c"
        ]
        fork = await engine.fork("it", "fork", before=call.id)
        assert await fork.result() == ["a", "b", "c", "d"]
    assert log.done == ["b", "a", "c", "d", "c", "d"]


async def test_changed_code_blocks(world, log):
    @durable.function(loop="asyncio", name="fan_out")
    async def changed(ctx: durable.Context) -> None:
        await asyncio.gather(ctx.run(work, "a", 2), ctx.run(work, "other", 1))

    await start_and_crash(world, fan_out, after=100, dependencies=[log])
    await assert_blocked(world, changed, "no longer matches", dependencies=[log])
    assert await status_of(world) == "blocked"


async def status_of(world):
    async with world.engine() as client:
        return await status(client)


async def in_trio_scope(ctx):
    with trio.CancelScope():
        await ctx.run(work, "a")


async def in_trio_deadline(ctx):
    with trio.move_on_after(1):
        await ctx.run(work, "a")


async def in_trio_nursery(ctx):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep_forever)
        await ctx.run(work, "a")


async def read_the_clock():
    await asyncio.sleep(1)
    return time.time()


async def in_no_order(ctx):
    for each in asyncio.as_completed({ctx.run(work, "a")}):
        await each


MISTAKES = {
    "thread": (lambda _: asyncio.to_thread(print), "thread.*ctx.run"),
    "anyio's thread": (lambda _: anyio.to_thread.run_sync(print), "thread.*ctx.run"),
    "clock": (lambda _: asyncio.gather(read_the_clock()), "time.time.*ctx.now"),
    "subprocess": (lambda _: asyncio.create_subprocess_exec("true"), "subprocess.*ctx.run"),
    "nursery": (lambda ctx: ctx.open_nursery(), "test_asyncio_workflows.py.*asyncio.TaskGroup"),
    "deadline": (lambda ctx: ctx.fail_after(1), "asyncio.timeout"),
    "channel": (lambda ctx: ctx.open_channel(1), "asyncio.Queue"),
    "trio's sleep": (lambda _: trio.sleep(1), "trio.sleep"),
    "trio's scope": (in_trio_scope, "asyncio.timeout"),
    "trio's deadline": (in_trio_deadline, "trio.move_on_after"),
    "trio's nursery": (in_trio_nursery, "nursery"),
    "as_completed": (in_no_order, "a list of coroutines"),
    "deadlock": (lambda _: asyncio.Event().wait(), "none can ever go on"),
}


@pytest.mark.parametrize("name", MISTAKES)
async def test_what_cannot_be_replayed_blocks_and_names_the_remedy(world, run, log, name):
    mistake, reason = MISTAKES[name]

    @workflow
    async def flow(ctx: durable.Context) -> None:
        with contextlib.suppress(Exception):
            await mistake(ctx)
        await ctx.run(work, "after")

    with pytest.raises(durable.Blocked, match=reason):
        await run(flow)
    assert log.begun == []


async def test_a_connection_blocks_before_it_is_made(world, run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        port = server.getsockname()[1]

        @workflow
        async def flow(ctx: durable.Context) -> None:
            await asyncio.open_connection("127.0.0.1", port)

        with pytest.raises(durable.Blocked, match=r"socket.*ctx\.run"):
            await run(flow)
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_a_step_cannot_reach_into_the_workflows_loop(world, run):
    events = []

    @durable.function
    async def meddle() -> None:
        events[-1].set()

    @workflow
    async def flow(ctx: durable.Context) -> None:
        events.append(asyncio.Event())
        await asyncio.gather(events[-1].wait(), ctx.run(meddle))

    with pytest.raises(durable.Blocked, match="for its own code alone"):
        await run(flow)


@pytest.mark.parametrize("where", ["task", "sub-workflow"])
async def test_only_the_executions_own_code_may_continue_as_new(world, where):
    @workflow
    async def inner(ctx: durable.Context) -> None:
        await ctx.continue_as_new()

    @workflow
    async def flow(ctx: durable.Context) -> None:
        await (asyncio.create_task(ctx.continue_as_new()) if where == "task" else ctx.run(inner))

    async with world.engine([flow]) as engine:
        with pytest.raises(RuntimeError, match=f"own workflow, not in .*{where}"):
            await engine.run("it", flow)
