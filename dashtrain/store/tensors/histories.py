"""Builds the history of tensor statistics for a chart. It has a limited size, but keeps every spike."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from dashtrain.core.lru_cache import LruCache
from dashtrain.core.records import Floats, Integers, Layout, TableKind, unpack_cells
from dashtrain.store.connection import Connection
from dashtrain.store.scalars.curves import StepRange, bucket_shift
from dashtrain.store.tensors import rollup
from dashtrain.store.tensors.layouts import Layouts, Projection, join_layouts

_FEW_ROWS = 128  # This many rows are always cheap enough to read.
_MAX_POINTS_PER_BUCKET = 3
# A smaller table is read again in some microseconds. Caching it would only make a server grow with the run.
MIN_CACHED_TABLE_CELLS = 4096
CACHE_BYTES_PER_OBJECT = 300  # This estimates the memory of one cached row or name, without its cells.

# A filter gets a tensor's name, layer and shape, and returns True to keep the tensor.
TensorFilter = Callable[[str, str, tuple[int, ...]], bool]
# For each query, the cache holds the cells that it read last time, by SQL table and row id. A live chart then
# fetches only the new rows.
RowCache = LruCache[dict[tuple[str, int], Floats]]


@dataclass(frozen=True)
class History:
    """Some statistics of some tensors, over time.

    If it is `reduced`, the rows come in pairs. A pair holds the extremes of the reports between its steps.
    """

    steps: Integers
    layout: Layout
    cells: Floats  # The axes are (steps, columns, tensors). A cell is NaN if the report lacks the value.
    reduced: bool = False

    def column(self, name: str) -> Floats:
        """Return one statistic, with the axes (steps, tensors)."""
        return self.cells[:, self.layout.columns.index(name)]


class StoredRow(NamedTuple):
    """Points to a tensor table or an envelope whose cells have not been read yet."""

    sql_table: str  # This is "_tables" or "_envelopes".
    id: int
    layout_id: int
    steps: tuple[int, ...]  # A tensor table has one step. An envelope has its first and its last step.


def choose_rows(
    connection: Connection, worker: int, kind: TableKind, buckets: int, within: StepRange
) -> tuple[list[StoredRow], bool]:
    """Return few enough rows that cover the range, and one more report on each side, in step order.

    The second result says whether there were too many reports, so that envelopes had to be used.
    """
    of_kind = "worker = :worker AND kind = :kind"
    values: dict[str, object] = {"worker": worker, "kind": kind}
    range_first, range_last = within
    first, last = connection.execute(
        f"""SELECT
            coalesce((SELECT max(step) FROM _tables WHERE {of_kind} AND current AND step <= :first), :first),
            coalesce((SELECT min(step) FROM _tables WHERE {of_kind} AND current AND step >= :last), :last)""",
        values | {"first": range_first, "last": range_last},
    ).fetchone()
    values |= {"first": first, "last": last}
    tables = f"FROM _tables WHERE {of_kind} AND current AND step BETWEEN :first AND :last"
    envelopes = f"FROM _envelopes WHERE {of_kind} AND last_step BETWEEN :first AND :last"

    def has_too_many(source: str, points_per_row: int) -> bool:
        max_rows = max(_MAX_POINTS_PER_BUCKET * buckets // points_per_row, _FEW_ROWS)
        return (
            connection.execute(f"SELECT 1 {source} LIMIT 1 OFFSET {max_rows}", values).fetchone() is not None
        )

    # Find the finest level of envelopes that does not give too many points.
    levels = 0
    if has_too_many(tables, points_per_row=1):
        levels = 1
        while levels < rollup.LEVELS and has_too_many(
            f"{envelopes} AND level = {levels - 1}", points_per_row=2
        ):
            levels += 1

    # Take that level first, then finer envelopes for the steps that remain, and then the newest tables.
    rows: list[StoredRow] = []
    for level in reversed(range(levels)):
        for row_id, layout_id, first_step, last_step in connection.execute(
            f"""SELECT id, layout, first_step, last_step FROM _envelopes WHERE {of_kind} AND level = {level}
                AND last_step >= :first ORDER BY last_step""",
            values,
        ):
            if first_step > last:
                break
            rows.append(StoredRow("_envelopes", row_id, layout_id, (first_step, last_step)))
        if rows:
            values["first"] = rows[-1].steps[-1] + 1
    for row_id, layout_id, step in connection.execute(
        f"SELECT id, layout, step {tables} ORDER BY step", values
    ):
        rows.append(StoredRow("_tables", row_id, layout_id, (step,)))
    return rows, levels > 0


def assemble(
    connection: Connection,
    layouts: Layouts,
    rows: Sequence[StoredRow],
    columns: Sequence[str],
    keep: TensorFilter | None,
    cache: RowCache | None = None,
    query_key: Hashable = None,
) -> History:
    """Read these rows into one history, whose cells are read-only. `query_key` identifies it in `cache`.

    The rows are fetched one at a time, so that only the wanted cells are ever held in memory.
    """
    target = _choose_layout((layouts.read(row.layout_id) for row in rows), columns, keep)
    steps = np.array([step for row in rows for step in row.steps], np.int64)
    cells = np.empty((len(steps), len(columns), len(target.names)))
    if not rows or _count_cells(layouts.read(rows[-1].layout_id)) < MIN_CACHED_TABLE_CELLS:
        cache = None
    previous_cells = None if cache is None else cache.get((query_key, target))

    project = Projection(target)
    cells_by_row: dict[tuple[str, int], Floats] = {}
    start = 0
    if target.names:
        for sql_table, row_id, layout_id, row_steps in rows:
            row_cells = cells[start : start + len(row_steps)]
            start += len(row_steps)
            if previous_cells and (sql_table, row_id) in previous_cells:
                row_cells[:] = previous_cells[sql_table, row_id]
            else:
                query = f"SELECT cells FROM {sql_table} WHERE id = ?"
                (packed,) = connection.execute(query, (row_id,)).fetchone()
                layout = layouts.read(layout_id)
                row_cells[:] = project(layout, unpack_cells(packed, layout))
            cells_by_row[sql_table, row_id] = row_cells
    cells.flags.writeable = False
    if cache is not None:
        objects = len(cells_by_row) + len(target.names) + 1
        cache.put((query_key, target), cells_by_row, cells.nbytes + CACHE_BYTES_PER_OBJECT * objects)
    return History(steps, target, cells)


def reduce_history(history: History, buckets: int) -> History:
    """Return a history with at most two rows for each bucket, followed by the last row."""
    shift = bucket_shift(int(history.steps[0]), int(history.steps[-1]), buckets)
    bucket_numbers = history.steps[:-1] >> shift
    starts = np.flatnonzero(np.diff(bucket_numbers, prepend=-1)).tolist()
    ends = [*starts[1:], len(bucket_numbers)]
    steps = []
    cells = []
    for start, end in zip(starts, ends, strict=True):
        if end - start <= 2:
            steps.append(history.steps[start:end])
            cells.append(history.cells[start:end])
        else:
            steps.append(history.steps[[start, end - 1]])
            cells.append(rollup.make_envelope(history.cells[start:end]))
    steps.append(history.steps[-1:])
    cells.append(history.cells[-1:])
    return History(np.concatenate(steps), history.layout, np.concatenate(cells), reduced=True)


def _count_cells(layout: Layout) -> int:
    return len(layout.names) * len(layout.columns)


def _choose_layout(layouts: Iterable[Layout], columns: Sequence[str], keep: TensorFilter | None) -> Layout:
    """Return a layout with these columns, and with the tensors of all layouts that pass the filter."""
    union = join_layouts(layouts)
    if keep is None:
        return Layout(union.names, union.layers, union.shapes, tuple(columns))
    is_kept = map(keep, union.names, union.layers, union.shapes)
    indices = list(compress(range(len(union.names)), is_kept))
    return Layout(
        tuple(union.names[index] for index in indices),
        tuple(union.layers[index] for index in indices),
        tuple(union.shapes[index] for index in indices),
        tuple(columns),
    )
