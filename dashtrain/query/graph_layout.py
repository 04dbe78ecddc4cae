"""Computes where the boxes and edges of a model's graph are drawn.

The main path runs from top to bottom. Branches lie to its right, and skip connections to its left.
All sizes are in pixels.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from dashtrain.core.records import INPUT_TYPE, Edge, Graph
from dashtrain.query.graph_folding import Box

NODE_WIDTH = 156
NODE_HEIGHT = 36
_GAP_X = 14
_GAP_Y = 20
_FRAME_PADDING = 8
_FRAME_TITLE_HEIGHT = 22
_LANE_WIDTH = 9  # The distance between two skip connections that run side by side.
# The distance from a column to its first lane, in lane widths. The main path has more room on its left.
_MAIN_PATH_LANE_MARGIN = 1.6
_BRANCH_LANE_MARGIN = 0.8
_MAX_BOXES_IN_ROW = 3
_REMEMBERED_JOINS = 3

Point = tuple[float, float]
_Sources = dict[Box, set[Box]]  # For each box, the boxes with the same parent that feed it.


@dataclass
class PlacedBox:
    """A box with its position and size."""

    box: Box
    parent: Box
    left: float
    top: float
    width: float = NODE_WIDTH
    height: float = NODE_HEIGHT

    @property
    def centre(self) -> Point:
        return self.left + self.width / 2, self.top + self.height / 2


@dataclass
class Link:
    """An edge between two boxes that are on screen."""

    source: PlacedBox
    target: PlacedBox
    inferred: bool
    corners: list[Point] = field(default_factory=list)
    is_skip: bool = False  # A skip connection leaves from the left side, and arrives at the left side.


@dataclass(frozen=True)
class Drawing:
    """Everything that is needed to draw a graph."""

    nodes: list[PlacedBox]
    frames: list[PlacedBox]  # The open boxes, outermost first.
    links: list[Link]
    bounds: tuple[float, float, float, float]  # Left, top, right and bottom.


class _UsedLane(NamedTuple):
    column_left: float
    number: int
    top: float
    bottom: float


def draw(graph: Graph, root: Box) -> Drawing:
    """Lay out a graph whose boxes `fold` has opened or closed."""
    paths: dict[str, list[Box]] = {}
    _find_paths(root, [], paths)
    sources: _Sources = defaultdict(set)
    is_inferred_by_pair: dict[tuple[Box, Box], bool] = {}
    for edge in _list_edges_to_draw(graph, paths):
        source_path = paths[edge.source]
        target_path = paths[edge.target]
        visible_pair = source_path[-1], target_path[-1]
        if source_path[-1] is target_path[-1]:
            continue  # The edge lies inside a closed box.
        source_sibling, target_sibling = _find_siblings(source_path, target_path)
        sources[target_sibling].add(source_sibling)
        is_inferred_by_pair[visible_pair] = edge.inferred and is_inferred_by_pair.get(visible_pair, True)

    placed: dict[Box, PlacedBox] = {}
    _place_children(root, 0, 0, sources, placed)
    nodes = [node for node in placed.values() if not node.box.is_open]
    links = [
        Link(placed[source], placed[target], is_inferred)
        for (source, target), is_inferred in is_inferred_by_pair.items()
    ]
    _route_links(links, nodes)
    _widen_frames(root, placed, links)
    frames = [placed[box] for box in root.walk() if box in placed and box.is_open]
    return Drawing(nodes, frames, links, _measure_bounds(list(placed.values()), links))


def _measure_bounds(boxes: list[PlacedBox], links: list[Link]) -> tuple[float, float, float, float]:
    x_values = [box.left for box in boxes]
    x_values += [box.left + box.width for box in boxes]
    x_values += [x for link in links for x, _y in link.corners]
    bottom = max((box.top + box.height for box in boxes), default=0)
    return min(x_values, default=0), 0, max(x_values, default=0), bottom


def _find_paths(box: Box, ancestors: list[Box], paths: dict[str, list[Box]]) -> None:
    """Fill `paths` with, for each vertex, the open boxes around it and then the box that shows it."""
    for child in box.children:
        if child.is_open:
            _find_paths(child, [*ancestors, child], paths)
        else:
            names = (vertex.name for vertex in child.vertices())
            paths.update(dict.fromkeys(names, [*ancestors, child]))  # noqa: RUF024 - No path is ever changed.


def _find_siblings(first_path: list[Box], second_path: list[Box]) -> tuple[Box, Box]:
    """Return the two boxes at which two different paths separate. They have the same parent."""
    pairs = zip(first_path, second_path, strict=False)
    return next((first, second) for first, second in pairs if first is not second)


def _list_edges_to_draw(graph: Graph, paths: dict[str, list[Box]]) -> list[Edge]:
    """Leave out the edges that a residual stream implies.

    In a residual stream every block feeds all later blocks. Only the edge from the latest addition is drawn.
    """
    positions = {vertex.name: position for position, vertex in enumerate(graph.vertices)}
    edges_into: dict[str, dict[str, Edge]] = defaultdict(dict)
    for edge in graph.edges:
        if edge.source in paths and edge.target in paths:
            edges_into[edge.target][edge.source] = edge

    # For each vertex, the later vertices to whose output its own output has been added.
    added_to: dict[str, list[str]] = defaultdict(list)
    edges: list[Edge] = []
    for target in sorted(edges_into, key=positions.__getitem__):
        incoming = edges_into[target]
        if len(incoming) == 1:  # Most vertices have one source, and a single edge is never implied.
            edges += incoming.values()
            continue
        newest_source = max(incoming, key=positions.__getitem__)
        for source, edge in incoming.items():
            is_implied = any(later in incoming and later != newest_source for later in added_to[source])
            if not is_implied:
                edges.append(edge)
            if source == newest_source:
                continue
            if is_implied:
                added_to[source] = added_to[source][-_REMEMBERED_JOINS:]
            added_to[source].append(newest_source)
    return edges


def _arrange_in_rows(boxes: list[Box], sources: _Sources) -> list[list[Box]]:
    """Put each box in a row below its sources. `boxes` are in the order of execution."""
    # The depth of a box is the length of the longest chain that ends there.
    # An edge against the order of execution, into a module that is used twice, is ignored.
    depths: dict[Box, int] = {}
    for box in boxes:
        depths[box] = max((depths[source] + 1 for source in sources[box] if source in depths), default=0)

    levels = dict(depths)
    deepest_level = max(levels.values(), default=0)
    for box in reversed(boxes):
        target_levels = [
            levels[target] for target in boxes if box in sources[target] and levels[target] > levels[box]
        ]
        is_never_called = box.vertex is not None and box.vertex.info.get("called") is False
        if is_never_called and not target_levels:
            levels[box] = deepest_level + 1
        elif target_levels and box.type != INPUT_TYPE:
            levels[box] = min(target_levels) - 1  # A short branch sits just above the box that it feeds.

    rows = []
    for level in sorted(set(levels.values())):
        row = [box for box in boxes if levels[box] == level]
        # The deepest box comes first, so it lies on the main path.
        row.sort(key=lambda box: (box.type == "Parameters", -depths[box]))
        rows += [row[start : start + _MAX_BOXES_IN_ROW] for start in range(0, len(row), _MAX_BOXES_IN_ROW)]
    return rows


def _place_children(
    parent: Box, left: float, top: float, sources: _Sources, placed: dict[Box, PlacedBox]
) -> Point:
    """Add everything inside `parent` to `placed`, and return the right and bottom edges of it all.

    The first node of each row starts at `left`.
    """
    right = left
    bottom = top - _GAP_Y
    for row in _arrange_in_rows(parent.children, sources):
        x = left
        y = bottom + _GAP_Y
        for box in row:
            if box.is_open:
                if box is not row[0]:
                    x += _FRAME_PADDING * _count_open_levels(box)
                inner_right, inner_bottom = _place_children(box, x, y + _FRAME_TITLE_HEIGHT, sources, placed)
                width = inner_right + _FRAME_PADDING - x
                height = inner_bottom + _FRAME_PADDING - y
                placed[box] = PlacedBox(box, parent, x, y, width, height)
            else:
                placed[box] = PlacedBox(box, parent, x, y)
            right = max(right, x + placed[box].width)
            bottom = max(bottom, y + placed[box].height)
            x += placed[box].width + _GAP_X
    return right, bottom


def _count_open_levels(box: Box) -> int:
    if not box.is_open:
        return 0
    return 1 + max(map(_count_open_levels, box.children))


def _route_links(links: list[Link], nodes: list[PlacedBox]) -> None:
    """Give corners to the links that cannot be straight lines. Short links get the inner lanes."""
    used_lanes: list[_UsedLane] = []
    for link in sorted(links, key=lambda link: abs(link.target.top - link.source.top)):
        source_x, source_y = link.source.centre
        target_x, target_y = link.target.centre
        top, bottom = sorted((source_y, target_y))
        other_nodes = [node for node in nodes if node is not link.source and node is not link.target]
        nodes_between = [node for node in other_nodes if top < node.centre[1] < bottom]
        changes_column = abs(source_x - target_x) >= NODE_WIDTH
        if source_y < target_y and changes_column:
            # The link runs down the outer of the two columns, which is less likely to hold other nodes.
            if target_x > source_x or not nodes_between:
                turn_y = link.source.top + NODE_HEIGHT + _GAP_Y / 2
            else:
                turn_y = link.target.top - _GAP_Y / 2
            link.corners = [(source_x, turn_y), (target_x, turn_y)]
            continue
        is_blocked = any(abs(node.centre[0] - source_x) < NODE_WIDTH / 2 for node in nodes_between)
        if target_y < source_y or is_blocked:
            lane_x = _take_lane(used_lanes, min(link.source.left, link.target.left), top, bottom)
            link.corners = [(lane_x, source_y + NODE_HEIGHT / 4), (lane_x, target_y - NODE_HEIGHT / 4)]
            link.is_skip = True


def _take_lane(used_lanes: list[_UsedLane], column_left: float, top: float, bottom: float) -> float:
    """Reserve the nearest free lane to the left of a column, and return its x coordinate."""
    taken_numbers = {
        lane.number
        for lane in used_lanes
        if lane.column_left == column_left and lane.top < bottom and top < lane.bottom
    }
    number = 0
    while number in taken_numbers:
        number += 1
    used_lanes.append(_UsedLane(column_left, number, top, bottom))
    margin = _MAIN_PATH_LANE_MARGIN if column_left == 0 else _BRANCH_LANE_MARGIN
    return column_left - _LANE_WIDTH * (number + margin)


def _widen_frames(box: Box, placed: dict[Box, PlacedBox], links: list[Link]) -> None:
    """Move each frame's left edge outwards, so that it encloses the skip connections inside the frame."""
    for child in box.children:
        if not child.is_open:
            continue
        _widen_frames(child, placed, links)
        inside = set(child.walk())
        left_edges = [placed[grandchild].left for grandchild in child.children]
        for link in links:
            if link.source.box in inside and link.target.box in inside:
                left_edges += [x for x, _y in link.corners]
        frame = placed[child]
        new_left = min(left_edges) - _FRAME_PADDING
        frame.width = frame.width + frame.left - new_left
        frame.left = new_left
