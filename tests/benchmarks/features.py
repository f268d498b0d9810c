"""What deferred durability gains, and what encryption, a request and a replay cost, on LMDB."""

import base64
import os
import statistics
import tempfile
from uuid import uuid4

import trio

import trio_durable as durable

from . import orders
from .support import amendments, chain, each, seconds, until_count

ROUNDS = 5


@durable.function
async def counter(ctx: durable.Context) -> None:
    total = 0

    async def add(amount: int) -> int:
        nonlocal total
        total += amount
        return total

    async with ctx.serve(add):
        await ctx.promise("end", None)


async def ratio(first, second, rounds=ROUNDS):
    """The time of one job over that of another. They take turns."""
    pairs = [(await seconds(first()), await seconds(second())) for _ in range(rounds)]
    return statistics.median(one / other for one, other in pairs)


async def measure(directory):
    functions, key = [amendments, chain, counter], base64.b64encode(os.urandom(32)).decode()
    async with (
        durable.open_engine(f"{directory}/plain", functions, linger=1) as engine,
        durable.open_engine(f"{directory}/encrypted", functions, keys=[key]) as encrypted,
    ):

        def run(*call, on=engine):
            return on.run(uuid4().hex, *call)

        def many(on):
            return each(300, lambda _: run(amendments, "order", "10", orders.STEPS, on=on))

        gain = await ratio(lambda: run(chain, 2000), lambda: run(chain, 2000, True))
        print(f"| A chain of deferred steps | {gain:.1f} times as fast as strict ones |")
        kept = await ratio(lambda: many(engine), lambda: many(encrypted))
        print(f"| Encryption, with orders of 10 lines | Keeps {kept:.0%} of the rate |")
        await engine.start("counter", counter)
        cost = await ratio(lambda: engine.ask("counter", "add", 1), lambda: run(chain, 1), 300)
        print(f"| A request to a workflow in memory | {cost:.1f} times a one-step workflow |")
        handle = await engine.start("long", chain, 10_000, True, True)
        await until_count(engine, "suspended", 2)
        await engine.resolve("long", "go", None)
        print(
            f"| Replay of 10,000 steps with an integer | {await seconds(handle.result()):.2f} s |"
        )


def main():
    with tempfile.TemporaryDirectory() as directory:
        trio.run(measure, directory)
