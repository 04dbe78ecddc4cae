"""One report on GPT-2 small's parameters and gradients, on the CPU, and its size on disk."""

import itertools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn

from benchmarks import trackers
from benchmarks.measuring import arguments, best_in_turn, show
from benchmarks.models import gpt2_small
from dashtrain.kernels.llvm_kernel import LLVM


def as_plain_layers(model: nn.Module, copies: int) -> nn.Module:
    """Aim looks only at a leaf's `weight` and `bias`, and would count the tied embedding twice."""
    layers = []
    for parameter in list(model.parameters()) * copies:
        layers.append(layer := nn.Module())
        layer.weight = weight = nn.Parameter(parameter.detach().clone())
        weight.grad = None if parameter.grad is None else parameter.grad.clone()
    return nn.ModuleList(layers)


def main() -> None:
    scale, folder = arguments()
    model, steps = as_plain_layers(gpt2_small(), round(scale)), itertools.count()
    tensors: list[Any] = [
        each for parameter in model.parameters() for each in (parameter.detach(), parameter.grad)
    ]
    kinds = {
        "dashtrain": trackers.Dashtrain,
        "add_histogram": trackers.TensorBoard,
        "wandb.watch": trackers.Wandb,
    }
    kinds |= {"Aim": trackers.Aim, "Trackio": trackers.Trackio}
    opened = {name: trackers.opened(kind, folder / kind.__name__) for name, kind in kinds.items()}
    LLVM.wait()

    def report(name: str) -> Callable[[], None]:
        return lambda: opened[name].histograms(next(steps), model)

    def without_numba() -> None:
        with mock.patch.object(LLVM, "get", lambda *_: None):
            report("dashtrain")()

    works: dict[str, Callable[[], object]] = {name: report(name) for name in opened}
    works |= {"without numba": without_numba, "one read": lambda: [torch.sum(each) for each in tensors]}
    best = best_in_turn(works, 5 if scale < 5 else 1)
    for tracker in opened.values():
        tracker.close()
    show("dashtrain", best["dashtrain"] * 1e3, "ms")
    for name in list(kinds)[1:]:
        show(f"{name} over dashtrain", best[name] / best["dashtrain"], "×")
    show("dashtrain over one read of the same bytes", best["dashtrain"] / best["one read"], "×")
    show("add_histogram over dashtrain without numba", best["add_histogram"] / best["without numba"], "×")


if __name__ == "__main__":
    main()
