"""Count primes on every core, while an urgent request overtakes the backlog.

Each range is a job of low priority, which writes its findings into an arena that all the processes
share. A question that arrives later is answered after only the ranges that had already begun.
"""

import math
import time

import trio

from trio_durable.scheduling import Arena, open_process_scheduler

LIMIT = 1_000_000
RANGE = 2500


def is_prime(n: int) -> bool:
    return n > 1 and all(n % divisor for divisor in range(2, math.isqrt(n) + 1))


def mark_primes(table: Arena, start: int, count: int) -> int:
    """Set a byte of the table for each number, and return how many of them are prime."""
    flags = table.view(start, count)
    flags[:] = bytes(map(is_prime, range(start, start + count)))
    return sum(flags)


functions = [is_prime, mark_primes]


async def main() -> None:
    with Arena(LIMIT, shared=True) as table:
        async with open_process_scheduler("__main__:functions") as scheduler:
            began = time.perf_counter()
            ranges = [
                scheduler.spawn(mark_primes, table, start, RANGE, priority=1)
                for start in range(0, LIMIT, RANGE)
            ]
            print(f"Queued {len(ranges)} ranges for {len(scheduler.pids)} processes")
            await ranges[0].result()

            asked = time.perf_counter()
            answer = await scheduler.run(is_prime, 2**31 - 1, priority=9)
            print(
                f"Is 2**31 - 1 prime? {answer}, after {time.perf_counter() - asked:.3f} s, "
                f"with {scheduler.statistics().jobs} ranges still to do"
            )

            total = sum([await job.result() for job in ranges])
            print(f"{total} primes below {LIMIT}, after {time.perf_counter() - began:.3f} s")
        print("The largest is", bytes(table.view(0, LIMIT)).rindex(1))


if __name__ == "__main__":  # Each process imports this file, and must not run it.
    trio.run(main)
