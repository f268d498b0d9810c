import contextlib

import pytest
import sqlalchemy as sa

from .support import App

DRIVERS = ["sqlite", "sqlite+aiosqlite", "postgresql+psycopg", "postgresql+asyncpg"]

_DROP_TABLES = "DROP TABLE IF EXISTS ledger, extra, durable_outbox, durable_receipts"


@contextlib.contextmanager
def _app(driver, request, tmp_path):
    if driver.startswith("sqlite"):
        url = f"{driver}:///{tmp_path}/app.db"
    else:
        cluster = request.getfixturevalue("postgres_cluster")
        cluster.start()
        # The stores have schemas of their own.
        request.addfinalizer(lambda: cluster.sql(_DROP_TABLES))
        url = sa.make_url(cluster.url).set(drivername=driver).render_as_string(hide_password=False)
    with contextlib.closing(App(url)) as app:
        yield app


@pytest.fixture(params=DRIVERS)
def app(request, tmp_path):
    """An application's database behind each driver."""
    with _app(request.param, request, tmp_path) as app:
        yield app


@pytest.fixture
def store(request, app, tmp_path):
    """A store, such that each kind of database and each kind of engine meets both kinds."""
    if app.is_async == app.url.startswith("sqlite"):
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "store")


@pytest.fixture
def sqlite_app(request, tmp_path):
    """For what doesn't depend on the driver."""
    with _app("sqlite", request, tmp_path) as app:
        yield app


@pytest.fixture(params=[*DRIVERS[2:], "postgresql+psycopg_async"])
def postgres_app(request, tmp_path):
    with _app(request.param, request, tmp_path) as app:
        yield app
