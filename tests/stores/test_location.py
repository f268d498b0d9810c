"""An address of a database must never become a local directory that takes the writes."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

import trio_durable as durable
from trio_durable import StoreError
from trio_durable._stores.location import open_store

from .test_conformance import increment
from .test_postgres_opening import everything_said

URL = "postgresql://me:hunter2@127.0.0.1:1/shop"
ADDRESSES = [
    "host=127.0.0.1 port=1 dbname=shop user=me password=hunter2",
    " password = 'hunter2/x' dbname = shop",
    "'dbname=shop password=hunter2'",
    "host=/nowhere password=hunter2",
    "application_name=shop password=hunter2",
    "Host=127.0.0.1;Port=1;Username=me;Password=hunter2",
    "jdbc:postgresql://127.0.0.1:1/shop?password=hunter2",
    f'"{URL}"',
    f" '{URL}'\n",
    f'\\"{URL}\\"',
    f"\u201c{URL}\u201d",
    f"\ufeff{URL}",
    f"DATABASE_URL={URL}",
    f"psql {URL}",
    '"mysql://me:hunter2@127.0.0.1:1/shop"',
    "postgresql+psycopg://me:hunter2@127.0.0.1:1/shop",
]


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("address", ADDRESSES)
def test_an_address_is_refused_and_not_shown(tmp_path, kind, address):
    with pytest.raises(StoreError, match="postgresql://") as caught:
        open_store(kind(address), create=True)
    assert "hunter2" not in everything_said(caught.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "path", ["year=2030", "user=ann/state", "data/user=ann", "postgres", "my 'state'", "./host=a"]
)
def test_an_unusual_path_is_a_directory(path):
    open_store(path, create=True).close()
    assert Path(path, "data.mdb").exists()


def test_a_directory_that_looks_like_an_address_needs_its_dot_even_once_it_is_a_store():
    open_store(f"./{ADDRESSES[0]}", create=True).close()
    with pytest.raises(StoreError, match=r"put \./ before"):
        open_store(ADDRESSES[0], create=True)


async def test_a_deleted_store_takes_no_more_and_its_path_gets_a_new_one():
    async with durable.open_engine("state") as old:
        handle = await old.start("before", "checkout")
        shutil.rmtree("state")
        with pytest.raises(StoreError, match="deleted, moved or replaced"):
            await old.start("lost", "checkout")
        async with durable.open_engine("state") as new, durable.open_engine("./state") as same:
            await new.start("kept", "checkout")
            assert await same.get("kept")
            for call in (handle.status, lambda: old.start("lost", "checkout")):
                with pytest.raises(StoreError, match="deleted, moved or replaced"):
                    await call()
    async with durable.open_engine("state") as engine:
        assert [each.id async for each in engine.executions()] == ["kept"]


@pytest.mark.parametrize("moved", ["state", "state/data.mdb"])
def test_a_store_that_is_moved_away_takes_nothing_until_it_is_back(moved):
    with closing(open_store("state", create=True)) as store:
        Path(moved).rename("elsewhere")
        with pytest.raises(StoreError, match="Nothing was stored"):
            store.write(increment)
        Path("elsewhere").rename(moved)
        assert store.write(increment) == 1
