import base64
import contextlib
import os
import signal
import subprocess
import sys

import pytest
import trio

import trio_durable as durable
from tests.programs import COMMAND, line_with, running, until, worker
from trio_durable._pool import open_dependencies

from . import flows

FUNCTIONS = "tests.processes.flows:functions"


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] in (b"", b"Z")


@pytest.mark.slow
async def test_a_pool_spreads_work_replaces_the_dead_and_drains(store, effects, tmp_path):
    async with (
        durable.open_engine(store) as engine,
        durable.open_worker_pool(
            store, FUNCTIONS, size=2, targets=["far"], dependencies=f"{flows.__name__}:dependencies"
        ) as pool,
    ):
        assert await engine.run("greeting", "greet").target("far") == "hello"
        go = tmp_path / "go"
        handles = [
            await engine.start(str(n), flows.wait_on_loop, str(go)).target("far") for n in range(20)
        ]
        await trio.to_thread.run_sync(until, lambda: len(effects()) == 20)
        assert {int(pid) for pid, _ in effects()} == set(pool.pids)
        os.kill(victim := pool.pids[0], signal.SIGKILL)
        await trio.to_thread.run_sync(until, lambda: len({victim, *pool.pids}) == 3)
        go.touch()
        assert {await handle.result() for handle in handles} <= set(pids := pool.pids)
    assert all(map(is_gone, pids)) and str(effects()).count("closed") == 2


async def test_an_import_error_is_reported_once(tmp_path, monkeypatch, capfd):
    (tmp_path / "broken.py").write_text("import left_pad\n")
    (tmp_path / "undecodable.py").write_text("raise OSError('caf\\udce9')\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"OSError: caf\\udce9"):
        async with durable.open_worker_pool(tmp_path / "store", "undecodable:functions", size=1):
            pass
    with pytest.raises(ImportError, match=r"(?s)broken.py\", line 1.*No module named 'left_pad'"):
        async with durable.open_worker_pool(tmp_path / "store", "broken:functions", size=3):
            pass
    with pytest.raises(durable.StoreError, match="file"):
        async with durable.open_worker_pool(tmp_path / "broken.py", FUNCTIONS, size=1):
            pass
    assert capfd.readouterr().err == ""


SCRIPT = """
import trio, trio_durable as durable

@durable.function
def block() -> None:
    print("blocking", flush=True)
    __import__("time").sleep(600)

async def main():
    async with durable.open_worker_pool("store", "__main__:block", size=2, grace=600) as pool:
        print("pids", *pool.pids, flush=True)
        async with durable.open_engine("store") as engine:
            await engine.run("it", block)

if GUARD:
    trio.run(main)
"""


@pytest.mark.slow
def test_a_killed_parent_leaves_no_orphans(tmp_path):
    (tmp_path / "app.py").write_text(SCRIPT.replace("GUARD", "__name__ == '__main__'"))
    with running(sys.executable, "app.py", cwd=tmp_path) as parent:
        pids = line_with(parent, "pids").split()[1:]
        line_with(parent, "blocking")
    assert len(pids) == 2 and until(lambda: all(map(is_gone, pids)))


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    (tmp_path / "app.py").write_text(SCRIPT.replace("GUARD", "True"))
    with running(sys.executable, "app.py", cwd=tmp_path) as parent:
        line_with(parent, "if __name__ == '__main__'")
        assert parent.wait() == 1


@pytest.mark.parametrize("options", [[], ["--processes=2"]])
def test_sigterm_drains_a_worker(tmp_path, effects, options):
    store, go = tmp_path / "store", tmp_path / "go"
    with durable.connect(store) as client:
        with worker(store, FUNCTIONS, "--grace=1m", *options) as process:
            client.start("it", flows.wait_in_thread, str(go))
            until(effects)
            process.terminate()
            go.touch()
            assert process.wait() == 0
        assert client.result("it") == int(effects()[0][0])


def test_a_password_stays_out_of_errors(postgres_url):
    import psycopg.conninfo

    where = psycopg.conninfo.conninfo_to_dict(postgres_url.partition("?")[0])
    url = f"postgresql://nobody:hunter2@{where['host']}:{where['port']}/nothing"
    with running(*COMMAND, "worker", FUNCTIONS, "--processes=2", "--store", url) as process:
        output = process.stdout.read()
        assert process.wait() == 1
    assert output.count("Error:") == 1 and "hunter2" not in output


@pytest.mark.parametrize("options", [[], ["--processes=1"]])
@pytest.mark.slow
def test_a_worker_takes_its_loop_and_threads(tmp_path, effects, options):
    store, module = tmp_path / "store", "tests.processes.on_asyncio"
    options = [*options, "--loop=asyncio", "--threads=1", f"--dependencies={module}:dependencies"]
    with (
        worker(store, f"{module}:functions", *options) as process,
        durable.connect(store) as client,
    ):
        for name in ("shares_the_loop", "take_turns"):
            client.start(name, name)
            assert client.result(name, timeout=60) is True
        process.terminate()
        assert process.wait() == 0
    assert [words for _, *words in effects()] == [["closed", "True"]]


async def test_a_pool_refuses_what_could_not_work(tmp_path):
    broken = "tests.processes.on_asyncio:broken"
    for error, message, options in [
        (ValueError, "targets is empty", {"targets": []}),
        (ValueError, "key 1", {"keys": ["short"]}),
        (ValueError, "loop", {"loop": "curio"}),
        (ImportError, "no database", {"loop": "asyncio", "dependencies": broken}),
    ]:
        with pytest.raises(error, match=message):
            async with durable.open_worker_pool(tmp_path / "store", FUNCTIONS, size=1, **options):
                pass


async def test_a_pools_keys_reach_its_workers_unseen(tmp_path, effects):
    store, keys = tmp_path / "store", [base64.b64encode(bytes(range(32))).decode()]
    async with (
        durable.open_engine(store, keys=keys) as engine,
        durable.open_worker_pool(
            store, FUNCTIONS, size=1, keys=keys, dependencies=f"{flows.__name__}:dependencies"
        ) as pool,
    ):
        assert await engine.run("greeting", "greet") == "hello"
        shown = await trio.run_process(["ps", "eww", str(pool.pids[0])], capture_stdout=True)
    assert b"PATH=" in shown.stdout and keys[0].encode() not in shown.stdout


SPREADING = """
import contextlib

import trio_durable as durable
from trio_durable.scheduling import ProcessScheduler, open_process_scheduler


def square(n: int) -> int:
    return n * n


@durable.function
async def spread(info: durable.Info, n: int) -> int:
    return await info.dependency(ProcessScheduler).run(square, n)


@contextlib.asynccontextmanager
async def dependencies():
    async with open_process_scheduler("spreading:square", size=1) as scheduler:
        yield [scheduler]
"""


@pytest.mark.slow
async def test_a_workers_dependencies_may_start_processes(tmp_path, monkeypatch):
    (tmp_path / "spreading.py").write_text(SPREADING)
    monkeypatch.syspath_prepend(tmp_path)
    store, options = tmp_path / "store", {"size": 1, "dependencies": "spreading:dependencies"}
    async with (
        durable.open_worker_pool(store, "spreading:spread", **options),
        durable.open_engine(store) as engine,
    ):
        assert await engine.run("job", "spread", 12) == 144


@contextlib.contextmanager
def blocking_dependencies():
    yield (opened := ["open"])
    opened.append("closed")


async def undecorated_dependencies():
    yield []


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
async def test_dependencies_may_be_a_plain_context_manager_but_must_give_a_list(loop):
    async with open_dependencies(f"{__name__}:blocking_dependencies", loop) as given:
        assert given == ["open"]
    assert given == ["open", "closed"]
    for reference in (f"{__name__}:undecorated_dependencies", "builtins:object"):
        with pytest.raises(ImportError, match="must be a list; return the list, or yield it"):
            async with open_dependencies(reference, loop):
                pass
