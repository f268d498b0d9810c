"""python -m tests.storm --kills 1000: SIGKILL and SIGSTOP real workers, and audit the effects."""

import argparse
import contextlib
import logging
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import trio

from tests.postgres import Cluster, find_binaries
from tests.simulation.bugs import BUGS

from .storm import Storm, processes

# The last is PostgreSQL behind a pooler in transaction mode.
STORES = ["lmdb", "postgres", "pgbouncer"]
SUMMARY = (
    "{kills:,} kills, {pauses:,} pauses ({long_pauses:,} long); {orders:,} orders, "
    "{steps:,} steps, {reruns:,} of them reruns; {resumed:,} blamed for the deaths"
)


@contextlib.contextmanager
def scratch_store(kind, directory):
    if kind == "lmdb":
        yield str(directory / "store")
        return
    cluster = Cluster(find_binaries() or sys.exit("no PostgreSQL server is installed"))
    try:
        cluster.create()
        with cluster.pgbouncer() if kind == "pgbouncer" else contextlib.nullcontext(str) as route:
            yield route(cluster.new_url())
    finally:
        cluster.destroy()


def weather(kind, kills, options):
    """Run one storm and report it. Give how many violations it found."""
    directory, began = Path(tempfile.mkdtemp(prefix="trio-durable-storm-")), time.monotonic()
    logging.basicConfig(filename=directory / "storm.log", force=True)
    with scratch_store(kind, directory) as store:
        storm = Storm(store, directory, options.seed, options.plant)
        trio.run(storm.run, kills, options.patience)
    print(
        f"{kind}, seed {options.seed}: {SUMMARY.format_map(storm.counts)}; "
        f"{len(storm.violations):,} violations; {time.monotonic() - began:.0f} s",
        flush=True,
    )
    first_of_each = {each.partition(":")[0]: each for each in reversed(storm.violations)}
    for violation in first_of_each.values():
        print(f"  {violation}")
    if storm.violations and options.plant is None:
        print(f"  The logs are in {directory}")
    else:
        shutil.rmtree(directory)
    return len(storm.violations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in all, shared among the stores")
    parser.add_argument("--store", choices=STORES, help="by default, each in turn")
    parser.add_argument(
        "--seed",
        type=int,
        default=random.randrange(10**6),
        help="decides the orders and the faults, but not how the processes interleave",
    )
    parser.add_argument("--plant", choices=BUGS, metavar="BUG", help=", ".join(BUGS))
    parser.add_argument("--patience", type=float, default=120, help="seconds to finish afterwards")
    options = parser.parse_args()
    kinds = [options.store] if options.store else STORES
    preloaded = ["tests.storm.flows", "trio_durable._stores.lmdb"]
    preloaded += ["trio_durable._stores.postgres"] * (kinds != ["lmdb"])
    preloaded += ["tests.simulation.bugs"] * bool(options.plant)
    processes.set_forkserver_preload(preloaded)
    shares = [len(range(n, options.kills, len(kinds))) for n in range(len(kinds))]
    found = [weather(kind, kills, options) for kind, kills in zip(kinds, shares, strict=True)]
    sys.exit(any(found))
