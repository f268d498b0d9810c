"""How long a receipt is kept.

A receipt goes once the store shows that its call can never run again: the execution has resolved,
continued as new or been purged. A rejected or cancelled one may yet be retried. No waiting time is
involved, because a worker that comes late asks the store before it runs any code: see `_step`.
"""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from .._records.execution import Execution, Status
from .._records.keys import digest
from .._stores.damage import is_stand_in
from .._stores.interface import Reader
from ._connections import begin
from ._tables import receipts, timestamp

PAGE = 200
FIRST_CHECK_SECONDS = 60
_RECHECK_SECONDS = 3600


def run_of(execution: Execution) -> str:
    """Stands for the execution's token, which must not leave the store."""
    return digest("receipts", execution.token).hex()


def due(engine: sa.Engine, store: str, now: float) -> Sequence[Any]:
    """A page of the store's receipts that it is time to look at."""
    c = receipts.c
    page = sa.select(c.call, c.execution_id, c.run).limit(PAGE)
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


def sweep(engine: sa.Engine, page: Sequence[Any], needed: Sequence[bool], now: float) -> None:
    """Delete the receipts that aren't needed, and put off the next look at the others."""
    kept = [row.call for row, keep in zip(page, needed, strict=True) if keep]
    spent = [row.call for row, keep in zip(page, needed, strict=True) if not keep]
    later = receipts.update().values(check_at=timestamp(now + _RECHECK_SECONDS))
    with engine.connect() as connection, begin(connection) as transaction:
        connection.execute(receipts.delete().where(receipts.c.call.in_(spent)))
        connection.execute(later.where(receipts.c.call.in_(kept)))
        transaction.commit()
