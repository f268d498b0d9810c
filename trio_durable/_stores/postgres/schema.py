"""The tables, and how a store is recognised, made or upgraded. See docs/format-postgres.md."""

import zlib

from ..._errors import StoreError
from ..._records.execution import FORMAT
from .connection import Connection

_MARKER = "trio_durable_format"
_OLDEST_SERVER = 130000
# An advisory lock has two keys: `lock_space`, then a bucket of names or one of these. Every write
# holds WRITERS_LOCK shared, except that `write_alone` holds it exclusively.
_CREATION_LOCK = -1
WRITERS_LOCK = -2

# As format 1 had them. A new store then gets `_THIS_FORMAT`, as an upgraded one does.
_TABLES = (
    "CREATE TABLE {s}.trio_durable_format (version int8 NOT NULL)",
    "INSERT INTO {s}.trio_durable_format VALUES (1)",
    # Spare room in each page lets a journal's progress be saved without touching an index.
    """CREATE TABLE {s}.executions (
        version int8 NOT NULL, priority int8 NOT NULL, ticket int8 NOT NULL,
        id bytea PRIMARY KEY, serial bytea NOT NULL, status text COLLATE "C" NOT NULL,
        target bytea NOT NULL, function bytea NOT NULL, owner text COLLATE "C",
        record bytea NOT NULL
    ) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.02)""",
    "CREATE INDEX executions_by_serial ON {s}.executions (status, serial)",
    # An expression, or a plan made while the table is small may read all of this to find one id.
    "CREATE INDEX executions_by_id ON {s}.executions (status, (id || ''::bytea))",
    """CREATE INDEX executions_queued
        ON {s}.executions (target, function, version, priority, ticket, serial)
        WHERE status = 'queued'""",
    "CREATE INDEX executions_owned ON {s}.executions (owner) WHERE owner IS NOT NULL",
    """CREATE TABLE {s}.items (key bytea PRIMARY KEY, value bytea NOT NULL)
        WITH (autovacuum_vacuum_scale_factor = 0.02)""",
    """CREATE TABLE {s}.counts (
        slot int4 PRIMARY KEY,
        queued int8 NOT NULL, running int8 NOT NULL, suspended int8 NOT NULL, blocked int8 NOT NULL,
        resolved int8 NOT NULL, rejected int8 NOT NULL, cancelled int8 NOT NULL
    ) WITH (fillfactor = 50)""",
    "INSERT INTO {s}.counts SELECT generate_series(0, 63), 0, 0, 0, 0, 0, 0, 0",
    """CREATE TABLE {s}.workers (
        name text COLLATE "C" PRIMARY KEY, renewed_at float8 NOT NULL, term float8 NOT NULL
    )""",
    """CREATE TABLE {s}.receipts (
        writer text COLLATE "C" PRIMARY KEY, batch int8 NOT NULL, committed bool NOT NULL,
        written_at float8 NOT NULL
    )""",
    "CREATE UNLOGGED TABLE {s}.reservations (id bytea PRIMARY KEY)",
)

# Every commit writes a receipt, and every renewal a lease, each with its writer's format. Format 1
# names none, and gets the default. So a process of an older release that is still running can
# neither change the store nor stay alive in it. Its error quotes the constraint's name.
_FENCE = f"the store now has format {FORMAT}, so upgrade trio-durable"
_THIS_FORMAT = (
    f"UPDATE {{s}}.trio_durable_format SET version = {FORMAT}",
    *[
        f"""ALTER TABLE {{s}}.{table} ADD COLUMN IF NOT EXISTS format int8 NOT NULL DEFAULT 1,
            ADD CONSTRAINT "{_FENCE}" CHECK (format >= {FORMAT}) NOT VALID"""
        for table in ("receipts", "workers")
    ],
)

_SURVEY = """
SELECT ARRAY(
    SELECT relname::text FROM pg_class WHERE relnamespace = n.oid
    UNION ALL SELECT proname::text FROM pg_proc WHERE pronamespace = n.oid
    UNION ALL SELECT typname::text FROM pg_type WHERE typnamespace = n.oid)
FROM pg_namespace n WHERE nspname = $1::text
"""


def lock_space(schema: str) -> int:
    """The first key of a store's advisory locks."""
    return zlib.crc32(schema.encode()) >> 1


def ensure_schema(connection: Connection, schema: str, *, create: bool) -> int:
    """In an open transaction, find a store or make one, and give its format; or refuse.

    Until the transaction ends, nobody else can open the store.
    """
    [(server,)], _, found = connection.run(
        ("SELECT current_setting('server_version_num')::int4",),
        (f"SELECT pg_advisory_xact_lock({lock_space(schema)}, {_CREATION_LOCK})",),
        (_SURVEY, schema),
    )
    if server < _OLDEST_SERVER:
        raise StoreError(f"The server runs PostgreSQL {server // 10000}. Use 13 or later.")
    contents = found[0][0] if found else []
    if _MARKER in contents:
        return _read_format(connection, schema)
    if contents:
        raise StoreError(
            f"The PostgreSQL schema {schema!r} is not a trio_durable store: it holds "
            f"{contents[0]!r}. Name a new or empty schema with ?schema=NAME in the URL."
        )
    if not create:
        raise StoreError(
            f"There is no store in the schema {schema!r} of this PostgreSQL database. Check the "
            "URL's database and its schema option, or open an engine on it to make the store."
        )
    # CREATE SCHEMA IF NOT EXISTS would need a privilege that a schema's owner may lack.
    commands = _TABLES if found else ("CREATE SCHEMA {s}", *_TABLES)
    connection.run(*[(command,) for command in commands])
    adopt_format(connection)
    return FORMAT


def adopt_format(connection: Connection) -> None:
    """Mark the store with this release's format, and shut out the writers of older ones."""
    connection.run(*[(command,) for command in _THIS_FORMAT])


def _read_format(connection: Connection, schema: str) -> int:
    [[(version,)]] = connection.run(("SELECT max(version) FROM {s}.trio_durable_format",))
    if isinstance(version, int) and 1 <= version <= FORMAT:
        return version
    if isinstance(version, int) and version > FORMAT:
        raise StoreError(
            f"The store in the PostgreSQL schema {schema!r} has format {version}, which is newer "
            f"than this trio_durable's format {FORMAT}. Upgrade trio-durable."
        )
    raise StoreError(
        f"The store in the PostgreSQL schema {schema!r} is damaged: {_MARKER} holds no known "
        "format. Restore it from a backup."
    )
