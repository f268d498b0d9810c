"""The engine under asyncio, beside its own rate under trio and DBOS's async API.

Run as a module, this file is one contender: ``on_asyncio asyncio:STORE`` or ``uvloop:STORE``.
"""

import asyncio
import contextlib
import statistics
import sys
import tempfile
from collections import defaultdict
from importlib import import_module
from importlib.util import find_spec
from uuid import uuid4

from trio_durable import aio

from .peers import contender
from .support import answer, chain, fan_out, seconds

ROUNDS = 5
STEPS = {"many": 10_000, "chain": 1000, "fan-out": 1000, "one": None}
LOOPS = ["asyncio", "uvloop"]
# The least that each loop should reach: a workload, the other contender, and the multiple.
TARGETS = [("many", "trio", 0.6), ("many", "DBOS", 15)]


async def measure(run_chain, run_fan_out, workload):
    """The workloads of `peers`, for any contender on asyncio."""

    async def check(run, size):
        assert await run(size) == size

    match workload:
        case "many":
            return await seconds(asyncio.gather(*(check(run_chain, 10) for _ in range(1000))))
        case "chain":
            return await seconds(check(run_chain, 1000))
        case "fan-out":
            return await seconds(check(run_fan_out, 1000))
        case "one":
            return statistics.median([await seconds(check(run_chain, 1)) for _ in range(200)])


async def serve(run_chain, run_fan_out):
    loop = asyncio.get_running_loop()

    def on_the_loop(workload):
        measuring = measure(run_chain, run_fan_out, workload)
        return asyncio.run_coroutine_threadsafe(measuring, loop).result()

    await asyncio.to_thread(answer, on_the_loop)


async def contend(store):
    async with aio.open_engine(store, [chain, fan_out], linger=0.5) as engine:
        await serve(
            lambda steps: engine.run(uuid4().hex, chain, steps),
            lambda width: engine.run(uuid4().hex, fan_out, width),
        )


def main(rounds=ROUNDS):
    samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        wanted = {"trio": ("ours", f"{directory}/trio")}
        wanted |= {loop: ("on_asyncio", f"{loop}:{directory}/{loop}") for loop in LOOPS}
        if find_spec("dbos"):
            wanted["DBOS"] = ("peer_dbos_async", f"{directory}/dbos.sqlite")
        contenders = {name: stack.enter_context(contender(*how)) for name, how in wanted.items()}
        for _ in range(rounds):
            for workload in STEPS:
                for name, timed in contenders.items():
                    samples[name, workload].append(timed(workload))

    median = {key: statistics.median(values) for key, values in samples.items()}
    print(f"Under asyncio, medians of {rounds} rounds")
    for (name, workload), taken in median.items():
        steps = STEPS[workload]
        figure = f"{steps / taken:9,.0f} a second" if steps else f"{taken * 1000:9.2f} ms"
        print(f"  {workload:<8} {name:<8} {figure}")
    print("Speed, as a multiple")
    targets = {(workload, other): least for workload, other, least in TARGETS}
    for other, workload in median:
        for loop in LOOPS if other not in LOOPS else ():
            ratio, verdict = median[other, workload] / median[loop, workload], ""
            if least := targets.get((workload, other)):
                verdict = f"; {least} {'met' if ratio >= least else 'MISSED'}"
            print(f"  {workload} ({loop}) / ({other}): {ratio:.2f}{verdict}")


if __name__ == "__main__":
    library, _, store = sys.argv[1].partition(":")
    import_module(library).run(contend(store))
