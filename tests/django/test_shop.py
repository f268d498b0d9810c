"""The example, as its reader would run it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest

from tests.programs import ROOT, environment, line_with, running, until

pytestmark = pytest.mark.slow


@pytest.fixture
def shop(tmp_path):
    return shutil.copytree(ROOT / "docs/examples/django_shop", tmp_path / "shop")


def run(shop, *arguments, **variables):
    with running(sys.executable, *arguments, cwd=shop, **variables) as process:
        output = process.communicate(timeout=150)[0]
    assert process.returncode == 0, output
    return output


def test_its_own_tests_pass(shop):
    assert "4 passed" in run(shop, "-m", "pytest", "-q")


@contextlib.contextmanager
def gunicorn(shop, variables):
    """A client of the shop, all of whose processes are killed afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        options = "--workers=2", "--preload", f"--bind=fd://{fd}", "--no-control-socket"
        with (
            httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
            subprocess.Popen(
                [sys.executable, "-m", "gunicorn", *options, "shop.wsgi"],
                pass_fds=[fd],
                cwd=shop,
                env=environment(**variables),
                start_new_session=True,
            ) as server,
        ):
            try:
                yield client
            finally:
                os.killpg(server.pid, signal.SIGKILL)


def test_on_gunicorn_each_order_is_charged_once_across_kills(shop, site):
    variables, ids = {}, []
    if site.cluster is not None:
        variables = {f"PG{key}": site.database[key] for key in ("HOST", "PORT", "USER", "PASSWORD")}
        variables["SHOP_POSTGRES_DATABASE"] = site.database["NAME"]
    run(shop, "manage.py", "migrate", **variables)

    def worker():
        return running(sys.executable, "manage.py", "durable_worker", cwd=shop, **variables)

    with gunicorn(shop, variables) as client:
        # The kills come before the outbox has been read, and while the steps run.
        for delay in 0, 0.04:
            with worker() as process:
                line_with(process, "ready")
                for _ in range(12):
                    order = {"email": "ann@example.com", "cents": 2500}
                    ids.append(client.post("/orders", data=order).json()["id"])
                time.sleep(delay)
        large = client.post("/orders", data=order | {"cents": 500_000}).json()["id"]
        client.post(f"/orders/{large}/approval").raise_for_status()
        with worker():
            for id in *ids, large:
                until(lambda: client.get(f"/orders/{id}").json()["status"] == "paid")  # noqa: B023
        charges = [client.get(f"/orders/{id}").json()["charges"] for id in (*ids, large)]
    assert charges == [[2500]] * len(ids) + [[500_000]]


_FORKING = """
import os
client().start("parent", collect, 0)
if not (child := os.fork()):
    client().start("child", collect, 0)
    raise SystemExit
assert os.waitpid(child, 0)[1] == 0 and client() is client()
print(*[each.id for each in client().executions()])
"""


def test_each_process_of_a_forking_server_has_its_own_client(sqlite_site):
    assert sqlite_site.script(_FORKING).splitlines()[-1] == "parent child"
