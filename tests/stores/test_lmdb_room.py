"""A store that has filled its map or its disk can be purged, time after time."""

import random

import pytest

import trio_durable as durable
from trio_durable._errors import StoreError

from .test_lmdb_support import child, get, opened, put, unshare


def fill_and_empty(store, seed):
    """Write until nothing fits, delete it all, and give the bytes that were stored."""
    chance, stored = random.Random(seed), 0

    def add_some(txn):
        for _ in range(count):
            txn.put(chance.randbytes(8), bytes(size))

    for count, size in [(5, 20_000), (100, 100), (1, 3000), (1, 100)]:
        with pytest.raises(StoreError, match="full"):
            while True:
                store.write(add_some)
                stored += count * size
    while store.write(lambda txn: txn.clear(b"", 200)):
        pass
    return stored


def test_a_full_map_can_be_emptied_again_and_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIO_DURABLE_MAP_SIZE", str(4 << 20))
    with opened(tmp_path, throwaway=True) as store:
        assert min(fill_and_empty(store, seed) for seed in range(5)) > 3 << 20


def test_room_that_the_last_commit_freed_can_be_used_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIO_DURABLE_MAP_SIZE", str(4 << 20))
    with opened(tmp_path, throwaway=True) as store:
        put(store, b"old", bytes(3 << 20))
        store.write(lambda txn: txn.delete(b"old"))
        put(store, b"new", bytes(2 << 20))
        assert get(store, b"new") == bytes(2 << 20)


def test_a_full_disk_can_be_emptied_again_and_again_after_reopening(tmp_path):
    code = """
        import contextlib, subprocess
        from tests.stores.test_lmdb_room import fill_and_empty
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", path], check=True)
        for seed in range(4):
            store = LmdbStore(path + "/store")
            store.listen(print)
            store.register()
            say(fill_and_empty(store, seed))
            store.close()
            # Another program takes whatever is left.
            with open(path + "/hog", "ab", buffering=0) as hog, contextlib.suppress(OSError):
                while hog.write(bytes(4096)):
                    pass
    """
    with child(tmp_path, code, unshare("--mount")) as process:
        stored = [int(process.hear()) for _ in range(4)]
    assert min(stored) > 3 << 20


@durable.function
async def make(size: int) -> str:
    return "x" * size


async def test_purging_a_full_store_makes_room(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIO_DURABLE_MAP_SIZE", str(1 << 20))
    async with durable.open_engine(tmp_path, [make]) as engine:
        finished = 0
        with pytest.raises(StoreError, match=r"full.*Purge"):
            for _ in range(1000):
                await engine.run(f"j{finished}", make, 20_000)
                finished += 1
        assert await engine.purge(older_than=0) >= finished > 20
        assert len(await engine.run("after", make, 20_000)) == 20_000
