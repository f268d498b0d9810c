"""Lost connections, lost answers, restarts, and workers that stall."""

import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from tests.programs import until
from trio_durable._errors import StoreError
from trio_durable._records.execution import Status
from trio_durable._stores.interface import ORPHANS, WORK, CommitInDoubt

from .test_conformance import WAIT, Ear, add, ids, increment, sample
from .test_postgres_opening import schema_of

LEASE = 0.5
TIMEOUT = "trio_durable._stores.postgres.connector.TIMEOUT_SECONDS"


def total(store):
    return int(store.read(lambda reader: reader.get(b"n")) or 0)


def orphans(store):
    return ids(store.write(lambda txn: txn.orphans()))


def employ(store):
    add(store, sample("job", status=Status.RUNNING, owner=store.register()))


def test_a_commit_whose_answer_is_lost_gives_that_attempts_result(proxied, postgres_proxy):
    attempts = []
    for expected in (1, 2):
        postgres_proxy.cut_after_commit()
        assert proxied.write(lambda txn: attempts.append(txn) or increment(txn)) == expected
    assert (total(proxied), len(attempts), postgres_proxy.cuts) == (2, 2, 2)


def test_a_commit_that_never_arrived_is_made_again(proxied, postgres_proxy):
    for expected in (1, 2):
        postgres_proxy.cut_before_commit()
        assert proxied.write(increment) == expected
    assert (total(proxied), postgres_proxy.cuts) == (2, 2)


def test_a_commit_that_arrives_after_it_was_given_up_is_void(proxied, postgres_proxy):
    attempts = []

    def change(txn):
        attempts.append(txn)
        txn.put(b"attempt %d" % len(attempts), b"")

    postgres_proxy.delay_commit()
    proxied.write(change)
    postgres_proxy.release.set()
    assert postgres_proxy.released.wait(WAIT)
    assert proxied.read(lambda reader: reader.scan(b"attempt ")) == [(b"2", b"")]


def test_a_commit_is_in_doubt_only_if_the_server_stays_away(proxied, postgres_proxy, monkeypatch):
    proxied.write(lambda txn: None)
    postgres_proxy.cut_after_commit(then_refuse=True)
    with monkeypatch.context() as patch, pytest.raises(CommitInDoubt):
        patch.setattr(TIMEOUT, 1)
        proxied.write(increment)
    postgres_proxy.resume()
    assert proxied.write(increment) == 2


def test_an_outage_before_the_commit_leaves_no_doubt(proxied, postgres_proxy, monkeypatch):
    proxied.write(increment)
    monkeypatch.setattr(TIMEOUT, 0.1)
    postgres_proxy.disconnect(refuse=True)
    for use in (total, lambda store: store.write(lambda txn: txn.put(b"n", b"9"))):
        with pytest.raises(StoreError, match="Gave up") as caught:
            use(proxied)
        assert not isinstance(caught.value, CommitInDoubt)


@pytest.mark.parametrize("method", ["read", "write"])
def test_swallowing_a_lost_connection_does_not_hide_it(proxied, postgres_proxy, method):
    proxied.write(increment)
    attempts = []

    def use(view):
        attempts.append(view)
        if len(attempts) == 1:
            postgres_proxy.disconnect()
        with suppress(Exception):
            return view.get(b"n")

    assert getattr(proxied, method)(use) == b"1"


def test_closing_ends_the_wait_for_a_server(proxied, postgres_proxy):
    cut = threading.Event()

    def change(txn):
        postgres_proxy.disconnect(refuse=True)
        cut.set()
        increment(txn)

    with ThreadPoolExecutor() as pool:
        write = pool.submit(proxied.write, change)
        assert cut.wait(WAIT)
        proxied.close()
        with pytest.raises(StoreError, match="closed"):
            write.result(WAIT)


def test_closing_ends_the_wait_for_a_lock(direct, proxied):
    def change(txn):
        assert txn.try_lock(b"name")
        write = pool.submit(proxied.write, lambda other: other.lock(b"name"))
        until(lambda: proxied._cache.stuck)
        proxied.close()
        return write.exception(WAIT)

    with ThreadPoolExecutor() as pool:
        assert "closed" in str(direct.write(change))


def test_a_listener_is_told_of_its_gap_and_hears_again(direct, proxied, postgres_proxy):
    ear = Ear(proxied)
    postgres_proxy.disconnect()
    ear.until(WORK, ORPHANS)
    direct.write(lambda txn: txn.topics.add(42))
    assert ear.until(42) == {WORK, ORPHANS, 42}


def test_reconnecting_outlasts_a_lack_of_threads(proxied, postgres_proxy, monkeypatch):
    ear, start, refusals = Ear(proxied), threading.Thread.start, iter(range(3))

    def start_unless_full(thread):
        if thread.name == "trio_durable connect" and next(refusals, None) is not None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_full)
    postgres_proxy.disconnect()
    assert ear.until(WORK, ORPHANS) == {WORK, ORPHANS}


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.slow
def test_a_restart_under_load_loses_and_doubles_nothing(
    postgres_cluster, postgres_url, opened, crash, monkeypatch
):
    # A restart syncs every test's tables, which on a busy disk can outlast the usual wait.
    monkeypatch.setattr(TIMEOUT, 120)
    stores = [opened(postgres_url) for _ in range(3)]
    busy, restarted = threading.Barrier(4), threading.Event()

    def work(store):
        def count():
            return store.write(lambda txn: txn.lock(b"n") or increment(txn))

        results = [count()]
        busy.wait(WAIT)
        while not restarted.is_set():
            results.append(count())
        return [*results, count()]

    with ThreadPoolExecutor() as pool:
        shares = pool.map(work, stores)
        try:
            busy.wait(WAIT)
            postgres_cluster.restart(crash=crash)
        finally:
            restarted.set()
        results = sorted(result for share in shares for result in share)
    assert results == list(range(1, total(stores[0]) + 1))


@pytest.mark.slow
def test_a_standby_is_not_taken_for_the_store(postgres_cluster, direct, monkeypatch):
    direct.write(increment)
    with postgres_cluster.as_standby(), monkeypatch.context() as patch:
        patch.setattr(TIMEOUT, 1)
        with pytest.raises(StoreError, match="standby"):
            total(direct)
    assert direct.write(increment) == 2


def test_a_commit_that_was_left_in_doubt_cannot_land_after_the_next(
    proxied, postgres_proxy, monkeypatch
):
    proxied.write(increment)
    postgres_proxy.delay_commit(then_refuse=True)
    with monkeypatch.context() as patch, pytest.raises(CommitInDoubt):
        patch.setattr(TIMEOUT, 0.5)
        proxied.write(lambda txn: txn.put(b"late", b""))
    postgres_proxy.resume()
    assert proxied.write(increment) == 2
    postgres_proxy.release.set()
    assert postgres_proxy.released.wait(WAIT)
    assert proxied.read(lambda reader: reader.get(b"late")) is None


def test_the_counts_outlast_lost_answers_and_silent_writers(
    proxied, postgres_proxy, postgres_url, postgres_cluster, opened
):
    writers = f"{schema_of(postgres_url)}.writers"
    for n, cut in enumerate([postgres_proxy.cut_after_commit, postgres_proxy.cut_before_commit]):
        cut()
        add(proxied, sample(str(n), n))
    postgres_cluster.sql(f"UPDATE {writers} SET written_at = written_at - interval '2 days'")
    add(opened(postgres_url), sample("new", 3))
    assert postgres_cluster.sql(f"SELECT count(*) FROM {writers}") == [(1,)]
    add(proxied, sample("back", 4))
    assert proxied.read(lambda reader: reader.counts())[Status.QUEUED] == 4


def test_the_clock_is_the_databases(postgres_cluster, postgres_url, opened, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 0.0)
    store = opened(postgres_url)
    now = store.now()
    [(later,)] = postgres_cluster.sql("SELECT date_part('epoch', clock_timestamp())")
    assert later - WAIT < now <= later


def test_a_write_has_the_right_time_though_the_hosts_clock_stood_still(
    proxied, postgres_proxy, monkeypatch
):
    from trio_durable._stores.postgres import connector

    before = proxied.write(lambda txn: txn.now)
    # No heartbeat can put it right first.
    monkeypatch.setattr(proxied._heartbeat, "_reconnect", proxied._connector.closing.wait)
    postgres_proxy.disconnect()
    until(lambda: not proxied._writer.connection.is_usable())
    monkeypatch.setattr(connector, "host_clock", lambda clock=connector.host_clock: clock() - 3600)
    assert proxied.write(lambda txn: txn.now) > before - WAIT


def test_a_batch_longer_than_the_lease_keeps_its_locks_and_its_lease(postgres_url, direct, opened):
    slow = opened(f"{postgres_url}&lease={LEASE}")
    employ(slow)
    seen = []

    def change(txn):
        assert txn.try_lock(b"name")
        time.sleep(LEASE * 2)
        seen.append((orphans(direct), direct.write(lambda other: other.try_lock(b"name"))))
        increment(txn)

    slow.write(change)
    assert seen == [([], False)]


def test_a_lease_runs_out_within_its_length(postgres_cluster, postgres_url, direct, opened):
    ear = Ear(direct)
    doomed = opened(f"{postgres_url}&lease={LEASE}")
    employ(doomed)
    doomed.close()
    [(term,)] = postgres_cluster.sql(f"SELECT term FROM {schema_of(postgres_url)}.workers")
    ear.until(ORPHANS)
    assert term < LEASE
    assert orphans(direct) == ["job"]


def age_leases(cluster, url):
    cluster.sql(f"UPDATE {schema_of(url)}.workers SET renewed_at = renewed_at - 1000")


def test_a_restart_gives_every_worker_a_new_lease(postgres_cluster, postgres_url, direct, opened):
    employ(direct)
    direct.close()
    age_leases(postgres_cluster, postgres_url)
    postgres_cluster.restart()
    assert orphans(opened(postgres_url)) == []


@pytest.mark.slow
def test_the_first_worker_back_from_an_outage_waits_a_lease_for_the_rest(
    postgres_url, postgres_proxy, direct, opened
):
    first = opened(f"{postgres_proxy.route(postgres_url)}&lease={LEASE}")
    straggler = opened(f"{postgres_url}&lease={LEASE * 2}")
    employ(straggler)
    onlooker, ear = Ear(direct), Ear(first)
    postgres_proxy.disconnect(refuse=True)
    straggler.close()
    onlooker.until(ORPHANS)
    postgres_proxy.resume()
    assert orphans(first) == []
    ear.until(WORK, ORPHANS).clear()
    assert orphans(first) == []
    ear.until(ORPHANS)
    assert orphans(first) == ["job"]


FREEZING = """
import os, signal, sys
from trio_durable._stores.postgres import PostgresStore

store = PostgresStore(sys.argv[1])
print(worker := store.register(), flush=True)
sys.stdin.readline()
attempts = []

def change(txn):
    txn.owned_by(worker)
    txn.put(b"n", b"%d" % (int(txn.get(b"n") or 0) + 1))
    attempts.append(txn)
    if len(attempts) == 1:
        print("locked", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)

store.write(change, ["job"])
print("written", flush=True)
sys.stdin.readline()
"""


@contextmanager
def frozen_worker(url, store):
    """A process that owns "job", and has stopped in a transaction that locks it."""
    command = [sys.executable, "-c", FREEZING, f"{url}&lease={LEASE}"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1) as process:
        try:
            add(store, sample("job", status=Status.RUNNING, owner=process.stdout.readline()[:-1]))
            process.stdin.write("\n")
            assert process.stdout.readline() == "locked\n"
            yield process
        finally:
            process.kill()


def test_a_frozen_worker_loses_its_locks_and_starts_over_when_it_wakes(postgres_url, direct):
    with frozen_worker(postgres_url, direct) as process:
        assert direct.write(lambda txn: txn.execution("job") and increment(txn)) == 1
        process.send_signal(signal.SIGCONT)
        assert process.stdout.readline() == "written\n"
    assert total(direct) == 2


def test_a_worker_that_wakes_lives_again_under_its_name(postgres_url, direct):
    ear = Ear(direct)
    with frozen_worker(postgres_url, direct) as process:
        ear.until(ORPHANS)
        assert until(lambda: orphans(direct)) == ["job"]
        process.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + WAIT
        while orphans(direct):
            assert time.monotonic() < deadline


def test_a_writer_that_freezes_halfway_through_a_message_loses_its_locks(
    postgres_url, postgres_proxy, direct, opened
):
    store, attempts = opened(f"{postgres_proxy.route(postgres_url)}&lease={LEASE}"), []
    add(direct, sample("job"))

    def change(txn):
        txn.execution("job")
        txn.put(b"large", bytes(1 << 20))
        attempts.append(increment(txn))

    postgres_proxy.stall_in_large_message()
    with ThreadPoolExecutor() as pool:
        write = pool.submit(store.write, change)
        assert postgres_proxy.cut.wait(WAIT)
        try:
            assert direct.write(lambda txn: txn.execution("job") and increment(txn)) == 1
        finally:
            postgres_proxy.release.set()
        write.result(WAIT)
    assert (attempts[-1], total(direct)) == (2, 2)
