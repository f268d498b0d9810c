"""Workflows in a Django project. It needs ``trio-durable[django]``, and is an installed app."""

from ._calls import Starter, client, resolve, run_pending, send, start, with_options
from ._transaction import transaction

__all__ = [
    "Starter",
    "client",
    "resolve",
    "run_pending",
    "send",
    "start",
    "transaction",
    "with_options",
]
