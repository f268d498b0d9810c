"""Purging, one bounded commit after another."""

import functools
import logging

from .._commit.batcher import Batcher
from .._errors import StoreError
from .._stores.interface import CommitInDoubt, Unavailable
from .._transitions.purge import FULL_BATCH, Purged, purge

logger = logging.getLogger("trio_durable")

_LINES_PER_PURGE = 10


async def purge_older_than(batcher: Batcher, seconds: float) -> Purged:
    """Delete what finished at least so long ago, and log what couldn't be deleted."""
    finished_by = batcher.store.now() - seconds
    size, deleted, problems = FULL_BATCH, 0, 0
    while True:
        batch = functools.partial(purge, finished_by=finished_by, size=size)
        try:
            purged = await batcher.write(batch)
        except StoreError as error:
            if size == 1 or isinstance(error, Unavailable | CommitInDoubt):
                raise
            # Deleting takes room too, and a full store has only a little in reserve.
            size = max(1, size // 4)
            continue
        size = min(size + 1, FULL_BATCH)
        deleted += purged.deleted
        for problem in purged.problems[: max(0, _LINES_PER_PURGE - problems)]:
            logger.error("%s", problem)
        problems += len(purged.problems)
        if not purged.more:
            if problems > _LINES_PER_PURGE:
                logger.error("%d more executions could not be purged", problems - _LINES_PER_PURGE)
            return purged._replace(deleted=deleted)
