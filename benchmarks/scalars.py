"""Logging scalars: the CPU time of all threads until everything is on disk, and the bytes that it takes."""

import random
import time
from pathlib import Path
from typing import Any

import numpy as np

import dashtrain
from benchmarks import trackers
from benchmarks.measuring import arguments, bytes_in, show

KINDS = (trackers.Dashtrain, trackers.TensorBoard, trackers.Trackio, trackers.Aim)


def seconds_a_step(kind: Any, folder: Path, steps: int, names: int, pause: float) -> float:
    """Less what the same loop costs with nothing logged."""
    rows = [
        {f"metric{index}" if index else "loss": 1 + random.random() for index in range(names)}
        for _ in range(100)
    ]

    def loop(log: Any) -> None:
        for step in range(steps):
            log(step, rows[step % 100])
            if pause:
                time.sleep(pause)

    tracker = trackers.opened(kind, folder)
    start = time.process_time()
    loop(tracker.scalars)
    tracker.close()
    middle = time.process_time()
    loop(lambda *_: None)
    return (middle - start - (time.process_time() - middle)) / steps


def bytes_a_histogram(folder: Path, reports: int) -> float:
    """With the tensor's other statistics and the roll-ups. Counts this large take the widest form."""
    arrays = {
        f"layer{index}.weight": np.random.default_rng(index).random(4, np.float32) for index in range(147)
    }
    arrays["embedding.weight"] = np.random.default_rng(0).standard_normal(1_000_000, np.float32)
    with dashtrain.init(store=folder / "store.db") as session:
        for step in range(reports):
            session.report(step, parameters=arrays, gradients=arrays)
    return bytes_in(folder) / (reports * 2 * len(arrays))


def main() -> None:
    scale, folder = arguments()
    cases = {"one scalar, tight loop": (50_000, 1, 0.0), "one scalar, every 5 ms": (1000, 1, 0.005)}
    cases["200 scalars a step"] = 500, 200, 0.0
    for case, (title, (steps, names, pause)) in enumerate(cases.items()):
        steps = steps if pause else round(steps * scale)
        best = dict.fromkeys(KINDS, np.inf)
        for attempt in range(3 if scale < 5 else 1):
            for kind in KINDS:
                place = folder / f"{kind.__name__}{case}{attempt}"
                is_slow = kind is trackers.Aim or (kind is trackers.TensorBoard and names > 1)
                count = steps // 10 if is_slow else steps
                best[kind] = min(best[kind], seconds_a_step(kind, place, count, names, pause))
        show(f"{title}: dashtrain", best[KINDS[0]] * 1e6, "µs a step")
        for kind in KINDS[1:]:
            show(f"{title}: {kind.__name__} over dashtrain", best[kind] / best[KINDS[0]], "×")
        if not case:
            show("disk: a point", bytes_in(folder / "Dashtrain00") / steps, "bytes")
    show("disk: a histogram", bytes_a_histogram(folder / "histograms", round(300 * scale)), "bytes")


if __name__ == "__main__":
    main()
