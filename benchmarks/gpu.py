"""A report on GPT-2 small on a GPU. Times are wall time, until the device is idle again."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import dashtrain
from benchmarks import trackers
from benchmarks.measuring import arguments, show
from benchmarks.models import gpt2_small
from benchmarks.reports import as_plain_layers
from dashtrain.kernels.triton_kernel import backend_for


def median_seconds(work: Callable[[int], object]) -> float:
    times = []
    for step in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work(step)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    scale, folder = arguments()
    if not torch.cuda.is_available():
        print("  Skipped: there is no CUDA device.")
        return
    model = gpt2_small("cuda:0")
    backend_for(torch.device("cuda:0")).wait()
    layers, peer = as_plain_layers(model, round(scale)), trackers.opened(trackers.Wandb, folder / "wandb")
    parameters = dict(layers.named_parameters())
    gradients = {name: each.grad for name, each in parameters.items()}
    with dashtrain.init(store=folder / "store.db") as session:
        ours = median_seconds(lambda step: session.report(step, parameters=parameters, gradients=gradients))
    show("parameters and gradients", ours * 1e3, "ms")
    show("wandb.watch over dashtrain", median_seconds(lambda step: peer.histograms(step, layers)) / ours, "×")
    peer.close()

    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(50_257, (16, 1024), device="cuda:0")

    def train(_: Any) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()

    plain = median_seconds(train)
    with dashtrain.watch(model, optimizer, store=folder / "store.db", stats=dashtrain.StatsConfig(every=1)):
        show(
            "all four kinds, added to a step of 16 × 1,024 tokens",
            (median_seconds(train) - plain) * 1e3,
            "ms",
        )


if __name__ == "__main__":
    main()
