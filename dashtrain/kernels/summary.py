"""Defines the summary that every back end computes, and how two summaries are combined."""

import bisect
import math
import sys
from dataclasses import dataclass, replace

import numpy as np

from dashtrain.core.records import Bins

NAN = math.nan
# A bin that is narrower than this, relative to the values' magnitude, cannot have two distinct edges.
NARROW = 2.0**-51


@dataclass(frozen=True, slots=True)
class Wanted:
    """The optional parts of a summary. `bins=0` leaves the histogram out."""

    bins: int = 20
    moments: bool = True


@dataclass(slots=True)  # It never changes, but a frozen one would take three times as long to make.
class Summary:
    """The statistics of one tensor.

    The counts cover all elements, and the other fields cover the finite ones. An undefined value is NaN.
    """

    count: int
    zeros: int = 0
    nonfinite: int = 0
    min: float = NAN
    max: float = NAN
    mean: float = NAN
    stdev: float = NAN
    mean_magnitude: float = NAN
    histogram: Bins | None = None

    @property
    def finite(self) -> int:
        return self.count - self.nonfinite

    def divided(self, by: float) -> "Summary":
        """Return the summary of the same tensor, divided by a positive number."""
        bins = self.histogram
        return replace(
            self,
            min=self.min / by,
            max=self.max / by,
            mean=self.mean / by,
            stdev=self.stdev / by,
            mean_magnitude=self.mean_magnitude / by,
            histogram=None if bins is None else Bins(bins.low / by, bins.high / by, bins.counts),
        )

    def pooled(self, other: "Summary") -> "Summary":
        """Return the summary of both tensors together. Only the first tensor's histogram is kept."""
        combined = replace(
            self if self.finite else other,
            count=self.count + other.count,
            zeros=self.zeros + other.zeros,
            nonfinite=self.nonfinite + other.nonfinite,
        )
        if not (self.finite and other.finite):
            return combined
        total = combined.finite
        own_share = self.finite / total
        other_share = other.finite / total
        # The variance is the sum of that within each part and that between their means. These are the square
        # roots, and hypot adds their squares without overflow or underflow.
        within = [
            part.stdev * math.sqrt((part.finite - 1) / (total - 1))
            for part in (self, other)
            if part.finite > 1
        ]
        between = (self.mean - other.mean) * math.sqrt(own_share * other_share * total / (total - 1))
        return replace(
            combined,
            min=min(self.min, other.min),
            max=max(self.max, other.max),
            mean=own_share * self.mean + other_share * other.mean,
            stdev=math.hypot(*within, between),
            mean_magnitude=own_share * self.mean_magnitude + other_share * other.mean_magnitude,
        )


def histogram_range(low: float, high: float, bins: int) -> tuple[float, float]:
    """Return the range from `low` to `high`, widened if it is too narrow to be divided into bins."""
    magnitude = max(abs(low), abs(high))
    if high - low > magnitude * NARROW * bins:
        return low, high
    margin = max(0.5, magnitude * 1e-6)
    return max(low - margin, -sys.float_info.max), min(high + margin, sys.float_info.max)


def histogram_of_constant(value: float, count: int, bins: int) -> Bins:
    """Return the histogram of a tensor whose finite values are all the same."""
    low, high = histogram_range(value, value, bins)
    width = (high - low) / bins
    # The value is in the middle, and so often on an edge. These edges round as those of `bin_edges` do.
    index = bisect.bisect_right(range(1, bins), value, key=lambda edge: edge * width + low)
    counts = np.zeros(bins, np.int64)
    counts[index] = count
    return Bins(low, high, counts)


def moments(
    total: float, squares: float, magnitudes: float, *, count: int, shift: float, unit: float
) -> tuple[float, float, float]:
    """Return the mean, the standard deviation and the mean magnitude.

    `total` and `squares` sum `x / unit - shift` and its square; `magnitudes` sums `|x / unit|`.
    The unit keeps the squares within float64, and the shift stops a large mean from cancelling the spread.
    """
    mean = total / count
    variance = max(squares - total * mean, 0.0) / (count - 1) if count > 1 else NAN
    return (mean + shift) * unit, math.sqrt(variance) * unit, magnitudes / count * unit
