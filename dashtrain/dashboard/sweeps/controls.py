"""The menu of columns, and the buttons that `assets/pages/sessions.js` acts on."""

import json
from typing import Any

from dash import html

from dashtrain.core.names import natural_key
from dashtrain.dashboard import formats
from dashtrain.dashboard.components import widgets
from dashtrain.dashboard.i18n import _, ngettext
from dashtrain.dashboard.sweeps.selection import MAX_COLUMNS, Selection, column_label, statistic_label
from dashtrain.dashboard.view import View
from dashtrain.query import configs
from dashtrain.query.sweeps import columns
from dashtrain.query.sweeps.columns import CONFIG, Column

MAX_OFFERED = 30  # The menu lists this many metrics, and as many config keys.


def sweep_button(
    label: Any, style: str, action: str, arguments: dict[str, str], **attributes: Any
) -> widgets.Element:
    """Return a button that runs an action of `sessions.js`, which works from the URL at the click."""
    attributes["data-sweep"] = json.dumps({"action": action, **arguments})
    return widgets.element("Button", label, className=style, **attributes)


def term_button(label: Any, style: str, term: str, **attributes: Any) -> widgets.Element:
    """Return a button that adds a term to the filter, or removes it if it is there."""
    return sweep_button(label, style, "toggleTerm", {"term": term}, **attributes)


def column_menu(view: View) -> html.Details:
    """Return the menu. Only its slots are ever replaced, so its search box keeps the focus."""
    search = widgets.text_filter(view, "offer", _("Find a metric or a config key"))
    summary = html.Summary(
        [_("Columns"), html.Span(id="sessions-unseen", className="hint")], className="switch"
    )
    popup = html.Div([search, html.Div(id="sessions-offers")], className="popup")
    return html.Details([summary, popup], id="sessions-columns", className="menu")


def describe_unseen_keys(selection: Selection) -> str | None:
    """Say how many config keys differ between the matches, but have no column."""
    keys = [key for key in selection.differing_keys if not configs.identifies_run(key)]
    count = sum(Column(CONFIG, key) not in selection.columns for key in keys)
    if not count:
        return None
    text = ngettext("{count} more key differs", "{count} more keys differ", count)
    return text.format(count=formats.count(count))


def render_offers(selection: Selection) -> html.Div:
    """Return the menu's metrics and config keys. A search looks through those of all sessions."""
    search = selection.view.text_or_empty("offer").strip().casefold()
    if search:
        metrics = selection.table.metric_names
        keys = selection.table.config_keys
    else:
        metrics = selection.sampled_metrics
        keys = list({key: None for config in selection.sampled_configs for key in config})
    # A column that is in view is always offered, so that it can be removed. Other rows keep their places.
    chosen_metrics = [column.name for column in selection.columns if column.kind in columns.STATISTICS]
    chosen_keys = [column.name for column in selection.columns if column.kind == CONFIG]
    metrics = [name for name in sorted(metrics, key=natural_key) if search in name.casefold()]
    keys = [key for key in dict.fromkeys([*selection.differing_keys, *keys]) if search in key.casefold()]
    has_more = max(len(metrics), len(keys)) > MAX_OFFERED
    metrics = list(dict.fromkeys(metrics[:MAX_OFFERED] + ([] if search else chosen_metrics)))
    keys = list(dict.fromkeys(keys[:MAX_OFFERED] + ([] if search else chosen_keys)))

    def toggle(column: Column, label: str, style: str) -> widgets.Element:
        attributes = {"aria-pressed": str(column in selection.columns).lower(), "title": column_label(column)}
        return sweep_button(label, style, "toggleColumn", {"column": column.id}, **attributes)

    def render_metric(name: str) -> widgets.Element:
        buttons = [toggle(Column(kind, name), statistic_label(kind), "switch") for kind in columns.STATISTICS]
        return widgets.element("Div", [html.Span(name), *buttons], className="offer", role="group")

    sections: list[Any] = []
    if not search:
        sections.append(toggle(columns.LOSS, _("Last loss"), "switch"))
    if metrics:
        sections += [html.H3(_("Metrics")), *map(render_metric, metrics)]
    if keys:
        buttons = [toggle(Column(CONFIG, key), key, "switch") for key in keys]
        sections += [html.H3(_("Config")), widgets.element("Div", buttons, className="keys")]
    notes = []
    if not sections:
        notes.append(_("Nothing matches."))
    if has_more:
        notes.append(_("There are more. Type a part of a name to find them."))
    if len(selection.columns) >= MAX_COLUMNS:
        notes.append(_("At most {count} columns can be chosen.").format(count=MAX_COLUMNS))
    sections += [html.P(note, className="hint") for note in notes]
    if selection.view.text("columns") is not None:
        sections.append(widgets.query_button(_("Reset the columns"), {"columns": None}, "switch reset"))
    # The script starts from these columns while the URL names none.
    state = {"columns": [column.id for column in selection.columns], "most": MAX_COLUMNS}
    data: dict[str, Any] = {"data-columns": json.dumps(state)}
    return html.Div(sections, **data)
