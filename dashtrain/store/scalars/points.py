"""Reads the points of one series in the current view, whether they are rows or lie in segments."""

import struct
from itertools import chain

import msgspec
import numpy as np

from dashtrain.core.records import MAX_STEP, Floats, Integers
from dashtrain.store.connection import Connection
from dashtrain.store.scalars import segments

_ROWS_IN_RANGE = "FROM _points WHERE series = :series AND step BETWEEN :first AND :last"
_SEGMENTS_IN_RANGE = segments.select_overlapping(":series", ":first", ":last")
_STEP_TIME_VALUE = np.dtype((np.float64, 3))

# In these expressions, `j.value` is a step that is being looked up.
_ROW_AT_STEP = "FROM _points WHERE series = :series AND step = j.value"
_SEGMENT_AROUND_STEP = f"FROM _segments WHERE {segments.select_holding(':series', 'j.value')}"
_INDEX_OF_STEP = "((j.value - first_step) / stride)"
_PACKED_VALUE = f"substr(packed, 8 * {_INDEX_OF_STEP} + 1, 8)"
_ROW_UP_TO_STEP = "FROM _points WHERE series = :series AND step <= j.value ORDER BY step DESC"
_FIRST_ROW_AND_SEGMENT = """FROM _points p LEFT JOIN _segments g ON g.series = p.series AND next_step = step
    WHERE p.series = :series ORDER BY step"""


class SeriesPoints:
    """The points of the series that has the id `series`. All ranges of steps include both of their ends."""

    def __init__(self, connection: Connection, series: int) -> None:
        self.series = series
        self._connection = connection

    def find_step(self, first: int, skipped: int = 0) -> int | None:
        """Return the first step from `first` on, after skipping some points. None if there are too few."""
        packed_steps = self._list_packed_steps(first, MAX_STEP, skipped + 1)
        values = {"series": self.series, "first": first, "last": MAX_STEP, "skipped": skipped}
        rows = f"SELECT step {_ROWS_IN_RANGE} ORDER BY step"
        if not len(packed_steps):
            query = f"SELECT ({rows} LIMIT 1 OFFSET :skipped)"
            step: int | None = self._connection.execute(query, values).fetchone()[0]
            return step
        if len(packed_steps) > skipped:
            values["last"] = int(packed_steps[skipped])
        query = f"SELECT json_group_array(step) FROM ({rows} LIMIT :skipped + 1)"
        row_steps = msgspec.json.decode(self._connection.execute(query, values).fetchone()[0])
        steps = np.sort(np.concatenate([packed_steps, np.array(row_steps, np.int64)]))
        return int(steps[skipped]) if len(steps) > skipped else None

    def find_latest_steps(self, steps: Integers) -> Integers:
        """Return the last step with a point at or before each of these steps, or else the series' first step.

        All are -1 if the series is empty.
        """
        found = self._look_up(
            f"""coalesce((SELECT first_step + {_INDEX_OF_STEP} * stride {_SEGMENT_AROUND_STEP}),
                         (SELECT step {_ROW_UP_TO_STEP}),
                         (SELECT coalesce(first_step, step) {_FIRST_ROW_AND_SEGMENT}), -1)""",
            steps,
        )
        return np.array(found, np.int64)

    def read_values_at(self, steps: Integers) -> Floats:
        """Return the value at each of these steps, with NaN where there is no point."""
        packed = f"SELECT {_PACKED_VALUE} {_SEGMENT_AROUND_STEP} AND (j.value - first_step) % stride = 0"
        return self._look_up_values(f"coalesce((SELECT value {_ROW_AT_STEP}), ({packed}))", steps)

    def read_latest_micros(self, steps: Integers) -> Floats:
        """Return the times of the points that `find_latest_steps` finds, as the store counts them."""
        found = self._look_up(
            f"""coalesce((SELECT micros + json_extract(offsets, '$[' || {_INDEX_OF_STEP} || ']')
                          {_SEGMENT_AROUND_STEP}),
                         (SELECT micros {_ROW_UP_TO_STEP}),
                         (SELECT coalesce(g.micros, p.micros) {_FIRST_ROW_AND_SEGMENT}))""",
            steps,
        )
        return np.array(found, np.float64)

    def read_pairs(self, first: int, last: int) -> Floats:
        """Return a row of step and value for each point in a range, in order."""
        return _merge(self.read_unpacked(first, last), self.read_packed(first, last))

    def read_unpacked(self, first: int, last: int) -> Floats:
        """Do what `read_pairs` does, for only those points that are rows of `_points`."""
        values = {"series": self.series, "first": first, "last": last}
        rows = self._connection.execute(f"SELECT step, value {_ROWS_IN_RANGE} ORDER BY step", values)
        return np.array([*chain.from_iterable(rows)], np.float64).reshape(-1, 2)

    def read_pairs_at_once(self, first: int, last: int) -> Floats:
        """Do what `read_pairs` does, but release the GIL only twice. `bulk.py` explains why that matters."""
        # With 19 digits, a row gives the same float as a segment that holds the same value.
        (listing,) = self._connection.execute(
            f"""SELECT group_concat(CASE WHEN value IS NULL THEN step || ',nan'
                                         ELSE printf('%d,%!.18e', step, value) END)
                FROM (SELECT step, value {_ROWS_IN_RANGE} ORDER BY step)""",
            {"series": self.series, "first": first, "last": last},
        ).fetchone()
        pairs = np.array(listing.split(",") if listing else [], np.float64).reshape(-1, 2)
        return _merge(pairs, self.read_packed(first, last, at_once=True))

    def read_packed(self, first: int, last: int, *, at_once: bool = False) -> tuple[Integers, Floats]:
        """Return the steps and the values of those points in a range that lie in segments."""
        values = {"series": self.series, "first": first, "last": last}
        packed = segments.read(self._connection, _SEGMENTS_IN_RANGE, values, at_once=at_once)
        inside = _slice_steps(packed.steps, first, last)
        return packed.steps[inside], packed.values[inside]

    def read_with_times(
        self, first: int, last: int, count: int, *, epoch: int, attempt: int | None
    ) -> Floats:
        """Return a row of step, Unix time and value for each of the first `count` points in a range.

        With `attempt`, these are the points of that attempt, including those that have been superseded.
        """
        packed_steps = self._list_packed_steps(first, last, count, attempt)
        if len(packed_steps) >= count:
            last = int(packed_steps[count - 1])
        values = {"series": self.series, "first": first, "last": last, "epoch": epoch, "attempt": attempt}
        of_attempt = "" if attempt is None else "AND attempt = :attempt"
        query = f"SELECT step, (:epoch + micros) / 1e6, value {_ROWS_IN_RANGE} {of_attempt}"
        if attempt is not None:
            query += f" UNION ALL {query.replace('_points', '_superseded_points')}"
        cursor = self._connection.execute(f"{query} ORDER BY step LIMIT {count}", values)
        rows = np.fromiter(cursor, _STEP_TIME_VALUE).astype(np.float64, copy=False)
        if not len(packed_steps):
            return rows
        packed = segments.read(
            self._connection, f"{_SEGMENTS_IN_RANGE} {of_attempt}", values, with_times=True
        )
        inside = _slice_steps(packed.steps, first, last)
        times = (epoch + packed.micros[inside]) / 1e6
        return _merge(rows, (packed.steps[inside], times, packed.values[inside]))[:count]

    def read_latest_finite(self, steps: Integers) -> Floats:
        """Return the last finite value at or before each step, or else the first finite value, or NaN."""
        latest = (
            f"coalesce((SELECT {_PACKED_VALUE} {_SEGMENT_AROUND_STEP}), (SELECT value {_ROW_UP_TO_STEP}))"
        )
        values = self._look_up_values(latest, steps)
        is_missing = ~np.isfinite(values)
        if is_missing.any():
            values[is_missing] = self._search_finite(steps[is_missing])
        return values

    def _search_finite(self, steps: Integers) -> Floats:
        """Do what `read_latest_finite` does, also for steps whose latest value is missing or not finite."""
        latest_steps, indices = np.unique(self.find_latest_steps(steps), return_inverse=True)
        values = self.read_values_at(latest_steps)
        # In ascending order, each search may stop where the one before it has begun.
        for index in np.flatnonzero(~np.isfinite(values)):
            first = int(latest_steps[index - 1]) + 1 if index else 0
            finite = self._read_last_finite(first, int(latest_steps[index]))
            values[index] = finite[-1] if len(finite) else values[index - 1] if index else np.nan
        if np.isnan(values).any():
            values[np.isnan(values)] = self._read_first_finite()
        return values[indices]

    def _read_last_finite(self, first: int, last: int) -> Floats:
        """Return some of the finite values in a range. If there are any, they end with the last of them."""
        (start,) = self._connection.execute(
            f"""SELECT max(:first,
                    coalesce((SELECT step {_ROWS_IN_RANGE} AND abs(value) < 9e999 ORDER BY step DESC), 0),
                    coalesce((SELECT first_step FROM _segments WHERE {_SEGMENTS_IN_RANGE}
                              AND next_step <= :last AND low IS NOT NULL ORDER BY next_step DESC), 0))""",
            {"series": self.series, "first": first, "last": last},
        ).fetchone()
        values = self.read_pairs(start, last)[:, 1]
        return values[np.isfinite(values)]

    def _read_first_finite(self) -> float:
        starts = self._connection.execute(
            """SELECT (SELECT step FROM _points WHERE series = :series AND abs(value) < 9e999 ORDER BY step),
                      (SELECT first_step FROM _segments WHERE series = :series AND low IS NOT NULL
                       ORDER BY next_step)""",
            {"series": self.series},
        ).fetchone()
        start = min((step for step in starts if step is not None), default=None)
        if start is None:
            return np.nan
        values = self.read_with_times(start, MAX_STEP, segments.MAX_POINTS, epoch=0, attempt=None)[:, 2]
        return float(values[np.isfinite(values)][0])

    def _look_up(self, expression: str, steps: Integers) -> list[object]:
        values = {"series": self.series, "steps": str(steps.tolist())}
        rows = self._connection.execute(f"SELECT {expression} FROM json_each(:steps) j", values)
        return [value for (value,) in rows]

    def _look_up_values(self, expression: str, steps: Integers) -> Floats:
        """Look up an expression that gives a float, the bytes of a packed float, or NULL for NaN."""
        found = self._look_up(expression, steps)
        values = [struct.unpack("<d", value)[0] if type(value) is bytes else value for value in found]
        return np.array(values, np.float64)

    def _list_packed_steps(self, first: int, last: int, count: int, attempt: int | None = None) -> Integers:
        """Return the first steps in a range that segments hold: at least `count`, if there are so many."""
        (listing,) = self._connection.execute(
            f"""SELECT json_group_array(json_array(first_step, next_step, stride)) FROM (
                    SELECT * FROM _segments WHERE {_SEGMENTS_IN_RANGE}
                    AND attempt = coalesce(:attempt, attempt)
                    ORDER BY next_step LIMIT {count // (segments.MIN_POINTS - 1) + 2})""",
            {"series": self.series, "first": first, "last": last, "attempt": attempt},
        ).fetchone()
        parts = [np.zeros(0, np.int64)]
        for first_step, next_step, stride in msgspec.json.decode(listing):
            steps = np.arange(first_step, next_step, stride, dtype=np.int64)
            parts.append(steps[_slice_steps(steps, first, last)])
            count -= len(parts[-1])
            if count <= 0:
                break
        return np.concatenate(parts)


def _slice_steps(steps: Integers, first: int, last: int) -> slice:
    return slice(steps.searchsorted(first), steps.searchsorted(last, "right"))


def _merge(rows: Floats, columns: tuple[Integers | Floats, ...]) -> Floats:
    """Add points to `rows`, in the order of their steps. The steps are the first column of both arguments."""
    if not len(columns[0]):
        return rows
    merged = np.concatenate([rows, np.column_stack(columns)])
    return merged[merged[:, 0].argsort(kind="stable")]
