"""How long a receipt is kept.

A receipt goes once the store shows that its call can never run again: the execution has resolved,
continued as new or been purged. A rejected or cancelled one may yet be retried. No waiting time is
involved, because a worker that comes late asks the store before it runs any code: see `_step`.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from .._errors import StoreError
from .._records.execution import Execution, Status
from .._records.keys import digest
from .._stores.damage import is_stand_in
from .._stores.interface import Reader
from ._connections import begin
from ._keys import Keys
from ._tables import receipts, timestamp

PAGE = 200
FIRST_CHECK_SECONDS = 60
_RECHECK_SECONDS = 3600
# Enough of a result to tell which key encrypted it.
_HEAD_BYTES = 8


def run_of(execution: Execution) -> str:
    """Stands for the execution's token, which must not leave the store."""
    return digest("receipts", execution.token).hex()


def is_for(call: str, step: str) -> sa.ColumnElement[bool]:
    """Selects one receipt."""
    return sa.and_(receipts.c.call == call, receipts.c.step == step)


def due(engine: sa.Engine, store: str, now: float) -> Sequence[Any]:
    """A page of the store's receipts that it is time to look at."""
    c = receipts.c
    head = sa.func.substr(c.result, 1, _HEAD_BYTES, type_=sa.LargeBinary).label("head")
    page = sa.select(c.call, c.step, c.execution_id, c.run, head).limit(PAGE)
    with engine.connect() as connection:
        return connection.execute(page.where(c.store == store, c.check_at <= timestamp(now))).all()


def still_needed(page: Sequence[Any], reader: Reader) -> list[bool]:
    """For each receipt, whether its call could run again."""
    executions = {id: reader.execution(id) for id in {row.execution_id for row in page}}
    return [_may_run_again(executions[row.execution_id], row.run) for row in page]


def _may_run_again(execution: Execution | None, run: str) -> bool:
    if execution is None or execution.status is Status.RESOLVED:
        return False
    return is_stand_in(execution) or run_of(execution) == run


def sweep(
    engine: sa.Engine, keys: Keys, page: Sequence[Any], needed: Sequence[bool], now: float
) -> None:
    """Delete the receipts that aren't needed, and bring the others under the newest key."""
    kept = [row for row, keep in zip(page, needed, strict=True) if keep]
    spent = [row.call for row, keep in zip(page, needed, strict=True) if not keep]
    later = receipts.update().values(check_at=timestamp(now + _RECHECK_SECONDS))
    with engine.connect() as connection, begin(connection) as transaction:
        connection.execute(receipts.delete().where(receipts.c.call.in_(spent)))
        connection.execute(later.where(receipts.c.call.in_([row.call for row in kept])))
        for row in kept:
            if row.head and keys.is_stale(row.head):
                _encrypt_again(connection, keys, row.call, row.step)
        transaction.commit()


def _encrypt_again(connection: sa.Connection, keys: Keys, call: str, step: str) -> None:
    stored = connection.scalar(sa.select(receipts.c.result).where(is_for(call, step)))
    # One that can't be read still keeps its step from running twice.
    with suppress(StoreError):
        if stored is not None:
            result = keys.encrypt(keys.decrypt(stored, call, step), call, step)
            connection.execute(receipts.update().where(is_for(call, step)).values(result=result))
