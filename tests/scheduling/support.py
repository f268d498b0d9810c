import time

import trio
import trio.testing
from hypothesis import settings

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def run_virtual(fn, *args):
    return trio.run(fn, *args, clock=trio.testing.MockClock(autojump_threshold=0))


def compute(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


async def note(log, label, times=1):
    for _ in range(times):
        log.append(label)
        await trio.lowlevel.checkpoint()


async def tick(log, label="tick"):
    while True:
        log.append(label)
        await trio.sleep(1)


async def give(value, after=0):
    await trio.sleep(after)
    return value


async def fail(after=0):
    await trio.sleep(after)
    raise ValueError("broken")
