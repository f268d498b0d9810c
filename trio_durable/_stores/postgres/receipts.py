"""How a writer learns whether a commit took place when its answer was lost.

Each commit stamps the writer's row with a rising number. Asking voids that number unless it is
there already, so the answer stays true even if the lost commit reaches the server later. The
status of a transaction id wouldn't do: a server that has crashed can give the same id out again.
"""

from ..._records.execution import FORMAT
from ..interface import CommitInDoubt
from .connection import Connection, Statement
from .connector import NOW, WRITING, Connector

_KEEP_SECONDS = 7 * 86_400

# A number that was voided becomes NULL, which the column refuses.
_STAMP = f"""
INSERT INTO {{s}}.receipts AS receipt VALUES ($1::text, $2::int8, true, {NOW}, {FORMAT})
ON CONFLICT (writer) DO UPDATE SET
    batch = CASE WHEN receipt.batch < excluded.batch THEN excluded.batch END,
    committed = true, written_at = excluded.written_at
"""
_ASK = f"""
INSERT INTO {{s}}.receipts AS receipt VALUES ($1::text, $2::int8, false, {NOW}, {FORMAT})
ON CONFLICT (writer) DO UPDATE SET
    batch = greatest(receipt.batch, excluded.batch),
    committed = receipt.committed AND receipt.batch >= excluded.batch,
    written_at = excluded.written_at
RETURNING committed
"""
_FORGET_OLD = f"""
DELETE FROM {{s}}.receipts WHERE writer IN (
    SELECT writer FROM {{s}}.receipts WHERE written_at < {NOW} - $1::int8 FOR UPDATE SKIP LOCKED)
"""


class Receipts:
    """The numbered commits of one writer."""

    def __init__(self, connector: Connector, writer: str) -> None:
        self._connector = connector
        self._writer = writer
        self._batch = 0
        self._stamped_at = 0.0

    def stamp(self) -> list[Statement]:
        """The statements that number the next commit."""
        self._batch += 1
        self._stamped_at = self._connector.now()
        stamp = (_STAMP, self._writer, self._batch)
        return [stamp, (_FORGET_OLD, _KEEP_SECONDS)] if self._batch == 1 else [stamp]

    def committed(self, connection: Connection) -> bool:
        """Whether the latest commit took place. If it didn't, it never will."""
        ask = (_ASK, self._writer, self._batch)
        [(committed,)], _ = self._connector.begin(connection, WRITING, ask, ("COMMIT",))
        if not committed and self._connector.now() - self._stamped_at > _KEEP_SECONDS:
            raise CommitInDoubt("Its receipt would have been deleted by now.")
        return bool(committed)
