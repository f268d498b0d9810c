"""A worker knows when its lease may have lapsed, and nobody takes its work at any other time."""

import pytest

from tests.programs import until
from trio_durable._records.execution import Status

from .test_conformance import add, ids, sample
from .test_postgres_faults import LEASE, orphans
from .test_postgres_opening import schema_of


@pytest.fixture
def leases(postgres_cluster, monkeypatch):
    """The leases of a store whose term is 10 s, on a clock that the test sets."""
    from trio_durable._stores.postgres import heartbeat as module

    leases = module.Leases(10)
    leases.clock = 0
    monkeypatch.setattr(module, "host_clock", lambda: leases.clock)
    leases.add("worker", sent_at=0)
    return leases


def test_a_lease_counts_from_when_its_renewal_was_sent(leases):
    first = leases.tenure("worker")
    leases.clock = 9
    leases.renewed(["worker"], sent_at=2)
    leases.clock = 11
    assert leases.tenure("worker") == first is not None
    leases.clock = 12
    assert leases.tenure("worker") is None


def test_a_renewal_that_is_answered_late_begins_a_new_tenure(leases):
    first = leases.tenure("worker")
    leases.clock = 11
    leases.renewed(["worker"], sent_at=5)
    assert leases.tenure("worker") not in (None, first)


def test_a_renewal_does_not_bring_back_a_worker_that_left(leases):
    leases.remove("worker")
    leases.renewed(["worker"], sent_at=0)
    assert leases.tenure("worker") is None


@pytest.mark.parametrize("hang", [False, True])
def test_a_tenure_ends_before_anyone_takes_over(postgres_url, postgres_proxy, direct, opened, hang):
    store = opened(f"{postgres_proxy.route(postgres_url)}&lease={LEASE}")
    worker = store.register()
    add(direct, sample("job", status=Status.RUNNING, owner=worker))
    first = until(lambda: store.tenure(worker))
    postgres_proxy.hang() if hang else postgres_proxy.disconnect(refuse=True)
    until(lambda: orphans(direct))
    assert store.tenure(worker) is None
    assert direct.workers() == set()
    postgres_proxy.disconnect()
    postgres_proxy.resume()
    assert until(lambda: store.tenure(worker)) != first
    store.unregister(worker)
    assert store.tenure(worker) is None


def test_a_search_that_found_no_orphan_hides_no_later_one(postgres_url, direct, opened):
    other = opened(postgres_url)
    add(other, sample("job", status=Status.RUNNING, owner=(worker := other.register())))
    assert orphans(direct) == orphans(direct) == []
    direct._heartbeat._on_news = lambda topics: None
    other.unregister(worker)
    assert orphans(direct) == orphans(direct) == ["job"]


def test_an_owner_that_renews_before_its_rows_are_locked_keeps_them(
    postgres_cluster, postgres_url, direct, opened, monkeypatch
):
    owner = opened(postgres_url)
    add(direct, sample("job", status=Status.RUNNING, owner=owner.register()))
    owner.close()
    workers = f"{schema_of(postgres_url)}.workers"
    postgres_cluster.sql(f"UPDATE {workers} SET term = 0")
    assert orphans(direct) == ["job"]

    def change(txn):
        lock = txn._lock_all

        def renew_then_lock(wanted):
            postgres_cluster.sql(f"UPDATE {workers} SET term = 1000")
            lock(wanted)

        txn._lock_all = renew_then_lock
        return ids(txn.orphans())

    assert direct.write(change) == []
