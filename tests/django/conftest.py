import contextlib
import itertools
import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.postgres import PASSWORD, USER
from tests.programs import environment, line_with, running

PROJECT = Path(__file__).with_name("project")

_numbers = itertools.count()


class Site:
    """The project in `PROJECT`, with a database and a store of its own."""

    def __init__(self, directory, cluster=None):
        self.cluster, self.store = cluster, str(directory / "store")
        self.database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(directory / "db")}
        if cluster is not None:
            cluster.start()
            cluster.sql(f"CREATE DATABASE {(name := f'django_{next(_numbers)}')}")
            self.database = {
                "ENGINE": "django.db.backends.postgresql",
                "NAME": name,
                "HOST": "127.0.0.1",
                "PORT": cluster.port,
                "USER": USER,
                "PASSWORD": PASSWORD,
            }
        self.setting = {
            "store": self.store,
            "functions": "bank.flows:functions",
            "dependencies": "bank.flows:dependencies",
            "propagate": ["bank.flows:tenant"],
            "around_step": ["bank.flows:hook"],
        }
        self.more_settings = {}

    def variables(self):
        settings = {"DATABASES": {"default": self.database}, "TRIO_DURABLE": self.setting}
        return {
            "DJANGO_SETTINGS_MODULE": "settings",
            "SETTINGS": json.dumps(settings | self.more_settings),
        }

    def run(self, *arguments, status=0, **variables):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=PROJECT,
            env=environment(**self.variables(), **variables),
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=150,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def script(self, code, **options):
        """Run code in a process that has set Django up, and has no engine."""
        imports = "from trio_durable.django import *; from bank.flows import *"
        return self.run("-c", f"import django; django.setup(); {imports}\n{code}", **options)

    def migrate(self, then=""):
        command = "call_command('migrate', run_syncdb=True, verbosity=0)"
        self.script(f"from django.core.management import call_command; {command}\n{then}")

    @contextlib.contextmanager
    def worker(self, *flags, **variables):
        command = sys.executable, "manage.py", "durable_worker", *flags
        with running(*command, cwd=PROJECT, **self.variables(), **variables) as process:
            line_with(process, "ready")
            yield process

    def query(self, statement):
        if self.cluster is None:
            connection = sqlite3.connect(self.database["NAME"], 60, isolation_level=None)
        else:
            import psycopg

            connection = psycopg.connect(self.cluster.url, dbname=self.database["NAME"])
        with contextlib.closing(connection):
            return connection.execute(statement).fetchall()

    def entries(self):
        return [text for (text,) in self.query("SELECT text FROM bank_entry ORDER BY id")]


@pytest.fixture(params=["sqlite", "postgres"])
def site(request, tmp_path):
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture
def sqlite_site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def postgres_site(tmp_path, postgres_cluster):
    return Site(tmp_path, postgres_cluster)
