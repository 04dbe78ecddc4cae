"""What surrounds every page: the header with its dropdowns, the navigation rail, and the router."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

from dash import ALL, ClientsideFunction, Dash, Input, Output, State, dcc, html

from dashtrain.errors import DashtrainError
from dashtrain.hosting.roles import needs, visitor
from dashtrain.store.catalog import Survey
from dashtrain.store.curves import ALL_STEPS
from dashtrain.store.sessions import SessionRow, WorkerRow
from dashtrain.web import findings, formats, tables, widgets
from dashtrain.web.context import Context, subject_of
from dashtrain.web.i18n import LANGUAGES, _, language, zone
from dashtrain.web.pages import compare, help, model, overview, sessions, system, workers
from dashtrain.web.polling import Parts, poll, poll_stores, reader_key
from dashtrain.web.view import View

_POLLED = (overview.PAGE, model.PAGE, system.PAGE, workers.PAGE, sessions.PAGE, compare.PAGE)
LAYOUTS: dict[str, Callable[[View], list[Any]]] = {page.name: page.layout for page in _POLLED} | {
    "help": help.layout
}


def layout(context: Context) -> html.Div:
    def picker(name: str, label: str) -> html.Div:
        dropdown = dcc.Dropdown(id=name, placeholder=label, **widgets.dropdown_options())
        return html.Div([html.Label(label, htmlFor=name), dropdown], className=f"picker {name}")

    def action(name: str, label: str, **attributes: Any) -> html.Button:
        return html.Button(
            html.Span(label, className="unseen"), id=name, title=label, className="action", **attributes
        )

    pressed: dict[str, Any] = {"aria-pressed": "false"}
    sign_out = html.Form(action("sign-out", _("Sign out")), action=context.path("/sign-out"), method="post")
    options = [
        html.Div(id="chart-options"),
        html.P(_("Steps")),
        widgets.text_filter(View({}), "steps", _("Such as 100-200")),
    ]
    languages = [
        html.A(
            name,
            href=context.path(f"/setlang/{code}"),
            lang=code,
            className="item" + " current" * (code == language()),
        )
        for code, name in LANGUAGES.items()
    ]
    offline = widgets.notice(
        "warning", _("The server cannot be reached. This page goes on by itself when it is back.")
    )
    header = [
        html.Div([html.Span(className="logo"), html.Span("dashtrain")], className="brand"),
        picker("session", _("Session")),
        picker("worker", _("Worker")),
        html.Div([html.Div(id="status"), html.Span(id="age")], className="state"),
        html.Div(
            [
                html.Div(id="zoom"),
                widgets.menu(_("Chart options"), options, icon="charts", id="chart-menu"),
                action("pause", _("Pause updates"), **pressed),
                widgets.menu(_("Language"), languages, icon="language", id="language"),
                action("theme", _("Switch theme")),
                sign_out if (asker := visitor()) and asker.by_cookie else None,
            ],
            className="actions",
        ),
    ]
    return html.Div(
        [
            dcc.Location(id="url", refresh=False),
            dcc.Interval(id="tick", interval=int(context.settings.poll_seconds * 1000)),
            *(dcc.Store(id=name) for name in ("shown", "updated", "dark")),
            *poll_stores("header"),
            html.Header(header, className="top"),
            html.Nav(id="rail", className="rail"),
            html.Main(
                [
                    html.Div(offline, id="offline"),
                    html.Div(id="problems", className="notices"),
                    html.Div(id="page"),
                ],
                tabIndex=0,
            ),
        ],
        className="app",
    )


def register(app: Dash, context: Context) -> None:
    def page_name(pathname: str | None) -> str:
        name = (pathname or "").rstrip("/").rpartition("/")[2]
        return name if name in LAYOUTS else "overview"

    @app.callback(Output("page", "children"), Input("url", "pathname"), State("url", "search"))
    @needs("viewer")
    def route(pathname: str | None, search: str | None) -> list[Any]:
        return LAYOUTS[page_name(pathname)](View.parse(search))

    @app.callback(Output("rail", "children"), Input("url", "pathname"), Input("url", "search"))
    @needs("viewer")
    def rail(pathname: str | None, search: str | None) -> list[Any]:
        labels = {
            "overview": _("Overview"),
            "model": _("Model"),
            "system": _("System"),
            "workers": _("Workers"),
            "sessions": _("Sessions"),
            "compare": _("Compare"),
            "help": _("Help"),
        }
        return [
            dcc.Link(
                [html.Span(className=f"icon {name}"), label],
                id=f"to-{name}",
                href=context.path(f"/train/{name}") + View.parse(search).search(),
                className="current" if name == page_name(pathname) else "",
            )
            for name, label in labels.items()
        ]

    # The header changes with every step, the list of sessions rarely.
    @lru_cache(maxsize=8)
    def session_list(survey: Survey, _reader: Hashable) -> Parts:
        return _session_list(context, survey)

    @contextmanager
    def header(view: View) -> Iterator[tuple[object, Callable[[], Parts]]]:
        survey, found = context.catalog.survey(), None
        with suppress(DashtrainError), subject_of(context, view, survey) as subject:
            if subject:  # Otherwise the page says what is wrong.
                found = subject.session.row, list(subject.session.workers.values()), subject.data.worker

        def render() -> Parts:
            return {
                ("chart-options", "children"): _chart_options(view),
                **session_list(survey, reader_key()),
                **(_header(view, *found) if found else _NO_HEADER),
            }

        yield (survey, found), render

    # In one callback, since a dropdown forgets a value that arrives before its options.
    poll(
        app,
        context.stamp,
        "header",
        [("chart-options", "children"), ("session", "options"), ("problems", "children"), *_NO_HEADER],
        header,
    )
    for page in _POLLED:
        page.register(app, context)
    _register_browser_side(app)


_NO_HEADER: Parts = {
    ("session", "value"): None,
    ("worker", "options"): [],
    ("worker", "value"): None,
    ("shown", "data"): None,
    ("status", "children"): None,
    ("updated", "data"): None,
    ("zoom", "children"): None,
}


def _chart_options(view: View) -> list[Any]:
    axes = {"step": _("Step"), "relative": _("Time since start"), "wall": _("Time of day")}
    weights = {"0": _("None"), "0.6": "0.6", "0.9": "0.9", "0.99": "0.99"}
    return [
        html.P(_("X axis")),
        widgets.segments("x", axes, view.x_axis),
        html.P(_("Smoothing")),
        widgets.segments("smooth", weights, f"{view.smoothing:g}"),
    ]


def _session_list(context: Context, survey: Survey) -> Parts:
    headlines, where = findings.headlines(context), zone()

    def option(row: SessionRow) -> dict[str, str]:
        name = f"{row.project} / {row.name}" if row.project else row.name
        if row.id in headlines:
            name += f" · {'✕' if headlines[row.id][0] > 1 else '△'} {headlines[row.id][1]}"
        label = f"{name} · {datetime.fromtimestamp(row.started, where):%m-%d %H:%M}"
        label += "" if row.status == "finished" else f" · {tables.status_label(row.status)}"
        return {"label": label, "value": row.id, "search": f"{label} {row.id}"}

    return {
        ("session", "options"): [option(row) for row in reversed(context.catalog.list_sessions())],
        ("problems", "children"): [widgets.notice("warning", problem) for problem in survey.problems],
    }


def _header(view: View, session: SessionRow, workers: list[WorkerRow], worker: WorkerRow) -> Parts:
    status = [html.Span(tables.status_label(worker.status), className=f"badge {worker.status}")]
    if worker.last_step is not None:
        status.append(html.Span(_("step {step}").format(step=formats.count(worker.last_step))))
    if view.x_axis == "wall":
        status.append(html.Span(_("Times in {zone}").format(zone=zone()), className="hint"))
    zoom = None
    if view.zoom != ALL_STEPS:
        first, last = map(formats.count, view.zoom)
        zoom = widgets.choose(
            _("Steps {first}–{last}: zoom out").format(first=first, last=last), {"steps": None}, "button"
        )
    options = [
        {
            "label": row.name
            + ("" if row.status == session.status else f" · {tables.status_label(row.status)}"),
            "value": row.name,
        }
        for row in workers
    ]
    return {
        ("session", "value"): session.id,
        ("worker", "options"): options,
        ("worker", "value"): worker.name,
        ("shown", "data"): {"session": session.id, "worker": worker.name},
        ("status", "children"): status,
        # An age, not a time: the viewer's clock may differ from the server's.
        ("updated", "data"): {"age": max(time.time() - session.updated, 0), "label": _("updated {ago}")},
        ("zoom", "children"): zoom,
    }


def _register_browser_side(app: Dash) -> None:
    """Controls only change the address. What they show comes back from it, through the callbacks above."""

    def bind(function: str, *dependencies: Any, at_start: bool = False) -> None:
        app.clientside_callback(
            ClientsideFunction("dashtrain", function), *dependencies, prevent_initial_call=not at_start
        )

    bind("pickSession", Input("session", "value"), State("shown", "data"))
    bind("pickWorker", Input("worker", "value"), State("shown", "data"))
    bind("pickLayer", Input("layer-search", "value"), State("layer-shown", "data"))
    bind("tapNode", Input("graph", "tapNodeData"))
    bind("revealLayer", Input("layer-shown", "data"), State("graph", "elements"))
    bind("graphStyle", Output("graph", "stylesheet"), Input("dark", "data"), at_start=True)
    bind("showAge", Input("updated", "data"))
    bind("remember", Input("shown", "data"))
    bind("typeFilter", Input({"query": ALL}, "value"))
    bind("restoreFilters", Output({"query": ALL}, "value"), Input("url", "search"))
    bind("zoom", Input({"chart": ALL, "zooms": True, "clicks": ALL}, "relayoutData"))
    bind("clickChart", Input({"chart": ALL, "zooms": True, "clicks": ALL}, "clickData"))
