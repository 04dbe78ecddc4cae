"""Summarises the spans of every step, in a limited number of blocks of steps.

For each span name, a block holds a sparse histogram of the time that one step spent under that name.
Histograms can be added together, so blocks are merged as they get older, and still give a median.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dashtrain.core.records import Floats, Integers
from dashtrain.core.spans import BUSY, OTHER, STEP, TASK, WAITING, SpanArray

BINS_PER_OCTAVE = 8
_NEWEST_BLOCK_SHIFT = 3  # The newest blocks are 8 steps wide.
_OLDEST_BLOCKS_SHIFT = 6  # The oldest blocks each cover about a 64th of all steps.
_MIN_AGE_WIDTHS = 4  # A block is formed only when it is at least this many times its own width old.
_MIN_SECONDS = 1e-7

# To sort by block, name and bin at once, the three numbers are packed into one 64-bit key.
_NAME_BITS = 32
_BIN_BITS = 10
_BIN_OFFSET = 1 << (_BIN_BITS - 1)  # The bins of times under a second are negative.

# The summary needs an id for these names, even if no span has them.
SUMMED_NAMES = (STEP, TASK, OTHER, BUSY, *WAITING)

# `steps` counts the steps, `seconds` and `own` are totals, and `longest` is the maximum for one step.
_SUMS = [("steps", "<i8"), ("seconds", "<f8"), ("own", "<f8"), ("longest", "<f4")]
# One bin of the histogram of one name. It starts at `2 ** (bin / BINS_PER_OCTAVE)` seconds.
BIN = np.dtype([("name", "<u4"), ("bin", "<i2"), *_SUMS])
# The total over all bins of one name. `typical` is the median of `own`, with 0 for a step without the name.
CELL = np.dtype([("name", "<u4"), *_SUMS, ("typical", "<f4")])
Entries: TypeAlias = NDArray[Any]  # An array of `BIN` or of `CELL`.


class StepTotals(NamedTuple):
    """The totals of some spans for each step. The first four arrays have one value for each step."""

    steps: Integers
    seconds: Floats
    examples: Integers
    empty_tasks: Integers  # The number of tasks that got no data.
    bins: Entries  # There is one `BIN` for each name in each step.
    step_indices: Integers  # For each of the `bins`, the index of its step in `steps`.
    span_bounds: Integers  # The index of each step's first span, and then the number of spans.


def find_block_starts(steps: Integers, newest_step: int) -> Integers:
    """Return the first step of each step's block. As `newest_step` grows, blocks join but never split."""
    starts = steps >> _NEWEST_BLOCK_SHIFT << _NEWEST_BLOCK_SHIFT
    widest_shift = newest_step.bit_length() - _OLDEST_BLOCKS_SHIFT
    for shift in range(_NEWEST_BLOCK_SHIFT + 1, widest_shift + 1):
        wider_starts = steps >> shift << shift
        is_old_enough = wider_starts + ((_MIN_AGE_WIDTHS + 1) << shift) <= newest_step + 1
        starts = np.where(is_old_enough, wider_starts, starts)
    return starts


def sum_by_step(spans: SpanArray, name_ids: Mapping[str, int]) -> StepTotals:
    """Add up spans that are sorted by step. `name_ids` must have their names and `SUMMED_NAMES`.

    In the result, `STEP` is the whole time of a step, `BUSY` is that time without the waiting, and `OTHER` is
    the time that no phase covers.
    """
    # The sums are computed in tables that have a row for each name and a column for each step.
    sorted_ids = np.array(sorted(name_ids.values()))
    row_of = {name: int(sorted_ids.searchsorted(name_id)) for name, name_id in name_ids.items()}
    span_bounds = np.append(find_group_starts(spans["step"]), len(spans))
    steps = spans["step"][span_bounds[:-1]]
    span_columns = np.arange(len(steps)).repeat(span_bounds[1:] - span_bounds[:-1])
    flat_indices = sorted_ids.searchsorted(spans["name"]) * len(steps) + span_columns

    def sum_into_table(values: NDArray[Any]) -> Floats:
        sums = np.bincount(flat_indices, values, len(sorted_ids) * len(steps))
        return sums.astype(np.float64, copy=False).reshape(len(sorted_ids), -1)

    seconds = sum_into_table(spans["duration"])
    own = sum_into_table(spans["own"])
    examples = sum_into_table(np.maximum(spans["examples"], 0))

    step_seconds = own.sum(axis=0)
    uncovered_seconds = own[row_of[STEP]] + own[row_of[TASK]]
    waiting_seconds = own[[row_of[name] for name in WAITING]].sum(axis=0)
    own[row_of[TASK]] = 0
    for table in (seconds, own):
        table[row_of[OTHER]] += uncovered_seconds
        table[row_of[BUSY]] = step_seconds - waiting_seconds
        table[row_of[STEP]] = step_seconds

    has_time = seconds > 0
    durations = seconds[has_time]
    bins = np.empty(len(durations), BIN)
    bins["name"] = sorted_ids.repeat(has_time.sum(axis=1))
    bins["steps"] = 1
    bins["own"] = own[has_time]
    bins["seconds"] = durations
    bins["longest"] = durations
    bins["bin"] = np.floor(BINS_PER_OCTAVE * np.log2(np.maximum(durations, _MIN_SECONDS)))

    is_empty_task = (spans["name"] == name_ids[TASK]) & (spans["examples"] == 0)
    return StepTotals(
        steps=steps,
        seconds=step_seconds,
        examples=examples.max(axis=0).astype(np.int64),
        empty_tasks=np.bincount(span_columns[is_empty_task], minlength=len(steps)),
        bins=bins,
        step_indices=np.broadcast_to(np.arange(len(steps)), has_time.shape)[has_time],
        span_bounds=span_bounds,
    )


def merge_bins(blocks: Integers, bins: Entries) -> tuple[Integers, Entries]:
    """Add up the entries that have the same block, name and bin. `blocks` has a small index for each entry.

    Return the block indices and the merged entries, sorted by block, name and bin.
    """
    block_and_name = (blocks << _NAME_BITS) + bins["name"].astype(np.int64)
    keys = (block_and_name << _BIN_BITS) + bins["bin"] + _BIN_OFFSET
    order = np.argsort(keys, kind="stable")
    starts = find_group_starts(keys[order])
    merged = bins.take(order[starts])
    _sum_groups(merged, bins.take(order), starts)
    return blocks[order[starts]], merged


def sum_into_cells(blocks: Integers, bins: Entries, step_name_id: int) -> tuple[Integers, Entries]:
    """Sum the result of `merge_bins` into a `CELL` for each block and name. Return the blocks and cells."""
    starts = find_group_starts((blocks << _NAME_BITS) + bins["name"])
    cell_blocks = blocks[starts]
    cells = np.zeros(len(starts), CELL)
    cells["name"] = bins["name"][starts]
    _sum_groups(cells, bins, starts)

    # The cell of `STEP` knows how many steps its block has.
    step_counts = np.where(cells["name"] == step_name_id, cells["steps"], 0)
    block_steps = np.bincount(cell_blocks, step_counts)[cell_blocks].astype(np.int64)
    block_steps = np.maximum(block_steps, cells["steps"])
    # The steps without a name count as 0, so they come first in the order that the median is taken from.
    steps_without_name = block_steps - cells["steps"]
    median_position = (block_steps - 1) // 2 - steps_without_name
    cumulative_steps = np.cumsum(bins["steps"])
    steps_before_cell = cumulative_steps[starts] - bins["steps"][starts]
    median_bins = bins.take(cumulative_steps.searchsorted(steps_before_cell + median_position, "right"))
    cells["typical"] = np.where(median_position < 0, 0, median_bins["own"] / median_bins["steps"])
    return cell_blocks, cells


def find_group_starts(sorted_keys: Integers) -> Integers:
    """Return the index at which each run of equal keys begins."""
    is_start = np.ones(len(sorted_keys), bool)
    is_start[1:] = sorted_keys[1:] != sorted_keys[:-1]
    return is_start.nonzero()[0]


def _sum_groups(result: Entries, entries: Entries, starts: Integers) -> None:
    for field, _ in _SUMS:
        combine = np.maximum if field == "longest" else np.add
        result[field] = combine.reduceat(entries[field], starts)
