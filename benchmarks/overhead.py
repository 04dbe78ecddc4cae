"""A whole job with the default settings, against the same job without dashtrain.

Three processes take turns of a tenth of a second, so that all meet the same machine: one watched, and two
plain ones whose difference shows the noise. Everything from `import dashtrain` to `finish` is counted.
"""

import multiprocessing
import os
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.measuring import arguments, show
from benchmarks.models import job

TURN_SECONDS = 0.1


def train(name: str, store: Path | None, pipe: Connection) -> None:
    """Answers each number of steps with the wall time so far; 0 ends the job."""
    model, batch = job(name)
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


def compare(name: str, seconds: float, folder: Path) -> None:
    import dashtrain

    context, store = multiprocessing.get_context("spawn"), folder / f"{name}.db"
    pipes: list[Any] = []
    for target in (None, store, None):
        ours, theirs = context.Pipe()
        context.Process(target=train, args=(name, target, theirs)).start()
        ours.recv()
        pipes.append(ours)

    def turn(steps: int) -> list[Any]:
        return [pipe.send(steps) or pipe.recv() for pipe in pipes]

    done, elapsed = 1, turn(1)[0]
    history = []
    while elapsed < seconds:
        steps = max(1, round(TURN_SECONDS * done / elapsed))
        history.append(turn(steps))
        done, elapsed = done + steps, history[-1][0]
    late = np.subtract(history[-1], history[len(history) // 2])
    plain, watched, again = turn(0)
    reader = dashtrain.read(store)
    reports = reader.reports(reader.sessions()["id"][0])
    title = f"{name}, {plain / done * 1e3:.3g} ms a step, {seconds:g} s"
    show(f"{title}: wall time", 100 * (2 * watched / (plain + again) - 1), "% more")
    show(f"{title}: wall time, second half", 100 * (2 * late[1] / (late[0] + late[2]) - 1), "% more")
    show(f"{title}: {len(reports['step'])} reports", 100 * reports["cost"].sum() / plain, "% of the time")
    show(f"{title}: the two plain jobs differ by", 100 * abs(plain / again - 1), "%")


def main() -> None:
    from dashtrain.kernels.numba_kernel import NUMBA  # Here, so that the jobs do not import it early.

    scale, folder = arguments()
    # Whether the allocator hands memory back after each step differs by chance, and by more than is measured.
    os.environ.update(
        MALLOC_TRIM_THRESHOLD_=str(2**30), MALLOC_MMAP_THRESHOLD_=str(2**25), PYTHONHASHSEED="0"
    )
    os.environ["DASHTRAIN_RULES"] = "not_learning=off"  # The labels are random, and it would say so.
    NUMBA.wait()  # Its cache is filled once per installation, not per job.
    cases = {"transformer": 120.0} if scale > 1 else {"CNN": 120 * scale, "tiny MLP": 60 * scale}
    for name, seconds in cases.items():
        compare(name, seconds, folder)


if __name__ == "__main__":
    main()
