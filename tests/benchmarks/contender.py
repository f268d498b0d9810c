"""The headline's workloads, as every engine is put through them in a process of its own."""

import asyncio
import statistics
import sys
import time

from . import orders

STEP_SECONDS = 0.001
TIMEOUT_SECONDS = 30


async def measure(run, workflow, length, count, in_flight):
    """Run ``count`` workflows of ``length`` calls, through ``run(workflow, value, length)``.

    It gives the seconds for each call: of the whole load or, one at a time, of the median workflow.
    """
    value = 0 if workflow == "integers" else orders.first("order", 10)
    numbers, times = iter(range(count)), []

    async def lane():
        for _ in numbers:
            began = time.perf_counter()
            result = await run(workflow, value, length)
            times.append(time.perf_counter() - began)
            assert (result if workflow == "integers" else int(result.customer)) == length

    began = time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(in_flight)))
    whole = (time.perf_counter() - began) / count
    return (statistics.median(times) if in_flight == 1 else whole) / length


async def serve(run):
    """Answer each line of standard input, which has the arguments of `measure`."""
    print("ready", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        workflow, *sizes = line.split()
        print("seconds", await measure(run, workflow, *map(int, sizes)), flush=True)
