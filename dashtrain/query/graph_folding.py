"""Turns a model's graph into nested boxes, and opens only as many as a reader can take in at once."""

from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from dashtrain.core.records import INPUT_TYPE, Graph, Vertex

MAX_INITIAL_BOXES = 30  # The most boxes on screen before the viewer opens any.
_MAX_CHILDREN = 20
_CHUNK_SIZE = 10  # A box with too many children gets them in chunks of this size.
_MAX_PATTERN_LENGTH = 8  # In boxes.
# A few equal layers in a row, such as query, key and value, are not a repeated block.
_MIN_LAYERS_TO_FOLD = 8


@dataclass(eq=False, slots=True)
class Box:
    """A vertex, a module that holds other modules, or a run of neighbouring boxes. A run has no `name`."""

    name: str = ""
    type: str = ""
    vertex: Vertex | None = None
    children: list["Box"] = field(default_factory=list)
    repeats: int = 0  # How many equal blocks a run holds. It is 0 if the members differ.
    is_copy: bool = False  # The box is like the one before it, so it opens only when the viewer asks.
    key: int = 0
    is_open: bool = False

    def walk(self) -> Iterator["Box"]:
        """Yield this box and every box inside it, parents first."""
        pending = [self]  # Nested generators would pass each box through every level above it.
        while pending:
            box = pending.pop()
            yield box
            if box.children:
                pending += reversed(box.children)

    def vertices(self) -> list[Vertex]:
        """List the vertices inside this box, at any depth."""
        if self.vertex:
            return [self.vertex]
        return [box.vertex for box in self.walk() if box.vertex]

    def end_name(self, index: int) -> str:
        """Return the name of the first (`index` 0) or last (`index` -1) member of a run."""
        return self.name or self.children[index].end_name(index)


def fold(graph: Graph, *, opened: Collection[int], shut: Collection[int], selected: str | None) -> Box:
    """Build the boxes of a graph, and return the root box.

    `opened` and `shut` hold the keys of the boxes that the viewer has opened and closed. The boxes around
    the layer `selected` are opened too.
    """
    root = _build_tree(graph)
    for key, box in enumerate(root.walk()):
        box.key = key
    _open_boxes_that_fit(root)
    _apply_viewer_choices(root, opened, shut, selected)
    root.is_open = True
    return root


def _open_boxes_that_fit(root: Box) -> None:
    """Open boxes, from the outside inwards, while at most `MAX_INITIAL_BOXES` are on screen."""
    is_small_model = len(root.vertices()) <= MAX_INITIAL_BOXES
    shown_count = len(root.children)
    candidates = deque(root.children)
    while candidates:
        box = candidates.popleft()
        is_worth_opening = bool(box.children) and (is_small_model or not box.is_copy)
        count_if_opened = shown_count + len(box.children) - 1
        if is_worth_opening and count_if_opened <= MAX_INITIAL_BOXES:
            box.is_open = True
            shown_count = count_if_opened
            candidates += box.children


def _apply_viewer_choices(
    box: Box, opened: Collection[int], shut: Collection[int], selected: str | None
) -> bool:
    """Open and close boxes as the viewer chose. Return whether `box` is or holds the selected layer."""
    holds_selected = False
    for child in box.children:
        holds_selected |= _apply_viewer_choices(child, opened, shut, selected)
    can_open = bool(box.children) and box.key not in shut
    box.is_open = can_open and (box.is_open or box.key in opened or holds_selected)
    is_selected = box.vertex is not None and box.name == selected
    return holds_selected or is_selected


def _build_tree(graph: Graph) -> Box:
    root = Box()
    groups = {group.name: group for group in graph.groups}
    interleaved_groups = _find_interleaved_groups(graph)
    boxes: dict[str, Box] = {}

    def box_of_group(name: str | None) -> Box:
        if name is None:
            return root
        if name in interleaved_groups:
            return box_of_group(groups[name].parent)
        if name not in boxes:
            group = groups.get(name)
            boxes[name] = Box(name, group.type if group else "")
            box_of_group(group.parent if group else None).children.append(boxes[name])
        return boxes[name]

    is_large_model = len(graph.vertices) > MAX_INITIAL_BOXES
    for vertex in graph.vertices:
        is_unused = vertex.info.get("called") is False and not vertex.parameters
        if is_large_model and is_unused:
            continue  # An unused dropout or activation tells the reader nothing, and large models have many.
        box_of_group(vertex.parent).children.append(Box(vertex.name, vertex.type, vertex))
    _simplify(root, is_large_model)
    return root


def _find_interleaved_groups(graph: Graph) -> set[str]:
    """Find the groups that the forward pass enters more than once, such as the module lists of a U-Net.

    They get no frame, because the edges would cross it back and forth.
    """
    parents = {group.name: group.parent for group in graph.groups}
    entry_counts: Counter[str] = Counter()
    previous_groups: set[str] = set()
    parents_in_order = (
        vertex.parent
        for vertex in graph.vertices
        if vertex.type not in ("Parameters", INPUT_TYPE) and vertex.info.get("called") is not False
    )
    for name, _neighbours in groupby(parents_in_order):
        enclosing_groups = set()
        while name is not None and name in parents and name not in enclosing_groups:
            enclosing_groups.add(name)
            name = parents[name]
        entry_counts.update(enclosing_groups - previous_groups)
        previous_groups = enclosing_groups
    return {name for name, count in entry_counts.items() if count > 1}


def _simplify(box: Box, is_large_model: bool) -> None:
    """Remove the frames that hold only one box. In a large model, also fold repeated blocks."""
    # Of two frames around the same content, the outer one stays, because its name says more.
    while box.name and len(box.children) == 1 and box.children[0].children:
        box.children = box.children[0].children
    for child in box.children:
        if child.children:
            _simplify(child, is_large_model)
    box.children = [child.children[0] if len(child.children) == 1 else child for child in box.children]
    if is_large_model:
        box.children = _split_into_chunks(_fold_repeats(box.children))


def _fold_repeats(boxes: list[Box]) -> list[Box]:
    """Where equal blocks follow each other, keep the first block and put the others into one box."""
    layer_types = [tuple(vertex.type for vertex in box.vertices()) for box in boxes]
    folded: list[Box] = []
    start = 0
    while start < len(boxes):
        pattern_length, repeats = _find_longest_repeat(layer_types, start)
        end = start + pattern_length * repeats
        layer_count = sum(map(len, layer_types[start:end]))
        if repeats < 2 or layer_count < _MIN_LAYERS_TO_FOLD:
            folded.append(boxes[start])
            start += 1
            continue
        folded += boxes[start : start + pattern_length]
        folded.append(_box_copies(boxes[start + pattern_length : end], pattern_length))
        start = end
    return folded


def _box_copies(boxes: list[Box], pattern_length: int) -> Box:
    """Return one box for all repetitions of a block that is `pattern_length` boxes long."""
    copies = []
    for start in range(0, len(boxes), pattern_length):
        block = boxes[start : start + pattern_length]
        copy = block[0] if pattern_length == 1 else Box(children=block)
        copy.is_copy = True
        copies.append(copy)
    if len(copies) == 1:
        return copies[0]
    return _make_run(_split_into_chunks(copies, are_equal=True), len(copies))


def _find_longest_repeat(layer_types: list[tuple[str, ...]], start: int) -> tuple[int, int]:
    """Return the length and the count of the repeating pattern that covers the most boxes from `start` on."""
    best_length = 1
    best_repeats = 1
    remaining = len(layer_types) - start
    for length in range(1, min(_MAX_PATTERN_LENGTH, remaining // 2) + 1):
        if best_length * best_repeats == remaining:
            break
        pattern = layer_types[start : start + length]
        repeats = 1
        while layer_types[start + repeats * length : start + (repeats + 1) * length] == pattern:
            repeats += 1
        if repeats > 1 and length * repeats > best_length * best_repeats:
            best_length = length
            best_repeats = repeats
    return best_length, best_repeats


def _make_run(children: list[Box], repeats: int) -> Box:
    return Box(children=children, repeats=repeats, is_copy=repeats > 0)


def _split_into_chunks(boxes: list[Box], *, are_equal: bool = False) -> list[Box]:
    """Nest the boxes in runs until at most `_MAX_CHILDREN` remain."""

    def box_of_chunk(chunk: list[Box]) -> Box:
        if len(chunk) == 1:
            return chunk[0]
        repeats = sum(max(box.repeats, 1) for box in chunk) if are_equal else 0
        return _make_run(chunk, repeats)

    while len(boxes) > _MAX_CHILDREN:
        boxes = [
            box_of_chunk(boxes[start : start + _CHUNK_SIZE]) for start in range(0, len(boxes), _CHUNK_SIZE)
        ]
    return boxes
