-- A store of format 3, as docs/format-postgres.md describes it. Every transaction sets its own
-- search_path to the store's schema, so nothing here names one.

CREATE TABLE trio_durable_format (version int8 PRIMARY KEY);
INSERT INTO trio_durable_format VALUES (3);

-- Spare room in each page lets a journal's progress be saved without touching an index.
CREATE TABLE executions (
    id text COLLATE "C" PRIMARY KEY,
    function text COLLATE "C" NOT NULL,
    version int8 NOT NULL,
    status text COLLATE "C" NOT NULL,
    target text COLLATE "C" NOT NULL,
    priority int8 NOT NULL,
    parent_id text COLLATE "C",
    error text,
    tags jsonb,
    created_at timestamptz NOT NULL,
    updated_at timestamptz NOT NULL,
    finished_at timestamptz,
    owner text COLLATE "C",
    serial bytea NOT NULL,
    ticket int8 NOT NULL,
    queued_in xid8,
    record bytea NOT NULL
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX executions_by_serial ON executions (status, serial);
-- These two have an expression, so that the queries that spell it so can use no other index, and
-- no other query can use them. A plan that was made while the table was small could choose wrongly.
CREATE INDEX executions_by_id ON executions (status, (id || ''));
CREATE INDEX executions_queued ON executions (target, function, version, priority, ticket, serial)
    WHERE status || '' = 'queued';
CREATE INDEX executions_newly_queued ON executions (queued_in) WHERE queued_in IS NOT NULL;
CREATE INDEX executions_owned ON executions (owner) WHERE owner IS NOT NULL;

-- The list that a key is in: its first byte, or a limiter's name and the byte after that.
CREATE FUNCTION list_of(key bytea) RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
    SELECT substring(key FOR CASE WHEN substring(key FOR 1) IN ('L', 'R') THEN 18 ELSE 1 END)
$$;

CREATE TABLE contents (
    key bytea PRIMARY KEY,
    value bytea NOT NULL,
    calls json,
    listed_in xid8
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX contents_newly_listed ON contents (list_of(key), listed_in) WHERE listed_in IS NOT NULL;

-- Each chunk of a journal carries the events of its calls: [id, time, status, attempts, kind, name].
-- So they go wherever the chunk goes, in a retry, a fork or a purge, and a step costs no more rows.
CREATE VIEW calls AS
SELECT executions.id AS execution_id, call.* FROM executions, LATERAL (
    SELECT event ->> 0 AS id,
        max(event ->> 4) AS kind,
        max(event ->> 5) AS function,
        (array_agg(event ->> 2 ORDER BY key DESC, place DESC))[1] AS status,
        max((event ->> 3)::int8) AS attempts,
        to_timestamp(max((event ->> 1)::float8) FILTER (WHERE event ->> 4 IS NOT NULL))
            AS created_at,
        to_timestamp(max((event ->> 1)::float8) FILTER (WHERE event ->> 2 <> 'pending'))
            AS finished_at
    FROM contents, json_array_elements(contents.calls) WITH ORDINALITY events (event, place)
    WHERE key > 'e'::bytea || serial || 'j'::bytea AND key < 'e'::bytea || serial || 'k'::bytea
    GROUP BY 1
) call;

-- A renewal by an older release names its own format, and its error quotes the constraint's name.
CREATE TABLE workers (
    name text COLLATE "C" PRIMARY KEY,
    renewed_at float8 NOT NULL,
    term float8 NOT NULL,
    format int8 NOT NULL DEFAULT 1,
    CONSTRAINT "the store now has format 3, so upgrade trio-durable" CHECK (format >= 3)
);

-- The number is in the key, so that a commit finds the row without passing its old versions.
CREATE TABLE writers (
    name text COLLATE "C",
    number int8,
    counts json NOT NULL,
    written_at timestamptz NOT NULL,
    PRIMARY KEY (name, number)
);

-- The latest announcements, in a ring, for those who can't LISTEN. Slot -1 names the server's life:
-- a crash or a failover empties the table, and may give out transactions' ids a second time.
CREATE UNLOGGED TABLE news (slot int8 PRIMARY KEY, sent_in xid8 NOT NULL, payloads text[] NOT NULL);
CREATE INDEX news_newly_sent ON news (sent_in);

-- The ranges of the ids of the transactions that may have committed since a snapshot.
CREATE FUNCTION transactions_since(since pg_snapshot) RETURNS TABLE (low xid8, high xid8)
LANGUAGE sql STABLE AS $$
    SELECT running, running FROM pg_snapshot_xip(since) running
    UNION ALL SELECT pg_snapshot_xmax(since), pg_snapshot_xmax(pg_current_snapshot())
$$;

-- While any old snapshot is open, an index keeps its deleted rows, and a queue's are all in front.
-- So a look at a queue begins at a floor: where it began last time, or at what has come in since.
CREATE FUNCTION list_floor(start bytea, floor bytea, since text) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN least(floor, (
        SELECT key FROM transactions_since(since::pg_snapshot), LATERAL (
            SELECT key FROM contents
            WHERE list_of(key) = list_of(start) AND listed_in BETWEEN low AND high OFFSET 0
        ) listed WHERE key >= start ORDER BY key LIMIT 1));
END $$;

CREATE FUNCTION newly_queued(targets text[], functions text[], versions int8[], since text)
RETURNS TABLE (priority int8, ticket int8) LANGUAGE sql STABLE AS $$
    SELECT priority, ticket FROM transactions_since(since::pg_snapshot), LATERAL (
        SELECT * FROM executions WHERE queued_in BETWEEN low AND high OFFSET 0
    ) queued
    WHERE (target, function, version) IN (
        SELECT target COLLATE "C", function COLLATE "C", version
        FROM unnest(targets, functions, versions) route (target, function, version))
$$;

-- The first few queued executions of each priority, from its floor or from what has come in since.
CREATE FUNCTION queue_heads(
    targets text[], functions text[], versions int8[], priorities int8[], floors int8[],
    since text, most int8
) RETURNS TABLE (lane int8, place int8, execution_id text) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT priority, ticket, id FROM (
        SELECT priority, min(ticket) AS floor FROM (
            SELECT * FROM unnest(priorities, floors) known (priority, ticket)
            UNION ALL SELECT * FROM newly_queued(targets, functions, versions, since)
        ) starts GROUP BY priority
    ) start, LATERAL (
        SELECT queue.*
        FROM unnest(targets, functions, versions) route (target, function, version), LATERAL (
            SELECT ticket, serial, id FROM executions WHERE status || '' = 'queued'
                AND target = route.target AND function = route.function
                AND version = route.version AND priority = start.priority AND ticket >= floor
            ORDER BY ticket, serial LIMIT most
        ) queue ORDER BY ticket, serial LIMIT most
    ) head ORDER BY priority, ticket, serial;
END $$;

-- It is null after a crash. The start and the row's own transaction tell a restored copy apart.
CREATE FUNCTION server_life() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT payloads[1] || xmin || date_part('epoch', pg_postmaster_start_time())::numeric(20, 3)
        FROM news WHERE slot = -1);
END $$;

-- Every write begins with this, which refuses one whose floors are from another life of the server.
CREATE FUNCTION join_writers(space int8, life text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(space::int4, -2);
    IF server_life() IS DISTINCT FROM life THEN
        RAISE 'the server has restarted' USING ERRCODE = '40TD0';
    END IF;
END $$;

-- Takes a write's locks, and says whether all that it read still stands. It waits for no row and
-- no name: one that is taken gives false. An id that is free has no row, so it gets a name of its
-- own, which is held only from here to the commit and so is worth waiting for.
CREATE FUNCTION unchanged(
    space int8, life text,
    names int8[], ids text[], record_digests bytea[], free_ids text[], id_names int8[],
    lows bytea[], floors bytea[], snapshots text[], highs bytea[], sizes int8[],
    with_values int8[], range_digests bytea[],
    targets text[], functions text[], versions int8[], empty_since text
) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    PERFORM join_writers(space, life);
    LOCK TABLE executions, contents IN ROW EXCLUSIVE MODE;
    IF names <> '{}' THEN
        PERFORM FROM unnest(names) name WHERE NOT pg_try_advisory_xact_lock(space::int4, name::int4);
        IF FOUND THEN RETURN false; END IF;
    END IF;
    IF ids <> '{}' THEN
        PERFORM FROM unnest(ids, record_digests) wanted (id, digest) WHERE digest IS DISTINCT FROM (
            SELECT sha256(record) FROM executions WHERE id = wanted.id
            FOR NO KEY UPDATE SKIP LOCKED);
        IF FOUND THEN RETURN false; END IF;
    END IF;
    IF free_ids <> '{}' THEN
        PERFORM pg_advisory_xact_lock(space::int4, name::int4) FROM unnest(id_names) name;
        PERFORM FROM executions WHERE id = ANY(free_ids);
        IF FOUND THEN RETURN false; END IF;
    END IF;
    IF lows <> '{}' THEN
        PERFORM FROM unnest(lows, floors, snapshots, highs, sizes, with_values, range_digests)
            wanted (low, floor, since, high, size, with_value, digest)
        WHERE digest <> (
            SELECT sha256(coalesce(string_agg(item, '' ORDER BY key), '')) FROM (
                SELECT key, sha256(key) || sha256(CASE with_value WHEN 1 THEN value ELSE '' END)
                    AS item
                FROM contents WHERE key < high
                    AND key >= CASE since WHEN '' THEN low ELSE list_floor(low, floor, since) END
                ORDER BY key LIMIT size + 1) items);
        IF FOUND THEN RETURN false; END IF;
    END IF;
    IF empty_since IS NOT NULL THEN
        PERFORM FROM newly_queued(targets, functions, versions, empty_since);
        IF FOUND THEN RETURN false; END IF;
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION announce(said text[]) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO news VALUES (pg_current_xact_id()::text::int8 % 4096, pg_current_xact_id(), said)
    ON CONFLICT (slot) DO UPDATE SET sent_in = excluded.sent_in, payloads = excluded.payloads;
    RETURN true;
END $$;

-- Stores a write's edits. It refuses them unless the writer's last commit has the number before this
-- one: so no commit happens twice, or after it was given up.
CREATE FUNCTION edit(
    writer text, commit_number int8, totals json, patience text,
    removed text[], saved json, ids text[], times int8[], records bytea[],
    deleted bytea[], keys bytea[], items bytea[], events text[], listed int8[], said text[]
) RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    usual_patience text := current_setting('lock_timeout');
BEGIN
    IF writer IS NOT NULL THEN
        UPDATE writers SET number = commit_number, counts = totals, written_at = now()
        WHERE name = writer AND number = commit_number - 1;
        IF NOT FOUND THEN
            RAISE 'the store lacks the latest commit of this process' USING ERRCODE = '40TD0';
        END IF;
    END IF;
    patience := set_config('lock_timeout', patience, true);
    IF removed <> '{}' THEN
        DELETE FROM executions WHERE id = ANY(removed);
    END IF;
    IF saved IS NOT NULL THEN
        INSERT INTO executions SELECT
            id, function, version, status, target, priority, parent_id, error, tags,
            to_timestamp(created_at), to_timestamp(updated_at), to_timestamp(finished_at),
            owner, decode(serial, 'base64'), ticket,
            CASE status WHEN 'queued' THEN pg_current_xact_id() END, decode(record, 'base64')
        FROM json_to_recordset(saved) AS (
            id text, function text, version int8, status text, target text, priority int8,
            parent_id text, error text, tags jsonb, created_at float8, updated_at float8,
            finished_at float8, owner text, serial text, ticket int8, record text)
        ON CONFLICT (id) DO UPDATE SET
            function = excluded.function, version = excluded.version, status = excluded.status,
            target = excluded.target, priority = excluded.priority, parent_id = excluded.parent_id,
            error = excluded.error, tags = excluded.tags, created_at = excluded.created_at,
            updated_at = excluded.updated_at, finished_at = excluded.finished_at,
            owner = excluded.owner, serial = excluded.serial, ticket = excluded.ticket,
            queued_in = excluded.queued_in, record = excluded.record;
    END IF;
    IF ids <> '{}' THEN
        -- With a plain `=`, a plan made while the table is small may join by reading all of it.
        UPDATE executions SET record = moved_on.record, updated_at = to_timestamp(micros / 1e6::float8)
        FROM unnest(ids, times, records) moved_on (id, micros, record)
        WHERE executions.id = ANY(ARRAY[moved_on.id]);
    END IF;
    IF deleted <> '{}' THEN
        DELETE FROM contents WHERE key = ANY(deleted);
    END IF;
    IF keys <> '{}' THEN
        INSERT INTO contents SELECT
            key, value, nullif(calls, '')::json, CASE list WHEN 1 THEN pg_current_xact_id() END
        FROM unnest(keys, items, events, listed) item (key, value, calls, list)
        ON CONFLICT (key) DO UPDATE SET
            value = excluded.value, calls = excluded.calls, listed_in = excluded.listed_in;
    END IF;
    patience := set_config('lock_timeout', usual_patience, true);
    RETURN said = '{}' OR announce(said);
END $$;
