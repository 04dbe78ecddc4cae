"""Writes a session as one HTML file that needs no server, from the pages' cards without their controls."""

import base64
import json
import re
from collections.abc import Mapping
from html import escape
from importlib.resources import files
from io import BytesIO
from typing import Any, NamedTuple

import msgspec
from dash import html
from flask import Blueprint, Response, request, send_file

from dashtrain.core.names import make_file_stem, natural_key
from dashtrain.core.records import Labels
from dashtrain.dashboard import formats
from dashtrain.dashboard.asset_files import assets_folder
from dashtrain.dashboard.components import cards, key_scalars, tables
from dashtrain.dashboard.context import Context, Subject, open_subject
from dashtrain.dashboard.i18n import _, language
from dashtrain.dashboard.pages import layer, overview, signals, system, workers
from dashtrain.dashboard.shell.page import Page
from dashtrain.dashboard.shell.polling import encode_json
from dashtrain.dashboard.view import View
from dashtrain.errors import NotFound
from dashtrain.server.auth.roles import needs
from dashtrain.server.work_lock import heavy_work_lock

MAX_LAYER_SECTIONS = 3
MAX_OTHER_SCALARS = 300
_MAX_FILE_NAME = 100
# The report leaves out elements of these classes.
_OMITTED_CLASSES = {"controls", "filter", "link", "preloader", "unseen"}
_DRAW_SCRIPT = """(async () => {
  for (const [index, plot] of document.querySelectorAll(".plot").entries()) {
    const { data, layout } = FIGURES[index];
    const place = plot.appendChild(document.createElement("div"));
    Plotly.newPlot(place, data, layout, { displayModeBar: false, responsive: true });
    if (index % 10 === 9) await new Promise((resume) => setTimeout(resume)); // The browser can paint now.
  }
})();"""
_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)


class _Section(NamedTuple):
    """A skeleton of Dash components, and the contents of its slots by their ids."""

    skeleton: Any
    slots: Mapping[str, Any]


def report_routes(context: Context) -> Blueprint:
    """Return the route that serves the report for download."""
    routes = Blueprint("report", __name__)

    @routes.get("/train/report.html")
    @needs("viewer")
    def report() -> Response:
        view = View({name: request.args[name] for name in ("session", "worker") if name in request.args})
        with heavy_work_lock(), open_subject(context, view) as subject:
            if subject is None:
                raise NotFound("There is no session yet.")
            page = render_html(subject)
            file_name = make_file_stem(f"{subject.session.row.name[:_MAX_FILE_NAME]} report")
        return send_file(BytesIO(page.encode()), as_attachment=True, download_name=f"{file_name}.html")

    return routes


def render_html(subject: Subject) -> str:
    """Return the report on one worker of a session, in the viewer's language."""
    figures: list[Any] = []
    body = "".join(
        _to_html(_to_plain_data(section.skeleton), _to_plain_data(section.slots), figures)
        for section in _render_sections(subject)
    )
    title = subject.session.row.name
    plotly_script = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    figures_json = json.dumps(figures).replace("<", "\\u003c")  # A user's text must not end the script.
    return (
        f'<!DOCTYPE html>\n<html lang="{language()}"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_SECURITY_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)} · dashtrain</title><style>{_read_stylesheet()}</style></head>"
        f'<body><main class="report">{body}</main><script>{plotly_script}</script>'
        f"<script>const FIGURES = {figures_json};\n{_DRAW_SCRIPT}</script></body></html>\n"
    )


def _render_sections(subject: Subject) -> list[_Section]:
    sections = [_render_heading(subject), _render_page(subject, None, overview.PAGE)]
    sections += _render_layers(subject)
    sections += _render_other_scalars(subject)
    if signals.has_transformer_signals(subject):
        sections.append(_render_page(subject, _("Signals"), signals.PAGE))
    links_to_workers = any(finding.page == "workers" for finding in subject.findings)
    if subject.session.row.workers > 1 or links_to_workers:
        sections.append(_render_page(subject, _("Workers"), workers.PAGE))
    sections.append(_render_page(subject, _("System"), system.PAGE))
    return sections


def _render_heading(subject: Subject) -> _Section:
    row = subject.session.row
    details = [
        row.id,
        _("worker {name}").format(name=subject.data.worker.name),
        formats.timestamp(row.started),
    ]
    children = [
        html.H1(row.name),
        tables.status_badge(row.status),
        html.P(" · ".join(details), className="hint"),
    ]
    labels = subject.context.catalog.list_labels().get(row.id, Labels())
    if labels.tags:
        children.append(html.Span([html.Span(tag, className="tag") for tag in labels.tags], className="tags"))
    if labels.note:
        children.append(html.P(labels.note, className="session-note"))
    return _Section(html.Div(children, className="heading"), {})


def _render_other_scalars(subject: Subject) -> list[_Section]:
    """Render the scalars that the overview does not draw."""
    names = sorted(set(subject.scalars) - key_scalars.choose(subject).drawn, key=natural_key)
    if not names:
        return []
    children: list[Any] = [html.H2(_("Metrics"))]
    if len(names) > MAX_OTHER_SCALARS:
        note = _("Showing {shown} of {count}. dashtrain export writes all of them.")
        note = note.format(shown=MAX_OTHER_SCALARS, count=formats.count(len(names)))
        children.append(html.P(note, className="note"))
    axis = cards.step_axis(subject)
    children += key_scalars.render_single_scalars(subject, axis, names[:MAX_OTHER_SCALARS])
    return [_Section(html.Div(children, className="page"), {})]


def _render_page(subject: Subject, title: str | None, page: Page) -> _Section:
    heading = html.H2(title) if title else None
    slots = {id: children for (id, _property), children in page.render(subject).items()}
    return _Section(html.Div([heading, *page.skeleton(subject.view)], className="page"), slots)


def _render_layers(subject: Subject) -> list[_Section]:
    """Render the first few layers that the findings name as their evidence."""
    graph = subject.data.read_graph()
    vertices = {vertex.name: vertex for vertex in graph.vertices}
    evidence_layers = dict.fromkeys(finding.evidence.get("layer") for finding in subject.findings)
    names = [name for name in evidence_layers if name and name in vertices]
    sections = []
    for name in names[:MAX_LAYER_SECTIONS]:
        heading = html.H2(_("Evidence in {layer}").format(layer=name))
        skeleton = html.Div([heading, *layer.skeleton()], className="page")
        sections.append(_Section(skeleton, layer.render(subject, graph, vertices[name])))
    return sections


def _to_plain_data(components: Any) -> Any:
    return msgspec.json.decode(encode_json(components))


def _to_html(node: Any, slots: Mapping[str, Any], figures: list[Any]) -> str:
    """Turn Dash components, given as plain data, into HTML, and append their figures to `figures`.

    Only text, tooltips, classes and the dashboard's own inline styles get into the HTML.
    """
    if node is None:
        return ""
    if isinstance(node, list):
        return "".join(_to_html(child, slots, figures) for child in node)
    if not isinstance(node, dict):
        return escape(str(node))

    props = node["props"]
    tag = node["type"].lower()
    classes = props.get("className", "")
    if tag == "graph":
        figures.append(props["figure"])
        return '<div class="plot"></div>'
    if tag == "button" and "link" in classes and props.get("aria-pressed"):
        # This button is a worker's name in the table of workers, so its text must stay.
        return _to_html(props["children"], slots, figures)
    is_control = node["namespace"] != "dash_html_components" or tag in ("button", "a")
    if is_control or not _OMITTED_CLASSES.isdisjoint(classes.split()):
        return ""

    style = ";".join(f"{name}:{value}" for name, value in props.get("style", {}).items())
    attributes = f'class="{escape(classes)}" style="{escape(style)}"'
    if "title" in props:  # This has the whole of a shortened name.
        attributes += f' title="{escape(props["title"])}"'
    if tag == "details":
        attributes += " open"
    children = slots.get(props.get("id", ""), props.get("children"))
    return f"<{tag} {attributes}>{_to_html(children, slots, figures)}</{tag}>"


def _read_stylesheet() -> str:
    """Return the dashboard's stylesheet, with its icons embedded."""

    def embed_icon(url: re.Match[str]) -> str:
        icon = base64.b64encode((assets_folder() / url[1].removeprefix("../")).read_bytes()).decode()
        return f'url("data:image/svg+xml;base64,{icon}")'

    paths = [assets_folder() / "style.css", *sorted(assets_folder().glob("pages/*.css"))]
    stylesheet = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    return re.sub(r'url\("([^"]+\.svg)"\)', embed_icon, stylesheet)
