"""The same workloads on every contender, by turns, each in a process of its own."""

import base64
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib.util import find_spec

from tests.postgres import Cluster, find_binaries
from tests.programs import ROOT, line_with

from . import orders

ROUNDS = int(os.environ.get("ROUNDS", 5))
SHARED = {"many": 10_000, "chain": 1000, "fan-out": 1000, "one": None}
ORDERS = {
    f"{shape} {kind} {lines}": steps
    for kind in orders.MAKERS
    for shape, lines, steps in [
        ("many", 10, orders.WORKFLOWS * orders.STEPS),
        ("many", 100, orders.WORKFLOWS * orders.STEPS),
        ("chain", 100, orders.CHAIN),
    ]
}
OURS_ALONE = {"deferred": 10_000, "replay": 10_000, "checkpoints": 10_000, "commits": 1000}
STALLS = dict.fromkeys(["stall many", "stall fan-out", "stall replay"])
WORKLOADS = SHARED | ORDERS | OURS_ALONE | STALLS

# What each contender runs, if not just the shared workloads.
RUNS = {"ours": WORKLOADS, "DBOS, SQLite": SHARED | ORDERS, "ours, encrypted": ["many order 10"]}

# What is compared: a contender's workload, another's, the factor between their sizes, the target.
TARGETS = [
    ("ours", "many", "DBOS, SQLite", "many", 1, 30),
    ("ours", "many", "Restate", "many", 1, 8),
    ("ours", "chain", "DBOS, SQLite", "chain", 1, 3),
    ("ours", "chain", "ours", "commits", 1, 0.5),
    ("ours", "fan-out", "DBOS, SQLite", "fan-out", 1, 30),
    ("ours", "one", "DBOS, SQLite", "one", 1, 3),
    *(
        ("ours", workload, "DBOS, SQLite", workload, 1, target)
        for workload, target in zip(ORDERS, [12, 4, 1.5] * 2, strict=True)
    ),
    ("ours, encrypted", "many order 10", "ours", "many order 10", 1, 0.8),
    ("ours", "deferred", "ours", "chain", 10, 10),
    ("ours", "replay", "ours", "checkpoints", 1, 0.2),
    ("ours", "many", "ours", "commits", 10, 3.5),
    ("ours, PostgreSQL", "many", "DBOS, PostgreSQL", "many", 1, 10),
]


@contextlib.contextmanager
def contender(module, *arguments):
    command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        line_with(process, "ready")

        def measure(workload):
            print(workload, file=process.stdin, flush=True)
            return float(line_with(process, "seconds").split()[1])

        yield measure


def line_up(stack):
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    url = None
    if binaries := find_binaries():
        stack.callback((cluster := Cluster(binaries)).destroy)
        cluster.create()
        url = cluster.url
    dbos, restate = find_spec("dbos"), find_spec("restate") and os.environ.get("RESTATE_SERVER")
    wanted = {
        "ours": ("ours", f"{directory}/lmdb"),
        "ours, encrypted": ("ours", f"{directory}/encrypted", base64.b64encode(os.urandom(32))),
        "DBOS, SQLite": ("peer_dbos", dbos and f"{directory}/dbos.sqlite"),
        "Restate": ("peer_restate", restate and f"{directory}/restate"),
        "ours, PostgreSQL": ("ours", url),
        "DBOS, PostgreSQL": ("peer_dbos", dbos and url),
    }
    for name, (module, store, *keys) in wanted.items():
        if store:
            yield name, stack.enter_context(contender(module, store, *keys))
        else:
            print(f"{name} is missing")


def main():
    samples = defaultdict(list)
    with contextlib.ExitStack() as stack:
        contenders = dict(line_up(stack))
        for _ in range(ROUNDS):
            for workload in WORKLOADS:
                for name in contenders:
                    if workload in RUNS.get(name, SHARED):
                        samples[name, workload].append(contenders[name](workload))

    print(f"Medians of {ROUNDS} rounds")
    median = {key: statistics.median(values) for key, values in samples.items()}
    for (name, workload), seconds in median.items():
        steps = WORKLOADS[workload]
        figure = f"{steps / seconds:9,.0f} a second" if steps else f"{seconds * 1000:9.2f} ms"
        print(f"  {workload:<16} {name:<17} {figure}")
    print("Speed, as a multiple")
    for name, workload, other, others, factor, target in TARGETS:
        if (name, workload) in median and (other, others) in median:
            ratio = factor * median[other, others] / median[name, workload]
            verdict = "met" if ratio >= target else "MISSED"
            print(f"  {workload} ({name}) / {others} ({other}): {ratio:.2f}; {target} {verdict}")
