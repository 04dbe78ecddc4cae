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


def compare(title: str, folder: Path, scale: float, *, steps: int, names: int, pause: float = 0.0) -> None:
    """Show dashtrain's time, and each peer's as a multiple of it. Fail if dashtrain has lost a value."""
    best = dict.fromkeys(KINDS, np.inf)
    for attempt in range(3 if scale < 5 else 1):
        for kind in KINDS:
            place = folder / f"{kind.__name__}-{steps}-{pause}-{attempt}"
            is_slow = kind is trackers.Aim or (kind is trackers.TensorBoard and names > 1)
            count = steps // 10 if is_slow else steps
            best[kind] = min(best[kind], seconds_a_step(kind, place, count, names, pause))
    show(f"{title}: dashtrain", best[KINDS[0]] * 1e6, "µs a step")
    for kind in KINDS[1:]:
        show(f"{title}: {kind.__name__} over dashtrain", best[kind] / best[KINDS[0]], "×")
    place = folder / f"Dashtrain-{steps}-{pause}-0"
    if not pause:
        show(f"{title}: disk for a value", bytes_in(place) / (steps * names), "bytes")
    reader = dashtrain.read(place / "store.db")
    (session,) = reader.sessions()["id"]
    assert len(reader.scalars(session)["value"]) == steps * names


def main() -> None:
    scale, folder = arguments()
    compare("one scalar, tight loop", folder, scale, steps=round(50_000 * scale), names=1)
    compare("one scalar, every 5 ms", folder, scale, steps=1000, names=1, pause=0.005)
    show("disk: a histogram", bytes_a_histogram(folder / "histograms", round(300 * scale)), "bytes")


if __name__ == "__main__":
    main()
