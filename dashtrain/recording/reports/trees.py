"""Makes reports from arrays in nested containers ("trees"), as JAX, Flax and plain NumPy code keep them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from numbers import Number
from typing import Any

from dashtrain.core.names import escape_for_sqlite, natural_key, split_path
from dashtrain.core.records import INPUT_TYPE, Edge, Facts, Graph, Group, Kind, Vertex
from dashtrain.errors import ArgumentError
from dashtrain.recording.reports.drafts import Draft
from dashtrain.recording.values import MAX_DEPTH, MAX_NESTED, as_number, check_nesting

_MAX_PATH_IN_MESSAGE = 60  # In characters.

Shapes = dict[str, tuple[int, ...]]  # The shapes of a layer's parameters, by name.


def leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    """Yield the arrays and numbers of a tree, with paths such as `a/b`.

    Anything else, such as None or an activation function, is left out.
    """
    pending: list[tuple[str, Any, tuple[int, ...]]] = [("", tree, ())]
    entries_left = MAX_NESTED
    while pending:
        path, node, ancestor_ids = pending.pop()
        if hasattr(node, "shape") or isinstance(node, Number) or _is_number_list(node):
            yield path if path else "array", node
        elif children := _list_children(node):
            entries_left -= len(children)
            try:
                check_nesting(node, ancestor_ids, entries_left)
            except ArgumentError as error:
                raise ArgumentError(f"{path[:_MAX_PATH_IN_MESSAGE]!r} cannot be read: {error}.") from None
            for key, child in reversed(children):
                child_path = f"{path}/{key}" if path else str(key)
                pending.append((child_path, child, (*ancestor_ids, id(node))))


def _is_number_list(tree: Any) -> bool:
    """Return whether the tree is a list of numbers, or nested lists of them, and so stands for an array."""
    for _ in range(MAX_DEPTH):
        if type(tree) is not list or not tree:
            break
        tree = tree[0]
        if isinstance(tree, Number):
            return True
    return False


def _list_children(tree: Any) -> list[tuple[Any, Any]]:
    if isinstance(tree, Mapping):
        keys = [str(key) for key in tree]
        if keys == sorted(keys):  # JAX sorts keys as text, which puts Dense_10 before Dense_2.
            return [(key, tree[key]) for key in sorted(tree, key=lambda key: natural_key(str(key)))]
        return list(tree.items())
    if dataclasses.is_dataclass(tree):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    if isinstance(tree, list | tuple):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    return []


class TreeModel:
    """Measures reported trees, and builds the model's graph from the paths that they have shown so far."""

    def __init__(self) -> None:
        self._layers: dict[str, Shapes] = {}
        self._layer_by_parameter: dict[str, str] = {}
        self._has_changed = False

    @staticmethod
    def find(
        trees: Mapping[Kind, Any], learning_rates: Any
    ) -> tuple[dict[Kind, dict[str, Any]], dict[str, Any]]:
        """Return the arrays by kind and name, and the learning rates by name.

        Raise `ArgumentError` for an argument that is not a tree.
        """
        arrays = {kind: dict(leaves(tree)) for kind, tree in trees.items() if tree is not None}
        for kind, by_name in arrays.items():
            if not by_name and not isinstance(trees[kind], Mapping | list | tuple):
                type_name = type(trees[kind]).__name__
                raise ArgumentError(
                    f"{kind} must be a mapping or a nested tree of arrays, not a {type_name}."
                )
        if learning_rates is None:
            return arrays, {}
        if isinstance(learning_rates, Mapping | list | tuple):
            return arrays, {name: as_number(rate) for name, rate in leaves(learning_rates)}
        rate = as_number(learning_rates)
        rates = {}
        for kind, by_name in arrays.items():
            if kind != "activations":
                rates.update(dict.fromkeys(by_name, rate))
        return arrays, rates

    def measure(self, draft: Draft, arrays: dict[Kind, dict[str, Any]], rates: dict[str, Any]) -> None:
        """Add what `find` returned to the draft."""
        for kind, by_name in arrays.items():
            for name, array in by_name.items():
                if kind == "activations":
                    layer = _layer_of_output(name)
                    draft.add(kind, name, layer, array, unit_axis=_unit_axis(array))
                    self._add_layer(layer)
                else:
                    layer = self._layer_by_parameter.get(name) or self._add_parameter(name, array)
                    draft.add(kind, name, layer, array)
        for name, rate in rates.items():
            draft.add_rate(name, _layer_of_parameter(name), rate)

    def _add_layer(self, layer: str) -> Shapes:
        self._has_changed |= layer not in self._layers
        return self._layers.setdefault(escape_for_sqlite(layer), {})

    def _add_parameter(self, name: str, array: Any) -> str:
        """Add a parameter that has not been seen before, and return its layer."""
        layer = _layer_of_parameter(name)
        self._add_layer(layer)[escape_for_sqlite(name)] = tuple(map(int, getattr(array, "shape", ())))
        self._layer_by_parameter[name] = layer
        self._has_changed = True
        return layer

    def take_new_facts(self) -> list[Facts]:
        """Return the graph and the model's totals, if they have changed since the last call.

        Paths only give the order of the layers, and not the data flow. So all edges are marked as inferred.
        """
        if not self._has_changed:
            return []
        self._has_changed = False
        names = sorted(self._layers, key=lambda name: name != "input")  # The input comes first.
        vertices = [_make_vertex(name, self._layers[name]) for name in names]
        edges = [Edge(source.name, target.name, inferred=True) for source, target in pairwise(vertices)]
        groups: dict[str, Group] = {}
        for vertex in vertices:
            parent = vertex.parent
            while parent is not None and parent not in groups:
                groups[parent] = Group(parent, "Group", _parent_of(parent))
                parent = groups[parent].parent
        layers = [vertex for vertex in vertices if vertex.type != INPUT_TYPE]
        totals = {
            "layers": len(layers),
            "parameters": sum(layer.info.get("parameters", 0) for layer in layers),
        }
        return [Facts.of("graph", Graph(vertices, edges, list(groups.values()))), Facts.of("model", totals)]


def _make_vertex(layer: str, shapes: Shapes) -> Vertex:
    info: dict[str, Any] = {}
    if shapes:
        info["parameters"] = sum(map(math.prod, shapes.values()))
        info["shapes"] = {_last_part_of(name): shape for name, shape in shapes.items()}
    vertex_type = INPUT_TYPE if layer == "input" and not shapes else "Layer"
    return Vertex(layer, vertex_type, _parent_of(layer), list(shapes), info)


def _parent_of(path: str) -> str | None:
    parent, _ = split_path(path)
    return parent if parent else None


def _last_part_of(path: str) -> str:
    _, last_part = split_path(path)
    return last_part


def _layer_of_parameter(name: str) -> str:
    """Return `a/b` for `a/b/weight`. A parameter at the top of the tree is its own layer."""
    parent = _parent_of(name)
    return name if parent is None else parent


def _layer_of_output(name: str) -> str:
    """Return `lstm` for `lstm:0`, which names one of several outputs."""
    layer, _, _ = name.partition(":")
    return layer if layer else name


def _unit_axis(array: Any) -> int:
    """Return the axis of the channels. Torch keeps them second, and JAX and NumPy code keep them last."""
    return 1 if hasattr(array, "is_cuda") and array.ndim > 3 else -1
