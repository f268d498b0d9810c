"""Purging, one bounded commit after another."""

import functools
import logging

from .._commit.batcher import Batcher
from .._errors import StoreError
from .._stores.interface import CommitInDoubt, Unavailable
from .._transitions.purge import FULL_BATCH, Purged, postpone, purge

logger = logging.getLogger("trio_durable")

_LINES_PER_PURGE = 10


async def purge_older_than(batcher: Batcher, seconds: float) -> Purged:
    """Delete what finished at least so long ago, and log what couldn't be deleted."""
    finished_by = batcher.store.now() - seconds
    size, deleted, problems = FULL_BATCH, 0, 0
    while True:
        try:
            purged = await batcher.write(
                functools.partial(purge, finished_by=finished_by, size=size)
            )
        except (Unavailable, CommitInDoubt):
            raise
        except StoreError as error:
            # One of them may be to blame. And deleting takes room, which a full store lacks.
            if size == 1:
                name = await batcher.write(lambda txn: postpone(txn, finished_by))
                if name is None:
                    raise
                if (problems := problems + 1) <= _LINES_PER_PURGE:
                    logger.error("the purge of execution %r is held up: %s", name, error)
            size = max(1, size // 4)
            continue
        size = min(size + 1, FULL_BATCH)
        deleted += purged.deleted
        if not purged.more:
            if problems > _LINES_PER_PURGE:
                logger.error("%d more executions could not be purged", problems - _LINES_PER_PURGE)
            return purged._replace(deleted=deleted)
