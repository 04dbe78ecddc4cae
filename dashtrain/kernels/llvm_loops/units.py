"""The pass over an activation that compares the examples of its batch."""

from dashtrain.kernels.llvm_loops.language import F64, I32, Array, Code, Value, intrinsic, where
from dashtrain.kernels.llvm_loops.scanning import CACHE_LINE

SCRATCH = 2 * CACHE_LINE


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
    scratch: Array,
) -> None:
    """Add to `results` the spread, then each unit's activity, and then each unit's count at a limit.

    `values` has the shape (outer, examples, positions). Each unit has `run` positions in a row, and then the
    next one follows. The spread is the root of the squared deviations across the batch, summed over all
    positions. A unit's activity is zero only if all its values are. A value is at a limit if it is at most
    `floor` or at least `ceiling`, which are NaN if there are no limits. `scratch` has `SCRATCH` numbers.
    """
    unit = code.variable(0)
    left_in_run = code.variable(run)

    def add_to_unit(activity: Value, at_limit: Value, width: int) -> None:
        results[unit + 1] += activity.to(F64)
        results[unit + units + 1] += at_limit.to(F64)
        left_in_run.add(-width)
        with code.when(left_in_run.equals(0)):
            left_in_run.set(run)
            unit.set(where(unit + 1 < units, unit + 1, 0))

    with code.loop(0, outer) as part:
        done = code.variable(0)
        for lanes in (CACHE_LINE, 1):
            end = positions & -lanes
            spread = code.variable(0, F64, lanes)
            with code.loop(done, end, lanes) as position:
                column = values.starting_at(part * examples * positions + position)
                deviations, is_active = _compare_examples(code, column, examples, positions, lanes)
                spread.add(intrinsic("sqrt", abs(deviations)))
                activity = is_active.to(I32)
                at_limit = code.variable(0, I32, lanes)
                with code.loop(0, where(floor.equals(floor), examples, 0)) as example:
                    value = column.read(example * positions, lanes).to(F64)
                    at_limit.add(((value <= floor) | (value >= ceiling)).to(I32))

                is_one_unit = left_in_run >= lanes
                with code.when(is_one_unit):
                    add_to_unit(activity.sum(), at_limit.sum(), lanes)
                if lanes > 1:
                    scratch.write(0, activity)
                    scratch.write(lanes, at_limit)
                    with code.when(~is_one_unit), code.loop(0, lanes) as lane:
                        add_to_unit(scratch[lane], scratch[lane + lanes], 1)
            results[0] += spread.sum()
            done.set(end)


def _compare_examples(
    code: Code, column: Array, examples: Value, positions: Value, lanes: int
) -> tuple[Value, Value]:
    """Return for some positions the sum of squared deviations, and whether any value is not zero."""
    first = column.read(0, lanes).to(
        F64
    )  # Measuring from here stops a large mean from cancelling the spread.
    total = code.variable(0, F64, lanes)
    squares = code.variable(0, F64, lanes)
    with code.loop(0, examples * positions, positions) as index:
        column.prefetch(index + 2 * CACHE_LINE)
        offset = column.read(index, lanes).to(F64) - first
        total.add(offset)
        squares.set(intrinsic("fmuladd", offset, offset, squares))
    return squares - total * total / examples.to(F64), ~(first.equals(0) & squares.equals(0))
