"""What people add to a session afterwards, and what the list of sessions shows of each."""

import json
from typing import Any, NamedTuple

import msgspec

from dashtrain.losses import TRAINING_LOSSES
from dashtrain.records import Labels
from dashtrain.store.connection import Connection, transaction

# Labels are a fact of the session's first worker, so whatever copies or deletes facts takes them along.
_FIRST_WORKER = "(SELECT min(id) FROM _workers WHERE session = s.id)"
_IN_ORDER = f" {' '.join(TRAINING_LOSSES)} "
_LEADER = "(SELECT id FROM _workers WHERE session = s.id ORDER BY rank IS NULL, rank, id LIMIT 1)"


class Digest(NamedTuple):
    config: dict[str, Any]
    loss: float | None  # The last. NaN if that is NaN.


def write_labels(connection: Connection, session: str, name: str | None, labels: Labels) -> None:
    with transaction(connection):
        connection.execute(
            "UPDATE _sessions SET name = coalesce(?, name), revision = revision + 1 WHERE key = ?",
            (name, session),
        )
        connection.execute(
            f"INSERT OR REPLACE INTO _facts SELECT {_FIRST_WORKER}, 'labels', 0, ? FROM _sessions s "
            "WHERE key = ?",
            (msgspec.json.encode(labels).decode(), session),
        )


def list_labels(connection: Connection) -> dict[str, Labels]:
    rows = connection.execute(
        f"""SELECT key, json FROM _sessions s
            JOIN _facts ON worker = {_FIRST_WORKER} AND section = 'labels' AND attempt = 0"""
    )
    return {session: msgspec.json.decode(text, type=Labels) for session, text in rows}


def list_digests(connection: Connection) -> dict[str, Digest]:
    rows = connection.execute(
        f"""SELECT key,
               (SELECT json FROM _facts WHERE worker = leader AND section = 'config' ORDER BY attempt DESC),
               (SELECT coalesce(value, 'nan') FROM _points WHERE series = (
                    SELECT id FROM _series WHERE worker = leader AND family = 'scalar'
                    AND lower(name) IN {TRAINING_LOSSES}
                    ORDER BY instr('{_IN_ORDER}', ' ' || lower(name) || ' '))
                ORDER BY step DESC)
            FROM (SELECT key, {_LEADER} AS leader FROM _sessions s)"""
    )
    return {key: Digest(json.loads(config or "{}"), loss and float(loss)) for key, config, loss in rows}
