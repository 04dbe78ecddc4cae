"""Reads the curves of one chart, and remembers them until their sessions log again."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dashtrain.core.lru_cache import VIEW_IDLE_SECONDS, LruCache
from dashtrain.core.records import MAX_STEP, Floats
from dashtrain.dashboard.components.axes import label_steps
from dashtrain.dashboard.i18n import _
from dashtrain.dashboard.metrics.options import Chart, Options
from dashtrain.dashboard.metrics.selection import Member, Source
from dashtrain.query import axes
from dashtrain.query.axes import Axis, Plot
from dashtrain.store.scalars.curves import Curve, Means, StepRange

MAX_CURVES_IN_CHART = 400
CACHE_BYTES = 32 * 2**20
_BYTES_PER_POINT = 48  # This includes the point's share of the buckets.
_BYTES_PER_PLOT = 1500
_MIN_BUCKETS = 64
_PIXELS_PER_BUCKET = 2
_MANY_CURVES = 10  # More curves than this get wider buckets, which are quicker to read and to paint.
_PIXELS_PER_WIDE_BUCKET = 3
_LOG_AXIS_FACTOR = 16  # On a logarithmic x axis, each range with buckets of its own is this much longer.


class Series(NamedTuple):
    """One metric of one member, with a plot for each of the member's sessions that has the metric."""

    name: str
    member: Member
    sources: list[Source]
    plots: list[Plot]


class Reading(NamedTuple):
    """All that one chart draws. Each note says what was left out, and why."""

    axis: Axis
    axis_label: str
    series: list[Series]
    notes: list[str]


class PlotReader:
    """Reads charts. Threads may share it."""

    def __init__(self, max_buckets: int) -> None:
        self._max_buckets = max_buckets
        self._plots = LruCache[tuple[Hashable, Plot]](CACHE_BYTES, VIEW_IDLE_SECONDS)

    def read(self, members: Sequence[Member], chart: Chart, options: Options) -> Reading:
        """Read a chart's metrics from all members, against one axis."""
        sources = [source for member in members for source in member.sources]
        max_names = max(MAX_CURVES_IN_CHART // max(len(sources), 1), 1)
        names = chart.names[:max_names]
        notes = []
        if len(chart.names) > max_names:
            note = _("Showing {shown} of {count} metrics. Choose fewer sessions to see the others.")
            notes.append(note.format(shown=max_names, count=len(chart.names)))

        present = list_present(sources, names)
        axis = choose_axis(present, options)
        bucket_pixels = _PIXELS_PER_WIDE_BUCKET if len(present) > _MANY_CURVES else _PIXELS_PER_BUCKET
        buckets = min(max(chart.width // bucket_pixels, _MIN_BUCKETS), self._max_buckets)
        plots = {
            (source.label, name): self._read(source, name, axis, buckets, options) for source, name in present
        }
        off_axis = [label for (label, _name), plot in plots.items() if not len(plot.job_steps)]
        if off_axis:
            note = _("Left out, because they have no “{axis}”: {sessions}.")
            if axis == axes.TIMES:
                note = _("Left out, because they have no times: {sessions}.")
            notes.append(note.format(axis=axis.name, sessions=", ".join(dict.fromkeys(off_axis))))

        drawn = {key for key, plot in plots.items() if len(plot.job_steps)}
        series = []
        for name in names:
            for member in members:
                if having := [source for source in member.sources if (source.label, name) in drawn]:
                    series.append(
                        Series(name, member, having, [plots[source.label, name] for source in having])
                    )
        return Reading(axis, label_axis(axis, present, options), series, notes)

    def _read(self, source: Source, name: str, axis: Axis, buckets: int, options: Options) -> Plot:
        # The version is not in the key, so a new curve of a running job replaces the one before it.
        worker = source.session.identity, source.data.worker.key
        key = (worker, name, axis, buckets, options.x, options.steps, options.x_range, options.log_x)
        cached = self._plots.get(key)
        if cached and cached[0] == source.version:
            return cached[1]
        plot = _read_plot(source, name, axis, buckets, options)
        self._plots.put(key, (source.version, plot), _BYTES_PER_PLOT + _BYTES_PER_POINT * len(plot.job_steps))
        return plot


def list_present(sources: Sequence[Source], names: Sequence[str]) -> list[tuple[Source, str]]:
    """Return each session with each of these metrics that it has logged."""
    return [
        (source, name) for name in names for source in sources if source.data.has_points("scalar", name, 1)
    ]


def choose_axis(present: Sequence[tuple[Source, str]], options: Options) -> Axis:
    """Return the axis that the viewer chose, or else the one that these scalars share."""
    return options.chosen_axis or axes.find_common_axis([(source.data, name) for source, name in present])


def label_axis(axis: Axis, present: Sequence[tuple[Source, str]], options: Options) -> str:
    """Return the title of an x axis."""
    if axis == axes.TIMES:
        return _("time since the start") if options.x == "relative" else _("time of day")
    if axis == axes.STEPS:
        labels = {label_steps(source.data) for source, _name in present}
        return labels.pop() if len(labels) == 1 else _("step")
    return _("logged step") if axis == axes.COUNTS else axis.name


def find_time_origin(source: Source, name: str, options: Options) -> float:
    """Return what to subtract from a scalar's x values. An imported log may be older than its session."""
    if options.x != "relative":
        return 0
    (first_time,) = source.data.read_times(name, np.array([0]))
    return min(source.session.row.started, float(first_time))


def _read_plot(source: Source, name: str, axis: Axis, buckets: int, options: Options) -> Plot:
    """Return the points in view. The plot is empty if the session has no x values on this axis."""
    data = source.data
    if axis == axes.TIMES:
        first_time, last_time = data.read_times(name, np.array([0, MAX_STEP]))
        # The values of a log without times all have the time of its import.
        if first_time == last_time and data.has_points("scalar", name, 2):
            return Plot(axis, Curve(), Curve().steps)
    origin = find_time_origin(source, name, options)

    def read(steps: StepRange) -> Plot:
        plot = axes.read_against(data, name, axis, buckets=buckets, within=steps)
        return _shift(plot, origin) if origin else plot

    steps = options.steps
    plot = read(steps)
    if options.x_range and len(plot.job_steps):
        # A reduced plot shows only roughly which steps lie in the range, so the search is done twice.
        for _round in range(2):
            if plot.curve.reduced:
                steps = _find_steps(plot, options.x_range)
                plot = read(steps)
    if options.log_x and plot.curve.reduced and name not in data.counted_scalars:
        ranges = _split_geometrically((int(plot.job_steps[0]), int(plot.job_steps[-1])), buckets)
        plot = _join([_cut(read(within), within) for within in ranges])
    return plot


def _shift(plot: Plot, origin: float) -> Plot:
    def shift(times: Floats) -> Floats:
        return np.round(times - origin, 6)

    means = plot.curve.buckets
    if means is not None:
        means = means._replace(firsts=shift(means.firsts), lasts=shift(means.lasts))  # type: ignore[arg-type]
    return replace(plot, curve=replace(plot.curve, steps=shift(plot.curve.steps), buckets=means))  # type: ignore[arg-type]


def _find_steps(plot: Plot, x_range: tuple[float, float]) -> StepRange:
    """Return the steps of all pieces of the line that touch a range of x. The x values may fall."""
    low, high = x_range
    starts, ends = plot.curve.steps[:-1], plot.curve.steps[1:]
    touching = np.flatnonzero((np.minimum(starts, ends) <= high) & (np.maximum(starts, ends) >= low))
    if not len(touching):
        return int(plot.job_steps[0]), int(plot.job_steps[0])
    return int(plot.job_steps[touching[0]]), int(plot.job_steps[touching[-1] + 1])


def _split_geometrically(steps: StepRange, buckets: int) -> list[StepRange]:
    """Split steps at powers of two. With equal buckets, half of a logarithmic axis would have two points."""
    first, last = steps
    ranges = []
    end = 1 << buckets.bit_length()
    while end <= last:
        if end > first:
            ranges.append((first, end - 1))
            first = end
        end *= _LOG_AXIS_FACTOR
    return [*ranges, (first, last)]


def _cut(plot: Plot, steps: StepRange) -> Plot:
    """Leave out the point on each side of a range of steps, and give the curve its buckets in any case."""
    first, last = steps
    is_inside = (plot.job_steps >= first) & (plot.job_steps <= last)
    curve = Curve(plot.curve.steps[is_inside], plot.curve.values[is_inside], reduced=True)
    return Plot(
        plot.axis, replace(curve, buckets=plot.curve.buckets or curve.means), plot.job_steps[is_inside]
    )


def _join(plots: list[Plot]) -> Plot:
    curves = [plot.curve for plot in plots]
    means = Means(*map(np.concatenate, zip(*(curve.means for curve in curves), strict=True)))
    positions = np.concatenate([curve.steps for curve in curves])
    values = np.concatenate([curve.values for curve in curves])
    job_steps = np.concatenate([plot.job_steps for plot in plots])
    return Plot(plots[0].axis, Curve(positions, values, reduced=True, buckets=means), job_steps)
