"""What dashtrain costs GPT-2 small on a GPU. Times are wall time, until the device is idle again.

With `cpu` as a third argument, a tiny model rehearses every measurement. Its figures mean nothing.
"""

import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import dashtrain
from benchmarks import trackers
from benchmarks.measuring import arguments, show
from dashtrain.kernels.dispatch import fast_backend

JOB_SECONDS = 80  # At the usual size. The two plain jobs around it take a third as long each.
SMALL_GPU_BYTES = 40 * 2**30  # A smaller device gets a quarter of the batch.
NO_REPORTS = dashtrain.StatsConfig(every=10**6)
FIRST_ORDINARY_STEP = 36  # Inspection looks at the first steps, and then at every 32nd at most.
IDLE_TOLERANCE_MS = 0.1  # Even a busy device pauses for some microseconds between two kernels.


class Job:
    """GPT-2 learns to count, with AdamW, clipping and bf16 autocast. It never reads a value back itself."""

    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        transformers.logging.set_verbosity_error()
        self.device = device
        self.is_rehearsal = device.type == "cpu"
        if self.is_rehearsal:
            sizes: Any = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 64}
            self.shape = (2, 8)
        else:
            sizes = {}
            is_small = torch.cuda.get_device_properties(device).total_memory < SMALL_GPU_BYTES
            self.shape = (4 if is_small else 16, 1024)
        self.repeats = 2 if self.is_rehearsal else 13  # Twice this fits between two inspected steps.
        self.model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        self.model.to(device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)
        self._session: dashtrain.Session | None = None

    @contextmanager
    def watched(self, store: Path, stats: dashtrain.StatsConfig | None = None) -> Iterator[dashtrain.Session]:
        try:
            with dashtrain.watch(self.model, self.optimizer, store=store, stats=stats) as self._session:
                yield self._session
        finally:
            self._session = None

    def train(self, steps: int = 1) -> None:
        batch_size, length = self.shape
        symbols = self.model.config.vocab_size
        for _ in range(steps):
            starts = torch.randint(symbols, (batch_size, 1), device=self.device)
            ids = (starts + torch.arange(length, device=self.device)) % symbols
            self.optimizer.zero_grad()
            with torch.autocast(self.device.type, torch.bfloat16):
                loss = self.model(input_ids=ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            if self._session:
                self._session.log(loss=loss)

    def wait(self) -> None:
        if not self.is_rehearsal:
            torch.cuda.synchronize(self.device)

    def seconds(self, work: Callable[[], object]) -> float:
        self.wait()
        start = time.perf_counter()
        work()
        self.wait()
        return time.perf_counter() - start

    def median_seconds(self, work: Callable[[], object]) -> float:
        return median(self.seconds(work) for _ in range(self.repeats))


def show_against(target: float, what: str, value: float, unit: str) -> None:
    show(what, value, f"{unit} (target {target:g}: {'met' if value <= target else 'MISSED'})")


def measure_report(job: Job, copies: int, folder: Path) -> None:
    layers = torch.nn.ModuleList()
    for parameter in list(job.model.parameters()) * copies:
        layer = torch.nn.Module()
        layer.weight = weight = torch.nn.Parameter(parameter.detach().clone())
        weight.grad = parameter.grad.clone()
        layers.append(layer)
    parameters = dict(layers.named_parameters())
    gradients = {name: each.grad for name, each in parameters.items()}
    steps = iter(range(10**6))
    with dashtrain.init(store=folder / "report.db") as session:
        ours = job.median_seconds(
            lambda: session.report(next(steps), parameters=parameters, gradients=gradients)
        )
    show_against(3 * copies, "a report on parameters and gradients", ours * 1e3, "ms")
    if find_spec("wandb") and not job.is_rehearsal:
        peer = trackers.opened(trackers.Wandb, folder / "wandb")
        theirs = job.median_seconds(lambda: peer.histograms(next(steps), layers))
        peer.close()
        show("wandb.watch over dashtrain", theirs / ours, "×")


def measure_all_kinds(job: Job, folder: Path) -> None:
    plain = job.median_seconds(job.train)
    with job.watched(folder / "kinds.db", dashtrain.StatsConfig(every=1)) as session:
        job.train(4)  # The first steps are also inspected.
        watched = job.median_seconds(job.train)
    kinds = set(dashtrain.read(folder / "kinds.db").tensors(session.id)["kind"])
    assert kinds >= {"parameters", "gradients", "updates", "activations"}, kinds
    show(f"a plain step of {job.shape[0]} × {job.shape[1]:,} tokens", plain * 1e3, "ms")
    show_against(15, "a report with all four kinds, added to that step", (watched - plain) * 1e3, "ms")


def measure_idling(job: Job, folder: Path) -> None:
    """The model's own code may wait for the device too, so only what watching adds counts."""
    plain_idle, plain_waits = profile_steps(job)
    with job.watched(folder / "idling.db", NO_REPORTS):
        job.train(FIRST_ORDINARY_STEP)
        watched_idle, watched_waits = profile_steps(job)
    show("the device idles in a plain step", plain_idle, "ms")
    show_against(
        IDLE_TOLERANCE_MS, "it idles longer in an ordinary watched step", watched_idle - plain_idle, "ms"
    )
    show_against(0, "further waits for the device in such a step", watched_waits - plain_waits, "waits")


def profile_steps(job: Job) -> tuple[float, float]:
    """Return the milliseconds per step in which no kernel ran, and how often a step waited for the device."""
    activity = ProfilerActivity.CPU if job.is_rehearsal else ProfilerActivity.CUDA
    job.wait()
    with profile(activities=[activity]) as profiler:
        job.train(job.repeats)
        job.wait()
    intervals = [
        (event.time_range.start, event.time_range.end)
        for event in profiler.events()
        # An annotation, such as that of the optimizer's step, also covers the gaps between its kernels.
        if event.device_type.name == activity.name and not getattr(event, "is_user_annotation", False)
    ]
    assert intervals, "The profiler saw no kernel. It needs CUPTI, and the right to use it."
    return sum_gaps(intervals) / 1e3 / job.repeats, count_waits(job) / job.repeats


def sum_gaps(intervals: Iterable[tuple[float, float]]) -> float:
    """Return the time between the first start and the last end that no interval covers."""
    (_, busy_until), *later = sorted(intervals)
    gaps = 0.0
    for start, end in later:
        gaps += max(start - busy_until, 0)
        busy_until = max(busy_until, end)
    return gaps


def count_waits(job: Job) -> int:
    """Torch can warn of each operation that waits for the device, such as `item`."""
    set_mode = (lambda _: None) if job.is_rehearsal else torch.cuda.set_sync_debug_mode
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode("warn")
        job.train(job.repeats)
        set_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def measure_whole_job(job: Job, seconds: float, folder: Path) -> None:
    """A plain job runs before and after the watched one, because a device slows down as it warms up."""
    third = max(1, round(seconds / 3 / job.median_seconds(job.train)))

    def step_seconds() -> float:
        return job.seconds(lambda: job.train(third)) / third

    before = step_seconds()
    start = time.perf_counter()
    with job.watched(folder / "job.db"):
        *_, last_third = (step_seconds() for _ in range(3))
    watched = (time.perf_counter() - start) / (3 * third)
    after = step_seconds()
    plain = (before + after) / 2
    title = f"a bf16 job of {3 * third:,} steps"
    show_against(1, f"{title}, from watch to finish", 100 * (watched / plain - 1), "% more")
    show(f"{title}, last third", 100 * (last_third / after - 1), "% more")
    show("the plain jobs before and after it differ by", 100 * abs(before / after - 1), "%")


def main() -> None:
    scale, folder = arguments()
    device = torch.device(sys.argv[3] if len(sys.argv) > 3 else "cuda:0")
    if device.type == "cuda" and not torch.cuda.is_available():
        print("  Skipped: there is no CUDA device.")
        return
    job = Job(device)
    backend = fast_backend(job.model.device)
    if not (backend and backend.wait()):
        sys.exit("The fast kernel does not load. `dashtrain doctor` says why.")
    job.train(3)
    measurements = [
        partial(measure_report, job, max(1, round(scale))),
        partial(measure_all_kinds, job),
        partial(measure_whole_job, job, JOB_SECONDS * scale),
        partial(measure_idling, job),  # It is last, because a profiler may leave launches slower.
    ]
    has_failed = False
    for measure in measurements:
        try:
            measure(folder)
        except Exception:  # Time on a GPU is scarce, so the other measurements still run.
            traceback.print_exc()
            has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
