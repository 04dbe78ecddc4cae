"""Gives `assets/edit.js` what it needs to build a session's form: the session's values and the texts."""

import json
from typing import Any

from dash import html

from dashtrain.core.records import Labels
from dashtrain.dashboard.components import widgets
from dashtrain.dashboard.context import Context
from dashtrain.dashboard.editing.routes import FORM_ROUTE
from dashtrain.dashboard.i18n import _
from dashtrain.dashboard.shell import permissions
from dashtrain.server.auth.roles import may
from dashtrain.store.sessions.read import SessionRow


def edit_button(context: Context, row: SessionRow, labels: Labels) -> widgets.Element | None:
    """Return the pencil button that opens the form, or None for a viewer who may not edit."""
    if not may("writer", context.settings):
        return None
    form = {
        "id": row.id,
        "route": context.path(FORM_ROUTE),
        "seen": {"name": row.name, "tags": labels.tags, "note": labels.note},
        "question": _("Delete “{name}” and all that it recorded? This cannot be undone.").format(
            name=row.name
        ),
        "whyNotDelete": permissions.why_not_delete(context.settings, row),
    }
    label = _("Edit {name}").format(name=row.name)
    data: dict[str, Any] = {"data-edit": json.dumps(form)}
    hidden_label = widgets.element("Span", label, className="unseen")
    return widgets.element("Button", hidden_label, title=label, className="action edit", **data)


def form_texts() -> html.Div:
    """Return a hidden element that holds the form's texts in the viewer's language.

    The texts come with the page, because some are needed exactly when the server cannot be reached.
    """
    texts = {
        "name": _("Name"),
        "tags": _("Tags, with commas"),
        "note": _("Note on it"),
        "save": _("Save"),
        "cancel": _("Cancel"),
        "delete": _("Delete"),
        "theirs": _("Saved in the meantime:"),
        "nothing": _("(empty)"),
        "unreachable": _("The server cannot be reached. Keep this form open, and try again when it is back."),
        "signedOut": _("Your sign-in has ended. Keep this form open, sign in again, and then try once more."),
        "signIn": _("Sign in in a new tab"),
        "tooLarge": _("The text is too long to be sent. Shorten it."),
        "unexpected": _(
            "The server gave an unexpected answer (HTTP {status}). Try again. "
            "If that does not help, copy your text and reload the page."
        ),
    }
    data: dict[str, Any] = {"data-words": json.dumps(texts)}
    return html.Div(id="edit-words", hidden=True, **data)
