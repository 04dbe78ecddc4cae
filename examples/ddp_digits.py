"""The same two lines on every rank. With --slow-rank, one rank's loader lags, and the workers page says so.

torchrun --standalone --nproc-per-node 2 examples/ddp_digits.py --slow-rank 1
"""

import argparse
import os
import time

import torch
from sklearn.datasets import load_digits
from torch import nn

import dashtrain

parser = argparse.ArgumentParser()
parser.add_argument("--slow-rank", type=int)
slow_rank, rank = parser.parse_args().slow_rank, int(os.environ.get("RANK", 0))

torch.manual_seed(rank)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())


def batches():
    for _ in range(400):
        time.sleep(0.02 if rank == slow_rank else 0)
        chosen = torch.randint(len(labels), (128,))
        yield pixels[chosen].float() / 16, labels[chosen]


session = dashtrain.watch(model, optimizer, name="ddp")
for x, y in session.timed(batches()):
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    session.log(loss=loss)

if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
