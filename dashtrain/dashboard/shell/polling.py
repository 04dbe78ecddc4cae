"""Keeps the parts of a page up to date, and sends the browser only the parts that have changed."""

import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import msgspec
import numpy as np
from dash import ClientsideFunction, Dash, Input, Output, State, dcc, no_update
from dash.exceptions import PreventUpdate

from dashtrain.dashboard.figures.arrays import encode_array
from dashtrain.dashboard.i18n import language, time_zone
from dashtrain.dashboard.shell.idle_polls import IdlePolls
from dashtrain.dashboard.view import View
from dashtrain.server.auth.roles import needs, visitor
from dashtrain.server.work_lock import heavy_work_lock

Target = tuple[str, str]  # A target is the id of a component and the name of one of its properties.
Parts = Mapping[Target, Any]


class Snapshot(NamedTuple):
    """A region of the page at one moment, before it is rendered."""

    state: object  # This value is cheap to get, and its `repr` changes whenever the parts could change.
    render: Callable[[], Parts]


def viewer_key() -> Hashable:
    """Return what makes the pages of two viewers differ, apart from their URLs and their own names."""
    viewer = visitor()
    return language(), str(time_zone()), viewer.role if viewer else None


def polling_stores(region: str) -> list[Any]:
    """Return the invisible components that a polled region needs in its layout."""
    return [dcc.Store(id=f"{region}-poll"), dcc.Store(id=f"{region}-busy"), dcc.Store(id=f"{region}-seen")]


def register_polling(
    app: Dash,
    read_stamp: Callable[[View], Hashable | None],
    region: str,
    targets: Sequence[Target],
    open_snapshot: Callable[[View], AbstractContextManager[Snapshot]],
) -> None:
    """Register the callbacks that refresh a region's targets at every tick and at every change of the URL.

    The browser remembers what it shows as a list, `seen`: the version of the region, followed by a checksum
    for every target. A refresh makes three checks, from the cheapest to the most costly:

    1. If `read_stamp` says that nothing has changed, `IdlePolls` sends nothing, before Dash runs.
    2. If the snapshot's state gives the same version, it sends nothing.
    3. It renders the parts, and sends those whose checksums differ.
    """
    # Dash drops a callback's response if the callback has been called again in the meantime, so a refresh
    # that takes longer than the interval would never be shown. The browser therefore lets a tick through only
    # when it is not waiting for a response.
    app.clientside_callback(
        ClientsideFunction("dashtrain", "gate"),
        Output(f"{region}-poll", "data"),
        Input("tick", "n_intervals"),
        State(f"{region}-poll", "data"),
        State(f"{region}-busy", "data"),
        prevent_initial_call=True,
    )

    idle_polls = IdlePolls.of(app)

    @app.callback(
        *(Output(*target) for target in targets),
        Output(f"{region}-seen", "data"),
        Input(f"{region}-poll", "data"),
        Input("url", "search"),
        State(f"{region}-seen", "data"),
        running=[(Output(f"{region}-busy", "data"), True, False)],
    )
    @needs("viewer")
    def refresh(_poll: object, search: str | None, seen: list[int] | None) -> list[Any]:
        seen_version, *seen_checksums = seen if seen else [None]
        request_key = (search, viewer_key(), visitor())
        with heavy_work_lock(), open_snapshot(View.parse(search)) as snapshot:
            version = zlib.crc32(ascii((snapshot.state, request_key)).encode())
            idle_polls.remember(version)
            if version == seen_version:
                raise PreventUpdate
            parts = {target: encode_json(part) for target, part in snapshot.render().items()}

        old_checksums = dict(zip(targets, seen_checksums, strict=False))
        outputs: list[Any] = []
        checksums = []
        for target in targets:
            old_checksum = old_checksums.get(target)
            checksum = zlib.crc32(parts[target]) if target in parts else old_checksum
            checksums.append(checksum)
            # Dash encodes plain data several times faster than it encodes components.
            outputs.append(no_update if checksum == old_checksum else msgspec.json.decode(parts[target]))
        return [*outputs, [version, *checksums]]

    idle_polls.add(next(reversed(app.callback_map)), read_stamp)


def encode_json(part: Any) -> bytes:
    """Return Dash components or figures as JSON. NumPy arrays become the typed arrays of plotly.js."""
    return msgspec.json.encode(part, enc_hook=_to_plain_data)


def _to_plain_data(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return encode_array(value)
    if isinstance(value, np.generic):
        return value.item()
    return value.to_plotly_json()
