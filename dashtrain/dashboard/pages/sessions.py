"""The sessions page: a table and plots in which a viewer finds, ranks, labels and ticks sessions."""

from typing import Any

from dash import dcc, html

from dashtrain.dashboard import formats
from dashtrain.dashboard.components import widgets
from dashtrain.dashboard.context import Subject
from dashtrain.dashboard.editing.form import form_texts
from dashtrain.dashboard.i18n import _, ngettext
from dashtrain.dashboard.shell import permissions, picks
from dashtrain.dashboard.shell.page import Page, fill_slots, slot_targets
from dashtrain.dashboard.shell.polling import Parts
from dashtrain.dashboard.sweeps import controls, plots
from dashtrain.dashboard.sweeps.listing import Listing
from dashtrain.dashboard.sweeps.selection import Selection
from dashtrain.dashboard.view import View

_SLOTS = (
    "sessions-count",
    "sessions-picked",
    "sessions-notices",
    "sessions-switches",
    "sessions-unseen",
    "sessions-offers",
    "sessions-table",
    *plots.SLOTS,
)
_PLOTS_HIDDEN = ("sessions-plots", "hidden")


def _skeleton(view: View) -> list[Any]:
    heading = [
        html.H1(_("Sessions")),
        html.P(id="sessions-count", className="hint", role="status"),
        html.Div(id="sessions-picked", className="actions"),
    ]
    tools = [
        widgets.text_filter(view, "find", _("Filter, such as: adam lr<0.01 tag=best verdict=clean")),
        html.Div(id="sessions-switches"),
        controls.column_menu(view),
    ]
    return [
        html.Div(heading, className="heading"),
        html.Div(tools, className="toolbar"),
        html.Div(id="sessions-notices", className="notices"),
        plots.skeleton(),
        widgets.slot("sessions-table"),
        form_texts(),
    ]


def _render(subject: Subject) -> Parts:
    with subject.index.keeping_stores_open():
        return _render_parts(subject)


def _render_parts(subject: Subject) -> Parts:
    selection = Selection(subject)
    picked = picks.find_picked(subject.view, subject.index)
    shows_plots, plots_switch = widgets.toggle(subject.view, "show", "plots", _("Plots"))
    slots = {
        "sessions-count": _describe_count(selection),
        "sessions-picked": _render_actions(subject, len(picked)),
        "sessions-notices": _render_notices(selection),
        "sessions-switches": plots_switch,
        "sessions-unseen": controls.describe_unseen_keys(selection),
        "sessions-offers": controls.render_offers(selection),
        "sessions-table": Listing(selection, picked).render(),
        **(plots.render(selection) if shows_plots else dict.fromkeys(plots.SLOTS)),
    }
    return {**fill_slots(slots), _PLOTS_HIDDEN: not shows_plots}


def _describe_count(selection: Selection) -> str:
    total = len(selection.index.ids)
    if selection.filter.conditions:
        text = ngettext("{matches} of {count} session", "{matches} of {count} sessions", total)
    else:
        text = ngettext("{count} session", "{count} sessions", total)
    return text.format(matches=formats.count(len(selection.matches)), count=formats.count(total))


def _render_actions(subject: Subject, picked_count: int) -> list[Any]:
    """Return the buttons that clear the ticks, and that lead to the pages that show the ticked sessions."""
    if picked_count == 0:
        hint = _("Tick up to {count} sessions to compare them.").format(count=picks.MAX_PICKED)
        return [html.Span(hint, className="hint")]
    limit_note = None
    if picked_count >= picks.MAX_PICKED:
        limit_note = _("At most {count} sessions can be ticked.").format(count=picks.MAX_PICKED)
    labels = {
        "metrics": _("Metrics"),
        "media": _("Media"),
        "compare": _("Compare {count}").format(count=picked_count),
    }
    links = [
        dcc.Link(
            label, subject.context.path(f"/train/{page}") + subject.view.link_query(), className="button"
        )
        for page, label in labels.items()
    ]
    return [
        html.Span(limit_note, className="hint", role="status"),
        widgets.query_button(_("Clear"), {"pick": None}, "switch"),
        *links,
    ]


def _render_notices(selection: Selection) -> list[html.Div]:
    notices = [widgets.notice("warning", text) for text in selection.filter.describe_problems(_)]
    if why_not_edit := permissions.why_not_edit(selection.context.settings):
        notices.append(widgets.notice("info", why_not_edit))
    return notices


PAGE = Page(
    "sessions",
    _skeleton,
    [*slot_targets(_SLOTS), _PLOTS_HIDDEN],
    _render,
    label=lambda: _("Sessions"),
    icon="sessions",
    shows_all_sessions=True,
)
