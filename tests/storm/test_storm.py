import subprocess
import sys

import pytest

from tests.postgres import find_pgbouncer
from tests.programs import ROOT, environment

pytestmark = pytest.mark.slow


def storm(*options):
    command = [sys.executable, "-m", "tests.storm", *options]
    return subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)


@pytest.mark.parametrize("store", ["lmdb", "postgres", "pgbouncer"])
def test_a_small_storm_breaks_no_guarantee(store, request):
    if store != "lmdb":
        request.getfixturevalue("postgres_cluster")  # Skips the test where there is no server.
    if store == "pgbouncer":
        find_pgbouncer()
    done = storm("--kills=10", "--seed=1", f"--store={store}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "10 kills" in done.stdout and " 0 violations" in done.stdout


def test_it_catches_a_planted_bug():
    """Whether a kill falls where the bug shows is chance, so it gets several storms."""
    for seed in range(10):
        done = storm(
            "--kills=20", f"--seed={seed}", "--store=lmdb", "--plant=an_early_acknowledgement"
        )
        if done.returncode:
            break
    assert "has one history" in done.stdout or "precedes its flush" in done.stdout, done.stderr
    assert done.returncode == 1
