"""Neighbours that are paused, in other containers, or careless with the store's files."""

import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import lmdb
import pytest

from trio_durable._errors import StoreError
from trio_durable._stores.interface import Unavailable
from trio_durable._stores.lmdb import LmdbStore
from trio_durable._stores.lmdb.locks import wait_until

from .test_lmdb_support import PATIENCE, add, child, execution, get, opened, put, unshare

BRIEF = 0.2
USE = """
try:
    store = LmdbStore(path)
    put(store, b"key", b"theirs")
    say("open"); wait()
except StoreError as error:
    say(error)
"""
STOP = "def stop(*_, **__): os.kill(os.getpid(), signal.SIGSTOP)\n"
STOP_IN_WRITE = "LmdbStore(path).write(lambda txn: (txn.put(b'theirs', b''), txn.flush(), stop()))"


@pytest.fixture
def path(tmp_path):
    with opened(tmp_path / "store") as store:
        put(store, b"key", b"value")
    return tmp_path / "store"


@contextmanager
def paused(path, code):
    with child(path, STOP + code) as process:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        yield process


def container():
    return unshare("--pid", "--fork", "--kill-child")


@pytest.mark.parametrize(
    "boxed", [(True, True), (True, False), (False, True)], ids=["both", "first", "second"]
)
def test_a_store_that_is_open_in_another_pid_namespace_is_refused(path, boxed):
    first, second = (container() if each else () for each in boxed)
    with child(path, USE, first) as user:
        assert user.hear() == "open"
        with child(path, USE, second) as other:
            refusal = other.hear()
        assert "another PID namespace" in refusal and "docker exec" in refusal
        user.tell()
        assert user.wait() == 0
    with child(path, USE, second) as successor:
        assert successor.hear() == "open"


def test_processes_of_one_container_share_a_store(path):
    code = """
        store = LmdbStore(path)
        with child(path, "put(LmdbStore(path), b'key', b'theirs')") as other:
            say(other.wait(), store.read(lambda view: view.get(b"key")))
    """
    with child(path, code, container()) as user:
        assert user.hear() == "0 b'theirs'"


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_a_paused_write_holds_up_only_writes_and_not_for_ever(path, tmp_path, ending):
    with paused(path, STOP_IN_WRITE) as other, opened(path, timeout=BRIEF) as store:
        for _ in range(2):
            with pytest.raises(Unavailable, match=rf"middle of a write.*{other.pid}.*paused"):
                put(store, b"refused", b"")
        assert get(store, b"key") == b"value"
        store.backup(tmp_path / "copy")
        other.send_signal(ending)
        other.wait()
        # The waits that were given up must not keep the lock, now that it is free.
        with child(path, USE) as third:
            assert third.hear() == "open"
        put(store, b"taken", b"")
        stored = {key for key, _ in store.read(lambda view: view.scan(b""))}
    assert stored == {b"key", b"taken", *[b"theirs"] * (ending == signal.SIGCONT)}


def test_closing_ends_the_wait_for_a_paused_write(path):
    before = set(threading.enumerate())
    store = LmdbStore(path, timeout=10 * PATIENCE)
    with paused(path, STOP_IN_WRITE), ThreadPoolExecutor() as pool:
        writing = pool.submit(put, store, b"refused", b"")
        assert wait_until(lambda: len(set(threading.enumerate()) - before) == 2, PATIENCE)
        store.close()
        with pytest.raises(StoreError, match="closed"):
            writing.result(PATIENCE)
    with opened(path) as store:
        put(store, b"taken", b"")
        assert get(store, b"refused") is None
    assert wait_until(lambda: set(threading.enumerate()) <= before, PATIENCE)


def test_closing_gives_up_on_a_write_of_its_own_that_does_not_end(path):
    begun, may_end = threading.Event(), threading.Event()
    with opened(path, timeout=BRIEF) as store, ThreadPoolExecutor() as pool:
        pool.submit(store.write, lambda txn: (begun.set(), may_end.wait(PATIENCE)))
        assert begun.wait(PATIENCE)
        with pytest.raises(Unavailable, match="hasn't ended"):
            store.close()
        may_end.set()
    with opened(path) as store:
        assert get(store, b"key") == b"value"


def test_a_process_paused_while_opening_holds_up_only_opening(path):
    store = LmdbStore(path)
    with paused(path, "os.pread = stop; LmdbStore(path)"):
        put(store, b"key", b"new")
        store.close()
        with pytest.raises(Unavailable, match=r"opening.*paused"):
            LmdbStore(path, timeout=BRIEF)
    with opened(path) as store:
        assert get(store, b"key") == b"new"


def test_a_paused_backup_holds_up_neither_writes_nor_another_backup_for_ever(path, tmp_path):
    code = "store = LmdbStore(path); os.rename = stop; store.backup(path + '2')"
    with paused(path, code), opened(path, timeout=BRIEF) as store:
        put(store, b"key", b"new")
        with pytest.raises(Unavailable, match="paused"):
            store.backup(tmp_path / "store2")


def test_others_can_open_a_store_whose_user_has_copied_its_directory(path, tmp_path):
    with opened(path) as store:
        store.listen(print)
        add(store, execution(1, owner=store.register()))
        shutil.copytree(path, tmp_path / "copy", ignore=shutil.ignore_patterns("listeners"))
        with child(path, "say(LmdbStore(path).write(lambda txn: txn.orphans()))") as other:
            assert other.hear() == "[]"


def test_a_user_that_has_read_the_lock_file_and_is_paused_is_named_as_the_cause(path):
    code = "store = LmdbStore(path); open(path + '/lock.mdb').close(); stop()"
    with paused(path, code), pytest.raises(StoreError, match="read or copied it"):
        LmdbStore(path, timeout=BRIEF)


def test_no_write_overlaps_the_moment_at_which_an_opener_may_reset_the_lock_file(path):
    code = "import lmdb; lmdb.Environment = stop; LmdbStore(path)"
    with opened(path, timeout=BRIEF) as store, paused(path, code), pytest.raises(Unavailable):
        put(store, b"key", b"new")


def test_a_reader_that_has_read_the_lock_file_keeps_its_snapshot(path):
    code = """
        def query(view):
            open(path + "/lock.mdb").close()
            say("reading"); wait()
            say(view.get(b"key"))
        LmdbStore(path).read(query)
    """
    with opened(path) as store, child(path, code) as reader:
        assert reader.hear() == "reading"
        for number in range(100):
            put(store, b"key", b"%d" % number)
        reader.tell()
        assert reader.hear() == "b'value'"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has locks that can't be dropped")
def test_lmdb_itself_never_takes_a_reader_that_has_read_the_lock_file_for_gone(path):
    code = "LmdbStore(path).read(lambda view: (open(path + '/lock.mdb').close(), stop()))"
    with paused(path, code) as reader, lmdb.open(str(path), max_readers=4096) as env:
        assert env.reader_check() == 0
        assert str(reader.pid) in env.readers()


def test_a_worker_outlives_the_loss_of_its_file_and_remakes_it(path):
    code = """
store = LmdbStore(path)
store.listen(lambda topics: None)
add(store, execution(1, owner=store.register()))
stop(); wait()
"""
    with paused(path, code) as worker, opened(path) as store:
        [name] = store.workers()
        shutil.rmtree(path / "presence")
        assert store.write(lambda txn: txn.orphans()) == []
        worker.send_signal(signal.SIGCONT)
        assert wait_until(lambda: store.workers() == {name}, PATIENCE)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can open another user's store")
def test_root_leaves_no_file_that_the_stores_owner_cannot_lock(path):
    shutil.rmtree(path / "presence")
    for each in [path, *path.iterdir()]:
        os.chown(each, 1234, 1234)
    with opened(path) as store:
        store.register()
        assert [each.stat().st_uid for each in path.rglob("*")] == [1234] * 6


def test_the_files_of_the_dead_are_removed(path):
    with child(path, "store = LmdbStore(path); store.register(); die()") as worker:
        worker.wait()
    assert len(os.listdir(path / "presence")) == 2
    with opened(path) as store:
        assert store.workers() == set()
    assert os.listdir(path / "presence") == []
