"""Packs many points of a series into one row, because SQLite needs a microsecond for each row that it adds.

A *segment* holds points that came in one batch, at evenly spaced steps after the end of their series. The
point at its `next_step` is a row of `_points`, and no row of `_points` lies inside a segment. So a series'
last point is always a row.

A segment never changes. Before one of its points is replaced or superseded, it is unpacked into rows. So the
rules about attempts exist only for rows.
"""

import binascii
import struct
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from dashtrain.core.records import Floats, Integers
from dashtrain.store.bulk import execute_cells, execute_rows
from dashtrain.store.connection import Connection

# These two numbers include the row that follows a segment. The longest segment about fills a page.
MIN_POINTS = 16
MAX_POINTS = 256
_SEGMENTS_AT_ONCE = 256  # This bounds the memory that unpacking and rolling up take.
_HEAD = "series, attempt, first_step, next_step, stride, micros"
_VALUE = np.dtype("<f8")


def select_overlapping(series: str, first: str, last: str) -> str:
    """Return the SQL condition for a series' segments that overlap a range. The arguments are SQL too."""
    return f"""_segments.series = {series} AND next_step > {first} AND first_step <= {last} AND next_step <=
        coalesce((SELECT min(step) FROM _points WHERE series = {series} AND step >= {last}), {last})"""


def select_holding(series: str, step: str) -> str:
    """Return the SQL condition for the segment that spans a step. It need not have a point at that step."""
    return f"""_segments.series = {series} AND first_step <= {step}
        AND next_step = (SELECT min(step) FROM _points WHERE series = {series} AND step > {step})"""


class Cut(NamedTuple):
    """The place of a segment in a record. It serves all records that have the same steps and times."""

    start: int  # The index of its first point.
    end: int  # The index of the point that follows it.
    steps: range
    micros: int  # The time of its first point.
    offsets: str  # A JSON array of the times since then, up to and including that of the following point.


class Segment(NamedTuple):
    """A segment that is ready to be stored."""

    series: int
    cut: Cut
    packed: bytes


class PackedPoints(NamedTuple):
    """The points of some segments, ordered by series and step."""

    # These have an entry for each segment.
    series: Integers
    attempts: Integers
    counts: Integers
    # These have an entry for each point. `micros` is empty unless the times were asked for.
    steps: Integers
    values: Floats
    micros: Integers


_NONE = np.zeros(0, np.int64)
_NO_POINTS = PackedPoints(_NONE, _NONE, _NONE, _NONE, np.zeros(0), _NONE)


def plan_cuts(steps: list[int], micros: list[int], start: int) -> list[Cut]:
    """Divide the points from index `start` on into segments. There are none if they are few or uneven."""
    count = len(steps) - start
    if count < MIN_POINTS:
        return []
    stride = steps[start + 1] - steps[start]
    if stride <= 0 or steps[start:] != list(range(steps[start], steps[start] + count * stride, stride)):
        return []
    parts = -(-count // MAX_POINTS)
    cuts = []
    for first, following in pairwise(start + count * part // parts for part in range(parts + 1)):
        end = following - 1
        base = micros[first]
        offsets = msgspec.json.encode([time - base for time in micros[first:following]]).decode()
        cuts.append(Cut(first, end, range(steps[first], steps[end], stride), base, offsets))
    return cuts


def pack(series: int, cut: Cut, values: Sequence[float]) -> Segment:
    """Return the segment of a record's values that `cut` describes."""
    return Segment(series, cut, struct.pack(f"<{len(cut.steps)}d", *values[cut.start : cut.end]))


def insert(connection: Connection, attempt: int, segments: Sequence[Segment]) -> None:
    """Store segments. The caller must store the points that follow them, in the same transaction."""
    values = np.frombuffer(b"".join([segment.packed for segment in segments]), _VALUE)
    finite = np.where(np.isfinite(values), values, np.nan)
    starts = np.cumsum([0] + [len(segment.cut.steps) for segment in segments[:-1]])
    lows = np.fmin.reduceat(finite, starts).tolist()
    highs = np.fmax.reduceat(finite, starts).tolist()
    rows = [
        (series, steps.start, steps.stop, steps.step, attempt, low, high, micros, packed, offsets)
        for (series, (_, _, steps, micros, offsets), packed), low, high in zip(
            segments, lows, highs, strict=True
        )
    ]
    columns = "series, first_step, next_step, stride, attempt, low, high, micros, packed, offsets"
    execute_rows(connection, f"INSERT INTO _segments ({columns}) {{rows}}", rows)


def find(connection: Connection, source: str, values: Mapping[str, object]) -> list[list[int]]:
    """Return the ids of the segments that `FROM source` selects, in groups that may be read at once."""
    ordered = f"SELECT DISTINCT _segments.id FROM {source} ORDER BY _segments.series, next_step"
    query = f"SELECT json_group_array(id) FROM ({ordered})"
    (listing,) = connection.execute(query, values).fetchone()
    ids: list[int] = msgspec.json.decode(listing)
    return [ids[start : start + _SEGMENTS_AT_ONCE] for start in range(0, len(ids), _SEGMENTS_AT_ONCE)]


def read_group(connection: Connection, ids: list[int], *, with_times: bool = False) -> PackedPoints:
    """Return the points of one of the groups that `find` gives."""
    source = "json_each(:ids) j CROSS JOIN _segments ON _segments.id = j.value"
    return _read_at_once(connection, source, {"ids": str(ids)}, with_times)


def read(
    connection: Connection,
    condition: str,
    values: Mapping[str, object],
    *,
    with_times: bool = False,
    at_once: bool = False,
) -> PackedPoints:
    """Return the points of those segments of one series that an SQL condition selects.

    With `at_once`, this takes longer, but releases the GIL only once. `bulk.py` explains why that matters.
    """
    source = f"(SELECT * FROM _segments WHERE {condition} ORDER BY next_step)"
    if at_once:
        return _read_at_once(connection, source, values, with_times)
    query = f"SELECT {_HEAD}, packed, {'offsets' if with_times else 'NULL'} FROM {source}"
    rows = connection.execute(query, values).fetchall()
    if not rows:
        return _NO_POINTS
    *head_columns, packed, offsets = zip(*rows, strict=True)
    return _decode(np.array(head_columns), b"".join(packed), ",".join(offsets) if with_times else None)


def _read_at_once(
    connection: Connection, source: str, values: Mapping[str, object], with_times: bool
) -> PackedPoints:
    heads, packed, offsets = connection.execute(
        f"""SELECT json_group_array(json_array({_HEAD})), group_concat(hex(packed), ''),
                {"group_concat(offsets)" if with_times else "NULL"} FROM {source}""",
        values,
    ).fetchone()
    if packed is None:
        return _NO_POINTS
    return _decode(np.array(msgspec.json.decode(heads)).T, binascii.unhexlify(packed), offsets)


def _decode(head_columns: Integers, packed: bytes, offsets: str | None) -> PackedPoints:
    series, attempts, first_steps, next_steps, strides, bases = head_columns
    counts = (next_steps - first_steps) // strides
    # The steps are summed up from their differences, which jump where a segment begins.
    differences = strides.repeat(counts)
    differences[counts.cumsum() - counts] = first_steps - np.append(0, (next_steps - strides)[:-1])
    micros = _NONE
    if offsets is not None:
        arrays = msgspec.json.decode(f"[{offsets}]")
        micros = bases.repeat(counts) + np.concatenate([array[:-1] for array in arrays])
    return PackedPoints(series, attempts, counts, differences.cumsum(), np.frombuffer(packed, _VALUE), micros)


def unpack(connection: Connection, ids: list[int], table: str) -> None:
    """Replace one of the groups that `find` gives with rows of `table`."""
    points = read_group(connection, ids, with_times=True)
    series, attempts = points.series.repeat(points.counts), points.attempts.repeat(points.counts)
    columns = (series, points.steps, attempts, points.micros, points.values)
    cells = np.stack(columns, axis=1, dtype=object).ravel().tolist()
    execute_cells(connection, f"INSERT OR IGNORE INTO {table} {{rows}}", cells, width=len(columns))
    connection.execute("DELETE FROM _segments WHERE id IN (SELECT value FROM json_each(?))", (str(ids),))
