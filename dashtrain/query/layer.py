"""Reads the statistics and histograms of one layer over time."""

import math
from dataclasses import dataclass

import numpy as np

from dashtrain.core.records import KINDS, MAX_STEP, Bins, Floats, Integers, Kind, TableKind, Vertex
from dashtrain.core.signals import SIGNALS
from dashtrain.query.sampling import Extremes, Sampling
from dashtrain.store.scalars.curves import ALL_STEPS, StepRange
from dashtrain.store.tensors.histories import History
from dashtrain.store.worker_data import WorkerData

_HISTOGRAM_COLUMNS = 48
_HISTOGRAM_ROWS = 41  # With an odd number, the middle of a symmetric range is the middle of a row.
_MAX_BOUND = 1e300  # The difference of two bounds within this cannot overflow.
_OUTLIER_WIDTH_FACTOR = 20  # A histogram is an outlier if it is this many times as wide as the median.


def read_layer(data: WorkerData, vertex: Vertex, sampling: Sampling) -> dict[TableKind, History]:
    """Return, by kind, the history of the signals for which the layer page has its own chart or table.

    The graph says which parameters belong to a layer. Their names are never used to guess that.
    """
    parameters = set(vertex.parameters)

    def is_output(name: str, layer: str, shape: object) -> bool:
        return layer == vertex.name

    def is_parameter(name: str, layer: str, shape: object) -> bool:
        return name in parameters

    histories = {}
    for kind in (*KINDS, "learning_rates"):
        signals = [signal for signal in SIGNALS.values() if signal.belongs_to(kind)]
        columns = [signal.column for signal in signals if signal.display == "own"]
        keep = is_output if kind == "activations" else is_parameter
        histories[kind] = sampling.history(data, kind, columns, keep)
    return histories


def short_name(vertex: Vertex, name: str) -> str:
    """Return `weight` for `fc.weight`. A parameter that is tied in from another layer keeps its full name."""
    layer = vertex.name.partition("#")[0]
    if name.startswith((f"{layer}.", f"{layer}/", f"{layer}_")):
        return name[len(layer) + 1 :]
    return name


@dataclass(frozen=True)
class HistogramHistory:
    """The histograms of one tensor at several steps, all with the same bins."""

    steps: Integers
    centres: Floats
    shares: Floats  # The axes are (bins, steps). The fullest bin of each step is 1.


def read_histogram_history(
    data: WorkerData, kind: Kind, name: str, within: StepRange
) -> HistogramHistory | None:
    """Return the histograms of evenly spread reports, or None if the tensor has none in these steps.

    The bins cover the usual range of the values, so that one outlier does not flatten the other histograms.
    """
    histograms = data.read_histograms_of(kind, name, data.list_spread_steps(kind, _HISTOGRAM_COLUMNS, within))
    if not histograms:
        return None
    bounds = np.array([(bins.low, bins.high) for bins in histograms.values()]).clip(-_MAX_BOUND, _MAX_BOUND)
    widths = bounds[:, 1] - bounds[:, 0]
    is_constant = np.array([find_constant(bins) is not None for bins in histograms.values()])
    usual = bounds
    if not is_constant.all():
        is_usual = widths <= _OUTLIER_WIDTH_FACTOR * np.median(widths[~is_constant])
        usual = np.append(bounds[is_usual & ~is_constant], bounds[is_constant].mean(1))
    edges = np.linspace(usual.min(), usual.max(), _HISTOGRAM_ROWS + 1)
    counts = np.array([_rebin(bins, edges) for bins in histograms.values()]).T
    peaks = counts.max(0)
    return HistogramHistory(
        steps=np.array(list(histograms)),
        centres=(edges[1:] + edges[:-1]) / 2,
        shares=counts / np.where(peaks != 0, peaks, 1),
    )


def find_constant(bins: Bins) -> float | None:
    """Return the value that all elements of a tensor have, or None if they differ.

    The bins of such a tensor reach beyond the value on both sides, so only those in the middle are filled.
    """
    filled = np.flatnonzero(bins.counts)
    if len(filled) == 1 and filled[0] > 0 and abs(2 * filled[0] + 1 - len(bins.counts)) <= 1:
        return bins.low / 2 + bins.high / 2
    return None


def _rebin(bins: Bins, edges: Floats) -> Floats:
    constant = find_constant(bins)
    if constant is not None:
        row = np.searchsorted(edges[1:-1], constant, side="right")
        return np.where(np.arange(len(edges) - 1) == row, float(bins.counts.sum()), 0.0)
    cumulative = np.concatenate(([0], np.cumsum(bins.counts)))
    unit = max(abs(bins.low), abs(bins.high))  # Dividing a count by a width near 1e-310 would overflow.
    with np.errstate(over="ignore"):
        return np.diff(np.interp(edges / unit, bins.edges / unit, cumulative))


def read_nearest_histogram(
    data: WorkerData, kind: Kind, name: str, step: int | None, history: HistogramHistory, within: StepRange
) -> tuple[int, Bins] | None:
    """Return the step and the histogram of the report nearest to `step`, among those in a range of steps.

    Without `step`, or if it is outside the range, return the last histogram of the range's `history`.
    """
    first, last = within
    if step is None or not first <= step <= last:
        step = None if within == ALL_STEPS else int(history.steps[-1])
        return data.read_histogram(kind, name, step)
    nearest = data.find_nearest_step(kind, step)
    if nearest is None or not first <= nearest <= last:
        nearest = int(history.steps[np.abs(history.steps - step).argmin()])
    return data.read_histogram(kind, name, nearest)


@dataclass(frozen=True)
class LatestState:
    """The state of all layers at their last report.

    The keys of `values` are layers for a statistic of the activations, and names of parameters otherwise.
    """

    values: dict[str, float]
    nonfinite_parameters: set[str]
    nonfinite_layers: set[str]


def read_latest_state(data: WorkerData, measure: tuple[Kind, str] | None) -> LatestState:
    """Read the last report of each kind. `measure` is the kind and the column that fill `values`."""
    measured_kind, measured_column = (None, "count") if measure is None else measure
    latest = Extremes(1, (MAX_STEP, MAX_STEP))
    state = LatestState({}, set(), set())
    for kind in KINDS:
        is_measured = kind == measured_kind
        history = latest.history(data, kind, [measured_column if is_measured else "count", "nonfinite"])
        if not len(history.steps):
            continue
        keys = history.layout.layers if kind == "activations" else history.layout.names
        nonfinite_keys = state.nonfinite_layers if kind == "activations" else state.nonfinite_parameters
        values, nonfinite_counts = history.cells[-1]
        nonfinite_keys.update(keys[index] for index in np.flatnonzero(nonfinite_counts > 0).tolist())
        if is_measured:
            for key, value in zip(keys, values.tolist(), strict=True):
                if not math.isnan(value):
                    state.values.setdefault(key, value)
    return state
