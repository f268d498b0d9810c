"""An engine whose store doesn't answer. Every wait ends, and the work goes on afterwards."""

import contextlib
import os
import shutil
import signal
import sys

import pytest
import trio

import trio_durable as durable
from tests.internals import batcher, runtime_of
from tests.programs import running
from trio_durable._stores.interface import Busy

from .support import eventually

TIMEOUT = 1
# Far above the shortened waits, even on a busy machine, and below the real timeout.
SOON = 20

PAUSE_IN_A_WRITE = """
import os, signal, sys
from tests.internals import LmdbStore
LmdbStore(sys.argv[1]).write(lambda txn: os.kill(os.getpid(), signal.SIGSTOP))
"""


class Outage:
    """A store's location, and a block during which it gives a write no answer."""

    def __init__(self, location, lasting):
        self.location = location
        self.lasting = lasting


@pytest.fixture(params=["paused lmdb writer", "postgres down", "postgres silent"])
def outage(request, tmp_path):
    if request.param == "paused lmdb writer":

        @contextlib.contextmanager
        def paused():
            with running(sys.executable, "-c", PAUSE_IN_A_WRITE, tmp_path / "store") as process:
                assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
                yield
                process.send_signal(signal.SIGCONT)

        return Outage(tmp_path / "store", paused)

    proxy = request.getfixturevalue("postgres_proxy")

    @contextlib.contextmanager
    def unreachable():
        proxy.disconnect(refuse=True) if request.param == "postgres down" else proxy.hang()
        yield
        proxy.resume()
        proxy.disconnect()

    return Outage(proxy.route(request.getfixturevalue("postgres_url")) + "&lease=1", unreachable)


class Latch:
    def __init__(self):
        self.runs = 0
        self.open = trio.Event()


@durable.function
async def pass_through(info: durable.Info) -> int:
    latch = info.dependency(Latch)
    latch.runs += 1
    await latch.open.wait()
    return latch.runs


async def test_writes_end_with_a_warning_and_no_result_is_lost(outage, caplog):
    latch, errors = Latch(), {}

    async def start(id):
        with pytest.raises(durable.StoreError) as caught:
            await engine.start(id, "elsewhere").target("elsewhere")
        errors[id] = str(caught.value)

    async with durable.open_engine(outage.location, [pass_through], dependencies=[latch]) as engine:
        await engine.start("it", pass_through)
        await eventually(lambda: latch.runs)
        with outage.lasting(), trio.fail_after(SOON), pytest.MonkeyPatch.context() as patch:
            patch.setattr(batcher, "TIMEOUT_SECONDS", TIMEOUT)
            patch.setattr(batcher, "_LONG_WRITE_SECONDS", TIMEOUT / 2)
            latch.open.set()
            async with trio.open_nursery() as nursery:
                for n in range(200):
                    nursery.start_soon(start, f"new-{n}")
                    await trio.lowlevel.checkpoint()
        assert "a write has waited" in caplog.text
        assert await engine.run("it", pass_through) == latch.runs == 1
        stored = {each.id async for each in engine.executions(prefix="new-")}
    refused = {id for id, error in errors.items() if "Nothing was stored" in error}
    assert refused and not refused & stored
    assert all("outcome" in error for id, error in errors.items() if id not in refused)


@pytest.mark.slow
async def test_leaving_takes_the_grace_and_little_more(outage):
    latch = Latch()
    options = {"dependencies": [latch], "grace": 0.1}
    with contextlib.ExitStack() as later:
        async with durable.open_engine(outage.location, [pass_through], **options) as engine:
            await engine.start("it", pass_through)
            await eventually(lambda: latch.runs)
            later.enter_context(outage.lasting())
            began = trio.current_time()
        assert trio.current_time() - began < SOON
    latch.open.set()
    async with durable.open_engine(outage.location, [pass_through], **options) as engine:
        assert await engine.run("it", pass_through) == 2


@pytest.mark.parametrize("outage", ["postgres down", "postgres silent"], indirect=True)
async def test_reads_that_queue_behind_each_other_share_one_timeout(outage, monkeypatch):
    async def fails(call):
        with pytest.raises(durable.StoreError):
            await call()

    async def listing():
        return [each async for each in engine.executions()]

    async with durable.open_engine(outage.location) as engine:
        handle = await engine.start("it", "elsewhere")
        calls = [handle.status, handle.history, handle.describe, handle.result, listing]
        with outage.lasting(), trio.fail_after(SOON), monkeypatch.context() as patch:
            patch.setattr(batcher, "TIMEOUT_SECONDS", TIMEOUT)
            patch.setattr("trio_durable._stores.postgres.connector.TIMEOUT_SECONDS", TIMEOUT)
            async with trio.open_nursery() as nursery:
                for call in calls * 100:
                    nursery.start_soon(fails, call)
        assert await handle.status() == "queued"


async def test_a_write_that_meets_a_lock_is_repeated_until_its_time_is_up(world, monkeypatch):
    tries = []

    def third_time_lucky(txn):
        tries.append(None)
        if len(tries) % 3:
            raise Busy("locked")
        return "done"

    async with world.engine() as engine:
        write = runtime_of(engine).batcher.write
        assert await write(third_time_lucky) == "done"
        monkeypatch.setattr(batcher, "_BUSY_SECONDS", 0)
        with pytest.raises(Busy):
            await write(third_time_lucky)


async def test_a_worker_whose_store_is_deleted_says_so_and_acknowledges_nothing(tmp_path, caplog):
    latch, path = Latch(), tmp_path / "store"
    with trio.fail_after(SOON):
        async with durable.open_engine(path, [pass_through], dependencies=[latch], grace=0) as it:
            handle = await it.start("it", pass_through)
            await eventually(lambda: latch.runs)
            shutil.rmtree(path)
            latch.open.set()
            with pytest.raises(durable.StoreError, match="deleted"):
                await handle.result()
            await eventually(lambda: "deleted" in caplog.text)
    assert not path.exists()
