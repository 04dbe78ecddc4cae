"""The colours, layout and marks that all figures share.

The stylesheet changes the colours of a figure's text and grid to match the theme.
"""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dashtrain.core.records import Floats, Integers
from dashtrain.dashboard import formats
from dashtrain.dashboard.figures.arrays import compact
from dashtrain.dashboard.figures.clock import Clock
from dashtrain.dashboard.i18n import _
from dashtrain.store.scalars.curves import ALL_STEPS, StepRange

Figure = dict[str, Any]
Trace = dict[str, Any]

# Every colour here is readable in the light and the dark theme. Amber and red are reserved for problems.
ACCENT = "#4f6bed"
CRITICAL = "#e5484d"
WARNING = "#d98a06"
MUTED = "#8a91a0"
SERIES = (ACCENT, "#1aa892", "#b05ce0", "#3aa7e0", "#7d9b2f", "#d367a8", MUTED)
DEPTH_RAMP = ("#2fbf9b", "#2a9fd6", "#5b6cf0", "#b95ce0")
HEAT_RAMP = ("#2b2559", "#3b5aa3", "#3497a9", "#6fd0b0", "#d5f0d5")
_SEVERITY_COLOURS = {"critical": CRITICAL, "warning": WARNING}

# Marks are drawn at these fractions of the figure's height.
TOP_MARK_HEIGHT = 0.975
BOTTOM_MARK_HEIGHT = 0.025
_MAX_NONFINITE_MARKS = 40
_MAX_RESTART_MARKS = 20
_X_TICKS = 8
# If a label needs more room than these pixels, Plotly widens the margin, and draws the whole chart again.
# That nearly doubles the time of a chart, so the usual labels must fit.
_MARGINS = {"l": 54, "r": 20, "t": 8, "b": 28}
_BOTTOM_MARGIN_WITH_TITLE = 36
# These d3 formats are for hover texts. A logged scalar shows every figure that a float32 has.
SCALAR_FORMAT = ",.7~g"
STATISTIC_FORMAT = ",.5~g"


class FindingMark(NamedTuple):
    """The step at which a finding began, which a chart marks with a vertical line."""

    step: float
    severity: str
    title: str


class OwnAxis(NamedTuple):
    """The range of an x axis that shows something other than the job's steps, such as tokens."""

    first: float
    last: float
    # Some x values and their steps, with which a zoom is turned into steps. It is None if the x values fall.
    zoom_table: tuple[list[float], list[int]] | None


@dataclass(frozen=True)
class StepAxis:
    """The x axis that the charts of a page share. With `own`, its marks are at x values, and not at steps."""

    # This text names what is in view. Traces that a viewer has hidden stay hidden until it changes.
    subject: str
    last_step: int | None
    zoom: StepRange = ALL_STEPS
    restarts: Sequence[float] = ()
    findings: Sequence[FindingMark] = ()
    smoothing: float = 0.0
    clock: Clock | None = None  # With a clock, the axis shows time in place of steps.
    label: str = ""  # This says what the x values are. By default they are steps.
    own: OwnAxis | None = None


def ramp_colour(ramp: Sequence[str], fraction: float) -> str:
    """Interpolate a colour on a ramp. The fraction 0 gives the first colour, and 1 gives the last."""
    channels = np.array([list(bytes.fromhex(colour[1:])) for colour in ramp]).T
    stops = np.linspace(0, 1, len(ramp))
    return "#" + bytes(round(np.interp(fraction, stops, channel)) for channel in channels).hex()


def with_opacity(colour: str, opacity: float) -> str:
    """Turn a colour of the form `#rrggbb` into a translucent one."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def escape_text(text: str) -> str:
    """Escape a user's text, which Plotly would otherwise read as HTML.

    Pass the result as data or as `meta`. Never put it into a hover template, where `%{...}` is expanded.
    """
    return html.escape(text, quote=False)


def step_template() -> str:
    """Return the part of a hover template that shows the step."""
    return _("step {step}").format(step="%{x:,d}")


def cell_edges(steps: Integers) -> Floats:
    """Return the edges of a heat map's columns.

    Two columns meet halfway between their steps. The outer columns end just past the first and the last step.
    """
    overhang = np.diff(steps).min() / 2 if len(steps) > 1 else 0.5
    midpoints = steps[:-1] / 2 + steps[1:] / 2
    return np.concatenate([[steps[0] - overhang], midpoints, [steps[-1] + overhang]])


def make_figure(traces: list[Trace], **layout: Any) -> Figure:
    """Build a figure in the dashboard's style. The keyword arguments override its layout."""
    axis_defaults = {
        "gridcolor": with_opacity(MUTED, 0.18),
        "zeroline": False,
        "ticks": "",
        "fixedrange": True,
        "exponentformat": "e",
        "automargin": True,
        "ticklabelstandoff": 4,
        "labelalias": {"0e+0": "0", "1e+0": "1", "1e+1": "10", "1e+2": "100"},
    }
    defaults = {
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "system-ui, sans-serif", "size": 11, "color": MUTED},
        "margin": dict(_MARGINS),
        "separators": f".{formats.thousands_mark()}",
        "showlegend": False,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "itemwidth": 30},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "#1d2130", "bordercolor": "#1d2130", "font": {"color": "#fff", "size": 12}},
        "shapes": [],
        "annotations": [],
    }
    layout["xaxis"] = axis_defaults | {"showgrid": False} | layout.get("xaxis", {})
    # The highest label always fits into the top margin, but Plotly would add a gap above it.
    layout["yaxis"] = axis_defaults | {"automargin": "left+right"} | layout.get("yaxis", {})
    return {"data": traces, "layout": defaults | layout}


def make_step_figure(traces: list[Trace], axis: StepAxis, steps: Integers, **layout: Any) -> Figure:
    """Build a figure that has steps on its x axis, can be zoomed, and marks restarts and findings.

    The figure keeps the axis's clock under the key "clock", where `time_axis.apply_time_axis` finds it.
    """
    first, last = _visible_steps(axis, steps)
    margin = (last - first) * 0.01
    x_axis = {
        "range": [first - margin, last + margin],
        "fixedrange": False,
        "exponentformat": "SI",
        "nticks": _X_TICKS,
        "title": {"text": escape_text(axis.label or _("step")), "standoff": 2, "font": {"size": 10}},
    }
    if last - first < _X_TICKS and not axis.own:
        x_axis["dtick"] = 1  # Plotly would put ticks between the steps.
    figure = make_figure(traces, xaxis=x_axis, uirevision=f"{axis.subject} {axis.zoom}", **layout)
    figure["clock"] = axis.clock
    figure["layout"]["margin"]["b"] = _BOTTOM_MARGIN_WITH_TITLE
    figure["layout"]["legend"]["uirevision"] = axis.subject
    if axis.own:
        figure["layout"]["xaxis"]["fixedrange"] = axis.own.zoom_table is None
        figure["layout"]["meta"] = {"clock": axis.own.zoom_table}

    for step in axis.restarts[-_MAX_RESTART_MARKS:]:
        if first <= step <= last:
            label = _("restart") if step == axis.restarts[-1] else ""
            add_vertical_line(figure, step, MUTED, label, at_top=False)

    # Only the first finding gets a label. On a heat map, no label would be readable.
    is_heat_map = any(trace.get("type") == "heatmap" for trace in traces)
    visible_findings = [finding for finding in axis.findings if first <= finding.step <= last]
    for index, finding in enumerate(visible_findings):
        colour = _SEVERITY_COLOURS.get(finding.severity, MUTED)
        label = finding.title if index == 0 and not is_heat_map else ""
        add_vertical_line(figure, finding.step, colour, label, prefer_left=True)
    return figure


def name_axis_in_hovers(figure: Figure, axis: StepAxis) -> None:
    """Make the hover texts of a finished figure name its own axis, in place of the step."""
    if not axis.own:
        return
    label = escape_text(axis.label).replace("%", "&#37;")  # A template would expand `%{...}`.
    for trace in figure["data"]:
        if "hovertemplate" in trace:
            number = "%{x:,d}" if trace["x"].dtype.kind == "i" else f"%{{x:{SCALAR_FORMAT}}}"
            trace["hovertemplate"] = trace["hovertemplate"].replace(step_template(), f"{label} {number}")


def _visible_steps(axis: StepAxis, steps: Integers) -> tuple[float, float]:
    if axis.own:
        first, last, _zoom_table = axis.own
        return (first, last) if first < last else (first, first + max(abs(first) / 10, 1))
    if axis.zoom != ALL_STEPS:
        return axis.zoom
    first = int(steps[0]) if len(steps) else 0
    last_drawn = int(steps[-1]) if len(steps) else 0
    return first, max(last_drawn, axis.last_step or 0, first + 1)


def add_vertical_line(
    figure: Figure, step: float, colour: str, label: str, *, at_top: bool = True, prefer_left: bool = False
) -> None:
    """Add a dotted line at a step. Its label moves to the other side if the preferred side has no room."""
    layout = figure["layout"]
    style = {"color": colour, "width": 1, "dash": "dot"}
    layout["shapes"].append(
        {"type": "line", "line": style, "x0": step, "x1": step, "y0": 0, "y1": 1, "yref": "paper"}
    )
    if not label:
        return
    first, last = layout["xaxis"]["range"]
    fraction_needed_on_left = 0.2 if prefer_left else 0.7
    is_on_left = step - first > (last - first) * fraction_needed_on_left
    layout["annotations"].append(
        {
            "x": step,
            "y": 0.93 if at_top else 0,
            "yref": "paper",
            "yanchor": "top" if at_top else "bottom",
            "xanchor": "right" if is_on_left else "left",
            "showarrow": False,
            "text": escape_text(label),
            "font": {"color": colour, "size": 11},
        }
    )


def add_marks(
    figure: Figure, steps: Integers, texts: Sequence[str], colour: str, symbol: str, height: float
) -> None:
    """Add marks for values that the y axis cannot show. `height` is a fraction of the figure's height."""
    if not len(steps):
        return
    figure["layout"]["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    figure["data"].append(
        {
            "x": steps,
            "y": compact(np.full(len(steps), height)),
            "yaxis": "y2",
            "mode": "markers",
            "marker": {"color": colour, "symbol": symbol, "size": 7},
            "text": [escape_text(text) for text in texts],
            "hovertemplate": f"%{{text}}<br>{step_template()}<extra></extra>",
            "showlegend": False,
        }
    )


def mark_nonfinite(figure: Figure, steps: Integers, texts: Sequence[str], label: str) -> None:
    """Mark the steps that have NaN or infinity. The first also gets a vertical line with `label`."""
    if not len(steps):
        return
    # Many marks would cover the chart, so split the axis into segments and draw one mark for each.
    first, last = figure["layout"]["xaxis"]["range"]
    has_few = len(steps) <= _MAX_NONFINITE_MARKS
    segments = steps if has_few else steps * _MAX_NONFINITE_MARKS // (last - first)
    _segments, indices = np.unique(segments, return_index=True)
    add_marks(figure, steps[indices], [texts[index] for index in indices], CRITICAL, "x", TOP_MARK_HEIGHT)
    add_vertical_line(figure, steps[0].item(), CRITICAL, label)


def log_ticks(low: float, high: float, unit: str) -> dict[str, Any]:
    """Return the settings of a logarithmic axis from `10**low` to `10**high`, with a few round ticks."""
    powers = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low) / 4))
    # Try finer and finer ticks, until at least two lie in the range.
    for mantissas in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7)):
        candidates = [mantissa * 10.0**power for power in powers for mantissa in mantissas]
        ticks = [tick for tick in candidates if low <= math.log10(tick) <= high]
        if len(ticks) > 1:
            break
    return {
        "range": [low, high],
        "tickvals": ticks,
        "ticktext": [f"{formats.number(tick)} {unit}" for tick in ticks],
    }
