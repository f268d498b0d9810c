"""A user's kind of value: an order that each step is passed, and returns changed."""

import dataclasses

from .values import make_order, make_order_model

STEPS = 10
MAKERS = {"order": make_order, "model": make_order_model}


def changed(order):
    customer = str(int(order.customer) + 1)
    if dataclasses.is_dataclass(order):
        return dataclasses.replace(order, customer=customer)
    return order.model_copy(update={"customer": customer})


def first(kind, lines):
    order = MAKERS[kind](int(lines))
    order.customer = "0"
    return order
