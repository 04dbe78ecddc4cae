"""The family of `Points` records."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from dashtrain.core.records import Points, PointsFamily
from dashtrain.core.step_series import encode_values
from dashtrain.store.connection import Connection
from dashtrain.store.family import Change, NamesByQuota, RecordFamily, Revision, SizedRecord, Table
from dashtrain.store.scalars.curves import StepRange
from dashtrain.store.scalars.job_steps import JOB_STEP, add_job_steps, lower_last_step
from dashtrain.store.scalars.read import SeriesReader
from dashtrain.store.scalars.write import append_points, supersede_points
from dashtrain.store.sessions.attempts import Attempt
from dashtrain.store.sessions.read import WorkerRow

_POINTS_PER_RECORD = 20_000
_BYTES_PER_POINT = 24
_BYTES_PER_JOB_STEP = 14

_OF_WORKER = "series IN (SELECT id FROM _series WHERE worker = :worker)"
_SUPERSEDED_POINTS = Table("_superseded_points", _OF_WORKER)
_SEGMENTS = Table("_segments", _OF_WORKER)
_STEP_BOUNDS = {
    "_points": "min(step), max(step)",
    "_segments": "min(first_step), max(next_step)",
    "_superseded_points": "min(step), max(step)",
}

# The first and the last step that one attempt wrote, by the family and the name of the series.
_StepRanges: TypeAlias = dict[tuple[PointsFamily, str], StepRange]


class SeriesRecords(RecordFamily[Points]):
    """Stores logged scalars, system samples and rates, with the roll-ups that charts read."""

    tables = (
        Table("_points", _OF_WORKER),
        _SEGMENTS,
        _SUPERSEDED_POINTS,
        Table("_buckets", _OF_WORKER),
        Table("_series"),
    )

    def append(self, connection: Connection, attempt: Attempt, records: Sequence[Points]) -> Change:
        records, has_moved_values = add_job_steps(connection, attempt, records)
        records = [points for points in records if points.steps]
        if not records:
            return Change(Revision.NONE)
        append_points(connection, attempt, records)
        all_steps = [points.list_job_steps() for points in records if points.family == "scalar"]
        # Scalars that were logged together share one list of steps.
        last_steps = [max(steps) for steps in {id(steps): steps for steps in all_steps}.values()]
        if has_moved_values and attempt.is_latest:
            lower_last_step(connection, attempt.worker)
            return Change(Revision.REPORTS, max(last_steps, default=-1), has_reset_last_step=True)
        if last_steps:
            return Change(Revision.TRAINING, max(last_steps))
        return Change(Revision.SYSTEM)

    def supersede(self, connection: Connection, attempt: Attempt, step: int) -> None:
        supersede_points(connection, attempt.worker, step)

    def renumber(self, connection: Connection, worker: int, first: int) -> None:
        _SEGMENTS.renumber(connection, worker, first)
        _SUPERSEDED_POINTS.renumber(connection, worker, first)
        # An UPDATE would fire the trigger that copies a replaced point to `_superseded_points`.
        connection.execute(
            f"""REPLACE INTO _points SELECT series, step, attempt + 1, micros, value FROM _points
                WHERE {_OF_WORKER} AND attempt >= :first""",
            {"worker": worker, "first": first},
        )

    def replay(self, connection: Connection, worker: WorkerRow) -> dict[int, Iterator[SizedRecord]]:
        return {
            attempt: _replay_series(SeriesReader(connection, worker, attempt), step_ranges)
            for attempt, step_ranges in _read_step_ranges(connection, worker.key).items()
        }

    def list_names(self, records: Sequence[Points]) -> NamesByQuota:
        return {"series": {points.name for points in records}}

    def list_stored_names(self, connection: Connection, workers: Sequence[int]) -> NamesByQuota:
        query = "SELECT DISTINCT name FROM _series WHERE worker IN (SELECT value FROM json_each(?))"
        return {"series": {name for (name,) in connection.execute(query, (str(list(workers)),))}}


def _read_step_ranges(connection: Connection, worker: int) -> dict[int, _StepRanges]:
    """Return where each attempt's points lie, so that reading one attempt does not scan all the others."""
    ranges_by_attempt: dict[int, _StepRanges] = defaultdict(dict)
    for table, bounds in _STEP_BOUNDS.items():
        rows = connection.execute(
            f"""SELECT attempt, family, name, {bounds} FROM _series s JOIN {table} ON series = s.id
                WHERE worker = ? GROUP BY s.id, attempt""",
            (worker,),
        )
        for attempt, family, name, first, last in rows:
            ranges = ranges_by_attempt[attempt]
            other_first, other_last = ranges.get((family, name), (first, last))
            ranges[family, name] = (min(first, other_first), max(last, other_last))
    return ranges_by_attempt


def _replay_series(reader: SeriesReader, step_ranges: _StepRanges) -> Iterator[SizedRecord]:
    for (family, name), (first, last) in sorted(step_ranges.items()):
        if family == JOB_STEP:  # These travel with their scalar.
            continue
        for rows in reader.read_points(family, name, first=first, last=last, chunk_rows=_POINTS_PER_RECORD):
            steps, times, values = rows.T
            encoded = encode_values(family, name, values.tolist())
            points = Points(family, name, steps.astype(np.int64).tolist(), times.tolist(), encoded)
            if family == "scalar" and (JOB_STEP, name) in step_ranges:
                points = replace(points, job_steps=_read_job_steps(reader, points))
            yield SizedRecord(
                points, _BYTES_PER_POINT * len(rows) + _BYTES_PER_JOB_STEP * len(points.job_steps or ())
            )


def _read_job_steps(reader: SeriesReader, points: Points) -> dict[int, int]:
    job_steps: dict[int, int] = {}
    first, last = points.steps[0], points.steps[-1]
    for rows in reader.read_points(
        JOB_STEP, points.name, first=first, last=last, chunk_rows=_POINTS_PER_RECORD
    ):
        counts, _times, steps = rows.astype(np.int64).T
        job_steps.update(zip(counts.tolist(), steps.tolist(), strict=True))
    return job_steps
