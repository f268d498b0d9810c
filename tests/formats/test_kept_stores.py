"""Stores that a release wrote must open, and resume, in every later release."""

import gzip
import shutil

import pytest
import trio

import trio_durable as durable
from tests.world import World

from .stored_app import DAY, HERE, INVOICE, Declined, functions


@pytest.fixture(params=sorted(path.name for path in HERE.glob("[0-9]*")))
def kept(request, tmp_path):
    if ".lmdb" in request.param:
        shutil.unpack_archive(HERE / request.param, tmp_path)
        return str(tmp_path)
    content = gzip.decompress((HERE / request.param).read_bytes())
    cluster = request.getfixturevalue("postgres_cluster")
    cluster.sql("DROP SCHEMA IF EXISTS kept CASCADE")
    cluster.sql(content.decode() + "; RESET ALL")
    return f"{cluster.url}?schema=kept"


async def test_executions_in_every_state_resume(kept, autojump_clock):
    await trio.sleep(60)
    with World(kept, autojump_clock) as world:
        async with world.engine() as client:
            assert {each.status async for each in client.executions()} == set(durable.Status)
            await client.send("everything", "mail", "a repeat", key="once")
            await client.resolve("waiter", "go", "second")

        options = {"dependencies": ["supplied"], "targets": ["default", "far"]}
        async with world.engine(functions, **options) as engine:

            async def result(id):
                return await (await engine.get(id)).result()

            for id in ("resolved", "delayed", "by name"):
                assert await result(id) == INVOICE
            assert await result("blocked") == await result("parent") == "supplied"
            assert await result("everything") == ["letter", "answer"]
            for id, error in [
                ("rejected", Declined),
                ("retrying", Declined),
                ("cancelling", durable.ExecutionCancelled),
                ("cancelled", durable.ExecutionCancelled),
            ]:
                with pytest.raises(error):
                    await result(id)

            first_key, second_key = [entry.value async for entry in engine.subscribe("running")]
            assert first_key == second_key
            assert await (await engine.get("waiter")).status() == "suspended"
            await engine.resolve("holder", "go", "first")
            assert [await result("holder"), await result("waiter")] == ["first", "second"]
            await trio.sleep(366 * DAY)
            assert await result("yearly@2031-01-01T00:00:00Z") == INVOICE
