"""The first pass over a tensor, which finds everything but the histogram."""

import math
from typing import NamedTuple

from dashtrain.kernels.llvm_loops.language import (
    F32,
    F64,
    I32,
    LINE_BYTES,
    Array,
    Code,
    Value,
    Variable,
    intrinsic,
    maximum,
    minimum,
    where,
)

BLOCK = 2048  # The values of a block stay in the L1 cache, so reading them again costs little.
BLOCK_FACTS = 3  # These are the least and the greatest finite value of a block, and its finite values' count.
CACHE_LINE = LINE_BYTES // 4  # In values.
PREFETCH_DISTANCE = BLOCK  # In values. With less, the loop waits for the memory.
START = (math.inf, -math.inf, 0, 0, 0, 0, 0, math.nan)


class _Totals(NamedTuple):
    """What is known about the values so far. `total` and `squares` are sums of each value minus the shift."""

    low: Variable
    high: Variable
    zeros: Variable
    finite: Variable
    total: Variable
    squares: Variable
    magnitudes: Variable


def scan(code: Code, values: Array, count: Value, state: Array, block_facts: Array) -> None:
    """Add values to `state`, and write the facts about each block to `block_facts`.

    The state starts as `START`. It holds the fields of `_Totals`, and then the shift, which becomes the
    first finite value.
    """
    shift_index = len(_Totals._fields)
    shift = code.variable(state[shift_index])
    end_of_search = code.variable(count)
    with code.loop(0, end_of_search) as index:
        shift.set(where(_is_finite(shift), shift, values[index].to(F64)))
        end_of_search.set(where(_is_finite(shift), index, count))
    state[shift_index] = shift

    with code.loop(0, count, BLOCK) as start:
        block = values.starting_at(start)
        size = minimum(count - start, BLOCK)
        totals = _start_totals(code, 1)
        done = code.variable(0)
        with code.when(size.equals(BLOCK)):
            _scan_quickly(code, block, shift, totals, done)
        for lanes in (code.lanes, 1):
            end = size & -lanes
            with code.when(done < end):
                _scan_carefully(code, block, done, end, lanes, shift, totals)
                done.set(end)

        facts = block_facts.starting_at(start // BLOCK * BLOCK_FACTS)
        facts[0] = totals.low
        facts[1] = totals.high
        facts[2] = totals.finite
        state[0] = minimum(state[0], totals.low)
        state[1] = maximum(state[1], totals.high)
        for field in range(2, len(totals)):
            state[field] += totals[field]


def _start_totals(code: Code, lanes: int) -> _Totals:
    return _Totals(*(code.variable(start, F64, lanes) for start in START[:-1]))


def _scan_quickly(code: Code, block: Array, shift: Value, totals: _Totals, done: Variable) -> None:
    """Scan a whole block in float32. Set `totals` and `done` only if that was accurate enough."""
    lanes = 2 * code.lanes  # With two registers for each sum, an addition need not wait for the last one.
    low = code.variable(math.inf, F32, lanes)
    high = code.variable(-math.inf, F32, lanes)
    zeros = code.variable(0, I32, lanes)
    sums = [code.variable(0, F32, lanes) for _ in range(3)]
    with code.loop(0, BLOCK, lanes) as index:
        for line in range(0, lanes, CACHE_LINE):
            block.prefetch(index + (PREFETCH_DISTANCE + line))
        value = block.read(index, lanes)
        low.set(minimum(low, value))
        high.set(maximum(high, value))
        zeros.add(value.equals(0).to(I32))
        sums[0].add(value)
        sums[1].set(intrinsic("fmuladd", value, value, sums[1]))
        sums[2].add(abs(value))

    # The sums are accurate if the squares are in range, and the mean is small beside the spread.
    # A value that is not finite makes the sum of magnitudes fail this test too.
    total, squares, magnitudes = (lane_sums.sum().to(F64) for lane_sums in sums)
    is_in_range = ((magnitudes > 1e-12) & (magnitudes < 1e18)) | magnitudes.equals(0)
    with code.when(is_in_range & (total * total * 2 <= squares * BLOCK)):
        totals.low.set(low.min().to(F64))
        totals.high.set(high.max().to(F64))
        totals.zeros.set(zeros.sum().to(F64))
        totals.finite.set(BLOCK)
        totals.total.set(total - shift * BLOCK)
        totals.squares.set(squares - shift * total * 2 + shift * shift * BLOCK)
        totals.magnitudes.set(magnitudes)
        done.set(BLOCK)


def _scan_carefully(
    code: Code, block: Array, start: Value, end: Value, lanes: int, shift: Value, totals: _Totals
) -> None:
    """Add a part of a block to `totals`, in float64 and without the values that are not finite."""
    part = _start_totals(code, lanes)
    one = code.constant(1, F64, lanes)
    with code.loop(start, end, lanes) as index:
        value = block.read(index, lanes).to(F64)
        is_finite = _is_finite(value)
        offset = where(is_finite, value - shift, 0)
        part.low.set(minimum(where(is_finite, value, math.inf), part.low))
        part.high.set(maximum(where(is_finite, value, -math.inf), part.high))
        part.zeros.add(where(value.equals(0), one, 0))
        part.finite.add(where(is_finite, one, 0))
        part.total.add(offset)
        part.squares.add(offset * offset)
        part.magnitudes.add(where(is_finite, abs(value), 0))
    totals.low.set(minimum(totals.low, part.low.min()))
    totals.high.set(maximum(totals.high, part.high.max()))
    for total, lane_sums in zip(totals[2:], part[2:], strict=True):
        total.add(lane_sums.sum())


def _is_finite(value: Value) -> Value:
    return abs(value) < math.inf
