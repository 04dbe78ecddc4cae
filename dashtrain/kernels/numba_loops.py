"""The compiled loops over float32 values. They are written so that LLVM turns them into vector instructions.

Numba widens every integer operation to 64 bits, so the casts back to narrow types are what keeps them fast.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

_BLOCK = 2048  # Values at a time: they stay in the first-level cache between loops.
_LANES = 64
_ONE = 1 << 24  # A position among the bins has its bin in the top byte, and a fraction below it.
_OPTIONS: dict[str, Any] = {"nogil": True, "cache": True, "error_model": "numpy"}
_ANY_ORDER = {"reassoc", "contract"}  # Sums may be reordered; NaN and infinity keep their meaning.

_CASTS: tuple[Any, ...] = np.float32, np.float64, np.int32, np.uint32, np.uint8
f32, f64, i32, u32, u8 = _CASTS


@njit(fastmath=_ANY_ORDER, **_OPTIONS)
def _scan_quickly(block: Any, bits: Any) -> tuple[Any, Any, Any, Any, Any, Any]:
    """The bit patterns of min and max, the zeros, and the three sums in float32."""
    least, most, most_unsigned = i32(0x7FFFFFFF), i32(-0x80000000), u32(0)
    zeros, total, squares, magnitudes = i32(0), f32(0), f32(0), f32(0)
    for index in range(len(block)):
        value, pattern = block[index], bits[index]
        least, most = min(least, pattern), max(most, pattern)
        most_unsigned = max(most_unsigned, u32(pattern))
        zeros = i32(zeros + i32(value == 0))
        total += value
        squares += value * value
        magnitudes += abs(value)
    # Positive floats are ordered like their patterns, and negative ones the other way round.
    low, high = i32(most_unsigned) if least < 0 else least, most if most >= 0 else least
    return low, high, zeros, f64(total), f64(squares), f64(magnitudes)


@njit(fastmath=_ANY_ORDER, **_OPTIONS)
def _scan_carefully(block: Any, shift: float) -> tuple[Any, float, float, float]:
    """The non-finite count, and the three sums in float64."""
    nonfinite, total, squares, magnitudes = 0, 0.0, 0.0, 0.0
    for index in range(len(block)):
        value = f64(block[index])
        is_finite = abs(value) < np.inf
        offset = value - shift if is_finite else 0.0
        nonfinite += not is_finite
        total += offset
        squares += offset * offset
        magnitudes += abs(value) if is_finite else 0.0
    return nonfinite, total, squares, magnitudes


@njit(**_OPTIONS)
def scan(values: Any, state: Any) -> None:
    """Add to `state`: min, max, zeros, non-finite values, shift, and the three sums of `moments`.

    The shift starts as NaN, and becomes the first finite value.
    """
    low, high, zeros, nonfinite, shift, total, squares, magnitudes = state
    bits, patterns = values.view(i32), np.empty(2, i32)
    ends = patterns.view(f32)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        patterns[0], patterns[1], nought, first, second, third = _scan_quickly(
            block, bits[start : start + _BLOCK]
        )
        zeros += nought
        least, most, count = f64(ends[0]), f64(ends[1]), len(block)
        is_finite = math.isfinite(least) and math.isfinite(most)
        if math.isnan(shift) or not is_finite:
            least, most = np.inf, -np.inf
            for value in block:
                if math.isfinite(value):
                    least, most = min(least, f64(value)), max(most, f64(value))
                    shift = f64(value) if math.isnan(shift) else shift
        low, high = min(low, least), max(high, most)
        # Float32 will do where the squares are in range, and the mean does not cancel much of them.
        in_range = 1e-15 < max(-least, most) < 1e15 or least == most == 0
        if is_finite and in_range and 2 * first * first <= second * count and count == _BLOCK:
            first, second = first - count * shift, second - 2 * shift * first + count * shift * shift
        else:
            broken, first, second, third = _scan_carefully(block, shift)
            nonfinite += broken
        total, squares, magnitudes = total + first, squares + second, magnitudes + third
    for index, number in enumerate((low, high, zeros, nonfinite, shift, total, squares, magnitudes)):
        state[index] = number


@njit(inline="always", **_OPTIONS)
def _count_exactly(block: Any, limits: Any, counts: Any) -> None:
    below = 0
    for edge in range(len(limits)):
        limit, count = limits[edge], i32(0)
        for index in range(len(block)):
            count = i32(count + i32((block[index] < limit) & (block[index] > f32(-np.inf))))
        counts[edge] += count - below
        below = count
    counts[-1] -= below


@njit(fastmath={"contract"}, **_OPTIONS)
def _place(block: Any, words: Any, low: Any, scale: Any, doubt: int) -> bool:
    """Each value's bin, by way of a fixed-point number. False if any lies within `doubt` of an edge."""
    nearest, lift, quarter = i32(_ONE), f32(doubt), _BLOCK // 4
    for index in range(quarter):
        word = u32(0)
        for byte in range(4):  # Four places to a word: narrowing them one by one costs more than the rest.
            position = max(i32((block[byte * quarter + index] - low) * scale + lift), i32(_ONE // 2))
            nearest = min(nearest, i32(position & (_ONE - 1)))
            word = u32(word | u32((u32(position) & u32(0xFF000000)) >> (8 * byte)))
        words[index] = word
    return bool(nearest > 2 * doubt)


@intrinsic
def _prefetch(typing: Any, address: Any) -> Any:
    """A hint, so any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(hint, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return types.void(types.intp), generate


@njit(**_OPTIONS)
def _tally(places: Any, lanes: Any, coming: int) -> None:
    """Count a block's places into one byte-wide counter per bin and lane.

    Meanwhile the block at the address `coming` is fetched, since memory would otherwise be idle.
    """
    least, most = u8(255), u8(0)
    for index in range(_BLOCK):
        least, most = min(least, places[index]), max(most, places[index])
    end, share = coming + 4 * _BLOCK, 4 * _BLOCK // (most - least + 1) + 64
    for place in range(least, min(most + 1, len(lanes))):
        for line in range(coming, min(coming + share, end), 64):
            _prefetch(line)  # type: ignore[call-arg]  # Numba supplies the first.
        coming += share
        wanted, row = u8(place), lanes[place]
        for lane in range(_LANES):
            count = row[lane]
            for line in range(_BLOCK // _LANES):
                count = u8(count + u8(places[line * _LANES + lane] == wanted))
            row[lane] = count


@njit(**_OPTIONS)
def count_bins(values: Any, low: float, high: float, all_finite: bool, counts: Any) -> None:
    """The caller has counted all finite values into the last of the equal bins. Move them to their own."""
    bins = len(counts)
    width = (high - low) / bins
    limits = np.empty(bins - 1, f32)  # The least float32 that is not below each inner edge.
    for edge in range(bins - 1):
        exact = (edge + 1) * width + low
        limits[edge] = exact
        if limits[edge] < exact:
            limits[edge] = np.nextafter(limits[edge], f32(np.inf))
    may_scale = all_finite and bins < 128 and f32(low) == low and 1e-30 < width < 1e35
    # Four roundings to float32, each by 2**-24 of a position under `bins`, and one to a whole number.
    scale, doubt = f32(_ONE / width), 4 * bins + 2
    words = np.empty(_BLOCK // 4, u32)
    places = words.view(u8)
    lanes = np.zeros((bins - 1 if len(values) >= _BLOCK else 0, _LANES), u8)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        if may_scale and len(block) == _BLOCK and _place(block, words, f32(low), scale, doubt):
            _tally(places, lanes, np.intp(block.ctypes.data) + 4 * _BLOCK)
        else:
            _count_exactly(block, limits, counts)
        # A byte holds the counts of seven blocks.
        if start // _BLOCK % 7 == 6 or start + _BLOCK >= len(values):
            for place in range(len(lanes)):
                count = i32(0)
                for lane in range(_LANES):
                    count = i32(count + lanes[place, lane])
                    lanes[place, lane] = 0
                counts[place] += count
                counts[-1] -= count


@njit(**_OPTIONS)
def _add_up(counts: Any, totals: Any, run: int) -> None:
    if run == 1:
        for index in range(len(counts)):
            totals[index] += counts[index]
    else:
        total = 0
        for index in range(len(counts)):
            total += counts[index]
        totals[0] += total


@njit(fastmath=_ANY_ORDER | {"arcp"}, **_OPTIONS)
def scan_units(values: Any, run: int, floor: float, ceiling: float, active: Any, at_limit: Any) -> float:
    """The sum, over all positions, of the stdev across the batch. `values` is (outer, batch, positions).

    Units take turns along the positions, `run` at a time. Values from `floor` down and from `ceiling` up are
    counted into `at_limit`, unless it is empty.
    """
    outer, examples, positions = values.shape
    size = min(positions, 512)
    first, second, near, moved = np.empty(size), np.empty(size), np.empty(size, i32), np.empty(size, i32)
    spread = 0.0
    for part in range(outer):
        for start in range(0, positions, size):
            base = values[part, 0, start : start + size]
            first[:], second[:], near[:] = 0, 0, 0
            for example in range(examples):
                row = values[part, example, start : start + size]
                for index in range(len(row)):
                    offset = f64(row[index]) - f64(base[index])
                    first[index] += offset
                    second[index] += offset * offset
                if len(at_limit):
                    for index in range(len(row)):
                        near[index] += (row[index] <= floor) | (row[index] >= ceiling)
            for index in range(len(base)):
                spread += math.sqrt(abs(second[index] - first[index] * first[index] / examples))
                moved[index] = (base[index] != 0) | (second[index] != 0)
            at = 0
            while at < len(base):  # In stretches: of one unit's run, or of neighbouring units.
                unit = (start + at) // run % len(active)
                count = min(len(base) - at, len(active) - unit if run == 1 else run - (start + at) % run)
                _add_up(moved[at : at + count], active[unit:], run)
                if len(at_limit):
                    _add_up(near[at : at + count], at_limit[unit:], run)
                at += count
    return spread / math.sqrt(max(examples - 1, 1))


def _given(dimensions: int) -> Any:
    return types.Array(types.float32, dimensions, "C", readonly=True)


_COUNTS, _FLOAT = types.int64[::1], types.float64
_SIGNATURES: dict[Any, tuple[Any, ...]] = {
    scan: (_given(1), _FLOAT[::1]),
    count_bins: (_given(1), _FLOAT, _FLOAT, types.boolean, _COUNTS),
    scan_units: (_given(3), types.int64, _FLOAT, _FLOAT, _COUNTS, _COUNTS),
}


def is_cached() -> bool:
    written = Path(__file__).stat().st_mtime
    indexes = Path(scan_units.stats.cache_path).glob("numba_loops.scan_units-*.nbi")
    return any(index.stat().st_mtime >= written for index in indexes)


def compile_all() -> None:
    """From the cache, if they are in it. After this no call compiles: other types raise."""
    for loop, signature in _SIGNATURES.items():
        if not loop.signatures:
            loop.compile(signature)
            loop.disable_compile()
