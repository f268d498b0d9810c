"""The scheduler beside a plain nursery, and arenas and pools beside plain allocation.

Run it with ``python -m tests.benchmarks.scheduling``. The two sides of each ratio alternate within
one run. Costs are CPU time; wake-up delays are wall time, and need a free core.
"""

import gc
import random
import statistics
import tempfile
import time
import timeit

import trio

import trio_durable as durable
from trio_durable.scheduling import Arena, Pool, open_scheduler, yield_now

BACKGROUND_JOBS = 1000
WORK = 0.0002
BUSY_STEPS = 200
STEP_WORK = 0.0007


def verdict(met):
    return "met" if met else "MISSED"


def run_tasks(gated, tasks):
    """Run ``(async function, priority)`` pairs as jobs, or as tasks of a plain nursery."""

    async def as_jobs():
        async with open_scheduler() as scheduler:
            for fn, priority in tasks:
                scheduler.spawn(fn, priority=priority)

    async def as_tasks():
        async with trio.open_nursery() as nursery:
            for fn, _ in tasks:
                nursery.start_soon(fn)

    trio.run(as_jobs if gated else as_tasks)


def wake_up_delays(gated, seconds):
    """Return how late an urgent sleeper woke each time, and each background job's step count."""
    delays, steps = [], []
    done = False
    rng = random.Random(0)

    async def background():
        taken = 0
        while not done:
            until = time.perf_counter() + WORK
            while time.perf_counter() < until:
                pass
            taken += 1
            await trio.lowlevel.checkpoint()
        steps.append(taken)

    async def urgent():
        nonlocal done
        await trio.sleep(0.1)
        end = trio.current_time() + seconds
        while trio.current_time() < end:
            due = trio.current_time() + rng.uniform(0.002, 0.008)
            await trio.sleep_until(due)
            delays.append(trio.current_time() - due)
        done = True

    run_tasks(gated, [(background, 5)] * BACKGROUND_JOBS + [(urgent, 10)])
    return delays, steps


def p99(values):
    return statistics.quantiles(values, n=100, method="inclusive")[98]


def report_wake_up():
    plain, gated, steps = [], [], []
    for _ in range(2):
        plain += wake_up_delays(False, 3)[0]
        delays, taken = wake_up_delays(True, 2)
        gated += delays
        steps += taken
    ratio = p99(plain) / p99(gated)
    print(f"Urgent wake-up among {BACKGROUND_JOBS:,} busy jobs")
    print(f"  p99 plain {p99(plain) * 1e3:.0f} ms ({len(plain)} wake-ups)", end=", ")
    print(f"gated {p99(gated) * 1e3:.1f} ms ({len(gated)})")
    print(f"  {ratio:.0f}x lower (target: at least 50x, {verdict(ratio >= 50)})")
    print(f"  fewest steps of a background job: {min(steps)}", end=" ")
    print(f"(target: every job advances, {verdict(min(steps) > 1)})")


async def time_urgent_step(path, priority):
    """Return the CPU seconds of an urgent step's ten yields, once every busy step advances."""
    turns, done = [0] * BUSY_STEPS, False

    @durable.function
    async def busy(number: int) -> None:
        while not done:
            until = time.thread_time() + STEP_WORK
            while time.thread_time() < until:
                pass
            turns[number] += 1
            await trio.lowlevel.checkpoint()

    @durable.function
    async def crowd(ctx: durable.Context) -> None:
        await ctx.gather(*(ctx.run(busy, number) for number in range(BUSY_STEPS)))

    @durable.function
    async def urgent() -> float:
        began = time.thread_time()
        for _ in range(10):
            await trio.lowlevel.checkpoint()
        return time.thread_time() - began

    async with durable.open_engine(path, [crowd, urgent]) as engine:
        await engine.start("crowd", crowd).priority(priority)
        while min(turns) < 2:
            await trio.sleep(0.01)
        handle = await engine.start("urgent", urgent).priority(10)
        seconds, done = await handle.result(), True
    return seconds


def report_urgent_step():
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        plain, gated = trio.run(time_urgent_step, one, 5), trio.run(time_urgent_step, other, 0)
    ratio = plain / gated
    print(f"Ten yields of a durable step of priority 10, beside {BUSY_STEPS} busy steps")
    print(f"  {plain * 1e3:.0f} ms with those at priority 5, and {gated * 1e3:.1f} ms at 0")
    print(f"  {ratio:.0f}x quicker (target: at least 20x, {verdict(ratio >= 20)})")


def switch_cost(gated, jobs, switches, *, priorities=(5,), switch=trio.lowlevel.checkpoint):
    """Return CPU seconds per switch, leaving out the starting and ending of the tasks."""
    everyone_started = trio.Event()
    waiting, count, began, ended = jobs, -2 * jobs, 0.0, 0.0

    async def spin():
        nonlocal waiting, count, began, ended
        waiting -= 1
        if not waiting:
            everyone_started.set()
        await everyone_started.wait()
        while count < switches:
            count += 1
            if count == 0:
                began = time.process_time()
            elif count == switches:
                ended = time.process_time()
            await switch()

    gc.collect()
    run_tasks(gated, [(spin, priorities[n % len(priorities)]) for n in range(jobs)])
    return (ended - began) / switches


def switch_ratio(label, jobs, switches, rounds, **options):
    pairs = [
        (
            switch_cost(False, jobs, switches),
            switch_cost(True, jobs, switches, **options),
        )
        for _ in range(rounds)
    ]
    ratio = statistics.median(gated / plain for plain, gated in pairs)
    plain, gated = (statistics.median(side) * 1e6 for side in zip(*pairs, strict=True))
    print(f"  {label:<26} plain {plain:5.1f} us, gated {gated:5.1f} us: {ratio:.2f}x")
    return ratio


def report_switches():
    print("A gated switch, in plain trio checkpoints")
    few = switch_ratio("1,000 jobs", 1000, 40_000, 21)
    many = switch_ratio("100,000 jobs", 100_000, 300_000, 3)
    switch_ratio("1 job", 1, 10_000, 3)
    mixed = switch_ratio("1,000 jobs, 3 priorities", 1000, 40_000, 21, priorities=(2, 5, 8))
    switch_ratio("yield_now, 1 job", 1, 20_000, 3, switch=yield_now)
    print(f"  target: at most 2x at one priority, {verdict(few <= 2)}")
    print(f"  target: at most 2x across busy priorities, {verdict(mixed <= 2)}")
    print(f"  target: no more with 100,000, {verdict(many <= few)}")


def report_pair(label, plain, managed, number):
    costs = [
        [timeit.timeit(fn, timer=time.process_time, number=number) for fn in (plain, managed)]
        for _ in range(5)
    ]
    plain_cost, cost = (min(side) / number * 1e6 for side in zip(*costs, strict=True))
    print(f"  {label:<26} plain {plain_cost:7.2f} us, here {cost:5.2f} us", end=": ")
    print(f"{cost / plain_cost:.3f}x")


def report_memory():
    print("Getting a buffer and giving it back, as a multiple of plain allocation (below 1 helps)")
    for size, number in [(64, 50_000), (4096, 50_000), (65_536, 20_000), (1 << 20, 2000)]:
        arena, pool = Arena(size), Pool(lambda size=size: bytearray(size))

        def plain(size=size):
            bytearray(size)[0] = 1

        def from_arena(size=size, arena=arena):
            arena.alloc(size)[0] = 1
            arena.reset()

        def from_pool(pool=pool):
            buffer = pool.acquire()
            buffer[0] = 1
            pool.release(buffer)

        report_pair(f"arena, {size:,} bytes", plain, from_arena, number)
        report_pair(f"pool, {size:,} bytes", plain, from_pool, number)


def main():
    report_wake_up()
    report_urgent_step()
    report_switches()
    report_memory()


if __name__ == "__main__":
    main()
