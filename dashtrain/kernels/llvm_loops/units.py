"""The pass over an activation that compares the examples of its batch."""

from dashtrain.kernels.llvm_loops.language import F64, I64, Array, Code, Value, intrinsic, minimum, where

TILE = 512  # This many positions are summed at a time, so their sums stay in the L1 cache.
TILE_SUMS = 3


def scan_units(
    code: Code,
    values: Array,
    outer: Value,
    examples: Value,
    positions: Value,
    run: Value,
    units: Value,
    floor: Value,
    ceiling: Value,
    results: Array,
    tile_sums: Array,
) -> None:
    """Add to `results` the spread, then each unit's activity, and then each unit's count at a limit.

    `values` has the shape (outer, examples, positions). Each unit has `run` positions in a row, and then the
    next one follows. The spread is the root of the squared deviations across the batch, summed over all
    positions. A unit's activity is zero only if all its values are. A value is at a limit if it is at most
    `floor` or at least `ceiling`. `tile_sums` is room for `TILE_SUMS * TILE` numbers.
    """
    offsets, squares, at_limit = (tile_sums.starting_at(index * TILE) for index in range(TILE_SUMS))
    spread = code.variable(0, F64)
    unit = code.variable(0)
    left_in_run = code.variable(run)
    with code.loop(0, outer) as part, code.loop(0, positions, TILE) as start:
        first_row = values.starting_at(part * examples * positions + start)
        size = minimum(positions - start, TILE)
        with code.loop(0, examples) as example:
            row = first_row.starting_at(example * positions)
            is_later = example > 0  # The first example overwrites the sums of the last tile.
            done = code.variable(0)
            for lanes in (code.lanes, 1):
                end = size & -lanes
                with code.loop(done, end, lanes) as index:
                    value = row.read(index, lanes).to(F64)
                    offset = value - first_row.read(index, lanes).to(F64)
                    hits = where((value <= floor) | (value >= ceiling), code.constant(1, F64, lanes), 0)
                    for sums, term in ((offsets, offset), (squares, offset * offset), (at_limit, hits)):
                        sums.write(index, where(is_later, sums.read(index, lanes), 0) + term)
                done.set(end)
        with code.loop(0, size) as index:
            deviations = squares[index] - offsets[index] * offsets[index] / examples.to(F64)
            spread.add(intrinsic("sqrt", abs(deviations)))
            is_zero = first_row[index].equals(0) & squares[index].equals(0)
            results[unit + 1] += (~is_zero).to(I64).to(F64)
            results[unit + units + 1] += at_limit[index]
            left_in_run.add(-1)
            with code.when(left_in_run.equals(0)):
                left_in_run.set(run)
                unit.set(where(unit + 1 < units, unit + 1, 0))
    results[0] += spread
