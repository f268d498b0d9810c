"""Brings the data of an older format up to date.

The format is recorded twice. The signature, inside the database, is the truth: it changes in the
same commit as the data. The marker file is what older releases read, so it changes first. A process
that is killed in between leaves the old data whole, for the next opening to upgrade.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import lmdb

from ..._records.execution import FORMAT
from .. import format3, upgrades
from ..interface import CommitInDoubt, Tickets
from . import layout
from .failures import damaged, too_new
from .files import DATA, write_marker
from .transaction import Cache, LmdbTransaction


def stored_format(env: lmdb.Environment, path: Path) -> int:
    """The format of the data, if this release can use it."""
    with env.begin() as txn:
        found = layout.format_in(txn.get(layout.SIGNATURE))
    if found is None:
        raise damaged(path, f"{DATA} is overwritten or another application's")
    if found > FORMAT:
        raise too_new(path, found)
    return found


def bring_up_to_date(
    env: lmdb.Environment,
    path: Path,
    write_transaction: Callable[[], AbstractContextManager["lmdb.Transaction[bytes]"]],
) -> None:
    """Upgrade the data if it needs that. The marker must name this release's format by now.

    If the upgrade fails, the marker is put back, so that the older release can go on.
    """
    found = stored_format(env, path)
    if found == FORMAT:
        return
    try:
        with write_transaction() as txn:
            _regroup_records(txn)
            # No process has data of an older format open by now, so every worker is dead.
            view = LmdbTransaction(txn, path, time.time(), Tickets(), Cache(), lambda _: False)
            upgrades.upgrade(view, found, spill=view.spill, store=f"the store at {path}")
            view.flush()
            txn.put(layout.SIGNATURE, layout.signature(FORMAT))
    except CommitInDoubt:
        raise
    except Exception:
        write_marker(path, found)
        raise


def _regroup_records(txn: "lmdb.Transaction[bytes]") -> None:
    cursor, start = txn.cursor(), layout.RECORDS
    while cursor.set_range(start) and (key := cursor.key()).startswith(layout.RECORDS):
        if (record := layout.unseal(key, cursor.value())) is not None:
            txn.put(key, layout.seal(key, format3.regrouped(record)))
        start = key + b"\0"
