"""Defines the store's format. The tables are private and start with `_`, and the views are public.

The format changes only through a new migration at the end of `MIGRATIONS`. SQLite's `user_version` is the
number of migrations that a store has had, and it is the only record of the store's version. Stores from
earlier releases also have a table `_sqlite_migrations`, which is neither read nor written.

An earlier release refuses a store with a higher version. So tables that it can safely ignore are not added by
a migration. They are *optional tables*, which the first writer that knows them creates. For the same reason,
the migration that allows segments waits until a store needs it.
"""

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from dashtrain.core.records import DL4J_WRITER

if TYPE_CHECKING:
    from sqlite_utils import Database

APPLICATION_ID = int.from_bytes(b"DSHT", "big")
UNIX_EPOCH_JULIAN_DAY = 2440587.5
SECONDS_PER_DAY = 86400
LOST_AFTER_SECONDS = 15  # A running worker counts as lost when it has sent no heartbeat for this long.
_DL4J_ENDED_AFTER_SECONDS = 300  # DL4J sends no heartbeat, so a longer silence counts as its end.

# These SQL expressions are the current Unix time, and two conditions on a row of `_attempts`.
_NOW = f"(julianday('now') - {UNIX_EPOCH_JULIAN_DAY}) * {SECONDS_PER_DAY}"
_IS_DL4J = f"writer GLOB '{DL4J_WRITER}*'"
IS_ALIVE = (
    f"{_NOW} - heartbeat <= "
    f"CASE WHEN {_IS_DL4J} THEN {_DL4J_ENDED_AFTER_SECONDS} ELSE {LOST_AFTER_SECONDS} END"
)

# An id in `_tables` or `_envelopes` is never reused, so readers may cache a row under its id. In these two
# tables, `worker` can be negative, as `tensors/merged_worker.py` explains.
_TABLES = """
CREATE TABLE _sessions (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, name TEXT, project TEXT,
    started REAL NOT NULL, updated REAL NOT NULL,
    revision INTEGER NOT NULL DEFAULT 0, system_revision INTEGER NOT NULL DEFAULT 0,
    report_revision INTEGER NOT NULL DEFAULT 0);

CREATE TABLE _workers (
    id INTEGER PRIMARY KEY, session INTEGER NOT NULL, name TEXT NOT NULL, rank INTEGER,
    epoch INTEGER NOT NULL, attempt INTEGER NOT NULL DEFAULT 0, last_step INTEGER,
    UNIQUE (session, name));

CREATE TABLE _attempts (
    worker INTEGER NOT NULL, number INTEGER NOT NULL, writer TEXT NOT NULL UNIQUE,
    start_step INTEGER NOT NULL, started REAL NOT NULL, host TEXT NOT NULL, process INTEGER NOT NULL,
    sequence INTEGER NOT NULL DEFAULT -1, status TEXT NOT NULL DEFAULT 'running',
    heartbeat REAL NOT NULL DEFAULT 0, dropped INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (worker, number)) WITHOUT ROWID;

CREATE TABLE _facts (
    worker INTEGER NOT NULL, section TEXT NOT NULL, attempt INTEGER NOT NULL, json TEXT NOT NULL,
    PRIMARY KEY (worker, section, attempt));

CREATE TABLE _series (
    id INTEGER PRIMARY KEY, worker INTEGER NOT NULL, family TEXT NOT NULL, name TEXT NOT NULL,
    shift INTEGER, rolled_to INTEGER NOT NULL DEFAULT 0, unrolled INTEGER NOT NULL,
    UNIQUE (worker, family, name));

CREATE TABLE _points (
    series INTEGER NOT NULL, step INTEGER NOT NULL, attempt INTEGER NOT NULL,
    micros INTEGER NOT NULL, value REAL,
    PRIMARY KEY (series, step)) WITHOUT ROWID;

CREATE TABLE _superseded_points (
    series INTEGER NOT NULL, step INTEGER NOT NULL, attempt INTEGER NOT NULL,
    micros INTEGER NOT NULL, value REAL,
    PRIMARY KEY (series, attempt, step)) WITHOUT ROWID;

CREATE TRIGGER _keep_earlier_attempt BEFORE UPDATE ON _points WHEN new.attempt > old.attempt BEGIN
    INSERT INTO _superseded_points VALUES (old.series, old.step, old.attempt, old.micros, old.value);
END;

CREATE TABLE _buckets (
    series INTEGER NOT NULL, shift INTEGER NOT NULL, bucket INTEGER NOT NULL,
    finite INTEGER NOT NULL, total REAL, low REAL, low_step INTEGER, high REAL, high_step INTEGER,
    nonfinite INTEGER NOT NULL, nonfinite_step INTEGER,
    PRIMARY KEY (series, shift, bucket)) WITHOUT ROWID;

CREATE TABLE _reports (
    worker INTEGER NOT NULL, step INTEGER NOT NULL, attempt INTEGER NOT NULL, current INTEGER NOT NULL,
    time REAL NOT NULL, cost REAL NOT NULL, skipped INTEGER NOT NULL, runtime REAL, examples INTEGER,
    examples_per_second REAL, steps_per_second REAL, metadata_type TEXT, metadata TEXT,
    PRIMARY KEY (worker, step, attempt));

CREATE TABLE _layouts (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, json TEXT NOT NULL);

CREATE TABLE _tables (
    id INTEGER PRIMARY KEY AUTOINCREMENT, worker INTEGER NOT NULL, kind TEXT NOT NULL, step INTEGER NOT NULL,
    attempt INTEGER NOT NULL, current INTEGER NOT NULL, layout INTEGER NOT NULL, cells BLOB NOT NULL);

CREATE UNIQUE INDEX _tables_by_step ON _tables (worker, kind, step, attempt, current);

CREATE TABLE _histograms (table_id INTEGER PRIMARY KEY, packed BLOB NOT NULL);

CREATE TABLE _envelopes (
    id INTEGER PRIMARY KEY AUTOINCREMENT, worker INTEGER NOT NULL, kind TEXT NOT NULL, level INTEGER NOT NULL,
    last_step INTEGER NOT NULL, first_step INTEGER NOT NULL, layout INTEGER NOT NULL, cells BLOB NOT NULL);

CREATE INDEX _envelopes_by_step ON _envelopes (worker, kind, level, last_step, first_step, layout);

CREATE TABLE _diagnoses (
    worker INTEGER PRIMARY KEY, attempt INTEGER NOT NULL, rank INTEGER NOT NULL, rule TEXT NOT NULL,
    complete_at INTEGER, key TEXT NOT NULL, json TEXT NOT NULL);
"""

# A `slow` row of `_spans` holds one slow step, and its `place` is that step's duration in seconds. Any other
# row holds recent spans, and its `place` counts the worker's spans up to the end of the row.
_TIMING_TABLES = """
CREATE TABLE _span_names (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);

CREATE TABLE _timings (
    worker INTEGER NOT NULL, first_step INTEGER NOT NULL, last_step INTEGER NOT NULL,
    examples INTEGER NOT NULL, empty INTEGER NOT NULL, cells BLOB NOT NULL, bins BLOB NOT NULL);

CREATE INDEX _timings_by_step ON _timings (worker, last_step, first_step);

CREATE TABLE _spans (
    worker INTEGER NOT NULL, slow INTEGER NOT NULL, place REAL NOT NULL,
    first_step INTEGER NOT NULL, last_step INTEGER NOT NULL, packed BLOB NOT NULL);

CREATE INDEX _spans_by_place ON _spans (worker, slow, place);

CREATE INDEX _spans_by_step ON _spans (worker, last_step, first_step);
"""

_ACCESS_TABLES = """
CREATE TABLE _tokens (
    id TEXT PRIMARY KEY, name TEXT NOT NULL, role TEXT NOT NULL, created REAL NOT NULL, revoked REAL,
    digest BLOB NOT NULL UNIQUE);

CREATE TABLE _sign_ins (digest BLOB PRIMARY KEY, token TEXT NOT NULL, expires REAL NOT NULL);
"""

MEDIA_ROW_BYTES = 300  # About what a row of `_media` takes, with its indexes.

# A series counts the bytes of each of its blobs once. The triggers also run in the jobs and commands of
# earlier releases, so their `prune` deletes media too. `_segments` stays empty until `allow_segments`.
_OPTIONAL_TABLES = f"""
CREATE TABLE _blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL);

CREATE TABLE _media_series (
    id INTEGER PRIMARY KEY, worker INTEGER NOT NULL, name TEXT NOT NULL, bytes INTEGER NOT NULL DEFAULT 0,
    UNIQUE (worker, name));

CREATE TABLE _media (
    series INTEGER NOT NULL, step INTEGER NOT NULL, writer TEXT NOT NULL, position INTEGER NOT NULL,
    version INTEGER NOT NULL, job_step INTEGER NOT NULL, time REAL NOT NULL, kind TEXT NOT NULL,
    media_type TEXT NOT NULL, digest TEXT NOT NULL, size INTEGER NOT NULL, details TEXT NOT NULL,
    PRIMARY KEY (series, step, writer, position)) WITHOUT ROWID;

CREATE INDEX _media_by_digest ON _media (digest, series);

CREATE TRIGGER _count_medium BEFORE INSERT ON _media BEGIN
    UPDATE _media_series SET bytes = bytes + {MEDIA_ROW_BYTES} + length(new.details)
        + new.size * NOT EXISTS (SELECT 1 FROM _media WHERE digest = new.digest AND series = new.series)
    WHERE id = new.series;
END;

CREATE TRIGGER _release_medium AFTER DELETE ON _media BEGIN
    UPDATE _media_series SET bytes = bytes - {MEDIA_ROW_BYTES} - length(old.details)
        - old.size * NOT EXISTS (SELECT 1 FROM _media WHERE digest = old.digest AND series = old.series)
    WHERE id = old.series;
    DELETE FROM _blobs WHERE digest = old.digest
    AND NOT EXISTS (SELECT 1 FROM _media WHERE digest = old.digest);
END;

CREATE TRIGGER _delete_media_of_worker AFTER DELETE ON _workers BEGIN
    DELETE FROM _media WHERE series IN (SELECT id FROM _media_series WHERE worker = old.id);
    DELETE FROM _media_series WHERE worker = old.id;
END;

CREATE TABLE _views (name TEXT PRIMARY KEY, query TEXT NOT NULL, author TEXT, saved REAL NOT NULL);

CREATE TABLE _segments (
    id INTEGER PRIMARY KEY, series INTEGER NOT NULL, first_step INTEGER NOT NULL, next_step INTEGER NOT NULL,
    stride INTEGER NOT NULL, attempt INTEGER NOT NULL, low REAL, high REAL, micros INTEGER NOT NULL,
    packed BLOB NOT NULL, offsets TEXT NOT NULL,
    UNIQUE (series, next_step));
"""

KEPT_CHANGES = 4096

# These optional objects spare a request the scan of all sessions. `_changes` names the sessions of the latest
# writes. Writes of one session that follow each other share a row, so a single job never writes to it again.
_LISTING_TABLES = f"""
CREATE INDEX _sessions_by_start ON _sessions (started);

CREATE INDEX _running_attempts ON _attempts (worker) WHERE status = 'running';

CREATE INDEX _diagnoses_with_findings ON _diagnoses (worker) WHERE rank;

CREATE TABLE _changes (number INTEGER PRIMARY KEY, session INTEGER NOT NULL, token INTEGER NOT NULL);

CREATE TRIGGER _note_new_session AFTER INSERT ON _sessions BEGIN
    INSERT INTO _changes VALUES (NULL, new.id, random());
END;

CREATE TRIGGER _note_deleted_session AFTER DELETE ON _sessions BEGIN
    INSERT INTO _changes VALUES (NULL, old.id, random());
END;

CREATE TRIGGER _note_written_session AFTER UPDATE ON _sessions
WHEN new.id IS NOT (SELECT session FROM _changes ORDER BY number DESC) BEGIN
    INSERT INTO _changes VALUES (NULL, new.id, random());
END;

CREATE TRIGGER _drop_old_changes AFTER INSERT ON _changes BEGIN
    DELETE FROM _changes WHERE number <= new.number - {KEPT_CHANGES};
END;
"""

_POINTS_WITH_NAMES = """
    FROM _sessions s JOIN _workers w ON w.session = s.id
    JOIN _series n ON n.worker = w.id JOIN _points p ON p.series = n.id"""

# This condition is true for a rank that is no longer part of the job, after a restart with fewer ranks.
_IS_LEFT_OUT = """(w.rank IS NOT NULL AND EXISTS (
    SELECT 1 FROM _workers own JOIN _attempts last ON last.worker = own.id AND last.number = own.attempt
    JOIN _workers other ON other.session = own.session AND other.attempt > own.attempt
    JOIN _attempts later ON later.worker = other.id AND later.number = other.attempt
    WHERE own.session = s.id AND own.name = w.worker AND later.started > last.heartbeat))"""


def _any_worker(status: str) -> str:
    """Return a branch of a CASE that gives `status` if any worker that is still part of the job has it."""
    return f"max(CASE WHEN w.status = '{status}' THEN NOT {_IS_LEFT_OUT} END) THEN '{status}'"


# An earlier attempt may still be running too. `sessions/overlaps.py` explains when that happens.
_ANY_ATTEMPT_RUNS = (
    f"EXISTS (SELECT 1 FROM _attempts WHERE worker = w.id AND status = 'running' AND {IS_ALIVE})"
)

# Views hold no data, so they are simply created again after any migration.
_VIEWS = {
    "workers": f"""
        SELECT s.key AS session, w.name AS worker, w.rank, w.attempt, a.host, a.process, w.last_step,
            CASE WHEN {_ANY_ATTEMPT_RUNS} THEN 'running' WHEN a.status != 'running' THEN a.status
                 WHEN {_IS_DL4J} THEN 'finished' ELSE 'lost' END AS status,
            (SELECT sum(dropped) FROM _attempts WHERE worker = w.id) AS dropped
        FROM _sessions s JOIN _workers w ON w.session = s.id
        JOIN _attempts a ON a.worker = w.id AND a.number = w.attempt""",
    "sessions": f"""
        SELECT s.key AS id, coalesce(s.name, s.key) AS name, s.project,
            CASE WHEN max(w.status = 'running') THEN 'running' WHEN {_any_worker("failed")}
                 WHEN {_any_worker("lost")} WHEN {_any_worker("stopped")} ELSE 'finished' END AS status,
            s.started, s.updated, max(w.last_step) AS last_step, count(*) AS workers
        FROM _sessions s JOIN workers w ON w.session = s.key GROUP BY s.key""",
    "scalars": f"""
        SELECT s.key AS session, w.name AS worker, p.attempt, n.name, p.step,
            (w.epoch + p.micros) / 1e6 AS time, p.value
        {_POINTS_WITH_NAMES} WHERE n.family = 'scalar'""",
    "system": f"""
        SELECT s.key AS session, w.name AS worker, p.attempt, n.name,
            (w.epoch + p.micros) / 1e6 AS time, p.value
        {_POINTS_WITH_NAMES} WHERE n.family = 'system'""",
    "reports": """
        SELECT s.key AS session, w.name AS worker, r.attempt, r.step, r.time, r.cost, r.skipped, r.runtime,
            r.examples, r.examples_per_second, r.steps_per_second, r.metadata, r.metadata_type
        FROM _sessions s JOIN _workers w ON w.session = s.id JOIN _reports r ON r.worker = w.id
        WHERE r.current""",
}

# SQL cannot read eight bytes as a float. So the view `scalars` computes each packed value from its bits,
# which is exact. This table has the value of the mantissa's last bit, for each exponent of a finite float.
_POWERS_OF_TWO = """
CREATE TABLE _powers_of_two (exponent INTEGER PRIMARY KEY, power REAL NOT NULL);

WITH RECURSIVE
    up (exponent, power) AS (
        VALUES (1075, 1.0) UNION ALL SELECT exponent + 1, power * 2 FROM up WHERE exponent < 2046),
    down (exponent, power) AS (
        VALUES (1074, 0.5) UNION ALL SELECT exponent - 1, power / 2 FROM down WHERE exponent > 1)
INSERT INTO _powers_of_two SELECT * FROM up UNION ALL SELECT * FROM down ORDER BY exponent;
"""

# The position of a byte in this blob is its value.
_BYTE_VALUES = f"x'{bytes(range(1, 256)).hex()}'"
_PACKED_BITS = " | ".join(f"(instr(bytes, substr(word, {byte + 1}, 1)) << {8 * byte})" for byte in range(8))
_PACKED_VALUE = f"""(
    SELECT CASE WHEN bits < 0 THEN -1 ELSE 1 END * CASE (bits >> 52) & 2047
        WHEN 2047 THEN CASE WHEN bits << 12 = 0 THEN 9e999 END
        ELSE ((bits & ((1 << 52) - 1)) + (((bits >> 52) & 2047 > 0) << 52))
            * (SELECT power FROM _powers_of_two WHERE exponent = max((bits >> 52) & 2047, 1)) END
    FROM (SELECT (SELECT {_PACKED_BITS} FROM (
        SELECT substr(g.packed, 8 * j.key + 1, 8) AS word, {_BYTE_VALUES} AS bytes)) AS bits))"""

# Each row of `_points` is joined with the segment that it follows, so that the steps come in order. The
# empty second SELECT makes SQLite index the view's rows for a join on `step`, instead of scanning them again.
_IS_PACKED = "g.first_step + j.key * g.stride < p.step"
_SCALARS_WITH_SEGMENTS = f"""
    SELECT s.key AS session, w.name AS worker,
        CAST(CASE WHEN {_IS_PACKED} THEN g.attempt ELSE p.attempt END AS INTEGER) AS attempt, n.name,
        CAST(coalesce(g.first_step + j.key * g.stride, p.step) AS INTEGER) AS step,
        (w.epoch + CASE WHEN {_IS_PACKED} THEN g.micros + j.value ELSE p.micros END) / 1e6 AS time,
        CAST(CASE WHEN {_IS_PACKED} THEN {_PACKED_VALUE} ELSE p.value END AS REAL) AS value
    {_POINTS_WITH_NAMES} LEFT JOIN _segments g ON g.series = p.series AND g.next_step = p.step
    CROSS JOIN json_each(coalesce(g.offsets, '[0]')) j WHERE n.family = 'scalar'
    UNION ALL SELECT CAST(NULL AS TEXT), CAST(NULL AS TEXT), CAST(NULL AS INTEGER), CAST(NULL AS TEXT),
        CAST(NULL AS INTEGER), NULL, CAST(NULL AS REAL) WHERE 0"""


@dataclass(frozen=True)
class _NewTables:
    """A migration that only adds tables, so that a store can still be read without it."""

    script: str

    @property
    def statements(self) -> list[str]:
        return self.script.split(";\n\n")

    def create(self, connection: sqlite3.Connection) -> None:
        # This is plain SQL, because sqlite-utils cannot create WITHOUT ROWID tables. The statements run one
        # by one, because running them as a script would commit the transaction.
        for statement in self.statements:
            connection.execute(statement)


_Migration: TypeAlias = _NewTables | Callable[["Database"], None]
_ALLOW_SEGMENTS = _NewTables(_POWERS_OF_TWO)

# A function gets a `sqlite_utils.Database`. The names are only for people: the position decides.
MIGRATIONS: dict[str, _Migration] = {
    "create_tables": _NewTables(_TABLES),
    "add_timings": _NewTables(_TIMING_TABLES),
    "add_access": _NewTables(_ACCESS_TABLES),
    "allow_segments": _ALLOW_SEGMENTS,
}
_VERSION_WITH_SEGMENTS = list(MIGRATIONS).index("allow_segments") + 1


# The statement that creates each optional table, index and trigger, by its name.
_OPTIONAL_STATEMENTS = {
    statement.split()[2]: statement for statement in _NewTables(_OPTIONAL_TABLES + _LISTING_TABLES).statements
}


def latest_version() -> int:
    """Return the newest version of the format that this release reads and writes."""
    return len(MIGRATIONS)


def required_version() -> int:
    """Return the version that a store must have before this release writes to it."""
    is_last_on_demand = latest_version() == _VERSION_WITH_SEGMENTS
    return latest_version() - is_last_on_demand


def migrate(connection: sqlite3.Connection, stored_version: int, version: int | None = None) -> None:
    """Bring an empty or older store to `version`, by default the required one, inside a write transaction."""
    version = version or required_version()
    for migration in list(MIGRATIONS.values())[stored_version:version]:
        if isinstance(migration, _NewTables):
            migration.create(connection)
        else:
            import sqlite_utils  # It imports pandas if it can, which takes half a second.

            migration(sqlite_utils.Database(connection, execute_plugins=False, recursive_triggers=False))
    views = _VIEWS | ({"scalars": _SCALARS_WITH_SEGMENTS} if version >= _VERSION_WITH_SEGMENTS else {})
    for name, sql in views.items():
        _replace_view(connection, name, sql)
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {version}")


def allows_segments(connection: sqlite3.Connection) -> bool:
    """Return whether the store's version keeps out the releases that would not see the points in segments."""
    return _read_version(connection) >= _VERSION_WITH_SEGMENTS


def allow_segments(connection: sqlite3.Connection) -> None:
    """Migrate the store, unless it allows segments already. This changes no data, so it takes no time."""
    if not allows_segments(connection):
        migrate(connection, _read_version(connection), _VERSION_WITH_SEGMENTS)


def add_temporary_tables(connection: sqlite3.Connection, stored_version: int) -> bool:
    """Let a connection read an older store without changing it, by adding the newer tables as empty ones.

    Return False if a pending migration does more than add tables, so that the store must be migrated.
    Migrating is avoided because the store may be read-only, or shared with jobs that run the older release.
    """
    statements = []
    for migration in list(MIGRATIONS.values())[stored_version : required_version()]:
        if not isinstance(migration, _NewTables):
            return False
        statements += migration.statements
    statements += list_missing_optional(connection)
    if statements:
        connection.execute("PRAGMA temp_store = MEMORY")
    for statement in statements:
        if "CREATE TABLE" in statement:
            connection.execute(statement.replace("CREATE TABLE", "CREATE TEMP TABLE"))
    return True


def list_missing_optional(connection: sqlite3.Connection) -> list[str]:
    """Return the statements that create those optional tables, indexes and triggers that the store lacks."""
    (listing,) = connection.execute("SELECT group_concat(name, ' ') FROM sqlite_master").fetchone()
    names = set(listing.split())
    return [statement for name, statement in _OPTIONAL_STATEMENTS.items() if name not in names]


def renew_view(connection: sqlite3.Connection, name: str) -> None:
    """Replace a view that an earlier release defined differently. That release can still use the store."""
    query = "SELECT 1 FROM sqlite_master WHERE name = ? AND instr(sql, ?)"
    if not connection.execute(query, (name, _VIEWS[name].strip())).fetchone():
        _replace_view(connection, name, _VIEWS[name])


def _replace_view(connection: sqlite3.Connection, name: str, sql: str) -> None:
    connection.execute(f"DROP VIEW IF EXISTS {name}")
    connection.execute(f"CREATE VIEW {name} AS {sql}")


def _read_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
