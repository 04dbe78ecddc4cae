"""Answers `Reader`'s questions from store files.

A table is read in parts. Each part comes with the position of the next, which stays valid while jobs write.
"""

import heapq
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from dashtrain.core import signals
from dashtrain.core.names import escape_for_sqlite, natural_key
from dashtrain.core.numerals import parse_integer
from dashtrain.core.records import KINDS, MAX_STEP, TableKind
from dashtrain.core.step_series import STEP_SERIES, decode_values
from dashtrain.diagnosis.cache import FindingsCache
from dashtrain.diagnosis.choices import Choices
from dashtrain.diagnosis.coverage import read_session_coverage
from dashtrain.diagnosis.wording import as_rows
from dashtrain.errors import ArgumentError, NotFound
from dashtrain.query.axes import STEPS, find_axis, name_steps
from dashtrain.query.configs import flatten_config
from dashtrain.query.provenance import flatten_provenance, read_provenance
from dashtrain.query.sweeps.table import SessionTable
from dashtrain.query.tables import columns as tables
from dashtrain.query.tables.columns import COLUMNS, Table, objects
from dashtrain.store.catalog import Catalog, SessionData
from dashtrain.store.media.read import StoredMedium, read_blob
from dashtrain.store.sessions.index import SessionIndex
from dashtrain.store.spans.read import read_spans
from dashtrain.store.worker_data import WorkerData

RECORDS = ("info", "graph", "histogram", "size", "coverage", "diff")  # These are objects, and not tables.
# Each worker has its own table of these.
WORKER_TABLES = (
    *("scalars", "step_signals", "system", "reports"),
    *("tensors", "histograms", "learning_rates", "config", "axes", "provenance", "console", "media"),
)
_FAMILY_BY_TABLE = {"scalars": "scalar", "step_signals": "rate", "system": "system"}
_PART_ROWS = 50_000
_MAX_IDS_IN_MESSAGE = 10


class Position(NamedTuple):
    """Says where a part of a table begins."""

    series: str  # The name of a scalar, a system series or a medium. It is empty for the other tables.
    offset: int  # A step. For a table that is not ordered by step, it is the index of a row or a worker.


START = Position("", 0)
Parts: TypeAlias = Generator[tuple[Table, Position], None, None]


class Question(msgspec.Struct, frozen=True):
    """The arguments of a request for a table or a record."""

    session: str | None = None
    worker: str | int | None = None
    attempt: int | None = None
    name: str | None = None
    kind: str | None = None
    step: int | None = None
    rules: Choices = {}
    whole: bool | None = None  # Whether shards are merged. They always are if no worker is named.
    digest: str | None = None
    other: str | None = None  # The second session of a comparison.


class Stores:
    """Reads tables and records from the stores of a catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def check(self) -> None:
        """Raise a `DashtrainError` if a store of a strict catalog cannot be read."""
        self._catalog.has("")

    def table(self, table: str, question: Question) -> Table:
        """Return a whole table."""
        return tables.joined(table, self.pages(table, question))

    def pages(self, table: str, question: Question) -> Iterator[Table]:
        """Yield a table in parts."""
        return (part for part, _ in self.parts(table, question))

    def parts(self, table: str, question: Question, start: Position = START, rows: int = _PART_ROWS) -> Parts:
        """Yield the parts of a table from `start` on, each with the position of the next.

        A part has at most `rows` rows, except that a report's tensors, a worker's spans and the media of one
        name and step are never split.
        """
        if table == "sessions":
            yield from _read_sessions(self._catalog.read_index(exact=True), start, rows)
            return
        with self._open_session(question.session) as session:
            if table in ("workers", "findings", "config", "axes", "provenance"):
                yield from _split_rows(table, _list_rows(table, session, question), start, rows)
            elif table == "spans":
                yield from _read_spans(session, start)
            else:
                yield from _read_worker_table(table, _find_worker(session, question), question, start, rows)

    def record(self, record: str, question: Question) -> Any:
        """Return one of `RECORDS`, as JSON would hold it."""
        with self._open_session(question.session) as session:
            if record == "diff":
                return self._compare(session, question)
            if record == "coverage":
                findings = FindingsCache(question.rules).of_session(session)
                return msgspec.to_builtins(read_session_coverage(session, findings, question.rules))
            data = _find_worker(session, question)
            if record == "info":
                return {part: data.read_facts(part) for part in ("config", "model", "hardware", "software")}
            if record == "size":
                return {"scalars": data.count_points("scalar"), "system": data.count_points("system")}
            if record == "graph":
                return msgspec.to_builtins(data.read_graph())
            return _read_histogram(data, question)

    def read_media_bytes(self, question: Question) -> bytes:
        """Return the bytes of a medium, from the store that has the session."""
        with self._open_session(question.session) as session:
            data = read_blob(session.connection, question.digest or "")
        if data is None:
            raise NotFound(f"There is no medium with the digest {question.digest!r:.80}. media() lists them.")
        return data

    def find(self, session: str | None) -> str:
        """Return the id of the session that has this id, or this unique name."""
        if session is None:
            raise ArgumentError("Say which session, by its id or its name: ?session=.")
        if self._catalog.has(session):
            return session
        index = self._catalog.read_index(exact=True)
        positions = index.list_oldest_first()
        return find_among(session, index.ids[positions].tolist(), index.read_names(positions))

    def _compare(self, session: SessionData, question: Question) -> Any:
        # The verdict of `dashtrain run` loads this module in every job, and does not need the comparison.
        from dashtrain.query.diff.judging import compare_sessions

        if question.other is None:
            raise ArgumentError("Say with which session to compare, by its id or its name: &other=.")
        with self._open_session(question.other) as other:
            for each in (session, other):
                if question.name is not None and question.name not in each.worker().list_series("scalar"):
                    raise ArgumentError(f"Session {each.row.id!r} has no scalar {question.name!r}.")
            findings = [FindingsCache(question.rules).of_session(each) for each in (session, other)]
            return msgspec.to_builtins(compare_sessions([session, other], findings, question.name))

    @contextmanager
    def _open_session(self, session: str | None) -> Iterator[SessionData]:
        with self._catalog.open(self.find(session)) as data:
            yield data


def find_among(session: str, ids: Iterable[str], names: Iterable[str]) -> str:
    """Return the id of the session that has this id, or this unique name. Raise `NotFound` otherwise."""
    names_by_id = dict(zip(ids, names, strict=True))
    if session in names_by_id:
        return session
    matches = [id for id, name in names_by_id.items() if name == session]
    if len(matches) > 1:
        latest = matches[-_MAX_IDS_IN_MESSAGE:]
        raise NotFound(f"{len(matches)} sessions are named {session!r}. Use an id: {latest}.")
    if not matches:
        raise NotFound(f"There is no session {session!r}. See sessions(), or `dashtrain list`.")
    return matches[0]


def _find_worker(session: SessionData, question: Question) -> WorkerData:
    return session.worker(question.worker, question.attempt, whole=question.whole or question.worker is None)


def _read_worker_table(table: str, data: WorkerData, question: Question, start: Position, rows: int) -> Parts:
    if table in _FAMILY_BY_TABLE:
        return _read_points(table, data, question.name, start, rows)
    if table == "console":
        return _read_console(data, start, rows)
    if table == "media":
        return _read_media(data, question, start, rows)
    if table == "reports":
        return _read_reports(data, start, rows)
    if table == "learning_rates":
        return _read_tensors(table, data, ["learning_rates"], start)
    kinds = _list_kinds(data) if question.kind is None else [_checked_kind(data, question.kind)]
    if table == "histograms":
        return _read_histograms(data, kinds, start)
    return _read_tensors(table, data, kinds, start)


def _list_kinds(data: WorkerData) -> list[TableKind]:
    """Return the four usual kinds, and then any other that is stored. Learning rates have their own table."""
    return [kind for kind in dict.fromkeys([*KINDS, *data.list_kinds()]) if kind != "learning_rates"]


def _checked_kind(data: WorkerData, kind: str | None) -> TableKind:
    """Return the kind, if it is stored or if this version could have stored it."""
    kinds = _list_kinds(data)
    for signal in signals.SIGNALS.values():
        if signal.source == "probe" and signal.kind not in kinds:
            kinds.append(signal.kind)
    if kind is None or kind not in kinds:
        raise ArgumentError(f"kind must be one of {', '.join(kinds)}, not {kind!r}.")
    return kind


def _read_sessions(index: SessionIndex, start: Position, rows: int) -> Parts:
    ordered = index.list_oldest_first()
    for first in range(start.offset, len(ordered), rows):
        positions = ordered[first : first + rows]
        with index.keeping_stores_open():
            pairs = zip(index.read_rows(positions), SessionTable(index).read_labels(positions), strict=True)
        # A row without workers stands for a session that has been deleted just now.
        listed = [(*row, labels.note, list(labels.tags)) for row, labels in pairs if row.workers]
        yield tables.from_rows("sessions", listed), Position("", first + rows)


def _split_rows(table: str, all_rows: Sequence[Sequence[Any]], start: Position, rows: int) -> Parts:
    for first in range(start.offset, len(all_rows), rows):
        yield tables.from_rows(table, all_rows[first : first + rows]), Position("", first + rows)


def _list_rows(table: str, session: SessionData, question: Question) -> list[Sequence[Any]]:
    if table == "config":
        return list(flatten_config(_find_worker(session, question).read_facts("config")).items())
    if table == "provenance":
        return list(flatten_provenance(read_provenance(session, _find_worker(session, question))).items())
    if table == "axes":
        return _list_axes(_find_worker(session, question))
    if table == "findings":
        return [list(row.values()) for row in as_rows(FindingsCache(question.rules).of_session(session))]
    return [
        (row.name, index, row.host, row.process, row.status, row.attempt, row.dropped)
        for index, row in session.workers.items()
    ]


def _list_axes(data: WorkerData) -> list[Sequence[Any]]:
    step_name = name_steps(data)
    rows: list[Sequence[Any]] = []
    for name in sorted(data.list_series("scalar"), key=natural_key):
        axis = find_axis(data, name)
        rows.append((name, step_name if axis == STEPS else axis.name, axis.source))
    return rows


def _read_spans(session: SessionData, start: Position) -> Parts:
    """Yield one part for each worker."""
    for index, row in session.workers.items():
        if index >= start.offset:
            names, spans = read_spans(session.connection, row.key)
            part: Table = {
                column: spans[column].astype(np.float64) for column in ("step", "start", "duration")
            }
            part["worker"] = objects([row.name]).repeat(len(spans))
            part["name"] = objects(map(names.get, spans["name"].tolist()))
            part["examples"] = np.where(spans["examples"] < 0, np.nan, spans["examples"])
            yield part, Position("", index + 1)


def _read_points(table: str, data: WorkerData, name: str | None, start: Position, rows: int) -> Parts:
    family = _FAMILY_BY_TABLE[table]
    names = data.list_series(family, of_any_attempt=True) if name is None else [escape_for_sqlite(name)]
    if table == "step_signals":  # The other series of this family belong to the reports.
        names = [series for series in names if series in STEP_SERIES]
    for series in sorted(names, key=natural_key):
        if natural_key(series) < natural_key(start.series):
            continue
        first_step = start.offset if series == start.series else 0
        for points in data.read_points(family, series, first=first_step, chunk_rows=rows):
            steps, times, values = points.T
            # A server of an earlier release has stored the norms in the form in which it got them.
            if table == "step_signals":
                values = np.fromiter(decode_values(family, series, values.tolist()), np.float64)
            part = {
                "step": steps,
                "time": times,
                "value": values,
                "name": objects([series]).repeat(len(steps)),
            }
            yield part, Position(series, int(steps[-1]) + 1)


def _read_console(data: WorkerData, start: Position, rows: int) -> Parts:
    """A position has the number of an attempt in the place of a series."""
    attempt = parse_integer(start.series or "0", "cursor", 0, MAX_STEP)
    lines = (line for line in data.read_console(first_attempt=attempt) if line[:2] >= (attempt, start.offset))
    while part := list(islice(lines, rows)):
        yield tables.from_rows("console", part), Position(str(part[-1].attempt), part[-1].line + 1)


def _read_media(data: WorkerData, question: Question, start: Position, rows: int) -> Parts:
    """A part has the media of one name."""
    if question.name is None:
        names = [series.name for series in data.list_media()]
    else:
        names = [escape_for_sqlite(question.name)]
    first, last = (0, MAX_STEP) if question.step is None else (question.step, question.step)
    for name in names:
        if natural_key(name) < natural_key(start.series):
            continue
        media = data.iter_media(
            name, first=max(first, start.offset if name == start.series else 0), last=last
        )
        part: list[StoredMedium] = []
        for medium in media:
            if len(part) >= rows and medium.position == 0:
                yield tables.from_rows("media", list(map(_as_row, part))), Position(name, medium.step)
                part = []
            part.append(medium)
        if part:
            yield tables.from_rows("media", list(map(_as_row, part))), Position(name, part[-1].step + 1)


def _as_row(medium: StoredMedium) -> tuple[Any, ...]:
    details = msgspec.json.decode(msgspec.json.encode(medium.details))
    return (
        *(medium.name, medium.step, medium.position, medium.time, medium.kind, medium.media_type),
        *(medium.digest, medium.size_bytes, details.pop("caption", ""), details),
    )


def _read_reports(data: WorkerData, start: Position, rows: int) -> Parts:
    next_step = start.offset
    while reports := data.read_reports(first=next_step, limit=rows):
        decoded = [
            (*row, None if metadata is None else json.loads(metadata), metadata_type)
            for *row, metadata, metadata_type in reports
        ]
        part = tables.from_rows("reports", decoded)
        next_step = int(part["step"][-1]) + 1
        yield part, Position("", next_step)


def _read_histogram(data: WorkerData, question: Question) -> dict[str, Any]:
    name = "" if question.name is None else question.name
    histogram = data.read_histogram(_checked_kind(data, question.kind), name, question.step)
    if histogram is None:
        when = "" if question.step is None else f" at step {question.step}"
        raise NotFound(
            f"There is no histogram of the {question.kind} of {question.name!r}{when}. "
            "tensors() lists the names and steps; a tensor without finite values has no histogram."
        )
    step, bins = histogram
    return {"edges": bins.edges.tolist(), "counts": bins.counts.tolist(), "step": step}


def _read_histograms(data: WorkerData, kinds: Sequence[TableKind], start: Position) -> Parts:
    """Yield one part for each step."""
    for step in data.list_steps(kinds, within=(start.offset, MAX_STEP)).tolist():
        rows = []
        for kind in kinds:
            for name, bins in data.read_histograms(kind, step).items():
                rows.append((step, kind, name, bins.low, bins.high, bins.counts.tolist()))
        yield tables.from_rows("histograms", rows), Position("", step + 1)


def _read_tensors(table: str, data: WorkerData, kinds: Sequence[TableKind], start: Position) -> Parts:
    """Yield one part for each step. Within a step, the kinds come in the order given."""
    streams = [_read_kind(table, data, kind, start.offset) for kind in kinds]
    step_of = itemgetter(0)
    for step, group in groupby(heapq.merge(*streams, key=step_of), step_of):
        yield tables.concatenate(table, [part for _, part in group]), Position("", step + 1)


def _read_kind(table: str, data: WorkerData, kind: TableKind, first_step: int) -> Iterator[tuple[int, Table]]:
    """Yield the step and the rows of each stored table of one kind."""
    for step, layout, cells in data.read_tables(kind, (first_step, MAX_STEP)):
        size = len(layout.names)
        keys = {
            "step": np.full(size, step),
            "kind": objects([kind]).repeat(size),
            "name": objects(layout.names),
            "layer": objects(layout.layers),
        }
        absent = np.full(size, np.nan)
        part = {column: keys.get(column, absent) for column in COLUMNS[table]}
        for column, values in zip(layout.columns, cells, strict=True):
            if column in signals.KEY_COLUMNS:  # No signal has such a name, but any client can send one.
                part[f"stored_{column}"] = values
            elif signals.display_of(column) != "internal":
                part[column] = values
        yield step, part
