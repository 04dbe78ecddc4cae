"""Tells with one cheap query whether a session has changed, while other sessions are being written."""

from typing import NamedTuple

from dashtrain.core.names import escape_for_sqlite
from dashtrain.store.connection import Connection
from dashtrain.store.schema import IS_ALIVE

# This reads the tables, because preparing a query of the view `sessions` takes ten times as long.
_MARK = f"""
    SELECT key, name, project, started, updated, revision, system_revision, report_revision,
        (SELECT group_concat(writer) FROM _workers w JOIN _attempts ON worker = w.id
         WHERE w.session = s.id AND status = 'running' AND {IS_ALIVE})
    FROM _sessions s"""


class SessionMark(NamedTuple):
    """While this stays equal, so do the session's `SessionRow`, its workers' rows and its `Revisions`."""

    id: str
    name: str | None
    project: str | None
    started: float
    updated: float
    training_revision: int
    system_revision: int
    report_revision: int
    live_writers: str | None  # A worker becomes lost without any write.


def read_mark(connection: Connection, session: str | None) -> SessionMark | None:
    """Return the mark of this session, or None if the store lacks it. The default is the newest session."""
    if session:
        row = connection.execute(f"{_MARK} WHERE key = ?", (escape_for_sqlite(session),)).fetchone()
    else:
        newest = "SELECT key FROM (SELECT max(started), key FROM _sessions)"
        row = connection.execute(f"{_MARK} WHERE key = ({newest})").fetchone()
    return SessionMark(*row) if row else None
