"""Reads scalars by the job's steps, also those that have their own counter. See `job_steps.py`."""

import json
from functools import cached_property

import numpy as np

from dashtrain.core.records import MAX_STEP, Floats, Integers
from dashtrain.store.scalars import rollup
from dashtrain.store.scalars.curves import ALL_STEPS, StepRange
from dashtrain.store.scalars.job_steps import COUNTED_SERIES, JOB_STEP
from dashtrain.store.scalars.read import SeriesReader

_SEARCH_LEVEL = 1  # The level of the roll-ups in which the counts of a range of steps are looked for.


class AxesReader(SeriesReader):
    """The part of `WorkerData` that knows what the numbers of a scalar count.

    A *count* is the number at which a value is stored. For most scalars it is the job's step.
    """

    @cached_property
    def declared_axes(self) -> dict[str, str]:
        """The axes that all attempts have declared, by name or glob. The latest declaration comes last."""
        declared: dict[str, str] = {}
        rows = self._query(
            """SELECT json FROM _facts WHERE worker = :worker AND section = 'axes'
               AND attempt <= coalesce(:attempt, attempt) ORDER BY attempt"""
        )
        for (text,) in rows:
            for pattern, axis in json.loads(text).items():
                declared.pop(pattern, None)
                declared[pattern] = axis
        return declared

    @cached_property
    def counted_scalars(self) -> frozenset[str]:
        """The names of the scalars that have their own counter."""
        return frozenset(name for name, _, _ in self._query(COUNTED_SERIES))

    def read_by_step(self, name: str, within: StepRange) -> tuple[Integers, Floats]:
        """Return the job's steps in a range at which a scalar has values, and the mean of each step."""
        if name not in self.counted_scalars:
            return self.read_range("scalar", name, within)
        first, last = within
        searched_counts = self._bound_counts(name, within)
        counts, values = self.read_range("scalar", name, searched_counts)
        known_counts, job_steps = self.read_range(JOB_STEP, name, searched_counts)
        _, value_indices, step_indices = np.intersect1d(counts, known_counts, True, return_indices=True)
        steps = job_steps[step_indices].astype(np.int64)
        is_within = (steps >= first) & (steps <= last)
        steps, groups = np.unique(steps[is_within], return_inverse=True)
        totals = np.bincount(groups, values[value_indices][is_within])
        return steps, totals / np.bincount(groups)

    def find_counts(self, name: str, within: StepRange) -> StepRange:
        """Return the range of a scalar's counts that were logged in a range of the job's steps.

        If there are none, the range is empty, and lies where they would be: its end is before its start.
        """
        if name not in self.counted_scalars or within == ALL_STEPS:
            return within
        low, high = self._bound_counts(name, within)
        series = self._find_series_id(JOB_STEP, name)
        first, last = self._query(
            """SELECT min(step), max(step) FROM _points
               WHERE series = :series AND step BETWEEN :low AND :high AND value BETWEEN :first AND :last""",
            series=series,
            low=low,
            high=high,
            first=within[0],
            last=within[1],
        ).fetchone()
        if first is not None:
            return first, last
        query = "SELECT coalesce(max(step), -1) FROM _points WHERE series = ? AND value < ?"
        (before,) = self._connection.execute(query, (series, within[0])).fetchone()
        return before + 1, before

    def read_job_steps(self, name: str, counts: Integers) -> Integers:
        """Return the job's step at which a scalar had reached each of these counts."""
        if name not in self.counted_scalars:
            return counts
        return self.read_latest_values(JOB_STEP, name, counts).astype(np.int64)

    def read_latest_values(self, family: str, name: str, counts: Integers) -> Floats:
        """Return a series' last finite value at or before each count, or else its first finite value.

        All are NaN if it has no finite value.
        """
        return self._open_series(family, name).read_latest_finite(counts)

    def read_times(self, name: str, counts: Integers) -> Floats:
        """Return the Unix time at which a scalar had reached each of these counts."""
        (epoch,) = self._query("SELECT epoch FROM _workers WHERE id = :worker").fetchone()
        times: Floats = (epoch + self._open_series("scalar", name).read_latest_micros(counts)) / 1e6
        return times

    def _bound_counts(self, name: str, within: StepRange) -> StepRange:
        """Return a range that has all counts of these steps. The roll-ups spare a look at every point."""
        series = self._find_series_id(JOB_STEP, name)
        shift, rolled_to = self._connection.execute(
            "SELECT shift, rolled_to FROM _series WHERE id = ?", (series,)
        ).fetchone()
        if shift is None:
            return ALL_STEPS
        first, last = self._query(
            """SELECT min(first), max(last) FROM (
                   SELECT bucket << shift AS first, ((bucket + 1) << shift) - 1 AS last FROM _buckets
                   WHERE series = :series AND shift = :shift AND high >= :first AND low <= :last
                   UNION ALL
                   SELECT step, step FROM _points
                   WHERE series = :series AND step >= :rolled_to AND value BETWEEN :first AND :last)""",
            series=series,
            shift=shift + _SEARCH_LEVEL * rollup.LEVEL_SHIFT,
            rolled_to=rolled_to,
            first=within[0],
            last=within[1],
        ).fetchone()
        return (0, -1) if first is None else (first, min(last, MAX_STEP))
