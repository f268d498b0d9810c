"""Upgrading an LMDB store of format 1, beside the release that made it and under kills."""

import shutil
import signal
import subprocess
import sys
import tracemalloc

import lmdb
import pytest

from tests.formats.conftest import released  # noqa: F401
from trio_durable._errors import StoreError
from trio_durable._records.execution import FORMAT
from trio_durable._stores import upgrades
from trio_durable._stores.cipher import Cipher
from trio_durable._stores.lmdb import LmdbStore, back_up

from .test_lmdb_support import Child, child, opened, snapshot, unshare, used_bytes

FILL = """
import sys, trio, trio_durable as durable
async def main():
    async with durable.open_engine(sys.argv[1]) as engine, trio.open_nursery() as nursery:
        async def start(number):
            await engine.start(f"x{number}", "f", n=number)
        for number in range(1200):
            nursery.start_soon(start, number)
trio.run(main)
"""
USE = """
import sys, trio_durable as durable
try:
    with durable.connect(sys.argv[1]) as client:
        print("open", flush=True)
        sys.stdin.readline()
        client.start("late", "f")
except durable.StoreError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def run_released(released):  # noqa: F811
    """Runs code on a store, with the release of format 1."""

    def run(code, path, prefix=()):
        command = [*prefix, sys.executable, "-c", code, path]
        return Child(
            command, cwd=released, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    return run


@pytest.fixture(scope="module")
def original(run_released, tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    with run_released(FILL, path) as filler:
        assert filler.wait() == 0
    assert (path / "format").read_text() == "trio-durable 1\n"
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "store")


@pytest.fixture(scope="module")
def upgraded(original, tmp_path_factory):
    path = shutil.copytree(original, tmp_path_factory.mktemp("upgraded") / "store")
    upgrade(path).close()
    assert contents(path) != contents(original)
    return contents(path)


def upgrade(path, **options):
    return LmdbStore(path, upgrade=Cipher(), **options)


def contents(path):
    with lmdb.open(str(path), readonly=True, lock=False) as env, env.begin() as txn:
        return dict(iter(txn.cursor()))


def answer(run_released, path):
    with run_released(USE, path) as user:
        return user.hear()


def test_an_upgrade_is_logged_happens_once_and_shuts_the_older_release_out(
    run_released, path, caplog
):
    for _ in range(2):
        with opened(path, upgrade=Cipher()) as store:
            assert sum(store.read(lambda view: view.counts()).values()) == 1200
    assert caplog.text.count(f"from format 1 to {FORMAT}") == 1
    assert "Upgrade trio-durable" in answer(run_released, path)


@pytest.mark.parametrize("contained", [False, True])
def test_a_store_that_the_older_release_has_open_is_refused_untouched(
    run_released, path, contained
):
    with run_released(USE, path, unshare("--pid", "--fork") if contained else ()) as user:
        assert user.hear() == "open"
        before = snapshot(path)
        with pytest.raises(StoreError, match=r"older release.*Stop all"):
            upgrade(path, timeout=0.2)
        # The older release itself writes to the lock file whenever it reads.
        its_own = {path / "lock.mdb": None}
        assert snapshot(path) | its_own == before | its_own
        user.tell()
        assert user.wait() == 0


@pytest.mark.slow
def test_an_upgrade_waits_for_the_older_release_and_keeps_its_last_write(run_released, path):
    code = """
        import logging
        logging.basicConfig(stream=sys.stdout)
        say(LmdbStore(path, upgrade=Cipher()).read(lambda view: view.execution("late").status))
    """
    with run_released(USE, path) as user:
        assert user.hear() == "open"
        with child(path, code) as upgrader:
            assert "Waiting up to 30 s" in upgrader.hear()
            user.tell()
            assert upgrader.stdout.read().split()[-1] == "queued"


@pytest.mark.parametrize(
    ("victim", "calls", "is_marked", "is_done"),
    [
        ("files.write_marker", 0, False, False),
        ("files.write_marker", 1, True, False),
        ("transaction.LmdbTransaction.spill", 2, True, False),
        ("directory.Directory._commit", 0, True, False),
        ("directory.Directory._commit", 1, True, True),
    ],
)
def test_an_upgrade_that_is_killed_is_whole_or_absent(
    run_released, original, upgraded, path, victim, calls, is_marked, is_done
):
    code = f"""
        from trio_durable._stores.lmdb import directory, files, transaction
        real, made = {victim}, []
        def call_and_die(*arguments):
            if {calls}:
                made.append(real(*arguments))
            if len(made) == {calls}:
                die()
        {victim} = call_and_die
        LmdbStore(path, upgrade=Cipher())
    """
    with child(path, code) as upgrader:
        assert upgrader.wait() == -signal.SIGKILL
    assert contents(path) == (upgraded if is_done else contents(original))
    if is_marked:
        assert "Upgrade trio-durable" in answer(run_released, path)
    if not is_done:
        with pytest.raises(StoreError, match="trio-durable upgrade"):
            LmdbStore(path)
    upgrade(path).close()
    assert contents(path) == upgraded


def test_a_backup_of_an_older_format_is_one_that_its_release_opens(
    run_released, original, path, tmp_path
):
    with run_released(USE, path) as user:
        assert user.hear() == "open"
        with pytest.raises(StoreError, match="Back it up with that release"):
            back_up(path, tmp_path / "copy")
    back_up(original, tmp_path / "copy")
    assert contents(tmp_path / "copy") == contents(original)
    assert answer(run_released, tmp_path / "copy") == "open"


def test_an_upgrade_that_fails_leaves_the_store_to_the_older_release(
    run_released, original, path, monkeypatch
):
    def overfill(txn):
        txn.put(b"big", bytes(8 << 20))
        yield

    monkeypatch.setenv("TRIO_DURABLE_MAP_SIZE", str(4 << 20))
    monkeypatch.setattr(upgrades, "UPGRADES", [upgrades.Upgrade(FORMAT, "", overfill)])
    with pytest.raises(StoreError, match="map is full"):
        upgrade(path)
    assert contents(path) == contents(original)
    assert answer(run_released, path) == "open"


def test_a_store_that_had_filled_its_map_can_be_upgraded(path, upgraded, monkeypatch):
    monkeypatch.setenv("TRIO_DURABLE_MAP_SIZE", str(used_bytes(path)))
    upgrade(path).close()
    assert contents(path) == upgraded


def test_an_upgrade_keeps_only_a_page_of_executions_in_memory(path, monkeypatch):
    held = []

    def touch_all(txn):
        after = None
        while page := txn.executions(limit=100, after=after):
            after = page[-1].id, page[-1].serial
            for each in page:
                txn.execution(each.id).epoch = 1
                txn.save(txn.execution(each.id))
            yield
            held.append(tracemalloc.get_traced_memory()[0])

    monkeypatch.setattr(upgrades, "UPGRADES", [upgrades.Upgrade(FORMAT, "", touch_all)])
    tracemalloc.start()
    try:
        upgrade(path).close()
    finally:
        tracemalloc.stop()
    # Keeping the last 1,000 executions would take a megabyte.
    assert len(held) == 12 and held[-1] - held[1] < 100_000
