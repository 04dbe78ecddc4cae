"""The Triton programs. The first two run over chunks of many tensors at once.

A row of `tensors` holds a memory address, a size, a stride and the number of the first chunk. `owners` gives
each chunk's row. Every other argument is a plain buffer, and all are left unspecialized, so that a program is
compiled once for each type.
"""

import triton
import triton.language as tl

# Wide enough for what `triton_kernel` keeps per tensor: min, max, five sums, and the bins.
COLUMNS = tl.constexpr(72)
PLACES = tl.constexpr(64)  # The slots of a histogram. The last one counts the values that belong in no bin.
_INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def _load(address, indexes, inside, kind: tl.constexpr):
    """Load values as float32. `kind` is 0 for float32, 1 for float16 and 2 for bfloat16."""
    if kind == 0:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + indexes, inside, 0.0)
    elif kind == 1:
        values = tl.load(address.to(tl.pointer_type(tl.float16)) + indexes, inside, 0.0).to(tl.float32)
    else:
        halves = tl.load(address.to(tl.pointer_type(tl.int16)) + indexes, inside, 0)
        values = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _is_finite(values):
    return (values.to(tl.int32, bitcast=True) & _INFINITY) != _INFINITY


@triton.jit
def _ordered(bits):
    """Convert a float's bit pattern to an integer key that sorts like the float, or convert it back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _chunk(tensors, owners, chunk_size: tl.constexpr):
    row = tl.load(owners + tl.program_id(0))
    entry = tensors + 4 * row
    start = (tl.program_id(0) - tl.load(entry + 3)) * chunk_size
    return row, tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), start


@triton.jit
def find_extremes(tensors, owners, keys, kind: tl.constexpr, chunk_size: tl.constexpr, tile: tl.constexpr):
    """Find the keys of each tensor's minimum and maximum. `keys` must start at a very low integer.

    The minimum is stored as its complement, so that both are found with an atomic maximum.
    """
    row, address, size, stride, start = _chunk(tensors, owners, chunk_size)
    lowest = tl.full([tile], -0x7FFFFFFF, tl.int32)
    highest = lowest
    for offset in range(0, chunk_size, tile):
        if start + offset < size:
            indexes = start + offset + tl.arange(0, tile)
            values = _load(address, indexes * stride, indexes < size, kind)
            counted = (indexes < size) & _is_finite(values)
            key = _ordered(values.to(tl.int32, bitcast=True))
            lowest = tl.where(counted, tl.maximum(lowest, ~key), lowest)
            highest = tl.where(counted, tl.maximum(highest, key), highest)
    tl.atomic_max(keys + 2 * row, tl.max(lowest))
    tl.atomic_max(keys + 2 * row + 1, tl.max(highest))


@triton.jit(do_not_specialize=["bins"])
def add_up(
    tensors, owners, keys, results, bins, kind: tl.constexpr, chunk_size: tl.constexpr, tile: tl.constexpr
):
    """Compute each tensor's counts, sums and histogram.

    Launch this without fused multiply-adds, because its edges must round like those of `bin_edges`.
    """
    row, address, size, stride, start = _chunk(tensors, owners, chunk_size)
    low = _ordered(~tl.load(keys + 2 * row)).to(tl.float32, bitcast=True).to(tl.float64)
    high = _ordered(tl.load(keys + 2 * row + 1)).to(tl.float32, bitcast=True).to(tl.float64)
    shift = tl.minimum(tl.maximum(low, 0.0), high)
    width = tl.where(high > low, high - low, 1.0) / tl.maximum(bins, 1).to(tl.float64)
    scale = 1.0 / width

    zeros = tl.zeros([tile], tl.int32)
    nonfinite = tl.zeros([tile], tl.int32)
    total = tl.zeros([tile], tl.float64)
    squares = tl.zeros([tile], tl.float64)
    magnitudes = tl.zeros([tile], tl.float64)
    counts = tl.zeros([PLACES], tl.int32)
    for offset in range(0, chunk_size, tile):
        if start + offset < size:
            indexes = start + offset + tl.arange(0, tile)
            inside = indexes < size
            raw_values = _load(address, indexes * stride, inside, kind)
            counted = inside & _is_finite(raw_values)
            zeros += (inside & (raw_values == 0)).to(tl.int32)
            nonfinite += (inside ^ counted).to(tl.int32)
            values = tl.where(counted, raw_values.to(tl.float64), shift)
            total += values - shift
            squares += (values - shift) * (values - shift)
            magnitudes += tl.where(counted, tl.abs(values), 0.0)
            if bins > 0:
                # Scaling alone can misplace a value on an edge, so it is compared with the nearest edge.
                edge = ((values - low) * scale + 0.5).to(tl.int32)
                bin_index = edge - (values < edge.to(tl.float64) * width + low).to(tl.int32)
                bin_index = tl.maximum(tl.minimum(bin_index, bins - 1), 0)
                counts += tl.histogram(tl.where(counted, bin_index, PLACES - 1), PLACES)

    result = results + row * COLUMNS
    tl.store(result, low)
    tl.store(result + 1, high)
    tl.atomic_add(result + 2, tl.sum(zeros).to(tl.float64))
    tl.atomic_add(result + 3, tl.sum(nonfinite).to(tl.float64))
    tl.atomic_add(result + 4, tl.sum(total))
    tl.atomic_add(result + 5, tl.sum(squares))
    tl.atomic_add(result + 6, tl.sum(magnitudes))
    tl.atomic_add(result + 7 + tl.arange(0, PLACES), counts.to(tl.float64), tl.arange(0, PLACES) < bins)


@triton.jit(do_not_specialize=["address", "examples", "positions", "run", "units"])
def scan_units(
    address: tl.int64,
    examples: tl.int64,
    positions: tl.int64,
    run: tl.int64,
    units: tl.int64,
    floor,
    ceiling,
    results,
    kind: tl.constexpr,
    tile: tl.constexpr,
):
    """Do what `llvm_kernel.scan_units` does.

    `results` gets the summed spread, then whether each unit is active, then each unit's count at a limit.
    """
    tiles = tl.cdiv(positions, tile)
    indexes = tl.program_id(0) % tiles * tile + tl.arange(0, tile)
    inside = indexes < positions
    first_example = tl.program_id(0) // tiles * examples * positions + indexes
    base = _load(address, first_example, inside, kind).to(tl.float64)
    offset_sum = tl.zeros([tile], tl.float64)
    offset_squares = tl.zeros([tile], tl.float64)
    at_limit = tl.zeros([tile], tl.int32)
    for example in range(examples):
        values = _load(address, first_example + example * positions, inside, kind)
        at_limit += ((values <= floor) | (values >= ceiling)).to(tl.int32)
        offsets = values.to(tl.float64) - base
        offset_sum += offsets
        offset_squares += offsets * offsets
    variance = tl.abs(offset_squares - offset_sum * offset_sum / examples.to(tl.float64)) / tl.maximum(
        examples - 1, 1
    ).to(tl.float64)
    tl.atomic_add(results, tl.sum(tl.sqrt(variance)))
    unit = results + 1 + indexes // run % units
    tl.store(unit, 1.0, inside & ((base != 0) | (offset_squares != 0)))
    tl.atomic_add(unit + units, at_limit.to(tl.float64), inside & (at_limit > 0))
