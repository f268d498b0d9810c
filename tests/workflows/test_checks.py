"""A mistake in workflow code blocks it at its first run, and harmless code is never stopped."""

import asyncio
import contextlib
import cProfile
import dataclasses
import functools
import gc
import importlib
import io
import json
import logging
import os
import pstats
import random
import re
import secrets
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
import uuid
import warnings
import zoneinfo
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from pathlib import Path
from time import monotonic as ticks

import attrs
import numpy as np
import pandas as pd
import pydantic
import pytest
import trio

import trio_durable as durable
from tests.support import assert_blocked, finish, start_and_crash, work
from trio_durable.testing import open_test_engine


def flow_of(code):
    @durable.function(name="flow")
    async def flow(ctx: durable.Context) -> None:
        await ctx.sleep(0)
        if hasattr(result := code(), "__await__"):
            await result
        await ctx.sleep(0)

    return flow


async def run(flow):
    async with open_test_engine([flow]) as engine:
        return await engine.run("it", flow)


async def reason_for(flow):
    with pytest.raises(durable.Blocked) as caught:
        try:
            await run(flow)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
    return str(caught.value)


@dataclasses.dataclass
class Stamped:
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)
    at: datetime = dataclasses.field(default_factory=functools.partial(datetime.now, UTC))


@attrs.define
class Timed:
    at: float = attrs.Factory(time.time)


class Model(pydantic.BaseModel):
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4, alias="ID")
    at: datetime = pydantic.Field(default_factory=datetime.now)


class Parcel(pydantic.BaseModel):
    label: Model


class Crate(pydantic.BaseModel):
    parcels: list[Parcel] | None


class Backdated(Model):
    @pydantic.model_validator(mode="before")
    @classmethod
    def backdate(cls, data):
        return {"at": THEN, **data}


class Clerk:
    @property
    def today(self):
        return date.today()


SHARED = random.Random(1)
ID, THEN = uuid.UUID(int=1), datetime(2030, 1, 1, tzinfo=UTC)


def call_each(*functions):
    for function in functions:
        function()


READS = {
    "time.time": (lambda: time.time(), "ctx.now"),
    "an alias": (lambda: ticks(), "time.monotonic"),
    "a parameter": (lambda: call_each(list, dict, time.time), "time.time"),
    "datetime.now": (lambda: datetime.now(UTC), "datetime.now.*ctx.now"),
    "a property": (lambda: Clerk().today, r"\(in today\)"),
    "strftime": (lambda: time.strftime("%Y"), "clock"),
    "localtime": (lambda: time.localtime(), "clock"),
    "trio's clock": (lambda: trio.current_time(), "clock"),
    "random": (lambda: random.random(), "ctx.random"),
    "choice": (lambda: random.choice("ab"), "choice.*ctx.random"),
    "no seed": (lambda: random.Random(), "ctx.random"),
    "a module's generator": (lambda: SHARED.randint(1, 6), "ctx.random"),
    "secrets": (lambda: secrets.token_hex(), "secrets.token_hex"),
    "uuid4": (lambda: uuid.uuid4(), "uuid.uuid4.*ctx.uuid"),
    "a dataclass": (lambda: Stamped(at=THEN), "uuid4"),
    "a partial default": (lambda: Stamped(ID), "datetime.now"),
    "attrs": (lambda: Timed(), "time.time"),
    "pydantic's id": (lambda: Model(at=THEN), "uuid4.*Model.id"),
    "pydantic's time": (lambda: Model(ID=ID), "datetime.now.*Model.at"),
    "validation": (lambda: Model.model_validate({"ID": ID}), "datetime.now.*Model.at"),
    "a nested model": (lambda: Parcel(label={"at": THEN}), "ctx.uuid"),
    "a nested time": (lambda: Crate(parcels=[{"label": {"ID": ID}}]), "datetime.now.*Model.at"),
    "JSON": (lambda: Model.model_validate_json(json.dumps({"ID": ID.hex})), "Model.at"),
    "numpy with no seed": (lambda: np.random.RandomState(), "ctx.random"),
    "a random seed": (lambda: np.random.RandomState(secrets.randbits(128) % 9), "ctx.random"),
    "environ": (lambda: os.environ.get("HOME"), "environ"),
    "getenv": (lambda: os.getenv("HOME"), "os.getenv"),
    "sleep": (lambda: time.sleep(30), "ctx.sleep"),
    "exists": (lambda: Path("absent").is_file(), "touches a file"),
    "a hidden deadline": (lambda: trio.move_on_at(0), "ctx.move_on_after"),
    "asyncio's deadline": (lambda: asyncio.timeout(1), "ctx.fail_after"),
    "asyncio's loop": (lambda: asyncio.new_event_loop(), 'loop="asyncio"'),
}


@pytest.mark.parametrize("name", READS)
async def test_a_read_of_the_world_blocks_with_the_line_and_the_remedy(name):
    code, said = READS[name]
    reason = await reason_for(flow_of(code))
    assert re.search(said, reason), reason
    assert re.search(r"test_checks.py:\d+", reason), reason


def touch(path):
    with open(path, "w"):
        pass


EFFECTS = {
    "open": touch,
    "pathlib": lambda path: path.write_text("x"),
    "numpy": lambda path: np.save(path, [1]),
    "mkdir": lambda path: os.makedirs(path),
    "tempfile": lambda path: tempfile.mkdtemp(dir=path.parent),
    "sqlite": lambda path: sqlite3.connect(path).execute("create table t (x)"),
    "subprocess": lambda path: subprocess.run(["touch", path], check=True),
    "system": lambda path: os.system(f"touch {path}"),
    "trio's process": lambda path: trio.run_process(["touch", path]),
    "thread": lambda path: threading.Thread(target=touch, args=[path]).start(),
    "pool": lambda path: ThreadPoolExecutor().submit(touch, path).result(),
    "trio's thread": lambda path: trio.to_thread.run_sync(touch, path),
    "trio's path": lambda path: trio.Path(path).touch(),
}


@pytest.mark.parametrize("name", EFFECTS)
async def test_an_effect_is_stopped_before_it_happens(name, tmp_path):
    reason = await reason_for(flow_of(lambda: EFFECTS[name](tmp_path / "made")))
    assert "test_checks.py" in reason and "ctx.run" in reason
    assert list(tmp_path.iterdir()) == []


async def test_a_library_is_stopped_at_the_network_and_an_open_file_at_the_write(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, open(tmp_path / "log", "w") as file:
        server.setblocking(False)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        assert "uses the network" in await reason_for(flow_of(lambda: opener.open(url, timeout=1)))
        assert "touches a file" in await reason_for(flow_of(lambda: file.write("x")))
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (tmp_path / "log").read_text() == ""


@pytest.fixture(params=["plain", "traced"])
def _perhaps_traced(request):
    def tracer(*_):
        return tracer

    before = sys.gettrace()
    sys.settrace(wanted := tracer if request.param == "traced" else before)
    yield
    assert sys.gettrace() is wanted
    sys.settrace(before)


@pytest.mark.usefixtures("_perhaps_traced")
async def test_code_that_catches_everything_gets_no_further(tmp_path):
    def stubborn():
        with contextlib.suppress(BaseException):
            time.time()
        try:
            touch(tmp_path / "tried")
        finally:
            touch(tmp_path / "finally")

    assert "time.time" in await reason_for(flow_of(stubborn))
    assert list(tmp_path.iterdir()) == []


async def test_a_finally_block_has_no_effect_when_the_workflow_only_suspends(world, tmp_path):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        try:
            await ctx.sleep(10)
        finally:
            touch(tmp_path / "finally")

    await start_and_crash(world, flow, after=1, linger=0)
    await assert_blocked(world, flow, "calls open")
    assert not (tmp_path / "finally").exists()


class Noisy:
    def __del__(self):
        time.time()


def collect():
    def generator():
        try:
            yield
        finally:
            time.time()

    cycle = [generator(), Noisy()]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()


def warn():
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        warnings.warn("careful", stacklevel=1)


HARMLESS = {
    "a seeded generator": lambda: random.Random(7).sample(range(10), 3),
    "given times": lambda: (time.strftime("%Y", time.gmtime(0)), datetime.fromtimestamp(0, UTC)),
    "parsing": lambda: datetime.strptime("2030 +0100", "%Y %z"),
    "time zones": lambda: THEN.astimezone(zoneinfo.ZoneInfo.no_cache("UTC")),
    "uuid5": lambda: uuid.uuid5(ID, "name"),
    "paths": lambda: (Path("a") / "b.txt").with_suffix(".csv").name,
    "text in memory": lambda: (json.dump({}, io.StringIO()), io.TextIOWrapper(io.BytesIO()).read()),
    "given defaults": lambda: (Stamped(ID, THEN), Timed(0), Model(ID=ID, at=THEN)),
    "a new model": lambda: pydantic.create_model("New", size=int)(size=1).model_json_schema(),
    "arrays": lambda: np.random.default_rng(7).random(3).mean(),
    "numpy's older generator": lambda: np.random.RandomState(seed=7).rand(),
    "nested given defaults": lambda: Crate(parcels=[{"label": {"ID": ID, "at": THEN}}]),
    "a default that a validator gives": lambda: Backdated(ID=ID),
    "print": lambda: (print("hello"), sys.stderr.write("hello\n")),
    "logging": lambda: logging.getLogger("mine").error("hello", stack_info=True),
    "warnings": warn,
    "finalizers": lambda: (Noisy(), collect()),
}


@pytest.mark.parametrize("name", HARMLESS)
async def test_harmless_code_runs(name):
    await run(flow_of(HARMLESS[name]))


async def test_a_table_in_memory_is_no_file():
    await run(flow_of(lambda: pd.read_csv(io.StringIO("a\n1")).sample(1, random_state=1)))


SHARED_LOCK = asyncio.Semaphore(5)


async def test_an_asyncio_workflow_may_use_its_own_lock_but_not_a_modules():
    def using(make):
        @durable.function(name="flow", loop="asyncio")
        async def flow(ctx: durable.Context) -> None:
            async with make():
                await asyncio.sleep(0)

        return flow

    await run(using(asyncio.Semaphore))
    assert re.search("a module's own.*ctx.limit", await reason_for(using(lambda: SHARED_LOCK)))


async def test_a_logging_handler_and_a_signal_handler_may_do_anything(tmp_path):
    class Handler(logging.Handler):
        def emit(self, record):
            touch(tmp_path / "logged")

    logger = logging.Logger("mine")
    logger.addHandler(Handler())
    before = signal.signal(signal.SIGUSR1, lambda *_: touch(tmp_path / "signalled"))
    try:
        await run(flow_of(lambda: (logger.error("x"), signal.raise_signal(signal.SIGUSR1))))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert {each.name for each in tmp_path.iterdir()} == {"logged", "signalled"}


async def test_a_callback_of_the_collector_may_read_the_clock():
    gc.callbacks.insert(0, callback := lambda *_: time.perf_counter())
    try:
        await run(flow_of(lambda: gc.collect(0)))
    finally:
        gc.callbacks.remove(callback)


@pytest.fixture
def install(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)

    def install(source):
        name = f"package_{uuid.uuid4().hex}"
        (folder / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return name

    return install


STAMP = """
import os, time, uuid
import trio_durable as durable

LOADED = time.time(), os.environ.get("HOME"), open(__file__).close()

def stamp():
    return time.time(), uuid.uuid4()

def apply(function):
    return function()

@durable.function
async def flow(ctx: durable.Context) -> None:
    stamp()
"""


async def test_a_library_has_its_own_ends_until_it_is_the_workflows_package(install):
    name = install(STAMP)
    await run(flow_of(lambda: importlib.import_module(name).stamp()))
    package = sys.modules[name]
    assert "time.time" in await reason_for(flow_of(lambda: package.apply(lambda: time.time())))
    assert re.search(rf"{name}.py:8 \(in stamp\) calls time.time", await reason_for(package.flow))


async def test_steps_and_the_defaults_of_stored_values_are_not_judged():
    @durable.function
    async def step() -> Stamped:
        return Stamped()

    @durable.function
    async def flow(ctx: durable.Context, given: Stamped) -> bool:
        return given.id != (await ctx.run(step)).id

    async with open_test_engine([flow]) as engine:
        assert await engine.run("it", flow.name, {})


async def test_unchecked_covers_its_block_and_its_branches_alone():
    seen = []

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        async def look(label, seconds=0):
            await ctx.sleep(seconds)
            seen.append((label, time.time())[0])

        async with ctx.open_nursery() as nursery:
            nursery.start_soon(look, "outside", 1)
            with ctx.unchecked():
                await look("inside")
                await ctx.gather(look("child"))
                await ctx.sleep(2)

    assert "time.time" in await reason_for(flow)
    assert seen == ["inside", "child"]


async def test_recorded_history_is_not_judged_again_and_what_follows_it_is(world, log):
    def version(checked, then=list):
        @durable.function(name="flow")
        async def flow(ctx: durable.Context) -> None:
            with contextlib.nullcontext() if checked else ctx.unchecked():
                time.time()
            await ctx.sleep(100)
            then()

        return flow

    await start_and_crash(world, version(False), after=1)
    await assert_blocked(world, version(True, uuid.uuid4), "uuid4")
    await finish(world, version(True))


async def test_the_checks_begin_in_the_middle_of_the_turn_that_ends_the_history(world):
    def version(then):
        @durable.function(name="flow")
        async def flow(ctx: durable.Context) -> None:
            with ctx.move_on_after(100):
                await then()

        return flow

    await start_and_crash(world, version(lambda: trio.sleep(1)), after=1)
    await assert_blocked(world, version(lambda: time.time()), "time.time")


async def test_a_tracer_and_a_profiler_see_the_workflow_and_the_checks_still_work():
    traced, profiled = set(), set()

    def mistaken():
        time.time()

    def profiler(frame, event, arg):
        profiled.add(frame.f_code.co_name)

    before = sys.gettrace()
    sys.settrace(lambda frame, event, arg: traced.add(frame.f_code.co_name))
    sys.setprofile(profiler)
    try:
        reason = await reason_for(flow_of(mistaken))
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
        sys.settrace(before)
    assert "time.time" in reason and "mistaken" in traced & profiled


async def test_cprofile_sees_the_workflow():
    def computing():
        return sum(range(10))

    with cProfile.Profile() as profile:
        await run(flow_of(computing))
        if sys.version_info >= (3, 12):
            assert "time.time" in await reason_for(flow_of(lambda: time.time()))
    assert "computing" in pstats.Stats(profile).get_stats_profile().func_profiles


# Async generators.


@contextlib.asynccontextmanager
async def plain_nursery(ctx):
    with ctx.unchecked():
        manager = trio.open_nursery()
    async with manager as nursery:
        with ctx.unchecked():
            nursery.start_soon(trio.sleep_forever)
        yield


@contextlib.asynccontextmanager
async def deadline(ctx):
    with ctx.move_on_after(100):
        yield


HELD = {
    "a plain nursery": plain_nursery,
    "a nursery": lambda ctx: ctx.open_nursery(),
    "a deadline": deadline,
    "a limit": lambda ctx: ctx.limit("one", 1),
}


@pytest.mark.filterwarnings("ignore:Async generator.*garbage collected:ResourceWarning")
@pytest.mark.parametrize("held", HELD)
@pytest.mark.parametrize("then", ["return", "call", "raise", "keep", "branch"])
async def test_an_abandoned_generator_blocks_only_its_execution(held, then, log):
    kept = []

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        async def numbers():
            async with HELD[held](ctx):
                yield 1
                yield 2

        async def abandon():
            async for _ in numbers():
                break

        if then == "keep" and held != "a limit":
            kept.append(numbers())
            await anext(kept[0])
        else:
            await (ctx.gather(abandon) if then == "branch" else abandon())
        if then == "call":
            await ctx.sleep(1)
        elif then == "raise":
            raise ValueError

    async with open_test_engine([flow, work], dependencies=[log]) as engine:
        with pytest.raises(durable.Blocked, match="async generator"):
            await engine.run("it", flow)
        kept.clear()
        gc.collect(1)
        assert await engine.run("next", work, "a", 0.01) == "a"


async def test_an_abandoned_generator_that_holds_nothing_is_closed_and_the_workflow_goes_on():
    closed = []

    @durable.function
    async def flow(ctx: durable.Context) -> int:
        async def pages():
            try:
                while True:
                    yield await ctx.random()
            finally:
                closed.append(True)

        async for _ in pages():
            break
        await ctx.sleep(1)
        return len(closed)

    assert await run(flow) == 1
