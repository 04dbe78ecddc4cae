"""Sessions, workers and attempts come into being with the first batch that names them."""

from typing import NamedTuple

from dashtrain.records import MAX_STEP, Origin
from dashtrain.store.connection import Connection


class Attempt(NamedTuple):
    session: int
    worker: int
    number: int
    epoch: int  # Epoch microseconds. A point's time is stored as the shorter distance from it.
    sequence: int
    status: str
    dropped: int
    last_step: int | None
    latest: bool
    cut: int  # From this step on, a later attempt has taken over.


def find_attempt(connection: Connection, writer: str) -> Attempt | None:
    row = connection.execute(
        """SELECT w.session, w.id, a.number, w.epoch, a.sequence, a.status, a.dropped, w.last_step,
               a.number = w.attempt,
               (SELECT coalesce(min(start_step), ?) FROM _attempts WHERE worker = w.id AND number > a.number)
           FROM _attempts a JOIN _workers w ON w.id = a.worker WHERE a.writer = ?""",
        (MAX_STEP + 1, writer),
    ).fetchone()
    return Attempt(*row) if row else None


def begin_attempt(connection: Connection, origin: Origin, now: float) -> Attempt:
    connection.execute(
        """INSERT INTO _sessions (key, name, project, started, updated) VALUES (?, ?, ?, ?, ?)
           ON CONFLICT (key) DO UPDATE SET name = coalesce(name, excluded.name),
               project = coalesce(project, excluded.project), started = min(started, excluded.started)""",
        (origin.session, origin.name, origin.project, origin.started, now),
    )
    connection.execute(
        """INSERT INTO _workers (session, name, rank, epoch) SELECT id, ?, ?, ? FROM _sessions WHERE key = ?
           ON CONFLICT (session, name) DO UPDATE SET attempt = attempt + 1""",
        (origin.worker, origin.rank, round(origin.started * 1e6), origin.session),
    )
    connection.execute(
        """INSERT INTO _attempts (worker, number, writer, start_step, started, host, process)
           SELECT w.id, w.attempt, ?, ?, ?, ?, ? FROM _workers w JOIN _sessions s ON s.id = w.session
           WHERE s.key = ? AND w.name = ?""",
        (
            *(origin.writer, origin.start_step, origin.started, origin.host, origin.process),
            *(origin.session, origin.worker),
        ),
    )
    attempt = find_attempt(connection, origin.writer)
    assert attempt is not None
    return attempt
