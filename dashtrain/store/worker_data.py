"""Everything that one worker recorded, as the reader and the analysis see it."""

import json
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from dashtrain.records import (
    KINDS,
    Bins,
    Floats,
    Graph,
    Integers,
    Layout,
    Section,
    TableKind,
    unpack_cells,
    unpack_histogram,
    unpack_histograms,
)
from dashtrain.store import curves, diagnoses, histories
from dashtrain.store.connection import Connection
from dashtrain.store.curves import ALL_STEPS, Curve, StepRange
from dashtrain.store.histories import History, RowCache, TensorFilter
from dashtrain.store.layouts import Layouts
from dashtrain.store.sessions import WorkerRow, list_restarts

REPORT_COLUMNS = (
    *("step", "time", "cost", "skipped", "runtime", "examples"),
    *("examples_per_second", "steps_per_second", "metadata", "metadata_type"),
)


class WorkerData:
    """Valid while its connection is open.

    With `attempt`, it holds all that this attempt wrote; otherwise the current view, over all attempts.
    Curves and histories are always of the current view. With `whole`, sharded tensors come merged from all
    workers, once any step of them has been.
    """

    def __init__(
        self,
        connection: Connection,
        worker: WorkerRow,
        attempt: int | None = None,
        cache: tuple[RowCache, Hashable] | None = None,
        *,
        whole: bool = False,
    ) -> None:
        self._whole = whole and attempt is None
        self.worker = worker
        self._cache = cache
        self._connection = connection
        self._layouts = Layouts(connection)
        self._attempt = attempt
        self._in_view = "current" if attempt is None else "attempt = :attempt"

    def _query(self, sql: str, **values: object) -> Any:
        worker = self._holder(str(values["kind"])) if "kind" in values else self.worker.key
        return self._connection.execute(sql, {"worker": worker, "attempt": self._attempt, **values})

    def _holder(self, kind: str) -> int:
        """The worker whose tables of this kind are read."""
        query = """SELECT t.worker FROM _workers w JOIN _tables t ON t.worker = -w.session
                   WHERE w.id = ? AND kind = ? LIMIT 1"""
        merged = self._whole and self._connection.execute(query, (self.worker.key, kind)).fetchone()
        return int(merged[0]) if merged else self.worker.key

    def read_facts(self, section: Section) -> dict[str, Any]:
        """What the latest attempt that said anything said. Empty if none did."""
        row = self._query(
            """SELECT json FROM _facts WHERE worker = :worker AND section = :section
               AND attempt <= coalesce(:attempt, attempt) ORDER BY attempt DESC LIMIT 1""",
            section=section,
        ).fetchone()
        return json.loads(row[0]) if row else {}

    def read_facts_stamp(self) -> object:
        """Cheap, and different once the graph or the model's totals have been stated anew."""
        query = (
            "SELECT rowid, length(json) FROM _facts WHERE worker = :worker AND section IN ('graph', 'model')"
        )
        return self._query(query).fetchall()

    def read_diagnosis(self) -> diagnoses.CachedDiagnosis | None:
        return diagnoses.read_diagnosis(self._connection, self.worker.key)

    def read_progress_mark(self) -> int:
        return diagnoses.read_progress_mark(self._connection, self.worker.key)

    def read_attempt_start(self) -> int:
        """Of the latest attempt, in epoch milliseconds."""
        query = "SELECT started FROM _attempts WHERE worker = :worker ORDER BY number DESC LIMIT 1"
        return int(1000 * self._query(query).fetchone()[0])

    def read_graph(self) -> Graph:
        return msgspec.convert(self.read_facts("graph"), Graph)

    def list_restarts(self) -> list[int]:
        return list_restarts(self._connection, self.worker.key)

    def list_series(self, family: str, *, of_any_attempt: bool = False) -> list[str]:
        """By default, the names that have a point in the current view."""
        rows = self._query(
            """SELECT name FROM _series s WHERE worker = :worker AND family = :family
               AND (:all OR EXISTS (SELECT 1 FROM _points WHERE series = s.id))""",
            family=family,
            all=of_any_attempt,
        )
        return [name for (name,) in rows]

    def read_points(self, family: str, name: str, *, first: int = 0, at_once: int) -> Iterator[Floats]:
        """Rows of step, time and value, in step order from `first` on."""
        select = (
            "SELECT step, (:epoch + micros) / 1e6, value FROM {} WHERE series = :series AND step >= :first"
        )
        sql = select.format("_points")
        if self._attempt is not None:
            sql += f" AND attempt = :attempt UNION ALL {select.format('_superseded_points')}"
            sql += " AND attempt = :attempt"
        (epoch,) = self._query("SELECT epoch FROM _workers WHERE id = :worker").fetchone()
        rows = self._query(
            f"{sql} ORDER BY step", series=self._series(family, name), epoch=epoch, first=first
        )
        while len(found := np.fromiter(islice(rows, at_once), np.dtype((np.float64, 3)))):
            yield found.astype(np.float64, copy=False)

    def read_last_point(self, family: str, name: str) -> tuple[int, float] | None:
        row = self._query(
            "SELECT step, value FROM _points WHERE series = :series ORDER BY step DESC LIMIT 1",
            series=self._series(family, name),
        ).fetchone()
        return (row[0], np.nan if row[1] is None else row[1]) if row else None

    def read_stretch(self, family: str, name: str, within: StepRange) -> tuple[Integers, Floats]:
        """Every step and value in a range. They come as one row, for the reason given in `bulk`."""
        texts = self._query(
            """SELECT group_concat(step), group_concat(coalesce(value, 'nan')) FROM (
                   SELECT * FROM _points WHERE series = :series AND step BETWEEN :first AND :last
                   ORDER BY step)""",
            series=self._series(family, name),
            first=within[0],
            last=within[1],
        ).fetchone()
        parts: list[list[str]] = [text.split(",") if text else [] for text in texts]
        return np.array(parts[0], np.int64), np.array(parts[1], np.float64)

    def find_stretch_end(self, scalar: str, after: int, points: int, reports: int) -> int:
        """The step up to which there are at most so many values of a scalar, and so many reports."""
        ends = self._query(
            f"""SELECT (SELECT step FROM _points WHERE series = :series AND step > :after
                        ORDER BY step LIMIT 1 OFFSET {points - 1}),
                       (SELECT step FROM _reports WHERE worker = :worker AND step > :after
                        ORDER BY step LIMIT 1 OFFSET {reports - 1})""",
            series=self._series("scalar", scalar),
            after=after,
        ).fetchone()
        return min((int(end) for end in ends if end is not None), default=ALL_STEPS[1])

    def read_curve(self, family: str, name: str, *, buckets: int, within: StepRange = ALL_STEPS) -> Curve:
        return curves.read_curve(
            self._connection, self.worker.key, family, name, buckets_wanted=buckets, within=within
        )

    def read_values_at(self, family: str, name: str, steps: Integers) -> Floats:
        return curves.read_values_at(self._connection, self._series(family, name), steps)

    def read_step_times(self, scalar: str, within: StepRange) -> tuple[Integers, Floats]:
        """When some steps of a range were logged: those of this scalar, else of any, else of reports."""
        names = self.list_series("scalar")
        name = scalar if scalar in names or not names else names[0]
        rows = self._query(
            """SELECT step, (epoch + micros) / 1e6 FROM _points JOIN _workers w ON w.id = :worker
               WHERE series = :series AND step IN (SELECT value FROM json_each(:steps)) ORDER BY step""",
            series=self._series("scalar", name),
            steps=str(self.read_curve("scalar", name, buckets=128, within=within).steps.tolist()),
        ).fetchall()
        rows = rows or self.read_reports(["step", "time"])
        found = np.array([*rows[:-1][:: len(rows) // 512 + 1], *rows[-1:]]).reshape(-1, 2)
        return found[:, 0].astype(np.int64), found[:, 1]

    def count_points(self, family: str) -> int:
        among = "series IN (SELECT id FROM _series WHERE worker = :worker AND family = :family)"
        return int(self._query(f"SELECT count(*) FROM _points WHERE {among}", family=family).fetchone()[0])

    def _series(self, family: str, name: str) -> int:
        query = "SELECT id FROM _series WHERE worker = :worker AND family = :family AND name = :name"
        row = self._query(query, family=family, name=name).fetchone()
        return row[0] if row else -1

    def read_reports(
        self, columns: Sequence[str] = REPORT_COLUMNS, *, first: int = 0, most: int = -1
    ) -> list[tuple[Any, ...]]:
        assert set(columns) <= set(REPORT_COLUMNS)
        select = f"SELECT {', '.join(columns)} FROM _reports WHERE worker = :worker AND {self._in_view}"
        return list(
            self._query(f"{select} AND step >= :first ORDER BY step LIMIT :most", first=first, most=most)
        )

    def list_skipped_steps(self, within: StepRange) -> list[int]:
        rows = self._query(
            f"""SELECT step FROM _reports WHERE worker = :worker AND {self._in_view} AND skipped
                AND step BETWEEN :first AND :last ORDER BY step""",
            first=within[0],
            last=within[1],
        )
        return [step for (step,) in rows]

    def read_metadata(self, step: int) -> str | None:
        query = (
            f"SELECT max(metadata) FROM _reports WHERE worker = :worker AND {self._in_view} AND step = :step"
        )
        found: str | None = self._query(query, step=step).fetchone()[0]
        return found

    def find_step_at(self, time: float) -> int:
        """Of the last report by then, or 0."""
        query = f"SELECT max(step) FROM _reports WHERE worker = :worker AND {self._in_view} AND time <= :time"
        return int(self._query(query, time=time).fetchone()[0] or 0)

    def read_latest(self, column: str) -> Any:
        """The value in the last report that has one, or None."""
        assert column in REPORT_COLUMNS
        row = self._query(
            f"""SELECT {column} FROM _reports WHERE worker = :worker AND {self._in_view}
                AND {column} IS NOT NULL ORDER BY step DESC LIMIT 1"""
        ).fetchone()
        return row[0] if row else None

    def list_steps(self, kinds: Sequence[TableKind] = KINDS, *, within: StepRange = ALL_STEPS) -> Integers:
        """The steps that have a table of any of these kinds."""
        rows = self._query(
            f"""SELECT step FROM _tables WHERE worker = :worker AND {self._in_view}
                AND kind IN (SELECT value FROM json_each(:kinds)) AND step BETWEEN :first AND :last""",
            kinds=json.dumps(kinds),
            first=within[0],
            last=within[1],
        )
        return np.unique(np.array([step for (step,) in rows], np.int64))

    def list_spread_steps(self, kind: TableKind, most: int, within: StepRange) -> list[int]:
        """The steps that have this kind. Of too many, those next to an even grid, with first and last."""
        among = f"FROM _tables WHERE worker = :worker AND kind = :kind AND {self._in_view} AND step BETWEEN"
        bound = {"kind": kind, "first": within[0], "last": within[1]}
        few = self._query(f"SELECT step {among} :first AND :last ORDER BY step LIMIT {most + 1}", **bound)
        if len(steps := [step for (step,) in few]) <= most:
            return steps
        (last,) = self._query(f"SELECT max(step) {among} :first AND :last", **bound).fetchone()
        grid = [steps[0] + (last - steps[0]) * index // (most - 1) for index in range(most)]
        found = self._query(
            f"SELECT DISTINCT (SELECT min(step) {among} value AND :last) FROM json_each(:grid)",
            grid=str(grid),
            **bound,
        )
        return [step for (step,) in found]

    def find_nearest_step(self, kind: TableKind, step: int) -> int | None:
        among = f"FROM _tables WHERE worker = :worker AND kind = :kind AND {self._in_view} AND step"
        query = f"SELECT (SELECT max(step) {among} <= :step), (SELECT min(step) {among} >= :step)"
        sides: list[int] = [
            each for each in self._query(query, kind=kind, step=step).fetchone() if each is not None
        ]
        return min(sides, key=lambda each: abs(each - step), default=None)

    def read_tables(
        self, kind: TableKind, within: StepRange = ALL_STEPS
    ) -> Iterator[tuple[int, Layout, Floats]]:
        """Per report in step order, cells of (columns, tensors)."""
        for step, layout_id, packed in self._query(
            f"""SELECT step, layout, cells FROM _tables WHERE worker = :worker AND kind = :kind
                AND {self._in_view} AND step BETWEEN :first AND :last ORDER BY step""",
            kind=kind,
            first=within[0],
            last=within[1],
        ):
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
        return histories.read_history(
            self._connection,
            self._holder(kind),
            kind,
            columns,
            buckets_wanted=buckets,
            within=within,
            keep=keep,
            cache=self._cache,
        )

    def read_history_at(
        self, kind: TableKind, columns: Sequence[str], steps: Integers, keep: TensorFilter | None = None
    ) -> History:
        return histories.read_history_at(self._connection, self._holder(kind), kind, columns, steps, keep)

    def read_histograms(self, kind: TableKind, step: int) -> dict[str, Bins]:
        found = self._query(
            f"""SELECT layout, packed FROM _tables JOIN _histograms ON table_id = id
                WHERE worker = :worker AND kind = :kind AND step = :step AND {self._in_view}""",
            kind=kind,
            step=step,
        ).fetchone()
        names = self._layouts.read(found[0]).names if found else ()
        pairs = zip(names, unpack_histograms(found[1], len(names)) if found else (), strict=True)
        return {name: bins for name, bins in pairs if bins}

    def read_histogram(self, kind: TableKind, name: str, step: int | None = None) -> tuple[int, Bins] | None:
        """The histogram of that step, or the latest that the tensor has, with its step."""
        first, last = ALL_STEPS if step is None else (step, step)
        for found, table, layout_id in self._query(
            f"""SELECT step, id, layout FROM _tables WHERE worker = :worker AND kind = :kind
                AND {self._in_view} AND step BETWEEN :first AND :last ORDER BY step DESC""",
            kind=kind,
            first=first,
            last=last,
        ):
            names = self._layouts.read(layout_id).names
            if name not in names:
                continue
            row = self._query("SELECT packed FROM _histograms WHERE table_id = :id", id=table).fetchone()
            if row and (bins := unpack_histogram(row[0], len(names), names.index(name))):
                return found, bins
        return None
