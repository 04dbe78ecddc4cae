"""Reads what a list of sessions shows, for many sessions in one statement.

Each function takes row ids of `_sessions`, and returns its results by row id. It leaves out a session that
has nothing to return.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from dashtrain.core.records import Labels
from dashtrain.store.connection import Connection
from dashtrain.store.diagnoses import Headline, read_headlines
from dashtrain.store.scalars import rollup
from dashtrain.store.schema import IS_ALIVE
from dashtrain.store.sessions.read import SessionRow

_KEYS_PER_STATEMENT = 500
_TOP_LEVEL_SHIFT = (rollup.LEVELS - 1) * rollup.LEVEL_SHIFT
_BY_RANK = "ORDER BY w.rank IS NULL, w.rank, w.id"
# `n` is the scalar `:name` of the worker with the lowest rank that has it, in each session `j.value`.
_SERIES_OF_SESSIONS = f"""json_each(:sessions) j CROSS JOIN _series n ON n.id = (
    SELECT own.id FROM _workers w JOIN _series own ON own.worker = w.id
    WHERE w.session = j.value AND own.family = 'scalar' AND own.name = :name
    AND EXISTS (SELECT 1 FROM _points WHERE series = own.id) {_BY_RANK})"""
_LAST_VALUE = "(SELECT value FROM _points WHERE series = n.id ORDER BY step DESC)"


class MetricSummary(NamedTuple):
    """The values of one scalar in the current view. The extremes are NaN if no value is finite."""

    last: float
    lowest: float
    highest: float


class Judgement(NamedTuple):
    """What the stored diagnosis says of a session."""

    headline: Headline | None
    is_diagnosed: bool  # Whether a diagnosis is stored, or the job will still store one.
    has_more_than_scalars: bool  # Whether it has reports, or rules of its own, that can be judged.


def read_rows(connection: Connection, sessions: Sequence[int]) -> dict[int, SessionRow]:
    """Return the rows of the public view `sessions`."""
    ids_by_key = dict(_select(connection, "s.key, s.id", sessions))
    keys = list(ids_by_key)
    rows = {}
    for start in range(0, len(keys), _KEYS_PER_STATEMENT):
        # With a subquery in place of this list, SQLite would compute the view for all sessions.
        some_keys = keys[start : start + _KEYS_PER_STATEMENT]
        query = f"SELECT * FROM sessions WHERE id IN ({','.join('?' * len(some_keys))})"
        for row in map(SessionRow._make, connection.execute(query, some_keys)):
            rows[ids_by_key[row.id]] = row
    return rows


def read_names(connection: Connection, sessions: Sequence[int]) -> dict[int, str | None]:
    """Return the names. A session that was given none has None."""
    return dict(_select(connection, "s.id, s.name", sessions))


def read_projects(connection: Connection, sessions: Sequence[int]) -> dict[int, str]:
    """Return the projects. A session that belongs to none has an empty text."""
    return dict(_select(connection, "s.id, coalesce(s.project, '')", sessions))


def read_labels(connection: Connection, sessions: Sequence[int]) -> dict[int, Labels]:
    """Return the notes and the tags."""
    labels = """(SELECT json FROM _facts WHERE section = 'labels' AND attempt = 0
                 AND worker = (SELECT min(id) FROM _workers WHERE session = s.id))"""
    rows = _select(connection, f"s.id, {labels}", sessions)
    return {session: msgspec.json.decode(text, type=Labels) for session, text in rows if text}


def read_configs(connection: Connection, sessions: Sequence[int]) -> dict[int, dict[str, Any]]:
    """Return the latest config of the worker with the lowest rank that has one."""
    config = f"""(SELECT json FROM _workers w JOIN _facts f ON f.worker = w.id AND f.section = 'config'
                  WHERE w.session = s.id {_BY_RANK}, f.attempt DESC)"""
    rows = _select(connection, f"s.id, {config}", sessions)
    return {session: json.loads(text) for session, text in rows if text}


def read_scalar_names(connection: Connection, sessions: Sequence[int]) -> dict[int, tuple[str, ...]]:
    """Return the names of all workers' scalars. Sessions that have the same names share one tuple."""
    names = """(SELECT json_group_array(DISTINCT n.name) FROM _workers w JOIN _series n ON n.worker = w.id
                WHERE w.session = s.id AND n.family = 'scalar')"""
    names_by_text: dict[str, tuple[str, ...]] = {}
    names_by_session = {}
    for session, text in _select(connection, f"s.id, {names}", sessions):
        if text not in names_by_text:
            names_by_text[text] = tuple(json.loads(text))
        names_by_session[session] = names_by_text[text]
    return names_by_session


def read_metric(connection: Connection, sessions: Sequence[int], name: str) -> dict[int, MetricSummary]:
    """Summarise a scalar, from the worker with the lowest rank that has it.

    The extremes come from the coarsest roll-ups and the tail after them, so a long run costs no more.
    """
    top_buckets = f"FROM _buckets WHERE series = n.id AND shift = n.shift + {_TOP_LEVEL_SHIFT}"
    tail = "FROM _points WHERE series = n.id AND step >= n.rolled_to AND abs(value) < 9e999"
    packed_tail = "FROM _segments WHERE series = n.id AND next_step > n.rolled_to"
    rows = connection.execute(
        f"""SELECT j.value, {_LAST_VALUE},
                (SELECT min(low) {top_buckets}), (SELECT min(value) {tail}), (SELECT min(low) {packed_tail}),
                (SELECT max(high) {top_buckets}), (SELECT max(value) {tail}), (SELECT max(high) {packed_tail})
            FROM {_SERIES_OF_SESSIONS}""",
        {"sessions": json.dumps(sessions), "name": name},
    )
    summaries = {}
    for session, last, *extremes in rows:
        finite = [value for value in extremes if value is not None] or [math.nan]
        # SQLite stores NaN as NULL.
        summaries[session] = MetricSummary(math.nan if last is None else last, min(finite), max(finite))
    return summaries


def read_last_values(connection: Connection, sessions: Sequence[int], name: str) -> dict[int, float]:
    """Return the `last` of `read_metric`, which costs much less without the extremes."""
    query = f"SELECT j.value, {_LAST_VALUE} FROM {_SERIES_OF_SESSIONS}"
    rows = connection.execute(query, {"sessions": json.dumps(sessions), "name": name})
    return {session: math.nan if last is None else last for session, last in rows}


def read_judgements(connection: Connection, sessions: Sequence[int]) -> Mapping[int, Judgement]:
    """Return what the cache of findings says. This runs no rule."""
    of_session = "FROM _workers w WHERE w.session = s.id AND"
    diagnosis = "FROM _diagnoses d WHERE d.worker = w.id AND d.attempt = w.attempt"
    columns = f"""s.id,
        EXISTS (SELECT 1 {of_session} (EXISTS (SELECT 1 {diagnosis})
            OR EXISTS (SELECT 1 FROM _attempts WHERE worker = w.id AND status = 'running' AND {IS_ALIVE}))),
        EXISTS (SELECT 1 {of_session} (EXISTS (SELECT 1 FROM _tables WHERE worker = w.id)
            OR EXISTS (SELECT 1 FROM _facts WHERE worker = w.id AND section = 'findings')))"""
    headlines = read_headlines(connection, sessions)
    return {
        session: Judgement(headlines.get(session), bool(is_diagnosed), bool(has_more))
        for session, is_diagnosed, has_more in _select(connection, columns, sessions)
    }


def find_diverged(connection: Connection, sessions: Sequence[int]) -> dict[int, bool]:
    """Return True where a critical finding says that the loss has left its course for good."""
    rows = connection.execute(
        """SELECT w.session FROM json_each(?) j CROSS JOIN _workers w ON w.session = j.value
           CROSS JOIN _diagnoses d ON d.worker = w.id AND d.attempt = w.attempt
           WHERE d.rank AND EXISTS (
               SELECT 1 FROM json_each(d.json) f WHERE json_extract(f.value, '$.rule') = 'divergence'
               AND json_extract(f.value, '$.severity') = 'critical')""",
        (json.dumps(sessions),),
    )
    return {session: True for (session,) in rows}


def _select(connection: Connection, columns: str, sessions: Sequence[int]) -> Iterable[Any]:
    """Return a row for each of these sessions that exists. In `columns`, `s` is its row of `_sessions`."""
    query = f"SELECT {columns} FROM json_each(?) j CROSS JOIN _sessions s ON s.id = j.value"
    return connection.execute(query, (json.dumps(sessions),))
