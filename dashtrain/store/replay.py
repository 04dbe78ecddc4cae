"""A stored session as batches again, for another store.

An attempt's are parts of its last sequence number, so a copy is sent again only if the attempt has gone on.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from dashtrain.records import (
    Batch,
    Facts,
    Origin,
    Points,
    Record,
    Report,
    Spans,
    SpanSummary,
    TensorTable,
    TimingBlock,
)
from dashtrain.store import timings
from dashtrain.store.catalog import SessionData
from dashtrain.store.connection import Connection
from dashtrain.store.layouts import Layouts
from dashtrain.store.sessions import WorkerRow
from dashtrain.store.timing_blocks import BIN
from dashtrain.store.worker_data import WorkerData

_POINTS_AT_ONCE = 20_000
_BYTES_AT_ONCE = 500_000  # Under the 1 MB that nginx takes by default.


def replay(session: SessionData) -> Iterator[Batch]:
    """Attempts in the order in which they began, so that each takes over as it did."""
    connection, about = session.connection, session.row
    attempts = [
        (number, row, rest)
        for row in session.workers.values()
        for number, *rest in connection.execute(
            """SELECT number, writer, host, process, started, start_step, status, dropped, sequence
               FROM _attempts WHERE worker = ?""",
            (row.key,),
        )
    ]
    for number, row, (writer, *begun, status, dropped, reached) in sorted(attempts, key=lambda each: each[0]):
        origin = Origin(writer, about.id, about.name, about.project, row.name, row.rank, *begun)
        batch = partial(Batch, origin, reached, updated=about.updated, is_late=True)
        records, size = list[Record](), 0
        for record, weight in _records(connection, row, number):
            if records and size + weight > _BYTES_AT_ONCE:
                yield batch(records, is_part=True)
                records, size = [], 0
            records.append(record)
            size += weight
        is_latest = number == row.attempt
        if timing := list(_timing(connection, row.key)) if is_latest else []:
            yield batch(records, is_part=True)
            records = timing
        yield batch(records, status, row.last_step if is_latest else None, dropped)


def _records(connection: Connection, worker: WorkerRow, attempt: int) -> Iterator[tuple[Record, int]]:
    """Each with about its size."""
    data, bound = WorkerData(connection, worker, attempt), (worker.key, attempt)
    query = "SELECT section, json FROM _facts WHERE worker = ? AND attempt = ? ORDER BY section"
    for section, text in connection.execute(query, bound):
        yield Facts(section, text), len(text)
    for family in ("scalar", "system", "rate"):
        for name in sorted(data.list_series(family, of_any_attempt=True)):
            for rows in data.read_points(family, name, at_once=_POINTS_AT_ONCE):
                steps, times, values = rows[:, 0].astype(np.int64), rows[:, 1], rows[:, 2]
                yield Points(family, name, steps.tolist(), times.tolist(), values.tolist()), 24 * len(rows)

    layouts = Layouts(connection)
    for step, at, cost, skipped, *rest in data.read_reports():
        tables = [
            TensorTable(kind, layouts.read(layout), cells, packed)
            for kind, layout, cells, packed in connection.execute(
                """SELECT kind, layout, cells, packed FROM _tables LEFT JOIN _histograms ON table_id = id
                   WHERE worker = ? AND attempt = ? AND step = ? AND kind IN
                       ('parameters', 'gradients', 'updates', 'activations', 'learning_rates')""",
                (*bound, step),
            )
        ]
        yield (
            Report(step, at, tables, cost, bool(skipped), *rest),
            200 + 4 * sum(len(each.cells) for each in tables),
        )


def _timing(connection: Connection, worker: int) -> Iterator[Record]:
    """The kept spans, and then the summary of all, which replaces the one that those would give."""
    names, spans = timings.read_spans(connection, worker)
    if names:
        spans["name"] = np.searchsorted(sorted(names), spans["name"])
        yield Spans([names[number] for number in sorted(names)], spans.tobytes())
    rows = connection.execute(
        "SELECT first_step, last_step, examples, empty, bins FROM _timings WHERE worker = ?", (worker,)
    ).fetchall()
    if rows:
        bins = [np.frombuffer(row[4], BIN).copy() for row in rows]
        names = timings.read_names(connection, np.concatenate([each["name"] for each in bins]))
        for each in bins:
            each["name"] = np.searchsorted(sorted(names), each["name"])
        blocks = [TimingBlock(*row[:4], each.tobytes()) for row, each in zip(rows, bins, strict=True)]  # type: ignore[call-arg]
        yield SpanSummary([names[number] for number in sorted(names)], blocks)
