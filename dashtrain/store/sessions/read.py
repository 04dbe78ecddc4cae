"""Reads the sessions and workers of a store, and finds where a worker would resume."""

from typing import NamedTuple

from dashtrain.store.connection import Connection
from dashtrain.store.schema import IS_ALIVE


class SessionRow(NamedTuple):
    """A row of the public view `sessions`."""

    id: str
    name: str
    project: str | None
    status: str
    started: float
    updated: float
    last_step: int | None
    workers: int


class WorkerRow(NamedTuple):
    """A worker, with the state of its latest attempt."""

    key: int  # The row id in `_workers`. Functions that read a worker's data take it as `worker`.
    name: str
    rank: int | None
    attempt: int  # The number of the latest attempt.
    host: str
    process: int
    status: str
    last_step: int | None
    dropped: int


class Revisions(NamedTuple):
    """Counters that rise when a session is written to, so that a page knows when it must be drawn again."""

    training: int  # This rises with every change except system samples.
    system: int  # This rises with every change to the recorded data.
    reports: int  # This rises only with reports, facts and new attempts.


class StoreFingerprint(NamedTuple):
    """Cheap values that change with the list of sessions, including its statuses and top findings."""

    newest_started: float | None
    newest_session: str | None
    attempts: int
    unended_attempts: int
    live_attempts: int
    headlines: str | None
    last_fact: int | None  # This rises with every stored fact, and so also when a session is renamed.


class Progress(NamedTuple):
    """The step at which a new attempt begins, and the totals that it continues from."""

    start_step: int = 0
    counted_step: int = -1  # The last step that `runtime` and `examples` include.
    runtime: float = 0.0
    examples: int | None = None


def list_sessions(connection: Connection) -> list[SessionRow]:
    """Return all sessions, oldest first."""
    return [SessionRow(*row) for row in connection.execute("SELECT * FROM sessions ORDER BY started, id")]


def find_session(connection: Connection, session: str) -> SessionRow | None:
    """Return the session with this id, or None."""
    row = connection.execute("SELECT * FROM sessions WHERE id = ?", (session,)).fetchone()
    return SessionRow(*row) if row else None


def find_newest(connection: Connection) -> tuple[float, str] | None:
    """Return the start and the id of the session that started last, or None if there are no sessions."""
    started, session = connection.execute("SELECT max(started), key FROM _sessions").fetchone()
    return None if session is None else (started, session)


def read_fingerprint(connection: Connection) -> StoreFingerprint:
    """Return the store's current fingerprint."""
    # Beside `max(started)`, SQLite takes a plain column such as `key` from the row that has the maximum.
    row = connection.execute(
        f"""SELECT max(started), key, (SELECT count(*) FROM _attempts),
               (SELECT count(*) FROM _attempts WHERE status = 'running'),
               (SELECT count(*) FROM _attempts WHERE status = 'running' AND {IS_ALIVE}),
               (SELECT group_concat(worker || rule || rank) FROM _diagnoses WHERE rank),
               (SELECT max(rowid) FROM _facts)
           FROM _sessions""",
    ).fetchone()
    return StoreFingerprint(*row)


def read_revisions(connection: Connection, session: str) -> Revisions:
    """Return the revision counters of a session, which must exist."""
    query = "SELECT revision, system_revision, report_revision FROM _sessions WHERE key = ?"
    return Revisions(*connection.execute(query, (session,)).fetchone())


def list_workers(connection: Connection, session: str) -> list[WorkerRow]:
    """Return the session's workers in no particular order. The list is empty if there is no such session."""
    rows = connection.execute(
        """SELECT w.id, v.worker, v.rank, v.attempt, v.host, v.process, v.status, v.last_step, v.dropped
           FROM _sessions s JOIN _workers w ON w.session = s.id
           JOIN workers v ON v.session = s.key AND v.worker = w.name WHERE s.key = ?""",
        (session,),
    )
    return [WorkerRow(*row) for row in rows]


def read_progress(
    connection: Connection, session: str, worker: str, start_step: int | None, *, in_lockstep: bool = False
) -> Progress | None:
    """Return where the worker resumes, or None if it has not written to this session.

    Without `start_step`, it resumes after its last stored step. Workers that are `in_lockstep` resume after
    the last step of any worker: a rank that was killed has stored fewer steps, but all must count alike.
    """
    workers = list_workers(connection, session)
    own_row = next((row for row in workers if row.name == worker), None)
    if own_row is None:
        return None
    if start_step is None:
        deciding_rows = workers if in_lockstep else [own_row]
        last_steps = [row.last_step for row in deciding_rows if row.last_step is not None]
        start_step = max(last_steps, default=-1) + 1
    totals = connection.execute(
        """SELECT step, runtime, examples FROM _reports
           WHERE worker = ? AND current AND step < ? AND runtime IS NOT NULL ORDER BY step DESC LIMIT 1""",
        (own_row.key, start_step),
    ).fetchone()
    if totals is None:
        return Progress(start_step, counted_step=start_step - 1)
    return Progress(start_step, *totals)
