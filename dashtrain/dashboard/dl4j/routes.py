"""DL4J's `/train` routes, for the scripts that were written against its training UI."""

from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlencode

from flask import Blueprint, Response, jsonify, redirect, request
from werkzeug.wrappers import Response as AnyResponse

from dashtrain.core.numerals import parse_integer
from dashtrain.core.records import Graph
from dashtrain.dashboard.context import Context
from dashtrain.dashboard.dl4j import payloads
from dashtrain.dashboard.dl4j.payloads import Json
from dashtrain.errors import NotFound
from dashtrain.server.auth.roles import needs
from dashtrain.server.responses import text
from dashtrain.store.catalog import SessionData
from dashtrain.store.worker_data import WorkerData


class _CurrentSelection:
    """The session and the worker that the `set` routes have selected.

    As in DL4J, all clients of the server share this selection. The pages do not use it.
    """

    def __init__(self, context: Context) -> None:
        self._catalog = context.catalog
        self.selected_id: str | None = None
        self.worker_index = 0

    def find_session_id(self) -> str | None:
        """Return the selected session if it still exists, or else the newest session, or else None."""
        selected_id = self.selected_id
        if selected_id is not None and self._catalog.has(selected_id):
            return selected_id
        return self._catalog.survey().newest

    def respond(self, empty: Json, make_payload: Callable[[SessionData, WorkerData], Json]) -> Response:
        """Respond with the payload for the session and worker in the URL, or else for the selected ones.

        If there is no session at all, respond with `empty`.
        """
        current_id = self.find_session_id()
        if request.view_args and "session" in request.view_args:
            session_id = request.view_args["session"]
        elif request.args.get("session"):
            session_id = request.args["session"]
        else:
            session_id = current_id
        if session_id is None:
            return jsonify(empty)
        with self._catalog.open(session_id) as session:
            if request.args.get("worker"):
                worker = request.args["worker"]
            elif session_id == current_id and self.worker_index in session.workers:
                worker = session.workers[self.worker_index].name
            else:
                worker = None
            return jsonify(make_payload(session, session.worker(worker)))


def train_routes(context: Context) -> Blueprint:
    """Return DL4J's routes, and the redirects from `/` and `/train` to the overview."""
    routes = Blueprint("train", __name__)
    catalog = context.catalog
    settings = context.settings
    current = _CurrentSelection(context)

    @routes.get("/")
    @routes.get("/train", strict_slashes=False)
    @needs("viewer")
    def start() -> AnyResponse:
        query = request.query_string.decode("latin-1")
        return redirect(context.path("/train/overview") + (f"?{query}" if query else ""))

    @routes.get("/train/sessions/all")
    @needs("viewer")
    def all_sessions() -> Response:
        index = catalog.read_index()
        return jsonify(index.ids[index.list_oldest_first()].tolist())

    @routes.get("/train/sessions/current")
    @needs("viewer")
    def current_session() -> Response:
        session_id = current.find_session_id()
        return text("" if session_id is None else session_id)

    @routes.get("/train/sessions/info")
    @needs("viewer")
    def sessions_info() -> Response:
        return jsonify(
            {session.row.id: payloads.session_info(session) for session in catalog.iter_sessions()}
        )

    @routes.get("/train/sessions/set/<path:session>")
    @needs("viewer")
    def set_session(session: str) -> Response:
        if not catalog.has(session):
            return text(f"Unknown session ID: {session}", 400)
        current.selected_id = session
        current.worker_index = 0
        return text("")

    @routes.get("/train/sessions/lastUpdate/<path:session>")
    @needs("viewer")
    def last_update(session: str) -> Response:
        with suppress(NotFound), catalog.open(session) as session_data:
            return text(payloads.to_milliseconds(session_data.row.updated))
        return text(-1)

    @routes.get("/train/workers/currentByIdx")
    @needs("viewer")
    def current_worker() -> Response:
        return text(current.worker_index)

    @routes.get("/train/workers/setByIdx/<index>")
    @needs("viewer")
    def set_worker(index: str) -> Response:
        current.worker_index = parse_integer(index, "A worker's index", 0)
        return text("")

    @routes.get("/train/overview/data")
    @routes.get("/train/<path:session>/overview/data")
    @needs("viewer")
    def overview(**_url_parts: str) -> Response:
        return current.respond(
            payloads.NO_OVERVIEW, lambda session, data: payloads.overview(session, data, settings)
        )

    @routes.get("/train/model/graph")
    @routes.get("/train/<path:session>/model/graph")
    @needs("viewer")
    def graph(**_url_parts: str) -> Response:
        return current.respond(
            payloads.model_graph(Graph()), lambda _session, data: payloads.model_graph(data.read_graph())
        )

    @routes.get("/train/model/data/<index>")
    @routes.get("/train/<path:session>/model/data/<index>")
    @needs("viewer")
    def layer(index: str, **_url_parts: str) -> Response:
        vertex_index = parse_integer(index, "A vertex's index")
        return current.respond(
            payloads.NO_LAYER, lambda session, data: payloads.layer(session, data, vertex_index, settings)
        )

    @routes.get("/train/system/data")
    @routes.get("/train/<path:session>/system/data")
    @needs("viewer")
    def system(**_url_parts: str) -> Response:
        return current.respond(payloads.NO_SYSTEM, lambda session, _data: payloads.system(session, settings))

    @routes.get("/train/<path:session>/info")
    @needs("viewer")
    def session_info(session: str) -> Response:
        with catalog.open(session) as session_data:
            return jsonify({session_data.row.id: payloads.session_info(session_data)})

    @routes.get("/train/<path:session>/<any(overview, model, system):page>")
    @needs("viewer")
    def session_page(session: str, page: str) -> AnyResponse:
        return redirect(f"{context.path(f'/train/{page}')}?{urlencode({**request.args, 'session': session})}")

    return routes
