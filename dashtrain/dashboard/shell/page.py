"""The types of pages, and what a page shows when there is no session to show."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from dash import Dash, html

from dashtrain.dashboard.components import widgets
from dashtrain.dashboard.context import Context, Subject, open_subject
from dashtrain.dashboard.i18n import _
from dashtrain.dashboard.shell.polling import Parts, Snapshot, Target, polling_stores, register_polling
from dashtrain.dashboard.view import View
from dashtrain.errors import DashtrainError


@dataclass(frozen=True)
class Page:
    """A page that shows sessions, and keeps itself up to date. List it in `frame.PAGES` to add it to the app.

    Attributes:
        name: The last part of the page's URL, `/train/<name>`.
        skeleton: A function that returns the page's fixed components, among which are its empty slots.
        targets: The properties of those components that `render` fills.
        render: A function that returns the current value of every target.
        label: A function that returns the page's label in the navigation, in the viewer's language.
        icon: The page's icon in the navigation. `assets/style.css` must have a rule for `.icon.<icon>`.
        shows_system_samples: Whether a new system sample is a reason to render the page again.
        shows_all_sessions: Whether the page is about all sessions, and ignores the one chosen in the header.
        shows_ticked_sessions: Whether the page shows the ticked sessions if there are any.
    """

    name: str
    skeleton: Callable[[View], list[Any]]
    targets: Sequence[Target]
    render: Callable[[Subject], Parts]
    label: Callable[[], str]
    icon: str
    shows_system_samples: bool = False
    shows_all_sessions: bool = False
    shows_ticked_sessions: bool = False

    def layout(self, view: View) -> list[Any]:
        """Return the page's components. The body stays hidden until the first refresh has filled it."""
        return [
            *polling_stores(self.name),
            html.Div(id=f"{self.name}-instead"),
            html.Div(self.skeleton(view), id=f"{self.name}-body", className=f"page {self.name}", hidden=True),
        ]

    def register(self, app: Dash, context: Context) -> None:
        """Register the callbacks that keep this page up to date."""
        targets = [*self.targets, *self._show_instead(None)]
        read_stamp = partial(self._read_stamp, context)
        register_polling(app, read_stamp, self.name, targets, partial(self._open_snapshot, context))

    def _shows_several_sessions(self, view: View) -> bool:
        return self.shows_all_sessions or (self.shows_ticked_sessions and bool(view.text("pick")))

    def _read_stamp(self, context: Context, view: View) -> Hashable | None:
        """The stamp must change whenever the result of `_read_state` does."""
        if self._shows_several_sessions(view):
            return context.read_stamp()
        return context.read_session_stamp(view, with_system_samples=self.shows_system_samples)

    @contextmanager
    def _open_snapshot(self, context: Context, view: View) -> Iterator[Snapshot]:
        if self.shows_all_sessions:
            view = view.without("session", "worker")
        with ExitStack() as stack:
            try:
                subject = stack.enter_context(open_subject(context, view))
            except DashtrainError as error:
                yield Snapshot(str(error), partial(self._show_instead, _error_message(error)))
                return
            if subject is None:
                yield Snapshot(context.catalog.paths, lambda: self._show_instead(_welcome_message(context)))
            else:
                yield Snapshot(self._read_state(subject), partial(self._render_or_explain, subject))

    def _read_state(self, subject: Subject) -> list[object]:
        context = subject.context
        revisions = subject.session.read_revisions()
        state: list[object] = [
            subject.session.row,
            revisions if self.shows_system_samples else revisions.training,
            subject.is_being_written,
            context.findings_cache.unfinished_calls,
        ]
        if self._shows_several_sessions(subject.view):
            state.append(subject.index.version)
        return state

    def _render_or_explain(self, subject: Subject) -> Parts:
        try:
            return {**self.render(subject), **self._show_instead(None)}
        except DashtrainError as error:
            return self._show_instead(_error_message(error))

    def _show_instead(self, message: html.Div | None) -> Parts:
        """Return the parts that show a message in place of the page's body. None shows the body."""
        return {
            (f"{self.name}-instead", "children"): message,
            (f"{self.name}-body", "hidden"): message is not None,
        }


@dataclass(frozen=True)
class StaticPage:
    """A page that shows no session, and so needs no polling. Its attributes mean the same as in `Page`."""

    name: str
    layout: Callable[[View], list[Any]]
    label: Callable[[], str]
    icon: str


def slot_targets(slot_ids: Sequence[str]) -> list[Target]:
    """Return the targets that fill the slots with these ids."""
    return [(slot_id, "children") for slot_id in slot_ids]


def fill_slots(contents: Mapping[str, Any]) -> dict[Target, Any]:
    """Turn a mapping from slot ids to their contents into the parts that a page's `render` returns."""
    return {(slot_id, "children"): children for slot_id, children in contents.items()}


def _error_message(error: DashtrainError) -> html.Div:
    show_latest = widgets.query_button(
        _("Show the latest session"), {"session": None, "worker": None}, "button"
    )
    return html.Div([html.H1(_("Nothing to show")), html.P(str(error)), show_latest], className="blank")


def _welcome_message(context: Context) -> html.Div:
    children: list[Any] = [
        html.H1(_("No sessions yet")),
        html.P(_("Add these lines to a training script. The job shows up here as soon as it starts.")),
        widgets.connection_snippet(context.store_for_jobs()),
    ]
    if context.settings.needs_sign_in:
        children.append(html.P(_("Set DASHTRAIN_TOKEN to a token with the role writer.")))
    else:
        paths = [html.Li(html.Code(str(path))) for path in context.catalog.paths]
        children += [
            html.P(_("Watching these stores:") if paths else _("No store is attached.")),
            html.Ul(paths),
            html.P([_("To see it at work first, run:"), " ", html.Code("dashtrain demo")]),
        ]
    return html.Div(children, className="blank")
