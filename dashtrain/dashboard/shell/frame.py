"""The frame around every page: the header, the navigation and the router."""

from typing import Any

from dash import ALL, ClientsideFunction, Dash, Input, Output, State, dcc, html

from dashtrain.dashboard.components import widgets
from dashtrain.dashboard.context import Context
from dashtrain.dashboard.i18n import _
from dashtrain.dashboard.pages import (
    compare,
    help,
    media,
    metrics,
    model,
    overview,
    run,
    sessions,
    signals,
    system,
    workers,
)
from dashtrain.dashboard.shell import header
from dashtrain.dashboard.shell.page import Page, StaticPage
from dashtrain.dashboard.shell.polling import polling_stores
from dashtrain.dashboard.view import View
from dashtrain.server.auth.roles import needs

# The navigation lists the pages in this order. The routes and the callbacks also follow from this list.
PAGES: tuple[Page | StaticPage, ...] = (
    overview.PAGE,
    metrics.PAGE,
    media.PAGE,
    model.PAGE,
    signals.PAGE,
    system.PAGE,
    workers.PAGE,
    run.PAGE,
    sessions.PAGE,
    compare.PAGE,
    help.PAGE,
)


def layout(context: Context) -> html.Div:
    """Return the components of the app. The router fills in the page and the navigation."""
    offline_notice = widgets.notice(
        "warning", _("The server cannot be reached. This page goes on by itself when it is back.")
    )
    return html.Div(
        [
            dcc.Location(id="url", refresh=False),
            dcc.Interval(id="tick", interval=int(context.settings.poll_seconds * 1000)),
            *(dcc.Store(id=name) for name in ("shown", "updated", "dark")),
            *polling_stores("header"),
            html.Header(header.layout(context), className="top"),
            html.Nav(id="rail", className="rail"),
            html.Main(
                [
                    html.Div(offline_notice, id="offline"),
                    html.Div(id="problems", className="notices"),
                    html.Div(id="page"),
                ],
                tabIndex=0,
            ),
        ],
        className="app",
    )


def register(app: Dash, context: Context) -> None:
    """Register all callbacks of the app."""

    @app.callback(Output("page", "children"), Input("url", "pathname"), State("url", "search"))
    @needs("viewer")
    def show_page(pathname: str | None, search: str | None) -> list[Any]:
        return _find_page(pathname).layout(View.parse(search))

    @app.callback(Output("rail", "children"), Input("url", "pathname"), Input("url", "search"))
    @needs("viewer")
    def show_navigation(pathname: str | None, search: str | None) -> list[Any]:
        current_page = _find_page(pathname)
        query = View.parse(search).link_query()
        return [
            dcc.Link(
                [html.Span(className=f"icon {page.icon}"), page.label()],
                id=f"to-{page.name}",
                href=context.path(f"/train/{page.name}") + query,
                className="current" if page is current_page else "",
            )
            for page in PAGES
        ]

    header.register(app, context)
    for page in PAGES:
        if isinstance(page, Page):
            page.register(app, context)
    _register_clientside_callbacks(app)


def _find_page(pathname: str | None) -> Page | StaticPage:
    """Return the page that a URL's path names, or else the overview."""
    if pathname:
        name = pathname.rstrip("/").rpartition("/")[2]
        for page in PAGES:
            if page.name == name:
                return page
    return overview.PAGE


def _register_clientside_callbacks(app: Dash) -> None:
    """Connect the controls to the JavaScript functions in `assets/`.

    A control only changes the URL. The server's callbacks then read the URL, and decide what the page shows.
    """

    def bind(function: str, *dependencies: Any, at_start: bool = False) -> None:
        app.clientside_callback(
            ClientsideFunction("dashtrain", function), *dependencies, prevent_initial_call=not at_start
        )

    bind("pickSession", Input("session", "value"))
    bind("pickWorker", Input("worker", "value"))
    bind("pickLayer", Input("layer-search", "value"))
    bind(
        "showSession",
        Input("header-seen", "data"),
        State("shown", "data"),
        State("session", "value"),
        State("worker", "value"),
    )
    layers = [State("layer-choices", "data"), State("layer-shown", "data"), State("layer-search", "value")]
    bind("showLayer", Input("model-seen", "data"), State("layer-search", "search_value"), *layers)
    bind("offerLayers", Input("layer-search", "search_value"), *layers)
    bind("tapNode", Input("graph", "tapNodeData"))
    bind("revealLayer", Input("layer-shown", "data"), State("graph", "elements"))
    bind("graphStyle", Output("graph", "stylesheet"), Input("dark", "data"), at_start=True)
    bind("showAge", Input("updated", "data"))
    bind("typeFilter", Input({"query": ALL}, "value"))
    bind("restoreFilters", Output({"query": ALL}, "value"), Input("url", "search"))
    bind("zoom", Input({"chart": ALL, "zooms": True, "clicks": ALL}, "relayoutData"))
    bind("clickChart", Input({"chart": ALL, "zooms": True, "clicks": ALL}, "clickData"))
