"""The header of every page: the session and worker dropdowns, the status, and the menus."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from dash import Dash, dcc, html

from dashtrain.dashboard import formats
from dashtrain.dashboard.components import tables, widgets
from dashtrain.dashboard.context import Context, open_subject
from dashtrain.dashboard.i18n import LANGUAGES, _, language, time_zone
from dashtrain.dashboard.shell import account, session_options
from dashtrain.dashboard.shell.idle_polls import IdlePolls
from dashtrain.dashboard.shell.polling import Parts, Snapshot, register_polling
from dashtrain.dashboard.view import View
from dashtrain.errors import DashtrainError
from dashtrain.store.catalog import Survey
from dashtrain.store.scalars.curves import ALL_STEPS
from dashtrain.store.sessions.read import SessionRow, WorkerRow

# The header shows these values while no session is selected.
_WITHOUT_SELECTION: Parts = {
    ("worker", "options"): [],
    ("shown", "data"): None,
    ("status", "children"): None,
    ("updated", "data"): None,
    ("zoom", "children"): None,
}
# One callback fills all targets, because a dropdown forgets a value that arrives before its options.
# The browser copies the dropdowns' values from the store "shown".
_TARGETS = [
    ("chart-options", "children"),
    ("account", "children"),
    ("session", "options"),
    ("problems", "children"),
    *_WITHOUT_SELECTION,
]


class _Selection(NamedTuple):
    """The session in view, all its workers, and the worker in view."""

    session: SessionRow
    workers: list[WorkerRow]
    worker: WorkerRow


def layout(context: Context) -> list[Any]:
    """Return the header's components, whose contents the callback of `register` fills in."""
    not_pressed: dict[str, Any] = {"aria-pressed": "false"}
    chart_options = [
        html.Div(id="chart-options"),
        html.P(_("Steps")),
        widgets.text_filter(View({}), "steps", _("Such as 100-200")),
    ]
    language_links = [
        html.A(
            name,
            href=context.path(f"/setlang/{code}"),
            lang=code,
            className="item current" if code == language() else "item",
        )
        for code, name in LANGUAGES.items()
    ]
    return [
        html.Div([html.Span(className="logo"), html.Span("dashtrain")], className="brand"),
        _dropdown("session", _("Session")),
        _dropdown("worker", _("Worker")),
        html.Div([html.Div(id="status"), html.Span(id="age")], className="state"),
        html.Div(
            [
                html.Div(id="zoom"),
                widgets.menu(_("Chart options"), chart_options, icon="charts", id="chart-menu"),
                widgets.icon_button("pause", _("Pause updates"), **not_pressed),
                widgets.menu(_("Language"), language_links, icon="language", id="language"),
                widgets.icon_button("theme", _("Switch theme")),
                html.Div(id="account"),
            ],
            className="actions",
        ),
    ]


def _dropdown(id: str, label: str) -> html.Div:
    dropdown = dcc.Dropdown(id=id, placeholder=label, **widgets.dropdown_settings())
    return html.Div([html.Label(label, htmlFor=id), dropdown], className=f"picker {id}")


def register(app: Dash, context: Context) -> None:
    """Register the callbacks that keep the header up to date."""

    option_lists = session_options.OptionLists(context)

    @contextmanager
    def open_snapshot(view: View) -> Iterator[Snapshot]:
        survey = context.catalog.survey()
        selection = _read_selection(context, view, survey)
        listed = option_lists.read(survey)
        if listed.survey != survey:
            IdlePolls.ask_again()

        def render() -> Parts:
            return {
                ("chart-options", "children"): _render_chart_options(view),
                ("account", "children"): account.render_controls(context),
                ("session", "options"): session_options.include(
                    listed.options, selection.session if selection else None
                ),
                ("problems", "children"): [widgets.notice("warning", problem) for problem in survey.problems],
                **(_render_selection(view, selection) if selection else _WITHOUT_SELECTION),
            }

        yield Snapshot((listed.survey, survey.problems, selection), render)

    register_polling(
        app, partial(context.read_session_stamp, with_list=True), "header", _TARGETS, open_snapshot
    )


def _read_selection(context: Context, view: View, survey: Survey) -> _Selection | None:
    """Return None if there is no session or it cannot be read. The page below the header then says why."""
    with suppress(DashtrainError), open_subject(context, view, survey) as subject:
        if subject:
            return _Selection(
                subject.session.row, list(subject.session.workers.values()), subject.data.worker
            )
    return None


def _render_chart_options(view: View) -> list[Any]:
    axes = {"step": _("Step"), "relative": _("Time since start"), "wall": _("Time of day")}
    weights = {"0": _("None"), "0.6": "0.6", "0.9": "0.9", "0.99": "0.99"}
    return [
        html.P(_("X axis")),
        widgets.segments("x", axes, view.x_axis),
        html.P(_("Smoothing")),
        widgets.segments("smooth", weights, f"{view.smoothing:g}"),
    ]


def _render_selection(view: View, selection: _Selection) -> Parts:
    session, workers, worker = selection
    status = [tables.status_badge(worker.status)]
    if worker.last_step is not None:
        status.append(html.Span(_("step {step}").format(step=formats.count(worker.last_step))))
    if view.x_axis == "wall":
        status.append(html.Span(_("Times in {zone}").format(zone=time_zone()), className="hint"))

    zoom_out = None
    if view.zoom != ALL_STEPS:
        first, last = map(formats.count, view.zoom)
        label = _("Steps {first}–{last}: zoom out").format(first=first, last=last)
        zoom_out = widgets.query_button(label, {"steps": None}, "button")

    options = []
    for row in workers:
        label = (
            row.name if row.status == session.status else f"{row.name} · {tables.status_label(row.status)}"
        )
        options.append({"label": label, "value": row.name})
    return {
        ("worker", "options"): options,
        ("shown", "data"): {"session": session.id, "worker": worker.name},
        ("status", "children"): status,
        # Send an age and not a time, because the viewer's clock may differ from the server's.
        ("updated", "data"): {"age": max(time.time() - session.updated, 0), "label": _("updated {ago}")},
        ("zoom", "children"): zoom_out,
    }
