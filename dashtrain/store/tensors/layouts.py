"""Stores each layout only once, and joins layouts for tensors that appear part-way through a job."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import msgspec
import numpy as np
from numpy.typing import NDArray

from dashtrain.core.records import Floats, Layout, unpack_cells
from dashtrain.store.connection import Connection

_DIGEST_BYTES = 16

# A layout is large, and a job repeats it in every report. So a process has one object for each layout that is
# in use, and computes its digest once. An entry ends with the last other reference to its layout.
_LAYOUTS_BY_JSON: WeakValueDictionary[bytes, Layout] = WeakValueDictionary()
_DIGESTS: WeakKeyDictionary[Layout, bytes] = WeakKeyDictionary()


def share_layout(layout: Layout) -> Layout:
    """Return the equal layout that this process uses already, or else this one."""
    return _LAYOUTS_BY_JSON.setdefault(msgspec.json.encode(layout), layout)


class Layouts:
    """Reads and stores layouts, with a cache that is valid for one transaction."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._layouts_by_id: dict[int, Layout] = {}
        self._ids_by_layout: dict[Layout, int] = {}

    def read(self, layout_id: int) -> Layout:
        """Return the layout with this id. The same id always gives the same object."""
        if layout_id not in self._layouts_by_id:
            query = "SELECT CAST(json AS BLOB) FROM _layouts WHERE id = ?"
            (text,) = self._connection.execute(query, (layout_id,)).fetchone()
            layout = _LAYOUTS_BY_JSON.get(text)
            if layout is None:
                layout = _LAYOUTS_BY_JSON[text] = msgspec.json.decode(text, type=Layout)
            self._layouts_by_id[layout_id] = layout
        return self._layouts_by_id[layout_id]

    def store(self, layout: Layout) -> int:
        """Store the layout unless an equal one is stored already, and return its id."""
        if layout not in self._ids_by_layout:
            self._ids_by_layout[layout] = self._find_or_insert(layout)
        return self._ids_by_layout[layout]

    def unpack(self, layout_id: int, packed: bytes) -> tuple[Layout, Floats]:
        """Return the layout of a stored row, and its cells as (rows, columns, tensors)."""
        layout = self.read(layout_id)
        return layout, unpack_cells(packed, layout)

    def _find_or_insert(self, layout: Layout) -> int:
        digest = _DIGESTS.get(layout)
        if digest is None:
            digest = hashlib.blake2b(msgspec.json.encode(layout), digest_size=_DIGEST_BYTES).digest()
            _DIGESTS[layout] = digest
        row = self._connection.execute("SELECT id FROM _layouts WHERE digest = ?", (digest,)).fetchone()
        if row is not None:
            return int(row[0])
        insert = "INSERT INTO _layouts (digest, json) VALUES (?, ?)"
        layout_id = self._connection.execute(insert, (digest, msgspec.json.encode(layout).decode())).lastrowid
        assert layout_id is not None
        return layout_id


def join_layouts(layouts: Iterable[Layout]) -> Layout:
    """Return a layout with every tensor and column of these layouts, in order of first appearance."""
    # Most layouts are the same object, and comparing identities is much cheaper than comparing contents.
    distinct_layouts = {id(layout): layout for layout in layouts}
    if len(distinct_layouts) == 1:
        return next(iter(distinct_layouts.values()))
    layers: dict[str, str] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    columns: dict[str, None] = {}
    for layout in distinct_layouts.values():
        layers.update(zip(layout.names, layout.layers, strict=True))
        shapes.update(zip(layout.names, layout.shapes, strict=True))
        columns.update(dict.fromkeys(layout.columns))
    return Layout(tuple(layers), tuple(layers.values()), tuple(shapes.values()), tuple(columns))


class _Plan(NamedTuple):
    """Says how to move the cells of one layout into the target layout."""

    layout: Layout  # This reference keeps the layout alive, so that no other object can get its `id()`.
    source_indices: NDArray[np.int_]  # For each target cell, its index in the flattened source cells.
    is_missing: NDArray[np.bool_] | None  # The target cells that have no source. None if all have one.


class Projection:
    """Moves cells from any layout into a target layout. A cell that the source lacks becomes NaN."""

    def __init__(self, target: Layout) -> None:
        self._target = target
        self._plans: dict[int, _Plan] = {}

    def __call__(self, layout: Layout, cells: Floats) -> Floats:
        """Return `cells`, which has the axes (rows, columns, tensors), in the target layout."""
        if id(layout) not in self._plans:
            self._plans[id(layout)] = self._make_plan(layout)
        plan = self._plans[id(layout)]
        result: Floats = cells.reshape(len(cells), -1).take(plan.source_indices, axis=1)
        if plan.is_missing is not None:
            result[:, plan.is_missing] = np.nan
        return result

    def _make_plan(self, layout: Layout) -> _Plan:
        target_columns, source_columns = _match_names(self._target.columns, layout.columns)
        target_tensors, source_tensors = _match_names(self._target.names, layout.names)
        indices = np.full((len(self._target.columns), len(self._target.names)), -1)
        flat_indices = source_columns[:, None] * len(layout.names) + source_tensors
        indices[target_columns[:, None], target_tensors] = flat_indices
        is_missing = indices < 0
        return _Plan(layout, indices, is_missing if is_missing.any() else None)


def _match_names(target: Sequence[str], source: Sequence[str]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the positions in `target`, and the positions in `source`, of the names that both have."""
    if target is source:
        return np.arange(len(target)), np.arange(len(source))
    source_positions = {name: position for position, name in enumerate(source)}
    in_target = [position for position, name in enumerate(target) if name in source_positions]
    in_source = [source_positions[target[position]] for position in in_target]
    return np.array(in_target, np.intp), np.array(in_source, np.intp)
