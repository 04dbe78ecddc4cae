"""The second pass over a tensor, which fills the histogram.

The first pass has found the extremes of each block, and they decide how the block is counted:

- A block that lies within one bin is not read at all. Most blocks of a gradient with outliers do.
- A block that spans a few bins is compared with the edges between them.
- In any other block, each value is scaled to its bin. If one was so near an edge that rounding may have
  chosen the wrong side, the result is dropped, and the block is compared with the edges after all.

Scaled values are counted without touching memory. A value sets one bit of a 32-bit word, and the words are
added up bit by bit. The sums are held in "planes": plane `n` has the `n`th binary digit of every counter.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dashtrain.kernels.llvm_loops.language import (
    F32,
    F64,
    I16,
    I32,
    I64,
    Array,
    Code,
    Value,
    Variable,
    intrinsic,
    maximum,
    minimum,
    where,
)
from dashtrain.kernels.llvm_loops.scanning import BLOCK, BLOCK_FACTS, CACHE_LINE, START

WORD_BINS = 32  # One word counts this many bins. A block is read once for each word that it needs.
PLANES = 32
_MAX_COMPARED_EDGES = 4  # With more edges than this, scaling is faster than comparing.
_FRACTION_BITS = 16  # A position is a fixed-point number. Its upper half is the bin.
_ONE = 1 << _FRACTION_BITS
_GROUP_LEVELS = 4  # The vectors are added up in groups of 2 to the power of this number.


class _Scaling(NamedTuple):
    """Turns a value into its position. That is too small by up to `margin`, and never too large."""

    factor: Value
    offset: Value
    margin: Value
    is_usable: Value


def count_scratch(bins: int, lanes: int) -> int:
    """Return how many 32-bit numbers `count_bins` needs to work in."""
    return CACHE_LINE + BLOCK + (bins // WORD_BINS + 1) * PLANES * lanes + bins + 1


def count_bins(
    code: Code, values: Array, count: Value, bins: Value, state: Array, block_facts: Array, scratch: Array
) -> None:
    """Add the finite values to the counts that follow the state of `scan`. Its extremes must differ.

    The counts are 64-bit integers, for equal bins from the least to the greatest value.
    """
    counts = state.starting_at(len(START)).view(I64)
    words = scratch.aligned()
    planes = words.starting_at(BLOCK)
    planes_size = (bins // WORD_BINS + 1) * (PLANES * code.lanes)
    with code.loop(0, planes_size, code.lanes) as index:
        planes.write(index, code.constant(0, I32, code.lanes))
    limits = planes.starting_at(planes_size).view(F32)

    low = state[0]
    high = state[1]
    width = (high - low) / bins.to(F64)
    _find_limits(code, low, width, bins, limits)
    scaling = _choose_scaling(code, low, high, width)

    def find_bin(value: Value) -> Value:
        guess = minimum(((value - low) / width).to(I64), bins - 1)  # It is wrong by one at most.
        return guess - (value < limits[guess].to(F64)).to(I64) + (value >= limits[guess + 1].to(F64)).to(I64)

    with code.loop(0, count, BLOCK) as start:
        block = values.starting_at(start)
        ahead = block.starting_at(2 * BLOCK)  # That block is fetched while this one is counted.
        size = minimum(count - start, BLOCK)
        facts = block_facts.starting_at(start // BLOCK * BLOCK_FACTS)
        finite = facts[2].to(I64)
        with code.when(finite > 0):
            first = find_bin(facts[0])
            last = find_bin(facts[1])
            is_scaled = code.variable(
                scaling.is_usable & finite.equals(BLOCK) & (last - first > _MAX_COMPARED_EDGES)
            )
            end_word = code.variable(where(is_scaled, last // WORD_BINS + 1, 0))
            with code.loop(first // WORD_BINS, end_word) as word:
                is_scaled.set(_write_words(code, block, scaling, word, words, ahead))
                with code.when(is_scaled):
                    _count_words(code, words, planes.starting_at(word * (PLANES * code.lanes)), ahead)
                end_word.set(where(is_scaled, end_word, 0))
            with code.when(~is_scaled):
                _count_by_comparing(code, block, size, finite, first, last, limits, counts, ahead)

    with code.when(count >= BLOCK):
        _add_planes_to_counts(code, planes, bins, counts)


def _find_limits(code: Code, low: Value, width: Value, bins: Value, limits: Array) -> None:
    """Write the least float32 that belongs to each bin. The outer bins reach to infinity."""
    with code.loop(1, bins) as index:
        edge = index.to(F64) * width + low  # This rounds as `np.linspace` does.
        nearest = edge.to(F32)
        bits = nearest.view(I32)
        next_above = where(bits < 0, bits - 1, bits + 1).view(F32)
        limits[index] = where(nearest.to(F64) < edge, next_above, nearest)
    limits[0] = code.constant(-math.inf, F32)
    limits[bins] = code.constant(math.inf, F32)


def _choose_scaling(code: Code, low: Value, high: Value, width: Value) -> _Scaling:
    factor = code.constant(_ONE, F64) / width
    # The factor, the offset, the product and the sum are each rounded to float32.
    magnitude = maximum(abs(low), abs(high))
    error = ((magnitude * 2 + abs(low) + (high - low)) * factor + _ONE) * 2.0**-24
    margin = error * 2
    # With a wider margin, most blocks would have a value near an edge.
    is_usable = (margin < _ONE / BLOCK) & (width > 1e-30) & (width < 1e35)
    offset = (low * factor + error) * -1
    return _Scaling(factor.to(F32).repeat(code.lanes), offset.to(F32).repeat(code.lanes), margin, is_usable)


def _write_words(
    code: Code, block: Array, scaling: _Scaling, word: Value, words: Array, ahead: Array
) -> Value:
    """Set one bit for each value in the bins of this word. Return false if a value is near an edge."""
    lanes = code.lanes
    first_bin = (word * WORD_BINS).to(I32).repeat(lanes)
    one = code.constant(1, I32, lanes)
    greatest_halves = code.variable(0, I16, 2 * lanes)
    with code.loop(0, BLOCK, 2 * CACHE_LINE) as start:
        ahead.prefetch(start >> 1)
        for offset in range(0, 2 * CACHE_LINE, lanes):
            value = block.starting_at(start).read(offset, lanes)
            # Half of a ReLU's outputs lie on the lowest edge. Cutting towards zero puts them back on it.
            position = intrinsic("fmuladd", value, scaling.factor, scaling.offset).to(I32)
            greatest_halves.set(intrinsic("umax", greatest_halves, position.view(I16)))
            bit = (position >> _FRACTION_BITS) ^ first_bin
            words.starting_at(start).write(offset, where(bit.is_index_below(WORD_BINS), one << bit, 0))
    greatest_fraction = (greatest_halves.view(I32) & (_ONE - 1)).max()
    return (greatest_fraction + 1).to(F64) + scaling.margin <= _ONE


def _count_words(code: Code, words: Array, planes: Array, ahead: Array) -> None:
    """Add the words of a block to the planes."""
    lanes = code.lanes
    block_planes = [code.variable(0, I32, lanes) for _ in range((BLOCK // lanes).bit_length())]
    group_size = lanes << _GROUP_LEVELS
    with code.loop(0, BLOCK, group_size) as start:
        for line in range(0, group_size // 2, CACHE_LINE):
            ahead.starting_at(start >> 1).prefetch(BLOCK // 2 + line)
        group = words.starting_at(start)
        vectors = (group.read(offset, lanes) for offset in range(0, group_size, lanes))
        carry = _add_words(vectors, block_planes[:_GROUP_LEVELS])
        for plane in block_planes[_GROUP_LEVELS:]:
            next_carry = plane & carry
            plane.set(plane ^ carry)
            carry = next_carry
    _add_planes(code, block_planes, planes)


def _add_words(vectors: Iterator[Value], planes: list[Variable]) -> Value:
    """Add `2 ** len(planes)` vectors of words to the planes, and return what the last plane carries over."""
    if not planes:
        return next(vectors)
    first = _add_words(vectors, planes[:-1])
    second = _add_words(vectors, planes[:-1])
    digit, carry = _add_bits(planes[-1], first, second)
    planes[-1].set(digit)
    return carry


def _add_bits(first: Value, second: Value, third: Value) -> tuple[Value, Value]:
    """Add three bits in each place. Return the lower and the upper binary digit of the sums."""
    is_odd = second ^ third
    return first ^ is_odd, (second & third) | (first & is_odd)


def _add_planes(code: Code, block_planes: list[Variable], planes: Array) -> None:
    lanes = code.lanes
    carry = code.variable(0, I32, lanes)
    for level, block_plane in enumerate(block_planes):
        digit, next_carry = _add_bits(carry, planes.read(level * lanes, lanes), block_plane)
        planes.write(level * lanes, digit)
        carry.set(next_carry)
    with code.loop(len(block_planes) * lanes, PLANES * lanes, lanes) as index:
        plane = planes.read(index, lanes)
        planes.write(index, plane ^ carry)
        carry.set(plane & carry)


def _add_planes_to_counts(code: Code, planes: Array, bins: Value, counts: Array) -> None:
    lanes = code.lanes
    with code.loop(0, bins) as bin_index:
        word_planes = planes.starting_at(bin_index // WORD_BINS * (PLANES * lanes))
        bit = (bin_index & (WORD_BINS - 1)).to(I32)
        lane_counts = code.variable(0, I32, lanes)
        with code.loop(0, PLANES) as level:
            lane_counts.add(((word_planes.read(level * lanes, lanes) >> bit) & 1) << level.to(I32))
        counts[bin_index] += lane_counts.to(I64).sum()


def _count_by_comparing(
    code: Code,
    block: Array,
    size: Value,
    finite: Value,
    first: Value,
    last: Value,
    limits: Array,
    counts: Array,
    ahead: Array,
) -> None:
    """Count a block whose finite values lie in the bins from `first` to `last`."""
    # An infinite value passes every edge. So a block that may have one gets one more round, to count those.
    infinite = code.variable(0)
    counts[first] += finite
    with code.loop(first - (finite < size).to(I64), last) as bin_index:
        is_extra_round = bin_index < first
        limit = where(~is_extra_round, limits[bin_index + 1], math.inf)
        above = _count_at_least(code, block, size, limit, ahead)
        infinite.set(where(is_extra_round, above, infinite))
        with code.when(~is_extra_round):
            counts[bin_index] -= above - infinite
            counts[bin_index + 1] += above - infinite


def _count_at_least(code: Code, block: Array, size: Value, limit: Value, ahead: Array) -> Value:
    count = code.variable(0)
    done = code.variable(0)
    for lanes in (4 * code.lanes, 1):
        lane_counts = code.variable(0, I32, lanes)
        end = size & -lanes
        with code.loop(done, end, lanes) as index:
            for line in range(lanes // CACHE_LINE):
                ahead.prefetch(index + line * CACHE_LINE)
            lane_counts.add((block.read(index, lanes) >= limit).to(I32))
        count.add(lane_counts.sum().to(I64))
        done.set(end)
    return count
