"""Findings on a page: the verdict, and the link from each to its evidence."""

from typing import Any

from dash import dcc, html

from dashtrain.diagnosis.findings import Finding
from dashtrain.diagnosis.wording import describe, titles
from dashtrain.web import formats, widgets
from dashtrain.web.context import Subject
from dashtrain.web.i18n import _, ngettext

MOST_SHOWN = 3
_AROUND = 20  # Steps on each side of the evidence.


def verdict(subject: Subject) -> list[Any]:
    """The causes, each with its consequences folded under it."""
    if subject.data.worker.last_step is None:
        return []
    notices = [_notice(subject, each) for each in subject.findings if not each.cause]
    if subject.verdict is None:
        return [
            widgets.notice(
                "info", _("The diagnosis failed. The server's console says why; please report it.")
            )
        ]
    if (step := subject.verdict.behind_at) is not None:
        text = _("Reading the history for findings: at step {step}.").format(step=formats.count(step))
        return [*notices[:MOST_SHOWN], widgets.notice("info", text)]
    if not notices:
        text = _("No findings so far.") if subject.data.worker.status == "running" else _("No findings.")
        return [html.P([html.Span(className="icon"), text], className="all-clear", role="status")]
    if rest := notices[MOST_SHOWN:]:
        more = ngettext("{count} more finding", "{count} more findings", len(rest)).format(count=len(rest))
        return [
            *notices[:MOST_SHOWN],
            html.Details([html.Summary(more), html.Div(rest, className="notices")], className="more"),
        ]
    return notices


def about_layer(subject: Subject, layer: str) -> list[Any]:
    """Only the first, so that the charts stay in sight."""
    return [_notice(subject, each, linked=False) for each in subject.findings if layer in each.layers][:1]


def _notice(subject: Subject, finding: Finding, *, linked: bool = True) -> html.Div:
    message, advice = describe(finding, subject.findings, _)
    lines: list[Any] = [
        html.P([html.Strong(message), " ", _evidence_link(subject, finding) if linked else None])
    ]
    below: list[Any] = [html.P(advice)] if linked or not finding.cause else []
    if effects := [each for each in subject.findings if linked and each.cause == finding.id]:
        names = ", ".join(dict.fromkeys(titles(_)[each.rule] for each in effects))
        items = [
            html.Li([describe(each, (), _).message, " ", _evidence_link(subject, each)]) for each in effects
        ]
        below.append(html.Details([html.Summary(_("Led to: {names}").format(names=names)), html.Ul(items)]))
    return html.Div(
        [html.Span(className="icon", title=severity_label(finding.severity)), html.Div([*lines, *below])],
        className=f"notice finding {finding.severity}",
        role="status",
    )


def severity_label(severity: str) -> str:
    return {"info": _("Note"), "warning": _("Warning"), "critical": _("Critical")}[severity]


def _evidence_link(subject: Subject, finding: Finding) -> dcc.Link:
    """To its layer if it has one, zoomed to where it began."""
    broken = next(
        (each for each in subject.findings if each.cause == finding.id and each.rule == "non_finite"), finding
    )
    layer = finding.evidence.get("layer") or broken.evidence.get("layer")
    query = {"session": subject.session.row.id, "worker": subject.data.worker.name}
    if finding.rule == "memory_growth":
        return dcc.Link(
            _("Show the memory"),
            subject.context.path("/train/system") + subject.view.search(**query),
            className="link",
        )
    if finding.rule == "overfitting":
        query["scalars"] = finding.evidence["name"]
    elif finding.rule != "not_learning":
        is_sudden = finding.rule in ("divergence", "non_finite", "loss_spike")
        # A lasting state needs a few reports to show, and they may be far apart.
        last = (
            broken.step if is_sudden else max(finding.evidence.get("held_at", 0), finding.step + 4 * _AROUND)
        )
        query["steps"] = f"{max(finding.step - _AROUND, 0)}-{last + (_AROUND // 2 if is_sudden else _AROUND)}"
    if layer:
        label = _("Show {layer}").format(layer=layer)
        return dcc.Link(
            label,
            subject.context.path("/train/model") + subject.view.search(**query, layer=layer),
            className="link",
        )
    label = (
        _("Zoom to step {step}").format(step=formats.count(finding.step))
        if "steps" in query
        else _("Show the curve")
    )
    return dcc.Link(
        label, subject.context.path("/train/overview") + subject.view.search(**query), className="link"
    )
