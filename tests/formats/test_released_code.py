"""The code of the last release, from git, beside this code on one store."""

import json
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest
import trio

import trio_durable as durable
from tests.programs import COMMAND, environment, line_with, running, until
from tests.stores.test_encryption import KEY, with_keys
from tests.stores.test_migrate import contents
from tests.world import World
from trio_durable._stores.cipher import KEYS_VARIABLE, Cipher
from trio_durable._stores.lmdb import LmdbStore
from trio_durable._stores.location import open_store
from trio_durable.testing import replay

from . import waiting_app

FENCE = "the store now has format 3, so upgrade trio-durable"

APP = """
import sys

import trio

import trio_durable as durable


@durable.function
def double(n: int) -> int:
    return 2 * n


@durable.function
async def order(ctx: durable.Context, n: int) -> int:
    first = await ctx.run(double, n)
    return await ctx.run(double, first + await ctx.promise("more", int))


@durable.function
async def stuck(info: durable.Info) -> str:
    if __name__ == "__main__":
        print("in a step", flush=True)
        await trio.sleep_forever()
    return "taken over"


functions = [double, order, stuck]


async def main(store, role):
    async with durable.open_engine(store, functions if role == "worker" else []) as engine:
        print("opened", flush=True)
        while line := await trio.to_thread.run_sync(sys.stdin.readline):
            try:
                print("gave", await eval(line), flush=True)
            except durable.StoreError as error:
                print("raised", error, flush=True)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
"""


@pytest.fixture
def app(tmp_path):
    (path := tmp_path / "app.py").write_text(APP)
    exec(compile(APP, path, "exec"), namespace := {"__name__": "app"})
    return path, namespace


@pytest.fixture
def old_engine(released, app):
    @contextmanager
    def old_engine(store, role):
        with subprocess.Popen(
            [sys.executable, app[0], store, role],
            env=environment(PYTHONPATH=released),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            bufsize=1,
        ) as process:

            def call(code, expected="gave"):
                process.stdin.write(code + "\n")
                return line_with(process, expected)

            try:
                line_with(process, "opened")
                yield call
            finally:
                process.kill()

    return old_engine


def old_command(released, *arguments):
    return subprocess.run(
        [*COMMAND, *arguments],
        cwd=released,
        env=environment(PYTHONPATH=released),
        text=True,
        capture_output=True,
    )


@pytest.mark.slow
async def test_what_it_left_in_flight_resumes_and_its_export_replays(
    location, released, old_engine, app
):
    functions = app[1]["functions"]
    if "://" in location:
        location += "&lease=2"
    with old_engine(location, "worker") as call:
        call("engine.start('done', order, 1)")
        call("engine.resolve('done', 'more', 1)")
        call("engine.run('done', order, 1)", "gave 6")
        call("engine.start('waiting', order, 5)")
        call("engine.start('stuck', stuck)", "in a step")
    export = old_command(released, "export", "done", "--store", location).stdout
    assert json.loads(export)["format"] == 1
    await replay(functions, export)

    async with durable.open_engine(location, functions) as engine:
        assert await engine.run("done", functions[1], 1) == 6
        await engine.resolve("waiting", "more", 1)
        assert await engine.run("waiting", functions[1], 5) == 22
        assert await (await engine.get("stuck")).result() == "taken over"
        assert {each.id async for each in engine.executions(function="order")} == {
            "done",
            "waiting",
        }
    refused = old_command(released, "list", "--store", location)
    assert refused.returncode and "Upgrade trio-durable" in refused.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("released", "key", "linger"),
    [(1, "", 0), (1, "", 600), (2, KEY, 600)],
    ids=["suspended", "in memory", "encrypted"],
    indirect=["released"],
)
async def test_every_sort_of_wait_that_it_left_goes_on(
    location, released, autojump_clock, key, linger, caplog, monkeypatch
):
    if "://" in location:
        location += "&lease=2"
    command = [sys.executable, waiting_app.__file__, location, linger]
    monkeypatch.setenv(KEYS_VARIABLE, key)
    with running(*command, PYTHONPATH=released, **{KEYS_VARIABLE: key}) as process:
        line_with(process, "all are waiting")
    open_store(location, create=False, upgrade=True).close()
    with World(location, autojump_clock) as world:
        assert "from format" in caplog.text
        if key:
            with_keys(world, key)
        until(lambda: not world.store.workers())
        async with world.engine(waiting_app.functions) as engine:
            await trio.sleep(60)
            expected = {fn.__name__: result for fn, result in waiting_app.RESULTS.items()}
            expected |= {"second in line": "go", "forked": "got go"}
            await engine.resolve("second in line", "go", "go")
            await trio.sleep(60)
            for id in expected.keys() - {"throttled"}:
                assert await (await engine.get(id)).status() == "suspended", id
            for id in expected.keys() - {"throttled"}:
                await engine.resolve(id, "go", "go")
            assert {id: await (await engine.get(id)).result() for id in expected} == expected
            with pytest.raises(trio.TooSlowError):
                await (await engine.get("deadline")).result()
            await trio.sleep(waiting_app.YEAR)
            statuses = {each.status async for each in engine.executions()}
            assert statuses == {"resolved", "rejected", "cancelled"}


def test_on_lmdb_the_upgrade_waits_for_it_to_leave(tmp_path, old_engine):
    path = str(tmp_path / "store")
    with old_engine(path, "client") as client:
        with pytest.raises(durable.StoreError, match="older release"):
            LmdbStore(path, upgrade=Cipher(), timeout=0.2)
        client("engine.start('late', 'order', 1)")
    with closing(LmdbStore(path, upgrade=Cipher())) as store:
        assert store.read(lambda reader: reader.execution("late"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("released", "key", "refusal"),
    # The calls of format 1 begin with an id, and so fail on its type.
    [(1, "", "raised"), (2, "", FENCE), (2, KEY, FENCE)],
    ids=["1", "2", "2 encrypted"],
    indirect=["released"],
)
async def test_on_postgresql_it_is_shut_out_while_it_runs(
    postgres_url, released, old_engine, app, key, refusal, monkeypatch
):
    monkeypatch.setenv(KEYS_VARIABLE, key)
    url = f"{postgres_url}&lease=1"
    with old_engine(url, "worker") as worker, old_engine(url, "client") as client:
        worker("engine.start('stuck', stuck)", "in a step")
        client("engine.start('elsewhere', 'order', 1).target('far')")
        with closing(open_store(url, create=False, upgrade=True)) as store:
            before = contents(store)
            for code in ["start('new', 'order', 1)", "cancel('elsewhere')", "get('elsewhere')"]:
                assert refusal in client(f"engine.{code}", "raised")
            worker("trio.sleep(0)", FENCE)
            worker("engine.start('new', 'order', 1)", "raised")
            until(lambda: not store.workers())
            assert contents(store) == before
        async with durable.open_engine(url, app[1]["functions"]) as engine:
            assert await (await engine.get("stuck")).result() == "taken over"
    refused = old_command(released, "list", "--store", url)
    assert refused.returncode and "Upgrade trio-durable" in refused.stderr
