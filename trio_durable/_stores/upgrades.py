"""The upgrades from each stored format to the next, in order.

A store applies them on opening, in the one transaction that also records the new format and shuts
out the code of older releases. So a store is upgraded whole or not at all.
"""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._records.execution import FORMAT
from . import format2, format3
from .interface import Transaction

_logger = logging.getLogger("trio_durable")


class Upgrade(NamedTuple):
    """The changes to records and items that one format needs.

    ``apply`` is a generator that has the store to itself. It yields after each page of work and
    keeps no `Execution` across a yield, which lets the store free what it holds in memory. It sees
    values as they are stored, below any encryption.
    """

    to_format: int
    summary: str
    apply: Callable[[Transaction], Iterator[None]]


UPGRADES: tuple[Upgrade, ...] = (
    Upgrade(2, "indexing every execution, and naming the holders of limits.", format2.upgrade),
    Upgrade(3, "naming the error of each rejected execution.", format3.upgrade),
)


def upgrade(txn: Transaction, found: int, *, spill: Callable[[], None], store: str) -> None:
    """Bring the contents of a store from the format ``found`` to this release's.

    :param spill: Hands the changes so far to the database, uncommitted, and forgets them.
    :param store: What the log calls the store.
    """
    _logger.warning(
        "Upgrading %s from format %d to %d. Older releases won't be able to use it afterwards.",
        store,
        found,
        FORMAT,
    )
    for step in UPGRADES:
        if step.to_format > found:
            _logger.warning("Format %d: %s", step.to_format, step.summary)
            for _ in step.apply(txn):
                spill()
            spill()
