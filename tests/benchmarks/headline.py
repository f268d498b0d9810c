"""Steps that wait and carry an order, beside DBOS and Temporal. ``quick`` runs a tenth, once.

Each engine has its own process, and they take turns. The output is the tables of the docs.
"""

import contextlib
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib.util import find_spec
from typing import NamedTuple

from tests.postgres import Cluster, find_binaries
from tests.programs import ROOT, line_with, running

RELAY_SECONDS = 0.001
# DBOS slows down with too many workflows in flight, so each row first finds its best number.
DBOS_IN_FLIGHT = (4, 8, 16, 48)
# Temporal runs this part of each workload, which keeps the whole run to a few minutes.
TEMPORAL_SHARE = 0.1


class Row(NamedTuple):
    label: str
    workflow: str
    length: int
    count: int
    at_once: bool = False

    def figure(self, seconds):
        return f"{1 / seconds:,.0f} steps/s" if self.at_once else f"{seconds * 1000:.1f} ms"


ROWS = [
    Row("600 workflows of 5 async steps", "async_steps", 5, 600, at_once=True),
    Row("The same with `def` steps", "def_steps", 5, 600, at_once=True),
    Row("The same with an integer, and no wait", "integers", 5, 600, at_once=True),
    Row("One workflow of 300 steps, each", "async_steps", 300, 1),
    Row("A one-step workflow", "async_steps", 1, 100),
    Row("100 `rpc` children in turn, each", "children", 100, 1),
]


@contextlib.contextmanager
def contender(module, *arguments):
    command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        line_with(process, "ready")

        def measure(row, share, in_flight=None):
            length, count = row.length, math.ceil(row.count * share)
            if row.count == 1:
                length = math.ceil(length * share)
            in_flight = (in_flight or count) if row.at_once else 1
            print(row.workflow, length, count, in_flight, file=process.stdin, flush=True)
            return float(line_with(process, "seconds").split()[1])

        yield measure


def round_trip(url):
    import psycopg

    times = []
    with psycopg.connect(url, autocommit=True) as connection:
        for _ in range(200):
            began = time.perf_counter()
            connection.execute("SELECT 1")
            times.append(time.perf_counter() - began)
    return statistics.median(times)


@contextlib.contextmanager
def distant_postgres():
    cluster = Cluster(find_binaries() or sys.exit("no PostgreSQL server is installed"))
    try:
        cluster.create()
        command = sys.executable, "-m", f"{__package__}.relay", cluster.port, RELAY_SECONDS
        with running(*command) as relay:
            port = line_with(relay, "port").split()[1]
            yield cluster.url.replace(f":{cluster.port}/", f":{port}/")
    finally:
        cluster.destroy()


def compare(title, wanted, share, rounds):
    """Print one table. ``wanted`` has each engine's module and arguments, ours first."""
    samples, best = defaultdict(list), {}
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(contender(*how)) for name, how in wanted.items()}
        for row in ROWS:
            for measure in engines.values():
                measure(row, 0.01)  # To warm it up.
            if row.at_once:
                tries = {n: engines["DBOS"](row, share / 6, n) for n in DBOS_IN_FLIGHT}
                best["DBOS", row] = min(tries, key=tries.get)
            for _ in range(rounds):
                for name, measure in engines.items():
                    part = share * (TEMPORAL_SHARE if name == "Temporal" else 1)
                    samples[name, row].append(measure(row, part, best.get((name, row))))

    ours, *peers = engines
    print(f"\n| {title} | {' | '.join(engines)} | {' | '.join(f'Times {it}' for it in peers)} |")
    print("|---" * 2 * len(engines) + "|")
    for row in ROWS:
        median = {name: statistics.median(samples[name, row]) for name in engines}
        cells = [row.figure(seconds) for seconds in median.values()]
        cells += [f"{median[name] / median[ours]:.1f}" for name in peers]
        print(f"| {row.label} | {' | '.join(cells)} |")
    print(f"\nDBOS did best with {', '.join(map(str, best.values()))} workflows in flight.")


def main(mode="full"):
    share, rounds = {"full": (1, 3), "quick": (0.1, 1)}[mode]
    if not find_spec("dbos"):
        sys.exit("the peers are missing; use `nox -s bench`, or install the group `bench`")
    with tempfile.TemporaryDirectory() as directory:
        wanted = {"Ours": ("ours", f"{directory}/lmdb"), "DBOS": ("peer_dbos", f"{directory}/dbos")}
        if program := os.environ.get("TEMPORAL_CLI") or shutil.which("temporal"):
            wanted["Temporal"] = ("peer_temporal", program, f"{directory}/temporal")
        else:
            print("Temporal is left out: put `temporal` on the PATH, or name it in TEMPORAL_CLI")
        compare("Embedded", wanted, share, rounds)
    with distant_postgres() as url:
        compare("PostgreSQL", {"Ours": ("ours", url), "DBOS": ("peer_dbos", url)}, share, rounds)
        print(f"A round trip to the server took {round_trip(url) * 1000:.1f} ms.")
