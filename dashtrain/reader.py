"""Reading a store from Python."""

import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from dashtrain.diagnosis.verdicts import Verdicts
from dashtrain.diagnosis.wording import FINDING_COLUMNS, as_rows
from dashtrain.errors import ArgumentError, NotFound
from dashtrain.names import natural_key, storable
from dashtrain.records import KINDS, MAX_STEP, Floats, Graph, Integers, Kind, TableKind
from dashtrain.rules import parse_choices
from dashtrain.settings import StorePath, store_path
from dashtrain.store.catalog import Catalog, SessionData
from dashtrain.store.connection import reading
from dashtrain.store.sessions import SessionRow, find_session, list_sessions
from dashtrain.store.timings import read_spans
from dashtrain.store.worker_data import REPORT_COLUMNS, WorkerData

Table: TypeAlias = dict[str, NDArray[Any]]
Worker: TypeAlias = str | int | None

_STATISTICS = (
    *("count", "mean", "stdev", "mean_magnitude", "min", "max", "zeros", "nonfinite"),
    *("batch_stdev", "dead", "saturated", "sampled", "sharded", "ratio"),
)
# The columns that are not floats. A whole-number column with an absent value stays float, to hold its NaN.
_OBJECTS = {"id", "name", "project", "status", "worker", "host", "kind", "layer", "metadata", "metadata_type"}
_OBJECTS |= {"rule", "severity", "layers", "evidence", "message", "advice", "cause"}
_FLAGS = {"skipped", "sampled", "sharded"}
_WHOLE = {"step", "last_step", "workers", "index", "process", "attempt", "dropped", "examples"}
_WHOLE |= {"count", "zeros", "nonfinite"}


class Histogram(NamedTuple):
    edges: Floats
    counts: Integers
    step: int


class Info(msgspec.Struct, frozen=True):
    """What was recorded once. A part that was switched off is empty."""

    config: dict[str, Any]
    model: dict[str, Any]
    hardware: dict[str, Any]
    software: dict[str, Any]


def read(store: StorePath | None = None) -> "Reader":
    """Open a store for reading: the argument, else `DASHTRAIN_STORE`, else `./dashtrain.db`."""
    return Reader(store)


class Reader:
    """Every stored value of a store, which jobs may be writing meanwhile.

    `session` is an id or a unique name. `worker` is a name or an index, and the first by default. With
    `attempt`, a table holds all that this attempt wrote, also what a later one has replaced. Sharded tensors
    come merged, unless `worker` or `attempt` asks for one shard.
    """

    def __init__(self, store: StorePath | None = None) -> None:
        self._path = store_path(store)
        self._catalog = Catalog([self._path])
        with reading(self._path):
            pass  # A wrong path fails here, not at the first question.

    def sessions(self) -> Table:
        """Oldest first."""
        with reading(self._path) as connection:
            return _from_rows(SessionRow._fields, list_sessions(connection))

    def workers(self, session: str) -> Table:
        with self._session(session) as data:
            rows = [
                (row.name, index, row.host, row.process, row.status, row.attempt, row.dropped)
                for index, row in data.workers.items()
            ]
        return _from_rows(("worker", "index", "host", "process", "status", "attempt", "dropped"), rows)

    def info(self, session: str, *, worker: Worker = None, attempt: int | None = None) -> Info:
        with self._worker(session, worker, attempt) as data:
            facts = data.read_facts
            return Info(facts("config"), facts("model"), facts("hardware"), facts("software"))

    def scalars(
        self, session: str, name: str | None = None, *, worker: Worker = None, attempt: int | None = None
    ) -> Table:
        """By name in natural order, then by step. Empty for a name that was never logged."""
        with self._worker(session, worker, attempt) as data:
            return _points(data, "scalar", None if name is None else storable(str(name)))

    def system(self, session: str, *, worker: Worker = None, attempt: int | None = None) -> Table:
        """By time, then by name."""
        with self._worker(session, worker, attempt) as data:
            table = _points(data, "system", None)
        return _sorted({column: table[column] for column in ("time", "name", "value")}, "time")

    def reports(self, session: str, *, worker: Worker = None, attempt: int | None = None) -> Table:
        with self._worker(session, worker, attempt) as data:
            rows = data.read_reports()
        return _from_rows(
            REPORT_COLUMNS,
            [(*row, None if text is None else json.loads(text), kind) for *row, text, kind in rows],
        )

    def tensors(
        self, session: str, kind: str | None = None, *, worker: Worker = None, attempt: int | None = None
    ) -> Table:
        """By step, then by kind, then in the model's order."""
        kinds = KINDS if kind is None else [_checked_kind(kind)]
        with self._worker(session, worker, attempt) as data:
            return _sorted(_tables(data, kinds, _STATISTICS), "step")

    def learning_rates(self, session: str, *, worker: Worker = None, attempt: int | None = None) -> Table:
        with self._worker(session, worker, attempt) as data:
            table = _tables(data, ["learning_rates"], ["value"])
        return {column: table[column] for column in ("step", "name", "value")}

    def histogram(
        self,
        session: str,
        kind: str,
        name: str,
        step: int | None = None,
        *,
        worker: Worker = None,
        attempt: int | None = None,
    ) -> Histogram:
        """Of that step, or the latest. Raises a `DashtrainError` if there is none."""
        if step is not None and not (hasattr(step, "__index__") and 0 <= step <= MAX_STEP):
            raise ArgumentError(f"step must be a whole number from 0, not {step!r}.")
        with self._worker(session, worker, attempt) as data:
            found = data.read_histogram(_checked_kind(kind), name, step and operator.index(step))
        if found is None:
            when = "" if step is None else f" at step {step}"
            raise NotFound(
                f"There is no histogram of the {kind} of {name!r}{when}. "
                "tensors() lists the names and steps; a tensor without finite values has no histogram."
            )
        return Histogram(found[1].edges, found[1].counts, found[0])

    def graph(self, session: str, *, worker: Worker = None, attempt: int | None = None) -> Graph:
        with self._worker(session, worker, attempt) as data:
            return data.read_graph()

    def spans(self, session: str) -> Table:
        """By worker, then by start. Of a long job, those of the newest and of the slowest steps."""
        parts = []
        with self._session(session) as data:
            for row in data.workers.values():
                names, spans = read_spans(data.connection, row.key)
                parts.append(
                    {column: spans[column].astype(np.float64) for column in ("step", "start", "duration")}
                    | {"worker": _objects([row.name]).repeat(len(spans))}
                    | {"name": _objects(map(names.get, spans["name"].tolist()))}
                    | {"examples": np.where(spans["examples"] < 0, np.nan, spans["examples"])}
                )
        return _from_parts(("worker", "name", "step", "start", "duration", "examples"), parts)

    def findings(self, session: str, *, rules: Mapping[str, Any] | str | None = None) -> Table:
        """Of all workers. Per worker the gravest cause comes first, followed by its consequences.

        `rules` mutes rules or changes their thresholds, on top of what the job itself chose.
        """
        verdicts = Verdicts(parse_choices(rules))
        with self._session(session) as data:
            rows = as_rows(verdicts.of_session(data))
        return _from_rows(FINDING_COLUMNS, [[row[column] for column in FINDING_COLUMNS] for row in rows])

    @contextmanager
    def _session(self, session: str) -> Iterator[SessionData]:
        if not isinstance(session, str):
            raise ArgumentError(f"session must be an id or a name, such as session.id, not {session!r}.")
        with reading(self._path) as connection:
            if not find_session(connection, storable(session)):
                named = [row.id for row in list_sessions(connection) if row.name == session]
                if len(named) > 1:
                    raise NotFound(f"{len(named)} sessions are named {session!r}. Use an id: {named[-10:]}.")
                if not named:
                    raise NotFound(f"There is no session {session!r} in {self._path}. See sessions().")
                session = named[0]
        with self._catalog.open(session) as data:
            yield data

    @contextmanager
    def _worker(self, session: str, worker: Worker, attempt: int | None) -> Iterator[WorkerData]:
        with self._session(session) as data:
            yield data.worker(worker, attempt, whole=worker is None)


def _checked_kind(kind: str) -> Kind:
    if kind not in KINDS:
        raise ArgumentError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    return kind


def _typed(name: str, values: NDArray[Any]) -> NDArray[Any]:
    if name in _FLAGS:
        return np.asarray(values == 1)
    if name in _WHOLE and not np.isnan(values).any():
        return values.astype(np.int64)
    return values


def _objects(values: Iterable[object]) -> NDArray[Any]:
    return np.fromiter(values, object)


def _from_rows(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    return {
        name: _objects(row[index] for row in rows)
        if name in _OBJECTS
        else _typed(name, np.array([row[index] for row in rows], np.float64))
        for index, name in enumerate(columns)
    }


def _from_parts(columns: Sequence[str], parts: Sequence[Mapping[str, NDArray[Any]]]) -> Table:
    if not parts:
        return _from_rows(columns, [])
    return {name: _typed(name, np.concatenate([part[name] for part in parts])) for name in columns}


def _sorted(table: Table, by: str) -> Table:
    order = np.argsort(table[by], kind="stable")
    return {name: values[order] for name, values in table.items()}


def _points(data: WorkerData, family: str, name: str | None) -> Table:
    series = sorted(data.read_points(family, name), key=lambda each: natural_key(each[0]))
    parts = [
        {
            "name": _objects([found]).repeat(len(rows)),
            "step": rows[:, 0],
            "time": rows[:, 1],
            "value": rows[:, 2],
        }
        for found, rows in series
    ]
    return _from_parts(("name", "step", "time", "value"), parts)


def _tables(data: WorkerData, kinds: Sequence[TableKind], statistics: Sequence[str]) -> Table:
    parts = []
    for kind in kinds:
        for step, layout, cells in data.read_tables(kind):
            size = len(layout.names)
            parts.append(
                dict.fromkeys(statistics, np.full(size, np.nan))
                | dict(zip(layout.columns, cells, strict=True))
                | {"step": np.full(size, step), "kind": _objects([kind]).repeat(size)}
                | {"name": _objects(layout.names), "layer": _objects(layout.layers)}
            )
    return _from_parts(("step", "kind", "name", "layer", *statistics), parts)
