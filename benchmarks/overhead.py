"""A whole job with the default settings, against the same job without dashtrain.

The two run side by side, each held to one core with all its threads, and swap cores four times a second. So
both meet the same machine. Everything is counted, from the start of the process to its exit. A pair of plain
jobs shows the noise.
"""

import compileall
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

import dashtrain
from benchmarks.measuring import arguments, cpu_seconds, show
from benchmarks.models import job
from dashtrain.core.records import Floats

TURN_SECONDS = 0.25
STEP_SECONDS = 0.025  # The CNN gets the batch that makes a step this long.
_SCRIPT = ("-m", "benchmarks.overhead_job")
_TITLES = {
    "plain": "another plain job",
    "watch": "watch",
    "run": "dashtrain run",
    "lean": "watch, without nan_origin and gradient_norm",
    "bare": "no dashtrain, only torch's calls for those two",
}


class Job:
    """A process that trains whenever it is told to."""

    def __init__(self, name: str, batch_size: int, recording: str, store: Path, core: int) -> None:
        launcher = ("-m", "dashtrain", "run") if recording == "run" else ()
        options = (name, str(batch_size), "plain" if recording == "run" else recording)
        self.wall_seconds = 0.0
        self.cpu_seconds = 0.0
        self._started_at = time.perf_counter()
        self._process = subprocess.Popen(
            [sys.executable, *launcher, *_SCRIPT, *options],
            env=os.environ | {"DASHTRAIN_STORE": str(store)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        )
        self.move_to(core)

    def move_to(self, core: int) -> None:
        for thread in psutil.Process(self._process.pid).threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {core})

    def wait_until_ready(self) -> None:
        self._wait_for_answer(self._started_at)

    def train(self, steps: int) -> None:
        started_at = time.perf_counter()
        print(steps, file=self._process.stdin)
        self._wait_for_answer(started_at)

    def end(self) -> None:
        assert self._process.stdin
        started_at = time.perf_counter()
        self._process.stdin.close()
        _, status, usage = os.wait4(self._process.pid, 0)
        self._process.returncode = os.waitstatus_to_exitcode(status)
        self.wall_seconds += time.perf_counter() - started_at
        self.cpu_seconds = usage.ru_utime + usage.ru_stime
        if self._process.returncode:
            raise RuntimeError(f"The job has ended with the code {self._process.returncode}.")

    def _wait_for_answer(self, since: float) -> None:
        assert self._process.stdout
        if not self._process.stdout.readline():
            raise RuntimeError("The job has ended early.")
        self.wall_seconds += time.perf_counter() - since


class Outcome(NamedTuple):
    """What a plain job and a second job have taken."""

    wall_seconds: Floats  # Both jobs' times so far: after their start, after each turn, and after their exit.
    extra_cpu_seconds: float
    steps: int


def choose_batch_size(name: str) -> int:
    model, batch = job(name)
    if name != "CNN":
        return len(batch)
    seconds = np.median([cpu_seconds(lambda: model(batch).sum().backward()) for _ in range(20)])
    return max(2, round(len(batch) * STEP_SECONDS / float(seconds)))


def run_side_by_side(name: str, batch_size: int, recording: str, seconds: float, store: Path) -> Outcome:
    """Train until the plain job has trained for `seconds`."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    plain = Job(name, batch_size, "plain", store, cores[0])
    other = Job(name, batch_size, recording, store, cores[1])
    jobs = [plain, other]
    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(Job.wait_until_ready, jobs))
        start_seconds = plain.wall_seconds
        history = [[each.wall_seconds for each in jobs]]
        done_steps = 0
        while (trained_seconds := plain.wall_seconds - start_seconds) < seconds:
            steps = max(1, round(TURN_SECONDS * done_steps / trained_seconds)) if done_steps else 1
            cores.reverse()
            for each, core in zip(jobs, cores, strict=True):
                each.move_to(core)
            order = jobs if len(history) % 4 < 2 else jobs[::-1]
            list(threads.map(Job.train, order, [steps] * len(jobs)))
            history.append([each.wall_seconds for each in jobs])
            done_steps += steps
        list(threads.map(Job.end, jobs))
    history.append([each.wall_seconds for each in jobs])
    return Outcome(np.array(history), other.cpu_seconds - plain.cpu_seconds, done_steps)


def compare(name: str, batch_size: int, recording: str, seconds: float, folder: Path) -> None:
    store = folder / f"{name} {recording} {seconds}.db"
    wall_seconds, extra_cpu_seconds, steps = run_side_by_side(name, batch_size, recording, seconds, store)
    # Each extra time is divided by the time of the plain job's steps, without its import of torch.
    training_seconds = wall_seconds[-2, 0] - wall_seconds[0, 0]
    plain_seconds, other_seconds = wall_seconds[-1]
    late_plain, late_other = wall_seconds[-2] - wall_seconds[len(wall_seconds) // 2]
    print(f"  {name}, {training_seconds / steps * 1e3:.3g} ms a step, {seconds:g} s: {_TITLES[recording]}")
    show("  Wall time", 100 * (other_seconds - plain_seconds) / training_seconds, "% more")
    show("  CPU time of all threads", 100 * extra_cpu_seconds / training_seconds, "% more")
    show("  Wall time, second half", 100 * (late_other / late_plain - 1), "% more")
    if store.exists():
        reader = dashtrain.read(store)
        (session,) = reader.sessions()["id"]
        assert len(reader.scalars(session, "loss")["step"]) == steps
        costs = reader.reports(session)["cost"]
        show(f"  {len(costs)} reports", 100 * costs.sum() / training_seconds, "% of the time")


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
    compileall.compile_dir(Path(dashtrain.__file__).parent, quiet=1)  # An installation does this too.
    torch.set_num_threads(1)
    if scale > 1:
        cases = [("transformer", "watch", 300.0)]
    else:
        cases = [("CNN", recording, 300 * scale) for recording in ("watch", "run")]
        cases += [("CNN", recording, 60 * scale) for recording in _TITLES]
        cases += [("tiny MLP", recording, 60 * scale) for recording in _TITLES]
    batch_sizes = {name: choose_batch_size(name) for name in {name for name, _, _ in cases}}
    for name, recording, seconds in cases:
        compare(name, batch_sizes[name], recording, seconds, folder)


if __name__ == "__main__":
    main()
