"""Keeps the job's steps of the scalars that have their own counter.

Such a scalar is stored at its counts, like any other at its steps. A second series of the same name, in the
family `JOB_STEP`, has the same counts, and its values are the job's steps. A scalar has its own counter
exactly while that series has a point. So the format of the store is the same with and without such scalars.
Neither series has segments.
"""

from collections.abc import Sequence
from typing import Final, cast

from msgspec.structs import replace

from dashtrain.core.axes import MAX_LEAD_STEPS
from dashtrain.core.records import Points, PointsFamily
from dashtrain.store.connection import Connection
from dashtrain.store.scalars import rollup
from dashtrain.store.sessions.attempts import Attempt, set_last_step

JOB_STEP: Final = cast(PointsFamily, "job_step")  # This family exists only inside a store.

# This query gives the name of each scalar of `:worker` that has its own counter, and the ids of both series.
COUNTED_SERIES = f"""
    SELECT j.name, n.id AS scalar, j.id AS job_steps FROM _series j
    JOIN _series n ON n.worker = j.worker AND n.family = 'scalar' AND n.name = j.name
    WHERE j.worker = :worker AND j.family = '{JOB_STEP}'
    AND EXISTS (SELECT 1 FROM _points WHERE series = j.id)"""

_SERIES_ID = "(SELECT id FROM _series WHERE worker = :worker AND name = :name AND family = '{}')"


def add_job_steps(
    connection: Connection, attempt: Attempt, records: Sequence[Points]
) -> tuple[list[Points], bool]:
    """Return the records, with a step for every count, followed by the series of those steps.

    Also return whether values that were stored before have been given other steps.
    """
    stored_names = {name for name, _, _ in connection.execute(COUNTED_SERIES, {"worker": attempt.worker})}
    if not stored_names and not any(record.job_steps for record in records):
        return list(records), False
    records_by_name: dict[str, list[Points]] = {}
    completed: list[Points] = []
    for record in records:
        if record.family == "scalar":
            records_by_name.setdefault(record.name, []).append(record)
        else:
            completed.append(record)
    has_moved_values = False
    for name, own_records in records_by_name.items():
        if name not in stored_names and not any(record.job_steps for record in own_records):
            completed += own_records
            continue
        job_steps, has_moved = _collect_job_steps(connection, attempt, own_records, name in stored_names)
        has_moved_values |= has_moved
        completed += [replace(record, job_steps=job_steps) for record in own_records]
        times = [attempt.epoch_micros / 1e6] * len(job_steps)  # These take no space, and are never read.
        completed.append(Points(JOB_STEP, name, list(job_steps), times, list(job_steps.values()), job_steps))
    return completed, has_moved_values


def _collect_job_steps(
    connection: Connection, attempt: Attempt, records: list[Points], is_stored: bool
) -> tuple[dict[int, int], bool]:
    """Return the steps to store for one scalar, and whether they include those of earlier values."""
    given: dict[int, int] = {}
    corrections: list[dict[int, int]] = []
    for record in records:
        if record.job_steps and record.steps:
            given |= record.job_steps
        elif record.job_steps:
            corrections.append(record.job_steps)

    job_steps: dict[int, int] = {}
    if unknown := [count for record in records for count in record.steps if count not in given]:
        # A resumed job has to find out again that these counts are no steps.
        query = "SELECT start_step FROM _attempts WHERE worker = ? AND number = ?"
        (start_step,) = connection.execute(query, (attempt.worker, attempt.number)).fetchone()
        current_step = max(start_step, attempt.last_step or 0)
        for count in unknown:
            if start_step <= count <= 2 * current_step + MAX_LEAD_STEPS:  # It may be the step now.
                current_step = count
            job_steps[count] = current_step
    job_steps |= given
    if is_stored and not corrections:
        return job_steps, False

    values = {"worker": attempt.worker, "name": records[0].name, "attempt": attempt.number}
    rollup.unpack_segments(connection, f"_segments WHERE series = {_SERIES_ID.format('scalar')}", values)
    earlier = connection.execute(
        f"""SELECT p.step, CAST(coalesce(j.value, p.step) AS INTEGER) FROM _points p
            LEFT JOIN _points j ON j.series = {_SERIES_ID.format(JOB_STEP)} AND j.step = p.step
            WHERE p.series = {_SERIES_ID.format("scalar")} AND (j.step IS NULL OR p.attempt = :attempt)""",
        values,
    ).fetchall()
    job_steps = dict(earlier) | job_steps
    for correction in corrections:
        job_steps |= correction
    # No value was logged at a later step than the values that followed it.
    first_count, limit = min((corrections[-1] if corrections else given).items())
    for count, step in job_steps.items():
        if count < first_count and step > limit:
            job_steps[count] = limit
    return job_steps, bool(earlier)


def lower_last_step(connection: Connection, worker: int) -> None:
    """Work out the worker's last step again, because counts that were taken for steps may have set it."""
    (last_step,) = connection.execute(
        f"""SELECT CAST(max(step) AS INTEGER) FROM (
                SELECT max(step) AS step FROM _reports WHERE worker = :worker AND current
                UNION ALL
                SELECT CASE family WHEN '{JOB_STEP}' THEN (SELECT max(value) FROM _points WHERE series = s.id)
                                   ELSE (SELECT max(step) FROM _points WHERE series = s.id) END
                FROM _series s WHERE worker = :worker AND family != 'system'
                AND id NOT IN (SELECT scalar FROM ({COUNTED_SERIES})))""",
        {"worker": worker},
    ).fetchone()
    set_last_step(connection, worker, last_step)
