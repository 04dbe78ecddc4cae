"""What a page receives: the state of the app, and the session that the viewer is looking at."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import flask
import msgspec

from dashtrain.core.findings import Finding
from dashtrain.core.loss_names import likely_loss
from dashtrain.core.lru_cache import VIEW_IDLE_SECONDS, LruCache
from dashtrain.dashboard.i18n import _
from dashtrain.dashboard.shell.polling import encode_json, viewer_key
from dashtrain.dashboard.view import View
from dashtrain.diagnosis.cache import FindingsCache, WorkerFindings
from dashtrain.errors import NotFound, log_or_raise
from dashtrain.query.sampling import Extremes
from dashtrain.settings import Settings
from dashtrain.store.catalog import Catalog, SessionData, Survey
from dashtrain.store.connection import Connection
from dashtrain.store.sessions.index import SessionIndex
from dashtrain.store.sessions.marks import read_mark
from dashtrain.store.sessions.read import read_fingerprint
from dashtrain.store.worker_data import WorkerData

Slot = TypeVar("Slot")

THROTTLE_SECONDS = 4
_RENDER_CACHE_BYTES = 16 * 2**20


def _is_recent(updated: float) -> bool:
    """This outlasts a busy server's pause between batches, or a page would be drawn again in every pause."""
    return time.time() - updated < 2 * THROTTLE_SECONDS


class _Rendered(NamedTuple):
    """Parts of a page as JSON, with the state of the session from which they were rendered."""

    state: object
    parts: dict[Any, msgspec.Raw]


@dataclass(frozen=True)
class Context:
    """The state of one dashboard, which all its pages and viewers share."""

    catalog: Catalog
    settings: Settings
    path: Callable[[str], str]  # This function puts the app's URL prefix before a route.
    findings_cache: FindingsCache
    render_cache: LruCache[_Rendered] = field(
        default_factory=lambda: LruCache(_RENDER_CACHE_BYTES, VIEW_IDLE_SECONDS)
    )

    def store_for_jobs(self) -> str | None:
        """Return what a job should pass as `store`.

        For a private dashboard that is the store's file. Otherwise it is the URL that the viewer used.
        """
        if self.settings.is_private:
            return str(self.catalog.first) if self.catalog.paths else None
        origin = flask.request.origin
        if not origin:
            origin = flask.request.host_url.rstrip("/")
        return f"{origin}{self.settings.url_prefix}".rstrip("/")

    def read_stamp(self) -> Hashable | None:
        """Return a value that stays equal while no page changes, or None if there is no cheap way to tell."""
        return self._add_diagnosis(self.catalog.stamp())

    def read_session_stamp(
        self, view: View, *, with_system_samples: bool = False, with_list: bool = False
    ) -> Hashable | None:
        """Return a stamp like `read_stamp`, which does not change when other sessions are written.

        The options make it change also with the session's system samples, and with the `Survey`.
        """

        def look_inside(connection: Connection) -> Hashable:
            mark = read_mark(connection, view.text("session"))
            if mark and not with_system_samples:
                mark = mark._replace(system_revision=0)
            is_fresh = mark is not None and _is_recent(mark.updated)
            return mark, is_fresh, read_fingerprint(connection) if with_list else None

        return self._add_diagnosis(self.catalog.stamp(look_inside))

    def _add_diagnosis(self, stamp: Hashable | None) -> Hashable | None:
        return (stamp, self.findings_cache.unfinished_calls) if stamp else None


@dataclass(frozen=True)
class Subject:
    """The session and the worker that a page shows. It can be used only inside `open_subject`."""

    context: Context
    view: View
    session: SessionData
    data: WorkerData

    @cached_property
    def verdict(self) -> WorkerFindings | None:
        """The worker's diagnosis. It is None if the diagnosis failed, so that the charts are still drawn."""
        try:
            return self.context.findings_cache.of_worker(self.session, self.data.worker.name)
        except Exception:
            log_or_raise("The diagnosis failed.")
            return None

    @property
    def findings(self) -> list[Finding]:
        """The worker's findings. The list is empty if the diagnosis failed."""
        return self.verdict.findings if self.verdict else []

    @cached_property
    def index(self) -> SessionIndex:
        """All sessions of all stores."""
        return self.context.catalog.read_index()

    @cached_property
    def scalars(self) -> list[str]:
        """The names of the scalars that the worker has logged."""
        return self.data.list_series("scalar")

    @cached_property
    def layers(self) -> set[str]:
        """The names of the layers that the model page can show."""
        return {vertex.name for vertex in self.data.read_graph().vertices}

    @cached_property
    def loss(self) -> str:
        """The name of the scalar in the main chart: the viewer's choice, or else the training loss."""
        return likely_loss(self.scalars, self.view.text("loss"))

    @property
    def is_being_written(self) -> bool:
        """Whether the job is running and has written something in the last few seconds."""
        row = self.session.row
        return row.status == "running" and _is_recent(row.updated)

    def sampling(self, max_buckets: int | None = None) -> Extremes:
        """Return how to sample the steps in view. `max_buckets` lowers the limit of the settings."""
        buckets = self.context.settings.max_chart_points
        if max_buckets is not None:
            buckets = min(buckets, max_buckets)
        return Extremes(buckets, self.view.zoom)

    def render_per_report(
        self, name: str, other_inputs: object, render: Callable[[], dict[Slot, Any]]
    ) -> dict[Slot, Any]:
        """Cache what `render` returns until a new report arrives, or the view or `other_inputs` change.

        A newly logged scalar does not render these parts again. `name` tells them from other cached parts.
        """
        state = (self.session.read_revisions().reports, repr(other_inputs))
        return self._render_cached(name, state, render)

    def render_throttled(self, name: str, render: Callable[[], dict[Slot, Any]]) -> dict[Slot, Any]:
        """Cache what `render` returns, and render it only every few seconds while the job keeps writing.

        Use it for parts that are costly and not urgent. `name` tells them from other cached parts.
        """
        if not self.is_being_written:
            return self._render_cached(name, (self.session.read_revisions(), repr(self.findings)), render)
        # Every session has its own offset, so that not all sessions are rendered in the same second.
        offset_seconds = hash(self.session.row.id) % 100 / 10
        period = int(time.time() + offset_seconds) // THROTTLE_SECONDS
        return self._render_cached(name, period, render)

    def _render_cached(
        self, name: str, state: object, render: Callable[[], dict[Slot, Any]]
    ) -> dict[Slot, Any]:
        key = (name, self.session.identity, self.data.worker.key, repr(self.view), viewer_key())
        rendered = self.context.render_cache.get(key)
        if rendered is None or rendered.state != state:
            parts = {slot: msgspec.Raw(encode_json(part)) for slot, part in render().items()}
            rendered = _Rendered(state, parts)
            self.context.render_cache.put(key, rendered, sum(map(len, parts.values())))
        return rendered.parts


@contextmanager
def open_subject(context: Context, view: View, survey: Survey | None = None) -> Iterator[Subject | None]:
    """Open the session that the view names, or else the newest session. Yield None if there is no session.

    Pass `survey` if you have one already, so that the stores are not read again. If the session or the worker
    does not exist, this raises `NotFound` with a message in the viewer's language.
    """
    session_id = view.text("session")
    if not session_id:
        session_id = context.catalog.find_newest() if survey is None else survey.newest
    if session_id is None:
        yield None
        return
    worker = view.text("worker")
    message = _("There is no session “{name}”. It may be gone, or in a store that is not served.")
    message = message.format(name=session_id)
    try:
        with context.catalog.open(session_id) as session:
            message = _("This session has no worker “{name}”. Pick one from the list.").format(name=worker)
            yield Subject(context, view, session, session.worker(worker))
    except NotFound as error:
        raise NotFound(message) from error
