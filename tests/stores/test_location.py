"""An address of a database must never become a local directory that takes the writes."""

from contextlib import closing
from pathlib import Path

import pytest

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


def test_a_directory_that_is_a_store_already_goes_on_opening():
    for expected, path in enumerate([f"./{ADDRESSES[0]}", ADDRESSES[0]], 1):
        with closing(open_store(path, create=True)) as store:
            assert store.write(increment) == expected
