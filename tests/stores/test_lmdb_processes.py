"""Several processes on one store: deaths, forks and announcements."""

import os
import queue
import shutil
import signal
from contextlib import ExitStack

import pytest

from trio_durable._stores.interface import ORPHANS

from .test_lmdb_support import PATIENCE, add, child, execution, get, opened, put, used_bytes

WORKER = """
store = LmdbStore(path)
store.listen(lambda topics: None)
add(store, execution(1, owner=store.register()))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(path):
    with opened(path) as store:
        yield store


def listen(store):
    heard = queue.SimpleQueue()
    store.listen(heard.put)
    return lambda: heard.get(timeout=PATIENCE)


def orphans(store):
    return [each.id for each in store.write(lambda txn: txn.orphans())]


def announce(store, topics):
    store.write(lambda txn: (txn.put(b"news", b""), txn.topics.update(topics)))


@pytest.mark.slow
def test_processes_that_create_open_and_close_at_once_share_one_store(path):
    code = """
        say("ready"); wait()
        for _ in range(10):
            store = LmdbStore(path)
            store.write(lambda txn: txn.put(b"tally", (txn.get(b"tally") or b"") + b"|"))
            store.close()
    """
    with ExitStack() as stack:
        processes = [stack.enter_context(child(path, code)) for _ in range(6)]
        assert [process.hear() for process in processes] == ["ready"] * 6
        for process in processes:
            process.tell()
        assert [process.wait() for process in processes] == [0] * 6
    with opened(path) as store:
        assert get(store, b"tally") == b"|" * 60


def test_a_worker_lives_as_long_as_its_process(path, store):
    with child(path, WORKER + "say('up'); wait()") as worker:
        assert worker.hear() == "up"
        assert (bool(store.workers()), orphans(store)) == (True, [])
        worker.end()
        assert (bool(store.workers()), orphans(store)) == (False, ["x1"])


@pytest.mark.parametrize("throwaway", [False, True])
def test_a_worker_of_this_process_lives_until_it_retires(path, throwaway):
    with opened(path, throwaway=throwaway) as store:
        worker = store.register()
        add(store, execution(1, owner=worker))
        assert (bool(store.workers()), orphans(store)) == (True, [])
        store.unregister(worker)
        assert (bool(store.workers()), orphans(store)) == (False, ["x1"])


def test_a_worker_outlives_the_loss_of_every_file_but_the_data(path, store):
    with child(path, WORKER + "open(path + '/data.mdb').close(); say('up'); wait()") as worker:
        assert worker.hear() == "up"
        (path / "listeners").rename(path.parent / "elsewhere")
        (path / "lock.mdb").unlink()
        (path / "format").unlink()
        assert orphans(store) == []


@pytest.mark.parametrize(
    "spawn",
    [
        "if not os.fork(): say('up'); wait(); os._exit(0)",
        "import subprocess; subprocess.Popen('echo up; read line', shell=True, close_fds=False)",
    ],
    ids=["fork", "exec"],
)
def test_children_do_not_keep_a_dead_worker_alive(path, store, spawn):
    with child(path, f"{WORKER}{spawn}\nsignal.pause()") as worker:
        assert worker.hear() == "up"
        assert orphans(store) == []
        worker.end()
        assert orphans(store) == ["x1"]


def test_a_death_is_reported_until_it_is_dealt_with(path, store):
    with child(path, WORKER + "say('up'); wait()") as worker:
        assert worker.hear() == "up"
        hear = listen(store)
    assert [hear(), hear(), hear()] == [{ORPHANS}] * 3
    assert len(os.listdir(path / "listeners")) == 1


def test_opening_removes_the_files_of_dead_processes(path):
    with child(path, WORKER + "die()") as worker:
        worker.wait()
    assert len(os.listdir(path / "listeners")) == 1
    with opened(path):
        assert os.listdir(path / "listeners") == []


def test_a_process_killed_while_writing_blocks_nobody_and_stores_nothing(path, store):
    code = """
        LmdbStore(path).write(lambda txn: (txn.put(b"a", b"1"), txn.scan(b""), say("in"), wait()))
    """
    with child(path, code) as writer:
        assert writer.hear() == "in"
    put(store, b"b", b"2")
    assert store.read(lambda view: view.scan(b"")) == [(b"b", b"2")]


def test_killed_readers_neither_stop_reads_nor_swell_the_file(path, store):
    code = """
        def read_forever(depth):
            store.read(lambda view: read_forever(depth - 1) if depth else (say("in"), wait()))
        store = LmdbStore(path)
        read_forever(200)
    """
    with child(path, code) as reader:
        assert reader.hear() == "in"
        assert get(store, b"key") is None
    sizes = []
    for _ in range(3):
        for number in range(100):
            put(store, b"key", b"%d" % number)
        sizes.append((path / "data.mdb").stat().st_size)
    assert sizes[1] == sizes[2]
    assert get(store, b"key") == b"99"


@pytest.mark.slow
def test_two_hundred_clients_killed_while_reading_leave_the_file_small(path, store):
    code = """
        for _ in range(200):
            if not os.fork():
                LmdbStore(path).read(die)
            say(os.waitstatus_to_exitcode(os.wait()[1])); wait()
    """
    with child(path, code) as clients:
        for number in range(200):
            assert int(clients.hear()) == -signal.SIGKILL
            put(store, b"key", b"%d" % number)
            clients.tell()
    assert get(store, b"key") == b"199"
    store.close()
    assert used_bytes(path) < 32 * os.sysconf("SC_PAGE_SIZE")


def test_reads_work_when_a_dead_process_has_every_reader_slot(path, store):
    code = """
        def read_forever(view=None):
            try:
                store.read(read_forever)
            except StoreError as error:
                say(error); wait()
        sys.setrecursionlimit(10**5)
        store = LmdbStore(path)
        read_forever()
    """
    with child(path, code) as reader:
        assert "too many reads" in reader.hear()
    assert get(store, b"key") is None


def test_a_forked_child_is_refused_and_leaves_its_parent_unharmed(path):
    code = """
if not os.fork():
    for use in (store.read, store.write, store.listen, lambda _: LmdbStore(path)):
        try:
            use(print)
        except StoreError as error:
            say(error)
    store.close()
    sys.exit()
os.wait()
put(store, b"key", b"value")
say("done"); wait()
"""
    with child(path, WORKER + code) as parent:
        for _ in range(4):
            assert "'spawn'" in parent.hear()
        assert parent.hear() == "done"
        with opened(path) as store:
            assert (orphans(store), get(store, b"key")) == ([], b"value")


def test_a_change_made_elsewhere_is_seen_by_the_next_write(path, store):
    add(store, execution(1, owner="w"))
    store.write(lambda txn: txn.delete(b"absent"))
    code = "add(LmdbStore(path), execution(1, owner='w', position=7))"
    with child(path, code) as other:
        assert other.wait() == 0
    assert store.write(lambda txn: txn.execution("x1").position) == 7


def test_topics_reach_every_other_listener_however_long_the_path(tmp_path):
    path = tmp_path / ("long" * 50) / ("path" * 50)
    code = "LmdbStore(path).listen(lambda topics: say(sorted(topics))); say('up'); wait()"
    with opened(path) as store, child(path, code) as first:
        assert first.hear() == "up"
        announce(store, {0})
        assert first.hear() == "[0]"
        with child(path, code) as second:
            assert second.hear() == "up"
            announce(store, {2, 2**32 - 1})
            assert first.hear() == second.hear() == str([2, 2**32 - 1])


def test_a_process_does_not_hear_itself(path, store):
    hear = listen(store)
    announce(store, {2})
    with child(path, "LmdbStore(path).write(lambda txn: txn.topics.add(3))"):
        assert hear() == {3}


def test_a_stopped_listener_does_not_hold_up_a_writer(path, store):
    code = """
        LmdbStore(path).listen(lambda topics: say(min(topics), max(topics)))
        os.kill(os.getpid(), signal.SIGSTOP); wait()
    """
    with child(path, code) as listener:
        os.waitpid(listener.pid, os.WUNTRACED)
        announce(store, range(2, 100_000))
        listener.send_signal(signal.SIGCONT)
        least, greatest = map(int, listener.hear().split())
    assert 2 <= least < greatest < 100_000


def test_a_listener_remakes_its_lost_fifo(path, store):
    hear = listen(store)
    (path / "listeners").rename(path.parent / "elsewhere")
    shutil.rmtree(path.parent / "elsewhere")
    code = """
        import time
        store = LmdbStore(path)
        while True:
            store.write(lambda txn: txn.topics.add(6))
            time.sleep(0.01)
    """
    with child(path, code):
        assert hear() == {6}


@pytest.mark.slow
def test_a_storm_of_kills_and_pauses_loses_no_acknowledged_write(path, store):
    code = """
        import random, time
        def count(txn):
            tally = int(txn.get(b"tally") or 0) + 1
            txn.put(b"tally", b"%d" % tally)
            txn.put(tally.to_bytes(4), bytes(tally % 3 * 3000))
            return tally
        chance = random.Random(0)
        for _ in range(60):
            ready, begun = os.pipe()
            if not (pid := os.fork()):
                store = LmdbStore(path)
                os.write(begun, b"!")
                while True:
                    os.write(1, b"%d\\n" % store.write(count))
            os.close(begun), os.read(ready, 1), os.close(ready)
            for blow in (signal.SIGSTOP, signal.SIGCONT, signal.SIGKILL):
                time.sleep(chance.random() / 200)
                os.kill(pid, blow)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
    """
    with child(path, code) as first, child(path, code) as second:
        tallies = [int(line) for process in (first, second) for line in process.stdout]
        assert (first.wait(), second.wait()) == (0, 0)
    put(store, b"after", b"")
    last = int(get(store, b"tally"))
    assert len(set(tallies)) == len(tallies) and max(tallies) <= last
    stored = store.read(lambda view: view.scan(b"\0"))
    assert [len(value) for _, value in stored] == [n % 3 * 3000 for n in range(1, last + 1)]
