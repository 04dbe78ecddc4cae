"""Writes the points of series."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from dashtrain.core.records import Points
from dashtrain.core.step_series import decode_values
from dashtrain.store import schema
from dashtrain.store.bulk import execute_cells, execute_rows
from dashtrain.store.connection import Connection
from dashtrain.store.scalars import rollup, segments
from dashtrain.store.scalars.job_steps import COUNTED_SERIES, JOB_STEP
from dashtrain.store.sessions.attempts import Attempt
from dashtrain.store.sessions.overlaps import may_overlap

# Earlier releases cannot open a store that has segments. So it gets its first ones only from a batch in which
# they hold this many points, where rows would begin to cost a job noticeable time.
MIN_POINTS_TO_START_PACKING = 1000
_MANY_TIMES = 200  # From this number on, NumPy converts times faster than a loop.

# A row of `_points` holds the series, the step, the attempt, the time and the value. It is a plain tuple,
# because a NamedTuple would cost a Python call for each point.
_PointRow: TypeAlias = tuple[int, int, int, int, float]
_POINT_COLUMNS = 5
_STEP_COLUMN = 1

# The steps of a system series are times, so a resume does not replace them.
_SERIES_WITH_TRAINING_STEPS = f"""
    SELECT id FROM _series WHERE worker = :worker AND family NOT IN ('system', '{JOB_STEP}')
    AND id NOT IN (SELECT scalar FROM ({COUNTED_SERIES}))"""


class _Placed(NamedTuple):
    """A record, and where its points go."""

    record: Points
    series: rollup.Series
    micros: list[int]
    series_end: int  # The last step that the series had before this record, or -1.
    cuts: list[segments.Cut]  # The points that no cut covers become rows.


def append_points(connection: Connection, attempt: Attempt, records: Sequence[Points]) -> None:
    """Store the points, replacing any at the same steps, and update the roll-ups. No record may be empty."""
    execute_rows(
        connection,
        """INSERT INTO _series (worker, family, name, unrolled) {rows}
           ON CONFLICT (worker, family, name) DO UPDATE SET unrolled = unrolled + excluded.unrolled""",
        [(attempt.worker, record.family, record.name, len(record.steps)) for record in records],
    )
    placed_records = _place_records(connection, attempt, records)
    may_pack = _prepare_packing(connection, attempt, placed_records)

    new_segments: list[segments.Segment] = []
    rows_by_record: list[list[_PointRow]] = []
    inner_steps: list[tuple[int, int]] = []  # Series and steps that may lie inside segments.
    rewritten: dict[rollup.Series, list[int]] = {}
    for record, series, micros, series_end, cuts in placed_records:
        steps = record.steps
        values = decode_values(record.family, record.name, record.values)
        if cuts and may_pack:
            new_segments += [segments.pack(series.id, cut, values) for cut in cuts]
            indices = [*range(cuts[0].start), *(cut.end for cut in cuts)]
            rows = [(series.id, steps[i], attempt.number, micros[i], values[i]) for i in indices]
        else:
            rows = list(zip(repeat(series.id), steps, repeat(attempt.number), micros, values))
        rows_by_record.append(rows)
        lowest_step = steps[0] if cuts else min(steps)
        if lowest_step < series_end:
            inner_steps += [(series.id, step) for step in steps if step < series_end]
        rolled_steps = rewritten.setdefault(series, [])
        if lowest_step < series.rolled_to:
            rolled_steps += [step for step in steps if step < series.rolled_to]

    if new_segments:
        segments.insert(connection, attempt.number, new_segments)
    if inner_steps:
        _unpack_for_rewriting(connection, inner_steps)
    cells: list[float] = []
    for placed, rows in zip(placed_records, rows_by_record, strict=True):
        if attempt.is_latest or placed.record.family == "system":
            cells += chain.from_iterable(rows)
        else:
            job_steps = placed.record.list_job_steps()
            kept_rows = _set_aside_superseded(connection, attempt, placed.series.id, rows, job_steps)
            cells += chain.from_iterable(kept_rows)
    execute_cells(
        connection,
        """INSERT INTO _points {rows} ON CONFLICT (series, step)
           DO UPDATE SET attempt = excluded.attempt, micros = excluded.micros, value = excluded.value""",
        cells,
        width=_POINT_COLUMNS,
    )
    rollup.refresh(connection, rewritten, {segment.series for segment in new_segments})


def _place_records(connection: Connection, attempt: Attempt, records: Sequence[Points]) -> list[_Placed]:
    """Find each record's series, and the segments that its points after the end of that series can form."""
    all_series, series_ends = _read_all_series(connection, attempt.worker)
    placed_records = []
    steps: list[int] = []
    times: list[float] = []
    micros: list[int] = []
    last_step = -1
    cuts_by_start: dict[int, list[segments.Cut]] = {}
    for record in records:
        # Series that were logged together have equal steps and times, so work on those once.
        if record.steps != steps or record.times != times:
            steps, times = record.steps, record.times
            micros = _convert_to_micros(times, attempt.epoch_micros)
            last_step = max(steps)
            cuts_by_start = {}
        series = all_series[record.family, record.name]
        series_end = series_ends[series.id]
        series_ends[series.id] = max(series_end, last_step)
        # The first point replaces the series' last one if its step was still being averaged.
        start = int(steps[0] == series_end)
        cuts = []
        if (
            steps[0] >= series_end
            and attempt.is_latest
            and record.family != "system"
            and not record.job_steps
        ):
            if start not in cuts_by_start:
                cuts_by_start[start] = segments.plan_cuts(steps, micros, start)
            if cuts_by_start[start] and steps[start] > series_end:
                cuts = cuts_by_start[start]
        placed_records.append(_Placed(record, series, micros, series_end, cuts))
    return placed_records


def _convert_to_micros(times: list[float], epoch_micros: int) -> list[int]:
    if len(times) < _MANY_TIMES:
        return [round(time * 1e6) - epoch_micros for time in times]
    with np.errstate(invalid="raise"):
        micros: list[int] = (np.rint(np.array(times) * 1e6).astype(np.int64) - epoch_micros).tolist()
    return micros


def _prepare_packing(connection: Connection, attempt: Attempt, placed_records: list[_Placed]) -> bool:
    """Return whether these records may be stored as segments, and migrate the store if that is worth it."""
    packed_points = sum(len(placed.micros) for placed in placed_records if placed.cuts)
    # An overlapping job may run an earlier release, whose roll-ups would leave out the segments.
    if not packed_points or may_overlap(connection, attempt):
        return False
    if packed_points >= MIN_POINTS_TO_START_PACKING:
        schema.allow_segments(connection)
        return True
    return schema.allows_segments(connection)


def _unpack_for_rewriting(connection: Connection, inner_steps: list[tuple[int, int]]) -> None:
    """Unpack the segments that span any of these pairs of series and step."""
    # A segment of this batch is not yet followed by its row, so this cannot use `segments.select_holding`.
    rollup.unpack_segments(
        connection,
        """(SELECT json_extract(value, '$[0]') AS own_series, json_extract(value, '$[1]') AS step
            FROM json_each(:pairs)) CROSS JOIN _segments WHERE first_step <= step AND _segments.id = (
                SELECT id FROM _segments WHERE series = own_series AND next_step > step
                ORDER BY next_step)""",
        {"pairs": msgspec.json.encode(inner_steps).decode()},
    )


def supersede_points(connection: Connection, worker: int, step: int) -> None:
    """Move the points from `step` on to `_superseded_points`, which is outside the current view."""
    values = {"worker": worker, "step": step}
    of_series = f"series IN ({_SERIES_WITH_TRAINING_STEPS})"
    later_segments = f"_segments WHERE {of_series} AND next_step >= :step"
    for ids in segments.find(connection, f"{later_segments} AND first_step >= :step", values):
        segments.unpack(connection, ids, "_superseded_points")
    rollup.unpack_segments(connection, later_segments, values)
    later_points = f"FROM _points WHERE {of_series} AND step >= :step"
    connection.execute(f"INSERT OR REPLACE INTO _superseded_points SELECT * {later_points}", values)
    connection.execute(f"DELETE {later_points}", values)
    series_ids = [series_id for (series_id,) in connection.execute(_SERIES_WITH_TRAINING_STEPS, values)]
    rollup.truncate(connection, series_ids, step)
    for _name, scalar, job_steps in connection.execute(COUNTED_SERIES, values).fetchall():
        _supersede_counted_points(connection, scalar, job_steps, step)


def _supersede_counted_points(connection: Connection, scalar: int, job_steps: int, step: int) -> None:
    """Do the same for a scalar with its own counter, and for the series that holds its steps."""
    values = {"scalar": scalar, "job_steps": job_steps, "step": step}
    later_counts = "SELECT step FROM _points WHERE series = :job_steps AND value >= :step"
    (first_count,) = connection.execute(f"SELECT min(step) FROM ({later_counts})", values).fetchone()
    if first_count is None:
        return
    for series in (":scalar", ":job_steps"):
        later_points = f"FROM _points WHERE series = {series} AND step IN ({later_counts})"
        connection.execute(f"INSERT OR REPLACE INTO _superseded_points SELECT * {later_points}", values)
        connection.execute(f"DELETE {later_points}", values)
    rollup.truncate(connection, [scalar, job_steps], first_count)


def _read_all_series(
    connection: Connection, worker: int
) -> tuple[dict[tuple[str, str], rollup.Series], dict[int, int]]:
    """Return the worker's series by family and name, and the last step of each by its id, or -1."""
    # Fetching all series as one row releases the GIL only once. `bulk.py` explains why that matters.
    (listing,) = connection.execute(
        """SELECT json_group_array(json_array(family, name, id, shift, rolled_to, unrolled,
               coalesce((SELECT max(step) FROM _points WHERE series = id), -1)))
           FROM _series WHERE worker = ?""",
        (worker,),
    ).fetchone()
    all_series = {}
    series_ends = {}
    for family, name, series_id, shift, rolled_to, unrolled, last_step in msgspec.json.decode(listing):
        all_series[family, name] = rollup.Series(series_id, shift, rolled_to, unrolled)
        series_ends[series_id] = last_step
    return all_series, series_ends


def _set_aside_superseded(
    connection: Connection, attempt: Attempt, series: int, rows: list[_PointRow], job_steps: list[int]
) -> list[_PointRow]:
    """Store the points that a later attempt has already replaced, and return the other points."""
    steps = [row[_STEP_COLUMN] for row in rows]
    later_rows = connection.execute(
        "SELECT step FROM _points WHERE series = ? AND step BETWEEN ? AND ? AND attempt > ?",
        (series, min(steps), max(steps), attempt.number),
    )
    replaced_steps = {step for (step,) in later_rows}
    for step, job_step in zip(steps, job_steps, strict=True):
        if job_step >= attempt.taken_over_at:
            replaced_steps.add(step)
    superseded = [row for row in rows if row[_STEP_COLUMN] in replaced_steps]
    execute_rows(connection, "INSERT OR REPLACE INTO _superseded_points {rows}", superseded)
    return [row for row in rows if row[_STEP_COLUMN] not in replaced_steps]
