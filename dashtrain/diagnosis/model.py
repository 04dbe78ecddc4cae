"""What the rules know about the structure of the model."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dashtrain.core.records import INPUT_TYPE, Edge, Graph, Layout, Vertex

Flags: TypeAlias = NDArray[np.bool_]
Positions: TypeAlias = NDArray[np.intp]

_MAX_CACHED_LAYOUTS = 50
_CRITIC_NAME = re.compile(r"(\b|_)(critic|value_net|value_head)(\b|_)", re.IGNORECASE)


class Model:
    """The graph and the totals of a model. A job may have recorded neither of them.

    What is computed for a layout is cached, because most reports of a job have the same layouts.
    """

    def __init__(self, graph: Graph, totals: dict[str, Any]) -> None:
        self.graph = graph
        self.totals = totals
        self.has_several_models = _count_models(totals) > 1
        self.vertices = {vertex.name: vertex for vertex in graph.vertices}
        self.is_agent = totals.get("is_agent") is True or any(map(_CRITIC_NAME.search, self.vertices))
        self._forward_position = {name: position for position, name in enumerate(self.vertices)}
        self._layouts: dict[Layout, Layout] = {}
        # A key holds the ids of layouts. The value holds the layouts too, so that no id is used again.
        self._results: dict[Hashable, tuple[tuple[Layout, ...], Any]] = {}

    def intern(self, layout: Layout) -> Layout:
        """Return the first layout that was equal to this one, so that its cached results are used."""
        if len(self._layouts) > _MAX_CACHED_LAYOUTS:
            self._layouts = {}
            self._results = {}
        return self._layouts.setdefault(layout, layout)

    def in_forward_order(self, layers: Iterable[str]) -> list[str]:
        """Return the layers sorted, each of them once. Those that are not in the graph come last."""
        return sorted(dict.fromkeys(layers), key=self._position_of)

    def flag_layers(self, layout: Layout, test: Callable[[Vertex | None], bool]) -> Flags:
        """Return for each tensor whether its layer passes the test. A layer outside the graph is None."""

        def compute() -> Flags:
            return np.array([test(self.vertices.get(layer)) for layer in layout.layers], bool)

        return self._cached((test, id(layout)), (layout,), compute)

    def find_positions(self, target: Layout, source: Layout) -> Positions:
        """Return the position in `source` of each tensor of `target`, or -1 where it has none."""

        def compute() -> Positions:
            positions = {name: position for position, name in enumerate(source.names)}
            return np.array([positions.get(name, -1) for name in target.names], np.intp)

        return self._cached((id(target), id(source)), (target, source), compute)

    def find_matrices(self, layout: Layout) -> Positions:
        """Return the positions of the weights with two or more dimensions, in forward order.

        Lookup tables and class tokens are left out.
        """

        def compute() -> Positions:
            is_lookup = self.flag_layers(layout, _is_lookup_table)
            has_rows = np.array([len(shape) > 1 for shape in layout.shapes], bool)
            positions = [position for position in np.flatnonzero(has_rows) if not is_lookup[position]]
            positions.sort(key=lambda position: self._position_of(layout.layers[position]))
            return np.array(positions, np.intp)

        return self._cached(("matrices", id(layout)), (layout,), compute)

    def group_by_model(self, layers: list[str]) -> list[Positions]:
        """Return the positions of each model's layers. If there are several models, each has a prefix."""
        if not self.has_several_models:
            return [np.arange(len(layers))]
        prefixes = np.array([layer.partition(".")[0] for layer in layers])
        return [np.flatnonzero(prefixes == prefix) for prefix in np.unique(prefixes)]

    def is_input(self, layer: str) -> bool:
        if vertex := self.vertices.get(layer):
            return vertex.type == INPUT_TYPE
        return layer.partition(":")[0] == "input"

    def with_upstream_layers(self, layers: set[str]) -> set[str]:
        """Return these layers, and all layers whose output reaches one of them."""
        reached = set(layers)
        for edge in sorted(self.graph.edges, key=lambda edge: -self._forward_position.get(edge.target, 0)):
            if edge.target in reached:
                reached.add(edge.source)
        return reached

    def find_networks(self, layers: Collection[str]) -> list[int]:
        """Return the numbers of the networks that hold these layers, or nothing if a layer is unknown."""
        network_by_layer = self._network_by_layer
        if not all(layer in network_by_layer for layer in layers):
            return []
        return sorted({network_by_layer[layer] for layer in layers})

    def flag_network_outputs(self, layout: Layout) -> Flags:
        """Return for each tensor whether its layer is known to come after all weights of its network."""

        def compute() -> Flags:
            feeds_weights: set[str] = set()
            for edge in sorted(self._inner_edges, key=lambda edge: -self._position_of(edge.target)):
                if edge.target in feeds_weights or self.vertices[edge.target].parameters:
                    feeds_weights.add(edge.source)
            # A graph with only inferred edges shows an order, and not what feeds what.
            traced = {edge.target for edge in self._inner_edges if not edge.inferred}
            return np.array([layer in traced and layer not in feeds_weights for layer in layout.layers], bool)

        return self._cached(("outputs", id(layout)), (layout,), compute)

    @cached_property
    def _inner_edges(self) -> list[Edge]:
        """The edges between the layers of one model, without those from an input or another model."""
        edges = []
        for edge in self.graph.edges:
            if edge.source not in self.vertices or edge.target not in self.vertices:
                continue
            has_one_prefix = edge.source.partition(".")[0] == edge.target.partition(".")[0]
            if not self.is_input(edge.source) and (has_one_prefix or not self.has_several_models):
                edges.append(edge)
        return edges

    @cached_property
    def _network_by_layer(self) -> dict[str, int]:
        """Layers are in one network if edges join them. An actor and a critic share only their input."""
        neighbours: dict[str, list[str]] = defaultdict(list)
        for edge in self._inner_edges:
            neighbours[edge.source].append(edge.target)
            neighbours[edge.target].append(edge.source)
        network_by_layer: dict[str, int] = {}
        for network, first_layer in enumerate(neighbours):
            waiting = [first_layer]
            while waiting:
                layer = waiting.pop()
                if layer not in network_by_layer:
                    network_by_layer[layer] = network
                    waiting += neighbours[layer]
        return network_by_layer

    def find_head(self) -> str | None:
        """Return the last layer that has parameters and an output of a known size."""
        return self._head

    @cached_property
    def _head(self) -> str | None:
        for vertex in reversed(self.graph.vertices):
            is_called = vertex.info.get("called") is not False
            if vertex.parameters and is_called and _read_output_size(vertex) is not None:
                return vertex.name
        return None

    def count_classes(self) -> int | None:
        """Return the size of the last layer's output, or None if it is not known."""
        head = self.find_head()
        return None if head is None else _read_output_size(self.vertices[head])

    def _position_of(self, layer: str) -> int:
        return self._forward_position.get(layer, len(self._forward_position))

    def _cached(
        self, key: Hashable, layouts: tuple[Layout, ...], compute: Callable[[], NDArray[Any]]
    ) -> NDArray[Any]:
        if key not in self._results:
            self._results[key] = layouts, compute()
        result: NDArray[Any] = self._results[key][1]
        return result


def mentions(vertex: Vertex | None, word: str) -> bool:
    """Return whether the type or the activation function of a layer contains a lower-case word."""
    if vertex is None:
        return False
    return word in vertex.type.lower() or word in str(vertex.info.get("activation", "")).lower()


def _read_output_size(vertex: Vertex) -> int | None:
    vector_sizes = [shape[0] for shape in vertex.info.get("shapes", {}).values() if len(shape) == 1]
    size = vertex.info.get("size", vector_sizes[0] if vector_sizes else None)
    return size if isinstance(size, int) else None


def _is_lookup_table(vertex: Vertex | None) -> bool:
    return mentions(vertex, "embedding") or mentions(vertex, "parameters")


def _count_models(totals: dict[str, Any]) -> int:
    if isinstance(totals.get("models"), int):
        return int(totals["models"])
    # Released versions stored no count. They only joined the models' types, as in "Generator + Critic".
    return len(totals.get("type", "").split(" + "))
