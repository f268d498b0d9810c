import contextlib
import socket
import subprocess
import sys
import time

import httpx
import pytest

from tests.programs import ROOT, environment, until

EXAMPLES = ROOT / "docs" / "examples"

pytestmark = [pytest.mark.slow]


def test_it_runs_with_no_arguments(tmp_path):
    command = [sys.executable, EXAMPLES / "order_service.py"]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=environment(), timeout=100
    )
    assert done.stdout == "Order 17 is shipped, paid by bank-123\nKettles left: 98\n", done.stderr
    assert (done.returncode, done.stderr) == (0, "")


@contextlib.contextmanager
def killed_afterwards(directory):
    """A client of the service on uvicorn."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "order_service:app", "--app-dir", EXAMPLES]
        with (
            httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
            subprocess.Popen(
                [*command, "--fd", str(fd)], pass_fds=[fd], cwd=directory, env=environment()
            ) as server,
        ):
            try:
                yield client
            finally:
                server.kill()


def test_every_accepted_order_is_reserved_and_shipped_once_across_kills(tmp_path):
    ids = []
    # The kills come before the outbox has been read, and while the steps run.
    for delay in 0, 0.02, 0.05:
        with killed_afterwards(tmp_path) as client:
            for _ in range(8):
                ids.append(id := str(len(ids)))
                order, payment = {"sku": "kettle", "count": 2}, {"reference": f"bank-{id}"}
                client.put(f"/orders/{id}", json=order).raise_for_status()
                client.post(f"/orders/{id}/payment", json=payment).raise_for_status()
            time.sleep(delay)
    with killed_afterwards(tmp_path) as client:
        for id in ids:
            shipped = f"shipped, paid by bank-{id}"
            until(lambda: client.get(f"/orders/{id}").json() == shipped)  # noqa: B023
        assert client.put("/orders/0", json=order).status_code == 202
        assert client.put("/orders/0", json=order | {"count": 3}).status_code == 409
        client.put("/orders/big", json=order | {"count": 99})
        until(lambda: client.get("/orders/big").json() == "out of stock")
        assert client.get("/stock/kettle").json() == 100 - 2 * len(ids)
