"""Every call ends in its time however the server is lost, and the store works again afterwards."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from trio_durable._errors import StoreError
from trio_durable._stores.interface import CommitInDoubt, Unavailable

from .test_conformance import WAIT, increment, open_at
from .test_postgres_faults import TIMEOUT, total
from .test_postgres_opening import schema_of

SHORT = 1.0
# For a busy machine. The faults that these tests are for multiply the timeout, or wait a minute.
SLACK = 3.0


@contextmanager
def within(seconds):
    began = time.monotonic()
    yield
    assert time.monotonic() - began < seconds + SLACK


@pytest.fixture(params=["refused", "hung"])
def lose_server(request, postgres_proxy):
    if request.param == "hung":
        return postgres_proxy.hang
    return lambda: postgres_proxy.disconnect(refuse=True)


def test_calls_that_queue_behind_each_other_share_one_timeout(
    proxied, postgres_proxy, lose_server, monkeypatch
):
    proxied.write(increment)
    assert total(proxied) == 1
    calls = [lambda: total(proxied)] * 32 + [lambda: proxied.write(increment, ["id"])] * 8
    calls += [proxied.register, proxied.workers]
    with monkeypatch.context() as patch, ThreadPoolExecutor(len(calls)) as pool, within(SHORT):
        patch.setattr(TIMEOUT, SHORT)
        lose_server()
        errors = [each.exception(WAIT) for each in list(map(pool.submit, calls))]
    # On a connection that has gone silent, the first write can't tell what became of it.
    kinds = Counter(map(type, errors))
    assert kinds.pop(CommitInDoubt, 0) <= (lose_server == postgres_proxy.hang)
    assert kinds.keys() == {Unavailable}
    postgres_proxy.resume()
    assert proxied.write(increment) == total(proxied) == 2


def test_opening_ends_in_time(postgres_url, postgres_proxy, lose_server, monkeypatch):
    monkeypatch.setattr(TIMEOUT, SHORT)
    lose_server()
    with within(SHORT), pytest.raises(StoreError, match="Can't open"):
        open_at(postgres_proxy.route(postgres_url) + "&connect_timeout=60")


@pytest.mark.slow
def test_a_commit_in_doubt_gets_no_second_timeout(proxied, direct, postgres_proxy, monkeypatch):
    proxied.write(increment)
    with monkeypatch.context() as patch:
        patch.setattr(TIMEOUT, SHORT * 2)
        postgres_proxy.hang_after_commit()
        with within(SHORT * 2), pytest.raises(CommitInDoubt):
            proxied.write(increment)
    assert total(direct) == 2


@pytest.mark.slow
def test_a_hung_connection_is_replaced_in_time(proxied, postgres_proxy, monkeypatch):
    total(proxied)
    monkeypatch.setattr(TIMEOUT, SHORT * 4)
    postgres_proxy.hang(new_too=False)
    assert total(proxied) == 0


def test_a_long_write_that_gets_answers_is_not_cut_short(direct, monkeypatch):
    monkeypatch.setattr(TIMEOUT, SHORT)
    attempts = []

    def change(txn):
        attempts.append(txn)
        for _ in range(15):
            txn.run((f"SELECT pg_sleep({SHORT / 10})::text",))
        return increment(txn)

    assert (direct.write(change), len(attempts)) == (1, 1)


@pytest.mark.slow
def test_leaving_is_quick_and_interrupts_a_write(proxied, lose_server):
    worker = proxied.register()
    proxied.write(increment)
    lose_server()
    with ThreadPoolExecutor() as pool, within(3):
        calls = [pool.submit(proxied.write, increment), pool.submit(total, proxied)]
        proxied.unregister(worker)
        proxied.close()
        assert all("closed" in str(each.exception(WAIT)) for each in calls)


def test_closing_during_a_commit_leaves_it_in_doubt(proxied, postgres_proxy):
    postgres_proxy.hang_after_commit()
    with ThreadPoolExecutor() as pool:
        write = pool.submit(proxied.write, increment)
        assert postgres_proxy.cut.wait(WAIT)
        proxied.close()
        assert isinstance(write.exception(WAIT), CommitInDoubt)


@pytest.fixture(params=["direct", "session", "transaction"])
def route(request, postgres_cluster, postgres_url):
    if request.param == "direct":
        yield lambda url: url
    else:
        with postgres_cluster.pgbouncer(request.param) as route:
            yield route


def test_writes_go_on_after_a_read_only_spell(postgres_cluster, postgres_url, route, monkeypatch):
    role = schema_of(postgres_url)
    postgres_cluster.sql(f"CREATE DATABASE {role}")
    with closing(open_at(route(postgres_url.replace("/postgres?", f"/{role}?")))) as store:
        postgres_cluster.sql(f"ALTER DATABASE {role} SET default_transaction_read_only = on")
        postgres_cluster.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [role]
        )
        with monkeypatch.context() as patch, pytest.raises(Unavailable, match="read-only"):
            patch.setattr(TIMEOUT, SHORT)
            store.write(increment)
        postgres_cluster.sql(f"ALTER DATABASE {role} RESET default_transaction_read_only")
        assert store.write(increment) == 1


@pytest.mark.slow
def test_a_standby_opens_once_it_is_promoted(postgres_cluster, postgres_url, route):
    with postgres_cluster.as_standby():
        with pytest.raises(StoreError, match="standby"):
            open_at(route(postgres_url))
        assert postgres_cluster.sql("SELECT pg_promote()") == [(True,)]
        for option in ("", "&target_session_attrs=primary"):
            with closing(open_at(route(postgres_url) + option)) as store:
                assert store.write(increment)


def test_the_first_host_that_works_is_used(postgres_cluster, postgres_url, postgres_proxy):
    postgres_proxy.disconnect(refuse=True)
    url = postgres_url.replace("@", f"@127.0.0.1:{postgres_proxy.port},")
    with closing(open_at(url)) as store:
        assert store.write(increment) == 1
