"""Splits the CPU time of a job that is not spent in its steps: the start, the end and the background threads.

Two jobs run at once, each held to one core with all its threads. Their training pushes dashtrain out of the
processor's caches, which makes a round several times dearer than it is in a tight loop.
"""

import compileall
import os
import resource
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from benchmarks.measuring import arguments, show

PACKAGE = Path(__file__).parents[1] / "dashtrain"
# None of these methods calls another one.
METHODS_BY_PART = {
    "reports and step series, packed": ["recording.writer:Writer._take_deferred"],
    "reports, stored": ["store.tensors.family:ReportRecords.append"],
    "scalars and series, stored": ["store.scalars.family:SeriesRecords.append"],
    "spans, packed and stored": [
        "recording.timing.timeline:Timeline.take",
        "store.spans.family:SpanRecords.append",
    ],
    "system samples": ["recording.process.system:SystemProbe.read"],
    "the watch for hangs": ["recording.incidents.watch:IncidentWatch.take_news"],
    "the diagnosis": ["diagnosis.live:LiveDiagnosis.update"],
    "checkpoints of the store": ["store.held_file:HeldFile.checkpoint"],
}
SMALLEST_SCRIPT = "import dashtrain; dashtrain.init().log(loss=1)"

seconds_by_part: defaultdict[str, float] = defaultdict(float)


def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function, changed to add its thread's CPU time to a part."""

    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds_by_part[part] += time.thread_time() - start

    return call


def seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(name: str, core: int, seconds: float, folder: Path) -> tuple[int, dict[str, float]]:
    """Return the number of steps, and the CPU time by part and by thread."""
    import torch

    from benchmarks.models import job

    os.sched_setaffinity(0, {core})
    model, batch = job(name)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    run_thread: Any = threading.Thread.run
    threading.Thread.run = lambda thread: timed(thread.name, run_thread)(thread)  # type: ignore[method-assign, assignment]
    children_before = seconds_of_children()

    watch = timed("import", resolve_name)("dashtrain:watch")
    for part, methods in METHODS_BY_PART.items():
        for owner_name, _, method in (path.rpartition(".") for path in methods):
            owner = resolve_name(f"dashtrain.{owner_name}")
            setattr(owner, method, timed(part, getattr(owner, method)))
    session = timed("watch", watch)(model, optimizer, store=folder / f"{name}.db")
    steps = 0
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        loss = torch.nn.functional.cross_entropy(model(batch), torch.randint(10, (len(batch),)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        session.log(loss=loss)
        steps += 1
    timed("finish", session.finish)()
    seconds_by_part["git"] = seconds_of_children() - children_before
    return steps, seconds_by_part


def show_job(title: str, seconds: dict[str, float]) -> None:
    print(f"  {title}")
    once = {
        "import dashtrain": seconds["import"],
        "watch, with its imports": seconds["watch"],
        "creating the store": seconds["dashtrain-opener"],
        "git and the packages": seconds["dashtrain-survey"] + seconds["git"],
        "finish": seconds["finish"],
    }
    threads = seconds["dashtrain-writer"] + seconds["dashtrain-courier"]
    running = {part: seconds[part] for part in METHODS_BY_PART}
    running["the rest"] = threads - sum(running.values())
    for heading, parts in (("once", once), ("the writer and the courier", running)):
        show(f"  {heading}", 1e3 * sum(parts.values()), "ms")
        for part, part_seconds in parts.items():
            show(f"    {part}", 1e3 * part_seconds, "ms")


def measure_the_command(folder: Path) -> float:
    """Return what `dashtrain run` adds to a script that records anyway: its start, and the verdict."""
    (script := folder / "smallest.py").write_text(SMALLEST_SCRIPT)

    def cost(*words: str) -> float:
        before = seconds_of_children()
        variables = os.environ | {"DASHTRAIN_STORE": str(folder / "command.db")}
        subprocess.run([sys.executable, *words, script], env=variables, capture_output=True, check=True)
        return seconds_of_children() - before

    rounds = [(cost("-m", "dashtrain", "run"), cost()) for _ in range(7)]
    return min(with_command for with_command, _ in rounds) - min(plain for _, plain in rounds)


def main() -> None:
    scale, folder = arguments()
    if not hasattr(os, "sched_setaffinity") or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        print("  Skipped: it needs Linux and two cores.")
        return
    compileall.compile_dir(PACKAGE, quiet=1)  # An installer does that too.
    os.environ["DASHTRAIN_RULES"] = "not_learning=off"  # The labels are random, and it would say so.
    seconds = 60 * scale
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = {
            name: pool.submit(train, name, core, seconds, folder)
            for name, core in zip(("CNN", "tiny MLP"), cores, strict=False)
        }
    for name, job in jobs.items():
        steps, parts = job.result()
        show_job(f"{name}, {steps:,} steps in {seconds:g} s", parts)
    show("dashtrain run adds", 1e3 * measure_the_command(folder), "ms")


if __name__ == "__main__":
    main()
