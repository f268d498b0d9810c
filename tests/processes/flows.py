"""Workflows for real processes. Their steps leave a line in the file that EFFECTS names."""

import ctypes
import os
import random
import signal
import sys
import time
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

import trio_durable as durable


def effect(*words):
    descriptor = os.open(os.environ["EFFECTS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{os.getpid()} {' '.join(map(str, words))}\n".encode())
    os.close(descriptor)


@durable.function
async def add(info: durable.Info, n: int, pause: float = 0) -> int:
    effect(info.execution_id, n, time.time())
    await trio.sleep(random.uniform(0, pause))
    return n + 1


@durable.function
async def branches(ctx: durable.Context, length: int) -> list[int]:
    async def branch(first):
        n = first
        while n < first + length:
            n = await ctx.run(add, n, 0.02)
        return n

    return await ctx.gather(*(partial(branch, first) for first in (0, 1000, 2000)))


@durable.function
async def chain(ctx: durable.Context, length: int, pause: float = 0) -> int:
    n = 0
    for _ in range(length):
        n = await ctx.run(add, n, pause)
    return n


@durable.function
def wait_in_thread(path: str) -> int:
    effect("waiting")
    while not os.path.exists(path):
        time.sleep(0.01)
    return os.getpid()


@durable.function
async def wait_on_loop(path: str) -> int:
    effect("waiting")
    while not os.path.exists(path):
        await trio.sleep(0.01)
    return os.getpid()


@durable.function
async def refund() -> None:
    effect("refund")


@durable.function
async def guarded(ctx: durable.Context) -> str:
    try:
        await ctx.run(add, 0)
        return await ctx.promise("go", str)
    finally:
        with trio.CancelScope(shield=True):
            await ctx.run(refund)


@durable.function
async def poison() -> None:
    await trio.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


@durable.function
def hold_the_gil_once(path: str) -> int:
    """The first run waits in C, with the GIL, until the named pipe at this path has a writer."""
    effect("began")
    with suppress(FileExistsError):
        os.mkfifo(path)
        ctypes.PyDLL(None).open(path.encode(), os.O_RDONLY)
    return os.getpid()


@durable.function
async def greet(info: durable.Info) -> str:
    return info.dependency(str)


@asynccontextmanager
async def dependencies():
    yield ["hello"]
    effect("closed")


functions = [
    branches,
    chain,
    wait_in_thread,
    wait_on_loop,
    guarded,
    poison,
    greet,
    hold_the_gil_once,
]


async def main(store, id, name, *numbers):
    async with durable.open_engine(store, functions) as engine:
        print("ready", flush=True)
        print("result", await engine.run(id, name, *map(int, numbers)), flush=True)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
