"""python -m tests.simulation --seeds 10000, or --first SEED --seeds 1 to replay one."""

import argparse
import signal
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from .simulate import simulate


def give_up(*_):
    raise TimeoutError("the simulation hangs")


def attempt(seed):
    # Virtual time can't end a deadlock under a shield.
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(120)
    try:
        return simulate(seed)[:2]
    except Exception as error:
        error.add_note(f"in seed {seed}")
        raise
    finally:
        signal.alarm(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    faults, failed = Counter(), 0
    with ProcessPoolExecutor() as pool:
        outcomes = pool.map(attempt, seeds, chunksize=10)
        for seed, (violations, injected) in zip(seeds, outcomes, strict=True):
            faults += injected
            failed += bool(violations)
            if violations:
                print(f"seed {seed}: {violations[0]}", flush=True)
    commits = faults.total()
    del faults[None]
    print(f"{len(seeds):,} seeds, {failed} failed; {commits:,} commits; faults: {dict(faults)}")
    sys.exit(bool(failed))
