"""Reading tensor statistics over time for a chart: bounded in size, with every spike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dashtrain.records import Floats, Integers, Layout, TableKind, unpack_cells
from dashtrain.store import envelopes
from dashtrain.store.connection import Connection
from dashtrain.store.curves import StepRange, bucket_shift
from dashtrain.store.layouts import Layouts, Projection, joined

# Reports are read one by one up to this many; beyond it, the envelopes that come to at most this many.
_MAX_ROWS = 768

TensorFilter = Callable[[str, str], bool]  # Of a name and its layer.


@dataclass(frozen=True)
class History:
    """If `reduced`, rows come in pairs that hold the extremes of the reports between their two steps."""

    steps: Integers
    layout: Layout
    cells: Floats  # (steps, columns, tensors); NaN where a report lacks the value.
    reduced: bool = False

    def column(self, name: str) -> Floats:
        return self.cells[:, self.layout.columns.index(name)]


def read_history(
    connection: Connection,
    worker: int,
    kind: TableKind,
    columns: Sequence[str],
    *,
    buckets_wanted: int,
    within: StepRange,
    keep: TensorFilter | None = None,
) -> History:
    """The range, with one more report on each side."""
    same = "worker = :worker AND kind = :kind"
    bound = {"worker": worker, "kind": kind, "first": within[0], "last": within[1]}
    bound["first"], bound["last"] = connection.execute(
        f"""SELECT
            coalesce((SELECT max(step) FROM _tables WHERE {same} AND current AND step <= :first), :first),
            coalesce((SELECT min(step) FROM _tables WHERE {same} AND current AND step >= :last), :last)""",
        bound,
    ).fetchone()
    reports = f"FROM _tables WHERE {same} AND current AND step BETWEEN :first AND :last"
    (count,) = connection.execute(f"SELECT count(*) {reports}", bound).fetchone()

    levels, rows = 0, count
    while rows > _MAX_ROWS and levels < envelopes.LEVELS:
        rows //= envelopes.RUN if levels else envelopes.FIRST_RUN
        levels += 1
    # Coarse envelopes first, then finer ones for what they leave, and the newest reports themselves.
    runs: list[tuple[list[int], str, int, int]] = []
    for level in reversed(range(levels)):
        for first, last, row, layout in connection.execute(
            f"""SELECT first_step, last_step, rowid, layout FROM _envelopes WHERE {same} AND level = {level}
                AND last_step >= :first AND first_step <= :last ORDER BY last_step""",
            bound,
        ):
            runs.append(([first, last], "_envelopes", row, layout))
        if runs:
            bound["first"] = runs[-1][0][-1] + 1
    for step, row, layout in connection.execute(f"SELECT step, id, layout {reports} ORDER BY step", bound):
        runs.append(([step], "_tables", row, layout))

    history = _assemble(connection, runs, columns, keep)
    if len(history.steps) > 2 * buckets_wanted:
        return _reduced(history, buckets_wanted)
    return History(history.steps, history.layout, history.cells, reduced=levels > 0)


def read_history_at(
    connection: Connection,
    worker: int,
    kind: TableKind,
    columns: Sequence[str],
    steps: Integers,
    keep: TensorFilter | None,
) -> History:
    """Exactly these steps, with a row of NaN for one that has no such table."""
    found = connection.execute(
        """SELECT step, id, layout FROM _tables WHERE worker = ? AND kind = ? AND current
           AND step IN (SELECT value FROM json_each(?)) ORDER BY step""",
        (worker, kind, str(steps.tolist())),
    )
    present = _assemble(
        connection, [([step], "_tables", row, layout) for step, row, layout in found], columns, keep
    )
    cells = np.full((len(steps), *present.cells.shape[1:]), np.nan)
    cells[np.searchsorted(steps, present.steps)] = present.cells
    return History(steps, present.layout, cells)


def _assemble(
    connection: Connection,
    runs: Sequence[tuple[list[int], str, int, int]],
    columns: Sequence[str],
    keep: TensorFilter | None,
) -> History:
    """Fetch the rows one at a time, so that only the wanted cells are ever held."""
    layouts = Layouts(connection)
    target = _chosen((layouts.read(layout) for *_, layout in runs), columns, keep)
    project = Projection(target)
    steps = np.array([step for run in runs for step in run[0]], np.int64)
    cells = np.empty((len(steps), len(columns), len(target.names)))
    at = 0
    for run_steps, table, row, layout_id in runs if target.names else ():
        (packed,) = connection.execute(f"SELECT cells FROM {table} WHERE rowid = ?", (row,)).fetchone()
        layout = layouts.read(layout_id)
        cells[at : at + len(run_steps)] = project(layout, unpack_cells(packed, layout))
        at += len(run_steps)
    return History(steps, target, cells)


def _chosen(layouts: Iterable[Layout], columns: Sequence[str], keep: TensorFilter | None) -> Layout:
    whole = joined(layouts)
    kept = [i for i, name in enumerate(whole.names) if keep is None or keep(name, whole.layers[i])]
    return Layout(
        tuple(whole.names[i] for i in kept),
        tuple(whole.layers[i] for i in kept),
        tuple(whole.shapes[i] for i in kept),
        tuple(columns),
    )


def _reduced(history: History, buckets_wanted: int) -> History:
    keys = history.steps[:-1] >> bucket_shift(int(history.steps[0]), int(history.steps[-1]), buckets_wanted)
    starts = np.flatnonzero(np.diff(keys, prepend=-1)).tolist()
    steps, cells = [], []
    for start, end in zip(starts, [*starts[1:], len(keys)], strict=True):
        rows = history.cells[start:end]
        steps.append(history.steps[start:end] if len(rows) <= 2 else history.steps[[start, end - 1]])
        cells.append(rows if len(rows) <= 2 else envelopes.envelope(rows))
    return History(
        np.concatenate([*steps, history.steps[-1:]]),
        history.layout,
        np.concatenate([*cells, history.cells[-1:]]),
        reduced=True,
    )
