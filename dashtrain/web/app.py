"""The app factory."""

import os
from collections.abc import Iterable
from pathlib import Path

import flask
from dash import Dash

from dashtrain.diagnosis.verdicts import Verdicts
from dashtrain.errors import ArgumentError
from dashtrain.rules import parse_choices
from dashtrain.settings import Settings, StorePath, store_path
from dashtrain.store.catalog import Catalog
from dashtrain.web import frame
from dashtrain.web.context import Context
from dashtrain.web.routes import text, train_routes

_INDEX = """<!DOCTYPE html>
<html lang="en">
<head>{%metas%}<title>{%title%}</title><link rel="icon" href="ICON">{%css%}</head>
<body>{%app_entry%}<footer>{%config%}{%scripts%}{%renderer%}</footer></body>
</html>"""


class Dashboard(Dash):
    """A Dash app over some stores. `server` is its WSGI app."""

    def __init__(self, stores: list[Path], settings: Settings) -> None:
        self._catalog = Catalog(stores)
        context = Context(
            self._catalog,
            settings,
            self.get_relative_path,
            Verdicts(parse_choices(settings.rules), may_lag=True),
        )
        server = flask.Flask("dashtrain", static_folder=None)
        server.json.sort_keys = False  # type: ignore[attr-defined]  # Layers come in forward order.
        server.register_blueprint(train_routes(context))  # Before Dash's own, so that `/` is ours.
        server.before_request(_refuse_unknown_pages)
        server.after_request(_forbid_sniffing)
        super().__init__(
            "dashtrain",
            server=server,  # type: ignore[arg-type]
            assets_folder=str(_assets_folder()),
            title="dashtrain",
            update_title="",
            suppress_callback_exceptions=True,
            add_log_handler=False,
        )
        self.index_string = _INDEX.replace("ICON", self.get_asset_url("icons/logo.svg"))
        self.layout = lambda: frame.layout(context)
        frame.register(self, context)

    def attach(self, store: StorePath) -> None:
        """Serve this store too, from now on. It need not exist yet."""
        self._catalog.attach(store_path(store))

    def detach(self, store: StorePath) -> None:
        """Stop serving this store. Its file is left as it is."""
        self._catalog.detach(store_path(store))


def create_app(
    stores: StorePath | Iterable[StorePath] | None = None, settings: Settings | None = None
) -> Dashboard:
    """The dashboard over one store or several. The first wins where two hold the same session id."""
    if settings is not None and not isinstance(settings, Settings):
        raise ArgumentError(f"settings must be a Settings, such as Settings(port=8050), not {settings!r}.")
    several = isinstance(stores, Iterable) and not isinstance(stores, str | os.PathLike)
    given: list[StorePath | None] = list(stores) if several else [stores]  # type: ignore[arg-type, list-item]
    return Dashboard([store_path(store) for store in given], settings or Settings())


def _assets_folder() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "assets" if (package / "assets").is_dir() else package.parent / "assets"


def _refuse_unknown_pages() -> flask.Response | None:
    """Dash would answer any address with the app, and a script would take that for data."""
    path = (flask.request.view_args or {}).get("path")
    is_catch_all = flask.request.url_rule is not None and flask.request.url_rule.rule == "/<path:path>"
    if is_catch_all and str(path).rstrip("/") not in [f"train/{name}" for name in frame.LAYOUTS]:
        return text("There is no such page. The dashboard is at /train/overview.", 404)
    return None


def _forbid_sniffing(response: flask.Response) -> flask.Response:
    """Plain-text answers repeat what users wrote, and no browser may take that for HTML."""
    response.headers["X-Content-Type-Options"] = "nosniff"
    return response
