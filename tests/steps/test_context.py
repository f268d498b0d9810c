"""What a start carries to its code, and the hooks around every step."""

import asyncio
import contextlib
import contextvars
import logging
import threading
import uuid

import pytest
import trio

import trio_durable as durable
from tests.world import crash
from trio_durable import aio
from trio_durable._steps.steps import Steps
from trio_durable.testing import crash_test, replay

tenant = contextvars.ContextVar("tenant", default=None)
request = contextvars.ContextVar("request", default=None)
CARRIED = [tenant, request]


@durable.function
def in_thread() -> str | None:
    logging.getLogger("shop").warning("in a thread")
    return tenant.get()


@durable.function(loop="trio")
async def on_trio() -> str | None:
    return tenant.get()


@durable.function(loop="asyncio")
async def on_asyncio() -> str | None:
    return tenant.get()


STEPS = [in_thread, on_trio, on_asyncio]
each_step = pytest.mark.parametrize("step", STEPS, ids=lambda step: step.name)


@durable.function
async def everywhere(ctx: durable.Context) -> list[str | None]:
    seen = [tenant.get()]
    await ctx.sleep(100)
    seen += await ctx.gather(*map(ctx.run, STEPS), ctx.rpc(on_trio))
    await ctx.run(pick, tenant.get())
    ctx.logger.warning("in the workflow")
    return seen


@durable.function
async def pick(name: str | None) -> None:
    tenant.set("a step's own")


@contextlib.contextmanager
def as_tenant(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)


async def test_a_start_carries_its_values_through_a_crash_and_to_nobody_else(world, caplog):
    def stamp(record):
        record.tenant = tenant.get()
        return True

    caplog.handler.addFilter(stamp)
    functions = [everywhere, on_trio]
    async with world.engine(functions, propagate=CARRIED) as engine:
        for name in ("acme", "globex"):
            with as_tenant(name):
                await engine.start(name, everywhere)
        await engine.start("nobody's", everywhere)
        await trio.sleep(1)
        crash(engine)
    with as_tenant("the opener's"):
        async with world.engine(functions, propagate=CARRIED) as engine:
            for id, name in [("acme", "acme"), ("globex", "globex"), ("nobody's", None)]:
                assert await engine.run(id, everywhere) == [name] * 5
            history = await (await engine.get("acme")).history()
    caplog.handler.removeFilter(stamp)
    for message in ("in a thread", "in the workflow"):
        tenants = [each.tenant for each in caplog.records if each.message == message]
        assert sorted(tenants, key=str) == [None, "acme", "globex"]
    await replay(functions, history.export(), propagate=CARRIED)


async def test_they_survive_a_crash_at_every_commit():
    with as_tenant("acme"):
        await crash_test(everywhere, propagate=CARRIED, check=lambda seen: seen == ["acme"] * 5)


def test_asyncio_and_the_blocking_client_carry_them(tmp_path):
    async def main():
        async with aio.open_engine(tmp_path, [in_thread], propagate=CARRIED) as engine:
            with as_tenant("asyncio's"):
                here = await engine.run("here", in_thread)
            return here, await engine.run("there", in_thread)

    with durable.connect(tmp_path, propagate=CARRIED) as client, as_tenant("the client's"):
        client.start("there", in_thread)
    assert asyncio.run(main()) == ("asyncio's", "the client's")


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (uuid.uuid4(), durable.SerializationError),
        ((1, 2), durable.SerializationError),
        ({1: 2}, durable.SerializationError),
        (float("nan"), durable.SerializationError),
        ("x" * 5000, durable.LimitExceeded),
    ],
    ids=["uuid", "tuple", "int key", "nan", "large"],
)
async def test_a_value_that_would_not_come_back_equal_is_refused(tmp_path, value, error):
    async with durable.open_engine(tmp_path, propagate=CARRIED) as engine:
        with as_tenant(value), pytest.raises(error, match="tenant"):
            await engine.start("it", on_trio)
        assert [each async for each in engine.executions()] == []


def undecorated(info):
    yield


@contextlib.asynccontextmanager
async def asynchronous(info):
    yield


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"propagate": tenant}, "propagate must be a list"),
        ({"propagate": ["tenant"]}, "it holds 'tenant'"),
        ({"propagate": [tenant, contextvars.ContextVar("tenant")]}, "two variables named"),
        ({"around_step": contextlib.nullcontext}, "around_step must be a list"),
        ({"around_step": [undecorated]}, "decorate undecorated"),
        ({"around_step": [asynchronous]}, "asynchronous is async"),
        ({"around_step": [lambda: None]}, "exactly one argument"),
    ],
)
async def test_bad_settings_are_refused_as_the_engine_opens(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        async with durable.open_engine(tmp_path, [on_trio], **options):
            pass


def place():
    with contextlib.suppress(RuntimeError):
        return trio.lowlevel.current_task()
    with contextlib.suppress(RuntimeError):
        return asyncio.current_task()
    return threading.current_thread()


@pytest.mark.parametrize("kind", ["def", "trio", "asyncio"])
async def test_hooks_wrap_each_attempt_where_it_runs_and_swallow_nothing(tmp_path, kind):
    log, places = [], set()

    def hook(name):
        @contextlib.contextmanager
        def wrap(info):
            places.add((info.attempt, place()))
            log.append(f"{name} {info.function} {info.attempt}")
            request.set(name)
            try:
                yield
            except KeyError:
                log.append(f"{name} saw it")

        return wrap

    def plain(info: durable.Info) -> None:
        places.add((info.attempt, place()))
        raise KeyError(request.get())

    async def on_loop(info: durable.Info) -> None:
        plain(info)

    code, loop = (plain, None) if kind == "def" else (on_loop, kind)
    retry = durable.Retry(on=KeyError, attempts=2, initial=0.001)
    step = durable.function(code, name="step", retry=retry, loop=loop)
    async with durable.open_engine(tmp_path, [step], around_step=map(hook, "ab")) as engine:
        with pytest.raises(KeyError, match="b"):
            await engine.run("it", step)
    assert log == [
        line for n in (1, 2) for line in (f"a step {n}", f"b step {n}", "b saw it", "a saw it")
    ]
    assert len(places) == 2


@each_step
async def test_a_hook_that_fails_afterwards_loses_no_result(tmp_path, caplog, step):
    @contextlib.contextmanager
    def clumsy(info):
        tenant.set("the hook's")
        yield
        raise OSError("no more room for reports")

    async with durable.open_engine(tmp_path, [step], around_step=[clumsy]) as engine:
        assert await engine.run("it", step) == "the hook's"
    assert "no more room for reports" in caplog.text


async def test_a_lease_that_comes_back_runs_no_step_without_its_hooks(tmp_path, monkeypatch):
    log, answers = [], iter([False])
    monkeypatch.setattr(Steps, "may_start", lambda _: next(answers, True))

    @durable.function
    async def step() -> None:
        log.append("step")

    def hook(info):
        log.append("hook")
        return contextlib.nullcontext()

    async with durable.open_engine(tmp_path, [step], around_step=[hook]) as engine:
        await engine.run("it", step)
    assert log == ["hook", "step"]


async def test_a_plain_step_reports_and_stops_with_no_trio(world):
    @durable.function(timeout=5, retry=durable.Retry(on=trio.TooSlowError))
    def crawl(info: durable.Info) -> int:
        if (page := info.last_checkpoint(int)) is not None:
            return page
        info.publish_sync("began")
        helper = threading.Thread(target=info.checkpoint_sync, args=[7])
        helper.start()
        helper.join()
        waiting.set()
        while not threading.Event().wait(0.001):
            info.check_cancelled()

    @durable.function
    async def mistaken(info: durable.Info) -> None:
        info.publish_sync("from the loop")

    waiting = threading.Event()
    async with world.engine([crawl, mistaken]) as engine:
        handle = await engine.start("it", crawl)
        while not waiting.is_set():
            await trio.lowlevel.checkpoint()
        world.clock.jump(5)
        assert await handle.result() == 7
        assert [entry.value async for entry in engine.subscribe("it")] == ["began"]
        with pytest.raises(RuntimeError, match=r"use `await info.publish"):
            await engine.run("other", mistaken)
