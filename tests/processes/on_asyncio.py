"""Steps and dependencies for a worker that is given --loop and --threads."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager

import trio_durable as durable

from .flows import effect

only_one = threading.Lock()


@asynccontextmanager
async def dependencies():
    task = asyncio.current_task()
    yield [task]
    effect("closed", task is asyncio.current_task())


async def broken():
    raise ConnectionError("no database")


@durable.function
async def shares_the_loop(info: durable.Info) -> bool:
    return info.dependency(asyncio.Task).get_loop() is asyncio.get_running_loop()


@durable.function
def alone() -> bool:
    if not only_one.acquire(blocking=False):
        return False
    time.sleep(0.02)
    only_one.release()
    return True


@durable.function
async def take_turns(ctx: durable.Context) -> bool:
    return all(await ctx.gather(*(ctx.run(alone) for _ in range(5))))


functions = [shares_the_loop, take_turns]
