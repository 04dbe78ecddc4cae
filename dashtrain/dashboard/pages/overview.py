"""The overview page, which shows the findings and the few charts that support them."""

from typing import Any

from dash import html

from dashtrain.dashboard import formats
from dashtrain.dashboard.components import cards, coverage, findings, key_scalars, tables, widgets
from dashtrain.dashboard.components.guides import guides, why_absent
from dashtrain.dashboard.components.second_pass import note_on_second_pass
from dashtrain.dashboard.context import Subject
from dashtrain.dashboard.figures.base import StepAxis
from dashtrain.dashboard.figures.heat_map import heat_figure
from dashtrain.dashboard.figures.layers import MAX_LINES, depth_figure
from dashtrain.dashboard.i18n import _, ngettext
from dashtrain.dashboard.pages import signals
from dashtrain.dashboard.shell.page import Page, fill_slots, slot_targets
from dashtrain.dashboard.shell.polling import Parts
from dashtrain.dashboard.view import View
from dashtrain.query import configs
from dashtrain.query.lines import Lines
from dashtrain.query.overview import Trends, read_performance, read_throughput, read_trends
from dashtrain.query.report_gaps import find_long_gap

MAX_CONFIG_ROWS = 200
_MAX_UNTHROTTLED_SCALARS = 4
_LAYER_BUCKETS = 128  # The charts of layers are small, and have many lines.
# Every key is a slot, a guide and a field of `Trends`. Its value is the kind of tensor that the chart shows.
_LAYER_CHARTS = {
    "ratios": "updates",
    "gradients": "gradients",
    "updates": "updates",
    "activations": "activations",
}
_SLOTS = (
    *("notices", "to-report", "return", "loss", "ratios", "heat", "activations", "gradients", "updates"),
    *("model-table", "performance", "throughput", "scalars", "config", "report-gap", "to-transformer"),
    *coverage.SLOTS,
)


def _skeleton(view: View) -> list[Any]:
    return [
        html.H1(_("Overview"), className="unseen"),
        widgets.chart_preloader(),
        html.Div(id="notices", className="notices"),
        coverage.skeleton(),
        html.Div(id="to-report", className="controls"),
        widgets.slot("return", "half tall earnings"),
        widgets.slot("loss", "half tall loss"),
        widgets.slot("ratios", "half tall ratios"),
        html.Div(id="report-gap", className="notices"),
        widgets.slot("heat", "tall by-layer"),
        html.Div(id="scalars", className="page"),
        html.Div(
            [
                html.H2(_("By layer")),
                html.Span(id="to-transformer", className="hint"),
                widgets.text_filter(view, "layers", _("Filter layers")),
            ],
            className="heading if-followed",
        ),
        *(widgets.slot(name, "third") for name in ("activations", "gradients", "updates")),
        *(widgets.slot(name, "third") for name in ("model-table", "performance", "throughput")),
        html.Div(id="config", className="page"),
    ]


def _render(subject: Subject) -> Parts:
    data = subject.data
    axis = cards.step_axis(subject)
    performance = read_performance(subject.session.row, data)
    chosen = key_scalars.choose(subject)
    contents: dict[str, Any] = {
        "notices": _notices(subject) + cards.axis_notices(subject.view, axis),
        "to-report": _report_link(subject),
        "return": key_scalars.render_return(subject, axis, chosen),
        "loss": key_scalars.render_loss(subject, axis, chosen),
        "model-table": widgets.card(_("Model"), widgets.table(_model_rows(performance.model))),
        "performance": widgets.card(_("Performance"), widgets.table(tables.performance_rows(performance))),
        "throughput": _throughput_card(subject, axis),
        "config": _config_section(data.read_facts("config")),
        "report-gap": _gap_notices(subject),
        "to-transformer": signals.render_link(subject),
        **coverage.render(subject),
    }
    contents |= subject.render_per_report("layers", axis, lambda: _layer_cards(subject, axis))

    def render_scalars() -> dict[str, Any]:
        return {"scalars": key_scalars.render_others(subject, axis, chosen)}

    if len(subject.scalars) > _MAX_UNTHROTTLED_SCALARS:
        contents |= subject.render_throttled("scalars", render_scalars)
    else:
        contents |= render_scalars()
    return fill_slots(contents)


def _notices(subject: Subject) -> list[Any]:
    worker = subject.data.worker
    notices = findings.verdict(subject)
    if worker.status == "lost" and not _is_named_as_killed(subject):
        message = _("This worker went silent without finishing. It may have been killed.")
        notices.append(widgets.notice("warning", message))
    if worker.dropped:
        message = ngettext(
            "{count} value or report could not be recorded. The job's console says why.",
            "{count} values and reports could not be recorded. The job's console says why.",
            worker.dropped,
        )
        notices.append(widgets.notice("warning", message.format(count=formats.count(worker.dropped))))
    return notices


def _is_named_as_killed(subject: Subject) -> bool:
    killings = [finding for finding in subject.findings if finding.rule == "killed" and finding.is_ongoing]
    return any(subject.data.worker.name in finding.evidence.get("workers", ()) for finding in killings)


def _gap_notices(subject: Subject) -> list[Any]:
    """Say so if the layer charts leave out a large part of the job, and say why."""
    gap = find_long_gap(subject.data)
    if gap is None:
        return []
    steps = {"first": formats.count(gap.first_step), "last": formats.count(gap.last_step)}
    where = _("Reports are sparse. The longest gap in the layer charts is between steps {first} and {last}.")
    if gap.report_cost_steps is None:
        why = _("The job has not asked for more. StatsConfig(every=...) sets the interval.")
    else:
        why = _(
            "One report takes {factor} times as long as a step, and the budget allows no more. "
            "Raise StatsConfig(overhead=...), or record fewer tensors."
        ).format(factor=formats.number(gap.report_cost_steps))
    return [widgets.notice("info", where.format_map(steps), " ", why)]


def _layer_cards(subject: Subject, axis: StepAxis) -> dict[str, list[Any]]:
    data = subject.data
    trends = read_trends(data, subject.sampling(_LAYER_BUCKETS), data.read_graph(), all_if_no_weights=True)
    absent = data.read_facts("absent")
    contents = {
        chart: _depth_card(subject, axis, chart, getattr(trends, chart), absent) for chart in _LAYER_CHARTS
    }
    if not absent and all(getattr(trends, chart).is_empty for chart in _LAYER_CHARTS):
        # All cards would give the same reason for being empty, so show only the first.
        return {chart: [] for chart in (*_LAYER_CHARTS, "heat")} | {"ratios": contents["ratios"]}
    return contents | {"heat": _heat_card(subject, axis, trends, absent)}


def _why_empty(chart: str, all_lines: Lines, absent: dict[str, str]) -> str:
    if not all_lines.is_empty:
        return _("No layer matches the filter.")
    reason = absent.get(_LAYER_CHARTS[chart])
    if not reason and chart == "ratios":  # A ratio needs the parameters as well as the updates.
        reason = absent.get("parameters")
    return why_absent(reason)


def _depth_card(
    subject: Subject, axis: StepAxis, chart: str, all_lines: Lines, absent: dict[str, str]
) -> list[Any]:
    guide = guides()[chart]
    lines = all_lines.matching(subject.view.text_or_empty("layers"))
    if lines.is_empty:
        return cards.empty_card(guide, _why_empty(chart, all_lines, absent))
    # Depths count all layers, so that the filter does not change a layer's colour.
    last_index = max(len(all_lines.names) - 1, 1)
    depth_by_name = {name: index / last_index for index, name in enumerate(all_lines.names)}
    depths = [depth_by_name[name] for name in lines.names]
    footer: list[Any] = [widgets.ramp_legend("depth", _("first layer"), _("last"))]
    if len(lines.names) > MAX_LINES:
        note = _("Band: all {count}. Lines: those that stand out.").format(count=len(lines.names))
        footer.append(html.Span(note))
    elif lines.reduced:
        footer.append(html.Span(_("Extremes of nearby reports. Zoom in for each one.")))
    if chart == "activations":
        footer.append(note_on_second_pass(subject.data))
    return cards.chart_card(
        subject,
        chart,
        guide,
        lambda log: depth_figure(lines, depths, axis, log=log, is_ratio=chart == "ratios"),
        cards.csv_link(subject, "tensors", kind=_LAYER_CHARTS[chart]),
        log=True,
        clicks="layer",
        footer=footer,
    )


def _heat_card(subject: Subject, axis: StepAxis, trends: Trends, absent: dict[str, str]) -> list[Any]:
    guide = guides()["layers"]
    labels = {
        "ratios": _("Ratio"),
        "gradients": _("Gradient"),
        "updates": _("Update"),
        "activations": _("Activation"),
    }
    recorded_first = sorted(labels, key=lambda chart: getattr(trends, chart).is_empty)
    chart = subject.view.choice("heat", recorded_first)
    controls = [widgets.segments("heat", labels, chart)]
    all_lines: Lines = getattr(trends, chart)
    lines = all_lines.matching(subject.view.text_or_empty("layers"))
    if lines.is_empty:
        reason = _why_empty(chart, all_lines, absent)
        return widgets.card(guide.title, widgets.empty(reason), hint=guide.hint, controls=controls)
    body = widgets.graph("heat", heat_figure(lines, axis), clicks="layer")
    csv = cards.csv_link(subject, "tensors", kind=_LAYER_CHARTS[chart])
    return widgets.card(guide.title, body, hint=guide.hint, controls=controls, csv=csv)


def _model_rows(model: dict[str, Any]) -> tables.Rows:
    return [
        *tables.model_rows(model),
        (_("Trainable"), formats.count(model.get("trainable"))),
        (_("Backend"), model.get("backend", "")),
        (_("Data type"), model.get("dtype", "")),
    ]


def _throughput_card(subject: Subject, axis: StepAxis) -> list[Any]:
    guide = guides()["throughput"]
    column, curve = read_throughput(subject.data, subject.sampling(_LAYER_BUCKETS))
    if not len(curve.steps):
        return cards.empty_card(guide, _("Rates come with reports, if StatsConfig.performance is on."))
    title = _("Examples a second") if column == "examples_per_second" else _("Steps a second")
    csv = cards.csv_link(subject, "reports")
    return cards.scalar_card(
        subject, axis, "throughput", guide._replace(title=title), curve, csv, from_zero=True
    )


def _report_link(subject: Subject) -> html.A:
    query = View({}).link_query(session=subject.session.row.id, worker=subject.data.worker.name)
    return html.A(
        _("Report"),
        href=subject.context.path("/train/report.html") + query,
        download="",
        title=_("Save the findings and the charts as one HTML file, which needs no server."),
        className="switch saves",
    )


def _config_section(config: dict[str, Any]) -> list[Any]:
    flat_config = configs.flatten_config(config)
    rows = [(key, configs.format_value(flat_config, key)) for key in flat_config]
    if not rows:
        return []
    footer = ""
    if len(rows) > MAX_CONFIG_ROWS:
        footer = _("Showing {shown} of {count}. Reader.info() has all.")
        footer = footer.format(shown=MAX_CONFIG_ROWS, count=len(rows))
    card = widgets.card(_("Configuration"), widgets.table(rows[:MAX_CONFIG_ROWS]), footer=footer)
    return [html.Section(card, className="card columns config")]


PAGE = Page(
    "overview", _skeleton, slot_targets(_SLOTS), _render, label=lambda: _("Overview"), icon="overview"
)
