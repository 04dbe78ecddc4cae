"""Reads one worker's tensor statistics."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from dashtrain.core.records import (
    KINDS,
    Bins,
    Floats,
    Integers,
    Layout,
    TableKind,
    unpack_cells,
    unpack_histogram,
    unpack_histograms,
)
from dashtrain.store.scalars.curves import ALL_STEPS, StepRange
from dashtrain.store.tensors import histories
from dashtrain.store.tensors.histories import History, StoredRow, TensorFilter
from dashtrain.store.tensors.kinds import STORED_KINDS
from dashtrain.store.tensors.merged_worker import merged_worker_key
from dashtrain.store.worker_view import WorkerView


class TensorReader(WorkerView):
    """The part of `WorkerData` that reads tensor tables. A kind that was never stored is read as empty."""

    def list_kinds(self) -> list[TableKind]:
        """Return the kinds that have a table in this view: those of `KINDS`, then the others by name."""
        rows = self._query(
            f"""SELECT kind FROM ({STORED_KINDS}) candidate WHERE EXISTS (
                    SELECT 1 FROM _tables
                    WHERE worker = :worker AND kind = candidate.kind AND {self._in_view})"""
        )
        stored = {kind for (kind,) in rows}
        usual_kinds = [kind for kind in KINDS if kind in stored]
        return [*usual_kinds, *sorted(stored.difference(KINDS))]

    def list_columns(self, kind: TableKind) -> set[str]:
        """Return the columns that any current report of this worker has in its table of this kind."""
        # An envelope's layout has all the columns of its reports, and an index holds its id. So only the few
        # reports after the last envelope are read, however long the job is.
        rows = self._query(
            """WITH rolled_up AS (
                   SELECT layout, last_step FROM _envelopes
                   WHERE worker = :worker AND kind = :kind AND level = 0)
               SELECT layout FROM rolled_up
               UNION
               SELECT layout FROM _tables WHERE worker = :worker AND kind = :kind AND current
                   AND step > (SELECT coalesce(max(last_step), -1) FROM rolled_up)""",
            kind=kind,
        )
        return {column for (layout_id,) in rows for column in self._layouts.read(layout_id).columns}

    def list_steps(self, kinds: Sequence[TableKind] = KINDS, *, within: StepRange = ALL_STEPS) -> Integers:
        """Return the steps at which this worker has a table of any of these kinds, in order."""
        first, last = within
        rows = self._query(
            f"""SELECT step FROM _tables WHERE worker = :worker AND {self._in_view}
                AND kind IN (SELECT value FROM json_each(:kinds)) AND step BETWEEN :first AND :last""",
            kinds=json.dumps(kinds),
            first=first,
            last=last,
        )
        return np.unique(np.array([step for (step,) in rows], np.int64))

    def list_spread_steps(self, kind: TableKind, max_steps: int, within: StepRange) -> list[int]:
        """Return up to `max_steps` steps that have this kind, in order.

        If there are more, the result is spread evenly, and includes the first and the last of them.
        """
        values = self._bind(kind, within)
        tables = f"FROM _tables WHERE {self._of_kind}"
        in_range = f"{tables} AND step BETWEEN :first AND :last"
        rows = self._query(f"SELECT step {in_range} ORDER BY step LIMIT {max_steps + 1}", **values)
        steps = [step for (step,) in rows]
        if len(steps) <= max_steps:
            return steps
        first = steps[0]
        (last,) = self._query(f"SELECT max(step) {in_range}", **values).fetchone()
        grid = [first + (last - first) * index // (max_steps - 1) for index in range(max_steps)]
        rows = self._query(
            f"""SELECT DISTINCT (SELECT min(step) {tables} AND step BETWEEN value AND :last)
                FROM json_each(:grid)""",
            grid=str(grid),
            **values,
        )
        return [step for (step,) in rows]

    def read_extent(self, kind: TableKind, max_count: int) -> tuple[int, int, int]:
        """Return the first and the last step that have this kind, and their number, up to `max_count`."""
        tables = f"FROM _tables WHERE {self._of_kind}"
        first, last, count = self._query(
            f"""SELECT coalesce((SELECT min(step) {tables}), 0), coalesce((SELECT max(step) {tables}), 0),
                       (SELECT count(*) FROM (SELECT 1 {tables} LIMIT :max_count))""",
            max_count=max_count,
            **self._bind(kind),
        ).fetchone()
        return first, last, count

    def find_previous_step(self, kind: TableKind, step: int) -> int | None:
        """Return the last step before this one that has this kind, or None if there is none."""
        query = f"SELECT max(step) FROM _tables WHERE {self._of_kind} AND step < :step"
        previous: int | None = self._query(query, step=step, **self._bind(kind)).fetchone()[0]
        return previous

    def find_nearest_step(self, kind: TableKind, step: int) -> int | None:
        """Return the nearest step that has this kind, or None if there is none. The earlier wins a tie."""
        tables = f"FROM _tables WHERE {self._of_kind}"
        neighbours = self._query(
            f"""SELECT (SELECT max(step) {tables} AND step <= :step),
                       (SELECT min(step) {tables} AND step >= :step)""",
            step=step,
            **self._bind(kind),
        ).fetchone()
        candidates: list[int] = [neighbour for neighbour in neighbours if neighbour is not None]
        return min(candidates, key=lambda candidate: abs(candidate - step), default=None)

    def read_tables(
        self, kind: TableKind, within: StepRange = ALL_STEPS
    ) -> Iterator[tuple[int, Layout, Floats]]:
        """Yield the step, layout and cells of each table, in step order. The cells are (columns, tensors)."""
        rows = self._query(
            f"""SELECT step, layout, cells FROM _tables
                WHERE {self._of_kind} AND step BETWEEN :first AND :last ORDER BY step""",
            **self._bind(kind, within),
        )
        for step, layout_id, packed in rows:
            layout = self._layouts.read(layout_id)
            yield step, layout, unpack_cells(packed, layout)[0]

    def read_history(
        self,
        kind: TableKind,
        columns: Sequence[str],
        *,
        buckets: int,
        within: StepRange = ALL_STEPS,
        keep: TensorFilter | None = None,
    ) -> History:
        """Return these columns over a range of steps for a chart, with one more report on each side.

        A range with more than two reports for each of the `buckets` is reduced as `History` describes.
        """
        owner = self._find_owner(kind)
        rows, uses_envelopes = histories.choose_rows(self._connection, owner, kind, buckets, within)
        cache, session_key = self._cache or (None, None)
        query_key = (session_key, owner, kind, within)
        history = histories.assemble(self._connection, self._layouts, rows, columns, keep, cache, query_key)
        if len(history.steps) > 2 * buckets:
            return histories.reduce_history(history, buckets)
        return History(history.steps, history.layout, history.cells, reduced=uses_envelopes)

    def read_history_at(
        self, kind: TableKind, columns: Sequence[str], steps: Integers, keep: TensorFilter | None = None
    ) -> History:
        """Return these columns at exactly these sorted steps. A step without a table gets a row of NaN."""
        tables = self._query(
            """SELECT id, layout, step FROM _tables WHERE worker = :worker AND kind = :kind AND current
               AND step IN (SELECT value FROM json_each(:steps)) ORDER BY step""",
            steps=str(steps.tolist()),
            **self._bind(kind),
        )
        rows = [StoredRow("_tables", row_id, layout_id, (step,)) for row_id, layout_id, step in tables]
        stored = histories.assemble(self._connection, self._layouts, rows, columns, keep)
        cells = np.full((len(steps), *stored.cells.shape[1:]), np.nan)
        cells[np.searchsorted(steps, stored.steps)] = stored.cells
        return History(steps, stored.layout, cells)

    def read_histograms(self, kind: TableKind, step: int) -> dict[str, Bins]:
        """Return the histograms of this step by tensor name. A tensor without a histogram is left out."""
        row = self._query(
            f"""SELECT layout, packed FROM _tables JOIN _histograms ON table_id = id
                WHERE {self._of_kind} AND step = :step""",
            step=step,
            **self._bind(kind),
        ).fetchone()
        if row is None:
            return {}
        layout_id, packed = row
        names = self._layouts.read(layout_id).names
        histograms = unpack_histograms(packed, len(names))
        return {name: bins for name, bins in zip(names, histograms, strict=True) if bins}

    def read_histogram(self, kind: TableKind, name: str, step: int | None = None) -> tuple[int, Bins] | None:
        """Return a step and the tensor's histogram there, or None. Without `step`, return the latest one."""
        tables = self._query(
            f"""SELECT step, id, layout FROM _tables
                WHERE {self._of_kind} AND step BETWEEN :first AND :last ORDER BY step DESC""",
            **self._bind(kind, ALL_STEPS if step is None else (step, step)),
        )
        for table_step, table_id, layout_id in tables:
            if bins := self._unpack_histogram(table_id, layout_id, name):
                return table_step, bins
        return None

    def read_histograms_of(self, kind: TableKind, name: str, steps: Sequence[int]) -> dict[int, Bins]:
        """Return a tensor's histograms by step, for those of these steps at which it has one.

        A table packs the histograms of all tensors into one value, so each of them is slow to read in a large
        model. The cache therefore keeps those that the last call for this tensor has read.
        """
        tables = self._query(
            f"""SELECT step, id, layout FROM _tables
                WHERE {self._of_kind} AND step IN (SELECT value FROM json_each(:steps)) ORDER BY step""",
            steps=json.dumps(steps),
            **self._bind(kind),
        )
        cache, session_key = self._cache or (None, None)
        query_key = ("histograms", session_key, self._find_owner(kind), kind, name)
        previous_rows = (None if cache is None else cache.get(query_key)) or {}
        rows = {}  # A row holds the bounds and then the counts. It is empty if there is no histogram.
        histograms = {}
        for step, table_id, layout_id in tables:
            row = previous_rows.get(("_histograms", table_id))
            if row is None:
                bins = self._unpack_histogram(table_id, layout_id, name)
                row = np.r_[bins.low, bins.high, bins.counts] if bins else np.zeros(0)
            rows["_histograms", table_id] = row
            if len(row):
                histograms[step] = Bins(float(row[0]), float(row[1]), row[2:].astype(np.int64))
        if cache is not None:
            size = sum(row.nbytes for row in rows.values())
            cache.put(query_key, rows, size + histories.CACHE_BYTES_PER_OBJECT * (len(rows) + 1))
        return histograms

    def _unpack_histogram(self, table_id: int, layout_id: int, name: str) -> Bins | None:
        names = self._layouts.read(layout_id).names
        if name not in names:
            return None
        row = self._query("SELECT packed FROM _histograms WHERE table_id = :id", id=table_id).fetchone()
        return unpack_histogram(row[0], len(names), names.index(name)) if row else None

    @property
    def _of_kind(self) -> str:
        """The SQL condition for the tables of one kind that are in the view. `_bind` gives its values."""
        return f"worker = :worker AND kind = :kind AND {self._in_view}"

    def _bind(self, kind: TableKind, within: StepRange = ALL_STEPS) -> dict[str, object]:
        first, last = within
        return {"worker": self._find_owner(kind), "kind": kind, "first": first, "last": last}

    def _find_owner(self, kind: TableKind) -> int:
        """Return the key of the worker whose tables of this kind are read: this one, or the merged worker."""
        if self._prefers_merged_shards:
            query = "SELECT 1 FROM _tables WHERE worker = ? AND kind = ? LIMIT 1"
            if self._connection.execute(query, (self._merged_worker, kind)).fetchone():
                return self._merged_worker
        return self.worker.key

    @cached_property
    def _merged_worker(self) -> int:
        (session,) = self._query("SELECT session FROM _workers WHERE id = :worker").fetchone()
        return merged_worker_key(session)
