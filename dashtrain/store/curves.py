"""Reading a series for a chart: bounded in size, with every spike and every run of NaN."""

import math
from dataclasses import dataclass, field

import numpy as np

from dashtrain.records import MAX_STEP, Floats, Integers
from dashtrain.store import buckets
from dashtrain.store.connection import Connection

StepRange = tuple[int, int]
ALL_STEPS: StepRange = (0, MAX_STEP)

# The columns of a bucket. A single point is a bucket of one.
_STEP, _LOW, _LOW_STEP, _HIGH, _HIGH_STEP, _NONFINITE_STEP = range(6)


def _no_steps() -> Integers:
    return np.zeros(0, np.int64)


def _no_values() -> Floats:
    return np.zeros(0)


@dataclass(frozen=True)
class Curve:
    """Real points in step order. A bucket gives its least, its greatest and its first non-finite value."""

    steps: Integers = field(default_factory=_no_steps)
    values: Floats = field(default_factory=_no_values)
    reduced: bool = False


def read_curve(
    connection: Connection, worker: int, family: str, name: str, *, buckets_wanted: int, within: StepRange
) -> Curve:
    """The range, with one more point on each side. Empty if the series was never logged."""
    found = connection.execute(
        """SELECT id, shift, rolled_to,
               coalesce((SELECT max(step) FROM _points WHERE series = s.id AND step <= :first),
                        (SELECT min(step) FROM _points WHERE series = s.id)),
               coalesce((SELECT min(step) FROM _points WHERE series = s.id AND step >= :last),
                        (SELECT max(step) FROM _points WHERE series = s.id))
           FROM _series s WHERE worker = :worker AND family = :family AND name = :name""",
        {"worker": worker, "family": family, "name": name, "first": within[0], "last": within[1]},
    ).fetchone()
    if found is None or found[3] is None:
        return Curve()
    series, finest, rolled_to, first, last = found

    few = _read_points(connection, series, first, last, limit=2 * buckets_wanted + 1)
    if len(few) <= 2 * buckets_wanted:
        return Curve(few[:, 0].astype(np.int64), few[:, 1])

    # Neighbours outside the range may be far away, so they do not decide the buckets' width.
    start, end = max(first, within[0]), min(last, within[1])
    shift = bucket_shift(start, end, buckets_wanted)
    start, end = start >> shift << shift, ((end >> shift) + 1 << shift) - 1
    rows = np.zeros((0, 6))
    if finest is not None and shift >= finest:
        level = min((shift - finest) // buckets.LEVEL_SHIFT, buckets.LEVELS - 1)
        rows = _read_buckets(connection, series, finest + level * buckets.LEVEL_SHIFT, start, end)
        start = max(start, rolled_to)
    rows = np.concatenate([rows, _as_buckets(_read_points(connection, series, start, end))])
    steps = np.union1d(_notable_steps(rows, shift), [first, last]).astype(np.int64)
    values = np.full(len(steps), math.nan)
    for value, step in ((_LOW, _LOW_STEP), (_HIGH, _HIGH_STEP)):
        known = np.isin(rows[:, step], steps)
        values[np.searchsorted(steps, rows[known, step])] = rows[known, value]
    others = np.isnan(values)  # The two ends, and the non-finite values.
    values[others] = read_values_at(connection, series, steps[others])
    return Curve(steps, values, reduced=True)


def reduce_points(steps: Integers, values: Floats, buckets_wanted: int) -> Curve:
    """What `read_curve` does, for points that are already in memory and in step order."""
    if len(steps) <= 2 * buckets_wanted:
        return Curve(steps, values)
    shift = bucket_shift(int(steps[0]), int(steps[-1]), buckets_wanted)
    notable = _notable_steps(_as_buckets(np.column_stack([steps, values])), shift)
    kept = np.searchsorted(steps, np.union1d(notable, steps[[0, -1]]))
    return Curve(steps[kept], values[kept], reduced=True)


def bucket_shift(first: int, last: int, buckets_wanted: int) -> int:
    """Buckets are a power of two wide and start at its multiples, so new data never moves old buckets."""
    shift = 0
    while (last >> shift) - (first >> shift) >= buckets_wanted:
        shift += 1
    return shift


def read_values_at(connection: Connection, series: int, steps: Integers) -> Floats:
    """NaN where nothing was logged."""
    rows = connection.execute(
        "SELECT p.value FROM json_each(?) j LEFT JOIN _points p ON p.series = ? AND p.step = j.value",
        (str(steps.tolist()), series),
    )
    return np.array([value for (value,) in rows], np.float64)


def _read_points(connection: Connection, series: int, first: int, last: int, limit: int = -1) -> Floats:
    rows = connection.execute(
        "SELECT step, value FROM _points WHERE series = ? AND step BETWEEN ? AND ? ORDER BY step LIMIT ?",
        (series, first, last, limit),
    )
    return np.array(rows.fetchall(), np.float64).reshape(-1, 2)


def _read_buckets(connection: Connection, series: int, shift: int, first: int, last: int) -> Floats:
    rows = connection.execute(
        """SELECT bucket << shift, low, low_step, high, high_step, nonfinite_step
           FROM _buckets WHERE series = ? AND shift = ? AND bucket BETWEEN ? AND ? ORDER BY bucket""",
        (series, shift, first >> shift, last >> shift),
    )
    return np.array(rows.fetchall(), np.float64).reshape(-1, 6)


def _as_buckets(points: Floats) -> Floats:
    steps, finite = points[:, 0], np.isfinite(points[:, 1])
    values = np.where(finite, points[:, 1], math.nan)
    good, bad = np.where(finite, steps, math.nan), np.where(finite, math.nan, steps)
    return np.column_stack([steps, values, good, values, good, bad])


def _notable_steps(rows: Floats, shift: int) -> Floats:
    """Per wider bucket, where its least, its greatest and its first non-finite value fell."""
    keys = rows[:, _STEP].astype(np.int64) >> shift
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    notable: Floats = np.concatenate(
        [
            rows[np.lexsort((order, keys))[starts], column]  # NaN sorts last.
            for order, column in (
                (rows[:, _LOW], _LOW_STEP),
                (-rows[:, _HIGH], _HIGH_STEP),
                (rows[:, _NONFINITE_STEP], _NONFINITE_STEP),
            )
        ]
    )
    return np.compress(~np.isnan(notable), notable)
