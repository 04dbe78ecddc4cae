"""Reads one worker's series: logged scalars, system samples and rates."""

from collections.abc import Iterator

import msgspec
import numpy as np

from dashtrain.core.records import MAX_STEP, Floats, Integers
from dashtrain.store.scalars import curves, rollup
from dashtrain.store.scalars.curves import ALL_STEPS, Curve, StepRange
from dashtrain.store.scalars.points import SeriesPoints
from dashtrain.store.worker_view import WorkerView

_NO_SERIES = -1  # No series has this id, so a query for it finds no points.


class SeriesReader(WorkerView):
    """The part of `WorkerData` that reads series. A series that was never logged is read as empty."""

    def list_series(self, family: str, *, of_any_attempt: bool = False) -> list[str]:
        """Return the names that have a point in the current view, or in any attempt with `of_any_attempt`."""
        # Fetching all names as one row releases the GIL only once. `bulk.py` explains why that matters.
        (listing,) = self._query(
            """SELECT json_group_array(name) FROM _series s WHERE worker = :worker AND family = :family
               AND (:of_any_attempt OR EXISTS (SELECT 1 FROM _points WHERE series = s.id))""",
            family=family,
            of_any_attempt=of_any_attempt,
        ).fetchone()
        return msgspec.json.decode(listing, type=list[str])

    def count_points(self, family: str) -> int:
        """Return the number of points in the current view, over all series of the family."""
        of_family = "series IN (SELECT id FROM _series WHERE worker = :worker AND family = :family)"
        (count,) = self._query(
            f"""SELECT (SELECT count(*) FROM _points WHERE {of_family})
                    + (SELECT total((next_step - first_step) / stride) FROM _segments WHERE {of_family})""",
            family=family,
        ).fetchone()
        return int(count)

    def has_points(self, family: str, name: str, count: int) -> bool:
        """Return whether a series has at least this many points. This reads no more than those."""
        return self._open_series(family, name).find_step(0, skipped=max(count - 1, 0)) is not None

    def read_points(
        self, family: str, name: str, *, first: int = 0, last: int = MAX_STEP, chunk_rows: int
    ) -> Iterator[Floats]:
        """Yield the points from step `first` to step `last` in order, in arrays of up to `chunk_rows` rows.

        A row holds the step, the Unix time and the value.
        """
        (epoch,) = self._query("SELECT epoch FROM _workers WHERE id = :worker").fetchone()
        points = self._open_series(family, name)
        while True:
            rows = points.read_with_times(first, last, chunk_rows, epoch=epoch, attempt=self._attempt)
            if len(rows):
                first = int(rows[-1, 0]) + 1
                yield rows
            if len(rows) < chunk_rows:
                return

    def read_last_point(self, family: str, name: str) -> tuple[int, float] | None:
        """Return the last step of the series and its value, or None if the series is empty."""
        row = self._query(
            "SELECT step, value FROM _points WHERE series = :series ORDER BY step DESC LIMIT 1",
            series=self._find_series_id(family, name),
        ).fetchone()
        if row is None:
            return None
        step, value = row
        return step, np.nan if value is None else value  # SQLite stores NaN as NULL.

    def read_values_at(self, family: str, name: str, steps: Integers) -> Floats:
        """Return the value at each of these steps, with NaN where nothing was logged."""
        return self._open_series(family, name).read_values_at(steps)

    def read_range(self, family: str, name: str, within: StepRange) -> tuple[Integers, Floats]:
        """Return all steps in a range, in order, and their values."""
        steps, values = self._open_series(family, name).read_pairs_at_once(*within).T
        return steps.astype(np.int64), values.copy()

    def find_range_end(self, scalar: str, after: int, points: int, reports: int) -> int:
        """Return the end of a range that starts after step `after` and is small enough to read at once.

        The range holds at most `points` values of the scalar, and at most `reports` reports.
        """
        (reports_end,) = self._query(
            f"""SELECT (SELECT step FROM _reports WHERE worker = :worker AND step > :after
                        ORDER BY step LIMIT 1 OFFSET {reports - 1})""",
            after=after,
        ).fetchone()
        points_end = self._open_series("scalar", scalar).find_step(after + 1, skipped=points - 1)
        return min((int(end) for end in (points_end, reports_end) if end is not None), default=MAX_STEP)

    def read_curve(self, family: str, name: str, *, buckets: int, within: StepRange = ALL_STEPS) -> Curve:
        """Return a range of the series for a chart, with one more point on each side.

        If the range has more than two points for each of the `buckets`, it is reduced as `Curve` describes.
        """
        range_first, range_last = within
        row = self._query(
            """SELECT id, shift, rolled_to, (SELECT max(step) FROM _points WHERE series = s.id)
               FROM _series s WHERE worker = :worker AND family = :family AND name = :name""",
            family=family,
            name=name,
        ).fetchone()
        if row is None or row[-1] is None:
            return Curve()
        series, finest_shift, rolled_to, last = row
        points = SeriesPoints(self._connection, series)
        first = int(points.find_latest_steps(np.array([range_first]))[0])
        if range_last < last:
            last = points.find_step(range_last)
        step_after_limit = points.find_step(first, skipped=2 * buckets)
        if step_after_limit is None or step_after_limit > last:
            steps, values = points.read_pairs(first, last).T
            return Curve(steps.astype(np.int64), values)

        # The two points outside the range may be far away, so they do not decide the width of the buckets.
        start = max(first, range_first)
        end = min(last, range_last)
        shift = curves.bucket_shift(start, end, buckets)
        start, end = rollup.widen_to_buckets(start, end, shift)
        stored_rows = np.zeros((0, curves.BUCKET_COLUMNS))
        unpacked_start = packed_start = start
        if finest_shift is not None and shift >= finest_shift:
            level = min((shift - finest_shift) // rollup.LEVEL_SHIFT, rollup.LEVELS - 1)
            stored_rows = self._read_buckets(series, finest_shift + level * rollup.LEVEL_SHIFT, start, end)
            unpacked_start = max(start, rolled_to)
            if level >= rollup.SEGMENTS_LEVEL:
                packed_start = unpacked_start
        tail_rows = curves.points_as_buckets(points.read_unpacked(unpacked_start, end))
        rows = np.concatenate([stored_rows, tail_rows])
        rows = curves.add_points(rows, *points.read_packed(packed_start, end), shift)

        curve = curves.reduce_buckets(rows, shift, first, last)
        # The buckets do not hold the values of the two ends, nor the values that are not finite.
        is_missing = np.isnan(curve.values)
        curve.values[is_missing] = points.read_values_at(curve.steps[is_missing])
        return curve

    def _find_series_id(self, family: str, name: str) -> int:
        query = "SELECT id FROM _series WHERE worker = :worker AND family = :family AND name = :name"
        row = self._query(query, family=family, name=name).fetchone()
        return int(row[0]) if row else _NO_SERIES

    def _open_series(self, family: str, name: str) -> SeriesPoints:
        return SeriesPoints(self._connection, self._find_series_id(family, name))

    def _read_buckets(self, series: int, shift: int, first: int, last: int) -> Floats:
        """Return the stored buckets as rows whose columns are in the order that `curves.py` defines."""
        rows = self._connection.execute(
            """SELECT bucket << shift, low, low_step, high, high_step, nonfinite_step, finite, total
               FROM _buckets WHERE series = ? AND shift = ? AND bucket BETWEEN ? AND ? ORDER BY bucket""",
            (series, shift, first >> shift, last >> shift),
        )
        return np.array(rows.fetchall(), np.float64).reshape(-1, curves.BUCKET_COLUMNS)
