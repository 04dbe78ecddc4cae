"""Keeping parts of a page up to date, and sending only the parts that changed."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from dash import ClientsideFunction, Dash, Input, Output, State, dcc, no_update
from dash.exceptions import PreventUpdate
from plotly.io.json import to_json_plotly

from dashtrain.web.i18n import language
from dashtrain.web.view import View

Target = tuple[str, str]  # A component's id and one of its properties.
Parts = Mapping[Target, Any]
# Gives something cheap that changes whenever the parts could, and the function that makes them.
Source = Callable[[View], AbstractContextManager[tuple[object, Callable[[], Parts]]]]


def poll_stores(name: str) -> list[Any]:
    """What a polled region needs in its layout."""
    return [dcc.Store(id=f"{name}-poll"), dcc.Store(id=f"{name}-busy"), dcc.Store(id=f"{name}-seen")]


def poll(app: Dash, name: str, targets: Sequence[Target], source: Source) -> None:
    # Dash drops the answer to a callback that has been asked again, so one that is slower than the interval
    # would never paint. The browser therefore lets a tick through only when no answer is outstanding.
    app.clientside_callback(
        ClientsideFunction("dashtrain", "gate"),
        Output(f"{name}-poll", "data"),
        Input("tick", "n_intervals"),
        State(f"{name}-poll", "data"),
        State(f"{name}-busy", "data"),
        prevent_initial_call=True,
    )

    @app.callback(
        *(Output(*target) for target in targets),
        Output(f"{name}-seen", "data"),
        Input(f"{name}-poll", "data"),
        Input("url", "search"),
        State(f"{name}-seen", "data"),
        running=[(Output(f"{name}-busy", "data"), True, False)],
    )
    def refresh(_poll: object, search: str | None, seen: list[int] | None) -> list[Any]:
        with source(View.parse(search)) as (state, render):
            token = _digest(repr((state, search, language())))
            if seen and seen[0] == token:
                raise PreventUpdate
            parts = render()
        before = dict(zip(targets, (seen or [])[1:], strict=False))
        digests = {
            target: _digest(to_json_plotly(parts[target])) if target in parts else before.get(target)
            for target in targets
        }
        changed = [
            parts[target] if digests[target] != before.get(target) else no_update for target in targets
        ]
        return [*changed, [token, *digests.values()]]


def _digest(text: str) -> int:
    return zlib.crc32(text.encode("utf-8", "replace"))
