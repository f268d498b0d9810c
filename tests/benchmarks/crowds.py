"""Ten times the waiters on a limit, or the children to cancel, should cost at most twelve times.

Run ``python -m tests.benchmarks.crowds [POSTGRESQL_URL]``. It reports this process's CPU time.
"""

import sys
import tempfile
import time
import uuid

import trio

import trio_durable as durable

from .support import each, increment, until_count


@durable.function
async def hold(ctx: durable.Context, wait: bool) -> None:
    async with ctx.limit("door", 1):
        await (ctx.promise("go", None) if wait else ctx.run(increment, 0))


@durable.function
async def tree(ctx: durable.Context, depth: int, width: int) -> None:
    if depth:
        await ctx.gather(*(ctx.rpc(tree, depth - 1, width) for _ in range(width)))
    else:
        await ctx.promise("never", None)


async def until_idle(engine, count):
    while True:
        counts = await engine._batcher.read(lambda reader: reader.counts())
        if counts["running"] + counts["suspended"] >= count:
            return
        await trio.sleep(0.05)


async def waiters(engine, n):
    began = time.process_time()
    await engine.start("first", hold, True)
    await until_idle(engine, 1)
    await each(n, lambda i: engine.start(str(i), hold, False), at_once=100)
    await until_idle(engine, n + 1)
    await engine.resolve("first", "go", None)
    await until_count(engine, "resolved", n + 1)
    return time.process_time() - began


async def cancel_tree(engine, depth, width):
    await engine.start("root", tree, depth, width)
    await until_idle(engine, depth * width + 1)
    began = time.process_time()
    await engine.cancel("root")
    await until_count(engine, "cancelled", depth * width + 1)
    return time.process_time() - began


async def cancel_deep(engine, n):
    return await cancel_tree(engine, n, 1)


async def cancel_wide(engine, n):
    return await cancel_tree(engine, 1, n)


async def cost(job, n, url, options):
    with tempfile.TemporaryDirectory() as directory:
        store = f"{url}?schema=crowd_{uuid.uuid4().hex}" if url else directory
        async with durable.open_engine(store, [hold, tree], **options) as engine:
            return await job(engine, n)


def main(url=None):
    for job, n in {waiters: 200, cancel_deep: 100, cancel_wide: 500}.items():
        # By default a small crowd lingers in memory, and only a large one has to be loaded again.
        for case, options in {"by default": {}, "with linger=0": {"linger": 0}}.items():
            small, large = (trio.run(cost, job, size, url, options) for size in (n, 10 * n))
            name = f"{job.__name__.replace('_', ' ')}, from {n}, {case}"
            print(f"  {name}: {large / small:.1f} times, {large / n * 100:.2f} ms each")


if __name__ == "__main__":
    main(*sys.argv[1:])
