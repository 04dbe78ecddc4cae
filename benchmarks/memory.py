"""The trainer's memory: what a report adds on a large model, and whether a long job stays flat."""

import psutil
import torch
from torch import nn

import dashtrain
from benchmarks.measuring import arguments, peak_megabytes, show
from dashtrain.kernels.llvm_kernel import LLVM


def resident() -> float:
    return float(psutil.Process().memory_info().rss / 1e6)


def main() -> None:
    scale, folder = arguments()
    torch.optim.SGD(nn.Linear(1, 1).parameters()).step()  # It imports much of torch.
    before = resident()
    LLVM.wait()
    show("loading the compiled loops", resident() - before, "MB")

    small = nn.Linear(2, 1)
    optimizer, steps, batch = (
        torch.optim.SGD(small.parameters(), 1e-3),
        round(100_000 * scale),
        torch.eye(2),
    )
    with dashtrain.watch(small, optimizer, store=folder / "store.db") as session:
        for step in range(steps):
            (loss := small(batch).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            session.log(loss=loss)
            if step == steps // 10:
                before = resident()
        show(f"growth over the last nine tenths of {steps:,} steps", resident() - before, "MB")

    large = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(round(30 * scale))))
    optimizer = torch.optim.SGD(large.parameters(), 1e-3)

    def train() -> float:
        for _ in range(2):
            large(torch.ones(2, 2048)).sum().backward()
            optimizer.step()
        return peak_megabytes()

    before = train()
    with dashtrain.watch(large, optimizer, store=folder / "store.db", stats=dashtrain.StatsConfig(every=1)):
        show(f"peak added by reports on {len(large) * 4.2:,.0f} million parameters", train() - before, "MB")


if __name__ == "__main__":
    main()
