"""Lists the ids of a store's sessions, each with marks that change when the session does.

Reading these for 20,000 sessions takes too long for every request. So a later listing reads only the sessions
that the table `_changes` names. Triggers fill that table, and they also run in the jobs of earlier releases.
"""

import json
from collections import Counter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from dashtrain.core.records import Integers
from dashtrain.store.connection import Connection
from dashtrain.store.schema import IS_ALIVE

MARK_ROWS = 4
ROW_ID, STARTED, _WRITES, _LIVE_ATTEMPTS = range(MARK_ROWS)  # These are the rows of the marks.


class _Change(NamedTuple):
    """A row of `_changes`. Its random token tells it from the row of that number in another file."""

    number: int
    token: int


class Listing(NamedTuple):
    """The sessions of one store, in the order of their row ids."""

    ids: NDArray[Any]
    # Each session has a column: its row id, its start in microseconds, a number that changes with each
    # write, and the number of its live attempts. Only the last one tells when a worker becomes `lost`.
    marks: Integers
    last_change: _Change | None  # Without it, a later listing cannot build on this one.


def read_listing(connection: Connection, older: Listing | None = None) -> Listing:
    """Return all sessions of a store. What has not changed is taken from an `older` listing of that store."""
    changed = _list_changed(connection, older.last_change) if older else None
    if older is None or changed is None:
        ids, marks = _read_rows(connection, "_sessions")
    else:
        source = "json_each(?) j CROSS JOIN _sessions ON _sessions.id = j.value"
        new_ids, new_marks = _read_rows(connection, source, json.dumps(changed))
        kept = np.flatnonzero(~np.isin(older.marks[ROW_ID], changed))
        ids = np.concatenate([older.ids[kept], new_ids])
        marks = np.hstack([older.marks.take(kept, axis=1), new_marks])
    last = connection.execute("SELECT number, token FROM _changes ORDER BY number DESC LIMIT 1").fetchone()
    return _make_listing(connection, ids, marks, _Change(*last) if last else None)


def read_newest(connection: Connection, count: int) -> Listing:
    """Return this many of the sessions that started last."""
    newest = "_sessions WHERE id IN (SELECT id FROM _sessions ORDER BY started DESC, id DESC LIMIT ?)"
    return _make_listing(connection, *_read_rows(connection, newest, count), None)


def _list_changed(connection: Connection, since: _Change | None) -> list[int] | None:
    """Return the row ids of the sessions that may have been added, written or deleted since a change.

    The result is None if the store cannot tell: it no longer keeps that change, or the file was replaced.
    """
    query = "SELECT 1 FROM _changes WHERE number = ? AND token = ?"
    if since is None or not connection.execute(query, since).fetchone():
        return None
    # The change itself is included, because it also stands for later writes of its session.
    query = "SELECT json_group_array(DISTINCT session) FROM _changes WHERE number >= ?"
    sessions: list[int] = json.loads(connection.execute(query, (since.number,)).fetchone()[0])
    return sessions


def _read_rows(connection: Connection, source: str, *values: object) -> tuple[NDArray[Any], Integers]:
    """Return the ids and the marks of the sessions in `source`, without their live attempts."""
    # Fetching all sessions as one row releases the GIL only once. `bulk.py` explains why that matters.
    # `updated` tells a session from one that was deleted and imported again, and so has the same revision.
    ids, *columns = connection.execute(
        f"""SELECT json_group_array(_sessions.key), json_group_array(_sessions.id),
               json_group_array(CAST(started * 1e6 AS INT)),
               json_group_array(revision + CAST(updated * 1e6 AS INT) % 1000000000 * 1000000)
           FROM {source}""",
        values,
    ).fetchone()
    marks = [np.fromstring(column[1:-1], np.int64, sep=",") for column in columns]
    return np.array(msgspec.json.decode(ids), object), np.array([*marks, np.zeros_like(marks[ROW_ID])])


def _make_listing(
    connection: Connection, ids: NDArray[Any], marks: Integers, last_change: _Change | None
) -> Listing:
    """Put the sessions in order, and count their live attempts."""
    order = np.argsort(marks[ROW_ID], kind="stable")
    marks = marks.take(order, axis=1)
    (live_sessions,) = connection.execute(
        f"""SELECT json_group_array((SELECT session FROM _workers WHERE id = worker)) FROM _attempts
            WHERE status = 'running' AND {IS_ALIVE}"""
    ).fetchone()
    live_counts = Counter(json.loads(live_sessions))
    is_live = np.isin(marks[ROW_ID], list(live_counts))
    marks[_LIVE_ATTEMPTS] = 0
    marks[_LIVE_ATTEMPTS, is_live] = [live_counts[row_id] for row_id in marks[ROW_ID, is_live].tolist()]
    return Listing(ids[order], marks, last_change)
