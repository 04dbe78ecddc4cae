"""Memory that climbs steadily."""

from collections.abc import Callable

import numpy as np

from dashtrain.diagnosis.findings import Finding
from dashtrain.store.curves import Curve

LEAST_SECONDS = 20
_STRETCHES = 12
_LEAST_RISES = 7
_SOON_SECONDS = 12 * 3600


def memory_growth(
    name: str, curve: Curve, limit: float, least_megabytes: float, step_at: Callable[[float], int]
) -> Finding | None:
    """The floor must rise, evenly and up to now, over most of the job. A cache that has filled does not."""
    seconds = curve.steps / 1000
    if len(seconds) < _STRETCHES or seconds[-1] - seconds[0] < LEAST_SECONDS:
        return None
    edges = np.linspace(seconds[0], seconds[-1], _STRETCHES + 1)
    starts = np.unique(np.searchsorted(seconds, edges[:-1]))
    floors, times = np.minimum.reduceat(curve.values, starts), seconds[starts]
    rates = np.diff(floors) / np.diff(times)
    usual = float(np.median(rates[-_LEAST_RISES:]))
    uneven = np.flatnonzero(~(rates > max(usual / 4, 0)))
    first = int(uneven[-1]) + 1 if len(uneven) else 0
    if len(rates) - first < _LEAST_RISES or floors[-1] - floors[first] < least_megabytes * 1e6:
        return None
    left = max(limit - float(curve.values[-1]), 0) / usual
    evidence = {
        "series": name,
        "bytes": float(curve.values[-1]),
        "bytes_per_second": usual,
        "seconds_left": left,
    }
    return Finding(
        "memory_growth",
        "warning" if left < _SOON_SECONDS else "info",
        step_at(float(times[first])),
        None,
        [],
        evidence,
    )
