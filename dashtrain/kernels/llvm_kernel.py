"""Measures float32 and narrower values on the CPU, with the compiled loops of `llvm_loops`."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from dashtrain.core.records import Bins
from dashtrain.kernels import numpy_kernel
from dashtrain.kernels.arrays import Later
from dashtrain.kernels.loading import Backend
from dashtrain.kernels.summary import NAN, Summary, Wanted, histogram_of_constant, moments

# The address of neighbouring float32 values, and their number.
Span: TypeAlias = tuple[int, int]

# These estimate what NumPy needs for a summary.
_NUMPY_SECONDS_PER_TENSOR = 6e-5
_NUMPY_SECONDS_PER_ELEMENT = 5e-9
_MIN_WAIT_SECONDS = 0.005  # A tensor that NumPy measures in less time never waits for the loops.
_PATIENCE = 5
_HEADER_LENGTH = 8  # The numbers in a result that come before the histogram's counts.


def _load() -> Any:
    """Compile the loops, and trust them only if they agree with the plain kernel on this processor."""
    from dashtrain.kernels.llvm_loops.compiling import Loops

    loops = Loops()
    sample = np.sin(np.arange(5000, dtype=np.float32))
    actual = read_summary(loops.summarize(lambda: [span_of(sample)], Wanted().bins), len(sample), Wanted())
    expected = numpy_kernel.summarize_array(sample, Wanted())
    if not (
        actual.histogram
        and expected.histogram
        and np.array_equal(actual.histogram.counts, expected.histogram.counts)
        and math.isclose(actual.stdev, expected.stdev, rel_tol=1e-5)
    ):
        raise ArithmeticError("they give wrong numbers")
    return loops


# Loading takes about 0.15 s, which a few reports on tiny tensors would never win back. A job whose
# reports have cost a third of that is likely to make many more.
LLVM = Backend("llvmlite", _load, worth_seconds=0.05)


def estimate_numpy_seconds(elements: int, tensors: int = 1) -> float:
    return tensors * _NUMPY_SECONDS_PER_TENSOR + elements * _NUMPY_SECONDS_PER_ELEMENT


def get_loops(elements: int) -> Any:
    """Return the loops for a tensor of this size, or None if NumPy must measure it.

    While they are loading, a large tensor waits for them. Waiting takes no CPU time, so it may last
    a few times as long as NumPy would need.
    """
    if loops := LLVM.get():
        return loops
    seconds = estimate_numpy_seconds(elements)
    return LLVM.get(seconds, _PATIENCE * seconds if seconds >= _MIN_WAIT_SECONDS else 0)


def span_of(block: Any) -> Span:
    """Return the span of a contiguous float32 array. It is valid for as long as the array exists."""
    assert block.dtype == np.float32 and block.flags.c_contiguous
    return block.ctypes.data, block.size


def try_to_summarize(
    spans: Callable[[], Iterable[Span]], count: int, wanted: Wanted
) -> Later[Summary] | None:
    """Measure `count` values now, or return None if NumPy must do that.

    `spans` is called once for each pass, and yields the values in the same parts each time.
    """
    loops = get_loops(count)
    if loops is None:
        return None
    try:
        return partial(read_summary, loops.summarize(spans, wanted.bins), count, wanted)
    except Exception as error:
        LLVM.fail(error)
        return None


def read_summary(result: Any, count: int, wanted: Wanted) -> Summary:
    """Turn what `Loops.summarize` has returned into a summary."""
    low, high, zeros, finite, total, squares, magnitudes, shift = result[:_HEADER_LENGTH]
    finite = int(finite)
    if not finite:
        return Summary(count, nonfinite=count)
    histogram = None
    if wanted.bins and low < high:  # Two float32 values are never so close that the range must be widened.
        histogram = Bins(low, high, np.frombuffer(result[_HEADER_LENGTH:], np.int64))
    elif wanted.bins:
        histogram = histogram_of_constant(low, finite, wanted.bins)
    stats = NAN, NAN, NAN
    if wanted.moments:
        stats = moments(total, squares, magnitudes, count=finite, shift=shift, unit=1)
    return Summary(count, int(zeros), count - finite, low, high, *stats, histogram)


def scan_units(
    loops: Any,
    address: int,
    shape: tuple[int, int, int],
    run: int,
    units: int,
    bounds: tuple[float, float] | None,
) -> tuple[float, Any, Any]:
    """Scan contiguous float32 values of the shape (outer, batch, positions).

    Each unit has `run` positions in a row, and then the next one follows. Return the stdev across the batch
    summed over all positions, each unit's activity, and each unit's count of outputs at a limit.
    """
    results = loops.scan_units(address, shape, run, units, bounds or (NAN, NAN))
    counts = np.frombuffer(results)
    return results[0] / math.sqrt(max(shape[1] - 1, 1)), counts[1 : 1 + units], counts[1 + units :]
