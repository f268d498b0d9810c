"""The upgrades from each stored format to the next, in order.

Only a worker and ``trio-durable upgrade`` ask for them. A store applies them on opening, in the one
transaction that also records the new format and shuts out the code of older releases. So a store is
upgraded whole or not at all.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from .._errors import StoreError
from .._records.execution import FORMAT
from . import format2, format3
from .cipher import Cipher
from .encryption import EncryptingTransaction, enrol, read_keyring
from .interface import Transaction

_logger = logging.getLogger("trio_durable")


class Upgrade(NamedTuple):
    """The changes to records and items that one format needs.

    ``apply`` is a generator that has the store to itself. It yields after each page of work and
    keeps no `Execution` across a yield, which lets the store free what it holds in memory. It sees
    plain keys and values, in an encrypted store too.
    """

    to_format: int
    summary: str
    apply: Callable[[Transaction], Iterator[None]]


UPGRADES: tuple[Upgrade, ...] = (
    Upgrade(2, "naming the holders of limits.", format2.upgrade),
    Upgrade(3, "indexing executions, and converting old waiters and messages.", format3.upgrade),
)


def needed(found: int, *, store: str) -> StoreError:
    """The error for a store of an older format, to a process that may not upgrade it."""
    return StoreError(
        f"Can't use {store}: it is in format {found}, and this release reads format {FORMAT}. Stop "
        "the older release's workers, then run `trio-durable upgrade` or start a worker of this "
        "release. Nothing was changed."
    )


def upgrade(
    txn: Transaction, found: int, *, cipher: Cipher, spill: Callable[[], None], store: str
) -> None:
    """Bring the contents of a store from the format ``found`` to this release's.

    :param spill: Hands the changes so far to the database, uncommitted, and forgets them.
    :param store: What the log calls the store.
    :raises MissingKey: if the store is encrypted with a key that ``cipher`` lacks.
    """
    keyring = read_keyring(txn).check(cipher)
    _logger.warning(
        "Upgrading %s from format %d to %d. Older releases won't be able to use it afterwards.",
        store,
        found,
        FORMAT,
    )
    steps = [step for step in UPGRADES if step.to_format > found]
    if keyring.needed:
        enrol(txn, cipher)
        txn = encrypting = EncryptingTransaction(txn, cipher)
        if found == 2:
            seal = partial(format2.each_execution, convert=partial(format3.seal, encrypting))
            steps.insert(0, Upgrade(3, "encrypting more of each execution's record.", seal))
    for step in steps:
        _logger.warning("Format %d: %s", step.to_format, step.summary)
        for _ in chain(step.apply(txn), [None]):
            if isinstance(txn, EncryptingTransaction):
                txn.forget()
            spill()
