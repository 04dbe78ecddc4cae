"""The model page, which shows the graph of the model beside the charts of the selected layer."""

from typing import Any, NamedTuple

import dash_cytoscape
from dash import dcc, html

from dashtrain.core.records import Graph, Kind, Vertex
from dashtrain.dashboard import formats
from dashtrain.dashboard.components import cards, widgets
from dashtrain.dashboard.context import Subject
from dashtrain.dashboard.figures.graph import LayerProblem, make_canvas, value_range
from dashtrain.dashboard.i18n import _
from dashtrain.dashboard.pages import layer
from dashtrain.dashboard.shell.page import Page, fill_slots, slot_targets
from dashtrain.dashboard.shell.polling import Parts, Target
from dashtrain.dashboard.view import View
from dashtrain.diagnosis.wording import layer_label_of
from dashtrain.query.graph_folding import fold
from dashtrain.query.graph_layout import draw
from dashtrain.query.layer import LatestState, read_latest_state


class _Statistic(NamedTuple):
    """A statistic whose latest values can colour the graph."""

    kind: Kind
    column: str


# The viewer colours the graph by one of these statistics. None colours it by the findings.
_COLOURINGS = {
    "health": None,
    "ratio": _Statistic("updates", "ratio"),
    "gradient": _Statistic("gradients", "stdev"),
    "activation": _Statistic("activations", "stdev"),
}
# The dropdown lists this many layers at once, and its search finds the others. See `assets/graph.js`.
MAX_OFFERED_LAYERS = 200
_TARGETS: list[Target] = [
    ("graph", "elements"),
    ("graph", "style"),
    ("graph-colours", "children"),
    ("graph-key", "children"),
    ("layer-choices", "data"),
    ("layer-shown", "data"),
    *slot_targets(layer.SLOTS),
]


def _skeleton(view: View) -> list[Any]:
    graph = dash_cytoscape.Cytoscape(
        id="graph",
        elements=[],
        layout={"name": "preset", "fit": False},
        autoRefreshLayout=False,
        # The canvas is as large as the drawing and the pane scrolls, so text is always at its real size.
        userZoomingEnabled=False,
        userPanningEnabled=False,
        autoungrabify=True,
        autounselectify=True,
        stylesheet=[],
        style={"width": "1px", "height": "1px"},
    )
    search = dcc.Dropdown(
        id="layer-search",
        placeholder=_("Find a layer"),
        search_order="original",
        **widgets.dropdown_settings(),
    )
    pane = [
        html.Div(
            [
                html.Label(_("Find a layer"), htmlFor="layer-search", className="unseen"),
                search,
                html.Div(id="graph-colours"),
            ],
            className="tools",
        ),
        html.Div(graph, id="graph-pane", className="canvas", tabIndex=0),
        html.Footer(id="graph-key"),
    ]
    return [
        html.H1(_("Model"), className="unseen"),
        dcc.Store(id="layer-shown"),
        dcc.Store(id="layer-choices"),
        widgets.chart_preloader(),
        html.Section(pane, className="card graph"),
        html.Div(layer.skeleton(), className="page detail"),
    ]


def _render(subject: Subject) -> Parts:
    other_inputs = (cards.step_axis(subject), subject.findings)
    return subject.render_per_report("model", other_inputs, lambda: _render_parts(subject))


def _render_parts(subject: Subject) -> dict[Target, Any]:
    view = subject.view
    graph = subject.data.read_graph()
    vertex = _find_selected_vertex(graph, view.text("layer"))
    selected_name = vertex.name if vertex else None
    colouring = view.choice("colour", list(_COLOURINGS))
    statistic = _COLOURINGS[colouring]
    state = read_latest_state(subject.data, statistic)
    root = fold(graph, opened=view.integers("open"), shut=view.integers("shut"), selected=view.text("layer"))
    canvas = make_canvas(
        draw(graph, root),
        state,
        by_layer=statistic is not None and statistic.kind == "activations",
        selected=selected_name,
        problems=_problems_by_layer(subject) if statistic is None else {},
    )
    colouring_labels = {
        "health": _("Health"),
        "ratio": _("Ratio"),
        "gradient": _("Gradient"),
        "activation": _("Activation"),
    }
    return {
        ("graph", "elements"): canvas.elements,
        ("graph", "style"): {"width": f"{canvas.width}px", "height": f"{canvas.height}px"},
        ("graph-colours", "children"): widgets.segments("colour", colouring_labels, colouring),
        ("graph-key", "children"): _legend(graph, state) if graph.vertices else None,
        ("layer-choices", "data"): {
            "names": [vertex.name for vertex in graph.vertices],
            "most": MAX_OFFERED_LAYERS,
            "note": _("There are more. Type a part of a name to find them."),
        },
        ("layer-shown", "data"): selected_name,
        **fill_slots(layer.render(subject, graph, vertex)),
    }


def _legend(graph: Graph, state: LatestState) -> list[Any]:
    legend: list[Any] = []
    if limits := value_range(state):
        legend.append(widgets.ramp_legend("heat", *map(formats.number, limits)))
    if any(edge.inferred for edge in graph.edges):
        legend.append(html.Span(_("Dashed edges are inferred.")))
    legend.append(html.Span(_("Click a layer for its charts, a block to fold or unfold it.")))
    return legend


def _problems_by_layer(subject: Subject) -> dict[str, LayerProblem]:
    """Return the first warning or critical finding that still holds in every layer that has one."""
    problems: dict[str, LayerProblem] = {}
    for finding in subject.findings:
        if finding.severity != "info" and finding.end_step is None:
            title = layer_label_of(finding, _)
            for name in finding.layers:
                problems.setdefault(name, LayerProblem(finding.severity, title))
    return problems


def _find_selected_vertex(graph: Graph, name: str | None) -> Vertex | None:
    """Return the vertex with this name. Without a name, prefer the first layer that can be trained."""
    if name is not None:
        return next((vertex for vertex in graph.vertices if vertex.name == name), None)
    return min(
        graph.vertices,
        key=lambda vertex: (not vertex.parameters, "frozen" in vertex.info, vertex.type == "Parameters"),
        default=None,
    )


PAGE = Page("model", _skeleton, _TARGETS, _render, label=lambda: _("Model"), icon="model")
