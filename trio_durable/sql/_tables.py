"""The two tables in the application's database. Their layout is in docs/sql.md."""

from datetime import UTC, datetime

import sqlalchemy as sa
from sqlalchemy import orm

metadata = sa.MetaData()

receipts = sa.Table(
    "durable_receipts",
    metadata,
    # The call's idempotency key, and its step: changed code may make another call in that place.
    sa.Column("call", sa.Text, primary_key=True),
    sa.Column("step", sa.Text, primary_key=True),
    sa.Column("store", sa.Text, nullable=False),
    sa.Column("execution_id", sa.Text, nullable=False),
    # A digest of the execution's token, which tells it from a later run under the same id.
    sa.Column("run", sa.Text, nullable=False),
    # Null only until the step's code has returned, which no other transaction should ever see.
    sa.Column("result", sa.LargeBinary),
    sa.Column("check_at", sa.DateTime(timezone=True), nullable=False),
    sa.Index("durable_receipts_to_check", "store", "check_at"),
)

outbox = sa.Table(
    "durable_outbox",
    metadata,
    # The order of the rows. SQLite uses a number again after a delete, so `key` names a row.
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("execution_id", sa.Text, nullable=False),
    sa.Column("payload", sa.LargeBinary, nullable=False),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    # A row waits while `failed_at` is null. `failures` tells a second try from the first.
    sa.Column("failed_at", sa.DateTime(timezone=True)),
    sa.Column("failures", sa.Integer, nullable=False, default=0),
    sa.Column("error", sa.Text),
    sa.Index("durable_outbox_waiting", "failed_at", "id"),
)


class OutboxRow(orm.registry(metadata=metadata).generate_base()):  # type: ignore[misc]
    """Mapped, since `Session.add` is the one write that is a plain call on an `AsyncSession`."""

    __table__ = outbox


def timestamp(seconds: float) -> datetime:
    """Unix time as the tables hold it. SQLite drops the zone, so it is always UTC."""
    return datetime.fromtimestamp(seconds, UTC)
