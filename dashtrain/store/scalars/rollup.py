"""Keeps roll-ups of each series, so that the cost of a chart does not grow with the run's length.

A bucket summarises `2**shift` steps. There are several levels of buckets, and each level is eight times
coarser than the level below it. The buckets hold the points before the series' `rolled_to` step. The short
tail from that step on is read point by point. Rows are summarised in SQL, because fetching them would
release the GIL for each row. Segments are summarised by NumPy, and merged into the same buckets. The finest
level leaves them out, because a chart reads a segment about as fast as it would read its buckets.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from dashtrain.store.bulk import execute_rows
from dashtrain.store.connection import Connection
from dashtrain.store.scalars import curves, segments

LEVELS = 6
LEVEL_SHIFT = 3
SEGMENTS_LEVEL = 1  # The lowest level that includes the points of segments.
_FINEST_BUCKET_POINTS_SHIFT = 5  # The finest buckets hold about 32 points, however far apart the steps are.
_MAX_TAIL_POINTS = 1024
_MAX_PACKED_TAIL_POINTS = 4096  # The limit while a series gets segments, which are faster to read.

_IS_FINITE = "abs(p.value) < 9e999"  # SQLite reads that number as infinity, and stores NaN as NULL.

# `:jobs` is a list of `_Job` as JSON. The LIMIT makes SQLite take each job apart only once.
_WITH_JOBS = """WITH jobs (series, shift, first, last) AS (
    SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
        json_extract(value, '$[3]') FROM json_each(:jobs) LIMIT -1)"""

_DELETE_BUCKETS = f"""
{_WITH_JOBS}
DELETE FROM _buckets WHERE (series, shift, bucket) IN (
    SELECT series, shift, bucket FROM jobs CROSS JOIN _buckets USING (series, shift)
    WHERE bucket BETWEEN first >> shift AND last >> shift)
"""

# The next two statements rebuild buckets: the finest ones from points, and the others from the level below.
_FROM_POINTS = f"""
{_WITH_JOBS}
INSERT OR REPLACE INTO _buckets
SELECT series, shift, bucket, finite, total,
    low, (SELECT step FROM _points WHERE series = g.series AND step >= g.start AND value = g.low LIMIT 1),
    high, (SELECT step FROM _points WHERE series = g.series AND step >= g.start AND value = g.high LIMIT 1),
    points - finite, nonfinite_step
FROM (
    SELECT series, shift, step >> shift AS bucket, min(step) AS start, count(*) AS points,
        count(value) AS finite, total(value) AS total, min(value) AS low, max(value) AS high,
        min(CASE WHEN value IS NULL THEN step END) AS nonfinite_step
    FROM (SELECT j.series, j.shift, p.step, CASE WHEN {_IS_FINITE} THEN p.value END AS value
          FROM jobs j CROSS JOIN _points p ON p.series = j.series AND p.step BETWEEN j.first AND j.last)
    GROUP BY series, bucket) g
"""

_CHILD = f"FROM _buckets WHERE series = g.series AND shift = g.shift - {LEVEL_SHIFT} AND bucket >= g.start"

_FROM_BUCKETS = f"""
{_WITH_JOBS}
INSERT OR REPLACE INTO _buckets
SELECT series, shift, parent, finite, total,
    low, (SELECT low_step {_CHILD} AND low = g.low LIMIT 1),
    high, (SELECT high_step {_CHILD} AND high = g.high LIMIT 1),
    nonfinite, nonfinite_step
FROM (
    SELECT j.series, j.shift, b.bucket >> {LEVEL_SHIFT} AS parent, min(b.bucket) AS start,
        sum(finite) AS finite, total(total) AS total, min(low) AS low, max(high) AS high,
        sum(nonfinite) AS nonfinite, min(nonfinite_step) AS nonfinite_step
    FROM jobs j CROSS JOIN _buckets b
        ON b.series = j.series AND b.shift = j.shift - {LEVEL_SHIFT}
        AND b.bucket BETWEEN j.first >> (j.shift - {LEVEL_SHIFT}) AND j.last >> (j.shift - {LEVEL_SHIFT})
    GROUP BY j.series, parent) g
"""

# Of two equal extremes, the earlier one is kept.
_IS_LOWER = "low IS NULL OR (excluded.low, excluded.low_step) < (low, low_step)"
_IS_HIGHER = "high IS NULL OR (-excluded.high, excluded.high_step) < (-high, high_step)"
_MERGE_BUCKETS = f"""
INSERT INTO _buckets (series, shift, bucket, nonfinite,
    low, low_step, high, high_step, nonfinite_step, finite, total) {{rows}}
ON CONFLICT (series, shift, bucket) DO UPDATE SET
    finite = finite + excluded.finite, total = total + excluded.total,
    low = CASE WHEN {_IS_LOWER} THEN excluded.low ELSE low END,
    low_step = CASE WHEN {_IS_LOWER} THEN excluded.low_step ELSE low_step END,
    high = CASE WHEN {_IS_HIGHER} THEN excluded.high ELSE high END,
    high_step = CASE WHEN {_IS_HIGHER} THEN excluded.high_step ELSE high_step END,
    nonfinite = nonfinite + excluded.nonfinite,
    nonfinite_step = coalesce(
        min(nonfinite_step, excluded.nonfinite_step), nonfinite_step, excluded.nonfinite_step)
"""

_Job: TypeAlias = tuple[int, int, int, int]  # A series, the shift of a level, a first step and a last step.


class Series(NamedTuple):
    """The state of one series' roll-ups."""

    id: int
    shift: int | None  # The shift of the finest level, or None while the series is too short for buckets.
    rolled_to: int  # The first step of the tail.
    unrolled: int  # The number of points that were written since the tail was last rolled up.


class _Rebuild(NamedTuple):
    """A range of steps whose buckets must be made again, on all levels."""

    series: int
    finest_shift: int
    first: int
    last: int
    rolled_to: int


def widen_to_buckets(first: int, last: int, shift: int) -> tuple[int, int]:
    """Return the smallest range of whole buckets that includes the steps from `first` to `last`."""
    width = 1 << shift
    return first // width * width, (last // width + 1) * width - 1


def refresh(connection: Connection, rewritten_steps: dict[Series, list[int]], packed_ids: set[int]) -> None:
    """Update the buckets of the series that were just written, and roll up the tails that have grown long.

    `rewritten_steps` has, for each of these series, the written steps that lie before its tail.
    `packed_ids` has the series that have just got a segment.
    """
    long_tails = [
        series.id
        for series in rewritten_steps
        if series.unrolled >= (_MAX_PACKED_TAIL_POINTS if series.id in packed_ids else _MAX_TAIL_POINTS)
    ]
    step_ranges = _read_step_ranges(connection, long_tails) if long_tails else {}
    rebuilds = []
    new_states = []
    for series, rewritten in rewritten_steps.items():
        if series.id in step_ranges:
            first, last = step_ranges[series.id]
            shift = series.shift
            if shift is None:
                steps_per_point = max(1, (last - first) // series.unrolled)
                shift = _FINEST_BUCKET_POINTS_SHIFT + steps_per_point.bit_length() - 1
            # The newest point stays in the tail, because it is rewritten while its step is being averaged.
            rolled_to = max(last, series.rolled_to)
            start = min(rewritten, default=series.rolled_to)
            rebuilds.append(_Rebuild(series.id, shift, start, rolled_to - 1, rolled_to))
            new_states.append((series.id, shift, rolled_to))
        elif rewritten and series.shift is not None:
            rebuilds.append(
                _Rebuild(series.id, series.shift, min(rewritten), max(rewritten), series.rolled_to)
            )
    execute_rows(
        connection,
        """WITH states (series, new_shift, new_rolled_to) AS ({rows})
           INSERT INTO _series SELECT id, worker, family, name, new_shift, new_rolled_to, 0
           FROM states CROSS JOIN _series WHERE id = series
           ON CONFLICT (id)
           DO UPDATE SET shift = excluded.shift, rolled_to = excluded.rolled_to, unrolled = 0""",
        new_states,
    )
    _rebuild(connection, rebuilds)


def truncate(connection: Connection, series_ids: list[int], step: int) -> None:
    """Correct the buckets after the points from `step` on were removed."""
    rebuilds = []
    for series in series_ids:
        query = "SELECT shift FROM _series WHERE id = ? AND rolled_to > ?"
        row = connection.execute(query, (series, step)).fetchone()
        if row is None:
            continue
        (shift,) = row
        connection.execute("DELETE FROM _buckets WHERE series = ? AND bucket >= ? >> shift", (series, step))
        connection.execute("UPDATE _series SET rolled_to = ? WHERE id = ?", (step, series))
        rebuilds.append(_Rebuild(series, shift, first=step, last=step, rolled_to=step))
    _rebuild(connection, rebuilds)


def unpack_segments(connection: Connection, source: str, values: Mapping[str, object]) -> None:
    """Replace the segments that `FROM source` selects with rows, and add those to the finest buckets."""
    for ids in segments.find(connection, source, values):
        (listing,) = connection.execute(
            """SELECT json_group_array(json_array(series, shift, first, last, rolled_to)) FROM (
                   SELECT series, shift, min(first_step) AS first, max(next_step) AS last, rolled_to
                   FROM json_each(?) j CROSS JOIN _segments g ON g.id = j.value
                   JOIN _series s ON s.id = series
                   WHERE first_step < rolled_to AND shift IS NOT NULL GROUP BY series)""",
            (str(ids),),
        ).fetchone()
        segments.unpack(connection, ids, "_points")
        jobs = [_make_job(_Rebuild(*fields), level=0) for fields in msgspec.json.decode(listing)]
        connection.execute(_FROM_POINTS, {"jobs": msgspec.json.encode(jobs).decode()})


def _read_step_ranges(connection: Connection, series_ids: list[int]) -> dict[int, list[int]]:
    """Return the first and the last step of each series' rows, or two zeros if it has none in view."""
    (listing,) = connection.execute(
        """SELECT json_group_array(json_array(
               coalesce((SELECT min(step) FROM _points WHERE series = j.value), 0),
               coalesce((SELECT max(step) FROM _points WHERE series = j.value), 0))) FROM json_each(?) j""",
        (str(series_ids),),
    ).fetchone()
    return dict(zip(series_ids, msgspec.json.decode(listing), strict=True))


def _make_job(rebuild: _Rebuild, level: int) -> _Job:
    shift = rebuild.finest_shift + level * LEVEL_SHIFT
    first, last = widen_to_buckets(rebuild.first, rebuild.last, shift)
    return rebuild.series, shift, first, min(last, rebuild.rolled_to - 1)


def _rebuild(connection: Connection, rebuilds: list[_Rebuild]) -> None:
    if not rebuilds:
        return
    for level in range(LEVELS):
        jobs = [_make_job(rebuild, level) for rebuild in rebuilds]
        values = {"jobs": msgspec.json.encode(jobs).decode()}
        if level == SEGMENTS_LEVEL:  # A bucket that has no rows would not be replaced.
            connection.execute(_DELETE_BUCKETS, values)
        connection.execute(_FROM_POINTS if level == 0 else _FROM_BUCKETS, values)
        if level == SEGMENTS_LEVEL:
            _merge_segments(connection, jobs, values)


def _merge_segments(connection: Connection, jobs: list[_Job], values: dict[str, str]) -> None:
    """Add the points of segments to the buckets that were just made from rows."""
    overlapping = segments.select_overlapping("j.series", "j.first", "j.last")
    source = f"({_WITH_JOBS} SELECT * FROM jobs) j CROSS JOIN _segments WHERE {overlapping}"
    for ids in segments.find(connection, source, values):
        execute_rows(connection, _MERGE_BUCKETS, _summarise(segments.read_group(connection, ids), jobs))


def _summarise(points: segments.PackedPoints, jobs: list[_Job]) -> list[list[float]]:
    """Return the rows for `_MERGE_BUCKETS`, in which NaN stands for NULL."""
    job_table = np.array(sorted(jobs))
    series, shifts, firsts, lasts = job_table[job_table[:, 0].searchsorted(points.series)].T
    buckets = points.steps >> shifts.repeat(points.counts)
    # Each segment is divided where a bucket ends, and where its job's range ends.
    ends = points.counts.cumsum()
    is_beyond = points.steps > lasts.repeat(points.counts)
    is_start = np.append(True, (buckets[1:] != buckets[:-1]) | (is_beyond[1:] != is_beyond[:-1]))
    is_start[ends[:-1][series[1:] != series[:-1]]] = True
    starts = np.flatnonzero(is_start)
    summaries = curves.summarise_points(points.steps, points.values, starts)
    segment = ends.searchsorted(starts, "right")
    nonfinite_counts = np.diff(starts, append=len(buckets)) - summaries[:, curves.FINITE_COUNT]
    # A float64 holds these integers exactly, and SQLite's columns turn them back into integers.
    keys = (series[segment], shifts[segment], buckets[starts])
    rows = np.column_stack([*keys, nonfinite_counts, summaries[:, 1:]])
    is_inside = (points.steps[starts] >= firsts[segment]) & ~is_beyond[starts]
    inside_rows: list[list[float]] = rows[is_inside].tolist()
    return inside_rows
