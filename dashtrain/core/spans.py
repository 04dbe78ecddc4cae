"""Defines spans, which are the timed phases of a step: their fields, reserved names and record."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dashtrain.core.names import natural_key
from dashtrain.core.records import Floats, Integers, Spans

MAX_SPAN_NAMES = 100

# A span with one of these two names contains the other spans of its step.
STEP = "step"
TASK = "task"

# These phases have a fixed meaning.
DATA = "data"
SYNC = "sync"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
INITIAL_MODEL = "initial model"
PROCESS = "process"
_PHASE_ORDER = (INITIAL_MODEL, DATA, SYNC, FORWARD, PROCESS, BACKWARD, OPTIMIZER)
# In these phases, a fast worker may wait for a slow one. In a job that times its waits, only `SYNC` does.
WAITING = (SYNC, BACKWARD)

# The store computes these two for its summary.
OTHER = "other"  # The time of a step or a task that no phase covers.
# The time of a step without the `WAITING` phases. The name is empty so that it cannot clash with a user's
# span name, which must not be empty. It is part of the store's format, and must never be shown.
BUSY = ""

SPAN = np.dtype(
    [
        ("name", "<u4"),  # An index into a list of names.
        ("step", "<i8"),
        ("start", "<f8"),  # Unix time.
        ("duration", "<f4"),  # Seconds.
        ("own", "<f4"),  # The seconds during which no span that began later was open.
        ("examples", "<i8"),  # This is -1 if the number is unknown.
    ]
)
SpanArray: TypeAlias = NDArray[Any]

# A row holds a span's name, step, start, seconds and examples, and whether the span covers several steps.
# It is a plain tuple, because a job makes several in every training step.
SpanRow: TypeAlias = tuple[str, int, float, float, int, bool]
_ROW_FIELDS = 6
# The intervals of shorter spans are listed one by one. For all spans, that list could fill the memory.
_MAX_LISTED_INTERVALS = 32


class SpanColumns(NamedTuple):
    """Spans as arrays, with one value for each span."""

    name_indices: Integers
    steps: Integers
    starts: Floats
    durations: Floats
    examples: Integers
    is_within_step: NDArray[np.bool_]  # It is false for a span that covers several steps.

    def select(self, is_wanted: NDArray[np.bool_]) -> "SpanColumns":
        """Return some of the spans."""
        return SpanColumns._make(column[is_wanted] for column in self)

    def join(self, later: "SpanColumns") -> "SpanColumns":
        """Return these spans, followed by others."""
        return SpanColumns._make(map(np.concatenate, zip(self, later, strict=True)))


def phase_key(name: str) -> tuple[object, ...]:
    """Return a sort key that puts the fixed phases in the order of a step, then the user's, then `OTHER`."""
    if name in _PHASE_ORDER:
        position = _PHASE_ORDER.index(name)
    elif name == OTHER:
        position = len(_PHASE_ORDER) + 1
    else:
        position = len(_PHASE_ORDER)
    return position, natural_key(name)


def pack_spans(rows: Sequence[SpanRow], offset_seconds: float = 0.0) -> Spans:
    """Return the rows as a record, sorted by start. `offset_seconds` is added to each start."""
    return pack_columns(*as_columns(rows), offset_seconds)


def as_columns(rows: Sequence[SpanRow]) -> tuple[list[str], SpanColumns]:
    """Return the names of the rows, and their columns."""
    # `zip(*rows)` would create an iterator for each row, and so trigger full garbage collections.
    columns = [list(map(itemgetter(index), rows)) for index in range(_ROW_FIELDS)]
    names, steps, starts, durations, examples, covers_several_steps = columns
    name_indices = {name: index for index, name in enumerate(dict.fromkeys(names))}
    return list(name_indices), SpanColumns(
        name_indices=np.array([name_indices[name] for name in names], np.int64),
        steps=np.array(steps, np.int64),
        starts=np.array(starts, np.float64),
        durations=np.array(durations, np.float64),
        examples=np.array(examples, np.int64),
        is_within_step=~np.array(covers_several_steps, bool),
    )


def pack_columns(names: list[str], columns: SpanColumns, offset_seconds: float = 0.0) -> Spans:
    """Do what `pack_spans` does, for columns. It is fastest if the spans are nearly sorted already."""
    starts = columns.starts
    durations = columns.durations
    is_within_step = columns.is_within_step
    spans = np.zeros(len(starts), SPAN)
    spans["name"] = columns.name_indices
    spans["step"] = columns.steps
    spans["start"] = starts + offset_seconds
    spans["duration"] = durations
    spans["own"][is_within_step] = own_seconds(starts[is_within_step], durations[is_within_step])
    spans["examples"] = columns.examples
    return Spans(names, spans.take(_order_by_start(starts, durations)).tobytes())


def own_seconds(starts: Floats, durations: Floats) -> Floats:
    """Return how many seconds belong to each span alone.

    Each moment belongs to the open span that began last. If two began together, it belongs to the shorter.
    """
    order = _order_by_start(starts, durations)
    # The starts and ends of all spans divide the time into intervals. Some of these have no length.
    edges = np.concatenate([starts[order], (starts + durations)[order]])
    edge_order = np.argsort(edges, kind="stable")
    edge_positions = np.empty_like(edge_order)
    edge_positions[edge_order] = np.arange(len(edges))
    owners = _find_owners(edge_positions[: len(order)], edge_positions[len(order) :])
    seconds = np.empty(len(order))
    seconds[order] = np.bincount(owners + 1, np.diff(edges[edge_order]), len(order) + 1)[1:]
    return seconds


def _order_by_start(starts: Floats, durations: Floats) -> Integers:
    """Of spans that begin together, the longest comes first."""
    # Complex numbers sort by both parts. Unlike `lexsort`, that takes one pass if they are in order already.
    return np.argsort(starts - 1j * durations, kind="stable")


def _find_owners(firsts: Integers, ends: Integers) -> Integers:
    """Return for each interval the last span that covers it, or -1. A span covers `first` up to `end`."""
    owners = np.full(max(2 * len(firsts) - 1, 0), -1)
    lengths = (ends - firsts).clip(0)
    is_long = lengths > _MAX_LISTED_INTERVALS
    for span in np.flatnonzero(is_long).tolist():
        owners[firsts[span] : ends[span]] = span
    lengths[is_long] = 0
    listed_spans = np.arange(len(firsts)).repeat(lengths)
    first_entries = lengths.cumsum() - lengths
    listed_intervals = np.arange(len(listed_spans)) + (firsts - first_entries)[listed_spans]
    np.maximum.at(owners, listed_intervals, listed_spans)
    return owners
