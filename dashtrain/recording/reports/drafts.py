"""An unfinished report. The training thread measures tensors into it, and the writer thread packs it."""

import math
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import call
from typing import Any

import msgspec
import numpy as np

from dashtrain.core.names import escape_for_sqlite
from dashtrain.core.records import (
    KINDS,
    Kind,
    Layout,
    Report,
    TableKind,
    TensorTable,
    pack_cells,
    pack_histograms,
)
from dashtrain.core.signals import SIGNALS, nan_flag_of
from dashtrain.errors import Unmeasurable
from dashtrain.kernels import (
    Later,
    Launches,
    Sample,
    Summary,
    Units,
    Wanted,
    describe_units,
    hide_from_dispatch_modes,
    summarize,
)
from dashtrain.recording.config import StatsConfig, is_selected, is_switched_on
from dashtrain.recording.faults import Faults
from dashtrain.recording.json_values import to_json_value
from dashtrain.recording.reports.plans import Plan, plan_kinds
from dashtrain.recording.reports.pooled_rows import Pool, PooledRow
from dashtrain.recording.reports.probe_values import Number, ProbeValues
from dashtrain.recording.reports.sharding import describe_shard
from dashtrain.recording.steps import Totals

MAX_TENSORS = 50_000  # The most tensors of one kind in a report.
MAX_MICRO_BATCHES = 256

Row = dict[str, float]

_NO_HISTOGRAM = Wanted(bins=0)
# A server requires these columns of every table that has shards.
_REQUIRED_OF_SHARDS = ("zeros", "nonfinite", "min", "max")


@dataclass(slots=True)
class _Entry:
    """What has been measured of one tensor so far."""

    layer: str
    shape: tuple[int, ...] = ()
    parts: list[Later[Summary]] = field(default_factory=list)  # There is one for each micro-batch.
    flags: Row = field(default_factory=dict)
    units: Units | None = None
    unit_statistics: Later[Row] | None = None
    sample_of_parameter: Later[Summary] | None = None
    probe_values: ProbeValues | None = None
    pool: Pool | None = None  # It makes the row of `pooled_parts`, of which each micro-batch gives one.
    pooled_parts: list[Any] = field(default_factory=list)


class Draft:
    """Collects the statistics of one step. It holds summaries, and never the tensors themselves.

    `left_to_others` has the names of the parameters that other ranks report.
    """

    def __init__(
        self, step: int, stats: StatsConfig, faults: Faults, left_to_others: Container[str] = ()
    ) -> None:
        self.step = step
        self.stats = stats
        self.faults = faults
        self.cost = 0.0  # In seconds of the training thread.
        self.skipped: Later[float] = lambda: 0.0  # Not zero if the loss scaler skipped the step.
        self.gradient_scale: Later[float] | None = None  # The loss scale, if it is still in the gradients.
        self._left_to_others = left_to_others
        self._plans = plan_kinds(stats)
        self._entries: dict[TableKind, dict[str, _Entry]] = {kind: {} for kind in KINDS}
        self._forward_kinds: set[TableKind] = {"activations"}  # The kinds that forward passes have filled.
        self._rates: dict[str, tuple[str, Number]] = {}
        self._report_fields: dict[str, Any] = {}
        self._launches = Launches()

    @property
    def size(self) -> int:
        """The number of rows in all tables."""
        return len(self._rates) + sum(map(len, self._entries.values()))

    @contextmanager
    def working(self, doing: str) -> Iterator[None]:
        """Count the block's time as the report's cost, and keep its errors away from the training loop.

        Add tensors only inside such a block. They must not change before the block ends.
        """
        start = time.perf_counter()
        try:
            with hide_from_dispatch_modes():
                try:
                    yield
                finally:
                    self._launches.launch()
        except Exception as error:
            self.faults.failed(doing, error)
        finally:
            self.cost += time.perf_counter() - start

    def wants(self, kind: Kind, name: str, layer: str) -> bool:
        """Return whether the settings ask for this tensor."""
        if kind != "activations" and name in self._left_to_others:
            return False
        return kind in self._plans and is_selected(self.stats, name, layer)

    def wants_parameter(self, name: str, layer: str) -> bool:
        """Return whether the settings let probes measure this parameter."""
        return name not in self._left_to_others and is_selected(self.stats, name, layer)

    def add(
        self,
        kind: Kind,
        name: str,
        layer: str,
        tensor: Any,
        *,
        whole: Any = None,
        sample_of_parameter: Any = None,
        **unit_options: Any,
    ) -> None:
        """Measure a tensor, if it is wanted. If it cannot be measured, only that tensor is lost.

        An update comes with its `whole` parameter, which gives the shape and the sharding. If the update is
        a sample, it also comes with the same sample of the parameter. `unit_options` are passed to
        `describe_units`. Activations of the same name are micro-batches, and are merged.
        """
        if not self.wants(kind, name, layer):
            return
        try:
            if len(self._entries[kind]) >= MAX_TENSORS:
                self._warn_of_size()
            elif kind == "activations":
                self._add_activation(name, layer, tensor, unit_options)
            else:
                summary = summarize(tensor, self._plans[kind].first_part, self._launches)
                whole = tensor if whole is None else whole
                entry = _Entry(layer, _shape_of(whole), [summary], describe_shard(whole))
                if sample_of_parameter is not None:
                    entry.flags["sampled"] = 1
                    entry.sample_of_parameter = summarize(sample_of_parameter, _NO_HISTOGRAM, self._launches)
                self._entries[kind][name] = entry
            if isinstance(tensor, Sample) and name in self._entries[kind]:
                self._entries[kind][name].flags["sampled"] = 1
        except Unmeasurable as error:
            message = (
                f"the {kind} of {name!r} cannot be measured: {error}. Training goes on without such tensors. "
                "StatsConfig(exclude=...) leaves them out."
            )
            self.faults.warn(str(error), message, dropped=1)
        except Exception as error:
            self.faults.failed(f"measuring the {kind} of {name!r}", error)

    def _add_activation(self, name: str, layer: str, tensor: Any, unit_options: dict[str, Any]) -> None:
        plan = self._plans["activations"]
        entry = self._entries["activations"].get(name) or _Entry(layer)
        if len(entry.parts) >= MAX_MICRO_BATCHES:
            self._warn_of_size()
            return
        summary = summarize(tensor, plan.later_parts if entry.parts else plan.first_part, self._launches)
        units = describe_units(tensor, **unit_options) if plan.unit_columns else None
        if units:
            entry.units = entry.units.pooled(units) if entry.units else units
        entry.parts.append(summary)
        self._entries["activations"][name] = entry

    def add_parameter_values(
        self, kind: TableKind, name: str, layer: str, values: Mapping[str, Number], *, whole: Any, size: int
    ) -> None:
        """Add what a probe gave for the parameter `whole`, of which this process holds `size` elements.

        Call this after `add`, which would replace the parameter's row.
        """
        entry = self._add_probe_values(kind, name, layer, values, size)
        if entry and not entry.parts:
            entry.shape = tuple(map(int, whole.shape))
            entry.flags = describe_shard(whole)

    def add_forward_values(
        self, kind: TableKind, name: str, layer: str, values: Mapping[str, Number], *, size: int
    ) -> None:
        """Add what a probe gave for one call of a module, whose output has `size` elements."""
        self._forward_kinds.add(kind)
        self._add_probe_values(kind, name, layer, values, size)

    def _add_probe_values(
        self, kind: TableKind, name: str, layer: str, values: Mapping[str, Number], size: int
    ) -> _Entry | None:
        """Return the tensor's entry, or None if the report is full."""
        entries = self._entries.setdefault(kind, {})
        entry = entries.get(name) or _Entry(layer)
        if entry.probe_values is None:
            entry.probe_values = ProbeValues()
        is_table_full = name not in entries and len(entries) >= MAX_TENSORS
        if is_table_full or entry.probe_values.count_parts(values) >= MAX_MICRO_BATCHES:
            self._warn_of_size()
            return None
        entry.probe_values.add(values, size)
        entries[name] = entry
        return entry

    def add_part(self, kind: TableKind, name: str, part: Any, pool: Pool) -> None:
        """Add what one call of a module has measured. `pool` later makes one row of all parts of a name."""
        self._forward_kinds.add(kind)
        entries = self._entries.setdefault(kind, {})
        entry = entries.get(name) or _Entry(name)
        if len(entries) >= MAX_TENSORS or len(entry.pooled_parts) >= MAX_MICRO_BATCHES:
            self._warn_of_size()
            return
        entry.pool = pool
        entry.pooled_parts.append(part)
        entries[name] = entry

    def summarize(self, tensor: Any) -> Later[Summary]:
        """Measure a tensor that gets no row of its own. Call this inside a block of `working`."""
        return summarize(tensor, _NO_HISTOGRAM, self._launches)

    def _warn_of_size(self) -> None:
        message = (
            f"a report holds at most {MAX_TENSORS} tensors of a kind and {MAX_MICRO_BATCHES} forward "
            "passes; the rest are left out. StatsConfig(include=...) picks the tensors."
        )
        self.faults.warn("report size", message, dropped=1)

    def add_rate(self, name: str, layer: str, rate: Number) -> None:
        """Add a parameter's learning rate, if it is wanted."""
        if self.stats.learning_rates and is_selected(self.stats, name, layer):
            self._rates[name] = layer, rate

    def discard_forward_passes(self) -> None:
        """Forget the activations, and the values of the forward probes."""
        for kind in self._forward_kinds:
            self._entries[kind].clear()

    def seal(self, now: float, totals: Totals, metadata: object) -> None:
        """Do the last work that needs the training thread. Add nothing after this."""
        self._report_fields = {"time": now, **totals}
        with self.working("finishing a report"):
            for entry in self._entries["activations"].values():
                if entry.units:
                    entry.unit_statistics = entry.units.statistics()
                    entry.units = None
            if metadata is not None:
                self._report_fields["metadata"] = msgspec.json.encode(to_json_value(metadata)).decode()
                self._report_fields["metadata_type"] = type(metadata).__name__

    def build(self) -> Report:
        """Return the finished report. This may wait for a device, so only the writer thread calls it."""
        is_skipped = bool(self.skipped())
        summaries: dict[TableKind, dict[str, Summary]] = {}
        tables = []
        for kind, entries in self._entries.items():
            # The gradients of a skipped step overflowed by design, and were never used.
            if is_skipped and kind != "parameters" and kind not in self._forward_kinds:
                continue
            if entries:
                summaries[kind] = self._read_summaries(kind)
                tables.append(self._build_table(kind, summaries, is_skipped))
        if self._rates:
            rows = [{"value": rate() if callable(rate) else rate} for _, rate in self._rates.values()]
            entries = {name: _Entry(layer) for name, (layer, _) in self._rates.items()}
            tables.append(_pack_table("learning_rates", entries, rows, None))
        return Report(self.step, tables=tables, cost=self.cost, skipped=is_skipped, **self._report_fields)

    def _read_summaries(self, kind: TableKind) -> dict[str, Summary]:
        """Return each tensor's summary over all micro-batches. A tensor that only probes saw has none."""
        summaries = {
            name: reduce(Summary.pooled, map(call, entry.parts))
            for name, entry in self._entries[kind].items()
            if entry.parts
        }
        if kind == "gradients" and self.gradient_scale:
            scale = self.gradient_scale()
            return {name: summary.divided(scale) for name, summary in summaries.items()}
        return summaries

    def _build_table(
        self, kind: TableKind, summaries: dict[TableKind, dict[str, Summary]], is_skipped: bool
    ) -> TensorTable:
        """`summaries` has those of this kind and of the kinds before it, which include the parameters."""
        entries = self._entries[kind]
        plan = self._plans.get(kind)
        keeps_probe_values = kind in self._forward_kinds or not is_skipped
        rows = []
        histograms = []
        for name, entry in entries.items():
            summary = summaries[kind].get(name)
            histogram = summary.histogram if summary else None
            if entry.pool:
                pooled = entry.pool(entry.pooled_parts)
                row = _pooled_row(pooled, kind, self.stats)
                histogram = pooled.histogram
            elif plan and summary:
                row = _summary_row(plan, entry, summary)
                if plan.has_ratio:
                    row |= _ratio_columns(entry, summary, summaries.get("parameters", {}).get(name))
            else:
                row = _row_without_summary(entry)
            if entry.probe_values and keeps_probe_values:
                row |= entry.probe_values.merge()
                if "sharded" in row:
                    row["shard_size"] = entry.probe_values.size
            rows.append(row)
            histograms.append(histogram)
        has_histograms = plan.first_part.bins > 0 if plan else any(histograms)
        return _pack_table(kind, entries, rows, pack_histograms(histograms) if has_histograms else None)


def _shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(map(int, tensor.shape if hasattr(tensor, "shape") else np.shape(tensor)))


def _summary_row(plan: Plan, entry: _Entry, summary: Summary) -> Row:
    row = {column: getattr(summary, column) for column in plan.summary_columns}
    if entry.unit_statistics:
        statistics = entry.unit_statistics()
        for column in plan.unit_columns:
            row[column] = statistics[column]
    row |= entry.flags
    return row


def _pooled_row(pooled: PooledRow, kind: TableKind, stats: StatsConfig) -> Row:
    row = {"count": pooled.size}
    for column, value in pooled.values.items():
        if is_switched_on(stats, SIGNALS[column], kind):
            row[column] = value
            if math.isnan(value):
                row[nan_flag_of(column)] = 1
    return row


def _row_without_summary(entry: _Entry) -> Row:
    assert entry.probe_values is not None
    row = {"count": entry.probe_values.size, **entry.flags}
    if "sharded" in row:
        row |= dict.fromkeys(_REQUIRED_OF_SHARDS, math.nan)
    return row


def _ratio_columns(entry: _Entry, update: Summary, parameter: Summary | None) -> Row:
    if entry.sample_of_parameter:
        parameter = entry.sample_of_parameter()
    base = parameter.mean_magnitude if parameter else math.nan
    columns = {"ratio": update.mean_magnitude / base if base else math.nan}
    if "sharded" in entry.flags:
        columns["ratio_base"] = base
    return columns


def _pack_table(
    kind: TableKind, entries: dict[str, _Entry], rows: list[Row], histograms: bytes | None
) -> TensorTable:
    columns: Row = {}  # Only its keys are used, as an ordered set.
    for row in rows:
        columns |= row
    layout = Layout(
        _escape_all(tuple(entries)),
        _escape_all(tuple([entry.layer for entry in entries.values()])),
        tuple([entry.shape for entry in entries.values()]),
        tuple(columns),
    )
    missing = dict.fromkeys(columns, math.nan)
    cells = np.array([list((missing | row).values()) for row in rows], np.float64).T
    return TensorTable(kind, layout, pack_cells(cells), histograms)


def _escape_all(names: tuple[str, ...]) -> tuple[str, ...]:
    joined = "".join(names)  # Names hardly ever need escaping, and one check of all is quicker.
    return names if escape_for_sqlite(joined) == joined else tuple(map(escape_for_sqlite, names))
