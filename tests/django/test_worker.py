"""``manage.py durable_worker``, in real processes."""

import contextlib
import signal

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

import trio_durable as durable
from tests.programs import line_with, until
from tests.sql.support import KEY, OTHER_KEY
from trio_durable import sql

pytestmark = pytest.mark.slow


def result_of(client, id):
    until(lambda: list(client.executions(prefix=id)))
    return client.result(id, timeout=90)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_step_takes_effect_once_across_a_kill(site, moment, request):
    if moment == "after":  # So that each database meets both stores.
        site.store = site.setting["store"] = request.getfixturevalue("postgres_url") + "&lease=1"
    site.migrate(then=f"start('one', die_once, {moment!r})")
    site.run("manage.py", "durable_worker", status=-signal.SIGKILL, DOOMED=1)
    committed = site.entries()
    assert len(committed) == (moment == "after")
    with site.worker() as worker, durable.connect(site.store) as client:
        winner = committed[0] if committed else str(worker.pid)
        assert str(result_of(client, "one")) == winner
    assert site.entries() == [winner]


_REQUEST = """
from opentelemetry.sdk.trace import TracerProvider
from trio_durable import otel
otel.instrument(tracer_provider=(provider := TracerProvider()))
with provider.get_tracer("test").start_as_current_span("request") as span:
    tenant.set("north")
    start("whose", whose)
    client().start("direct", whose)
print(span.get_span_context().trace_id)
"""


def test_a_pool_has_the_projects_options_and_its_steps_commit_or_leave_nothing(site):
    site.migrate()
    trace_id = int(site.script(_REQUEST))
    [(payload,)] = site.query("SELECT payload FROM durable_outbox")
    assert trace_id.to_bytes(16) in payload
    with site.worker("--processes", "2") as worker, durable.connect(site.store) as client:
        for id in "whose", "direct":
            assert result_of(client, id) == ["north", "gateway", "whose"]
        for how in "raise", "misfit", "commit":
            with pytest.raises((KeyError, durable.SerializationError, RuntimeError)):
                client.run(how, "misbehave", how)
        with pytest.raises(durable.Blocked, match=r"flows\.py"):
            client.run("query", "queries_by_itself")
        commits = ["hook fails", "start", *["tenant"] * bool(site.cluster)]
        assert [client.run(how, "misbehave", how) for how in commits] == [7] * len(commits)
        result_of(client, "from a step")
        client.run("async", "note_async", "async")
        worker.terminate()
        assert worker.wait(60) == 0
    assert sorted(site.entries()) == sorted([*(f"{how} 1" for how in commits), "started", "async"])


@pytest.mark.parametrize("keeping", ["nothing", "CONN_MAX_AGE", "pool"])
def test_it_holds_no_more_connections_than_threads_and_survives_losing_them(postgres_site, keeping):
    site = postgres_site
    site.migrate()
    site.database["CONN_MAX_AGE"] = None if keeping == "CONN_MAX_AGE" else 0
    site.database["OPTIONS"] = {"application_name": "worker"}
    if keeping == "pool":
        site.database["OPTIONS"]["pool"] = {"min_size": 1, "max_size": 3}
    ours = (
        "FROM pg_stat_activity WHERE application_name = 'worker' AND datname = current_database()"
    )

    def held():
        return len(site.query(f"SELECT pid {ours}"))

    with site.worker("--threads", "3"), durable.connect(site.store) as client:
        backends = {pid for n in range(3) for pid in client.run(f"burst {n}", "burst", 6)}
        # The outbox has one more.
        if keeping == "nothing":
            assert len(backends) == 18
            until(lambda: held() == 1)
        else:
            assert len(backends) <= 3 and held() <= 4
        if keeping == "CONN_MAX_AGE":
            client.run("async", "note_async", "before")
            site.query(f"SELECT pg_terminate_backend(pid, 10000) {ours}")
            site.script("start('after', note, 'after')")
            assert result_of(client, "after") == 2
            with contextlib.suppress(Exception):  # As a request would, with no health checks.
                client.run("async on a lost connection", "note_async", "lost")
            assert client.run("async again", "note_async", "again") >= 3


def test_it_waits_for_its_migration_and_refuses_to_commit_inside_a_hooks_block(sqlite_site):
    site = sqlite_site
    with site.worker("--around-step", "bank.flows:atomic_hook") as worker:
        line_with(worker, "run manage.py migrate")
        site.migrate(then="start('one', note, 'text')")
        with durable.connect(site.store) as client, pytest.raises(RuntimeError, match="atomic"):
            result_of(client, "one")
    assert site.entries() == []


def test_keys(site):
    site.migrate(then="start('plain', note, 'secret')")
    assert site.run("manage.py", "durable_rekey", TRIO_DURABLE_KEYS=KEY) == "1 rows rewritten\n"
    assert b"secret" not in site.query("SELECT payload FROM durable_outbox")[0][0]
    keys = [OTHER_KEY, KEY]
    with site.worker(TRIO_DURABLE_KEYS=",".join(keys)):
        assert "has no key" in site.script("start('refused', note, 'secret')", status=1)
        with durable.connect(site.store, keys=keys) as client:
            assert result_of(client, "plain") == 1


def test_the_tables_are_those_of_sql_and_a_router_says_where(sqlite_site, tmp_path):
    site = sqlite_site
    site.more_settings = {
        "DATABASES": {"default": {}, "shop": site.database},
        "DATABASE_ROUTERS": ["bank.models.ToShop"],
    }
    site.run("manage.py", "migrate", "--run-syncdb", "--database", "shop")
    engine = sa.create_engine(f"sqlite:///{site.database['NAME']}")
    for table in sql.Database.metadata.tables.values():
        made = sa.Table(table.name, sa.MetaData(), autoload_with=engine)
        assert _layout(made) == _layout(table)
    with Session(engine) as session, session.begin():
        sql.Database(engine).start(session, "one", "note", "from SQLAlchemy")
    engine.dispose()
    with site.worker(), durable.connect(site.store) as client:
        assert result_of(client, "one") == 1


def _layout(table):
    return (
        {each.name: (each.type.python_type, each.nullable) for each in table.columns},
        table.primary_key.columns.keys(),
        {index.name: index.columns.keys() for index in table.indexes},
    )
