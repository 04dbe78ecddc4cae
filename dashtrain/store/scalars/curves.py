"""Reduces a series for a chart. The result has a limited size, but keeps every spike and every run of NaN.

The steps are divided into buckets of `2**shift` steps. This module does the arithmetic, `rollup.py` stores
buckets in advance, and `read.py` reads them.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dashtrain.core.records import MAX_STEP, Floats, Integers

StepRange = tuple[int, int]  # The first step and the last step. Both are included.
ALL_STEPS: StepRange = (0, MAX_STEP)

# These are the columns of an array that has a row for each bucket.
BUCKET_COLUMNS = 8
_STEP, _LOW, _LOW_STEP, _HIGH, _HIGH_STEP, _NONFINITE_STEP, FINITE_COUNT, _TOTAL = range(BUCKET_COLUMNS)


def _no_steps() -> Integers:
    return np.zeros(0, np.int64)


def _no_values() -> Floats:
    return np.zeros(0)


class Means(NamedTuple):
    """The mean of the finite values in each bucket. Each array has one entry for each bucket."""

    firsts: Integers  # The first step of the bucket.
    lasts: Integers  # The last step of the bucket.
    values: Floats
    counts: Integers  # The number of finite values.
    broken: NDArray[np.bool_]  # Whether the bucket also holds a value that is not finite.


@dataclass(frozen=True)
class Curve:
    """Points that were really logged, in step order.

    A `reduced` curve has up to three points from each bucket: the one with the lowest value, the one with the
    highest value, and the first one whose value is not finite.
    """

    steps: Integers = field(default_factory=_no_steps)
    values: Floats = field(default_factory=_no_values)
    reduced: bool = False
    buckets: Means | None = None

    @property
    def means(self) -> Means:
        """The means of the buckets. If the curve has no buckets, each point counts as a bucket."""
        if self.buckets is not None:
            return self.buckets
        is_finite = np.isfinite(self.values)
        return Means(self.steps, self.steps, self.values, is_finite.astype(np.int64), ~is_finite)


def bucket_shift(first: int, last: int, max_buckets: int) -> int:
    """Return the smallest shift with which `max_buckets` buckets cover the steps from `first` to `last`.

    A bucket is `2**shift` steps wide and starts at a multiple of that, so new data never moves old buckets.
    """
    shift = 0
    while (last >> shift) - (first >> shift) >= max_buckets:
        shift += 1
    return shift


def reduce_points(steps: Integers, values: Floats, max_buckets: int) -> Curve:
    """Do what `WorkerData.read_curve` does, for points that are already in memory and in step order."""
    if len(steps) <= 2 * max_buckets:
        return Curve(steps, values)
    shift = bucket_shift(int(steps[0]), int(steps[-1]), max_buckets)
    rows = points_as_buckets(np.column_stack([steps, values]))
    chosen_steps = np.union1d(_find_notable_steps(rows, shift), steps[[0, -1]])
    indices = np.searchsorted(steps, chosen_steps)
    return Curve(steps[indices], values[indices], reduced=True)


def reduce_buckets(rows: Floats, shift: int, first: int, last: int) -> Curve:
    """Join narrow buckets into buckets of `2**shift` steps, and return the curve from `first` to `last`.

    A point's value is NaN unless it is the lowest or highest of its bucket. The caller must fill those in.
    """
    steps = np.union1d(_find_notable_steps(rows, shift), [first, last]).astype(np.int64)
    values = np.full(len(steps), math.nan)
    for value_column, step_column in ((_LOW, _LOW_STEP), (_HIGH, _HIGH_STEP)):
        indices = np.searchsorted(steps, rows[:, step_column]).clip(max=len(steps) - 1)
        is_chosen = steps[indices] == rows[:, step_column]
        values[indices[is_chosen]] = rows[is_chosen, value_column]
    means = _compute_means(rows, shift, first, last) if len(rows) else None
    return Curve(steps, values, reduced=True, buckets=means)


def points_as_buckets(points: Floats) -> Floats:
    """Turn rows of step and value into rows of buckets that hold one point each."""
    steps, raw_values = points.T
    is_finite = np.isfinite(raw_values)
    values = np.where(is_finite, raw_values, math.nan)
    finite_steps = np.where(is_finite, steps, math.nan)
    nonfinite_steps = np.where(is_finite, math.nan, steps)
    return np.column_stack(
        [steps, values, finite_steps, values, finite_steps, nonfinite_steps, is_finite, np.nan_to_num(values)]
    )


def summarise_points(steps: Integers, values: Floats, starts: Integers) -> Floats:
    """Turn points into rows of buckets. `starts` has the index of each bucket's first point."""
    counts = np.diff(starts, append=len(steps))
    is_finite = np.isfinite(values)
    is_all_finite = is_finite.all()
    finite_values = values if is_all_finite else np.where(is_finite, values, math.nan)
    lows = np.fmin.reduceat(finite_values, starts)
    highs = np.fmax.reduceat(finite_values, starts)
    with np.errstate(all="ignore"):
        totals = np.add.reduceat(values if is_all_finite else np.where(is_finite, values, 0), starts)

    def find_first_steps(is_chosen: NDArray[np.bool_]) -> Floats:
        chosen = np.append(np.flatnonzero(is_chosen), len(steps))
        indices = chosen[chosen.searchsorted(starts)]
        return np.where(indices < starts + counts, steps.take(indices, mode="clip"), math.nan)

    low_steps = find_first_steps(values == lows.repeat(counts))
    high_steps = find_first_steps(values == highs.repeat(counts))
    nonfinite_steps = find_first_steps(~is_finite)
    finite_counts = counts if is_all_finite else np.add.reduceat(is_finite, starts)
    return np.column_stack(
        [steps[starts], lows, low_steps, highs, high_steps, nonfinite_steps, finite_counts, totals]
    )


def add_points(rows: Floats, steps: Integers, values: Floats, shift: int) -> Floats:
    """Add further points to rows of buckets that are at most `2**shift` steps wide."""
    if not len(steps):
        return rows
    bucket_numbers = steps >> shift
    starts = np.flatnonzero(np.append(True, bucket_numbers[1:] != bucket_numbers[:-1]))
    rows = np.concatenate([rows, summarise_points(steps, values, starts)])
    return rows[rows[:, _STEP].argsort(kind="stable")]


def _group_rows(rows: Floats, shift: int) -> tuple[Integers, Integers]:
    """Return each row's wide bucket, and the index of the first row in each wide bucket."""
    bucket_numbers = rows[:, _STEP].astype(np.int64) >> shift
    return bucket_numbers, np.flatnonzero(np.diff(bucket_numbers, prepend=-1))


def _compute_means(rows: Floats, shift: int, first: int, last: int) -> Means:
    bucket_numbers, starts = _group_rows(rows, shift)
    with np.errstate(all="ignore"):
        counts = np.add.reduceat(rows[:, FINITE_COUNT], starts)
        means = np.add.reduceat(rows[:, _TOTAL], starts) / counts
    has_nonfinite = np.logical_or.reduceat(~np.isnan(rows[:, _NONFINITE_STEP]), starts)
    first_steps = bucket_numbers[starts] << shift
    last_steps = first_steps + (1 << shift) - 1
    return Means(
        firsts=np.maximum(first_steps, first),
        lasts=np.minimum(last_steps, last),
        values=means,
        counts=counts.astype(np.int64),
        broken=has_nonfinite | ~np.isfinite(means),
    )


def _find_notable_steps(rows: Floats, shift: int) -> Floats:
    """Return the steps of the lowest, the highest and the first non-finite value in each wide bucket."""
    _, starts = _group_rows(rows, shift)
    row_counts = np.diff(starts, append=len(rows))

    def pick_first(sort_key: Floats, step_column: int) -> Floats:
        """Return each bucket's first step with the lowest key. A key that is NaN never wins."""
        is_lowest = sort_key == np.repeat(np.fmin.reduceat(sort_key, starts), row_counts)
        steps: Floats = np.fmin.reduceat(np.where(is_lowest, rows[:, step_column], math.nan), starts)
        return steps[~np.isnan(steps)]

    return np.concatenate(
        [
            pick_first(rows[:, _LOW], _LOW_STEP),
            pick_first(-rows[:, _HIGH], _HIGH_STEP),
            pick_first(rows[:, _NONFINITE_STEP], _NONFINITE_STEP),
        ]
    )
