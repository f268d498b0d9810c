"""The process scheduler beside `concurrent.futures.ProcessPoolExecutor` of the same size.

Run it with ``python -m tests.benchmarks.process_scheduler``. Both sides have started their
processes before the timing begins, and alternate. Times are wall time, and need two free cores.
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import trio

from trio_durable.scheduling import open_process_scheduler

SIZE = 2
ROUNDS = 5
FUNCTIONS = "tests.benchmarks.process_scheduler:functions"


def tiny(n: int) -> int:
    return n + 1


async def tiny_async(n: int) -> int:
    return n + 1


def compute(rounds: int) -> int:
    return sum(n * n for n in range(rounds))


def busy(seconds: float) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        compute(100)


async def busy_async(seconds: float) -> None:
    busy(seconds)


functions = [tiny, tiny_async, compute, busy, busy_async]


async def all_on_scheduler(scheduler, fn, argument, count):
    began = time.perf_counter()
    for job in [scheduler.spawn(fn, argument) for _ in range(count)]:
        await job.result()
    return time.perf_counter() - began


def all_on_executor(executor, fn, argument, count):
    began = time.perf_counter()
    for future in [executor.submit(fn, argument) for _ in range(count)]:
        future.result()
    return time.perf_counter() - began


async def urgent_on_scheduler(scheduler, background, urgent):
    backlog = [scheduler.spawn(background, 0.002) for _ in range(1000)]
    await trio.sleep(0.05)
    began = time.perf_counter()
    await scheduler.run(urgent, 0, priority=10)
    took = time.perf_counter() - began
    for job in backlog:
        job.cancel()
    while scheduler.statistics().jobs:
        await trio.sleep(0.01)
    return took


def urgent_on_executor(executor):
    for _ in range(1000):
        executor.submit(busy, 0.002)
    time.sleep(0.05)
    return all_on_executor(executor, tiny, 0, 1)


def report(label, pairs, target=None):
    ratio = statistics.median(slow / fast for slow, fast in pairs)
    slow, fast = (statistics.median(side) * 1e3 for side in zip(*pairs, strict=True))
    met = target and f" (target: at least {target}x, {'met' if ratio >= target else 'MISSED'})"
    print(f"  {label:<12} {slow:7.1f} ms against {fast:6.1f} ms: {ratio:.2f}x{met or ''}")


async def measure(executor):
    async with (
        open_process_scheduler(FUNCTIONS, size=SIZE) as scheduler,
        open_process_scheduler(FUNCTIONS, size=1) as single,
    ):
        print("10,000 tiny jobs: the executor against the scheduler")
        for label, fn, target in [("def", tiny, 1.5), ("async def", tiny_async, 1.5)]:
            pairs = [
                (
                    all_on_executor(executor, tiny, 0, 10_000),
                    await all_on_scheduler(scheduler, fn, 0, 10_000),
                )
                for _ in range(ROUNDS)
            ]
            report(label, pairs, target)

        print("CPU-bound jobs: one process against two")
        pairs = [
            [await all_on_scheduler(each, compute, 500_000, 40) for each in (single, scheduler)]
            for _ in range(ROUNDS)
        ]
        report("def", pairs, 1.8)

        print("An urgent job behind 1,000 of 2 ms: the executor against the scheduler")
        for label, background, urgent in [
            ("def", busy, tiny),
            ("async def", busy_async, tiny_async),
        ]:
            pairs = [
                (
                    urgent_on_executor(executor),
                    await urgent_on_scheduler(scheduler, background, urgent),
                )
                for _ in range(ROUNDS)
            ]
            report(label, pairs, 50)


def main():
    with ProcessPoolExecutor(SIZE, multiprocessing.get_context("spawn")) as executor:
        all_on_executor(executor, busy, 0.05, 4 * SIZE)
        trio.run(measure, executor)


if __name__ == "__main__":
    main()
