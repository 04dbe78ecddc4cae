"""One report on GPT-2 small's parameters and gradients on the CPU, and whole reports on small models."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import dashtrain
from benchmarks import trackers
from benchmarks.measuring import arguments, best_in_turn, cpu_seconds, show
from benchmarks.models import gpt2_small, job
from dashtrain.kernels.llvm_kernel import LLVM

_FIRST_REPORTS = 10


def as_plain_layers(model: nn.Module, copies: int) -> nn.Module:
    """Aim looks only at a leaf's `weight` and `bias`, and would count the tied embedding twice."""
    layers = []
    for parameter in list(model.parameters()) * copies:
        layers.append(layer := nn.Module())
        layer.weight = weight = nn.Parameter(parameter.detach().clone())
        weight.grad = None if parameter.grad is None else parameter.grad.clone()
    return nn.ModuleList(layers)


def show_small_report(name: str, steps: int, folder: Path) -> None:
    """Show what a report with all kinds adds to a step of a watched job, until it is stored."""

    def train(every: int) -> float:
        model, batch = job(name)
        optimizer = torch.optim.AdamW(model.parameters())
        stats = dashtrain.StatsConfig(every=every, inspection=False)
        with dashtrain.watch(model, optimizer, store=folder / "small.db", stats=stats) as session:

            def take_steps(count: int) -> None:
                for _ in range(count):
                    model(batch).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                session.flush()

            take_steps(3)
            return min(cpu_seconds(lambda: take_steps(steps)) for _ in range(3)) / steps

    plain, reported = train(10**9), train(1)
    show(f"{name}: a report, on top of a step of {plain * 1e3:.1f} ms", (reported - plain) * 1e3, "ms")


def main() -> None:
    scale, folder = arguments()
    model, steps = as_plain_layers(gpt2_small(), round(scale)), itertools.count()
    tensors: list[Any] = [
        each for parameter in model.parameters() for each in (parameter.detach(), parameter.grad)
    ]
    peers = {
        "add_histogram": trackers.TensorBoard,
        "wandb.watch": trackers.Wandb,
        "Aim": trackers.Aim,
        "Trackio": trackers.Trackio,
    }
    opened = {"dashtrain": trackers.opened(trackers.Dashtrain, folder / "Dashtrain")}

    def report(name: str) -> Callable[[], None]:
        return lambda: opened[name].histograms(next(steps), model)

    def with_numpy() -> None:
        with LLVM.bypassed():
            report("dashtrain")()

    # The kernels keep nothing on disk, and are not loaded yet. So this is the first job after an install.
    time.sleep(3)  # What a session does in the background when it starts is no part of a report.
    assert "llvmlite" not in sys.modules
    first = [cpu_seconds(report("dashtrain")) for _ in range(_FIRST_REPORTS if scale < 5 else 1)]
    opened |= {name: trackers.opened(kind, folder / kind.__name__) for name, kind in peers.items()}

    works: dict[str, Callable[[], object]] = {name: report(name) for name in opened}
    works |= {"NumPy": with_numpy, "one read": lambda: [torch.sum(each) for each in tensors]}
    best = best_in_turn(works, 5 if scale < 5 else 1)
    for tracker in opened.values():
        tracker.close()
    show("dashtrain", best["dashtrain"] * 1e3, "ms")
    for name in peers:
        show(f"{name} over dashtrain", best[name] / best["dashtrain"], "×")
    show("dashtrain over one read of the same bytes", best["dashtrain"] / best["one read"], "×")
    show("add_histogram over dashtrain without llvmlite", best["add_histogram"] / best["NumPy"], "×")
    show("the first report after an install, with loading the kernels", first[0] * 1e3, "ms")
    show("add_histogram over that report", best["add_histogram"] / first[0], "×")
    title = f"add_histogram over the mean of the first {len(first)} reports"
    show(title, best["add_histogram"] / statistics.mean(first), "×")
    if scale < 5:
        show_small_report("tiny MLP", 100, folder)
        show_small_report("CNN", 10, folder)


if __name__ == "__main__":
    main()
