import subprocess
import sys

import checkout
import trio_durable as durable


def test_the_example_survives_its_kill_and_charges_once(store):
    command = [sys.executable, checkout.__file__, store]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    for text in ("exit status is -9", "seen before", "order-1   reserve, charge, ship\n"):
        assert text in done.stdout
    with durable.connect(store) as client:
        assert [client.status(id) for id in ("order-1", "order-2")] == ["resolved", "rejected"]
    again = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert again.returncode == 1 and "Name a new store" in again.stderr
