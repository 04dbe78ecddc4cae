"""Writes spans. All spans go into the summary, and those of the newest and slowest steps are also kept."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from dashtrain.core.records import Integers, Spans, SpanSummary
from dashtrain.core.spans import SPAN, STEP, SpanArray
from dashtrain.store.bulk import execute_rows
from dashtrain.store.connection import Connection
from dashtrain.store.sessions.attempts import Attempt
from dashtrain.store.spans import rollup
from dashtrain.store.spans.rollup import BIN, SUMMED_NAMES, Entries, StepTotals

# These limits hold for each worker.
RECENT_SPANS = 10_000
SLOWEST_STEPS = 100
SPANS_PER_ROW = 500  # A slow step is one row, so this is also the number of spans that are kept of it.
_STEPS_PER_CHUNK = 10_000  # This limits memory, because `sum_by_step` makes tables of names by steps.


def append_spans(connection: Connection, attempt: Attempt, record: Spans) -> None:
    """Store the spans, except those at steps where a later attempt has taken over."""
    spans = np.frombuffer(record.packed, SPAN)
    # `compress` and `take` copy whole records. An index copies field by field, which is ten times slower.
    spans = spans.compress(spans["step"] < attempt.taken_over_at)
    if not len(spans):
        return
    name_ids = _store_names(connection, [*record.names, *SUMMED_NAMES])
    _replace_indices_with_ids(spans, record.names, name_ids)
    _keep_recent(connection, attempt.worker, spans[-(RECENT_SPANS + SPANS_PER_ROW) :])

    steps = spans["step"]
    if (steps[1:] < steps[:-1]).any():
        spans = spans.take(np.argsort(steps, kind="stable"))
    step_starts = rollup.find_group_starts(spans["step"])
    for chunk in _split(spans, step_starts[_STEPS_PER_CHUNK::_STEPS_PER_CHUNK]):
        totals = rollup.sum_by_step(chunk, name_ids)
        _add_to_summary(connection, attempt.worker, totals, name_ids[STEP])
        _keep_slowest(connection, attempt.worker, chunk, totals)


def replace_summary(connection: Connection, worker: int, record: SpanSummary) -> None:
    """Replace the worker's summary with one from another store."""
    name_ids = _store_names(connection, [*record.names, STEP])
    rows = []
    for block in record.blocks:
        bins = np.frombuffer(block.bins, BIN).copy()
        if not len(bins):
            continue
        _replace_indices_with_ids(bins, record.names, name_ids)
        bin_blocks, bins = rollup.merge_bins(np.zeros(len(bins), np.int64), bins)
        _, cells = rollup.sum_into_cells(bin_blocks, bins, name_ids[STEP])
        counts = (block.first_step, block.last_step, block.examples, block.empty)
        rows.append((worker, *counts, cells.tobytes(), bins.tobytes()))
    connection.execute("DELETE FROM _timings WHERE worker = ?", (worker,))
    execute_rows(connection, "INSERT INTO _timings {rows}", rows)


def supersede_spans(connection: Connection, worker: int, step: int) -> None:
    """Delete the spans from `step` on. Unlike values and reports, replaced spans are not kept.

    A block of the summary that lies across `step` is shortened, but keeps its sums.
    """
    values = {"worker": worker, "step": step}
    for table in ("_timings", "_spans"):
        connection.execute(f"DELETE FROM {table} WHERE worker = :worker AND first_step >= :step", values)
    across = "WHERE worker = :worker AND last_step >= :step"
    connection.execute(f"UPDATE _timings SET last_step = :step - 1 {across}", values)
    for row_id, packed in connection.execute(f"SELECT rowid, packed FROM _spans {across}", values).fetchall():
        spans = np.frombuffer(packed, SPAN)
        spans = spans[spans["step"] < step]
        connection.execute(
            "UPDATE _spans SET last_step = ?, packed = ? WHERE rowid = ?",
            (int(spans["step"].max()), spans.tobytes(), row_id),
        )


def _store_names(connection: Connection, names: list[str]) -> dict[str, int]:
    """Add the new names to `_span_names`, and return the id of every name."""
    select_names = "SELECT value FROM json_each(?)"
    values = (json.dumps(names),)
    connection.execute(f"INSERT OR IGNORE INTO _span_names (name) {select_names}", values)
    query = f"SELECT json_group_object(name, id) FROM _span_names WHERE name IN ({select_names})"
    (ids_as_json,) = connection.execute(query, values).fetchone()
    return dict(json.loads(ids_as_json))


def _replace_indices_with_ids(array: Entries, names: Sequence[str], name_ids: Mapping[str, int]) -> None:
    """Change the field `name` in place, from an index into a record's `names` to an id in the store."""
    ids_by_index = np.array([name_ids[name] for name in names])
    array["name"] = ids_by_index.take(array["name"])


def _add_to_summary(connection: Connection, worker: int, totals: StepTotals, step_name_id: int) -> None:
    """Add new steps to their blocks, and join the stored blocks that have become old enough."""
    listing, newest_stored_step = connection.execute(
        "SELECT json_group_array(first_step), coalesce(max(last_step), 0) FROM _timings WHERE worker = ?",
        (worker,),
    ).fetchone()
    first_steps = json.loads(listing)
    newest_step = max(newest_stored_step, int(totals.steps[-1]))

    # A block must be written again if it gets new steps, or if several stored blocks now fall into it.
    stored_starts = rollup.find_block_starts(np.array(first_steps, np.int64), newest_step).tolist()
    new_starts = rollup.find_block_starts(totals.steps, newest_step)
    changed = {start for start, count in Counter(stored_starts).items() if count > 1}
    changed.update(new_starts[rollup.find_group_starts(new_starts)].tolist())
    changed_starts = np.array(sorted(changed))
    outdated = [step for step, start in zip(first_steps, stored_starts, strict=True) if start in changed]
    stored_counts, stored_bins = _remove_blocks(connection, worker, outdated)

    # A piece is a new step or a stored block. Its four counts are its first step, its last step, its examples
    # and its empty tasks.
    new_counts = np.column_stack([totals.steps, totals.steps, totals.examples, totals.empty_tasks])
    piece_counts = np.concatenate([new_counts, stored_counts])
    piece_starts = np.concatenate([new_starts, rollup.find_block_starts(stored_counts[:, 0], newest_step)])
    piece_blocks = changed_starts.searchsorted(piece_starts)

    bins = np.frombuffer(b"".join([totals.bins.view(np.uint8).data, *stored_bins]), BIN)
    if not len(bins):
        return
    bins_per_stored_block = np.array([len(packed) // BIN.itemsize for packed in stored_bins], np.int64)
    blocks_of_new_bins = piece_blocks[totals.step_indices]
    blocks_of_stored_bins = piece_blocks[len(new_counts) :].repeat(bins_per_stored_block)
    bin_blocks, bins = rollup.merge_bins(np.concatenate([blocks_of_new_bins, blocks_of_stored_bins]), bins)
    cell_blocks, cells = rollup.sum_into_cells(bin_blocks, bins, step_name_id)

    block_count = len(changed_starts)
    rows = zip(
        *_combine_counts(piece_blocks, piece_counts, block_count),
        _pack_by_block(cell_blocks, cells, block_count),
        _pack_by_block(bin_blocks, bins, block_count),
        strict=True,
    )
    execute_rows(connection, "INSERT INTO _timings {rows}", [(worker, *row) for row in rows])


def _remove_blocks(
    connection: Connection, worker: int, first_steps: list[int]
) -> tuple[Integers, list[bytes]]:
    """Delete these blocks. Return a row of four counts for each of them, and their packed bins."""
    blocks = "FROM _timings WHERE worker = ? AND first_step IN (SELECT value FROM json_each(?))"
    values = (worker, str(first_steps))
    rows = connection.execute(
        f"SELECT bins, first_step, last_step, examples, empty {blocks}", values
    ).fetchall()
    connection.execute(f"DELETE {blocks}", values)
    counts = np.array([block_counts for _, *block_counts in rows], np.int64).reshape(-1, 4)
    return counts, [packed for packed, *_ in rows]


def _combine_counts(piece_blocks: Integers, piece_counts: Integers, block_count: int) -> list[list[int]]:
    """Return four lists with a value for each block: first step, last step, examples and empty tasks."""
    order = np.argsort(piece_blocks, kind="stable")
    starts = piece_blocks[order].searchsorted(np.arange(block_count))
    first_steps, last_steps, examples, empty_tasks = piece_counts.take(order, 0).T
    return [
        np.minimum.reduceat(first_steps, starts).tolist(),
        np.maximum.reduceat(last_steps, starts).tolist(),
        np.add.reduceat(examples, starts).tolist(),
        np.add.reduceat(empty_tasks, starts).tolist(),
    ]


def _pack_by_block(blocks: Integers, entries: Entries, block_count: int) -> list[bytes]:
    boundaries = blocks.searchsorted(np.arange(1, block_count))
    return [block_entries.tobytes() for block_entries in _split(entries, boundaries)]


def _split(entries: Entries, boundaries: Integers) -> list[Entries]:
    """Do what `np.split` does, which takes ten times as long for each part."""
    return [entries[start:end] for start, end in pairwise([0, *boundaries.tolist(), len(entries)])]


def _keep_recent(connection: Connection, worker: int, spans: SpanArray) -> None:
    """Store the spans, and delete old rows. A row's `place` counts the worker's spans up to its end."""
    query = "SELECT coalesce(max(place), 0) FROM _spans WHERE worker = ? AND NOT slow"
    (span_count,) = connection.execute(query, (worker,)).fetchone()
    rows = []
    for start in range(0, len(spans), SPANS_PER_ROW):
        row_spans = spans[start : start + SPANS_PER_ROW]
        span_count += len(row_spans)
        steps = row_spans["step"]
        rows.append((worker, False, span_count, int(steps.min()), int(steps.max()), row_spans.tobytes()))
    connection.execute(
        "DELETE FROM _spans WHERE worker = ? AND slow = 0 AND place <= ?", (worker, span_count - RECENT_SPANS)
    )
    execute_rows(connection, "INSERT INTO _spans {rows}", rows)


def _keep_slowest(connection: Connection, worker: int, spans: SpanArray, totals: StepTotals) -> None:
    """Store the steps that are among the slowest so far. A row's `place` is the duration of its step."""
    slowest_first = "FROM _spans WHERE worker = ? AND slow = 1 ORDER BY place DESC"
    query = f"SELECT coalesce((SELECT place {slowest_first} LIMIT 1 OFFSET {SLOWEST_STEPS - 1}), 0)"
    (seconds_to_beat,) = connection.execute(query, (worker,)).fetchone()
    indices = np.flatnonzero(totals.seconds > seconds_to_beat)
    if not len(indices):
        return
    indices = indices[np.argsort(totals.seconds[indices])[-SLOWEST_STEPS:]]
    rows = []
    for index in indices.tolist():
        step = int(totals.steps[index])
        step_spans = spans[totals.span_bounds[index] : totals.span_bounds[index + 1]][:SPANS_PER_ROW]
        rows.append((worker, True, float(totals.seconds[index]), step, step, step_spans.tobytes()))
    execute_rows(connection, "INSERT INTO _spans {rows}", rows)
    connection.execute(
        f"DELETE FROM _spans WHERE rowid IN (SELECT rowid {slowest_first} LIMIT -1 OFFSET {SLOWEST_STEPS})",
        (worker,),
    )
