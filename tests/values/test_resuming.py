"""A workflow on pydantic models resumes after kill -9, from an encrypted store."""

import base64
import contextlib
import signal
import sys
from decimal import Decimal
from pathlib import Path

import pydantic
import pytest
import trio

import trio_durable as durable
from tests.programs import line_with, running

KEYS = [base64.b64encode(bytes(range(32))).decode()]
ID, MARKER = "order-in-the-clear", "written-in-confidence"


class Line(pydantic.BaseModel):
    note: str
    price: Decimal


class Order(pydantic.BaseModel):
    card: pydantic.SecretStr
    labels: set[str]
    lines: list[Line] = []


@durable.function
async def price(order: Order) -> Order:
    print("pricing", flush=True)
    return order.model_copy(update={"lines": [Line(note=MARKER, price="12.50")]})


@durable.function
async def ship(order: Order) -> Order:
    if sys.argv[2] == "stall":
        print("stalled", flush=True)
        await trio.sleep_forever()
    return order


@durable.function
async def buy(ctx: durable.Context, order: Order) -> Order:
    return await ctx.run(ship, await ctx.run(price, order))


async def main(store):
    order = Order(card=MARKER, labels={f"{MARKER} {n}" for n in range(9)})
    async with durable.open_engine(store, [buy], keys=KEYS) as engine:
        bought = await engine.run(ID, buy, order)
    assert bought == order.model_copy(update={"lines": [Line(note=MARKER, price="12.50")]})


def files_hold(directory, text):
    for path in Path(directory).rglob("*"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            if text.encode() in path.read_bytes():
                return True
    return False


@pytest.mark.slow
def test_models_survive_a_kill_and_never_reach_the_disk_in_the_clear(location, request):
    store = files = location
    if "://" in location:
        store = f"{location}&lease=2"
        [(files,)] = request.getfixturevalue("postgres_cluster").sql("SHOW data_directory")
    # The seeds give the set another order in each process.
    with running(sys.executable, "-m", __name__, store, "stall", PYTHONHASHSEED=1) as first:
        line_with(first, "stalled")
    assert first.returncode == -signal.SIGKILL
    with running(sys.executable, "-m", __name__, store, "go", PYTHONHASHSEED=2) as second:
        output = second.communicate(timeout=90)[0]
    assert second.returncode == 0 and "pricing" not in output, output
    assert files_hold(files, ID) and not files_hold(files, MARKER)


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
