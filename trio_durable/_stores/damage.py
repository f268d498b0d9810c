"""What a store gives in place of an execution whose record can't be read.

One bad record must not stop a query that serves many executions, and an operator must be able to
find it and remove it. So the store answers with a blocked stand-in, which `terminate` and then
`purge` remove like any other execution.
"""

import logging
from functools import lru_cache

from .._records import keys
from .._records.execution import ANY_VERSION, Execution, Status
from .interface import Reader

_logger = logging.getLogger("trio_durable")

ORIGINAL = b"!"
"""Under `keys.of(serial, ...)`: the bytes that a stand-in replaced, kept for a repair by hand."""

# No function has this name, so no worker can claim a stand-in.
_NO_FUNCTION = ""
_CHUNKS_PER_SCAN = 16


def stand_in(reader: Reader, id: str, serial: bytes, detail: str) -> Execution:
    """A blocked execution with the id and serial of a damaged one. The damage is logged once.

    ``detail`` completes "its record ...". All that only the record knew is gone, the link to a
    parent included. The journal can still be read, and ending the stand-in frees its permits and
    cancels its children.
    """
    reason = (
        f"its record in the store is damaged: it {detail}; restore a backup, or terminate the "
        "execution and purge it"
    )
    report(f"Execution {id!r} is blocked: {reason}", serial)
    # A serial begins with the time of creation, in nanoseconds.
    created_at = int.from_bytes(serial[:8]) / 1e9
    return Execution(
        id=id,
        serial=serial,
        token=bytes(16),
        function=_NO_FUNCTION,
        version=ANY_VERSION,
        target="",
        priority=0,
        status=Status.BLOCKED,
        created_at=created_at,
        starts_at=created_at,
        updated_at=created_at,
        epoch=1,
        position=_journal_length(reader, serial),
        blocked_reason=reason,
        # It may have some, and only a count above zero makes its end look for them.
        cleanups=1,
    )


def is_stand_in(execution: Execution) -> bool:
    """Whether an execution replaces a damaged one. It must never be queued, resumed or forked."""
    return execution.function == _NO_FUNCTION


@lru_cache(maxsize=4096)
def report(message: str, subject: bytes) -> None:
    """Log damage as an error, once in this process for each message about a serial or key."""
    _logger.error("%s", message)


def _journal_length(reader: Reader, serial: bytes) -> int:
    prefix = keys.of(serial, keys.JOURNAL)
    last = b""
    while page := reader.salvage(prefix, after=last, limit=_CHUNKS_PER_SCAN):
        last = page[-1][0]
    return int.from_bytes(last)
