"""Checks a batch from another machine or from an import. A batch that passes can be stored and drawn.

`limits.py` declares the range of each single field. This module adds the checks across fields, and the checks
inside packed arrays.
"""

from collections.abc import Sequence
from typing import Any, assert_never
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from dashtrain.core.records import (
    MAX_BINS,
    MAX_STEP,
    Batch,
    Blob,
    ConsoleChunk,
    Facts,
    Layout,
    Points,
    Report,
    Spans,
    SpanSummary,
    TensorTable,
    unpack_cells,
    unpack_histogram_header,
)
from dashtrain.core.spans import MAX_SPAN_NAMES, SPAN
from dashtrain.errors import TooLarge
from dashtrain.store.spans.rollup import BIN
from dashtrain.transport import limits
from dashtrain.transport.fact_checks import check_facts, check_json
from dashtrain.transport.limits import MAX_DURATION_SECONDS, MAX_UNIX_TIME, check_names, check_ranges, require
from dashtrain.transport.media_checks import check_blob

_BYTES_PER_CELL = 8
_COUNT_COLUMNS = ("count", "zeros", "nonfinite")
# If a table has the column on the left, merging its shards also needs the columns on the right.
_COLUMNS_NEEDED_TO_MERGE = {
    "mesh": {"count", "zeros", "nonfinite", "min", "max", "sharded", "copy"},
    "ratio_base": {"ratio", "mean_magnitude"},
}
# A record may have the user's span names and, with room to spare, the reserved ones.
_MAX_SPAN_NAMES_PER_RECORD = 2 * MAX_SPAN_NAMES
_MAX_SPAN_COUNT = 2**40 - 1  # Many counts of this size can be added up without an overflow.
_MAX_SPAN_BIN = 399  # The store packs a bin into 10 bits of a sort key.

_VALID_LAYOUTS: WeakSet[Layout] = WeakSet()  # A layout cannot change, so one check is enough.


def check_batch(batch: Batch) -> None:
    """Raise `TooLarge` if the batch is over a limit on size, and `BatchRefused` if it is not valid."""
    origin = batch.origin
    names = [origin.writer, origin.session, origin.worker, origin.host, origin.name, origin.project]
    check_names([name for name in names if name is not None])
    check_ranges(batch, limits.BatchLimits, "its header")
    if len(batch.records) > limits.MAX_RECORDS:
        raise TooLarge(f"A batch holds at most {limits.MAX_RECORDS:,} records.")
    if batch.is_unordered:
        holds_only_media = all(isinstance(record, Blob) for record in batch.records)
        require(holds_only_media, "an unordered batch may hold only media")
    for record in batch.records:
        match record:
            case Points():
                _check_points(record)
            case Report():
                _check_report(record)
            case Facts():
                check_facts(record)
            case Spans():
                _check_spans(record)
            case SpanSummary():
                _check_summary(record)
            case ConsoleChunk():
                check_ranges(record, limits.ConsoleLimits, "the console")
            case Blob():
                check_blob(record)
            case _:
                assert_never(record)


def _check_points(points: Points) -> None:
    check_names([points.name])
    field_limits = limits.PointsLimits if points.family == "scalar" else limits.SampleLimits
    check_ranges(points, field_limits, f"the series {points.name!r:.100}")
    require(len(points.steps) == len(points.times) == len(points.values), "a series' lists differ in length")
    require(points.family == "scalar" or not points.job_steps, "only a scalar can have its own counter")


def _check_report(report: Report) -> None:
    check_ranges(report, limits.ReportLimits, f"the report of step {report.step}")
    if report.metadata_type is not None:
        check_names([report.metadata_type])
    if report.metadata is not None:
        check_json(report.metadata, Any, "a report's metadata")
    require(_is_unique([table.kind for table in report.tables]), "a report has a kind twice")
    for table in report.tables:
        check_names([table.kind])
        _check_layout(table.layout)
        _check_cells(table)
        if table.histograms is not None:
            _check_histograms(table.histograms, len(table.layout.names))


def _check_layout(layout: Layout) -> None:
    if layout in _VALID_LAYOUTS:
        return
    check_ranges(layout, limits.LayoutLimits, "a table's layout")
    check_names([*layout.names, *layout.layers, *layout.columns])
    require(
        len(layout.names) == len(layout.layers) == len(layout.shapes), "a layout's lists differ in length"
    )
    require(_is_unique(layout.names), "a table has a tensor twice")
    require(_is_unique(layout.columns), "a table has a column twice")
    for column, needed_columns in _COLUMNS_NEEDED_TO_MERGE.items():
        if column in layout.columns:
            require(needed_columns.issubset(layout.columns), "a shard lacks a column")
    _VALID_LAYOUTS.add(layout)


def _check_cells(table: TensorTable) -> None:
    layout = table.layout
    expected_bytes = _BYTES_PER_CELL * len(layout.names) * len(layout.columns)
    require(len(table.cells) == expected_bytes, "a table's cells do not fit its layout")
    (cells,) = unpack_cells(table.cells, layout)
    for column, values in zip(layout.columns, cells, strict=True):
        if column in _COUNT_COLUMNS:
            is_out_of_range = (values < 0) | (values > MAX_STEP)  # NaN passes, because it means absent.
            require(not is_out_of_range.any(), "a count is out of range")


def _check_histograms(packed: bytes, tensors: int) -> None:
    try:
        header = unpack_histogram_header(packed, tensors)
    except ValueError as error:
        raise limits.make_refusal("a table's histograms, which are cut off", error) from error
    require(header.count_bytes in (1, 2, 4, 8), "a histogram's counts must be 1, 2, 4 or 8 bytes wide")
    require(header.sizes.max() <= MAX_BINS, f"a histogram has at most {MAX_BINS:,} bins")
    expected_bytes = header.length_bytes + header.count_bytes * int(header.sizes.sum())
    require(len(packed) == expected_bytes, "a table's histograms do not fit")
    bounds = header.bounds[header.sizes > 0]
    lows, highs = bounds.T
    require(np.isfinite(bounds).all() and (lows <= highs).all(), "a histogram's bounds are wrong")


def _check_spans(record: Spans) -> None:
    spans = _unpack_named_array(record.names, record.packed, SPAN)
    _check_field(spans, "step", 0, MAX_STEP)
    _check_field(spans, "examples", -1, _MAX_SPAN_COUNT)
    _check_field(spans, "start", -MAX_UNIX_TIME, MAX_UNIX_TIME)
    _check_field(spans, "duration", 0, MAX_DURATION_SECONDS)
    _check_field(spans, "own", 0, MAX_DURATION_SECONDS)


def _check_summary(record: SpanSummary) -> None:
    for block in record.blocks:
        bins = _unpack_named_array(record.names, block.bins, BIN)
        check_ranges(block, limits.TimingBlockLimits, "a summary of spans")
        require(block.first_step <= block.last_step, "a block of spans ends before it begins")
        _check_field(bins, "steps", 1, _MAX_SPAN_COUNT)
        _check_field(bins, "bin", -_MAX_SPAN_BIN, _MAX_SPAN_BIN)
        for field in ("seconds", "own", "longest"):
            _check_field(bins, field, 0, MAX_DURATION_SECONDS**2)  # These are sums over many spans.


def _unpack_named_array(names: list[str], packed: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Unpack an array whose field `name` is an index into `names`."""
    check_names(names)
    if len(names) > _MAX_SPAN_NAMES_PER_RECORD:
        raise TooLarge(f"A record holds at most {_MAX_SPAN_NAMES_PER_RECORD} span names.")
    require(len(packed) % dtype.itemsize == 0, "packed spans are cut off")
    array = np.frombuffer(packed, dtype)
    require((array["name"] < len(names)).all(), "a span has no name")
    return array


def _check_field(array: NDArray[Any], field: str, lowest: float, highest: float) -> None:
    values = array[field]
    is_in_range = (values >= lowest) & (values <= highest)  # NaN fails.
    require(is_in_range.all(), f"the field {field!r} of spans must be from {lowest:g} to {highest:g}")


def _is_unique(names: Sequence[str]) -> bool:
    return len(set(names)) == len(names)
