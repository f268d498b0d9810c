"""What the checks of workflow code cost: CPU time with them, over CPU time without."""

import operator
import statistics
import subprocess
import sys
import tempfile
import time
from uuid import uuid4

import trio

import trio_durable as durable
from trio_durable._workflow import checks

from . import orders
from .support import amend_model, amend_order, each
from .support import amendments as building
from .values import Order, OrderModel, make_order

ROUNDS, WORKFLOWS = 30, 10


@durable.function(name="given")
async def amendments(ctx: durable.Context, order: Order) -> None:
    for _ in range(orders.STEPS):
        order = await ctx.run(amend_order, order)


@durable.function
async def model_amendments(ctx: durable.Context, order: OrderModel) -> None:
    for _ in range(orders.STEPS):
        order = await ctx.run(amend_model, order)


def cost_of(line):
    return round(line.price * line.quantity, 2)


@durable.function
async def computing(ctx: durable.Context) -> None:
    """Nothing but Python's own calls, which is the worst case."""
    for _ in range(5):
        lines = sorted(make_order(100).lines, key=cost_of)
        sum(cost_of(line) for line in lines if line.sku.startswith("SKU"))


WORKLOADS = {
    "orders of 10 lines": (amendments, orders.first("order", 10)),
    "orders of 100 lines": (amendments, orders.first("order", 100)),
    "models of 10 lines": (model_amendments, orders.first("model", 10)),
    "orders of 10 lines, built in the workflow": (building, "order", "10", orders.STEPS),
    "a workflow that only computes": (computing,),
}


async def serve(checked):
    """For each workload that is named on standard input, print the CPU seconds that it took."""
    if not checked:
        checks._BY_PROFILE, checks._install = False, lambda: None
    with tempfile.TemporaryDirectory() as store:
        async with durable.open_engine(
            store, [amendments, model_amendments, building, computing]
        ) as engine:
            while name := (await trio.to_thread.run_sync(sys.stdin.readline)).strip():
                began = time.process_time()
                await each(WORKFLOWS, lambda _: engine.run(uuid4().hex, *WORKLOADS[name]))
                print(time.process_time() - began, flush=True)


def main():
    # A process each, as sys.monitoring can't be taken back out. They take turns, round by round.
    command = [sys.executable, "-m", __name__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*command, "checked"], **pipes) as checked,
        subprocess.Popen(command, **pipes) as unchecked,
    ):
        for name in WORKLOADS:
            seconds = {checked: [], unchecked: []}
            for _ in range(ROUNDS):
                for process, taken in seconds.items():
                    print(name, file=process.stdin, flush=True)
                    taken.append(float(process.stdout.readline()))
            ratio = statistics.median(map(operator.truediv, *seconds.values()))
            print(f"CPU with the checks over CPU without, {name}: {ratio:.2f}")


if __name__ == "__main__":
    trio.run(serve, "checked" in sys.argv)
