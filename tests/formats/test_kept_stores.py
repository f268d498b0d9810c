"""Stores that a release wrote must open, and resume, in every later release."""

import json
from contextlib import closing
from pathlib import Path

import lmdb
import msgspec
import numpy as np
import pytest
import trio
from click.testing import CliRunner

import trio_durable as durable
from tests.stores.test_encryption import KEY, with_keys
from tests.world import START, World
from trio_durable._cli import main
from trio_durable._records import indexes, keys
from trio_durable._records.execution import FORMAT
from trio_durable._stores.bulk import rekey
from trio_durable._stores.cipher import KEYS_VARIABLE
from trio_durable._stores.lmdb import layout
from trio_durable._stores.location import open_raw_store, open_store

from . import stored_app_2, stored_app_3
from .conftest import KEPT_KEY
from .stored_app import DAY, INVOICE, Declined, functions


def upgrade(location, *keys):
    open_store(location, create=False, keys=keys, upgrade=True).close()


def command(*arguments, key=""):
    return CliRunner().invoke(main, arguments, env={KEYS_VARIABLE: key})


@pytest.mark.parametrize("kept", ["1.lmdb.zip", "2.lmdb.zip", "2.sql.gz"], indirect=True)
def test_only_the_command_or_a_worker_upgrades(kept, request):
    def stored():
        if "://" in kept:
            return request.getfixturevalue("postgres_cluster").dump(kept)
        return {each: each.read_bytes() for each in Path(kept).iterdir()}

    before = stored()
    for arguments in (["list"], ["start", "new", "f"], ["rekey"]):
        refused = command(*arguments, "--store", kept, key=KEY)
        assert refused.exit_code == 1 and "`trio-durable upgrade`" in refused.output
    with pytest.raises(durable.StoreError, match="trio-durable upgrade"), durable.connect(kept):
        pass
    assert stored() == before
    for _ in range(2):
        assert json.loads(command("upgrade", "--store", kept, "--json").stdout) == {
            "format": FORMAT
        }
    assert "rejected" in command("list", "--store", kept).output


@pytest.mark.parametrize("kept", ["encrypted-2.lmdb.zip"], indirect=True)
def test_an_encrypted_store_is_upgraded_only_with_its_key_and_then_hides_its_digests(kept):
    names = [indexes.tag_list("edition", "2"), keys.digest("notes"), keys.digest("items")]
    before = {name: Path(kept, name).read_bytes() for name in ("format", "data.mdb")}
    assert all(name in before["data.mdb"] for name in names)
    for key in ("", KEY):
        assert "is encrypted" in command("upgrade", "--store", kept, key=key).output
    assert before == {name: Path(kept, name).read_bytes() for name in before}

    assert command("upgrade", "--store", kept, key=KEPT_KEY).exit_code == 0
    assert command("backup", f"{kept} copy", "--store", kept).exit_code == 0
    assert not any(name in Path(f"{kept} copy/data.mdb").read_bytes() for name in names)
    with closing(open_raw_store(kept, create=False)) as raw:
        records = raw.read(lambda reader: reader.executions(limit=999))
    assert any(each.sealed for each in records)
    assert not any(each.tags or each.error or each.blocked_reason for each in records)


@pytest.mark.parametrize("kept", ["encrypted-2.lmdb.zip"], indirect=True)
def test_an_upgrade_keeps_encrypted_tags_that_are_damaged(kept):
    with lmdb.open(kept, map_size=2**26) as env, env.begin(write=True) as txn:
        record = msgspec.msgpack.decode(layout.unseal(b"ecart", txn.get(b"ecart")))
        [tags] = [each for each in record if isinstance(each, dict)]
        [(name, text)] = tags.items()
        tags[name] = damaged = text[:40] + text[40:][::-1].replace("=", "A")
        txn.put(b"ecart", layout.seal(b"ecart", msgspec.msgpack.encode(record)))
    with closing(open_store(kept, create=False, keys=[KEPT_KEY], upgrade=True)) as store:
        cart, other = store.read(lambda r: (r.execution("cart"), r.execution("conversation")))
    assert (cart.tags, cart.sealed) == ({}, damaged.encode())
    assert (other.tags, other.sealed) == ({"edition": "2"}, b"")


@pytest.mark.parametrize("encryption", ["plain", "from now on", "rekeyed"])
async def test_executions_in_every_state_resume(kept, autojump_clock, encryption):
    upgrade(kept)
    await trio.sleep(60)
    with World(kept, autojump_clock) as world:
        if encryption != "plain":
            store = with_keys(world, KEY)
            if encryption == "rekeyed":
                assert rekey(store)
        async with world.engine() as client:
            assert {each.status async for each in client.executions()} >= {*durable.Status} - {
                "paused"
            }
            await client.send("everything", "mail", "letter", key="once")
            unread = (await (await client.get("everything")).describe()).unread
            assert list(unread.values()) == [["letter"]]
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

            first, second = [entry async for entry in engine.subscribe("running")]
            assert first.value == second.value and first.run == 1
            assert await (await engine.get("waiter")).status() == "suspended"
            await engine.resolve("holder", "go", "first")
            assert [await result("holder"), await result("waiter")] == ["first", "second"]
            await trio.sleep(366 * DAY)
            assert await result("yearly@2031-01-01T00:00:00Z") == INVOICE


def of_formats(*numbers):
    names = ("{}.lmdb.zip", "{}.sql.gz", "encrypted-{}.lmdb.zip")
    stores = [name.format(number) for number in numbers for name in names]
    return pytest.mark.parametrize("kept", stores, indirect=True)


@of_formats(2, 3)
async def test_what_format_2_added_is_whole_and_resumes(kept, autojump_clock, request):
    upgrade(kept, KEPT_KEY)
    await trio.sleep(60)
    with World(kept, autojump_clock) as world:
        if request.node.callspec.params["kept"].startswith("encrypted"):
            with_keys(world, KEPT_KEY)
        async with world.engine() as client:
            tagged = [each.id async for each in client.executions(tags={"edition": "2"})]
            assert {"conversation", "cart", "reused", "small 1"} <= set(tagged)
            cart = await client.get("cart")
            assert await cart.state() == {"items": ["tea"]}
            assert (await cart.describe()).unread == {"notes": ["unread"]}
            with pytest.raises(durable.Conflict):
                await client.send("cart", "coupons", "late")
            assert [s.paused async for s in client.schedules() if s.name == "paused"] == [True]
            assert len((await (await client.get("purchase")).describe()).earlier_errors) == 1

        options = {"dependencies": [True], "targets": ["default", "second"]}
        async with world.engine(stored_app_2.functions, **options) as engine:

            async def result(id):
                return await (await engine.get(id)).result()

            await engine.resolve("conversation", "go", True)
            total, vector = await result("conversation")
            assert total == 210
            np.testing.assert_array_equal(vector, stored_app_2.VECTOR, strict=True)

            assert await engine.ask("cart", "add", "tea").key("first") == 1
            assert await engine.ask("cart", "add", "jam").key("second") == 2
            await engine.resolve("cart", "paid", None)
            assert await result("cart") == ["tea", "jam"]

            assert await result("export") == 41
            assert await (await engine.retry("purchase")).result() == "paid"
            assert await result("reused") == "two"
            assert await engine.run("early", stored_app_2.reader) == "held"
            assert await result("paused@2029-02-01T00:00:00Z") == 1

            tenants = ["big 1", "big 2", "big 3", "small 1"]
            for id in tenants:
                await engine.resolve(id, "go", None)
            ended = {id: await result(id) for id in tenants}
            assert ended["small 1"] < ended["big 3"]


@of_formats(3)
async def test_what_format_3_added_is_whole_and_resumes(kept, autojump_clock, request):
    upgrade(kept, KEPT_KEY)
    await trio.sleep(600)
    with World(kept, autojump_clock) as world:
        if request.node.callspec.params["kept"].startswith("encrypted"):
            with_keys(world, KEPT_KEY)
        async with world.engine() as client:
            [unfit] = (await (await client.get("account")).describe()).set_aside
            assert (unfit.name, unfit.value) == ("seats", "many")
            paused = [each async for each in client.executions(status="paused")]
            assert [each.priority for each in paused] == [9, 9]
            [child] = [each.id for each in paused if each.id != "household"]
            [failures] = await client.failures(function="batch")
            assert failures.count == 2 and failures.error.endswith("Declined")
            [replaced] = [each.id async for each in client.executions(prefix="batch~")]
            assert [s.dropped async for s in client.schedules() if s.name == "overlapping"] == [2]
            assert sum(each.started for each in await client.activity(since=START)) > 8

        options = {"dependencies": [True], **stored_app_3.options}
        async with world.engine(stored_app_3.functions, **options) as engine:

            async def result(id):
                return await (await engine.get(id)).result()

            await engine.resolve("account", "seats", 4)
            assert await result("account") == ["hunter2", "north", "USD", "4 seats of acme", "3"]
            await engine.resolve(child, "seats", 1)
            await engine.resume("household")
            await engine.pause("household", key="freeze")
            assert await result("household") == ["child", "north", "USD", "1 seats of acme", "3"]
            assert await result("ticket") == "first of acme"
            assert await result("tasks") == ["late of acme", "early of acme"]
            assert await (await engine.retry(replaced)).result() == "one"
