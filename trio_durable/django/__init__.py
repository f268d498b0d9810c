"""Workflows in a Django project. It needs ``trio-durable[django]``, and is an installed app."""

import typing

from ._calls import Starter, client, resolve, run_pending, send, start, with_options

if typing.TYPE_CHECKING:  # It takes and gives what `function` does.
    from .._api.decorator import function as transaction
else:
    from ._calls import transaction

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
