"""Handles two jobs that run at the same time as the same worker of one session.

The later job looks like a resume, so it takes over the current view. The earlier job can show that it has not
ended only by writing again. It then keeps the session running, and its hidden records count as lost.
"""

import time

from dashtrain.core.records import Batch
from dashtrain.store import schema
from dashtrain.store.connection import Connection
from dashtrain.store.sessions.attempts import Attempt, find_attempt


def presume_ended(connection: Connection, successor: Attempt) -> None:
    """Clear the heartbeat of the attempt before `successor`.

    That attempt may have been killed a second ago, so its last heartbeat does not prove that it still runs.
    """
    connection.execute(
        "UPDATE _attempts SET heartbeat = 0 WHERE worker = ? AND number = ?",
        (successor.worker, successor.number - 1),
    )


def may_overlap(connection: Connection, attempt: Attempt) -> bool:
    """Return whether an earlier attempt still runs, or has not had the time to show that it does."""
    if attempt.number == 0:
        return False
    query = f"""SELECT 1 FROM _attempts WHERE worker = :worker AND number < :number AND status = 'running'
        AND ({schema.IS_ALIVE}
             OR (SELECT started FROM _attempts WHERE worker = :worker AND number = :number) > :recently)"""
    recently = time.time() - schema.LOST_AFTER_SECONDS
    values = {"worker": attempt.worker, "number": attempt.number, "recently": recently}
    return connection.execute(query, values).fetchone() is not None


def is_sign_of_life(batch: Batch) -> bool:
    """Return False for a batch that may come from the spool, or from a copy, of a job that has ended."""
    return batch.counts_hidden or not batch.is_late


def count_hidden_records(connection: Connection, batch: Batch) -> int | None:
    """Count the records that a later attempt hides of this batch's attempt, and store them as dropped.

    Call this after storing the batch. It returns the value that `StoreWriter.hidden` describes.
    """
    attempt = find_attempt(connection, batch.origin.writer)
    if attempt is None or attempt.is_latest:
        return None
    if is_sign_of_life(batch):
        # In a store from an earlier release, the view looks only at the latest attempt for the status.
        schema.renew_view(connection, "workers")
    if not batch.counts_hidden:
        return 0
    (hidden,) = connection.execute(
        """SELECT (SELECT count(*) FROM _superseded_points WHERE attempt = :attempt
                   AND series IN (SELECT id FROM _series WHERE worker = :worker AND family = 'scalar'))
               + (SELECT count(*) FROM _reports WHERE worker = :worker AND attempt = :attempt AND NOT current)
        """,
        {"worker": attempt.worker, "attempt": attempt.number},
    ).fetchone()
    dropped = batch.dropped + hidden
    if dropped > attempt.dropped:
        connection.execute(
            "UPDATE _attempts SET dropped = ? WHERE writer = ?", (dropped, batch.origin.writer)
        )
        connection.execute("UPDATE _sessions SET revision = revision + 1 WHERE id = ?", (attempt.session,))
    return int(hidden)
