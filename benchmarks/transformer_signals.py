"""What the signals of transformers add to the cost of a report, on the CPU."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

import dashtrain
from benchmarks.measuring import arguments, show
from benchmarks.models import gpt2_small, job
from dashtrain.core.signals import TRANSFORMER_SIGNALS
from dashtrain.kernels.llvm_kernel import LLVM
from dashtrain.recording.reports import drafts

_ROUNDS = 3
_WITHOUT_SIGNALS = {signal.column: False for signal in TRANSFORMER_SIGNALS}


class Case(NamedTuple):
    name: str
    model: nn.Module
    compute_loss: Callable[[], Any]
    steps: int
    make_optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW


def measure_report(case: Case, store: Path, signals: dict[str, bool]) -> float:
    """The median CPU time of a report. The first is left out, because it also finds the model's graph."""
    _, model, compute_loss, steps, make_optimizer = case
    optimizer = make_optimizer(model.parameters(), lr=1e-5)
    stats = dashtrain.StatsConfig(every=1, inspection=False, signals=signals)
    with (
        mock.patch.object(drafts, "time", SimpleNamespace(perf_counter=time.thread_time)),
        dashtrain.watch(model, optimizer, store=store, stats=stats) as session,
    ):
        for _ in range(1 + steps):
            optimizer.zero_grad()
            compute_loss().backward()
            optimizer.step()
    return float(statistics.median(dashtrain.read(store).reports(session.id)["cost"][1 : 1 + steps]))


def compare(case: Case, store: Path) -> None:
    """The two settings take turns, so that a change in the machine's speed meets both."""
    rounds = [
        [measure_report(case, store, signals) for signals in (_WITHOUT_SIGNALS, {})] for _ in range(_ROUNDS)
    ]
    name = f"{case.name}, {case.make_optimizer.__name__}"
    without, with_signals = map(min, zip(*rounds, strict=True))
    show(f"{name}: a report without the signals", without * 1e3, "ms")
    show(f"{name}: with the signals over without", with_signals / without, "×")


def make_classifier_case(name: str) -> Case:
    model, batch = job(name)
    return Case(name, model, lambda: model(batch).square().mean(), steps=15)


def main() -> None:
    scale, folder = arguments()
    store = folder / "store.db"
    LLVM.wait()
    compare(make_classifier_case("CNN")._replace(make_optimizer=torch.optim.SGD), store)
    for name in ("CNN", "tiny MLP", "transformer"):
        compare(make_classifier_case(name), store)
    model = gpt2_small()
    ids = torch.randint(50_257, (round(scale), 256))
    compare(Case("GPT-2 small", model, lambda: model(input_ids=ids, labels=ids).loss, steps=1), store)


if __name__ == "__main__":
    main()
