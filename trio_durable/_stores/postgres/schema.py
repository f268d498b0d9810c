"""How a store is recognised, made or upgraded. Its tables are in schema.sql."""

from collections.abc import Iterator
from importlib import resources

from ..._errors import StoreError
from ..._records.execution import FORMAT
from ..format3 import regrouped
from .connection import Connection, Fault, Rows, Statement
from .reader import Row
from .session import CREATION_LOCK, lock_space
from .transaction import PostgresTransaction

_MARKER = "trio_durable_format"
_NOT_OWNER = "42501"

_SURVEY = """
SELECT name::text FROM pg_namespace n LEFT JOIN LATERAL (
    SELECT relname FROM pg_class WHERE relnamespace = n.oid
    UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = n.oid
    UNION ALL SELECT typname FROM pg_type WHERE typnamespace = n.oid
) contents (name) ON true WHERE nspname = $1::text
"""

# What an upgrade makes belongs to the owner of the old tables, whoever runs it.
_BECOME_OWNER = """
SELECT set_config('role', pg_get_userbyid(relowner), true) FROM pg_class
WHERE oid = 'executions'::regclass AND pg_get_userbyid(relowner) <> current_user
"""
_SET_OLD_TABLES_ASIDE = """
LOCK TABLE items, executions, workers;
DROP TABLE trio_durable_format, counts, receipts, reservations;
DROP INDEX executions_by_serial, executions_by_id, executions_queued, executions_owned;
ALTER TABLE executions RENAME TO old_executions;
ALTER INDEX executions_pkey RENAME TO old_executions_pkey;
ALTER TABLE workers RENAME TO old_workers;
ALTER INDEX workers_pkey RENAME TO old_workers_pkey;
"""
_OLD_ITEMS = """
SELECT key, value FROM (
    SELECT *, sum(octet_length(value)) OVER (ORDER BY key) - octet_length(value) AS bytes_before
    FROM (SELECT * FROM items WHERE key > $1::bytea ORDER BY key LIMIT 1000) page
) sized WHERE bytes_before < 2000000 ORDER BY key
"""
_OLD_EXECUTIONS = """
SELECT id, record, serial, status FROM old_executions WHERE id > $1::bytea ORDER BY id LIMIT 500
"""
# The leases stay, as a worker of the old release may be in a step until its own runs out. Every
# transaction of format 2 begins by reading `items`, and so learns why it can do nothing.
_FINISH_UPGRADE = f"""
INSERT INTO workers SELECT name, renewed_at, term, {FORMAT} FROM old_workers;
DECLARE
    given record;
BEGIN
    DROP TABLE items;
    CREATE FUNCTION refuse_old_release() RETURNS bytea LANGUAGE plpgsql IMMUTABLE AS
        'BEGIN RAISE ''the store now has format {FORMAT}, so upgrade trio-durable''; END';
    CREATE VIEW items AS SELECT refuse_old_release() AS key, refuse_old_release() AS value;
    FOR given IN SELECT privilege_type, grantee FROM pg_class, aclexplode(relacl)
        WHERE oid = 'old_executions'::regclass
    LOOP
        EXECUTE format(
            'GRANT %s ON trio_durable_format, executions, contents, calls, workers, writers, news, '
                'items TO %s',
            given.privilege_type,
            CASE given.grantee WHEN 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END);
    END LOOP;
END;
DROP TABLE old_executions, old_workers;
"""


def _script(commands: str) -> Statement:
    return (f"DO $script$ BEGIN {commands} END $script$",)


def _create() -> Statement:
    return _script(resources.files(__package__).joinpath("schema.sql").read_text("utf-8"))


def ensure_schema(connection: Connection, schema: str, *, create: bool) -> int:
    """In an open transaction, find a store or make one, and give its format; or refuse.

    Until the transaction ends, nobody else can open the store.
    """
    lock = (f"SELECT pg_advisory_xact_lock({lock_space(schema)}, {CREATION_LOCK})",)
    _, found = connection.run(lock, (_SURVEY, schema))
    contents = [name for (name,) in found if name]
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
    if not found:
        connection.run((f'CREATE SCHEMA "{schema}"',))
    connection.run(_create())
    return FORMAT


def _read_format(connection: Connection, schema: str) -> int:
    [[(version,)]] = connection.run((f'SELECT max(version) FROM "{schema}".{_MARKER}',))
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


def replace_old_tables(txn: PostgresTransaction, found: int) -> None:
    """Copy a store of format 1 or 2 into today's tables, a page at a time, and drop its own."""
    try:
        txn.run((_BECOME_OWNER,), _script(_SET_OLD_TABLES_ASIDE))
    except Fault as fault:
        if fault.sqlstate != _NOT_OWNER:
            raise
        raise StoreError(
            f"The store has format {found} and needs an upgrade, which this role may not make. "
            f"Run `trio-durable upgrade` as the role that owns its tables. {fault}"
        ) from None
    txn.run(_create())
    for items in _pages(txn, _OLD_ITEMS):
        txn.load(items=items)
    for page in _pages(txn, _OLD_EXECUTIONS):
        txn.load_rows({id.decode(): Row(regrouped(record), *rest) for id, record, *rest in page})
    txn.run(_script(_FINISH_UPGRADE))


def _pages(txn: PostgresTransaction, query: str) -> Iterator[Rows]:
    after = b""
    while page := txn.run((query, after))[0]:
        after = page[-1][0]
        yield page
