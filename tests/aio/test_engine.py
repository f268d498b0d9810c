import asyncio
import contextlib
import contextvars
import inspect
import selectors
import signal
import sys
import threading
import typing
from collections.abc import AsyncIterator

import anyio
import httpx
import pytest
import sniffio
import trio
from fastapi import FastAPI
from trio.lowlevel import cancel_shielded_checkpoint

import trio_durable as durable
from tests import shop
from tests.internals import batcher
from tests.programs import line_with, running
from tests.world import crash
from trio_durable import _portal, aio, web
from trio_durable._lazy import Lazy


class Probe:
    """Made on the application's loop, for a test and its steps to share."""

    def __init__(self):
        self.loop = asyncio.get_running_loop()
        self.began = asyncio.Event()
        self.go = asyncio.Event()
        self.log = []


@durable.function
async def hold(info: durable.Info) -> str:
    probe = info.dependency(Probe)
    assert asyncio.get_running_loop() is probe.loop
    await info.publish("began")
    probe.began.set()
    try:
        await probe.go.wait()
    except asyncio.CancelledError:
        await asyncio.sleep(0.01)
        probe.log.append("cleaned up")
        raise
    probe.log.append("finished")
    return "done"


@durable.function
async def on_asyncio_step() -> str:
    await asyncio.sleep(0)
    return sniffio.current_async_library()


@durable.function(loop="trio")
async def on_trio_step() -> str:
    await trio.sleep(0.001)
    return sniffio.current_async_library()


@durable.function
def on_thread_step() -> bool:
    return threading.current_thread() is not threading.main_thread()


@durable.function
async def mixed(ctx: durable.Context) -> tuple[str, str, bool]:
    await ctx.sleep(0.01)
    return (
        await ctx.run(on_asyncio_step),
        await ctx.run(on_trio_step),
        await ctx.run(on_thread_step),
    )


@durable.function
async def echo(ctx: durable.Context) -> None:
    while (text := await ctx.receive("in", str | None)) is not None:
        await ctx.publish(text)


def test_the_calls_and_errors_are_those_of_trio(on_asyncio, location):
    @on_asyncio
    async def main():
        async with aio.open_engine(location, [mixed, shop.approve, shop.fail]) as engine:
            assert await engine.run("mixed", mixed).priority(9) == ("asyncio", "trio", True)
            handle = await engine.start("approve", shop.approve).timeout(60)
            assert isinstance(engine, durable.Engine) and isinstance(handle, durable.Handle)
            await engine.resolve("approve", "approval", True)
            assert await handle.result() is True
            assert (await handle.describe()).status == "resolved"
            assert [each.id async for each in engine.executions()] == ["mixed", "approve"]
            await engine.schedule("nightly", "@daily", shop.approve).timezone("Europe/Paris")
            with pytest.raises(ValueError, match="no stock"):
                await engine.run("fail", shop.fail, "no stock")
            with pytest.raises(durable.NotFound):
                await engine.get("nobody")
            with pytest.raises(trio.TooSlowError):
                await engine.run("late", shop.approve).timeout(0.01)
            starts = [engine.start(f"many-{n}", shop.approve) for n in range(3)]
            handles = await asyncio.gather(*starts)
            waiter = asyncio.create_task(handles[0].result())
            await handles[1].status()
        for call in (waiter, handle.status(), engine.start("after", shop.approve)):
            with pytest.raises(trio.ClosedResourceError):
                await call


@durable.function
async def counter(ctx: durable.Context) -> None:
    total = await ctx.receive("initial", int)

    async def add(n: int) -> tuple[int]:
        nonlocal total
        await ctx.set_state("total", total := total + n)
        return (total,)

    async with ctx.serve(add):
        await ctx.promise("stop", None)


def test_asking_and_schedules_cross_too(on_asyncio, tmp_path):
    @on_asyncio
    async def main():
        async with aio.open_engine(tmp_path / "state", [counter]) as engine:
            handle = await engine.start("one", counter).reuse().with_message("initial", 40)
            assert await engine.ask("one", "add", 2).returns(tuple[int]).key("k") == (42,)
            assert await handle.state() == {"total": 42}
            await engine.schedule("yearly", "@yearly", counter)
            assert [each.name async for each in engine.schedules()] == ["yearly"]


def test_options_are_those_of_trio():
    ours, theirs = (inspect.signature(each.open_engine).parameters for each in (aio, durable))
    assert dict(ours) == {**theirs, "loop": theirs["loop"].replace(default="asyncio")}


@pytest.mark.parametrize("cls", [durable.Engine, durable.Handle])
def test_every_call_is_of_a_kind_that_crosses_loops(cls):
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_"):
            assert method.__code__.co_filename == _portal.__file__, f"{name} is not portable"
            returns = typing.get_type_hints(method)["return"]
            kind = typing.get_origin(returns) or returns
            assert inspect.iscoroutinefunction(method) or issubclass(kind, Lazy | AsyncIterator)


def test_a_caller_that_gives_up_harms_nothing(on_asyncio, location):
    @on_asyncio
    async def main():
        probe = Probe()
        async with aio.open_engine(location, [hold], dependencies=[probe]) as engine:
            caller = asyncio.create_task(engine.run("one", hold))
            await probe.began.wait()
            caller.cancel()
            with pytest.raises(asyncio.CancelledError):
                await caller
            with anyio.move_on_after(0.01) as scope:
                await engine.run("one", hold)
            assert scope.cancelled_caught
            probe.go.set()
            assert await engine.run("one", hold) == "done"
        assert probe.log == ["finished"]


def test_giving_up_on_an_iterator_loses_and_repeats_no_item(on_asyncio, tmp_path):
    sent = [str(n) for n in range(40)]

    @on_asyncio
    async def main():
        async with aio.open_engine(tmp_path / "state", [echo]) as engine:
            await engine.start("echo", echo)
            entries, heard = engine.subscribe("echo"), []
            for n, text in enumerate(sent):
                await engine.send("echo", "in", text)
                reader = asyncio.ensure_future(anext(entries))
                for _ in range(n):
                    await asyncio.sleep(0)
                reader.cancel()
                await asyncio.wait([reader])
                if not reader.cancelled():
                    heard.append(reader.result().value)
            await engine.send("echo", "in", None)
            assert heard + [entry.value async for entry in entries] == sent


def test_cancelling_an_execution_waits_for_its_step_to_clean_up(on_asyncio, tmp_path):
    @on_asyncio
    async def main():
        probe = Probe()
        async with aio.open_engine(tmp_path / "state", [hold], dependencies=[probe]) as engine:
            handle = await engine.start("one", hold)
            await probe.began.wait()
            await engine.cancel("one")
            with pytest.raises(durable.ExecutionCancelled):
                await handle.result()
            assert probe.log == ["cleaned up"]


def test_a_cancelled_block_still_gives_steps_their_grace(on_asyncio, tmp_path):
    @on_asyncio
    async def main():
        probe = Probe()

        async def application():
            opening = aio.open_engine(tmp_path / "state", [hold], dependencies=[probe], grace=60)
            async with opening as engine:
                await engine.run("one", hold)

        task = asyncio.create_task(application())
        await probe.began.wait()
        for _ in range(3):
            task.cancel()
            await asyncio.sleep(0.01)
        assert not task.done()
        probe.go.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        async with aio.open_engine(tmp_path / "state", [hold], dependencies=[probe]) as engine:
            assert await engine.run("one", hold) == "done"
        assert probe.log == ["finished"]


def test_a_step_that_outlasts_its_grace_is_cancelled_and_runs_again(on_asyncio, tmp_path):
    @on_asyncio
    async def main():
        probe, store = Probe(), tmp_path / "state"
        async with aio.open_engine(store, [hold], dependencies=[probe], grace=0) as engine:
            await engine.start("one", hold)
            await probe.began.wait()
        assert probe.log == ["cleaned up"]
        probe.go.set()
        async with aio.open_engine(store, [hold], dependencies=[probe]) as engine:
            assert await engine.run("one", hold) == "done"


@pytest.mark.parametrize("turns", [1, 2, 5, 20])
def test_cancelling_the_opening_leaves_nothing_running(tmp_path, turns):
    async def application():
        async with aio.open_engine(tmp_path, [hold]):
            await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(application())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not trio.lowlevel.in_trio_run()

    asyncio.run(main())


def test_an_engine_that_was_never_left_closes_quietly_with_its_loop(tmp_path, caplog):
    opening = aio.open_engine(tmp_path, [hold])
    asyncio.run(opening.__aenter__())
    assert not trio.lowlevel.in_trio_run()
    assert caplog.text == ""


@durable.function
async def hold_and_complain(info: durable.Info) -> str:
    try:
        return await hold(info)
    except asyncio.CancelledError:
        raise ConnectionError("a library's word for it") from None


@pytest.mark.parametrize("step", [hold, hold_and_complain], ids=lambda step: step.name)
@pytest.mark.parametrize("holder", ["another task", "nobody"])
def test_a_step_that_the_loops_end_cancels_is_queued(tmp_path, step, holder):
    stack = contextlib.AsyncExitStack()

    async def application(probe):
        opening = aio.open_engine(tmp_path, [step], dependencies=[probe], grace=0.05)
        engine = await stack.enter_async_context(opening)
        await engine.start("one", step)
        if holder == "another task":
            async with stack:
                await asyncio.Event().wait()

    async def first():
        task = asyncio.create_task(application(probe := Probe()))
        await probe.began.wait()
        return task

    asyncio.run(first())
    with durable.connect(tmp_path) as client:
        assert client.status("one") == "queued"


def test_an_engine_outlives_the_cancelling_of_all_other_tasks(tmp_path):
    async def main():
        probe = Probe()
        async with aio.open_engine(tmp_path, [hold, shop.fail], dependencies=[probe]) as engine:
            handle = await engine.start("one", hold)
            await probe.began.wait()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            probe.began.clear()
            await probe.began.wait()
            probe.go.set()
            assert await handle.result() == "done"
            with pytest.raises(ValueError, match="no stock"):
                await engine.run("two", shop.fail, "no stock")

    asyncio.run(main())


@durable.function
async def interrupt() -> None:
    raise KeyboardInterrupt


def test_errors_leave_the_block_bare(on_asyncio, tmp_path):
    @on_asyncio
    async def main():
        with pytest.raises(durable.StoreError):
            async with aio.open_engine(__file__):
                pass
        with pytest.raises(ValueError, match="concurrency"):
            async with aio.open_engine(tmp_path / "state", concurrency=0):
                pass
        with pytest.raises(KeyError):
            async with aio.open_engine(tmp_path / "state"):
                raise KeyError
        with pytest.raises(KeyboardInterrupt):
            async with aio.open_engine(tmp_path / "state", [interrupt]) as engine:
                await engine.start("one", interrupt)
                await asyncio.Event().wait()
        assert asyncio.current_task().cancelling() == 0


def test_an_engine_that_halts_ends_its_block_and_the_next_resumes(tmp_path):
    async def main():
        probe = Probe()
        async with aio.open_engine(tmp_path, [hold], dependencies=[probe]) as engine:
            await engine.start("one", hold)
            await probe.began.wait()
            crash(engine)
            await asyncio.Event().wait()
        probe.go.set()
        async with aio.open_engine(tmp_path, [hold], dependencies=[probe]) as engine:
            assert await engine.run("one", hold) == "done"

    asyncio.run(main())


def test_a_start_from_another_task_ends_when_the_engine_fails(tmp_path, monkeypatch):
    async def main():
        with pytest.raises(ExceptionGroup):
            async with aio.open_engine(tmp_path) as engine:
                monkeypatch.setattr(batcher.Batcher, "_hand_over", lambda _: 1 / 0)
                start = asyncio.create_task(engine.start("it", "anything"))
                await asyncio.Event().wait()
        with pytest.raises(durable.StoreError, match="Nothing was stored"):
            await asyncio.wait_for(start, 20)

    asyncio.run(main())


async def test_under_trio_it_points_to_the_right_call(tmp_path):
    with pytest.raises(RuntimeError, match=r"durable\.open_engine"):
        async with aio.open_engine(tmp_path):
            pass


def test_signals_stay_with_the_application(tmp_path):
    async def main():
        heard = asyncio.Event()
        loop.add_signal_handler(signal.SIGUSR1, heard.set)
        before = signal.getsignal(signal.SIGINT)
        async with aio.open_engine(tmp_path):
            assert signal.getsignal(signal.SIGINT) is before
            signal.raise_signal(signal.SIGUSR1)
            await heard.wait()

    # Unlike asyncio.run, this leaves Python's default handler in place, which trio would take.
    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(main())
    finally:
        loop.close()


INTERRUPTED = """
import asyncio, signal, sys
import trio_durable as durable
from trio_durable import aio

signal.signal(signal.SIGINT, signal.default_int_handler)

@durable.function(name="slow")
async def slow() -> None:
    print("began", flush=True)
    await leaving.wait()
    await asyncio.sleep(0.05)

async def main():
    async with aio.open_engine(sys.argv[1], [slow], grace=60) as engine:
        try:
            await engine.run("one", slow)
        finally:
            leaving.set()

leaving = asyncio.Event()
asyncio.run(main())
"""


def test_ctrl_c_lets_a_running_step_finish(tmp_path):
    with running(sys.executable, "-c", INTERRUPTED, tmp_path) as process:
        line_with(process, "began")
        process.send_signal(signal.SIGINT)
        assert process.stdout.read().splitlines()[-1] == "KeyboardInterrupt"
    with durable.connect(tmp_path) as client:
        assert [entry.state for entry in client.history("one")] == ["resolved"]


request_id = contextvars.ContextVar("request_id", default=None)


@durable.function
async def remember(text: str) -> str | None:
    before = request_id.get()
    request_id.set(text)
    return before


def test_a_step_sees_the_openers_context_and_not_its_starters(on_asyncio, tmp_path):
    @on_asyncio
    async def main():
        request_id.set("the application's")
        async with aio.open_engine(tmp_path / "state", [remember]) as engine:
            request_id.set("a request's")
            for text in "ab":
                assert await engine.run(text, remember, text) == "the application's"


def test_an_engine_that_anyio_opens_on_trio_has_asyncio_steps_on_asyncio(tmp_path):
    async def main():
        async with durable.open_engine(tmp_path, [on_asyncio_step], loop="asyncio") as engine:
            return await engine.run("one", on_asyncio_step)

    assert anyio.run(main, backend="trio") == "asyncio"


def test_leaving_under_a_cancelled_anyio_scope_waits_without_spinning(tmp_path):
    class CountingSelector(selectors.DefaultSelector):
        turns = 0

        def select(self, timeout=None):
            self.turns += 1
            return super().select(timeout)

    async def main():
        probe = Probe()
        with anyio.CancelScope() as scope:
            async with aio.open_engine(tmp_path, [hold], dependencies=[probe]) as engine:
                await engine.start("one", hold)
                await probe.began.wait()
                probe.loop.call_later(0.3, probe.go.set)
                selector.turns = 0
                scope.cancel()
                await anyio.sleep_forever()
        assert probe.log == ["finished"] and selector.turns < 300

    selector = CountingSelector()
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
        runner.run(main())


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("library", [trio, asyncio], ids=["trio", "asyncio"])
def test_abandoned_generators_are_finalised_after_the_loop_restarts(tmp_path, library):
    cleaned = []

    async def numbers():
        try:
            yield 1
        finally:
            await (asyncio.sleep(0) if library is asyncio else cancel_shielded_checkpoint())
            cleaned.append(True)

    @durable.function(loop=library.__name__)
    async def step() -> None:
        async for _ in numbers():
            break
        for _ in range(20):
            await library.sleep(0)

    with asyncio.Runner() as runner:
        stack = contextlib.AsyncExitStack()
        engine = runner.run(stack.enter_async_context(aio.open_engine(tmp_path, [step])))
        runner.run(engine.run("one", step))
        runner.run(stack.aclose())
    assert cleaned == [True]


def test_the_page_mounts_in_fastapi(on_asyncio, location):
    @on_asyncio
    async def main():
        app = FastAPI()
        transport = httpx.ASGITransport(app)
        async with (
            aio.open_engine(location, [shop.approve]) as engine,
            httpx.AsyncClient(transport=transport, base_url="http://localhost") as browser,
        ):
            app.mount("/durable", web.create_app(engine, token="a secret of some length"))
            browser.headers["authorization"] = "Bearer a secret of some length"
            handle = await engine.start("order-17", shop.approve)
            assert "order-17" in (await browser.get("/durable/executions")).text
            answer = await browser.post(
                "/durable/execution?id=order-17&action=resolve&name=approval",
                data={"value": "true"},
                follow_redirects=True,
            )
            assert answer.status_code == 200 and "order-17" in answer.text
            assert await handle.result() is True
