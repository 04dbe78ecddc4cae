"""Computes the statistics in the slow and obvious way, in float64. It shares no code with the kernels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

TOLERANCE = 1e-4  # For sums. The counts, the extremes and the histograms must be exact.
_SUMS = ("mean", "stdev", "mean_magnitude", "batch_stdev")


def as_float64(tensor: Any) -> Any:
    """Return the values of a NumPy array or a torch tensor as a float64 array."""
    if isinstance(tensor, np.ndarray):
        return tensor.astype(np.float64)
    return tensor.detach().cpu().double().numpy()


def compute_statistics(values: Any) -> dict[str, float]:
    """Return the fields of a `Summary`, apart from the histogram."""
    finite = values[np.isfinite(values)]
    counts = {"count": values.size, "zeros": np.sum(values == 0), "nonfinite": values.size - finite.size}
    if not finite.size:
        return counts | dict.fromkeys(("min", "max", "mean", "stdev", "mean_magnitude"), math.nan)
    return counts | {
        "min": finite.min(),
        "max": finite.max(),
        "mean_magnitude": np.abs(finite).mean(),
        "mean": finite.mean(),
        "stdev": finite.std(ddof=1) if finite.size > 1 else math.nan,
    }


def count_bins(values: Any, bins: int) -> list[int] | None:
    """Return the histogram of the finite values over their range, or None if there are none."""
    finite = values[np.isfinite(values)]
    return np.histogram(finite, bins)[0].tolist() if finite.size else None


def compute_unit_statistics(values: Any) -> dict[str, float]:
    """Describe the outputs of a tanh, with the batch on the first axis and the units on the second."""
    per_unit = np.moveaxis(values, 1, 0).reshape(values.shape[1], -1)
    return {
        "batch_stdev": values.std(0, ddof=1).mean(),
        "dead": np.mean((per_unit == 0).all(1)),
        "saturated": np.mean((np.abs(per_unit) >= 0.95).mean(1) >= 0.9),
    }


def find_difference(found: Mapping[str, Any], expected: Mapping[str, float]) -> str | None:
    """Describe the first number that is wrong, or return None if all are right."""
    for name, right in expected.items():
        # A mean may be near zero by chance, so its error is judged by the size of the values.
        margin = TOLERANCE * expected["mean_magnitude" if name == "mean" else name] if name in _SUMS else 0
        if not (abs(found[name] - right) <= margin or (math.isnan(found[name]) and math.isnan(right))):
            return f"its {name} is {found[name]:.9g} and should be {right:.9g}"
    return None
