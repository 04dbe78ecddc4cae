"""A whole job with the default settings, against the same job without dashtrain.

The two run side by side, each held to one core, and swap cores four times a second, so that both meet the
same machine. Everything from `import dashtrain` to `finish` is counted, and the background threads share the
job's core. A pair of plain jobs shows the noise.
"""

import itertools
import multiprocessing
import os
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.measuring import arguments, cpu_seconds, show
from benchmarks.models import job

TURN_SECONDS = 0.25
STEP_SECONDS = 0.02  # The target is for steps of this length or more.


def copies_for_a_step(name: str) -> int:
    """Of the job's batch, so that a fast machine's steps are long enough too."""
    model, batch = job(name)

    def seconds(copies: int) -> float:
        return min(cpu_seconds(lambda: model(torch.cat([batch] * copies)).sum().backward()) for _ in range(5))

    return next(copies for copies in itertools.count(1) if seconds(copies) >= STEP_SECONDS)


def train(name: str, copies: int, store: Path | None, pipe: Connection) -> None:
    """Answers each number of steps with the wall time so far; 0 ends the job."""
    model, batch = job(name)
    batch = torch.cat([batch] * copies)
    optimizer, session = torch.optim.Adam(model.parameters(), 1e-4), None
    pipe.send(0.0)
    steps, wall = pipe.recv(), 0.0
    start = time.perf_counter()
    if store:
        import dashtrain

        session = dashtrain.watch(model, optimizer, store=store)
    while steps:
        for _ in range(steps):
            loss = torch.nn.functional.cross_entropy(model(batch), torch.randint(10, (len(batch),)))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if session:
                session.log(loss=loss)
        wall += time.perf_counter() - start
        pipe.send(wall)
        steps, start = pipe.recv(), time.perf_counter()
    if session:
        session.finish()
    pipe.send(wall + time.perf_counter() - start)


def side_by_side(name: str, copies: int, seconds: float, store: Path | None) -> tuple[Any, int]:
    """Per turn, the wall time so far of a plain job and of one that records into `store`; and the steps."""
    context, cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))[:2]
    jobs: list[tuple[psutil.Process, Any]] = []
    for target in (None, store):
        ours, theirs = context.Pipe()
        (process := context.Process(target=train, args=(name, copies, target, theirs))).start()
        jobs.append((psutil.Process(process.pid), ours))
    history = [[pipe.recv() for _, pipe in jobs]]

    def turn(steps: int) -> None:
        cores.reverse()
        for core, (process, _) in zip(cores, jobs, strict=True):
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, {core})
        for _, pipe in jobs[:: 1 if len(history) % 4 < 2 else -1]:
            pipe.send(steps)
        history.append([pipe.recv() for _, pipe in jobs])

    turn(done := 1)
    while (elapsed := history[-1][0]) < seconds:
        turn(steps := max(1, round(TURN_SECONDS * done / elapsed)))
        done += steps
    turn(0)
    return np.array(history), done


def compare(name: str, seconds: float, folder: Path) -> None:
    import dashtrain

    copies = 1 if name == "tiny MLP" else copies_for_a_step(name)
    history, steps = side_by_side(name, copies, seconds, store := folder / f"{name}.db")
    (plain, watched), late = history[-1], history[-2] - history[len(history) // 2]
    reader = dashtrain.read(store)
    reports = reader.reports(reader.sessions()["id"][0])
    title = f"{name}, {plain / steps * 1e3:.3g} ms a step, {seconds:g} s"
    show(f"{title}: wall time", 100 * (watched / plain - 1), "% more")
    early = history[np.searchsorted(history[:, 0], 0.4 * plain)]
    show(f"{title}: wall time, first two fifths", 100 * (early[1] / early[0] - 1), "% more")
    show(f"{title}: wall time, second half", 100 * (late[1] / late[0] - 1), "% more")
    show(f"{title}: {len(reports['step'])} reports", 100 * reports["cost"].sum() / plain, "% of the time")
    one, other = side_by_side(name, copies, min(seconds / 5, 24), None)[0][-1]
    show(f"{title}: two plain jobs differ by", 100 * abs(one / other - 1), "%")


def main() -> None:
    scale, folder = arguments()
    if not hasattr(os, "sched_setaffinity") or len(os.sched_getaffinity(0)) < 2:
        print("  Skipped: it needs Linux and two cores.")
        return
    # Whether the allocator hands memory back after each step differs by chance, and by more than is measured.
    os.environ.update(
        MALLOC_TRIM_THRESHOLD_=str(2**30), MALLOC_MMAP_THRESHOLD_=str(2**25), PYTHONHASHSEED="0"
    )
    os.environ["DASHTRAIN_RULES"] = "not_learning=off"  # The labels are random, and it would say so.
    cases = {"transformer": 300.0} if scale > 1 else {"CNN": 300 * scale, "tiny MLP": 60 * scale}
    for name, seconds in cases.items():
        compare(name, seconds, folder)


if __name__ == "__main__":
    main()
