"""Workloads with a user's values: an order that each step is passed, and returns changed."""

import dataclasses

from .values import make_order, make_order_model

# Each is "many" or "chain", then a kind of order and its number of lines. They have fewer steps
# than those with an int, as the slower contenders would take many minutes.
WORKFLOWS, STEPS, CHAIN = 300, 10, 300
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
