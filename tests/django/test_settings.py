import json

import pytest

pytestmark = pytest.mark.slow

# Each in turn, in one process. What `ready` does is what stops Gunicorn and every command.
_TRY_EACH = """
import json, os
from django.apps import apps
from django.core.management import call_command
from django.test import override_settings
from django.conf import settings
for change in json.loads(os.environ["CHANGES"]):
    with override_settings(TRIO_DURABLE=change and settings.TRIO_DURABLE | change):
        try:
            stage = "setup"; apps.get_app_config("trio_durable").ready()
            stage = "check"; call_command("check")
        except Exception as error:
            print(stage, type(error).__name__, " ".join(str(error).split()))
"""

MISTAKES = [
    (None, "setup", "needs a setting such as TRIO_DURABLE = "),
    ({"store": None}, "setup", "TRIO_DURABLE['store'] is missing"),
    ({"store": "sqlite:///state"}, "setup", "TRIO_DURABLE['store']"),
    ({"functions": ["charge"]}, "setup", "TRIO_DURABLE['functions']"),
    ({"functions": "bank.flows.functions"}, "setup", "MODULE:NAME"),
    ({"functions": "bank.flow:functions"}, "setup", "no module 'bank.flow'"),
    ({"functions": "bank.flows:function"}, "check", "has no 'function'"),
    ({"functions": "bank.flows:tenant"}, "check", "TRIO_DURABLE['functions']"),
    ({"thread": 4}, "setup", "did you mean 'threads'"),
    ({"threads": "4"}, "setup", "TRIO_DURABLE['threads']"),
    ({"processes": 0}, "setup", "TRIO_DURABLE['processes']"),
    ({"health_port": 99999}, "setup", "TRIO_DURABLE['health_port']"),
    ({"grace": -1}, "setup", "TRIO_DURABLE['grace']"),
    ({"keys": ["short"]}, "setup", "TRIO_DURABLE['keys']"),
    ({"propagate": ["bank.flows:hook"]}, "check", "TRIO_DURABLE['propagate']"),
    ({"around_step": ["bank.flows:tenant"]}, "check", "TRIO_DURABLE['around_step']"),
    ({"converter": "bank.flows:tenant"}, "check", "TRIO_DURABLE['converter']"),
    ({"dependencies": "bank.flows:missing"}, "check", "TRIO_DURABLE['dependencies']"),
]


def test_a_bad_setting_is_refused_by_name(sqlite_site):
    changes = json.dumps([change for change, _, _ in MISTAKES])
    lines = sqlite_site.script(_TRY_EACH, CHANGES=changes).splitlines()
    for line, (_, stage, words) in zip(lines, MISTAKES, strict=True):
        assert line.startswith(stage) and words in line


def test_django_does_not_start_with_a_database_that_never_commits(sqlite_site):
    sqlite_site.database["AUTOCOMMIT"] = False
    assert "DATABASES['default']['AUTOCOMMIT']" in sqlite_site.script("", status=1)


def test_the_worker_refuses_in_one_line(sqlite_site):
    command = "manage.py", "durable_worker"
    [line] = sqlite_site.run(*command, "--grace", "soon", status=1).splitlines()
    assert "--grace" in line
    sqlite_site.database["NAME"] = ":memory:"
    assert "is in memory" in sqlite_site.run(*command, status=1)
