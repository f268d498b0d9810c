"""What storing a value and reading it back costs, beside pickle. The engine's benchmarks pass
these orders too."""

import dataclasses
import pickle
import time
import timeit
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pydantic

from trio_durable._values import Codec


@dataclasses.dataclass
class Line:
    sku: str
    quantity: int
    price: Decimal
    note: str | None


@dataclasses.dataclass
class Order:
    id: uuid.UUID
    placed_at: datetime
    customer: str
    lines: list[Line]


class LineModel(pydantic.BaseModel):
    sku: str
    quantity: int
    price: Decimal
    note: str | None


class OrderModel(pydantic.BaseModel):
    id: uuid.UUID
    placed_at: datetime
    customer: str
    lines: list[LineModel]


def make_order(lines, order=Order, line=Line):
    return order(
        id=uuid.UUID("8f14e45f-ceea-467f-a0e6-1c3b5d9e7a21"),
        placed_at=datetime(2030, 6, 1, 9, 30, 15, 123456, tzinfo=UTC),
        customer="customer-1017",
        lines=[
            line(
                sku=f"SKU-{number:05}",
                quantity=number % 7 + 1,
                price=Decimal(1999 + 37 * number).scaleb(-2),
                note=None if number % 3 else "Wrap as a gift",
            )
            for number in range(lines)
        ],
    )


def make_order_model(lines):
    return make_order(lines, OrderModel, LineModel)


def report(label, value, number):
    shape = Codec().shape(type(value))
    assert shape.decode(shape.encode(value)) == value
    trips = lambda: pickle.loads(pickle.dumps(value)), lambda: shape.decode(shape.encode(value))
    costs = [
        [timeit.timeit(trip, timer=time.process_time, number=number) for trip in trips]
        for _ in range(150)
    ]
    pickled, stored = (min(side) / number * 1e6 for side in zip(*costs, strict=True))
    print(f"  {label:<22} pickle {pickled:7.1f} us, here {stored:6.1f} us: {stored / pickled:.2f}x")


def main():
    print("Encoding an order and decoding it, as a multiple of pickle's time (below 1 is quicker)")
    for kind, make in [("dataclass", make_order), ("pydantic", make_order_model)]:
        for lines in (10, 100):
            report(f"{kind}, {lines} lines", make(lines), 1000 // lines)


if __name__ == "__main__":
    main()
